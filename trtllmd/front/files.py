"""Writes the files in HAProxy's folder. Both functions block, and raise OSError."""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_ROOM = 32 * 1024  # This lets a file name a hundred more servers.


def replace(path: Path, text: str) -> None:
    """Writes so that a reader sees the old text or the new."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise


def update(path: Path, text: str) -> None:
    """Gives the file this text even on a full disk, because requests depend on it.

    The file ends in empty lines, which hold space for a longer text. If no new file can be had,
    the old one is overwritten.
    """
    data = text.encode()
    with suppress(FileNotFoundError):
        if path.read_bytes().rstrip(b"\n") == data.rstrip(b"\n"):
            return
    try:
        replace(path, text + "\n" * _ROOM)
    except OSError:
        if not path.exists() or (size := path.stat().st_size) < len(data):
            raise
        with path.open("r+b") as file:
            file.write(data.ljust(size, b"\n"))
        # A write sets the time before the text, and the gateway reads again only at a new time.
        os.utime(path, ns=(time.time_ns(), time.time_ns()))
