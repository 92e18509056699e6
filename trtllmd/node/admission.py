"""Holds a copy back until the gate lets it launch, and enters what it has in the ledger."""

import asyncio
import time
from weakref import WeakKeyDictionary

from trtllmd.allocation.claims import Claims, Kind, promised
from trtllmd.common.record import changed
from trtllmd.common.shortage import is_short
from trtllmd.common.tasks import Pulse, first, sleep_awake
from trtllmd.common.units import format_ranges
from trtllmd.node.card_queue import CardQueue
from trtllmd.node.gate import CHECK_TIMEOUT, Gate, Inspect, Inspection, Move
from trtllmd.node.gpus.memory_use import MemoryUse
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.slots import Slots
from trtllmd.node.start_queue import StartQueue
from trtllmd.plan.blueprint import Blueprint
from trtllmd.slot.copy import Copy, Role
from trtllmd.slot.machine import SHORT, Blocked, WaitsFor
from trtllmd.state.eventlog import EventLog

_MIN_PAUSE, _MAX_PAUSE = 0.5, 10.0  # These bound the time between two looks at what the host lacks.
_BETWEEN_LOOKS = 0.05  # The looks of any two waiting slots are this far apart.
_SLOW_CHECK = 10.0
_CHECKS_AT_ONCE = 8
_TURN_TO_CHECK = 1.0


class NodeAdmission:
    """Implements `Admission`."""

    def __init__(
        self,
        gate: Gate,
        claims: Claims,
        queue: StartQueue,
        cards: CardQueue,
        memory: MemoryUse,
        plan: PlanInForce,
        slots: Slots,
        events: EventLog,
    ) -> None:
        self._gate, self._claims, self._queue = gate, claims, queue
        self._cards, self._memory = cards, memory
        self._plan, self._slots, self._events = plan, slots, events
        # A change to a copy wakes only those that it concerns.
        self._news: WeakKeyDictionary[Copy, Pulse] = WeakKeyDictionary()
        self._look_again, self._looking = Pulse(), asyncio.Lock()
        self._checks = asyncio.Semaphore(_CHECKS_AT_ONCE)

    async def admit(self, copy: Copy) -> Blueprint:
        seen = None
        while True:
            ruling, seen = self._gate.rule(copy, seen), None
            if isinstance(ruling, Inspect):
                seen = await self._inspect(copy)
            elif isinstance(ruling, Move):
                self._move(copy, ruling.blueprint)
            elif isinstance(ruling, Blocked):
                # In a shortage every look at the disk or at a port finds something wrong.
                copy.feed(SHORT if ruling.waits_for is WaitsFor.HOST and is_short() else ruling)
                await self._await_change(copy)
            else:
                return changed(
                    copy.blueprint, assignment=self._memory.measured(copy.blueprint.assignment)
                )

    async def _await_change(self, copy: Copy) -> None:
        holder = self._gate.holder_in_the_way(copy)
        # On a shared card it looks again soon, as no copy announces all that can end its wait.
        # Any neighbour may make the room, and a request can move the copy to the head of the line.
        timeout = _MIN_PAUSE if copy.blueprint.assignment.shared else None
        if not holder and self._gate.conflict(copy):
            await self._news.setdefault(copy, Pulse()).wait(timeout)
            return
        self._wake(*self._cards.leave(copy))
        if holder:
            await self._news.setdefault(holder, Pulse()).wait(timeout)
        else:
            await self._rest(time.monotonic() - copy.lifecycle.since)

    def observe(self, copy: Copy) -> None:
        assignment, is_active = copy.blueprint.assignment, copy.role is Role.ACTIVE
        has_turn = is_active and assignment.on_demand and copy.lifecycle.is_awake
        is_beside = copy.role not in (Role.ACTIVE, Role.OLD) and copy.lifecycle.wanted
        beside = assignment.without_gpus() if copy.borrows_gpus else assignment
        for kind, claimed in {
            Kind.HELD: copy.held,
            Kind.PLANNED: promised(assignment) if is_active else None,
            Kind.TURN: assignment if has_turn else None,
            Kind.BESIDE: beside if is_beside else None,
        }.items():
            self._claims.put(copy.name, copy.lane, kind, claimed)
        self._wake(copy, *self._queue.observe(copy), *self._cards.observe(copy))

    def reorder(self) -> None:
        """Wakes the waiting copies, as the slots' order or the limit may have changed."""
        self._wake(*self._queue.reorder())

    def _wake(self, *copies: Copy) -> None:
        for news in filter(None, map(self._news.get, copies)):
            news.fire()

    def look_again(self) -> None:
        """Has waiting slots look at the host now, as an operator may just have mended it."""
        self._look_again.fire()

    async def is_blocked(self, copy: Copy) -> bool:
        found = asyncio.ensure_future(self._gate.obstacle(copy))
        return await first(found, timeout=_SLOW_CHECK) is None or bool(found.result())

    async def _rest(self, waited: float) -> None:
        """Pauses between two looks, for longer if the slot has waited long or many slots wait."""
        await self._look_again.wait(min(max(waited / 20, _MIN_PAUSE), _MAX_PAUSE))
        async with self._looking:
            await asyncio.sleep(_BETWEEN_LOOKS)

    async def _inspect(self, copy: Copy) -> Inspection:
        """Inspects the disk and the host for the copy's launch.

        If that hangs, it reports so and keeps waiting, as another try would only hang another
        thread.
        """
        inspection = None
        try:
            async with self._checks:
                inspection = asyncio.ensure_future(self._gate.inspect(copy))
                await asyncio.wait([inspection], timeout=_TURN_TO_CHECK)
            if not inspection.done():
                await asyncio.wait([inspection], timeout=_SLOW_CHECK - _TURN_TO_CHECK)
            if not inspection.done():
                settings = copy.blueprint.settings
                unread = settings.env_file if settings.env_file_is_unread else None
                path = unread or copy.blueprint.model_path or settings.workdir
                what = f"{path}, its other files or its GPUs"
                reason = f"{what} do not answer; is a mount or driver hung?"
                # A disk that was quick enough to begin a change must not turn that change back.
                if copy.name in self._plan.set_of:
                    copy.feed(Blocked(reason, WaitsFor.TIME))
                    self._wake(*self._cards.leave(copy))
                    await first(asyncio.shield(inspection), sleep_awake(CHECK_TIMEOUT))
                if not inspection.done():
                    copy.feed(Blocked(reason))
            return await inspection
        finally:
            if inspection:
                inspection.cancel()

    def _move(self, copy: Copy, new: Blueprint) -> None:
        before, after = copy.blueprint.assignment.gpus, new.assignment.gpus
        if before and [gpu.uuid for gpu in before] != [gpu.uuid for gpu in after]:
            indices = format_ranges(gpu.index for gpu in after if gpu.index is not None)
            self._events.add("gpu", f"moved to GPUs {indices}", slot=new.name)
        self._slots.move(copy, new)
        self._plan.commit()
        self._slots.note_change(self._slots[new.name])
