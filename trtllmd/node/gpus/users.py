"""Who is on each GPU. The pids that NVML lists are only ever read, never signalled."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from trtllmd.allocation.assignment import AssignedGpu, Assignment
from trtllmd.allocation.pool import label
from trtllmd.common.record import changed
from trtllmd.common.tasks import Pulse
from trtllmd.common.text import printable
from trtllmd.common.units import format_size
from trtllmd.gpu.inventory import GpuProcess, GpuUsage
from trtllmd.groups.base import Backend
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.slots import Slots
from trtllmd.slot.launch import Launch
from trtllmd.slot.machine import Phase
from trtllmd.state.eventlog import EventLog

_MPS_SERVER = "nvidia-cuda-mps"  # It stays on a card between its clients, and is no stranger.
_IDLE_INTERVAL, _LOADING_INTERVAL = 20.0, 2.0
# In a container NVML may list no process of the host at all; their memory still shows.
_SURELY_IN_USE = 2**30
# NVML lists a killed process, and its memory, for a moment longer: 0.2 s on an H200.
_RELEASE_TIMEOUT, _RELEASE_POLL = 3.0, 0.05


@dataclass(frozen=True)
class GpuUser:
    text: str
    visible: bool  # If not, it has just ended or is in another pid namespace, and may be anyone's.
    launch: Launch | None
    memory: int | None = None


class GpuUsers:
    def __init__(self, gpus: GpuWatch, slots: Slots, backend: Backend, events: EventLog) -> None:
        self._gpus, self._slots, self._backend, self._events = gpus, slots, backend, events
        self.usage: dict[str, GpuUsage] = {}
        self.occupied: frozenset[str] = frozenset()  # Strangers had these at the last sample.
        self._last_usage: dict[str, GpuUsage] = {}
        self._users: dict[str, list[GpuUser]] = {}
        self._wanted = Pulse()

    async def run(self) -> None:
        await self.sample()
        self._gpus.refresh_soon()  # the inventory may be an earlier daemon's
        while True:
            await self.sample()
            if not self._gpus.is_monitored:
                await self._wanted.wait()
            elif any(slot.phase is Phase.LOADING for slot in self._slots.copies()):
                await self._wanted.wait(_LOADING_INTERVAL)
            else:
                await self._wanted.wait(_IDLE_INTERVAL)

    def sample_soon(self) -> None:
        self._wanted.fire()

    async def sample(self) -> None:
        """Measures the GPUs' use now, and checks who is on whose GPUs."""
        self.usage = await self._gpus.usage()
        launches = self._slots.launches() if self._gpus.is_monitored else []
        self._users = {uuid: self._identify(usage, launches) for uuid, usage in self.usage.items()}
        self._recall_users(launches)
        ours = {gpu.uuid for launch in launches for gpu in launch.assignment.gpus}
        devices = self._gpus.pool().devices.values() if self._gpus.is_monitored else ()
        occupied = frozenset(g.uuid for g in devices if self._occupation(g, g.uuid in ours))
        if occupied != self.occupied:
            self.occupied = occupied
            self._slots.note_change(None)  # A standby may have waited for a stranger to go.
        for launch in launches:
            gpus = launch.assignment.gpus
            for uuid, users in self._users.items():
                if any(uuid == gpu.uuid for gpu in gpus):
                    if any(user.visible and user.launch is not launch for user in users):
                        launch.note_shared_gpu()
                elif any(u.launch is launch for u in users) and all(uuid != g.card for g in gpus):
                    self._report_stray(launch, uuid)

    def memory_of(self, launch: Launch, uuid: str) -> int | None:
        """Returns what its processes had on this GPU at the last sample, if that is known."""
        return sum(u.memory or 0 for u in self._users.get(uuid, ()) if u.launch is launch) or None

    def use_of(self, launch: Launch) -> dict[str, int]:
        """Returns the bytes that the launch had on each GPU at the last sample.

        If NVML lists none of its processes, an unshared card's whole use is taken for its own.
        """
        found = {}
        for gpu in launch.assignment.gpus:
            usage = self.usage.get(gpu.uuid)
            if memory := self.memory_of(launch, gpu.uuid):
                found[gpu.uuid] = memory
            elif usage and usage.memory_total and not launch.assignment.shared:
                others = self._left_on(gpu) - launch.left.get(gpu.uuid, 0)
                found[gpu.uuid] = max((usage.memory_used or 0) - others, 0)
        return found

    def strangers(self, uuid: str) -> list[str]:
        """Lists the processes on this GPU that provably belong to no slot that has it."""
        owners = [
            launch
            for launch in self._slots.launches()
            if any(uuid in (gpu.uuid, gpu.card) for gpu in launch.assignment.gpus)
        ]
        return [
            user.text
            for user in self._users.get(uuid, ())
            if user.launch not in owners and (user.visible or not owners)
        ]

    async def obstacle(
        self, assignment: Assignment, *, settle: bool, minds_strangers: bool = True
    ) -> str | None:
        """Says why these GPUs are not free, or returns None.

        A stuck NVML holds back no launch. With `settle`, a group may just have ended, so a process
        that can't be seen is given time to go.
        """
        if not (self._gpus.is_monitored and assignment.gpus):
            return None
        if self._awaiting_fabric(assignment):
            await self._gpus.refresh(older_than=3)
        if waiting := self._awaiting_fabric(assignment):
            return f"{label(waiting)} waits for Fabric Manager; check nvidia-fabricmanager.service"
        end = time.monotonic() + (_RELEASE_TIMEOUT if settle else 0)
        while True:
            await self.sample()
            reasons = (
                self._occupation(gpu, assignment.shared, minds_strangers) for gpu in assignment.gpus
            )
            reason = next(filter(None, reasons), None)
            users = (user for gpu in assignment.gpus for user in self._awake_on(gpu))
            if not reason or any(user.visible for user in users) or time.monotonic() >= end:
                return reason
            await asyncio.sleep(_RELEASE_POLL)

    async def future_obstacle(self, assignment: Assignment, freed: Sequence[Launch]) -> str | None:
        """Says why these GPUs would not be free even once the `freed` launches were gone."""
        ours = {gpu.uuid for launch in freed for gpu in launch.assignment.gpus}
        others = tuple(gpu for gpu in assignment.gpus if gpu.uuid not in ours)
        if not others and ours:
            await self.sample()
        if reason := await self.obstacle(changed(assignment, gpus=others), settle=False):
            return reason
        for gpu in assignment.gpus:
            if users := self.strangers(gpu.uuid):
                return f"{label(gpu)} is in use by {', '.join(users[:3])}"
        return None

    async def describe_use(self, assignment: Assignment) -> list[str]:
        await self.sample()
        return [
            f"{label(gpu)}: {usage.utilization}% busy, {format_size(usage.memory_used or 0)} in use"
            for gpu in assignment.gpus
            if (usage := self.usage.get(gpu.uuid))
        ]

    def _identify(self, usage: GpuUsage, launches: list[Launch]) -> list[GpuUser]:
        users = []
        for process in usage.processes:
            name = self._backend.process_name(process.pid)
            if name == _MPS_SERVER:
                continue
            # In a container NVML may give the host's pids, and ours of that number are unrelated.
            if name is not None and self._backend.uses_a_gpu(process.pid):
                launch = next((one for one in launches if one.group.owns(process.pid)), None)
                who = printable(name) + (f" of slot {launch.name}" if launch else "")
                users.append(GpuUser(_describe(process, who), True, launch, process.memory_bytes))
            else:
                users.append(GpuUser(_describe(process, "not in our pid namespace"), False, None))
        return users

    def _recall_users(self, launches: list[Launch]) -> None:
        """Keeps the live processes last seen on each card that NVML now says nothing of."""
        self._last_usage |= self.usage
        for gpu in self._gpus.pool().devices.values():
            last = self._last_usage.get(gpu.uuid)
            if last and gpu.uuid not in self.usage and gpu.card not in self._gpus.cordons:
                self._users[gpu.uuid] = [u for u in self._identify(last, launches) if u.visible]

    def _awaiting_fabric(self, assignment: Assignment) -> AssignedGpu | None:
        pending = {gpu.uuid for gpu in self._gpus.inventory.gpus if gpu.fabric == "pending"}
        return next((gpu for gpu in assignment.gpus if gpu.card in pending), None)

    def _left_on(self, gpu: AssignedGpu) -> int:
        return sum(launch.left.get(gpu.uuid, 0) for launch in self._slots.launches())

    def _awake_on(self, gpu: AssignedGpu) -> list[GpuUser]:
        """Returns the GPU's users, without the sleepers.

        A process that can't be seen is taken for a sleeper's if the sleepers explain the card's
        use.
        """
        users, usage = self._users.get(gpu.uuid, []), self.usage.get(gpu.uuid)
        left = self._left_on(gpu) if users else 0
        is_explained = left and usage and (usage.memory_used or 0) <= left + _SURELY_IN_USE
        return [
            user
            for user in users
            if not (user.launch and gpu.uuid in user.launch.left)
            if user.visible or not is_explained
        ]

    def _occupation(
        self, gpu: AssignedGpu, shared: bool, minds_strangers: bool = True
    ) -> str | None:
        strangers = self.strangers(gpu.uuid)
        users = strangers if shared else [user.text for user in self._awake_on(gpu)]
        if users := [user for user in users if minds_strangers or user not in strangers]:
            return f"{label(gpu)} is in use by {', '.join(users[:3])}"
        usage = self.usage.get(gpu.uuid, GpuUsage(uuid=gpu.uuid))
        held = usage.memory_used or 0
        held -= self._left_on(gpu) if held > _SURELY_IN_USE else 0
        if held > _SURELY_IN_USE and not (shared or usage.processes):
            return f"{label(gpu)} has {format_size(held)} in use by a process we can't see"
        return None

    def _report_stray(self, launch: Launch, uuid: str) -> None:
        if uuid not in launch.stray_gpus:
            launch.note_stray_gpu(uuid)
            self._events.add("gpu", stray_warning(uuid), slot=launch.name, warning=True)


def stray_warning(uuid: str) -> str:
    return f"it is using {uuid}, which is not in its slot; does it set CUDA_VISIBLE_DEVICES?"


def _describe(process: GpuProcess, who: str) -> str:
    memory = f", {format_size(process.memory_bytes)}" if process.memory_bytes else ""
    return f"pid {process.pid} ({who}{memory})"
