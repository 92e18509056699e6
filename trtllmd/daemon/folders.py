"""The daemon's three folders: makes and locks them, and makes them again if they are removed."""

import asyncio
import errno
import fcntl
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from trtllmd.common.errors import ConfigError, Problem
from trtllmd.common.files import is_our_folder
from trtllmd.common.folder_calls import Call, FolderCalls, Hung
from trtllmd.common.tasks import until_beat
from trtllmd.config.settings import FOLDER_KEYS, NodeSettings
from trtllmd.host import procfs
from trtllmd.state.paths import Paths
from trtllmd.state.warnings import Warnings

_LOCK = "trtllmd.lock"
_INTERVAL = 5.0


class Occupied(Exception):
    """Another daemon has these folders."""


class Folders:
    def __init__(self, node: NodeSettings, keeper: int) -> None:
        self._node, self._keeper = node, keeper
        self._locks: dict[str, int] = {}  # by the folder's real path
        self._made: list[Path] = []
        self._taken: set[str] = set()

    def take(self, hung: list[str], *, must: bool) -> list[str]:
        """Makes and locks the folders until our exit. Returns those that are hung.

        An unusable one raises ConfigError if `must`. If not, servers run, and `keep` tries again.
        """
        hung = list(hung)
        for key in FOLDER_KEYS:
            folder = getattr(self._node, key)
            try:
                if folder in hung:
                    raise Hung(folder)
                Call(folder, partial(self._take, key)).result()
            except OSError as error:
                if isinstance(error, Hung):
                    hung.append(folder)
                if must:
                    step = "Mend its mount" if folder in hung else "Run as its owner"
                    message = f"can't use {error.filename or folder}: {error.strerror}. "
                    message += f"{step}, or set {key} to a folder of this user's."
                    raise ConfigError([Problem(message, key=f"node.{key}")]) from None
        return hung

    def give_back(self) -> None:
        """Removes what a refused start made. It may be root's, and would shut the owner out."""
        for path in reversed(self._made):
            with suppress(OSError):
                if path.name == _LOCK:
                    path.unlink()
                else:
                    path.rmdir()

    async def name_keeper(self, keeper: int) -> None:
        """Names a new keeper in the locks, so that no `trtllmd run` gets in before its daemon."""
        self._keeper = keeper
        for folder, lock in list(self._locks.items()):
            with suppress(OSError):
                await FolderCalls(folder).call(partial(self._sign, lock))

    async def keep(self, key: str, warnings: Warnings, on_usable: Callable[[bool], object]) -> None:
        """Checks a folder every few seconds, and makes and locks it again if need be.

        Each time that it is usable, `on_usable` is told whether it had to be taken anew.
        """
        folder = FolderCalls(getattr(self._node, key))
        while True:
            try:
                on_usable(await folder.check(partial(self._check, key)))
                warnings.clear(key)
            except OSError as error:
                warnings.add(f"{key} {folder.path} can't be used: {error.strerror}", key)
            except Occupied as error:
                warnings.add(str(error), key)
            await asyncio.sleep(until_beat(_INTERVAL))

    def _check(self, key: str) -> bool:
        folder = getattr(self._node, key)
        inner = self._inner(key)
        is_intact = key in self._taken and self._holds(folder) and all(map(Path.is_dir, inner))
        if not is_intact:
            self._take(key)
            self._made.clear()
        usage = os.statvfs(folder)
        if usage.f_flag & os.ST_RDONLY:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        if is_intact and usage.f_blocks and not (usage.f_bavail if os.geteuid() else usage.f_bfree):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return not is_intact

    def _take(self, key: str) -> None:
        folder = Path(getattr(self._node, key))
        self._make(folder, 0o750)
        for inner in self._inner(key):
            if os.path.lexists(inner) and not is_our_folder(inner):
                raise PermissionError(0, "it is not a folder of this user's", str(inner))
        if not self._holds(str(folder)):
            self._lock(folder)
        for inner, mode in self._inner(key).items():
            self._make(inner, mode)
            inner.chmod(mode)
        self._taken.add(key)

    def _inner(self, key: str) -> dict[Path, int]:
        """Returns the folders that must be inside this one, each with its mode."""
        paths = Paths(self._node)
        return {
            "runtime_dir": {paths.private: 0o700},
            "state_dir": {paths.histories: 0o750, paths.versions: 0o700},
        }.get(key, {})

    def _make(self, folder: Path, mode: int) -> None:
        if not folder.is_dir():
            self._make(folder.parent, 0o777)
            folder.mkdir(mode, exist_ok=True)
            self._made.append(folder)

    def _holds(self, folder: str) -> bool:
        lock = self._locks.get(os.path.realpath(folder))
        with suppress(FileNotFoundError):
            there = os.stat(os.path.join(folder, _LOCK))
            return lock is not None and os.path.samestat(there, os.fstat(lock))
        return False

    def _lock(self, folder: Path) -> None:
        """Locks a folder. The file also names the keeper, which holds it between two daemons."""
        path = folder / _LOCK
        is_new = not os.path.lexists(path)
        lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            self._claim(lock, folder)
        except BaseException:
            os.close(lock)
            raise
        if is_new:
            self._made.append(path)
        if (stale := self._locks.get(real := os.path.realpath(folder))) is not None:
            os.close(stale)
        self._locks[real] = lock

    def _claim(self, lock: int, folder: Path) -> None:
        holder = None
        with suppress(ValueError, TypeError):
            boot, pid, start = json.loads(os.read(lock, 1024))
            holder = pid if boot == procfs.boot_id() and procfs.running(pid, start) else None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = holder not in (None, self._keeper)
        # The lock may also be held by a thread of our last daemon, stuck on a dead mount.
        except BlockingIOError:
            taken = holder != self._keeper
        if taken:
            who = f" (pid {holder})" if holder else ""
            raise Occupied(
                f"another trtllmd{who} is already running on {folder}. Use `trtllmctl` to talk "
                "to it, or give this one its own runtime_dir, state_dir and log_dir."
            )
        self._sign(lock)

    def _sign(self, lock: int) -> None:
        with suppress(OSError):  # The disk may be full.
            if process := procfs.find(self._keeper):
                claim = json.dumps([procfs.boot_id(), self._keeper, process.start])
                os.pwrite(lock, claim.ljust(100).encode(), 0)
