"""Pulls the images and hub models that slots need. Slots that need the same share one pull."""

import asyncio
import os
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Protocol

from trtllmd.common.record import changed
from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import first, in_thread, sleep_awake
from trtllmd.common.units import format_duration
from trtllmd.containers.engine import Engine, EngineError
from trtllmd.containers.pull import ImagePull
from trtllmd.hub.client import HubCall, HubError, Order
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.hub_source import hub_source
from trtllmd.runtimes.assemble.environment import inherited
from trtllmd.slot.machine import Blocked, WaitsFor
from trtllmd.state.eventlog import EventLog

_PAUSE_AFTER_FAILURE, _PAUSE_AFTER_SUCCESS = 60.0, 5.0
_STALL_TIMEOUT = 4 * 3600.0  # An engine reports nothing while it fetches one large layer.
_LOOK_EVERY = 1.0


class Pull(Protocol):
    name: str

    @property
    def progress(self) -> str: ...

    def run(self) -> None:
        """Does the pull. It blocks, and raises EngineError or HubError."""

    def cancel(self) -> None: ...


class _Attempt:
    def __init__(
        self, pull: Pull, is_planned: Callable[[], bool], events: EventLog, tasks: Tasks
    ) -> None:
        self.pull, self._is_planned, self._events = pull, is_planned, events
        self.waiters: set[object] = set()
        self.error: str | None = None
        self.ended: float | None = None
        self.task = tasks.spawn(self._run)

    @property
    def is_recent(self) -> bool:
        """Says whether it is too early for another attempt that no operator has asked for."""
        pause = _PAUSE_AFTER_FAILURE if self.error else _PAUSE_AFTER_SUCCESS
        return self.ended is not None and time.monotonic() - self.ended < pause

    async def _run(self) -> None:
        pull, began = self.pull, time.monotonic()
        self._events.add("daemon", pull.progress)
        try:
            if await first(in_thread(pull.run), self._lapse()) == 0:
                took = format_duration(time.monotonic() - began)
                self._events.add("daemon", f"pulled {pull.name} in {took}")
        except (EngineError, HubError) as error:
            self.error = str(error)
        finally:
            self.ended = time.monotonic()
            pull.cancel()
        if self.error:
            self._events.add("daemon", self.error, warning=True)

    async def _lapse(self) -> None:
        """Returns once the pull has stalled, or nothing needs it any more."""
        progress, stalled = "", 0.0
        while stalled < _STALL_TIMEOUT:
            await sleep_awake(_LOOK_EVERY)
            if not (self.waiters or self._is_planned()):
                self.error = f"the pull of {self.pull.name} was ended, as no slot needs it"
                return
            stalled = stalled + _LOOK_EVERY if progress == self.pull.progress else 0
            progress = self.pull.progress
        self.error = f"the pull of {self.pull.name} stalled for {format_duration(stalled)}"


class Pulls:
    def __init__(self, plan: PlanInForce, events: EventLog, tasks: Tasks) -> None:
        self._plan, self._events, self._tasks = plan, events, tasks
        self._attempts: dict[Hashable, _Attempt] = {}

    @property
    def progress(self) -> list[str]:
        return [one.pull.progress for one in self._attempts.values() if one.ended is None]

    def is_pulling_for(self, blueprint: Blueprint) -> bool:
        attempts = (self._attempts.get(key) for key, _ in _needs(blueprint))
        return any(one and one.ended is None for one in attempts)

    def begin(self, blueprint: Blueprint) -> list[_Attempt]:
        """Begins each pull that it needs, unless that has just ended."""
        return [self._attempt(key, pull, at_once=False) for key, pull in _needs(blueprint)]

    def obstacle(self, blueprint: Blueprint) -> Blocked:
        attempts = self.begin(blueprint)
        if error := next(filter(None, (one.error for one in attempts)), None):
            return Blocked(error)
        return Blocked("; ".join(one.pull.progress for one in attempts), WaitsFor.TIME)

    async def pull(self, blueprint: Blueprint, *, newest: bool = False) -> str | None:
        """Pulls what the blueprint lacks, and returns why that failed, or None.

        With `newest`, it fetches the revision's latest commit in place of the slot's own.
        """
        attempts = [
            self._attempt(key, pull, at_once=True) for key, pull in _needs(blueprint, newest)
        ]
        waiter = asyncio.current_task()
        for attempt in attempts:
            attempt.waiters.add(waiter)
        try:
            for attempt in attempts:
                await asyncio.wait([attempt.task])
                if attempt.error:
                    return attempt.error
            return None
        finally:
            for attempt in attempts:
                attempt.waiters.discard(waiter)

    def _attempt(self, key: Hashable, pull: Pull, *, at_once: bool) -> _Attempt:
        def is_planned() -> bool:
            return any(key in dict(_needs(one)) for one in self._plan.wanted().values())

        last = self._attempts.get(key)
        if last and (last.ended is None or (last.is_recent and not at_once)):
            return last
        self._attempts[key] = _Attempt(pull, is_planned, self._events, self._tasks)
        return self._attempts[key]


def _needs(blueprint: Blueprint, newest: bool = False) -> Iterator[tuple[Hashable, Pull]]:
    """Yields what the blueprint lacks: a key for each, and a pull that has not begun."""
    container, pin = blueprint.survey.container, blueprint.survey.facts.hub
    if container and blueprint.needs_image:
        engine = Engine(container.engine.argv, inherited(os.environ))
        yield (engine.argv, container.image.name), ImagePull(engine, container.image.name)
    source = (blueprint.needs_model or newest) and hub_source(blueprint.runtime(), os.environ)
    if source:
        order = Order(wanted=source.wanted, downloads=True)
        if pin and not newest:
            order = changed(order, wanted=pin.wanted, commit=pin.commit, replaces=pin.cached_commit)
        yield order, HubCall(order, source.read_env)
