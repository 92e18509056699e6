"""Makes a slot's folders on disk, and clears away what its launches leave there and in /dev/shm.

A bad disk costs a launch its cache. Nothing that a server leaves holds up the next for long.
The copies of a slot share one cache, so it is trimmed or removed only while none of them uses it.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from trtllmd.allocation.assignment import Assignment
from trtllmd.allocation.names import lane_name
from trtllmd.common.files import is_our_folder
from trtllmd.common.folder_calls import FolderCalls
from trtllmd.common.record import changed
from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import in_thread, outside_shortages
from trtllmd.common.text import shorten
from trtllmd.common.units import format_size
from trtllmd.groups.base import Backend
from trtllmd.plan.blueprint import Blueprint
from trtllmd.state import disk_folders
from trtllmd.state.eventlog import EventLog
from trtllmd.state.live_config import LiveConfig

CalledOff = Callable[[], bool]
_TIMEOUT, _TIMEOUT_AT_EXIT = 10.0, 2.0


class Disk:
    def __init__(self, backend: Backend, config: LiveConfig, events: EventLog, tasks: Tasks):
        self._backend, self._config, self._events, self._tasks = backend, config, events, tasks
        self._roots: dict[str, FolderCalls] = {}
        # By lane or by cache, each removal under way has a flag here that calls it off.
        self._removals: dict[str, dict[asyncio.Task[None], threading.Event]] = {}
        self._users: dict[str, Assignment] = {}  # By lane, these copies run or are starting.
        self._unwanted: set[str] = set()  # These caches go once their last user has gone.
        # By cache, these compile folders are to be dropped. Until they are, launches are cold.
        self._spoiled: dict[str, Sequence[str]] = {}

    def hold(self, slot: str, assignment: Assignment) -> None:
        """Leaves a copy's cache alone until its lane is cleared, swept or released."""
        self._users[lane_name(slot, assignment.lane)] = assignment

    def release(self, slot: str, lane: int) -> None:
        used = self._users.pop(lane_name(slot, lane), None)
        if used and used.cache_dir in self._unwanted:
            self.remove_cache(slot, used)
        if used and not used.cold:
            self._drop_if_unused(slot, used)

    async def prepare(self, blueprint: Blueprint, *, cold: bool) -> Blueprint:
        """Holds its cache, and returns the blueprint to launch: without folders it can't have."""
        cold = cold or blueprint.assignment.cache_dir in self._spoiled
        assignment = changed(blueprint.assignment, cold=cold)
        blueprint = changed(blueprint, assignment=assignment)
        self.hold(blueprint.name, assignment)
        self._unwanted.discard(assignment.cache_dir)
        await self.settle(blueprint.name, assignment)
        for key in (blueprint.lane_name, assignment.cache_dir):
            for flag in self._removals.pop(key, {}).values():
                flag.set()  # A late removal would take the new launch's files.
        if not assignment.cache_dir:
            return blueprint
        making = partial(disk_folders.prepare, assignment.cache_dir, assignment.scratch_dir)
        try:
            trouble = await self._root(assignment).call(making)
        except OSError as error:
            trouble = error.strerror
        if trouble is None:
            if cold:
                message = "this launch goes without its compile cache, in case that is at fault"
                self._events.add("daemon", message, slot=blueprint.name)
            return blueprint
        message = f"node.cache_dir can't be used ({trouble}), so this launch has no compile cache, "
        message += "and its TMPDIR is in memory"
        self._events.add("daemon", message, slot=blueprint.name, warning=True)
        self.release(blueprint.name, assignment.lane)
        return changed(blueprint, assignment=changed(assignment, cache_dir="", scratch_dir=""))

    def clear(self, slot: str, assignment: Assignment) -> None:
        """Releases a copy's cache, and clears away what its group or its failed start has left."""

        async def remove_once(called_off: CalledOff) -> list[str]:
            if called_off():
                return []
            mounts = await in_thread(self._backend.sweep, assignment, called_off)
            if await self._answers(assignment):
                mounts += await in_thread(disk_folders.remove, assignment.scratch_dir, called_off)
            return mounts

        async def remove(called_off: CalledOff) -> None:
            # With no descriptors, a sweep finds nothing.
            self._report(slot, await outside_shortages(partial(remove_once, called_off)))

        self.release(slot, assignment.lane)
        self._begin(lane_name(slot, assignment.lane), remove)

    def sweep(self, slot: str, assignment: Assignment) -> None:
        """Clears away what a group left, and trims its cache unless another copy uses that."""
        limit = self._config.node.cache_max_size

        async def trim(called_off: CalledOff) -> None:
            if await self._answers(assignment):
                work = partial(disk_folders.trim, assignment.cache_dir, limit)
                if gone := await in_thread(work, self._backend.mount_points, called_off):
                    over = f"its cache was over node.cache_max_size ({format_size(limit)})"
                    message = f"{over}; removed {shorten(', '.join(gone), 200)}"
                    self._events.add("daemon", message, slot=slot)

        self.clear(slot, assignment)
        if assignment.cache_dir and not self._is_in_use(assignment.cache_dir):
            self._begin(assignment.cache_dir, trim)

    async def has_any(self, assignment: Assignment, folders: Sequence[str]) -> bool:
        with suppress(OSError):
            return await self._root(assignment).call(lambda: any(map(is_our_folder, folders)))
        return False

    def drop(self, slot: str, assignment: Assignment, folders: Sequence[str]) -> None:
        """Removes the folders that a cold launch has done without, once no copy uses them."""
        cache = assignment.cache_dir
        if folders and cache not in self._spoiled:
            self._spoiled[cache] = folders
            message = f"it loads without its compile cache, so that is dropped from {cache}"
            self._events.add("daemon", message, slot=slot, warning=True)
            self._drop_if_unused(slot, assignment)

    def _drop_if_unused(self, slot: str, assignment: Assignment) -> None:
        cache = assignment.cache_dir

        async def remove(folders: Sequence[str], _: CalledOff) -> None:
            for folder in folders if await self._answers(assignment) else ():
                self._report(slot, await in_thread(disk_folders.remove, folder, lambda: False))
            self._spoiled.pop(cache, None)

        is_in_use = any(user.cache_dir == cache and not user.cold for user in self._users.values())
        if cache in self._spoiled and not is_in_use:
            self._begin(cache, partial(remove, self._spoiled[cache]))

    def remove_cache(self, slot: str, assignment: Assignment) -> None:
        """Removes the cache of a slot that is gone or has moved it, once no copy uses it."""

        async def remove(folder: str, called_off: CalledOff) -> None:
            if await self._answers(assignment):
                self._report(slot, await in_thread(disk_folders.remove, folder, called_off))

        if not assignment.cache_dir:
            return
        if self._is_in_use(assignment.cache_dir):
            self._unwanted.add(assignment.cache_dir)
            return
        self._unwanted.discard(assignment.cache_dir)
        self._begin(lane_name(slot, assignment.lane), partial(remove, assignment.scratch_dir))
        self._begin(assignment.cache_dir, partial(remove, assignment.cache_dir))

    async def settle(self, slot: str, assignment: Assignment) -> None:
        """Waits a while for removals from a copy's folders. After that they go on unwatched."""
        keys = lane_name(slot, assignment.lane), assignment.cache_dir
        if removals := [task for key in keys for task in self._removals.get(key, ())]:
            await asyncio.wait(removals, timeout=_TIMEOUT)

    async def finish(self) -> None:
        """Gives the removals under way a moment to end, since no daemon may follow this one."""
        if removals := [task for tasks in self._removals.values() for task in tasks]:
            await asyncio.wait(removals, timeout=_TIMEOUT_AT_EXIT)

    def _is_in_use(self, cache_dir: str) -> bool:
        return any(user.cache_dir == cache_dir for user in self._users.values())

    def _begin(self, key: str, job: Callable[[CalledOff], Awaitable[None]]) -> None:
        flag, removals = threading.Event(), self._removals.setdefault(key, {})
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
