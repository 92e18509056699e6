"""The slow work that a step needs first. Each job ends as a fact."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from trtllmd.common.record import changed
from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import first, in_thread, outside_shortages, within
from trtllmd.common.units import format_duration, format_size
from trtllmd.decide.world import Fact, Work
from trtllmd.groups.base import Backend
from trtllmd.node.gate import CHECK_TIMEOUT, Gate
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.pulls import Pulls
from trtllmd.plan.blueprint import Blueprint
from trtllmd.state.eventlog import EventLog

_READ_AHEAD_TIMEOUT, _BETWEEN_COMPARISONS = 600.0, 10.0
_WORTH_AN_EVENT = 2**30


class Preparations:
    def __init__(
        self,
        plan: PlanInForce,
        gate: Gate,
        pulls: Pulls,
        backend: Backend,
        events: EventLog,
        tasks: Tasks,
    ) -> None:
        self._plan, self._gate, self._pulls = plan, gate, pulls
        self._backend, self._events, self._tasks = backend, events, tasks
        self.facts: dict[tuple[str, Work], Fact] = {}
        self._jobs: dict[tuple[str, Work], tuple[Blueprint, asyncio.Task[None]]] = {}

    def begin(self, slot: str, work: Work, on_done: Callable[[], None]) -> None:
        aim = self._plan.aim_of(slot)
        assert aim
        do = {Work.FETCH: self._fetch, Work.CHECK: self._check, Work.COMPARE: self._compare}[work]

        async def job() -> None:
            try:
                # No version is to blame for what fails in a shortage.
                error = await outside_shortages(partial(do, aim))
            except asyncio.TimeoutError:
                limit = format_duration(CHECK_TIMEOUT)
                error = f"its files or GPUs gave no answer in {limit}; is a mount hung?"
            self.facts[slot, work] = Fact(is_done=True, error=error)
            on_done()

        self.facts[slot, work] = Fact()
        self._jobs[slot, work] = aim, self._tasks.spawn(job)

    def drop_stale(self) -> None:
        """Calls off the work for what is no longer aimed at."""
        for key, (aim, task) in list(self._jobs.items()):
            goal = self._plan.goal_of(key[0])
            is_due = goal and goal.is_under_way != (key[1] is Work.COMPARE)
            if not (goal and is_due and goal.aim[key[0]] is aim):
                task.cancel()
                del self._jobs[key], self.facts[key]

    async def _fetch(self, aim: Blueprint) -> str | None:
        if error := await self._pulls.pull(aim):
            return error
        survey, refusal = await within(self._gate.survey(aim), CHECK_TIMEOUT)
        if refusal is None and survey != aim.survey:
            self._plan.follow_move(aim, changed(aim, survey=survey))
        return refusal

    async def _check(self, aim: Blueprint) -> str | None:
        is_unedited = aim == self._plan.blueprints.get(aim.name)

        async def obstacle() -> str | None:
            refusal = self._gate.lack_of_gpus(aim) or await self._gate.lack_of_files(aim)
            return refusal or await self._gate.future_obstacle(aim, may_move=is_unedited)

        error = await within(obstacle(), CHECK_TIMEOUT)
        if error is None and aim.settings.front and not self._uses_host_memory(aim):
            with suppress(OSError):  # It only saves time.
                await self._read_ahead(aim)
        return error

    async def _compare(self, aim: Blueprint) -> str | None:
        """Returns the aim's obstacle if the last good version has none.

        The aim is looked at last, so that a mount which comes meanwhile is not held against it.
        There is no deadline, as each further try at a dead mount would hang another thread.
        """
        await asyncio.sleep(_BETWEEN_COMPARISONS)
        good = self._plan.last_good(aim.name)
        if good is None or good.needs_image or await self._gate.restart_obstacle(good):
            return None
        return await self._gate.restart_obstacle(aim)

    def _uses_host_memory(self, aim: Blueprint) -> bool:
        """Says whether a GPU has no memory of its own.

        On such a GPU, as DGX Spark's, the page cache counts as taken.
        """
        inventory = self._plan.context().inventory
        has_none = aim.assignment.gpu_ids - inventory.capacities.keys()
        return inventory.source != "virtual" and bool(has_none)

    async def _read_ahead(self, aim: Blueprint) -> None:
        """Reads the weights into the page cache, while the old server still serves."""
        called_off, began = threading.Event(), time.monotonic()
        if not (paths := [*aim.survey.facts.folders, *aim.survey.links.values()]):
            return
        reading = in_thread(partial(self._backend.read_ahead, paths, called_off.is_set))
        try:
            is_read = await first(reading, timeout=_READ_AHEAD_TIMEOUT) == 0
            if is_read and reading.result() >= _WORTH_AN_EVENT:
                took = format_duration(time.monotonic() - began)
                message = f"read {format_size(reading.result())} of weights ahead, in {took}"
                self._events.add("daemon", message, slot=aim.name)
        finally:
            called_off.set()
