"""Counts requests at the fronts for `decide`, and closes the fronts that it says to.

It runs only while a slot is on demand or lacks its standby, or an old copy finishes its requests.
"""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import AwakeTimer, Pulse
from trtllmd.common.text import plural
from trtllmd.common.units import format_duration
from trtllmd.decide.demand import Demand
from trtllmd.decide.steps import Decision, Sleep
from trtllmd.node.fronts.fronts import STALLED, Fronts
from trtllmd.node.fronts.routes import is_routable
from trtllmd.node.slots import Slots
from trtllmd.slot import machine
from trtllmd.slot.machine import ASLEEP, ENDING, SERVING, Phase
from trtllmd.slot.slot import Slot
from trtllmd.state.eventlog import EventLog

# These are the seconds between two looks at the fronts. The first applies while a slot changes
# state.
_QUICK, _WHILE_EMPTYING, _SLOW = 0.1, 0.2, 1.0
# `decide` is asked this often even if no count changes, as it is not told when a pull ends or a GPU
# comes back. The first applies while a request waits or a slot is closed.
_RECHECK_SOON, _RECHECK = 0.9, 10.0
_COUNTED_A_SECOND = 10
_WAYS = {"cold": "by a cold start", "server": "from its sleep", "checkpoint": "from its checkpoint"}


@dataclass
class Wakes:
    counts: Counter[str] = field(default_factory=Counter)  # These are by the way of waking.
    last_seconds: float | None = None

    def add(self, how: str, seconds: float) -> None:
        self.counts[how] += 1
        self.last_seconds = seconds


