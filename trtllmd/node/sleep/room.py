"""Counts what sleepers keep in the host and leave on their cards, and stops the oldest for room.

What a sleeper leaves on a card is no claim in the ledger, because it gives way to everything. A
standby goes before other sleepers, and takes no room from them. A copy that stands aside is a
working server: it goes last, and never for the sake of its own slot.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from trtllmd.allocation.assignment import AssignedGpu, Assignment
from trtllmd.allocation.claims import memory_of
from trtllmd.allocation.pool import label
from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import despite_shortages, first, in_thread, sleep_awake
from trtllmd.common.units import format_size
from trtllmd.groups.base import Backend
from trtllmd.node.gpus.users import GpuUsers
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.sleep.calls import SleepError
from trtllmd.node.slots import Slots
from trtllmd.plan.sleep_cost import LOW, TO_LEAVE
from trtllmd.slot import machine
from trtllmd.slot.copy import Copy, Role
from trtllmd.slot.launch import Launch
from trtllmd.slot.machine import Phase
from trtllmd.slot.slot import Slot
from trtllmd.state.records import Checkpoint

# Sleepers may keep this share of a card that an on-demand slot has to itself. A vLLM that wants 92%
# of the card still starts then.
_FOR_SLEEPERS = 0.07
_ROOM_TIMEOUT, _UNKNOWN_TIMEOUT, _DEATH_TIMEOUT = 30.0, 3.0, 60.0
_BETWEEN_RELIEFS, _POLL = 2.0, 0.02
_SHORT_OF_MEMORY = "the host was short of memory"
_UNKNOWN = "the driver does not say how much is free on its GPU"


class Room:
    def __init__(
        self, slots: Slots, gpus: GpuWatch, users: GpuUsers, backend: Backend, tasks: Tasks
    ) -> None:
        self._slots, self._gpus, self._users = slots, gpus, users
        self._backend, self._tasks = backend, tasks
        self._reliever: asyncio.Task[None] | None = None
        # Sleepers fill the host's memory one at a time, so that each sees what the last has left.
        self.filling = asyncio.Lock()

    def on_change(self, slot: Slot | None) -> None:
        is_asleep = slot and any(copy.phase is Phase.SUSPENDED for copy in slot.copies)
        if is_asleep and self._reliever is None:
            self._reliever = self._tasks.spawn(self._relieve, repeatable=True)

    # The host

    async def find_in_host(self, launch: Launch, pids: list[int], size: int) -> None:
        """Stops sleepers until the host can keep `size` more bytes, or raises SleepError."""
        settings = launch.record.blueprint.settings
        limit, slot = settings.memory_max, self._slots[launch.name]
        # A standby will need as much for its own checkpoint, and should not load in vain.
        is_first_of_two = launch is slot.launch and slot.attempts.is_under_way
        need = size * 2 if is_first_of_two and launch.spec.sleep.by_driver else size
        try:
            if limit:
                resident = await despite_shortages(self._backend.resident, pids)
                if resident + size > limit * (1 - LOW):
                    raise SleepError(f"it would go over memory_max ({format_size(limit)})")
            while True:
                available, total = await despite_shortages(self._backend.memory)
                if (lack := need + total * TO_LEAVE - available) <= 0:
                    return
                sleepers = [] if settings.standby else self._dispensable()
                if sum(_kept(copy).size for copy in sleepers) < lack:
                    raise SleepError(f"the host has too little memory for its {format_size(need)}")
                await self._stop(sleepers[:1], _SHORT_OF_MEMORY)
        except OSError as error:
            raise SleepError(f"the host's memory can't be read: {error.strerror}") from None

    async def _relieve(self) -> None:
        """For as long as there are sleepers, stops one whenever the host is short of memory.

        It has to poll, as the kernel does not signal that its available memory has fallen.
        """
        while self._sleepers():
            with suppress(OSError):
                available, total = await in_thread(self._backend.memory)
                if available < total * LOW and not self.filling.locked():
                    loading = [one.standby for one in self._slots if not one.has_ready_standby]
                    victims = [*filter(None, loading), *self._dispensable()]
                    await self._stop(victims[:1], _SHORT_OF_MEMORY)
            await asyncio.sleep(_BETWEEN_RELIEFS)
        self._reliever = None

    # The cards

    async def find_on_cards(self, name: str, assignment: Assignment) -> bool:
        """Stops sleepers until the rest fit beside all who hold these cards, the caller among them.

        Returns False if none had to go.
        """
        has_freed = False
        for gpu in assignment.gpus:
            if sleepers := self._on(gpu, name):
                capacity = self._gpus.capacity(gpu.uuid)
                holders = (copy.held for copy in self._slots.copies())
                here = (one for one in holders if one and gpu.uuid in one.gpu_ids)
                promised = sum(_promised(one, capacity) for one in here)
                # A slot that has its card to itself shares it with its own standby.
                counted = (copy for copy in sleepers if assignment.shared or copy.name != name)
                left = sum(_kept(copy).left[gpu.uuid] for copy in counted)
                if (lack := promised + left - capacity) > 0:
                    await self._free(gpu, lack, name)
                    has_freed = True
        return has_freed

    async def clear_cards(self, name: str, assignment: Assignment) -> bool:
        """Stops all that sleep on these cards. Returns False if there were none."""
        sleepers = [copy for gpu in assignment.gpus for copy in self._on(gpu, name)]
        await self._stop(sleepers, f"{name} needed its GPU")
        return bool(sleepers)

    async def await_free(
        self, launch: Launch, needs: Mapping[str, int], explain: Callable[[str], None]
    ) -> None:
        """Waits until each GPU has the bytes in `needs` free, or raises SleepError.

        This must be sure beforehand, as a wake that runs out of memory can't be tried again. But
        NVML may be stuck, and is not asked about a cordoned card. The wake is then tried all the
        same, since its failure costs no more than giving up would.
        """
        if not self._gpus.is_monitored:
            return
        # An always-on slot has just been serving on these cards, beside any stranger who is there.
        is_newcomer = launch.assignment.on_demand
        obstacle = None

        async def until_free() -> None:
            nonlocal obstacle
            has_freed, unknown_for = False, 0.0
            while unknown_for < _UNKNOWN_TIMEOUT:
                obstacle = await self._users.obstacle(
                    launch.assignment, settle=False, minds_strangers=is_newcomer
                )
                if not obstacle:
                    obstacle = await self._lack(launch, needs, may_free=not has_freed)
                    # NVML shows a stopped sleeper's memory for a moment longer.
                    has_freed |= obstacle != _UNKNOWN
                if not obstacle:
                    return
                unknown_for = unknown_for + _POLL if obstacle == _UNKNOWN else 0
                explain(f"it waits to wake: {obstacle}")
                await asyncio.sleep(_POLL)

        if await first(until_free(), sleep_awake(_ROOM_TIMEOUT)):
            raise SleepError(obstacle or _UNKNOWN)

    async def _lack(self, launch: Launch, needs: Mapping[str, int], may_free: bool) -> str | None:
        """Says which GPU has too little free, if any. With `may_free`, it stops sleepers."""
        obstacle, usages = None, self._users.usage
        for gpu in launch.assignment.gpus:
            usage, need = usages.get(gpu.uuid), needs[gpu.uuid]
            if not (usage and usage.memory_total):
                obstacle = obstacle or _UNKNOWN
            elif (free := usage.memory_total - (usage.memory_used or 0)) < need:
                obstacle = f"{label(gpu)} has {format_size(free)} free, and it needs "
                obstacle += format_size(need)
                if may_free:
                    await self._free(gpu, need - free, launch.name)
        return obstacle

    async def _free(self, gpu: AssignedGpu, lack: int, name: str) -> None:
        """Stops as few of the card's sleepers as will free so many bytes."""
        chosen = []
        for copy in self._on(gpu, name):
            if lack > 0:
                chosen.append(copy)
                lack -= _kept(copy).left[gpu.uuid]
        await self._stop(chosen, f"{name} needed room on its GPU")

    def _on(self, gpu: AssignedGpu, asker: str) -> list[Copy]:
        """Returns the sleepers that have left memory on the GPU, the first to be stopped first."""
        found = (copy for copy in self._slots.copies() if copy.left.get(gpu.uuid))
        return sorted((c for c in found if not (c.stands_aside and c.name == asker)), key=_worth)

    def _sleepers(self) -> list[Copy]:
        return [copy for copy in self._slots.copies() if copy.phase is Phase.SUSPENDED]

    def _dispensable(self) -> list[Copy]:
        return sorted((copy for copy in self._sleepers() if not copy.stands_aside), key=_worth)

    def _in_place_of(self, copy: Copy) -> Copy:
        """Returns the copy to stop. A standby goes before the one that stands aside for it."""
        standby = self._slots[copy.name].standby if copy.stands_aside else None
        return standby or copy

    async def _stop(self, copies: Iterable[Copy], cause: str) -> None:
        launches = {copy: copy.launch for copy in map(self._in_place_of, copies)}

        def are_gone() -> bool:
            return all(not launch or copy.launch is not launch for copy, launch in launches.items())

        for copy in launches:
            if copy.role is Role.STANDBY:
                copy.feed(machine.Forced(cause))
            elif copy.phase is Phase.SUSPENDED:
                copy.feed(machine.RestartAsked(f"it was stopped in its sleep, as {cause}"))
        if launches:
            await first(self._slots.changed.until(are_gone), timeout=_DEATH_TIMEOUT)


def _kept(copy: Copy) -> Checkpoint:
    assert copy.launch and copy.launch.record.checkpoint
    return copy.launch.record.checkpoint


def _worth(copy: Copy) -> tuple[bool, bool, bool, float]:
    """Returns a sort key that puts first what is ending, then standbys, then the longest asleep."""
    is_ending, is_standby = copy.phase is not Phase.SUSPENDED, copy.role is Role.STANDBY
    return not is_ending, not is_standby, copy.stands_aside, _kept(copy).since


def _promised(assignment: Assignment, capacity: int) -> int:
    """Returns the bytes of a card that a copy with this assignment may count on."""
    whole = round(capacity * (1 - _FOR_SLEEPERS)) if assignment.on_demand else capacity
    return memory_of(assignment) or whole
