"""Finds the requests on which no byte moves, by comparing readings of a worker's streams.

HAProxy can't say how long a stream has been silent: it prints only the time left of a timeout, and
rounds ours to the hour. So silence counts from the first reading that showed the same byte counts.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from trtllmd.front.endpoints import HTTP
from trtllmd.front.master import Master

# Readings are about a second apart. A longer gap may be a pause of the machine, in which no byte
# could move, so it counts as one slice does in an AwakeTimer.
_LONGEST_STEP = 2.0
_HEAD = re.compile(r"^(0x[0-9a-f]+): \[[^]]*\] id=(\d+) ", re.MULTILINE)
_SERVER = re.compile(r"^  backend=(\S+) .*\n  server=(\S+) ", re.MULTILINE)
# Older releases print the bytes received as `total`, and those yet to be sent on as `o`.
# Newer ones print `in` and `out` for each side.
_BYTES = re.compile(r" (?:total|o|in|out)=(\d+)")
# An HTTP request that lacks part of its body and has no answer. `sub=1` says that HAProxy waits to
# read from the client, and not to write to the server. A gRPC call is left out, as it may keep its
# side open while it waits for an answer.
_UPLOAD = re.compile(
    rf"^  backend={HTTP}:.* req\.st=MSG_DATA rsp\.st=MSG_RPBEFORE "
    r".*^  scf=[^\n]* sub=1\b.*^  scb=[^\n]* sub=1\b",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Stream:
    """One request, gRPC call or WebSocket. Two readings are equal if no byte moved in between."""

    pid: int
    pointer: str
    number: int  # HAProxy gives the pointer to a later stream, but not the number
    moved: tuple[str, ...]
    is_upload: bool = False  # Only its client can take the next step.


class Silence:
    """Remembers for how long each stream to a server has been as it is now."""

    def __init__(self) -> None:
        self._readings: dict[str, tuple[float, dict[Stream, float]]] = {}

    def overdue(
        self, server: str, streams: Iterable[Stream], seconds: float, now: float
    ) -> list[Stream]:
        """Takes a reading, and returns the streams that have been the same for `seconds`."""
        then, before = self._readings.get(server, (now, {}))
        step = min(now - then, _LONGEST_STEP)
        silent = {stream: before[stream] + step if stream in before else 0 for stream in streams}
        self._readings[server] = now, silent
        return [stream for stream in silent if stream in before and silent[stream] >= seconds]

    def keep_only(self, servers: Collection[str]) -> None:
        self._readings = {name: one for name, one in self._readings.items() if name in servers}


async def read_streams(master: Master, pid: int, servers: Collection[str]) -> list[Stream]:
    """Returns the worker's streams to these servers, each of which is named BACKEND/SERVER."""
    _, *parts = _HEAD.split(await master.ask_worker(pid, "show sess all"))
    return [
        Stream(pid, pointer, int(number), tuple(_BYTES.findall(text)), bool(_UPLOAD.search(text)))
        for pointer, number, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        if (target := _SERVER.search(text)) and "/".join(target.groups()) in servers
    ]


async def close(master: Master, stream: Stream) -> bool:
    """Closes the stream, and returns False if it has moved or ended since it was read.

    HAProxy closes by pointer, so this first makes sure that no other stream has the pointer now.
    """
    text = await master.ask_worker(stream.pid, f"show sess {stream.pointer}")
    head = _HEAD.search(text)
    if not head or (int(head[2]), tuple(_BYTES.findall(text))) != (stream.number, stream.moved):
        return False
    return not (await master.ask_worker(stream.pid, f"shutdown session {stream.pointer}")).strip()
