"""Runs the node's one HAProxy under a shim, so that it outlasts the daemon as a server does."""

import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

from trtllmd.common.files import remove_tree
from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import Pulse, first
from trtllmd.common.text import printable, shorten
from trtllmd.front.config import MASTER
from trtllmd.front.haproxy import Haproxy
from trtllmd.front.routes import Counts, FrontError, Route
from trtllmd.groups.base import Backend, Group, GroupId, ProcessId
from trtllmd.node.fronts.spec import group_spec
from trtllmd.runtimes.assemble.environment import inherited
from trtllmd.state.eventlog import EventLog
from trtllmd.state.live_config import LiveConfig
from trtllmd.state.paths import Paths
from trtllmd.state.records import FrontRecord
from trtllmd.state.store import Store

LOG_NAME = "_front"  # No slot can have this name.
_CONTROL_TIMEOUT = 15.0
_RELOAD_GAP = 0.5  # In a reload, the master's socket may be gone for this long.
_MIN_UPTIME = 2.0
_HARMLESS = re.compile("expired timeout|in logger")  # A client gave up, or the daemon was away.


class Proxy(Protocol):
    """What serves the fronts."""

    @property
    def pid(self) -> int | None: ...

    def begin(self, on_end: Callable[[], None], on_error: Callable[[str], None]) -> None:
        """Adopts any that runs. The callbacks hear of its end, and of each error of a server."""

    async def serve(self, routes: Sequence[Route]) -> None:
        """Starts it if a route needs it. With none, its requests go on. Raises FrontError."""

    async def counts(self) -> dict[str, Counts]:
        """Returns each route's counts. Raises FrontError."""

    async def close_silent(self, server: str, seconds: float, only_uploads: bool = False) -> int:
        """Closes and counts its requests that stayed silent since a call at least `seconds` ago."""

    async def may_have_waiting(self) -> bool:
        """Says, cheaply, whether a request may be waiting at any front."""

    async def stop(self, timeout: float) -> None:
        """Stops it, once its requests have finished or `timeout` has passed."""


