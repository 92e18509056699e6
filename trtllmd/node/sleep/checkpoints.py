"""Sleep by CUDA checkpoint: the processes stay, and what they had on the GPU is in host memory."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from trtllmd.common.record import changed
from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import first, in_thread
from trtllmd.common.units import format_size
from trtllmd.gpu import checkpoint
from trtllmd.gpu.checkpoint import CheckpointError
from trtllmd.groups.base import Backend
from trtllmd.node.gpus.users import GpuUsers
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.slots import Slots
from trtllmd.runtimes.base import time_for_requests
from trtllmd.slot.health.checker import HealthChecker
from trtllmd.slot.in_flight import requests_left
from trtllmd.slot.launch import Launch
from trtllmd.slot.machine import Phase
from trtllmd.slot.slot import Slot
from trtllmd.state.eventlog import EventLog
from trtllmd.state.records import Checkpoint

# Of all memory: what a checkpoint must leave, and below what sleepers are stopped.
_TO_LEAVE, _LOW = 0.10, 0.05
_ROOM_TIMEOUT, _PROOF_TIMEOUT, _DEATH_TIMEOUT = 30.0, 60.0, 60.0
_BETWEEN_RELIEFS = 2.0
_SHORT_OF_MEMORY = "it gave up its checkpoint, as the host was short of memory"


class Checkpoints:
    """Implements `Sleeper`."""

    def __init__(
        self,
        slots: Slots,
        gpus: GpuWatch,
        users: GpuUsers,
        backend: Backend,
        events: EventLog,
        tasks: Tasks,
    ) -> None:
        self._slots, self._gpus, self._users = slots, gpus, users
        self._backend, self._events, self._tasks = backend, events, tasks
        self._reliever: asyncio.Task[None] | None = None
        self.troubles: dict[str, str] = {}  # why a slot's last checkpoint failed
        self._taking = asyncio.Lock()  # so that each sees the memory that the last has left

    async def suspend(self, launch: Launch, health: HealthChecker) -> str | None:
        if launch.record.checkpoint is None:  # a client may have come past the front
            seconds = time_for_requests(launch.record.blueprint.settings.stop_timeout)
            await requests_left(launch, health, seconds)
        try:
            async with self._taking:
                await self._take(launch)
        except CheckpointError as error:
            return self._give_up(launch, f"no checkpoint can be taken: {error}")
        return None

    async def resume(
        self, launch: Launch, health: HealthChecker, explain: Callable[[str], None]
    ) -> str | None:
        kept = launch.record.checkpoint
        assert kept
        is_begun = kept.stage == "waking"
        try:
            if not is_begun:
                await self._await_room(launch, kept.size, explain)
            launch.note_checkpoint(changed(kept, stage="waking"))
            await launch.stored()
            await in_thread(checkpoint.restore, kept.pids, kept.size)
        except CheckpointError as error:
            return self._give_up(launch, f"its checkpoint can't be restored: {error}")
        if not await health.answers_within(_PROOF_TIMEOUT):
            return self._give_up(launch, "it failed its probe after a wake from its checkpoint")
        launch.note_checkpoint(None)
        self.troubles.pop(launch.name, None)
        return None

    def on_change(self, slot: Slot | None) -> None:
        if slot and slot.phase is Phase.SUSPENDED and self._reliever is None:
            self._reliever = self._tasks.spawn(self._relieve, repeatable=True)

    async def _relieve(self) -> None:
        """For as long as there are checkpoints, stops the oldest if the host is short of memory."""
        while self._sleepers():
            with suppress(OSError):
                available, total = await in_thread(self._backend.memory)
                if available < total * _LOW and not self._taking.locked():
                    await self._drop_oldest()
            await asyncio.sleep(_BETWEEN_RELIEFS)
        self._reliever = None

    async def _take(self, launch: Launch) -> None:
        pids = [member.id.pid for member in await launch.group.members() if member.alive]
        if (kept := launch.record.checkpoint) is None:
            size = await self._size_on_gpu(launch)
            await self._find_memory(launch, pids, size)
            kept = Checkpoint(stage="suspending", size=size)
            launch.note_checkpoint(kept)
            await launch.stored()
        on_gpu = await in_thread(checkpoint.take, pids, kept.size)
        now = time.monotonic()
        launch.note_checkpoint(changed(kept, stage="suspended", pids=tuple(on_gpu), since=now))

    async def _size_on_gpu(self, launch: Launch) -> int:
        """Returns all that is in use on its card, which an on-demand slot shares with no other."""
        await self._users.sample()
        usages = [self._users.usage.get(gpu.uuid) for gpu in launch.assignment.gpus]
        if self._gpus.is_monitored and not all(one and one.memory_total for one in usages):
            raise CheckpointError("the driver does not say how much is on its GPU")
        return sum(usage.memory_used or 0 for usage in usages if usage)

    async def _find_memory(self, launch: Launch, pids: list[int], size: int) -> None:
        limit = launch.record.blueprint.settings.memory_max
        try:
            if limit and await in_thread(self._backend.resident, pids) + size > limit * (1 - _LOW):
                raise CheckpointError(f"it would go over memory_max ({format_size(limit)})")
            while True:
                available, total = await in_thread(self._backend.memory)
                if (lack := size + total * _TO_LEAVE - available) <= 0:
                    return
                held = sum(_checkpoint(slot).size for slot in self._sleepers())
                if held < lack or not await self._drop_oldest():
                    raise CheckpointError("the host has too little memory for it")
        except OSError as error:
            raise CheckpointError(f"the host's memory can't be read: {error.strerror}") from None

    async def _drop_oldest(self) -> bool:
        if (
            slot := min(self._sleepers(), key=lambda one: _checkpoint(one).since, default=None)
        ) is None:
            return False
        launch = slot.launch
        slot.restart(_SHORT_OF_MEMORY)
        await first(slot.changed.until(lambda: slot.launch is not launch), timeout=_DEATH_TIMEOUT)
        return True

    def _sleepers(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.phase is Phase.SUSPENDED]

    async def _await_room(self, launch: Launch, size: int, explain: Callable[[str], None]) -> None:
        """A restore onto a card without room can never be tried again."""
        for _ in range(round(_ROOM_TIMEOUT / 0.25)):
            if not (obstacle := await self._lack_of_room(launch, size)):
                return
            explain(f"it waits to wake: {obstacle}")
            await asyncio.sleep(0.25)
        raise CheckpointError(obstacle)

    async def _lack_of_room(self, launch: Launch, size: int) -> str | None:
        if not self._gpus.is_monitored:
            return None
        if obstacle := await self._users.obstacle(launch.assignment, settle=False):
            return obstacle
        for gpu in launch.assignment.gpus:
            usage = self._users.usage.get(gpu.uuid)
            if not (usage and usage.memory_total):
                return "the driver does not say how much is free on its GPU"
            if (free := usage.memory_total - (usage.memory_used or 0)) < size:
                return f"its GPU has {format_size(free)} free, and it needs {format_size(size)}"
        return None

    def _give_up(self, launch: Launch, why: str) -> str:
        if self.troubles.get(launch.name) != why:
            self.troubles[launch.name] = why
            self._events.add("daemon", f"{why}; it starts cold", slot=launch.name, warning=True)
        return why


def _checkpoint(slot: Slot) -> Checkpoint:
    assert slot.launch and slot.launch.record.checkpoint
    return slot.launch.record.checkpoint
