"""The file that a server's --api-key-file names, which has a key on each line."""

from collections.abc import Iterator

from trtllmd.common.errors import Problem, Severity
from trtllmd.models.files import Unreadable, read_text

_MAX_BYTES = 2**20


def first_key(path: str) -> str | None:
    lines = map(str.strip, read_text(path, _MAX_BYTES).splitlines())
    return next(filter(_is_key, lines), None)


def unsendable_keys(path: str) -> Iterator[Problem]:
    """Finds the first line that, taken byte for byte as llama.cpp does, no client could send."""
    try:
        lines = read_text(path, _MAX_BYTES, encoding="utf-8").split("\n")
    except Unreadable:  # The file may exist only where the server runs.
        return
    keys = {number: line for number, line in enumerate(lines, 1) if _is_key(line.strip("\ufeff\r"))}
    lost = [number for number, key in keys.items() if key != key.strip() or not key.isprintable()]
    if lost:
        message = "the server takes a Windows line end, a byte order mark or a stray space for "
        message += "part of the key, so this one lets no client in. Save it as UTF-8 with LF."
        severity = Severity.ABSENT if len(lost) == len(keys) else Severity.WARNING
        yield Problem(message, path, lost[0], key="args", severity=severity)


def _is_key(line: str) -> bool:
    return bool(line) and not line.startswith("#")
