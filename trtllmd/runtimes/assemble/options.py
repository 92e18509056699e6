"""Finding options among the arguments that an operator wrote."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple


class Option(NamedTuple):
    written: str  # This lacks the value, which may be a secret.
    value: str
    span: range  # These are the positions of its words.


def find(args: Sequence[str], *names: str, abbreviated: bool = False) -> Iterator[Option]:
    """Yields each `--name=value` and `--name value`. `abbreviated` also takes a name's start."""
    for at, word in enumerate(args):
        written, equals, value = word.partition("=")
        shortened = abbreviated and len(written) > 2 and any(n.startswith(written) for n in names)
        if not (shortened or written in names):
            continue
        if equals or at + 1 == len(args):
            yield Option(written, value, range(at, at + 1))
        else:
            yield Option(written, args[at + 1], range(at, at + 2))


def last(args: Sequence[str], *names: str) -> str | None:
    return next((option.value for option in reversed([*find(args, *names)])), None)


def last_list(args: Sequence[str], *names: str) -> list[str]:
    """Returns the words that the last of these options takes, as argparse does for a list."""
    for option in reversed([*find(args, *names)]):
        rest = args[option.span.stop :] if len(option.span) > 1 else ()
        return [option.value, *takewhile(lambda word: not word.startswith("-"), rest)]
    return []
