"""Reads NAME=value files, in the syntax that dotenv and systemd's EnvironmentFile share."""

import re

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


def read_env_file(path: str, *, allows_repeats: bool = True) -> dict[str, str]:
    """Reads the variables, unexpanded. Raises ConfigError, which never quotes a value."""
    return parse_env(read_text(path), path, allows_repeats=allows_repeats)


def parse_env(text: str, path: str, *, allows_repeats: bool = True) -> dict[str, str]:
    values: dict[str, str] = {}
    at = 0
    while (blank := _BLANK.match(text, at)) and (at := blank.end()) < len(text):
        try:
            name, value, end = _assignment(text, at)
            if name in values and not allows_repeats:
                raise ValueError(f"{name} is on an earlier line too. Rename or remove one.")
        except ValueError as error:
            raise refusal(path, str(error), text.count("\n", 0, at) + 1) from None
        values[name], at = value, end
        if len(values) > MAX_ENTRIES:
            raise refusal(path, f"sets more than {MAX_ENTRIES} variables, which is the limit.")
    return values


def sound_variables(text: str) -> dict[str, str]:
    """Returns the variables of a file that has errors, as if the lines with those were gone."""
    values: dict[str, str] = {}
    at = 0
    while (blank := _BLANK.match(text, at)) and (at := blank.end()) < len(text):
        try:
            name, value, at = _assignment(text, at)
            values[name] = value
        except ValueError:
            at = text.find("\n", at) + 1 or len(text)
    return values if len(values) <= MAX_ENTRIES else {}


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
