"""Takes a server off its GPUs and keeps its processes.

There are two steps, and a way of sleeping has either or both: the server releases what it can on
request, and the driver moves all that is left into a checkpoint. A wake undoes them in reverse.
The stage is stored before each step, and each step may be repeated, so the next daemon goes on from
wherever this one died. A shortage of the daemon's own only delays a step.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.record import changed
from trtllmd.common.shortage import WHILE_SHORT
from trtllmd.common.tasks import despite_shortages
from trtllmd.common.units import format_size
from trtllmd.gpu import checkpoint
from trtllmd.gpu.checkpoint import CheckpointError
from trtllmd.groups.base import Backend
from trtllmd.node.gpus.users import GpuUsers
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.sleep.calls import ServerCalls, SleepError
from trtllmd.node.sleep.room import Room
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import is_same_version
from trtllmd.plan.sleep_cost import USUAL_REMAINDER, weights_in_host
from trtllmd.runtimes.base import time_for_requests
from trtllmd.slot.health.checker import HealthChecker
from trtllmd.slot.in_flight import requests_left
from trtllmd.slot.launch import Launch
from trtllmd.state.eventlog import EventLog
from trtllmd.state.records import Checkpoint

_PROOF_TIMEOUT = 60.0


class Sleepers:
    """Implements `Sleeper`."""

    def __init__(
        self, room: Room, gpus: GpuWatch, users: GpuUsers, backend: Backend, events: EventLog
    ) -> None:
        self._room, self._gpus, self._users = room, gpus, users
        self._backend, self._events = backend, events
        # By slot, these are the version whose last sleep or wake failed, and why.
        self._troubles: dict[str, tuple[Blueprint, str]] = {}

    def trouble_of(self, blueprint: Blueprint) -> str | None:
        """Returns why the last sleep or wake of this version failed, if it did."""
        failed, why = self._troubles.get(blueprint.name, (None, None))
        return why if failed and is_same_version(failed, blueprint) else None

    async def make_room(self, name: str, assignment: Assignment) -> bool:
        return await self._room.find_on_cards(name, assignment)

    async def clear_cards(self, launch: Launch) -> bool:
        return await self._room.clear_cards(launch.name, launch.assignment)

    async def suspend(self, launch: Launch, health: HealthChecker) -> str | None:
        kept, sleep = launch.record.checkpoint, launch.spec.sleep
        by_driver = kept.by_driver if kept else sleep.by_driver
        if kept is None:  # A client may have gone straight to the server's own port.
            seconds = time_for_requests(launch.record.blueprint.settings.stop_timeout)
            drained = requests_left(launch, health, seconds, cuts=bool(sleep.ways))
            await asyncio.gather(drained, self._users.sample())
        try:
            pids = await _pids(launch)
            if kept is None:
                awake = self._use_of(launch, is_needed=by_driver)
                kept = Checkpoint(stage="releasing", by_driver=by_driver, awake=awake)
            if kept.stage == "releasing":
                kept = await self._release(launch, health, kept, pids)
            kept = await (self._take(launch, kept, pids) if by_driver else self._left(launch, kept))
        except (CheckpointError, SleepError) as error:
            what = "no checkpoint can be taken" if by_driver else "it can't go to sleep"
            why = f"{what}: {error}"
            return self._give_up(launch, why) if launch.record.blueprint.settings.on_demand else why
        launch.note_checkpoint(changed(kept, stage="suspended", since=time.monotonic()))
        return None

    async def resume(
        self, launch: Launch, health: HealthChecker, explain: Callable[[str], None]
    ) -> str | None:
        kept = launch.record.checkpoint
        if kept and kept.stage in ("releasing", "suspending"):
            await self._undo(launch, health, kept)
        elif kept:
            try:
                await self._wake(launch, health, kept, explain)
            except (CheckpointError, SleepError) as error:
                what = "its checkpoint can't be restored" if kept.by_driver else "it can't wake"
                return self._give_up(launch, f"{what}: {error}")
        if not await health.answers_within(_PROOF_TIMEOUT):
            return self._give_up(launch, "it failed its probe after a wake")
        launch.note_checkpoint(None)
        self._troubles.pop(launch.name, None)
        return None

    async def _wake(
        self,
        launch: Launch,
        health: HealthChecker,
        kept: Checkpoint,
        explain: Callable[[str], None],
    ) -> None:
        if kept.stage != "waking":
            await self._room.find_on_cards(launch.name, launch.assignment)
            needs = {gpu.uuid: kept.need_on(gpu.uuid) for gpu in launch.assignment.gpus}
            await self._room.await_free(launch, needs, explain)
        await _store(launch, changed(kept, stage="waking"))
        if kept.by_driver:
            await despite_shortages(checkpoint.restore, kept.pids, kept.size)
        await ServerCalls(health.client, launch.spec.sleep, kept.size).take_back(kept.wake)

    async def _undo(self, launch: Launch, health: HealthChecker, kept: Checkpoint) -> None:
        """Takes back a sleep that has failed. The probe that follows tells if that worked."""
        calls = ServerCalls(health.client, launch.spec.sleep, sum(kept.awake.values()))
        with suppress(CheckpointError, SleepError):
            if kept.stage == "suspending":
                await despite_shortages(checkpoint.undo, await _pids(launch), kept.size)
            for way in launch.spec.sleep.ways[:1]:
                await calls.take_back(way.wake)

    async def _release(
        self, launch: Launch, health: HealthChecker, kept: Checkpoint, pids: list[int]
    ) -> Checkpoint:
        """Has the server give up what it can, and returns how that is undone."""
        if not launch.spec.sleep.ways:
            if kept.by_driver:
                return kept
            raise SleepError("it was not started for that")
        weights = weights_in_host(launch.record.blueprint)
        # The weights are at most all that it has on its cards.
        size = weights or (0 if kept.by_driver else sum(kept.awake.values()))
        async with AsyncExitStack() as stack:
            # vLLM keeps the copy that its first sleep has made, and needs nothing for a later one.
            if launch.record.checkpoint is None and await self._resident(pids) < size:
                await stack.enter_async_context(self._room.filling)
                await self._room.find_in_host(launch, pids, size)
            await _store(launch, kept)
            way = await ServerCalls(health.client, launch.spec.sleep, size).release()
        if way is None:
            return kept
        return changed(kept, wake=way.wake, size=size if way.moves_weights else 0)

    async def _take(self, launch: Launch, kept: Checkpoint, pids: list[int]) -> Checkpoint:
        """Has the driver move all that is left on the GPUs into the host's memory."""
        async with self._room.filling:
            if kept.stage == "releasing":
                await self._users.sample()
                on_gpu = self._use_of(launch, is_needed=True)
                await self._room.find_in_host(launch, pids, size := sum(on_gpu.values()))
                kept = changed(kept, stage="suspending", size=kept.size + size)
                await _store(launch, kept)
            taken = await despite_shortages(checkpoint.take, pids, kept.size)
            return changed(kept, pids=tuple(taken))

    async def _left(self, launch: Launch, kept: Checkpoint) -> Checkpoint:
        """Returns `kept` with what is still on the cards. Raises SleepError if that is too much.

        A server may say that it sleeps, and free nothing.
        """
        await self._users.sample()
        # Where NVML has not answered, the figure is from before the sleep.
        measured = {u: n for u, n in self._users.use_of(launch).items() if u in self._users.usage}
        left = {gpu.uuid: measured.get(gpu.uuid, USUAL_REMAINDER) for gpu in launch.assignment.gpus}
        for uuid, awake in kept.awake.items():
            if left[uuid] > max(awake / 2, 2 * USUAL_REMAINDER):
                raise SleepError(f"it still has {format_size(left[uuid])} on its GPU")
        return changed(kept, left=left)

    def _use_of(self, launch: Launch, *, is_needed: bool) -> dict[str, int]:
        """Returns the launch's bytes on each GPU. With `is_needed`, they must be known."""
        found, declared = self._users.use_of(launch), launch.assignment.memory
        if is_needed and declared:
            found = dict.fromkeys(launch.assignment.gpu_ids, declared) | found
        if is_needed and self._gpus.is_monitored and len(found) < len(launch.assignment.gpus):
            raise SleepError("the driver does not say how much is on its GPU")
        return found

    async def _resident(self, pids: list[int]) -> int:
        return await despite_shortages(self._backend.resident, pids)

    def _give_up(self, launch: Launch, why: str) -> str:
        if self.trouble_of(launch.record.blueprint) != why:
            self._troubles[launch.name] = launch.record.blueprint, why
            self._events.add("daemon", f"{why}; it starts cold", slot=launch.name, warning=True)
        return why


async def _pids(launch: Launch) -> list[int]:
    # A daemon that is short of descriptors finds no member.
    while not (members := await launch.group.members()) and launch.group.running:
        await asyncio.sleep(WHILE_SHORT)
    return [member.id.pid for member in members if member.alive]


async def _store(launch: Launch, kept: Checkpoint) -> None:
    launch.note_checkpoint(kept)
    await launch.stored_despite_shortages()
