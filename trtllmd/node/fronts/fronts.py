"""Keeps the proxy's routes in step with the slots. With no front in the plan it does nothing."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import first
from trtllmd.config.settings import SlotSettings
from trtllmd.front.routes import Counts, FrontError, Route
from trtllmd.node.fronts.process import Proxy
from trtllmd.node.fronts.routes import awaits_proof, route_of, server_name
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.slots import Slots
from trtllmd.slot.launch import Launch
from trtllmd.slot.slot import Slot
from trtllmd.state.warnings import Warnings

_TOPIC = "front"
_SOON, _AFTER_TROUBLE, _IDLE = 0.02, 1.0, 10.0
_LAST_REQUESTS, _AT_SHUTDOWN = 60.0, 2.0  # how long those of a front that has gone may take
_COMMAND_PATIENCE = 3.0
_TRIES, _BEFORE_RETRY = 3, 0.5


class Fronts:
    def __init__(
        self,
        proxy: Proxy,
        plan: PlanInForce,
        slots: Slots,
        warnings: Warnings,
        redact: Callable[[str], str],
        tasks: Tasks,
    ) -> None:
        self.proxy, self._plan, self._slots = proxy, plan, slots
        self._warnings, self._redact, self._tasks = warnings, redact, tasks
        self.routes: dict[str, Route] = {}  # as last given to the proxy
        self.counts: dict[str, Counts] = {}  # as last sampled
        self.troubles: dict[str, str] = {}  # why a front does not listen
        self.closed = self.closed_in_force = frozenset[str]()
        self._is_stale, self._turn = asyncio.Event(), asyncio.Lock()
        self._keeper: asyncio.Task[None] | None = None
        self._seen: object = None
        self._is_closed = False

    def begin(self) -> None:
        self.proxy.begin(self._is_stale.set)
        self._slots.watch(self._on_change)
        self._on_change()

    async def close(self) -> None:
        """At a shutdown, after the last server."""
        self._is_closed = True
        if self._keeper:
            self._keeper.cancel()
        await self.proxy.stop(_AT_SHUTDOWN)

    def settings_of(self, set_name: str) -> SlotSettings | None:
        return self._fronted().get(set_name) if self._keeper else None

    async def in_step(self) -> None:
        """So that a client who has seen a command return finds the front as the slots are."""
        if self._keeper and not self.troubles:
            await first(asyncio.shield(self._tasks.spawn(self._serve)), timeout=_COMMAND_PATIENCE)

    def close_to(self, slots: Iterable[str]) -> None:
        """These get no new request, though they are well."""
        if (closed := frozenset(slots)) != self.closed:
            self.closed, self.closed_in_force = closed, self.closed_in_force & closed
            self._is_stale.set()

    async def sample(self) -> bool:
        """Whether `counts` are fresh."""
        with suppress(FrontError):
            self.counts = await self.proxy.counts()
            return self.proxy.pid is not None
        return False

    async def withdraw(self, launch: Launch, seconds: float) -> int:
        """Implements `Withdraw`. A proxy that can't be asked holds up a stop only briefly."""
        name, server, left = launch.record.blueprint.set_name, server_name(launch), 0

        async def until_idle() -> None:
            nonlocal left
            failures, began = 0, time.monotonic()
            await self._serve()
            while failures < _TRIES:
                try:
                    in_flight = (await self.proxy.counts()).get(name, Counts()).in_flight
                    left = in_flight.get(server, 0)
                    if server not in in_flight:
                        return
                except FrontError:
                    left = 0
                if left:
                    failures = 0
                    await asyncio.sleep(min(max((time.monotonic() - began) / 20, _SOON), 0.25))
                else:  # for all we know, it still gets requests
                    failures += 1
                    await asyncio.sleep(_BEFORE_RETRY)
                    await self._serve()

        if name in self.routes or self.settings_of(name):
            await first(until_idle(), timeout=max(seconds, 0))
        return left

    def _on_change(self) -> None:
        self._is_stale.set()
        if self._keeper is None and self._seen is not self._plan.blueprints:
            self._seen = self._plan.blueprints  # each change of the plan makes a new one
            if (self._fronted() or self.proxy.pid) and not self._slots.closing:
                self._keeper = self._tasks.spawn(self._keep, repeatable=True)

    async def _keep(self) -> None:
        while True:
            self._is_stale.clear()
            if not self._fronted():
                self.routes, self.counts, self.troubles = {}, {}, {}
                self._warnings.clear(_TOPIC)
                await first(
                    self.proxy.stop(_LAST_REQUESTS), self._slots.changed.until(self._fronted)
                )
                if not self._fronted():
                    self._keeper = None
                    return
            is_served = await self._serve()
            is_due = any(awaits_proof(s) for s in self._slots if s.current.set_name in self.routes)
            pause = _IDLE if is_served else _AFTER_TROUBLE
            while is_due and self._routes() == self.routes and not self._is_stale.is_set():
                await asyncio.sleep(_SOON)
                is_due = (pause := pause - _SOON) > 0
            if self._routes() == self.routes:
                await first(self._is_stale.wait(), timeout=max(pause, 0))

    async def _serve(self) -> bool:
        async with self._turn:
            self.routes, closed = self._routes(), self.closed
            try:
                if self.routes and not self._is_closed:
                    await self.proxy.serve(tuple(self.routes.values()))
            except FrontError as error:
                self.closed_in_force = closed & self.closed if error.causes else frozenset()
                self.troubles = error.causes or dict.fromkeys(self.routes, str(error))
                self._warnings.add("; ".join(dict.fromkeys(self.troubles.values())), _TOPIC)
                return False
        self.troubles, self.closed_in_force = {}, closed & self.closed
        self._warnings.clear(_TOPIC)
        return True

    def _routes(self) -> dict[str, Route]:
        members: dict[str, list[Slot]] = {}
        for slot in self._slots:
            members.setdefault(slot.blueprint.set_name, []).append(slot)
        return {
            name: route_of(name, settings, members.get(name, ()), self.closed, self._redact)
            for name, settings in self._fronted().items()
        }

    def _fronted(self) -> dict[str, SlotSettings]:
        """By replica set. A front stays as it was until a new version has proved itself."""
        journal = self._plan.journal
        leaving = (slot.blueprint for slot in self._slots if slot.leaving)
        present = [*leaving, *self._plan.blueprints.values()]
        pending = journal.pending.values() if journal and not journal.error else ()
        newest = {one.set_name: one.settings for one in (*present, *pending) if one}
        fronted = {name: settings for name, settings in newest.items() if settings.front}
        if journal is None:
            return fronted
        earlier = [*present, *(old for step in reversed(journal.done) for old in step.values())]
        taken = {port: name for name, one in fronted.items() for port in one.front_ports.values()}
        return fronted | {
            old.set_name: old.settings
            for old in earlier
            if old and (ports := old.settings.front_ports.values())
            if all(taken.get(port, old.set_name) == old.set_name for port in ports)
        }
