"""Runs the gateway's process under a shim, so that it outlasts the daemon as a server does.

Each daemon starts its own, which is how an upgrade brings in new code. An earlier one serves until
that listens, and then finishes its requests.
"""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from trtllmd.common.python import python_argv
from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import Pulse, first
from trtllmd.common.text import printable, shorten
from trtllmd.front.gateway import LANES, ROUTE, process_socket
from trtllmd.front.routes import Server
from trtllmd.gateway.table import TABLE
from trtllmd.groups.base import Backend, Group
from trtllmd.node.fronts.gateway_probe import until_hung
from trtllmd.node.fronts.spec import group_spec
from trtllmd.runtimes.assemble.environment import inherited
from trtllmd.slot.launcher import keep_no_record
from trtllmd.state.live_config import LiveConfig
from trtllmd.state.paths import Paths
from trtllmd.state.store import Store
from trtllmd.state.warnings import Warnings

_SOON, _TABLE_POLL, _MIN_UPTIME, _RARELY = 0.02, 0.2, 2.0, 10.0


class _Process(NamedTuple):
    group: Group
    server: Server


class GatewayProcesses:
    def __init__(
        self,
        backend: Backend,
        config: LiveConfig,
        paths: Paths,
        store: Store,
        warnings: Warnings,
        tasks: Tasks,
        node_id: str,
    ) -> None:
        self._backend, self._config, self._paths, self._store = backend, config, paths, store
        self._warnings, self._tasks = warnings, tasks
        self._labels = [f"{node_id}/{ROUTE}.{lane}" for lane in range(LANES)]
        self._running: dict[int, _Process] = {}  # These are by lane.
        self._serving: list[_Process] = []
        self._newest: _Process | None = None
        self._job: asyncio.Task[None] | None = None
        self._ended = Pulse()

    @property
    def servers(self) -> tuple[Server, ...]:
        return tuple(one.server for one in self._serving)

    @property
    def pid(self) -> int | None:
        return next((one.group.child.pid for one in self._serving if one.group.child), None)

    def begin(self, on_change: Callable[[], None], *, adopts: bool) -> None:
        self._on_change = on_change
        found = (
            self._backend.find_running(dict.fromkeys(self._labels, os.devnull)) if adopts else {}
        )
        for label, (identity, _) in found.items():
            if group := self._backend.adopt(identity):
                self._serving.append(self._follow(self._labels.index(label), group))

    def want(self, *, running: bool) -> None:
        if running and self._job is None:
            self._job = self._tasks.spawn(self._keep_running, repeatable=True)
        elif not running:
            if self._job:
                self._job.cancel()
            self._job, self._newest, self._serving = None, None, []
            self._warnings.clear(ROUTE)

    def retire(self, listed: set[str]) -> None:
        """Tells those that HAProxy no longer lists to end after their last request."""
        for one in self._running.values():
            if one is not self._newest and one.server.name not in listed and one.group.child:
                one.group.signal(one.group.child, signal.SIGTERM)

    async def stop(self) -> None:
        self.want(running=False)
        for one in self._running.values():
            one.group.kill()
        await self._ended.until(lambda: not self._running)

    async def _keep_running(self) -> None:
        while True:
            await self._ended.until(lambda: len(self._running) < LANES)
            began = time.monotonic()
            try:
                await self._run(min(set(range(LANES)) - self._running.keys()))
            except OSError as error:
                self._warnings.add(f"the gateway can't be started: {error}", ROUTE)
            self._on_change()  # Its table may be gone.
            await asyncio.sleep(_MIN_UPTIME if time.monotonic() - began < _MIN_UPTIME else 0)

    async def _run(self, lane: int) -> None:
        """Returns once the new process has ended, or its socket was removed."""
        socket, on_disk = self._paths.front_folder / process_socket(lane), self._store.folder.call
        await on_disk(partial(socket.unlink, missing_ok=True))
        while not await on_disk(socket.with_name(TABLE).exists):  # Its folder was removed.
            await asyncio.sleep(_TABLE_POLL)
        logs, node = self._paths.logs(ROUTE), self._config.node
        argv = python_argv("trtllmd.gateway.server", str(socket.parent), socket.name)
        spec = await group_spec(self._labels[lane], argv, inherited(os.environ), logs, node)
        # The next daemon finds the shim by its label, and the process ends with its shim.
        group = await self._backend.start(spec, keep_no_record)
        process = self._newest = self._follow(lane, group)

        async def ends_within(seconds: float) -> bool:
            ending = self._ended.until(lambda: self._running.get(lane) is not process)
            return await first(ending, timeout=seconds) is not None

        async def listens(*, if_unknown: bool) -> bool:
            with suppress(OSError):
                return await on_disk(socket.exists)
            return if_unknown

        while not await listens(if_unknown=False):
            if await ends_within(_SOON):
                return
        self._serving = [process] if self._running.get(lane) is process else self._serving
        self._warnings.clear(ROUTE)
        self._on_change()
        while not await ends_within(_RARELY) and await listens(if_unknown=True):
            pass

    def _follow(self, lane: int, group: Group) -> _Process:
        async def follow() -> None:
            socket = self._paths.front_folder / process_socket(lane)
            hang = until_hung(group, socket, self._store.folder)
            if has_hung := await first(group.ended(), hang) == 1:
                group.kill()
                await group.ended()
            await group.cleared(on_stuck=lambda _: None)
            if process is self._newest:
                how = "the gateway hung, and was killed" if has_hung else _how_it_ended(group)
                self._warnings.add(f"{how}; starting another", ROUTE)
            group.release()
            del self._running[lane]
            self._serving = [one for one in self._serving if one is not process]
            self._ended.fire()
            self._on_change()

        server = Server(f"{ROUTE}.{lane}", process_socket(lane), 0)
        process = self._running[lane] = _Process(group, server)
        self._tasks.spawn(follow)
        return process


def _how_it_ended(group: Group) -> str:
    status, lines = group.status(), group.last_words().decode(errors="replace").splitlines()
    if status.returncode is None or status.returncode < 0:
        return (
            f"the gateway {f'could not be run: {status.error}' if status.error else 'was killed'}"
        )
    said = f": {shorten(printable(lines[-1]), 200)}" if lines and status.returncode else ""
    return f"the gateway exited with status {status.returncode}{said}"
