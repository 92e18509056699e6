"""Finds out whether a gateway process still runs its event loop."""

import asyncio
import signal
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path

from trtllmd.common.folder_calls import FolderCalls
from trtllmd.common.tasks import first, sleep_awake
from trtllmd.front.master import connect
from trtllmd.groups.base import Group

_INTERVAL, _TIMEOUT = 10.0, 5.0
# A kill breaks every request in the process's hands, so one that is only slow gets half a minute.
_MAX_MISSES = 6


async def until_hung(group: Group, path: Path, folder: FolderCalls) -> None:
    """Returns once the process at this socket hangs. If a signal has stopped it, it is resumed."""
    misses = 0
    while misses < _MAX_MISSES:
        await asyncio.sleep(0 if misses else _INTERVAL)
        misses = misses + 1 if await _ignores_a_client(path, folder) else 0
        if misses and group.child:
            group.signal(group.child, signal.SIGCONT)


async def _ignores_a_client(path: Path, folder: FolderCalls) -> bool:
    """Says whether the process fails to hang up on a client that has nothing to send.

    That needs no request, which would be logged. A socket that can't be reached proves nothing.
    """
    with suppress(OSError), await folder.call(partial(connect, path)) as connection:
        connection.shutdown(socket.SHUT_WR)
        reading = asyncio.ensure_future(asyncio.get_running_loop().sock_recv(connection, 1))
        try:
            return await first(asyncio.shield(reading), sleep_awake(_TIMEOUT)) == 1
        finally:
            reading.cancel()
            await asyncio.wait([reading])  # The loop must let go of the socket before it closes.
    return False
