"""Keeps the proxy's routes in step with the slots. With no front in the plan it does nothing."""

import asyncio
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import first, sleep_awake
from trtllmd.common.text import plural
from trtllmd.config.settings import SlotSettings
from trtllmd.front.error_reports import NO_SERVER
from trtllmd.front.routes import Counts, FrontError, Route
from trtllmd.node.fronts.enquiries import Enquiries
from trtllmd.node.fronts.gateway import Gateway
from trtllmd.node.fronts.process import Proxy
from trtllmd.node.fronts.routes import fronts_of, route_names, route_of, server_name, slot_behind
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.slots import Slots
from trtllmd.slot.launch import Launch
from trtllmd.slot.slot import Slot
from trtllmd.slot.suspects import Suspects
from trtllmd.state.warnings import Warnings

_TOPIC = "front"
_SOON, _AFTER_TROUBLE, _IDLE = 0.02, 1.0, 10.0
_STOP_TIMEOUT, _COMMAND_TIMEOUT = 2.0, 3.0
_TRIES, _BEFORE_RETRY = 3, 0.5
STALLED = 10.0  # An upload on a poor link can lose one packet five times in less than this.
_BETWEEN_SWEEPS = 1.0


class Fronts:
    def __init__(
        self,
        proxy: Proxy,
        gateway: Gateway,
        plan: PlanInForce,
        slots: Slots,
        warnings: Warnings,
        tasks: Tasks,
    ) -> None:
        self.proxy, self.gateway, self._plan, self._slots = proxy, gateway, plan, slots
        self._warnings, self._tasks = warnings, tasks
        self.routes: dict[str, Route] = {}  # These were last given to the proxy.
        self.route_of_set: dict[str, str] = {}
        self.ports: set[int] = set()  # The proxy listened on these when it was last in step.
        self.counts: dict[str, Counts] = {}  # These are by route, as `sample` last read them.
        self.troubles: dict[str, str] = {}  # This says, by route, why it does not listen.
        self.closed = frozenset[str]()
        self._is_stale, self._turn = asyncio.Event(), asyncio.Lock()
        self._suspects = Suspects(tasks, self._is_stale.set)
        self._enquiries = Enquiries(tasks, warnings, self._is_stale.set)
        self._job: asyncio.Task[None] | None = None
        self._listeners: list[Callable[[], None]] = []
        self._is_closed = False
        # A count shows a server empty only if it began after the server was taken out.
        self._listed: set[str] = set()  # The proxy may be sending requests to these servers.
        self._in_flight: Counter[str] = Counter()
        self._clock = itertools.count(1)
        self._unlisted_at, self._counted_at = math.inf, 0

    def begin(self) -> None:
        self.proxy.begin(self._is_stale.set, self._on_error)
        self.gateway.begin(self._is_stale.set, has_proxy=self.proxy.pid is not None)
        self._slots.watch(self._on_change)
        self._plan.subscribe(self._follow_gateway)
        self._on_change(None)

    def subscribe(self, on_news: Callable[[], None]) -> None:
        """Adds a listener for when routes have been served, or a request waits for a sleeper."""
        self._listeners.append(on_news)

    async def close(self) -> None:
        """Stops HAProxy and the gateway. A shutdown calls it after the last server has ended."""
        self._is_closed = True
        if self._job:
            self._job.cancel()
        await self.proxy.stop(_STOP_TIMEOUT)
        await self.gateway.processes.stop()

    async def in_step(self) -> None:
        """Waits briefly until the fronts match the slots, before a command returns."""
        if self._job and not self.troubles:
            await first(asyncio.shield(self._tasks.spawn(self._serve)), timeout=_COMMAND_TIMEOUT)

    def close_to(self, slots: Iterable[str]) -> None:
        """Sets the slots that get no new request, though they are well."""
        if (closed := frozenset(slots)) != self.closed:
            self.closed = closed
            self._is_stale.set()

    async def sample(self) -> bool:
        """Reads the proxy's counts. Returns whether `counts` are now fresh."""
        began = next(self._clock)
        with suppress(FrontError):
            counts = await self.proxy.counts()
            if began > self._counted_at:
                self.counts, self._counted_at, self._in_flight = counts, began, Counter()
                for one in counts.values():
                    self._in_flight.update(one.in_flight)
            return self.proxy.pid is not None
        return False

    def counts_of(self, slot: Slot) -> Counts:
        return self.counts.get(self.route_of_set.get(slot.blueprint.set_name, ""), Counts())

    def requests_of(self, launch: Launch) -> int | None:
        """Returns how many requests the server has from a front, or None if it may get more."""
        server = server_name(launch)
        has_front = launch.record.blueprint.settings.front or server in self._listed
        if self.proxy.pid is None or not (has_front or self._in_flight[server]):
            return 0
        is_known = server not in self._listed and self._counted_at > self._unlisted_at
        return self._in_flight[server] if is_known else None

    async def close_silent(self, launch: Launch, seconds: float, only_uploads: bool = False) -> int:
        with suppress(FrontError):
            return await self.proxy.close_silent(server_name(launch), seconds, only_uploads)
        return 0

    async def withdraw(self, launch: Launch, seconds: float) -> int:
        """Takes the server out of its front, and waits up to `seconds` for its requests to end.

        It returns how many are left. A proxy that can't be asked holds up a signal only briefly,
        unless its last count showed requests.
        """
        left = 0

        async def until_idle() -> None:
            nonlocal left
            failures, began = 0, time.monotonic()
            await self._serve()
            while failures < _TRIES and self.proxy.pid:
                requests = self.requests_of(launch) if await self.sample() else None
                if (left := left if requests is None else requests) > 0:
                    failures = 0
                    await asyncio.sleep(min(max((time.monotonic() - began) / 20, _SOON), 0.25))
                elif requests == 0:
                    return
                else:  # For all we know, it still gets requests.
                    failures += 1
                    await asyncio.sleep(_BEFORE_RETRY)
                    await self._serve()

        if not launch.group.running:
            if self._job and self._may_be_listed(launch):
                await first(self._until_forgotten(launch), timeout=seconds)
        elif self._job and (
            launch.record.blueprint.settings.front or self.requests_of(launch) != 0
        ):
            await first(until_idle(), self._close_stalled(launch), sleep_awake(max(seconds, 0)))
        return left if self.proxy.pid else 0

    async def _close_stalled(self, launch: Launch) -> None:
        """Keeps closing the server's stalled uploads, but only while other requests wait."""
        server = server_name(launch)
        while True:
            await asyncio.sleep(_BETWEEN_SWEEPS)
            others_wait = any(c.waiting and server in c.in_flight for c in self.counts.values())
            if others_wait and (count := await self.close_silent(launch, STALLED, True)):
                launch.note_stop_warning(
                    f"the stop cut {plural(count, 'upload')} that had stalled while others waited"
                )

    def _may_be_listed(self, launch: Launch) -> bool:
        """Says whether this daemon, or the last one, may have left the server in a front."""
        is_unknown = self._unlisted_at == math.inf and launch.record.blueprint.settings.front
        return bool(is_unknown) or server_name(launch) in self._listed

    async def _until_forgotten(self, launch: Launch) -> None:
        """Waits until the proxy would not take the next launch on this port for the dead one."""
        await asyncio.shield(self._tasks.spawn(self._serve))
        while self._may_be_listed(launch) and self.proxy.pid and not self._slots.closing:
            # An update that failed part of the way may still have dropped the server.
            if await self.sample() and server_name(launch) not in self._in_flight:
                return
            await asyncio.sleep(_BEFORE_RETRY)

    def _on_error(self, server: str) -> None:
        if server == NO_SERVER:
            for listener in self._listeners:
                listener()
        elif slot := slot_behind(server, self._slots):
            self._suspects.note_error(slot)

    def _follow_gateway(self) -> None:
        """Serves the routes again if a reload has changed [gateway], which may change no slot."""
        if not self.gateway.is_in_step:
            self._on_change(None)

    def _on_change(self, slot: Slot | None) -> None:
        self._is_stale.set()
        if self._job is None and not self._slots.closing:
            concerned = [slot] if slot else self._slots
            has_front = any(one.blueprint.settings.front for one in concerned)
            if self.proxy.pid or has_front or self.gateway.settings:
                self._job = self._tasks.spawn(self._keep_in_step, repeatable=True)

    async def _keep_in_step(self) -> None:
        """Serves each change of routes, and stops the proxy once no front or request is left."""
        while True:
            self._is_stale.clear()
            is_served = await self._serve()
            if not self.routes:
                is_counted = await self.sample()
                if not (self._is_stale.is_set() or (is_counted and any(self._in_flight.values()))):
                    await self.proxy.stop(_STOP_TIMEOUT)
                    if not self._is_stale.is_set():
                        self._job, self.counts, self.troubles = None, {}, {}
                        self._warnings.clear(_TOPIC)
                        return
            pause = _IDLE if is_served and self.routes else _AFTER_TROUBLE
            await first(self._is_stale.wait(), timeout=pause)

    async def _serve(self) -> bool:
        async with self._turn:
            routes, owners = self._routes()
            # A count that is taken meanwhile must not show one of these servers as out of use.
            self._listed |= {server.name for route in routes.values() for server in route.servers}
            if not self._is_closed:
                routes |= await self.gateway.follow(routes, owners, self.route_of_set)
            self.routes = routes
            servers = {server.name for route in self.routes.values() for server in route.servers}
            self._listed |= servers
            error = None
            try:
                if not self._is_closed:
                    await self.proxy.serve(tuple(self.routes.values()))
            except FrontError as raised:
                error = raised
            if error is None or error.causes:
                if self._listed != servers or self._unlisted_at == math.inf:
                    self._listed, self._unlisted_at = servers, next(self._clock)
                self.ports = _ports_of(self.routes.values())
                self.gateway.processes.retire(servers)
                for listener in self._listeners:
                    listener()
        self.troubles = (error.causes or dict.fromkeys(self.routes, str(error))) if error else {}
        if self.troubles:
            self._warnings.add("; ".join(dict.fromkeys(self.troubles.values())), _TOPIC)
        else:
            self._warnings.clear(_TOPIC)
        return error is None

    def _routes(self) -> tuple[dict[str, Route], dict[str, SlotSettings]]:
        """Returns the routes, and the settings that each of them follows."""
        members: dict[str, list[Slot]] = {}
        for slot in self._slots:
            members.setdefault(slot.blueprint.set_name, []).append(slot)
            self._enquiries.follow(slot)
        fronts = fronts_of(list(self._slots), self._plan.goals)
        names = route_names(fronts, self._plan.route_names, self.route_of_set)
        if not self._slots.closing:
            self._plan.name_routes({one.port: names[one.sets[0]] for one in fronts if one.port})
        self.route_of_set = {name: names[front.sets[0]] for front in fronts for name in front.sets}
        routes, closed = {}, self.closed | self._enquiries.asleep
        for front in fronts:
            slots = (slot for name in front.sets for slot in members.get(name, ()))
            name = names[front.sets[0]]
            routes[name] = route_of(name, front, slots, closed, self._suspects)
        return routes, {names[front.sets[0]]: front.settings for front in fronts}


def _ports_of(routes: Iterable[Route]) -> set[int]:
    return {port for route in routes for port in (route.port, route.grpc_port) if port}
