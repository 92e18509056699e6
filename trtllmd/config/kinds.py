"""The plain kinds of value that keys take, read the way people write them."""

import json
import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from trtllmd.common.folder_calls import Call
from trtllmd.common.text import suggest
from trtllmd.common.units import format_duration, format_size, parse_duration, parse_size, quoted
from trtllmd.config.limits import MAX_ENTRIES, MAX_TEXT

Schema = dict[str, Any]
# Takes a TOML value and the folder of its file. Raises ValueError with the cause and the way out.
Parse = Callable[[object, str], Any]

_SLOW_PATH = 1.0

STRING: Schema = {"type": "string"}
SCALAR: Schema = {"type": ["string", "number", "boolean"]}

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True, eq=False)
class ValueType:
    schema: Schema  # This tells editors the usual spellings. `parse` may take more.
    parse: Parse


def kind(schema: Schema) -> Callable[[Parse], ValueType]:
    return lambda parse: ValueType(schema, parse)


def one_or_many(item: Schema) -> Schema:
    return {"anyOf": [STRING, {"type": "array", "items": item}]}


def as_text(value: object) -> str:
    """Returns a string that exec and JSON can carry. Errors don't repeat it: it may be secret."""
    if not isinstance(value, str):
        raise ValueError(f"expected text, not {quoted(value)}. Write one value, in quotes.")
    if re.search("[\0\ud800-\udfff]", value):
        raise ValueError("holds a NUL or a broken character, which no program can be given.")
    try:
        encoded = os.fsencode(value)
    except UnicodeEncodeError:
        raise ValueError("has letters that this locale lacks. Set LC_ALL=C.UTF-8.") from None
    if len(encoded) > MAX_TEXT:
        raise ValueError(f"is longer than {format_size(MAX_TEXT)}. Pass it in a file.")
    return value


def as_word(value: object) -> str:
    """Returns an argument or a variable's value as text. It also takes an unquoted 8 or true."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        if not -1e30 < value < 1e30:
            raise ValueError("is not an ordinary number. If it is meant as text, put it in quotes.")
        return str(value)
    return as_text(value)


def as_list(value: object) -> list[object]:
    items = value if isinstance(value, list) else [value]
    if len(items) > MAX_ENTRIES:
        raise ValueError(f"has {len(items)} entries. The limit is {MAX_ENTRIES}.")
    return items


def as_integer(value: object, low: int, high: int) -> int:
    number = value
    if isinstance(value, str) and re.fullmatch(r"[+-]?[0-9]{1,18}", value.strip()):
        number = int(value.strip())
    elif isinstance(value, float) and math.isfinite(value) and value.is_integer():
        number = int(value)
    if not isinstance(number, int) or isinstance(number, bool) or not low <= number <= high:
        raise ValueError(f"expected a whole number from {low} to {high}, not {quoted(value)}.")
    return number


def as_path(value: object, folder: str) -> str:
    """Returns an absolute path. Links and `..` stay, since what they lead to may change."""
    text = _nonempty(value)
    if re.match(r"\$[{A-Za-z_]", text):
        raise ValueError("variables are not expanded. Write the path in full, or start it with ~.")
    expanded = os.path.expanduser(text)
    if expanded.startswith("~"):
        user = quoted(text.partition("/")[0])
        raise ValueError(f"{user} is nobody's home folder. Write ~/NAME, or the path in full.")
    return as_text(str(PurePosixPath(folder, expanded)))


def _nonempty(value: object) -> str:
    text = as_text(value).strip()
    if not text:
        raise ValueError("is empty. Give it a value, or leave the key out.")
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError(
            r"holds a control character. Between double quotes \n and \t are escapes: "
            "use / in paths, or single quotes."
        )
    return text


def integer(low: int, high: int) -> ValueType:
    schema = {"type": ["integer", "string"], "minimum": low, "maximum": high}
    return ValueType(
        schema | {"pattern": "^[0-9]+$"}, lambda value, _: as_integer(value, low, high)
    )


def choice(words: Sequence[str]) -> ValueType:
    def parse(value: object, _: str) -> str:
        word = re.sub("[_ ]", "-", value.strip().lower()) if isinstance(value, str) else ""
        if word not in words:
            hint = suggest(word, list(words))
            raise ValueError(f"{quoted(value)} is not one of {', '.join(words)}.{hint}")
        return word

    return ValueType({"enum": list(words)}, parse)


def choices(words: Sequence[str]) -> ValueType:
    one = choice(words)

    def parse(value: object, folder: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(one.parse(name, folder) for name in names.parse(value, folder)))

    return ValueType(one_or_many(one.schema), parse)


def _measure(parse: Callable[[object], float], least: float, shown: str) -> ValueType:
    def bounded(value: object, _: str) -> float:
        amount = parse(value)
        if amount < least:
            raise ValueError(f'{quoted(value)} is too small. The least is "{shown}".')
        return amount

    return ValueType({"type": ["number", "string"], "minimum": least}, bounded)


def size(least: int) -> ValueType:
    return _measure(parse_size, least, format_size(least))


DELAY = _measure(parse_duration, 0, "0s")
PERIOD = _measure(parse_duration, 0.001, format_duration(0.001))


@kind({"anyOf": [PERIOD.schema, {"const": False}]})
def period_or_never(value: object, folder: str) -> float | None:
    if value is False or str(value).strip().lower() in ("false", "never", "no", "off"):
        return None
    if value is True:
        raise ValueError('true does not say how often. Write a time, such as "5m".')
    return float(PERIOD.parse(value, folder))


TEXT = ValueType(SCALAR, lambda value, _: as_word(value))
PATH = ValueType(STRING, as_path)


@kind({"anyOf": [STRING, {"const": False}]})
def path_or_none(value: object, folder: str) -> str | None:
    return None if value is False else as_path(value, folder)


@kind({"type": "boolean"})
def boolean(value: object, _: str) -> bool:
    word = value.strip().lower() if isinstance(value, str) else quoted(value)
    if word not in _TRUTH:
        raise ValueError(f"expected true or false, not {quoted(value)}.")
    return _TRUTH[word]


@kind(one_or_many(STRING))
def paths(value: object, folder: str) -> tuple[str, ...]:
    return tuple(as_path(item, folder) for item in as_list(value))


@kind(one_or_many(STRING))
def names(value: object, _: str) -> tuple[str, ...]:
    found = (name.strip() for item in as_list(value) for name in _nonempty(item).split(","))
    return tuple(dict.fromkeys(name for name in found if name))


@kind(STRING)
def program(value: object, folder: str) -> str:
    """Reads a program's path, or without a slash its name, which is later found on PATH."""
    text = _nonempty(value)
    return as_path(text, folder) if "/" in text else text


