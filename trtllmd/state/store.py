"""Writes one folder's files for a running daemon, in the background.

A full or hung disk costs no server: what it refuses is tried again until it is taken.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from trtllmd.common.folder_calls import FolderCalls, Hung
from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import Pulse
from trtllmd.state import files
from trtllmd.state.records import Stored

Write = Callable[[], None]
_RETRY = 2.0
_AT_ONCE = 16  # One call makes only so many writes, or it could be taken for hung.


class Store:
    def __init__(self, folder: str, tasks: Tasks, on_trouble: Callable[[OSError | None], None]):
        self.folder = FolderCalls(folder)
        self.trouble: OSError | None = None
        self._tasks, self._on_trouble = tasks, on_trouble
        self._latest: dict[Path, Write] = {}
        self._pending: dict[Path, Write] = {}
        self._waiters: list[asyncio.Future[bool]] = []
        self._hurry = Pulse()
        self._writer: asyncio.Task[None] | None = None

    @property
    def is_busy(self) -> bool:
        """Says whether writes are under way that should soon succeed."""
        return self._writer is not None and self.trouble is None

    def save(self, path: Path, record: Stored, *, durable: bool = False) -> None:
        """Queues the record's write. With `durable`, it outlasts a power cut once written."""
        self.write(path, partial(files.save, path, record, durable=durable))

    def holds(self, path: Path, record: Stored) -> None:
        """Notes a record that is on disk already, so that `write_all_again` covers it."""
        self._latest[path] = partial(files.save, path, record)

    def write(self, path: Path, write: Write) -> None:
        """Queues a write, in place of any earlier one of that path which has not begun."""
        self._latest[path] = self._pending[path] = write
        self._begin()

    def discard(self, path: Path) -> None:
        self.write(path, partial(path.unlink, missing_ok=True))
        del self._latest[path]

    def write_all_again(self) -> None:
        """Queues every file's latest write again, for a folder that was removed."""
        self._pending = self._latest | self._pending
        self._begin()

    async def write_missing(self) -> None:
        """Queues the files again that were removed from a folder that is still there."""
        paths = [] if self._writer else [*self._latest]
        with suppress(OSError):
            for path in await self.folder.check(lambda: [p for p in paths if not p.exists()]):
                if write := self._latest.get(path):
                    self.write(path, write)

    async def flush(self) -> bool:
        """Waits for the writes so far, and says whether all succeeded.

        A hung folder costs only one wait.
        """
        if self._writer is None or self.folder.is_hung:
            return self._writer is None
        self._waiters.append(asyncio.get_running_loop().create_future())
        self._hurry.fire()
        return await self._waiters[-1]

    def _begin(self) -> None:
        if self._writer is None:
            self._writer = self._tasks.spawn(self._work)

    async def _work(self) -> None:
        while self._pending or self._waiters:
            writes, self._pending = self._pending, {}
            waiters, self._waiters = self._waiters, []
            errors = await self._write(writes)
            self._pending = {path: writes[path] for path in errors} | self._pending
            self.trouble = next(iter(errors.values()), None)
            self._on_trouble(self.trouble)
            for waiter in waiters:
                with suppress(asyncio.InvalidStateError):
                    waiter.set_result(not errors)
            if errors and not self._waiters:
                await self._hurry.wait(_RETRY)
        self._writer = None

    async def _write(self, writes: dict[Path, Write]) -> dict[Path, OSError]:
        errors, left = dict[Path, OSError](), list(writes.items())
        for at in range(0, len(left), _AT_ONCE):
            some = dict(left[at : at + _AT_ONCE])
            try:
                errors |= await self.folder.call(partial(_attempt, some))
            except Hung as error:
                errors |= dict.fromkeys(some, error)
        return errors


def _attempt(writes: dict[Path, Write]) -> dict[Path, OSError]:
    errors = {}
    for path, write in writes.items():
        try:
            write()
        except OSError as error:
            errors[path] = error
    return errors
