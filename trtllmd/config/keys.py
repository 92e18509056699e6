"""How a settings field declares itself as a key. The reader and the schema both follow this."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from trtllmd.common.record import Record
from trtllmd.common.text import suggest
from trtllmd.config.kinds import TEXT, ValueType, header, integer
from trtllmd.config.resources import PORT, PORT_NAMES

VARIABLE_NAME = r"[A-Za-z_][A-Za-z0-9_.-]{0,254}"


@dataclass(frozen=True)
class Section:
    """A table of fixed keys. A plain value in its place sets the `shorthand` key."""

    model: type[Record]
    shorthand: str = ""


@dataclass(frozen=True)
class Entries:
    """A table whose keys the user chooses."""

    kind: ValueType
    pattern: str
    rule: Callable[[str], str]  # what to say of a name that does not match
    example: str
    listed: object = None  # if set, a list of names will do, and each gets this value

    def check(self, name: str) -> None:
        if not re.fullmatch(self.pattern, name):
            raise ValueError(self.rule(name))


@dataclass(frozen=True)
class Key:
    takes: ValueType | Section | Entries
    about: str
    runtimes: tuple[str, ...] = ()  # With none, the key applies to every runtime.

    def applies_to(self, runtime: str) -> bool:
        return not self.runtimes or runtime in self.runtimes


@cache
def keys_of(model: type[Record]) -> dict[str, Key]:
    fields = model.model_fields.items()
    return {name: key for name, field in fields for key in field.metadata if isinstance(key, Key)}


ENV = Entries(
    TEXT,
    VARIABLE_NAME,
    lambda _: "is not a variable's name. Use ASCII letters, digits and _, and start with a letter.",
    '{ NCCL_DEBUG = "WARN" }',
)
HEADERS = Entries(
    header,
    r"[A-Za-z0-9][A-Za-z0-9_.-]{0,254}",
    lambda _: "is not a header's name. Use ASCII letters, digits and -.",
    '{ Authorization = "Bearer {env.API_KEY}" }',
)
PORTS = Entries(
    PORT,
    "|".join(PORT_NAMES),
    lambda name: "only http, grpc and metrics can be pinned." + suggest(name, list(PORT_NAMES)),
    "{ http = 8000, grpc = 8001, metrics = 8002 }",
)
EXTRA_PORTS = Entries(
    integer(1, 1024),
    f"(?!(?:{PORTS.pattern})$)[a-z][a-z0-9_]{{0,31}}",
    lambda _: "can't name an extra port. Use a-z, 0-9 and _, and not http, grpc or metrics.",
    '{ nccl = 1, workers = 8 }, or a list of names: ["nccl"]',
    listed=1,
)
