"""Writes the log of one launch. Runs in the shim, so it imports next to nothing.

A log is a series of parts that are never renamed: a reader's place stays valid across rotation.
"""

import os

CURRENT = "current.log"


def part_path(folder: str, launch: int, part: int) -> str:
    return os.path.join(folder, f"{launch:06d}-{part:03d}.log")


def log_parts(folder: str) -> list[tuple[int, int]]:
    """Every (launch, part) in the folder, oldest first."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    parts = []
    for name in names:
        launch, _, part = name.removesuffix(".log").partition("-")
        if launch.isdecimal() and part.isdecimal():
            found = int(launch), int(part)
            if part_path("", *found) == name:
                parts.append(found)
    return sorted(parts)


class LogWriter:
    """Never raises: what the disk refuses is counted and dropped, so that the server goes on."""

    def __init__(self, folder: str, launch: int, max_size: int, keep: int) -> None:
        self._folder, self._launch, self._max_size, self._keep = folder, launch, max_size, keep
        self._part = 0
        self._file: int | None = None
        self._size = 0
        self._mid_line = False
        self._dropped = 0
        try:
            self._open()
        except OSError:
            return  # every write tries again

    def write(self, data: bytes) -> None:
        if self._dropped:
            gap = f"\n[trtllmd] {self._dropped} bytes of this log could not be written\n"
            if self._append(gap.encode()):
                self._dropped += len(data)
                return
        self._dropped = self._append(data)

    def _append(self, data: bytes) -> int:
        """Returns how many bytes were not written."""
        try:
            while data:
                file = self._open() if self._file is None else self._file
                if fits := self._fitting(data):
                    written = os.write(file, data[:fits])
                    self._size += written
                    self._mid_line = data[written - 1 : written] != b"\n"
                    data = data[written:]
                else:
                    os.close(file)
                    self._file = None
                    self._part += 1
        except OSError:
            return len(data)
        return 0

    def _fitting(self, data: bytes) -> int:
        """How much goes into this part. Parts end between lines wherever they can."""
        room = self._max_size - self._size
        if len(data) <= room:
            return len(data)
        whole_lines = data.rfind(b"\n", 0, room) + 1
        return whole_lines or (room if self._mid_line or not self._size else 0)

    def _open(self) -> int:
        os.makedirs(self._folder, 0o750, exist_ok=True)
        path = part_path(self._folder, self._launch, self._part)
        older = [p for p in log_parts(self._folder) if p < (self._launch, self._part)]
        for old in older[: max(len(older) - self._keep, 0)]:
            _unlink(part_path(self._folder, *old))
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o640)
        self._size, self._mid_line = 0, False
        link = os.path.join(self._folder, CURRENT)
        if os.path.islink(link):
            _unlink(link)
        try:
            os.symlink(os.path.basename(path), link)
        except OSError:
            return self._file  # the link is only a convenience
        return self._file


def _unlink(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        return
