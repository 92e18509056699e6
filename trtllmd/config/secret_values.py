"""Which values of a config are secret."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from trtllmd.common.redact import (
    SHORTEST_SECRET,
    Redactor,
    curl_passwords_in,
    is_secret_name,
    secrets_in,
    vllm_keys_in,
)
from trtllmd.config.settings import SlotSettings

HEADER_VARIABLE = re.compile(r"\{env\.([^{}]+)\}")


class KnownSecrets:
    """The secrets that a daemon has seen. Old ones stay, since earlier logs may hold them."""

    def __init__(self, environ: Mapping[str, str], earlier: Iterable[str] = ()) -> None:
        """`earlier` are the secrets that the last daemon knew."""
        self._environ = environ
        # `certain` lacks the values that count as secrets only because an env_file has them.
        self.certain = secrets_of((), environ)
        self.values = {*self.certain, *earlier}
        self.redactor = Redactor(self.values)

    def redact(self, text: str) -> str:
        return self.redactor(text)

    def learn(self, slots: Iterable[SlotSettings]) -> None:
        slots = list(slots)
        self.certain |= _certain_secrets(slots, self._environ)
        if fresh := (self.certain | _env_file_values(slots)) - self.values:
            self.values |= fresh
            self.redactor = Redactor(self.values)


def redactor_for(slots: Iterable[SlotSettings], environ: Mapping[str, str]) -> Redactor:
    return Redactor(secrets_of(slots, environ))


def secrets_of(slots: Iterable[SlotSettings], environ: Mapping[str, str]) -> set[str]:
    """Returns the secrets that these slots are given, or inherit from `environ`."""
    slots = list(slots)
    return _certain_secrets(slots, environ) | _env_file_values(slots)


def _env_file_values(slots: Iterable[SlotSettings]) -> set[str]:
    return {value for slot in slots for value in slot.env_file_values.values()}


def _certain_secrets(slots: Sequence[SlotSettings], environ: Mapping[str, str]) -> set[str]:
    values: set[str] = set()
    variables = set(environ.items())
    command_lines: set[tuple[str, ...]] = set()
    for slot in slots:
        variables.update(slot.env.items(), slot.env_file_values.items())
        values.update(_header_secrets(slot, environ))
        program = ("vllm", "serve", "MODEL") if slot.runtime == "vllm" else slot.command
        command_lines |= {
            program + slot.args,
            slot.rank0_args,
            slot.rank_wrapper,
            slot.wrapper,
            (*slot.container.engine, *slot.container.args) if slot.container else (),
            slot.hooks.on_event,
            slot.hooks.post_stop,
            (slot.model_repository or slot.model or "", slot.health.inference.body or ""),
            (slot.health.path or "", slot.health.inference.path or ""),
        }
    for name, value in variables:
        values.update(_secrets_in_variable(name, value))
    for words in command_lines:
        values.update(secrets_in(words), vllm_keys_in(words), curl_passwords_in(words))
    # With little but the placeholder, a value would mask a slot's name.
    named = [
        one for one in values if "{name}" in one and len(one) - len("{name}") >= SHORTEST_SECRET
    ]
    return values | {one.replace("{name}", slot.name) for one in named for slot in slots}


@lru_cache(1024)  # The daemon's whole environment is searched at each launch and each change.
def _secrets_in_variable(name: str, value: str) -> tuple[str, ...]:
    own = (value, *value.split(",")) if is_secret_name(name) else ()  # llama.cpp takes a list.
    return (*own, *secrets_in([value]))


def _header_secrets(slot: SlotSettings, environ: Mapping[str, str]) -> Iterator[str]:
    for name, text in slot.health.headers.items():
        if used := HEADER_VARIABLE.findall(text):
            variables = {**environ, **slot.variables}
            yield from (variables.get(variable, "") for variable in used)
        elif is_secret_name(name) or re.search("auth|cookie", name, re.IGNORECASE):
            yield re.sub("^[A-Za-z]+ +", "", text)  # without "Bearer"
