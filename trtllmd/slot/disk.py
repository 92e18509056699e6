"""Makes a slot's folders on disk, and clears away what its launches leave there and in /dev/shm.

A bad disk costs a launch its cache. Nothing that a server leaves holds up the next for long.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from trtllmd.allocation.assignment import Assignment
from trtllmd.allocation.names import lane_name
from trtllmd.common.folder_calls import FolderCalls
from trtllmd.common.record import changed
from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import in_thread
from trtllmd.common.text import shorten
from trtllmd.common.units import format_size
from trtllmd.groups.base import Backend
from trtllmd.plan.blueprint import Blueprint
from trtllmd.state import disk_folders
from trtllmd.state.eventlog import EventLog
from trtllmd.state.live_config import LiveConfig

CalledOff = Callable[[], bool]
_PATIENCE = 10.0


class Disk:
    def __init__(self, backend: Backend, config: LiveConfig, events: EventLog, tasks: Tasks):
        self._backend, self._config, self._events, self._tasks = backend, config, events, tasks
        self._roots: dict[str, FolderCalls] = {}
        # By lane: the removals under way, each with the flag that calls it off.
        self._removals: dict[str, dict[asyncio.Task[None], threading.Event]] = {}

    async def prepare(self, blueprint: Blueprint) -> Blueprint:
        """Returns the blueprint to launch: without its folders, if they can't be had."""
        assignment = blueprint.assignment
        await self.settle(blueprint.lane_name)
        for flag in self._removals.pop(blueprint.lane_name, {}).values():
            flag.set()  # or it would remove the new launch's files
        if not assignment.cache_dir:
            return blueprint
        making = partial(disk_folders.prepare, assignment.cache_dir, assignment.scratch_dir)
        try:
            trouble = await self._root(assignment).call(making)
        except OSError as error:
            trouble = error.strerror
        if trouble is None:
            return blueprint
        message = f"node.cache_dir can't be used ({trouble}), so this launch has no compile cache, "
        message += "and its TMPDIR is in memory"
        self._events.add("daemon", message, slot=blueprint.name, warning=True)
        return changed(blueprint, assignment=changed(assignment, cache_dir="", scratch_dir=""))

    def sweep(self, slot: str, assignment: Assignment) -> None:
        """Once its group is gone: all but its cache."""
        limit = self._config.node.cache_max_size

        async def job(called_off: CalledOff) -> None:
            mounts = await in_thread(self._backend.sweep, assignment, called_off)
            if await self._answers(assignment):
                mounts += await in_thread(disk_folders.remove, assignment.scratch_dir, called_off)
                trim = partial(disk_folders.trim, assignment.cache_dir, limit)
                gone = await in_thread(trim, self._backend.mount_points, called_off)
                if gone:
                    over = f"its cache was over node.cache_max_size ({format_size(limit)})"
                    message = f"{over}; removed {shorten(', '.join(gone), 200)}"
                    self._events.add("daemon", message, slot=slot)
            self._report(slot, mounts)

        self._begin(lane_name(slot, assignment.lane), job)

    def remove_cache(self, slot: str, assignment: Assignment) -> None:
        """Of a slot that is gone, or whose cache has moved."""

        async def job(called_off: CalledOff) -> None:
            if await self._answers(assignment):
                await in_thread(disk_folders.remove, assignment.scratch_dir, called_off)
                mounts = await in_thread(disk_folders.remove, assignment.cache_dir, called_off)
                self._report(slot, mounts)

        self._begin(lane_name(slot, assignment.lane), job)

    async def settle(self, lane: str) -> None:
        """Give its removals a while. After that they go on behind its back."""
        if removals := self._removals.get(lane):
            await asyncio.wait(removals, timeout=_PATIENCE)

    def _begin(self, lane: str, job: Callable[[CalledOff], Awaitable[None]]) -> None:
        flag, removals = threading.Event(), self._removals.setdefault(lane, {})
        task = self._tasks.spawn(lambda: job(flag.is_set))
        removals[task] = flag
        task.add_done_callback(removals.pop)

    async def _answers(self, assignment: Assignment) -> bool:
        if assignment.cache_dir:
            with suppress(OSError):
                root = self._root(assignment)
                return bool(await root.call(partial(os.statvfs, root.path)))
        return False

    def _root(self, assignment: Assignment) -> FolderCalls:
        path = os.path.dirname(assignment.cache_dir)
        return self._roots.setdefault(path, FolderCalls(path))

    def _report(self, slot: str, mounts: list[str]) -> None:
        if mounts:
            message = f"it left a mount on {mounts[0]}, which stays as it is; umount it"
            self._events.add("daemon", message, slot=slot, warning=True)
