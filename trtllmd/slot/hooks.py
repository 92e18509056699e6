"""Runs a slot's hooks, one after another, beside its supervision and never in its way."""

import asyncio
import os
from collections import deque
from typing import Literal

from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import first
from trtllmd.common.units import format_duration
from trtllmd.groups.base import Backend, Group, GroupSpec
from trtllmd.plan.blueprint import Blueprint
from trtllmd.runtimes.assemble.environment import environment
from trtllmd.slot.launcher import keep_no_record, last_logged
from trtllmd.state.eventlog import Event, EventLog
from trtllmd.state.paths import Paths

Hook = Literal["on_event", "post_stop"]
_MAX_QUEUE = 64
_LOG_SIZE = 2**20
_LOGS_KEPT = 20


class Hooks:
    def __init__(
        self, backend: Backend, paths: Paths, events: EventLog, tasks: Tasks, node_id: str
    ) -> None:
        self._backend, self._paths, self._events = backend, paths, events
        self._tasks, self._node_id = tasks, node_id
        # A queue for each hook: a slow alert must not hold back a clean-up.
        self._queues: dict[tuple[str, Hook], deque[tuple[Blueprint, Event]]] = {}
        self._workers: set[asyncio.Task[None]] = set()
        self._running: set[Group] = set()

    def call(self, hook: Hook, blueprint: Blueprint, event: Event) -> None:
        if not getattr(blueprint.settings.hooks, hook):
            return
        key = blueprint.name, hook
        if key not in self._queues:
            self._queues[key] = deque(maxlen=_MAX_QUEUE)
            worker = self._tasks.spawn(lambda: self._work(key))
            self._workers.add(worker)
            worker.add_done_callback(self._workers.discard)
        elif len(self._queues[key]) == _MAX_QUEUE:
            self._report(blueprint, hook, "is too slow for its events; the oldest is dropped")
        self._queues[key].append((blueprint, event))

    async def finish(self) -> None:
        while self._workers:
            await asyncio.wait(self._workers)

    async def abort(self) -> None:
        for queue in self._queues.values():
            queue.clear()
        for group in self._running:
            group.kill()
        await first(self.finish(), timeout=5)

    async def _work(self, key: tuple[str, Hook]) -> None:
        queue = self._queues[key]
        while queue:
            blueprint, event = queue.popleft()
            try:
                trouble = await self._run(key[1], blueprint, event)
            except OSError as error:
                trouble = f"could not be run: {error}"
            if trouble:
                self._report(blueprint, key[1], trouble)
        del self._queues[key]

    async def _run(self, hook: Hook, blueprint: Blueprint, event: Event) -> str | None:
        """Runs the hook, and returns what went wrong, or None.

        Its shim enforces the time limit, and kills what the hook leaves behind.
        """
        spec, settings = blueprint.spec(), blueprint.settings
        folder = self._paths.logs(blueprint.name)
        logs = os.path.join(folder.path, hook)
        group_spec = GroupSpec(
            label=f"{self._node_id}/{blueprint.name}/{hook}",
            argv=spec.hooks[hook],
            env=environment(os.environ, spec.hook_env),
            workdir=settings.workdir,
            status_file=os.devnull,
            log_dir=logs,
            launch=await last_logged(folder, logs) + 1,
            log_max_size=_LOG_SIZE,
            log_keep=_LOGS_KEPT,
            input=event.model_dump_json() + "\n",
            time_limit=settings.hooks.timeout,
        )
        group = await self._backend.start(group_spec, keep_no_record)
        self._running.add(group)
        await group.ended()
        await group.cleared(on_stuck=lambda _: None)
        self._running.discard(group)
        status = group.status()
        group.release()
        if status.error:
            return f"could not be run: {status.error}"
        if status.timed_out:
            return f"was killed at hooks.timeout ({format_duration(settings.hooks.timeout)})"
        if status.returncode != 0:
            return f"ended with status {status.returncode}; its output is in {logs}"
        return None

    def _report(self, blueprint: Blueprint, hook: Hook, trouble: str) -> None:
        self._events.add("hook", f"hooks.{hook} {trouble}", slot=blueprint.name, warning=True)
