"""Reads NAME=value files, in the syntax that dotenv and systemd's EnvironmentFile share."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from trtllmd.config.files import read_text, refusal
from trtllmd.config.keys import VARIABLE_NAME
from trtllmd.config.kinds import as_text
from trtllmd.config.limits import MAX_ENTRIES

_BLANK = re.compile(r"(?:\s+|[#;].*)*")
_NAME = re.compile(rf"(?:export[ \t]+)?({VARIABLE_NAME})[ \t]*=")
_VALUE = re.compile(
    r"""[ \t]*(?:(?:'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\[\s\S])*)")[ \t]*(?:#.*)?"""
    r"""|(?![ \t'"])(?P<bare>(?:\\\n|.)*))(?:\n|\Z)"""
)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\n": ""} | {char: char for char in '"\\$`'}


class _Entry(NamedTuple):
    start: int
    name: str = ""
    value: str = ""
    error: str = ""


def read_env_file(path: str, *, allows_repeats: bool = True) -> dict[str, str]:
    """Reads the variables, unexpanded. Raises ConfigError, which never quotes a value."""
    return parse_env(read_text(path), path, allows_repeats=allows_repeats)


def parse_env(text: str, path: str, *, allows_repeats: bool = True) -> dict[str, str]:
    values: dict[str, str] = {}
    for start, name, value, error in _entries(text):
        if name in values and not allows_repeats:
            error = f"{name} is on an earlier line too. Rename or remove one."
        if error:
            raise refusal(path, error, text.count("\n", 0, start) + 1)
        values[name] = value
        if len(values) > MAX_ENTRIES:
            raise refusal(path, f"sets more than {MAX_ENTRIES} variables, which is the limit.")
    return values


def sound_assignments(text: str) -> list[tuple[str, str]]:
    """Returns the names and values of a file, without its bad lines and what exceeds the limit."""
    sound = ((one.name, one.value) for one in _entries(text) if not one.error)
    return list(islice(sound, MAX_ENTRIES))


def _entries(text: str) -> Iterator[_Entry]:
    """Yields each assignment or bad line. After a bad one, it goes on with the next line."""
    at = 0
    while (blank := _BLANK.match(text, at)) and (start := blank.end()) < len(text):
        try:
            name, value, at = _assignment(text, start)
            yield _Entry(start, name, value)
        except ValueError as error:
            at = text.find("\n", start) + 1 or len(text)
            yield _Entry(start, error=str(error))


def _assignment(text: str, at: int) -> tuple[str, str, int]:
    name = _NAME.match(text, at)
    if not name:
        rule = "A name holds letters, digits, _, . and -."
        raise ValueError(f"expected NAME=value, or a comment that starts with #. {rule}")
    found = _VALUE.match(text, name.end())
    if not found:
        raise ValueError("a quote is not closed, or text follows it. Quote the whole value.")
    if found["bare"] is not None:
        # In NAME=a#b the # is part of the value.
        value = re.split(r"[ \t]#", found[0].replace("\\\n", ""))[0].strip()
    elif found["double"] is not None:
        value = re.sub(r"\\([\s\S])", lambda pair: _ESCAPES.get(pair[1], pair[0]), found["double"])
    else:
        value = found["single"]
    return name[1], as_text(value), found.end()