class HaproxyProcess:
    """Implements `Proxy`."""

    def __init__(
        self,
        found: FrontRecord | None,
        backend: Backend,
        config: LiveConfig,
        paths: Paths,
        store: Store,
        events: EventLog,
        tasks: Tasks,
        node_id: str,
    ) -> None:
        self._found, self._backend, self._config, self._paths = found, backend, config, paths
        self._store, self._events, self._tasks = store, events, tasks
        self._label, self._haproxy = f"{node_id}/{LOG_NAME}", Haproxy(paths.front_folder)
        self._group: Group | None = None
        self._gone, self._is_stopping = Pulse(), False
        self._deaf_since: float | None = None
        self._served: Sequence[Route] | None = None
        self._began, self._failures, self._trouble = 0.0, 0, ""

    @property
    def pid(self) -> int | None:
        return self._group.child.pid if self._group and self._group.child else None

    def begin(self, on_end: Callable[[], None], on_error: Callable[[str], None]) -> None:
        self._on_end, self._on_error = on_end, on_error
        self._haproxy = Haproxy(self._paths.front_folder, on_error)
        running = self._backend.find_running({self._label: os.devnull}).get(self._label)
        identity = running[0] if running else self._found.group if self._found else None
        if identity and (group := self._backend.adopt(identity)):
            self._store.save(self._paths.front, FrontRecord(group=identity))
            self._follow(group)

    async def serve(self, routes: Sequence[Route]) -> None:
        if self._group and (self._is_stopping or not self._group.running):
            await self._kill()
        if self._group and self._is_settled and await self._has_lost_its_socket():
            await self._regain(self._group)
        if self._group is None and routes:
            await self._start(routes)
        if self._group is None:
            return
        try:
            if await first(self._haproxy.apply(routes), self._group.exited(self._child)) == 1:
                await self._kill()
                raise FrontError(self._trouble or "HAProxy has ended")
        except FrontError as error:
            await self._note_refusal(routes, error)
            raise
        self._served, self._deaf_since = routes, None

    async def counts(self) -> dict[str, Counts]:
        return await self._haproxy.counts() if self._group else {}

    async def close_silent(self, server: str, seconds: float, only_uploads: bool = False) -> int:
        return await self._haproxy.close_silent(server, seconds, only_uploads) if self._group else 0

    async def may_have_waiting(self) -> bool:
        return self._group is not None and await self._haproxy.may_have_waiting()

    async def stop(self, timeout: float) -> None:
        if self._group:
            self._is_stopping = True
            with suppress(FrontError):
                await first(self._haproxy.finish(), timeout=timeout)
            await self._kill()
            with suppress(OSError):
                await self._store.folder.call(partial(remove_tree, str(self._paths.front_folder)))

    @property
    def _child(self) -> ProcessId:
        return (self._group and self._group.child) or ProcessId(0, 0)

    @property
    def _is_settled(self) -> bool:
        return self._served is not None or time.monotonic() - self._began > _CONTROL_TIMEOUT

    async def _has_lost_its_socket(self) -> bool:
        def is_gone() -> bool:
            time.sleep(0 if socket.exists() else _RELOAD_GAP)
            return not socket.exists()

        socket = self._paths.front_folder / MASTER
        with suppress(OSError):
            return await self._store.folder.call(is_gone)
        return False

    async def _regain(self, group: Group) -> None:
        """Has the master bind its socket anew. Its workers, and their requests, go on."""
        await self._write(self._haproxy.write_nonsense)
        self._events.add("daemon", "HAProxy's files were removed; writing them anew", warning=True)
        group.signal(self._child, signal.SIGUSR2)
        self._haproxy.close()

    async def _note_refusal(self, routes: Sequence[Route], error: FrontError) -> None:
        """Handles an HAProxy that has refused its orders, and may still serve well.

        It is killed only once it would send requests the wrong way, and a new one can be had.
        """
        if error.causes or self._group is None:
            self._served, self._deaf_since = routes, None
            return
        for member in await self._group.members():
            if member.state == "T":
                self._group.signal(member.id, signal.SIGCONT)
        self._deaf_since = self._deaf_since or time.monotonic()
        if routes != self._served and time.monotonic() - self._deaf_since > _CONTROL_TIMEOUT:
            await self._write(partial(self._haproxy.write, routes))
            self._events.add("daemon", f"{error}; HAProxy is replaced", warning=True)
            self._is_stopping = True
            await self._kill()

    async def _start(self, routes: Sequence[Route]) -> None:
        async def remember(identity: GroupId) -> bool:
            self._store.save(self._paths.front, FrontRecord(group=identity))
            await self._store.flush()
            return False

        if time.monotonic() - self._began < _MIN_UPTIME and self._failures > 2:
            raise FrontError(self._trouble)
        await self._write(partial(self._haproxy.write, routes))
        logs, node = self._paths.logs(LOG_NAME), self._config.node
        env = self._haproxy.environment(inherited(os.environ))
        spec = await group_spec(self._label, self._haproxy.argv(node.haproxy), env, logs, node)
        try:
            group = await self._backend.start(spec, remember)
        except OSError as error:
            raise FrontError(f"HAProxy can't be started: {error}") from None
        self._began = time.monotonic()
        self._follow(group)
        await group.started()
        if self._group is None:
            raise FrontError(self._trouble)

    async def _write(self, work: Callable[[], None]) -> None:
        try:
            await self._store.folder.call(work)
        except OSError as error:
            raise FrontError(f"HAProxy's config can't be written: {error.strerror}") from None

    async def _kill(self) -> None:
        if self._group:
            self._group.kill()
            await self._gone.until(lambda: self._group is None)

    def _forget(self) -> None:
        self._store.discard(self._paths.front)
        self._group, self._is_stopping, self._deaf_since, self._served = None, False, None, None
        self._haproxy.close()
        self._haproxy = Haproxy(self._paths.front_folder, self._on_error)

    def _follow(self, group: Group) -> None:
        async def follow() -> None:
            await group.ended()
            await group.cleared(on_stuck=lambda _: None)
            if not self._is_stopping:
                self._trouble = _how_it_ended(group)
                self._events.add("daemon", f"{self._trouble}; starting another", warning=True)
            is_brief = time.monotonic() - self._began < _MIN_UPTIME
            self._failures = self._failures + 1 if is_brief else 0
            group.release()
            self._forget()
            self._gone.fire()
            self._on_end()

        self._group = group
        self._tasks.spawn(follow)


def _how_it_ended(group: Group) -> str:
    status, lines = group.status(), group.last_words().decode(errors="replace").splitlines()
    own = [line for line in lines if line.startswith("[")][-20:]  # The others tell of requests.
    alerts = (line for line in own if line.startswith("[ALERT]") and not _HARMLESS.search(line))
    alert = next(alerts, "").partition(" : ")[2]
    code = status.returncode
    how = "was killed" if code is None or code < 0 else f"exited with status {code}"
    said = status.error or alert
    return f"HAProxy {how}" + (f": {shorten(printable(said), 200)}" if said else "")
