"""Stops a group without failing a request.

Some servers stop generating at SIGTERM, and get it only once they are idle.

A SIGTERM to mpirun kills the ranks within two seconds, so it goes to the server itself. The other
ranks follow only when that has finished its requests: one that is blocked in model load has no
handler, dies at once, and so aborts the job. The state machine sends SIGKILL at `stop_timeout`.
"""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from trtllmd.common.folder_calls import FolderCalls, Hung
from trtllmd.common.tasks import first, sleep_awake
from trtllmd.common.text import plural
from trtllmd.common.units import format_duration
from trtllmd.groups.base import Group, ProcessId
from trtllmd.logs.lines import squeezed
from trtllmd.logs.reader import Position, end_of, read_from
from trtllmd.runtimes.base import time_for_requests
from trtllmd.slot.health.checker import HealthChecker
from trtllmd.slot.in_flight import requests_left
from trtllmd.slot.launch import Launch

_GRACE = 2.0
_POLL = 0.05
_LOADING_GRACE = 0.5  # A server that still loads has no request to finish, and may ignore SIGTERM.


# It takes a launch out of its front, and returns how many requests were left after that many
# seconds.
Withdraw = Callable[[Launch, float], Awaitable[int]]


async def drain(withdraw: Withdraw, launch: Launch, health: HealthChecker) -> None:
    group = launch.group
    await launch.stored()
    await asyncio.sleep(launch.record.stop_began - time.monotonic())
    if not await group.started() or group.child is None:
        return
    await launch.find_ranks()
    if launch.record.signalled is None:
        for member in await group.members():
            if member.state == "T":
                group.signal(member.id, signal.SIGCONT)
        await _let_requests_finish(launch, health, withdraw)
    if launch.record.ready is None:
        await first(_terminate(launch, group.child), asyncio.sleep(_LOADING_GRACE))
        await first(group.exited(group.child), timeout=_LOADING_GRACE)
        group.kill()
    else:
        await _terminate(launch, group.child)


async def _let_requests_finish(launch: Launch, health: HealthChecker, withdraw: Withdraw) -> None:
    timeout = launch.record.blueprint.settings.stop_timeout

    def time_left() -> float:  # A pause of the machine moves `stop_began`.
        return launch.record.stop_began + time_for_requests(timeout) - time.monotonic()

    # This is done even if it is not known as ready, as the last daemon may not have stored that.
    left = await withdraw(launch, time_left())
    if not left and launch.record.ready is not None:
        left = await requests_left(launch, health, time_left())
    if left:
        launch.note_stop_warning(
            f"the stop cut {plural(left, 'request')} that had not finished in time; "
            f"raise stop_timeout ({format_duration(timeout)})"
        )


async def _terminate(launch: Launch, child: ProcessId) -> None:
    group = launch.group
    # The server itself may sit below a script or a wrapper that passes on no signal.
    listener = await group.listener(launch.spec.probes.port)
    outermost = launch.record.ranks.get(0, child)
    leader = launch.record.signalled or listener or outermost
    workers = [process for rank, process in launch.record.ranks.items() if rank != 0]
    blocked = [worker for worker in workers if not group.handles(worker, signal.SIGTERM)]
    log, log_start = launch.log, None
    if workers and launch.spec.drained_marker:
        with suppress(Hung):
            log_start = await log.call(lambda: end_of(log.path, launch.record.number), _GRACE)
    if launch.record.signalled is None:  # some servers take a second signal as "hurry"
        group.signal(leader, signal.SIGTERM)
        launch.note_signalled(leader)

    # Rank 0 may not exit before its workers do, as MPI_Finalize waits for them. So any of these
    # signs that it has finished its requests will do.
    signs = [group.exited(leader)]
    if log_start and launch.spec.drained_marker:
        signs.append(_logged(log, log_start, launch.spec.drained_marker))
    if blocked and launch.spec.drained_marker and launch.record.ready:
        signs.append(_unblocked(group, blocked))
    if workers and listener:
        signs.append(_no_clients(launch))
    await first(*signs)
    await asyncio.gather(*(_stop_worker(group, worker, leader) for worker in workers))
    await group.exited(leader)
    # What is left is a script around the server. mpirun ends by itself, after its ranks.
    if await first(group.exited(outermost), timeout=_GRACE / 4) is None:
        group.signal(outermost, signal.SIGTERM)
    if launch.record.ranks and not launch.record.blueprint.settings.wrapper:
        await asyncio.gather(*map(group.exited, launch.record.ranks.values()))
        # But it also waits for any helper that a rank left with its output open.
        if await first(group.exited(child), sleep_awake(_GRACE)):
            group.kill()


async def _unblocked(group: Group, blocked: list[ProcessId]) -> None:
    """Waits until these workers handle SIGTERM, which shows that rank 0 has unloaded the model.

    Triton sets up its handlers after model load, which a blocked worker leaves only then.
    """
    while not all(group.handles(worker, signal.SIGTERM) for worker in blocked):
        await asyncio.sleep(_POLL)


async def _logged(log: FolderCalls, position: Position, marker: str) -> None:
    seen = b""
    while squeezed(marker.encode()) not in squeezed(seen):
        data = b""
        with suppress(Hung):
            data, position = await log.call(partial(read_from, log.path, position, 2**16))
        seen = seen[-1024:] + data
        await asyncio.sleep(0 if data else _POLL)


async def _no_clients(launch: Launch) -> None:
    """Waits until no client has been connected for a while, so no request is left to finish."""
    ports = launch.assignment.ports
    serving = {ports[name] for name in ("http", "grpc") if name in ports}
    since = time.monotonic()
    while time.monotonic() - since < _GRACE:
        await asyncio.sleep(_GRACE / 8)
        if await launch.group.connections(serving):
            since = time.monotonic()


async def _stop_worker(group: Group, worker: ProcessId, leader: ProcessId) -> None:
    """Sends a worker SIGTERM, once it has had a moment to set up its handler."""
    until = time.monotonic() + _GRACE
    while time.monotonic() < until and group.is_running(worker) and group.is_running(leader):
        if group.handles(worker, signal.SIGTERM):
            break
        await asyncio.sleep(_POLL)
    group.signal(worker, signal.SIGTERM)
