"""Finding options among the arguments that an operator wrote."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from trtllmd.config.settings import SlotSettings
from trtllmd.runtimes.assemble.environment import operator_variables
from trtllmd.runtimes.assemble.placeholders import fill_all

_LLAMA = "LLAMA_ARG_"


class Option(NamedTuple):
    written: str  # This lacks the value, which may be a secret.
    value: str
    span: range  # These are the positions of its words.


def of_slot(slot: SlotSettings) -> list[str]:
    """Returns `args` with {name} filled, after the flags that llama.cpp reads from variables."""
    values = {"name": slot.name}
    variables = operator_variables(slot, values) if slot.runtime == "llama-cpp" else {}
    return with_variables(fill_all(slot.args, values), variables)


def with_variables(args: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Returns `args`, after the flags that llama.cpp reads from these variables."""
    flags = (
        f"--{name.removeprefix(_LLAMA).lower()}={value}"
        for name, value in variables.items()
        if name.startswith(_LLAMA) and value not in ("", "0", "false")
        if name != f"{_LLAMA}API_KEY"  # It ignores this one, and reads LLAMA_API_KEY.
    )
    return [*flags, *args]


def find(args: Sequence[str], *names: str, abbreviated: bool = False) -> Iterator[Option]:
    """Yields each `--name=value` and `--name value`. `abbreviated` also takes a name's start.

    In a name, - and _ are the same, as they are to vLLM and llama.cpp.
    """
    wanted = [name.replace("_", "-") for name in names]
    for at, word in enumerate(args):
        written, equals, value = word.partition("=")
        name = written[:2] + written[2:].replace("_", "-")
        shortened = abbreviated and len(name) > 2 and any(one.startswith(name) for one in wanted)
        if not (shortened or name in wanted):
            continue
        if equals or at + 1 == len(args):
            yield Option(written, value, range(at, at + 1))
        else:
            yield Option(written, args[at + 1], range(at, at + 2))


def last(args: Sequence[str], *names: str, abbreviated: bool = False) -> str | None:
    values = [option.value for option in find(args, *names, abbreviated=abbreviated)]
    return values[-1] if values else None


def engine_variables(slot: SlotSettings) -> dict[str, str]:
    """Returns the variables that `container.args` sets. The slot's own overrule them."""
    args = fill_all(slot.container.args, {"name": slot.name}) if slot.container else ()
    given = (option.value.partition("=") for option in find(args, "-e", "--env"))
    return {name: value for name, has_value, value in given if has_value}


def last_list(args: Sequence[str], *names: str) -> list[str]:
    """Returns the words that the last of these options takes, as argparse does for a list."""
    for option in reversed([*find(args, *names)]):
        rest = args[option.span.stop :] if len(option.span) > 1 else ()
        return [option.value, *takewhile(lambda word: not word.startswith("-"), rest)]
    return []