class Traffic:
    def __init__(self, slots: Slots, fronts: Fronts, events: EventLog, tasks: Tasks) -> None:
        self._slots, self._fronts, self._events, self._tasks = slots, fronts, events, tasks
        self.demands: dict[str, Demand] = {}
        self.wakes: dict[str, Wakes] = defaultdict(Wakes)
        self.decision = Decision()  # This is the last one that had no steps.
        self._waking: dict[str, tuple[float, str]] = {}  # Each wake has its start time and its way.
        self.open_deadlines: dict[float, AwakeTimer] = {}
        self._decided_at = 0.0
        self._counts_decided_on: object = None
        self._has_news, self._news = False, Pulse()
        self._job: asyncio.Task[None] | None = None

    def begin(self, on_counts: Callable[[], None]) -> None:
        self._on_counts = on_counts
        self._fronts.subscribe(self._note_news)

    def _note_news(self) -> None:
        self._has_news = True
        self._news.fire()

    @property
    def is_needed(self) -> bool:
        return bool(self._slots.on_demand or self._slots.unsettled or self.demands)

    def is_idle(self, slot: str) -> bool:
        is_on_demand = slot in self._slots.on_demand and slot in self.demands
        return is_on_demand and not self.demands[slot].is_busy

    def is_asked_for(self, slot: str) -> bool:
        return slot in self.demands and self.demands[slot].asked_since is not None

    def wish(self, slot: Slot, *, awake: bool) -> None:
        """Notes an operator's wish. It holds until it has come true once."""
        self.demands.setdefault(slot.name, Demand(time.monotonic())).note_wish(awake=awake)
        self._on_counts()

    def observe(self) -> None:
        """Brings each demand up to date with the state of its slot."""
        now = time.monotonic()
        lacking = (name for name in self._slots.with_standby if _lacks_standby(self._slots[name]))
        names = (*self._slots.on_demand, *lacking)
        self.demands = {name: self.demands.get(name) or Demand(now) for name in names}
        self._waking = {name: one for name, one in self._waking.items() if name in self.demands}
        for name, demand in self.demands.items():
            slot = self._slots[name]
            demand.note_state(slot.lifecycle, is_routable(slot.active), now)
            if name in self._waking:
                self._follow_wake(slot, now)

    def put_to_sleep(self, step: Sleep) -> None:
        slot, demand = self._slots[step.slot], self.demands[step.slot]
        if step.wakes_again:
            demand.note_wish(awake=True)
        elif slot.phase not in SERVING:
            demand.go_to_the_back()
        slot.active.feed(
            (machine.SuspendAsked if step.keeps_group else machine.SleepAsked)(step.reason)
        )

    def wake(self, slot: Slot, *, is_test: bool) -> None:
        self.demands[slot.name].note_wake(is_test=is_test)
        kept = slot.launch.record.checkpoint if slot.launch else None
        how = "cold" if kept is None else "checkpoint" if kept.by_driver else "server"
        self._waking[slot.name] = time.monotonic(), how
        if not is_test and (client := self._fronts.counts_of(slot).client):
            message = f"a request from {client.removeprefix('::ffff:')} wakes it"
            self._events.add("daemon", message, slot=slot.name)
        slot.active.feed(
            machine.WakeAsked("its new version is tested" if is_test else "it is waking")
        )

    def follow(self, decision: Decision) -> None:
        """Closes the slots that a final decision names, and tells each what it waits for."""
        now, waited = time.monotonic(), self.decision.waits
        self._time_deadlines(decision.deadlines, now)
        self.decision, self._decided_at, self._counts_decided_on = decision, now, self._counts()
        for name, demand in self.demands.items():
            slot = self._slots[name]
            if front := slot.blueprint.settings.front:
                demand.note_closed(name in decision.closed, front, now)
            if name in decision.waits:
                slot.active.feed(machine.Blocked(f"a request waits for {decision.waits[name]}"))
            elif name in waited and slot.phase in ASLEEP:
                slot.active.feed(machine.Blocked("it wakes at the next request"))
        self._fronts.close_to(decision.closed)
        if self.is_needed and self._job is None:
            self._job = self._tasks.spawn(self._count, repeatable=True)

    def _time_deadlines(self, deadlines: set[float], now: float) -> None:
        """Starts a timer for each deadline that the last decision lacked, and ends stale ones."""

        def run_out(deadline: float) -> None:
            del self.open_deadlines[deadline]
            self._on_counts()

        for deadline in self.open_deadlines.keys() - deadlines:
            self.open_deadlines.pop(deadline).cancel()
        for deadline in deadlines - self.decision.deadlines:
            if deadline > now:
                timer = AwakeTimer(deadline - now, partial(run_out, deadline))
                self.open_deadlines[deadline] = timer

    def _follow_wake(self, slot: Slot, now: float) -> None:
        began, how = self._waking.pop(slot.name)
        if is_routable(slot.active):
            self.wakes[slot.name].add(how, now - began)
            message = f"woke {_WAYS[how]} in {format_duration(now - began)}"
            self._events.add("daemon", message, slot=slot.name)
        elif slot.lifecycle.is_awake or slot.phase in ENDING:
            self._waking[slot.name] = began, "cold" if slot.phase is Phase.LOADING else how

    async def _count(self) -> None:
        swept = 0.0
        while self.is_needed and not self._slots.closing:
            self._has_news = False
            is_counted, now = await self._fronts.sample(), time.monotonic()
            for name, demand in self.demands.items():
                if slot := self._slots.get(name):
                    demand.note_counts(self._fronts.counts_of(slot) if is_counted else None, now)
            is_pressing = self.decision.closed or any(map(self.is_asked_for, self.demands))
            is_due = now - self._decided_at >= (_RECHECK_SOON if is_pressing else _RECHECK)
            if is_due or self._counts() != self._counts_decided_on:
                self._on_counts()
            if self.decision.awaited and now - swept >= _SLOW:
                swept = now
                await self._close_silent()
            await self._rest()
        self._job = None

    def _counts(self) -> object:
        """Returns all of the fronts' counts that bears on a decision."""
        demands = [(name, one.is_busy, one.waiting) for name, one in self.demands.items()]
        return demands, {one: self._fronts.requests_of(one) for one in self._slots.launches()}

    async def _close_silent(self) -> None:
        """Closes the silent connections of the copies whose GPUs something waits for."""
        for copy in [c for c in self._slots.copies() if (c.name, c.lane) in self.decision.awaited]:
            seconds = copy.current.settings.stop_timeout
            # An answer that is not streamed is silent for as long as the server works on it.
            load = copy.health.metrics.load if copy.health else None
            limit = math.inf if load and load.running and load.tokens_per_second else seconds
            if copy.launch and (count := await self._fronts.close_silent(copy.launch, limit)):
                message = (
                    f"closed {plural(count, 'connection')} that stayed silent for stop_timeout "
                    f"({format_duration(seconds)}), as its GPUs are needed"
                )
                self._events.add("daemon", message, slot=copy.name, warning=True)
            if copy.launch and any(demand.waiting for demand in self.demands.values()):
                count = await self._fronts.close_silent(copy.launch, STALLED, only_uploads=True)
                if count:
                    message = f"closed {plural(count, 'upload')} that stalled while others waited"
                    self._events.add("daemon", message, slot=copy.name, warning=True)

    async def _rest(self) -> None:
        """Returns when it is time to count again, which costs more the more fronts there are.

        A front tells of a request for a sleeper. But that word can be lost, and a worker of an
        earlier release does not send it, so there is also a glance each second.
        """
        if not self._all_are((*ASLEEP, *SERVING)):
            await self._await_news(_QUICK)
        elif self._slots.unsettled:
            await self._await_news(_WHILE_EMPTYING)
        elif self._only_sleep:
            while self._only_sleep:
                await self._await_news(_SLOW)
                self._has_news = False
                if await self._fronts.proxy.may_have_waiting():
                    return
        else:
            for _ in range(len(self.demands) // _COUNTED_A_SECOND):
                await self._await_news(_SLOW)
                if self._has_news or await self._fronts.proxy.may_have_waiting():
                    return
            await self._await_news(_SLOW)

    async def _await_news(self, timeout: float) -> None:
        await self._news.wait(0 if self._has_news else timeout)

    @property
    def _only_sleep(self) -> bool:
        is_quiet = not (self._slots.unsettled or any(d.is_busy for d in self.demands.values()))
        return bool(self.demands) and is_quiet and not self._slots.closing and self._all_are(ASLEEP)

    def _all_are(self, phases: tuple[Phase, ...]) -> bool:
        """Says whether each slot that should run is in one of these phases, and is to stay so."""
        is_settled = not (self._fronts.closed or self._waking or self.decision.waits)
        slots = filter(None, map(self._slots.get, self.demands))
        return is_settled and all(slot.phase in phases for slot in slots if slot.wanted)


def _lacks_standby(slot: Slot) -> bool:
    return (slot.phase in SERVING or slot.active.stands_aside) and not slot.has_ready_standby
