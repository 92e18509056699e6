"""Pulls the images that slots need, and removes the containers that an earlier run has left."""

import asyncio
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import first, in_thread, sleep_awake
from trtllmd.common.units import format_duration
from trtllmd.containers.engine import Engine, EngineError
from trtllmd.containers.pull import Pull
from trtllmd.groups.base import Backend
from trtllmd.plan.blueprint import Blueprint, Survey
from trtllmd.runtimes.assemble.environment import inherited
from trtllmd.slot.machine import Blocked, WaitsFor
from trtllmd.state.eventlog import EventLog

_PULL_AGAIN = 60.0
_LONGEST_PULL = 4 * 3600.0
_SWEEP_AGAIN = 10.0


class _Attempt:
    def __init__(self, pull: Pull, events: EventLog, tasks: Tasks) -> None:
        self.pull, self._events = pull, events
        self.error: str | None = None
        self.ended: float | None = None
        self.task = tasks.spawn(self._run)

    async def _run(self) -> None:
        pull, began = self.pull, time.monotonic()
        self._events.add("daemon", pull.progress)
        try:
            if await first(in_thread(pull.run), sleep_awake(_LONGEST_PULL)):
                limit = format_duration(_LONGEST_PULL)
                raise EngineError(f"{pull.image} was not pulled in {limit}")
            took = format_duration(time.monotonic() - began)
            self._events.add("daemon", f"pulled {pull.image} in {took}")
        except EngineError as error:
            self.error = str(error)
            self._events.add("daemon", self.error, warning=True)
        finally:
            self.ended = time.monotonic()
            pull.cancel()


class Images:
    def __init__(self, backend: Backend, events: EventLog, tasks: Tasks) -> None:
        self._backend, self._events, self._tasks = backend, events, tasks
        self._attempts: dict[tuple[tuple[str, ...], str], _Attempt] = {}

    @property
    def pulls(self) -> list[str]:
        return [one.pull.progress for one in self._attempts.values() if one.ended is None]

    def obstacle(self, blueprint: Blueprint) -> Blocked:
        """For a slot that waits for its image. A pull is begun, unless one has just failed."""
        attempt = self._attempt(blueprint, _PULL_AGAIN)
        return (
            Blocked(attempt.error)
            if attempt.error
            else Blocked(attempt.pull.progress, WaitsFor.TIME)
        )

    async def pull(self, blueprint: Blueprint) -> str | None:
        """Returns why the image could not be had, if so."""
        attempt = self._attempt(blueprint, 0)
        await asyncio.wait([attempt.task])
        return attempt.error

    def sweep(self, surveys: Iterable[Survey], node_id: str) -> None:
        """After a reboot, or the death of the whole service, an engine may still list some."""
        for engine in {survey.container.engine.argv for survey in surveys if survey.container}:
            self._tasks.spawn(partial(self._sweep, engine, node_id), repeatable=True)

    async def _sweep(self, engine: tuple[str, ...], node_id: str) -> None:
        while True:
            with suppress(EngineError):
                for name in await in_thread(self._backend.remove_containers, engine, node_id):
                    self._events.add("daemon", f"removed {name}, a container of an earlier run")
                return
            await asyncio.sleep(_SWEEP_AGAIN)

    def _attempt(self, blueprint: Blueprint, pause: float) -> _Attempt:
        facts = blueprint.survey.container
        assert facts
        key = facts.engine.argv, facts.image.name
        last = self._attempts.get(key)
        if last and (last.ended is None or time.monotonic() - last.ended < pause):
            return last
        engine = Engine(facts.engine.argv, inherited(os.environ))
        self._attempts[key] = _Attempt(Pull(engine, facts.image.name), self._events, self._tasks)
        return self._attempts[key]
