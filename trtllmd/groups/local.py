"""A group that is a tree of this host's processes, below a shim."""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TypeVar

from trtllmd.common.tasks import first, in_thread, readable, sleep_awake
from trtllmd.groups.base import GroupId, GroupStatus, Member, ProcessId, Snapshot
from trtllmd.groups.shim_files import StatusReader
from trtllmd.host import cgroup, procfs, sockets, unpacked_envs
from trtllmd.host.ownership import by_pid, by_token, by_variable, is_ours, ours_among
from trtllmd.host.pidfd import collected_status, spare_pidfd, threads_killed
from trtllmd.host.procfs import Process
from trtllmd.host.snapshot import snapshot, stopped_rank

T = TypeVar("T")
LAUNCH_VARIABLE = "TRTLLMD_LAUNCH"  # LABEL/NUMBER/TOKEN
# A process that holds much GPU memory takes seconds to die.
_KILL_TIMEOUT = 10.0
_SHIM_TIMEOUT = 3.0  # it gives a hung disk up to 2 s


class LocalGroup:
    """Implements `Group`."""

    def __init__(
        self, identity: GroupId, status: StatusReader, shim: "subprocess.Popen[bytes] | None" = None
    ) -> None:
        self.id, self._status = identity, status
        self._listeners: dict[int, ProcessId] = {}  # as last seen, by port
        self._shim = ProcessId(identity.shim_pid, identity.shim_start)
        self._own_shim = shim
        self._child: ProcessId | None = None
        self._noted_stubs: set[ProcessId] = set()
        self._kill_asked = asyncio.Event()

    @property
    def child(self) -> ProcessId | None:
        self._child = self._child or self.status().child
        with suppress(OSError):
            if self._child is None and not self._own_shim and (tree := self._tree()):
                # Its status can't be read. The shim starts one process, so it is the eldest.
                eldest = min(tree, key=lambda process: process.start)
                self._child = ProcessId(eldest.pid, eldest.start)
        return self._child

    @property
    def running(self) -> bool:
        return self.is_running(self._shim) and (self.child is None or self.is_running(self.child))

    def status(self) -> GroupStatus:
        return self._status.status()

    def last_words(self) -> bytes:
        return self._status.last_words()

    def was_oom_killed(self) -> bool:
        return bool(self.id.cgroup and cgroup.oom_kills(self.id.cgroup))

    async def started(self) -> bool:
        pause = 0.004
        while self.child is None and self.is_running(self._shim):
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 1.0)
        return self.child is not None

    def kill(self) -> None:
        self._kill_asked.set()

    async def ended(self) -> None:
        async def child_exited() -> None:
            if await self.started() and self.child:
                await self.exited(self.child)

        await first(self.exited(self._shim), child_exited(), self._kill_asked.wait())

    async def cleared(self, on_stuck: Callable[[str], None]) -> None:
        """Waits for the shim to clear up, and does so itself if the shim is dead or stopped."""
        shim = self._shim
        if not self._kill_asked.is_set():
            await first(self.exited(shim), timeout=0.2)
        if self.is_running(shim) or not self.status().clear:
            await self._kill_members(on_stuck)
            # A live shim is about to write the last lines and the exit status.
            self.signal(shim, signal.SIGCONT)
            if await first(self.exited(shim), sleep_awake(_SHIM_TIMEOUT)):
                self.signal(shim, signal.SIGKILL)
                await first(self.exited(shim), timeout=_SHIM_TIMEOUT)
            if not self.status().clear:  # it may have forked its child since we looked
                await self._kill_members(on_stuck)
        if self._own_shim:
            self._own_shim.poll()

    def release(self) -> None:
        self._status.close()
        if self.id.cgroup:
            cgroup.remove(self.id.cgroup)

    async def members(self, *, env: bool = False) -> list[Member]:
        # It takes a thread: reading the environment of a process that is in the driver can block.
        return await try_in_thread(
            lambda: [_member(process, env=env) for process in self._tree()], []
        )

    def owns(self, pid: int) -> bool:
        with suppress(OSError):
            return is_ours(pid, by_token(self.id.token))
        return self._is_marked(pid)

    def is_running(self, process: ProcessId) -> bool:
        if process == self._shim and self._own_shim:
            return self._own_shim.poll() is None
        return procfs.running(*process)

    def zombie_status(self, process: ProcessId) -> int | None:
        with suppress(OSError):
            status = procfs.wait_status(process.pid)
            return status if procfs.find(*process) else None
        return None

    def handles(self, process: ProcessId, signum: int) -> bool:
        with suppress(OSError):
            return procfs.catches(process.pid, signum)
        return False

    def signal(self, process: ProcessId, signum: int) -> None:
        try:
            procfs.send(*process, signum)
        except OSError:
            with suppress(OSError):
                if self._is_marked(process.pid):
                    os.kill(process.pid, signum)

    async def exited(self, process: ProcessId) -> int | None:
        with spare_pidfd(process.pid) as pidfd:
            if pidfd is None:
                while self.is_running(process):
                    await asyncio.sleep(0.1)
                return self.zombie_status(process)
            if not self.is_running(process):  # then the pidfd may be of a later owner of the pid
                return self.zombie_status(process)
            await readable(pidfd)
            status = self.zombie_status(process)
            return collected_status(pidfd) if status is None else status

    async def dying(self, process: ProcessId) -> None:
        await first(threads_killed(process.pid), self.exited(process))

    async def snapshot(self, ranks: Mapping[int, int]) -> Snapshot:
        def take() -> Snapshot:
            tree, inherited = self._tree(), dict(ranks)
            for process in tree:
                if process.parent in inherited:
                    inherited.setdefault(process.pid, inherited[process.parent])
            lines = snapshot([process.pid for process in tree], inherited)
            return Snapshot(lines, stopped_rank(lines))

        return await try_in_thread(take, Snapshot([], None))

    async def note_unpacked(self, stubs: list[ProcessId], tmp_dir: str, since: float) -> None:
        self._noted_stubs &= set(stubs)
        if new := {stub.pid: stub for stub in stubs if stub not in self._noted_stubs}:
            done = await in_thread(unpacked_envs.note_used, new, tmp_dir, since)
            self._noted_stubs.update(new[pid] for pid in done)

    async def listener(self, port: int) -> ProcessId | None:
        def find() -> ProcessId | None:
            starts = {process.pid: process.start for process in self._tree()}
            pid = sockets.listener_among(starts, port)
            return None if pid is None else ProcessId(pid, starts[pid])

        if found := await try_in_thread(find, self._listeners.get(port)):
            self._listeners[port] = found
        return found

    async def stranger_on(self, port: int) -> str | None:
        def find() -> str | None:
            holder = sockets.held_by_stranger([process.pid for process in self._tree()], port)
            return str(holder) if holder else None

        return await try_in_thread(find, None)

    async def connections(self, ports: Collection[int]) -> int:
        return await try_in_thread(lambda: sockets.open_connections(ports), 1)

    def _is_marked(self, pid: int) -> bool:
        """Returns whether the process is of this launch, by signs that need no descriptor."""
        with suppress(OSError):
            return os.getsid(pid) == self._shim.pid or procfs.marker(pid) == self.id.token
        return False

    def _tree(self) -> list[Process]:
        return procfs.family(self._shim.pid) if self.is_running(self._shim) else []

    async def _kill_members(self, on_stuck: Callable[[str], None]) -> None:
        began, pause = time.monotonic(), 0.005
        if self.id.cgroup:
            cgroup.kill(self.id.cgroup)
        if self.child:  # this needs no look at /proc, and the shim then kills the rest
            self.signal(self.child, signal.SIGKILL)
        while True:
            left: list[Process] | None = await try_in_thread(self._survivors, None)
            if left == [] or (left is None and self.status().clear):
                return
            for process in left or ():
                self.signal(ProcessId(process.pid, process.start), signal.SIGKILL)
            if left and time.monotonic() - began > _KILL_TIMEOUT:
                who = f"pid {left[0].pid} ({left[0].name}, state {left[0].state})"
                on_stuck(f"{who} of its last launch can't be killed")
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 1.0)

    def _survivors(self) -> list[Process]:
        """Returns every live process that is provably of this launch, with or without its shim."""
        ours = ours_among(
            [process for process in procfs.everyone() if process.start >= self._shim.start],
            by_pid(cgroup.members(self.id.cgroup) if self.id.cgroup else ()),
            by_token(self.id.token),
            by_variable(LAUNCH_VARIABLE, lambda mark: mark.endswith(f"/{self.id.token}")),
        )
        return [process for process in ours if process.alive and process.pid != self._shim.pid]


async def try_in_thread(call: Callable[[], T], fallback: T) -> T:
    """Runs a call in a thread, and returns `fallback` if it raises OSError."""
    try:
        return await in_thread(call)
    except OSError:
        return fallback


def _member(process: Process, *, env: bool = False) -> Member:
    return Member(
        ProcessId(process.pid, process.start),
        process.parent,
        process.name,
        process.state,
        process.alive,
        process.ticks / os.sysconf("SC_CLK_TCK"),
        procfs.environment(process.pid) if env else {},
    )
