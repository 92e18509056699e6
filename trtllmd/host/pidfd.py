"""Follows the end of a process that is not our child."""

import asyncio
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trtllmd.common.tasks import first, readable
from trtllmd.host import procfs

# From linux/pidfd.h. Before Linux 6.15 the call fails, or leaves the flag unset.
_GET_INFO, _INFO_EXIT = 0xC040FF0B, 1 << 3
_INFO = struct.Struct("=Q52xi")  # what is asked and given; the wait status
_PIDFD_THREAD = os.O_EXCL  # Linux knows it from 6.9 on.
# Threads that come and go with each request must not keep the daemon busy.
_PAUSE_AFTER_A_THREAD = 1.0


@contextmanager
def spare_pidfd(pid: int, flags: int = 0) -> Iterator[int | None]:
    """Gives a pidfd, or None if there is none or the daemon is short of descriptors."""
    pidfd = procfs.open_pidfd(pid, flags)
    if pidfd is not None and not procfs.can_spare(pidfd):
        os.close(pidfd)
        pidfd = None
    try:
        yield pidfd
    finally:
        if pidfd is not None:
            os.close(pidfd)


def collected_status(pidfd: int) -> int | None:
    """Returns the wait status of a process that was reaped after the pidfd was opened."""
    try:
        given, status = _INFO.unpack(fcntl.ioctl(pidfd, _GET_INFO, _INFO.pack(_INFO_EXIT, 0)))
    except OSError:
        return None
    return int(status) if given & _INFO_EXIT else None


async def threads_killed(pid: int) -> None:
    """Returns when a process begins to end, if its threads show that. Otherwise it waits forever.

    The last thread to go frees the process's memory, on a GPU too, which can take seconds. Its
    sockets and pipes stay open until then, so neither a client nor its parent notices. All other
    threads are gone at once. Of any two, then, one tells of the end.
    """
    with suppress(OSError):
        while threads := [int(one) for one in procfs.listing(pid, "task")][1:3]:
            await first(*map(_thread_exited, threads))
            if (process := procfs.find(pid)) is None or process.is_ending:
                return
            await asyncio.sleep(_PAUSE_AFTER_A_THREAD)
    await asyncio.Future()


async def _thread_exited(thread: int) -> None:
    with spare_pidfd(thread, _PIDFD_THREAD) as pidfd:
        await (asyncio.Future() if pidfd is None else readable(pidfd))
