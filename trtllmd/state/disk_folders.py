"""A slot's folders on disk. All of this blocks, and follows no link."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress

from trtllmd.common.files import is_our_folder, remove_tree
from trtllmd.common.units import format_size

_MIN_ROOM = 64 * 2**20


def prepare(cache_dir: str, scratch_dir: str) -> str | None:
    """Makes both folders. Returns why they can't be used, or None."""
    try:
        os.makedirs(os.path.dirname(cache_dir), 0o750, exist_ok=True)
        usage = os.statvfs(os.path.dirname(cache_dir))
        if usage.f_blocks and (free := usage.f_bavail * usage.f_frsize) < _MIN_ROOM:
            return f"only {format_size(free)} is free there"
        for folder in (cache_dir, scratch_dir):
            with suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            # Servers run code from it, so one that a stranger made would be a way in.
            if not is_our_folder(folder):
                return f"{folder} is not a folder of this user's"
    except OSError as error:
        return error.strerror
    return None


def remove(folder: str, called_off: Callable[[], bool]) -> list[str]:
    """Removes the folder if it is ours. Returns the mounts in it, which stay."""
    return remove_tree(folder, called_off) if is_our_folder(folder) else []


def trim(
    cache_dir: str, limit: int, mount_points: Callable[[], set[str]], called_off: Callable[[], bool]
) -> list[str]:
    """Removes whole entries, the one written longest ago first, until the rest fit. Returns them.

    Half a tool's cache may be worse than none, so `called_off` is asked only between entries.
    """
    removed = []
    with suppress(OSError):
        names = os.listdir(cache_dir) if is_our_folder(cache_dir) else []
        real, mounts = os.path.realpath(cache_dir), mount_points() if names else set()
        entries = sorted((*_measure(os.path.join(real, name), mounts), name) for name in names)
        total = sum(size for _, size, _ in entries)
        # One that can never fit goes first, so that it does not take the others with it.
        for _, size, name in sorted(entries, key=lambda entry: entry[1] <= limit):
            if total > limit and not called_off():
                remove_tree(os.path.join(cache_dir, name))
                removed.append(name)
                total -= size
    return removed


def _measure(path: str, mounts: set[str]) -> tuple[float, int]:
    """Returns when anything under the path was last written, and its size on disk."""
    written, size, unvisited = 0.0, 0, [path]
    while unvisited:
        if (path := unvisited.pop()) in mounts:
            continue
        with suppress(OSError):
            status = os.lstat(path)
            written, size = max(written, status.st_mtime), size + status.st_blocks * 512
            if stat.S_ISDIR(status.st_mode):
                unvisited += (os.path.join(path, name) for name in os.listdir(path))
    return written, size
