"""Puts on-demand slots to sleep and wakes them, as `take_turns` decides."""

import asyncio
import os
import time
from collections.abc import Sequence

from trtllmd.allocation.pool import Pool
from trtllmd.allocation.topology import best_set
from trtllmd.allocation.turns import NO_GPU, Turns, take_turns
from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import first
from trtllmd.common.units import format_duration
from trtllmd.front.routes import Counts
from trtllmd.node.fronts.fronts import Fronts
from trtllmd.node.fronts.routes import server_name
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.placement import Placement
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.sleep.checkpoints import Checkpoints
from trtllmd.node.sleep.demand import Demand, is_awake
from trtllmd.node.slots import Slots
from trtllmd.slot import machine
from trtllmd.slot.machine import ASLEEP, PREPARING, SERVING, Phase
from trtllmd.slot.slot import Slot
from trtllmd.state.eventlog import EventLog
from trtllmd.state.live_config import LiveConfig

# Between two looks at the fronts; the first while a request could wake a slot.
_QUICK, _SLOW = 0.1, 1.0
_BETWEEN_RELIEFS = 2.0
_WAITS = "a request waits for "


class Scheduler:
    def __init__(
        self,
        plan: PlanInForce,
        slots: Slots,
        fronts: Fronts,
        gpus: GpuWatch,
        placement: Placement,
        checkpoints: Checkpoints,
        config: LiveConfig,
        events: EventLog,
        tasks: Tasks,
    ) -> None:
        self._plan, self._slots, self._fronts, self._gpus = plan, slots, fronts, gpus
        self._placement, self._checkpoints, self._config = placement, checkpoints, config
        self._events, self._tasks = events, tasks
        self.demands: dict[str, Demand] = {}
        self._news = asyncio.Event()
        self._jobs: list[asyncio.Task[None]] = []
        self._seen: object = None
        self._now = 0.0  # of the last look

    def begin(self) -> None:
        self._slots.watch(self._on_change)
        self._on_change()

    def wish(self, slot: Slot, *, awake: bool) -> None:
        """An operator's. It holds until it has come true once."""
        self.demands.setdefault(slot.name, Demand(time.monotonic())).note_wish(awake=awake)
        self._news.set()

    def _on_change(self) -> None:
        self._news.set()
        if self._seen is not self._plan.blueprints:
            self._seen = self._plan.blueprints  # each change of the plan makes a new one
            is_needed = any(one.settings.on_demand for one in self._plan.blueprints.values())
            if is_needed and not self._jobs:
                jobs = (self._run, self._watch_memory)
                self._jobs = [self._tasks.spawn(job, repeatable=True) for job in jobs]
            while self._jobs and not is_needed:
                self._jobs.pop().cancel()
                self.demands = {}
                self._fronts.close_to(())

    async def _watch_memory(self) -> None:
        while True:
            await asyncio.sleep(_BETWEEN_RELIEFS)
            if any(slot.phase is Phase.SUSPENDED for slot in self._slots):
                await self._checkpoints.relieve()

    async def _run(self) -> None:
        while not self._slots.closing:
            self._news.clear()
            closed = self._fronts.closed_in_force
            is_counted = await self._fronts.sample()
            slots = [s for s in self._slots if s.blueprint.settings.on_demand and not s.leaving]
            self._observe(slots, is_counted)
            if not self._plan.is_frozen:
                self._act(slots, closed if is_counted else frozenset())
            await self._rest(slots)

    async def _rest(self, slots: list[Slot]) -> None:
        """Until the next look. While slots only sleep, a glance for a request will do."""
        is_settled = not self._fronts.closed and not any(
            one.waking or one.wake_wished for one in self.demands.values()
        )
        resting = [slot.phase for slot in slots if slot.wanted and slot.phase not in SERVING]
        if is_settled and not resting:
            await first(self._news.wait(), timeout=_SLOW)
            return
        only_sleep = is_settled and set(resting) <= set(ASLEEP)
        for _ in range(round(_SLOW / _QUICK)):
            has_news = await first(self._news.wait(), timeout=_QUICK) is not None
            if has_news or not only_sleep or await self._fronts.proxy.may_have_waiting():
                return

    def _observe(self, slots: list[Slot], is_counted: bool) -> None:
        now = self._now = time.monotonic()
        self.demands = {s.name: self.demands.get(s.name) or Demand(now) for s in slots}
        for slot in slots:
            demand = self.demands[slot.name]
            how = demand.waking[1] if demand.waking else ""
            seconds = demand.observe(slot, self._counts(slot) if is_counted else None, now)
            if seconds is not None:
                how = "from its checkpoint" if how == "checkpoint" else "by a cold start"
                self._events.add(
                    "daemon", f"woke {how} in {format_duration(seconds)}", slot=slot.name
                )

    def _act(self, slots: list[Slot], emptying: frozenset[str]) -> None:
        """The front has sent nothing to the `emptying` slots since before it was last counted."""
        self._yield_taken_gpus(slots)
        pool = Pool(
            self._gpus.inventory,
            self._config.node.reserved_gpus,
            os.environ.get("CUDA_VISIBLE_DEVICES"),
            {uuid: cordon.reason for uuid, cordon in self._gpus.cordons.items()},
        )
        turns = self._decide(slots, pool)
        wished = (s.name for s in slots if self.demands[s.name].sleep_wished and is_awake(s))
        sleepers = turns.sleep | dict.fromkeys(wished, "an operator put it to sleep")
        sleepers = {n: why for n, why in sleepers.items() if not self._is_changing(self._slots[n])}
        sleepers |= self._in_the_way_of_others(slots)
        for slot in slots:
            if slot.name in sleepers:
                self._put_to_sleep(slot, sleepers[slot.name], is_emptying=slot.name in emptying)
            elif slot.name in turns.wake:
                self._wake(slot, turns.wake[slot.name], pool)
            elif slot.name in turns.waits:
                slot.instance.feed(machine.Blocked(self._wait_of(slot, turns.waits[slot.name])))
            elif slot.phase in ASLEEP and slot.lifecycle.reason.startswith(_WAITS):
                slot.instance.feed(machine.Blocked("it wakes at the next request"))
        self._fronts.close_to(name for name in sleepers if is_awake(self._slots[name]))

    def _is_changing(self, slot: Slot) -> bool:
        """A version that fell asleep would pass unproven."""
        journal = self._plan.journal
        return bool(journal and journal.done and slot.name in journal.done[-1]) or slot.has_new_copy

    def _in_the_way_of_others(self, slots: list[Slot]) -> dict[str, str]:
        """A cordon or a fault can send a slot that is always on to where one has its turn."""
        return {
            slot.name: f"it made room for {other.name}"
            for other in self._slots
            if other.phase in PREPARING and not other.blueprint.settings.on_demand
            for slot in slots
            if is_awake(slot) and _gpus_of(slot) & _gpus_of(other)
        }

    def _wait_of(self, slot: Slot, what: str) -> str:
        if what == NO_GPU:
            always_on = (one for one in self._slots if not one.blueprint.settings.on_demand)
            if holder := next((one for one in always_on if _gpus_of(one) & _gpus_of(slot)), None):
                what += f", as {holder.name} has moved to its own"
        return _WAITS + what

    def _decide(self, slots: list[Slot], pool: Pool) -> Turns:
        # One replica wakes at the others' cost, unless one is up already.
        first_of: dict[str, Slot] = {}
        for slot in sorted(slots, key=lambda s: (not is_awake(s), s.phase is not Phase.SUSPENDED)):
            if slot.phase in ASLEEP or is_awake(slot):
                first_of.setdefault(slot.blueprint.set_name, slot)
        tenants = [
            self.demands[slot.name].tenant(
                slot,
                self._now,
                is_closed=slot.name in self._fronts.closed,
                is_extra=first_of.get(slot.blueprint.set_name) is not slot,
            )
            for slot in slots
        ]

        def choose(uuids: Sequence[str], count: int) -> list[str]:
            return [card.uuid for card in best_set([pool.cards[uuid] for uuid in uuids], count, [])]

        pinned = {gpu for tenant in tenants if tenant.is_pinned for gpu in tenant.home}
        parts = [uuid for uuid in pinned if uuid in pool.devices and pool.devices[uuid].parent]
        whole = [uuid for uuid, card in pool.cards.items() if not card.mig]
        taken = self._of_others({slot.name for slot in slots})
        usable = {
            uuid
            for uuid in (*whole, *parts)
            if not (
                uuid in taken
                or pool.withheld(pool.devices[uuid])
                or pool.trouble(pool.devices[uuid])
            )
        }
        # No count is met from MIG instances, so the slots on those take turns among themselves.
        on_parts = [
            tenant for tenant in tenants if tenant.is_pinned and set(tenant.home) & set(parts)
        ]
        rest = [tenant for tenant in tenants if tenant not in on_parts]
        turns = take_turns(rest, [uuid for uuid in whole if uuid in usable], self._now, choose)
        more = take_turns(on_parts, [uuid for uuid in parts if uuid in usable], self._now)
        return Turns(turns.sleep | more.sleep, turns.wake | more.wake, turns.waits | more.waits)

    def _of_others(self, names: set[str]) -> set[str]:
        """The GPUs that slots other than these have, or are to get."""
        journal = self._plan.journal
        planned = [blueprint.assignment for blueprint in self._plan.blueprints.values()]
        for batch in (journal.pending, *journal.done) if journal else ():
            planned += (blueprint.assignment for blueprint in batch.values() if blueprint)
        held = [copy.instance.held for copy in self._slots.copies() if copy.name not in names]
        taken = [*(one for one in planned if not one.on_demand), *filter(None, held)]
        return {gpu.uuid for one in taken for gpu in one.gpus}

    def _yield_taken_gpus(self, slots: list[Slot]) -> None:
        """A reload or a cordon can send a slot to GPUs on which another has its turn."""
        awake = [slot for slot in slots if is_awake(slot)]
        for slot in awake:
            if slot.phase in PREPARING and slot.instance.held is None:
                own = slot.blueprint.assignment
                if any(
                    o is not slot and is_awake(o) and own.clash(o.blueprint.assignment)
                    for o in awake
                ):
                    slot.instance.feed(machine.SleepAsked("another slot has its GPUs"))
                    self.wish(slot, awake=True)

    def _put_to_sleep(self, slot: Slot, reason: str, *, is_emptying: bool) -> None:
        """A server first finishes its requests, however long they take, and is probed meanwhile."""
        settings, launch = slot.blueprint.settings.on_demand, slot.launch
        if slot.phase not in SERVING or launch is None:
            slot.instance.feed(machine.SleepAsked(reason))
        elif is_emptying and not self._counts(slot).in_flight.get(server_name(launch)):
            keeps = settings and settings.sleep == "checkpoint" and launch.assignment.gpus
            slot.instance.feed((machine.SuspendAsked if keeps else machine.SleepAsked)(reason))

    def _wake(self, slot: Slot, uuids: tuple[str, ...], pool: Pool) -> None:
        old, demand = slot.blueprint, self.demands[slot.name]
        if set(uuids) != {gpu.uuid for gpu in old.assignment.gpus}:
            if slot.phase is Phase.SUSPENDED:
                slot.restart("it gave up its checkpoint, to wake on another GPU")
                return
            gpus = sorted((pool.devices[uuid] for uuid in uuids), key=lambda gpu: gpu.index or 0)
            new = self._placement.on(old, tuple(gpus))
            self._plan.apply({slot.name: new})
            slot.instance.move(new)
        demand.note_waking(self._now, "checkpoint" if slot.phase is Phase.SUSPENDED else "cold")
        slot.instance.feed(machine.WakeAsked("it is waking"))

    def _counts(self, slot: Slot) -> Counts:
        return self._fronts.counts.get(slot.blueprint.set_name, Counts())


def _gpus_of(slot: Slot) -> set[str]:
    return {gpu.uuid for gpu in slot.current.assignment.gpus}
