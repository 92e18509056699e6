"""The files that a group leaves in /dev/shm."""

import fcntl
import os
import struct
from collections.abc import Callable
from contextlib import suppress

from trtllmd.common.files import is_our_folder, remove_tree
from trtllmd.common.folders import SHM_DIR
from trtllmd.host import shm_scratch, unpacked_envs

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # a Python built on an old glibc has no names for these
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


def sweep(
    shm_prefix: str, tmp_dir: str, called_off: Callable[[], bool] = lambda: False
) -> list[str]:
    """Removes a slot's files once its group is gone. Returns the mounts among them, which stay.

    Anyone can create any name in /dev/shm, so a file must be ours by owner as well as by name.
    """
    assert shm_prefix, "an empty prefix would match every file"
    mounts, names = [], []
    with suppress(OSError):
        if is_our_folder(tmp_dir):
            shm_scratch.remove_noted(tmp_dir)
            unpacked_envs.remove_noted(tmp_dir, called_off)
    with suppress(OSError):
        names = os.listdir(SHM_DIR)
    # sem_open("/NAME") makes the file sem.NAME.
    ours = [name for name in names if name.removeprefix("sem.").startswith(shm_prefix)]
    for path in (tmp_dir, *(os.path.join(SHM_DIR, name) for name in ours)):
        with suppress(OSError):
            if os.lstat(path).st_uid == os.geteuid():
                mounts += remove_tree(path, called_off)
    return mounts


def claim(node_id: str) -> bool:
    """Claims a node id until our exit. Returns False if another daemon on this /dev/shm has it.

    A lock on one byte of the folder itself leaves no file behind.
    """

    def lock(command: int, kind: int) -> int:
        asked = _FLOCK.pack(kind, os.SEEK_SET, int(node_id, 16), 1, 0)
        return int(_FLOCK.unpack(fcntl.fcntl(folder, command, asked))[0])

    try:
        folder = os.open(SHM_DIR, os.O_RDONLY | os.O_DIRECTORY)
        lock(_F_OFD_SETLK, fcntl.F_RDLCK)
        if lock(_F_OFD_GETLK, fcntl.F_WRLCK) == fcntl.F_UNLCK:
            return True
    except OSError:
        return True
    os.close(folder)
    return False