@kind(STRING)
def location(value: object, folder: str) -> str:
    text = _nonempty(value)
    return text if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text) else as_path(text, folder)


@kind(STRING)
def model(value: object, folder: str) -> str:
    """Reads a model's path or hub id. As org/name could be either, it is a path if it exists."""
    text = _nonempty(value)
    if text.startswith("-"):
        raise ValueError("starts with a dash, so it would be read as an option. Those go in args.")
    is_path = text[0] in "/.~$" or _exists_in(folder, text)
    return as_path(text, folder) if is_path else text


@kind(STRING)
def revision(value: object, _: str) -> str:
    """Reads a revision, which becomes a path in the hub's cache and must not lead out of it."""
    text = _nonempty(value)
    if not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", text):
        raise ValueError('expected a branch, a tag or a commit, such as "v1.0" or "refs/pr/3".')
    return text


def _exists_in(folder: str, path: str) -> bool:
    """Returns whether the path exists. One in a hung mount does, so only its own slot waits."""
    with suppress(OSError):  # Listing a folder does not enter the mounts in it.
        if path.partition("/")[0] not in os.listdir(folder):
            return False
    call = Call(path, lambda: os.path.exists(os.path.join(folder, path)))
    return not call.ends_within(_SLOW_PATH) or call.result()


@kind(STRING)
def route(value: object, _: str) -> str:
    text = _nonempty(value)
    if re.match(r"\w+://|//", text):
        raise ValueError('takes only the path, such as "/health". The slot gives host and port.')
    if re.search(r"\s", text):
        raise ValueError("holds a space. Write it as %20.")
    return text if text.startswith("/") else f"/{text}"


@kind(SCALAR)
def header(value: object, _: str) -> str:
    text = as_word(value).strip()
    if not text.isprintable():
        raise ValueError("holds a line break or a control character, which no header can.")
    return text


@kind({"type": ["string", "object", "array"]})
def body(value: object, _: str) -> str:
    if not isinstance(value, dict | list):
        return as_text(value)
    try:
        return as_text(json.dumps(value, allow_nan=False, ensure_ascii=False))
    except (TypeError, ValueError):
        raise ValueError(
            "can't be sent as JSON: it is too long, or holds a date, inf or nan without quotes."
        ) from None
