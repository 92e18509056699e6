"""Reads a text file in UTF-8, without hanging on what is not a file."""

import io
import os
import stat
from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

from trtllmd.common.errors import ConfigError, Problem
from trtllmd.common.folder_calls import TIMEOUT, Call, Hung
from trtllmd.common.text import printable
from trtllmd.common.units import format_size
from trtllmd.config.limits import MAX_BYTES

T = TypeVar("T")
_SHORT_TIMEOUT = 0.25
_ADVICE = {
    FileNotFoundError: " Check the path, or create the file.",
    PermissionError: " Let this user read it, and enter the folders above it.",
}


def refusal(path: str, message: str, line: int = 0) -> ConfigError:
    return ConfigError([Problem(message, printable(path), line)])


def read_text(path: str, *, pipes: bool = False, errors: str = "strict") -> str:
    """Returns the file's text, with plain newlines for line ends. Raises ConfigError."""
    try:
        # Opening a FIFO blocks and opening a device can act on it, so look first.
        mode = os.stat(path).st_mode
        if not (stat.S_ISREG(mode) or (pipes and stat.S_ISFIFO(mode))):
            what = "a folder" if stat.S_ISDIR(mode) else "a pipe, socket or device"
            raise refusal(path, f"is {what}. Name a regular file.")
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        advice = _ADVICE.get(type(error), "")
        raise refusal(path, f"can't be read: {error.strerror}.{advice}") from None
    except ValueError:
        raise refusal(path, "is not a possible file name.") from None
    return decode(data, path, errors)


def read_what_is_text(path: str) -> str:
    """Reads a file so that a byte that is not UTF-8 spoils only the value that holds it."""
    return read_text(path, errors="surrogateescape")


def reader(read: Callable[[str], T]) -> Callable[[str], T | ConfigError | Hung]:
    """Returns a function that reads each file once, and returns its content or the error.

    One dead mount may hold the files of many slots, and costs one long wait.
    """
    timeout = TIMEOUT

    @cache
    def attempt(path: str) -> T | ConfigError | Hung:
        nonlocal timeout
        try:
            return Call(path, partial(read, path)).result(timeout)
        except (ConfigError, Hung) as error:
            timeout = _SHORT_TIMEOUT if isinstance(error, Hung) else timeout
            return error

    return attempt


def decode(data: bytes, path: str, errors: str = "strict") -> str:
    if len(data) > MAX_BYTES:
        raise refusal(path, f"is larger than {format_size(MAX_BYTES)}, which is the limit.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors=errors).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise refusal(path, "is not UTF-8. Save it as UTF-8.", line) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise refusal(path, "holds a NUL byte, so it is not text. Save it as UTF-8.", line)
    return text
