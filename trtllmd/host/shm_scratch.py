"""Scratch files that libraries make in /dev/shm, and that stay there if their process is killed.

Their names show no slot. So one that a launch is seen to use gets a note in that launch's tmp_dir,
where any later daemon finds it too. The note is a symlink that holds the file's inode number.
"""

import fcntl
import os
import re
import signal
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from trtllmd.common.folders import SHM_DIR
from trtllmd.host import procfs

# Only these are known to be of no use to anyone once their processes are gone. A server may also
# map a client's region, or weights that somebody keeps in /dev/shm.
_NAMES = re.compile(
    r"""
      psm_[0-9a-f]{8} | sem\.(mp|loky)-.+                   # Python's multiprocessing, and joblib
    | nccl-\w{6} | cuda\.shm\..+ | torch_\d+_\d+_\d+
    | vllm_(dist|offload|ec)_.+
    | sgl_shm_.+ | sglang_(loads|host_pool)_.+
    | __KMP_REGISTERED_LIB_(?P<pid>\d+)_\d+                 # LLVM's OpenMP does not keep it mapped.
    """,
    re.VERBOSE,
)
_NOTE = ".uses-"
_IN_CREATE = 0x100


class ScratchFile(NamedTuple):
    name: str
    inode: int


def open_notices() -> int | None:
    """Returns a descriptor that gets data when a file is made, or None if the user has too many."""
    descriptor: int = procfs.LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    if descriptor < 0:
        return None
    if procfs.LIBC.inotify_add_watch(descriptor, os.fsencode(SHM_DIR), _IN_CREATE) < 0:
        os.close(descriptor)
        return None
    return descriptor


def present() -> set[ScratchFile]:
    """Returns the scratch files of this user."""
    return set(filter(None, map(_look_up, os.listdir(SHM_DIR))))


def note_used(files: Iterable[ScratchFile], pids: Collection[int], tmp_dir: str) -> None:
    """Notes those of the files that these processes use, and drops the notes of removed files."""
    mapped = _mapped_inodes(pids)
    for file in _noted(tmp_dir):
        with suppress(OSError):
            if _look_up(file.name) != file:
                os.unlink(os.path.join(tmp_dir, _NOTE + file.name))
    for file in files:
        if file.inode in mapped or _pid_in(file.name) in pids:
            with suppress(OSError):
                os.symlink(str(file.inode), os.path.join(tmp_dir, _NOTE + file.name))


def remove_noted(tmp_dir: str) -> None:
    """Removes the files that were noted for a launch that is gone, unless another uses them too."""
    for file in _noted(tmp_dir):
        with suppress(OSError):
            if _look_up(file.name) == file:
                _remove_if_unused(os.path.join(SHM_DIR, file.name))


def _look_up(name: str) -> ScratchFile | None:
    """Returns what has this name in /dev/shm now, if that is a scratch file of this user."""
    if _NAMES.fullmatch(name):
        with suppress(FileNotFoundError):
            status = os.lstat(os.path.join(SHM_DIR, name))
            if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid():
                return ScratchFile(name, status.st_ino)
    return None


def _mapped_inodes(pids: Iterable[int]) -> set[int]:
    """Returns the inodes in /dev/shm that these processes have mapped.

    Names would not do, as a semaphore is mapped under a temporary one.
    """
    device = os.stat(SHM_DIR).st_dev
    line = re.compile(rb" %02x:%02x (\d+) " % (os.major(device), os.minor(device)))
    return {int(inode) for pid in pids for inode in line.findall(procfs.read(pid, "maps"))}


def _pid_in(name: str) -> int | None:
    match = _NAMES.fullmatch(name)
    return int(match["pid"]) if match and match["pid"] else None


def _noted(tmp_dir: str) -> set[ScratchFile]:
    found = set()
    with suppress(OSError):
        for note in (name for name in os.listdir(tmp_dir) if name.startswith(_NOTE)):
            with suppress(OSError, ValueError):
                inode = int(os.readlink(os.path.join(tmp_dir, note)))
                found.add(ScratchFile(note.removeprefix(_NOTE), inode))
    return found


def _remove_if_unused(path: str) -> None:
    """Raises OSError if any process, in whatever namespace, has the file open or mapped."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        # Whoever opens a leased file sends us a signal, and the usual one, SIGIO, would end us.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        os.unlink(path)
    finally:
        os.close(descriptor)
