"""Logs and events, as lines of JSON that can go on for as long as the client listens."""

import asyncio
import json
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import TypeVar

from trtllmd.common.folder_calls import TIMEOUT, FolderCalls, Hung
from trtllmd.logs.follower import Follower, LogLine, LogQuery, NoSuchLog
from trtllmd.logs.reader import Position
from trtllmd.node.errors import Refused
from trtllmd.slot.slot import Slot
from trtllmd.state.eventlog import EventLog

T = TypeVar("T")
_POLL = 0.1
_SEARCH_TIMEOUT = 60.0
_LINES_AT_ONCE = 500


class LogSource:
    """One slot's log, for one client."""

    def __init__(
        self, slot: Slot, folder: FolderCalls, query: LogQuery, turns: asyncio.Semaphore
    ) -> None:
        """Clients share the `turns`, so that their threads don't starve the event loop."""
        self.slot, self._slot, self._folder, self._query = slot.name, slot, folder, query
        self._turns = turns
        self.unsent: deque[LogLine] = deque()

    async def open(self, cursor: Position | None) -> None:
        path, query = self._folder.path, self._query
        if cursor:
            self.follower = Follower.at(path, cursor, query.rank)
            return
        try:
            await self._call(partial(os.path.isdir, path))
            opening = partial(Follower.of, path, self._slot.shown_launch, query)
            self.follower = await self._call(opening, _SEARCH_TIMEOUT)
        except Hung:
            raise Refused(f"{path} does not answer; is its mount hung?") from None
        except NoSuchLog:
            which = "an earlier launch" if query.previous else f"launch {query.launch}"
            raise Refused(f"no log of {which} of {self.slot} is kept.") from None

    async def fill(self) -> bool:
        """False if there is no line: for now, or of the past."""
        while not self.unsent:
            reading = partial(self.follower.read, self._slot.running_launches)
            if (lines := await self._call(reading)) is None:
                return False
            self.unsent += lines
        return True

    async def _call(self, work: Callable[[], T], timeout: float = TIMEOUT) -> T:
        async with self._turns:
            return await self._folder.call(work, timeout)


async def log_lines(
    sources: list[LogSource],
    redact: Callable[[str], str],
    cursors: Mapping[str, Position] | None,
    *,
    follow: bool,
    timed: bool,
    named: bool,
) -> AsyncIterator[bytes]:
    """With `cursors`, even none, each object has one that another daemon can go on from.

    Some objects then hold nothing else.
    """

    def entry(source: LogSource, after: Position, line: LogLine | None = None) -> dict[str, object]:
        said = (
            {"launch": after.launch, "rank": line.rank, "text": redact(line.text)} if line else {}
        )
        return {
            **({"slot": source.slot} if named else {}),
            **said,
            **({"time": line.time} if line and timed else {}),
            **({} if cursors is None else {"cursor": ".".join(map(str, after))}),
        }

    def take(source: LogSource) -> dict[str, object]:
        line = source.unsent.popleft()
        return entry(source, line.after, line)

    for source in sources:
        await source.open((cursors or {}).get(source.slot))
    yield b""
    with suppress(Hung):
        left = [source for source in sources if await source.fill()]
        while left:  # the past, in the order of time
            batch: list[object] = []
            while len(batch) < _LINES_AT_ONCE and all(source.unsent for source in left):
                batch.append(take(min(left, key=lambda source: source.unsent[0].time or 0)))
            yield _ndjson(batch)
            left = [source for source in left if await source.fill()]
    if cursors is not None:
        yield _ndjson(entry(source, source.follower.position) for source in sources)
    while follow:
        is_quiet = True
        for source in sources:
            with suppress(Hung):
                is_quiet &= not await source.fill()
            yield _ndjson(take(source) for _ in range(min(len(source.unsent), _LINES_AT_ONCE)))
        await asyncio.sleep(_POLL if is_quiet else 0)


async def event_lines(
    events: EventLog, slots: set[str], limit: int, follow: bool, since: float
) -> AsyncIterator[bytes]:
    seen, keep = 0, limit
    while True:
        fresh = [e for e in events.entries if e.seq > seen and (not slots or e.slot in slots)]
        fresh = [e for e in fresh if e.time >= since]
        seen = events.entries[-1].seq if events.entries else 0
        yield _ndjson(entry.model_dump() for entry in fresh[max(len(fresh) - keep, 0) :])
        if not follow:
            return
        keep = len(events.entries) + 1
        if not events.entries or events.entries[-1].seq == seen:
            await events.added.wait()


def _ndjson(objects: Iterable[object]) -> bytes:
    return "".join(json.dumps(one) + "\n" for one in objects).encode()
