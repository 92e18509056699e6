"""Logs and events, as lines of JSON that can go on for as long as the client listens."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterable

from trtllmd.common.tasks import in_thread
from trtllmd.logs.lines import Line, LineParser
from trtllmd.logs.reader import read_from
from trtllmd.logs.tail import tail
from trtllmd.supervisor.events import EventLog

_POLL = 0.1
_CHUNK = 64 * 1024


async def log_lines(
    folder: str,
    launch: int,
    count: int,
    rank: int | None,
    follow: bool,
    redact: Callable[[str], str],
) -> AsyncIterator[bytes]:
    def encode(lines: Iterable[Line], number: int) -> bytes:
        return _ndjson(
            {"launch": number, "rank": line.rank, "text": redact(line.text)}
            for line in lines
            if rank is None or line.rank == rank
        )

    lines, position = await in_thread(tail, folder, launch, count, rank)
    yield await in_thread(encode, lines, launch)
    parser = LineParser()
    while follow:
        data, after = read_from(folder, position, _CHUNK, across_launches=True)
        if after.launch != position.launch:
            yield encode(parser.flush(), position.launch)
            parser = LineParser()
        position = after
        yield encode(parser.feed(data), position.launch)
        await asyncio.sleep(0 if data else _POLL)


async def event_lines(
    events: EventLog, slots: set[str], limit: int, follow: bool
) -> AsyncIterator[bytes]:
    seen, keep = 0, limit
    while True:
        fresh = [e for e in events.entries if e.seq > seen and (not slots or e.slot in slots)]
        seen = events.entries[-1].seq if events.entries else 0
        yield _ndjson(entry.model_dump() for entry in fresh[max(len(fresh) - keep, 0) :])
        if not follow:
            return
        keep = len(events.entries) + 1
        if not events.entries or events.entries[-1].seq == seen:
            await events.added.wait()


def _ndjson(objects: Iterable[object]) -> bytes:
    return "".join(json.dumps(one) + "\n" for one in objects).encode()
