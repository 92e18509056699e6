"""Keeps track of the GPUs: which there are, who is on them, and which have failed."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

from trtllmd.common.errors import ConfigError
from trtllmd.common.tasks import Pulse, first
from trtllmd.common.text import printable
from trtllmd.common.units import format_size
from trtllmd.config.settings import NodeSettings
from trtllmd.hardware.client import GpuMonitor
from trtllmd.hardware.inventory import GpuFault, GpuProcess, GpuUsage
from trtllmd.hardware.source import static_inventory
from trtllmd.plan.assignment import AssignedGpu, Assignment
from trtllmd.plan.pool import Pool, label
from trtllmd.process import procfs
from trtllmd.supervisor import causes
from trtllmd.supervisor.fleet import Fleet, NotFound
from trtllmd.supervisor.launch import Launch
from trtllmd.supervisor.machine import Phase
from trtllmd.supervisor.records import Cordon
from trtllmd.supervisor.runner import Runner
from trtllmd.supervisor.site import Site

_IDLE_INTERVAL, _LOADING_INTERVAL = 20.0, 2.0
# In a container NVML may list no process of the host at all; their memory still shows.
_SURELY_IN_USE = 2**30
_HOST_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO
_MPS_SERVER = "nvidia-cuda-mps"  # stays on a card between its clients
_XIDS_KEPT = 4


class GpuWatch:
    def __init__(self, site: Site, fleet: Fleet) -> None:
        self._site, self._fleet = site, fleet
        self._monitor: GpuMonitor | None = None
        self._refreshed = 0.0
        self._wanted = Pulse()
        self.usage: dict[str, GpuUsage] = {}
        self.configure(site.node)

    @property
    def error(self) -> str:
        return (self._monitor.error if self._monitor else "") or self._fleet.inventory.error

    def configure(self, node: NodeSettings) -> None:
        if node.virtual_gpus is None and node.inventory is None:
            self._monitor = self._monitor or GpuMonitor(self._on_fault)
            self._monitor.exclude(self._site.state.cordons)
        elif self._monitor:
            self._site.spawn(self._monitor.close)
            self._monitor, self.usage = None, {}

    async def close(self) -> None:
        if self._monitor:
            await self._monitor.close()

    async def run(self) -> None:
        await self.refresh()
        while True:
            await self.sample()
            loading = any(r.life.phase is Phase.LOADING for r in self._fleet.runners.values())
            interval = _LOADING_INTERVAL if loading else _IDLE_INTERVAL
            await self._wanted.wait(interval if self._monitor else None)

    def sample_soon(self) -> None:
        self._wanted.fire()

    async def refresh(self, older_than: float = 0.0) -> None:
        """Read the inventory again. While NVML is stuck, the last good one serves."""
        if time.monotonic() - self._refreshed < older_than:
            return
        if self._monitor:
            inventory = await self._monitor.inventory()
            known = self._fleet.inventory
            if not inventory.error or known.source != "nvml" or known.error:
                self._fleet.inventory = inventory
        elif not older_than:
            with suppress(ConfigError):  # a reload reports it
                self._fleet.inventory = static_inventory(self._site.node) or self._fleet.inventory
        self._refreshed = time.monotonic()

    async def sample(self) -> None:
        """Measure now, and check who is on whose GPUs."""
        usable = self._monitor and self._fleet.inventory.gpus
        self.usage = (await self._monitor.usage() if self._monitor and usable else None) or {}
        for uuid, usage in self.usage.items():
            owners = [self._owner(process) for process in usage.processes]
            for launch in self._fleet.launches():
                gpus = launch.assignment.gpus
                if any(uuid == gpu.uuid for gpu in gpus):
                    launch.had_gpu_company |= bool(self.strangers(uuid))
                elif launch in owners and all(uuid != gpu.card for gpu in gpus):
                    self._report_stray(launch, uuid)

    def strangers(self, uuid: str) -> list[str]:
        """Processes on this GPU that are provably of no slot."""
        processes = self.usage[uuid].processes if uuid in self.usage else ()
        return [_name(p) for p in processes if _is_local(p) and not self._owner(p) and _counts(p)]

    async def obstacle(self, assignment: Assignment) -> str | None:
        """Why these GPUs are not free. A stuck NVML holds back no launch."""
        if not (self._monitor and assignment.gpus):
            return None
        if self._awaiting_fabric(assignment):
            await first(self.refresh(older_than=3), timeout=3)
        if waiting := self._awaiting_fabric(assignment):
            return f"{label(waiting)} waits for Fabric Manager; check nvidia-fabricmanager.service"
        await self.sample()
        for gpu in assignment.gpus:
            usage = self.usage.get(gpu.uuid, GpuUsage(uuid=gpu.uuid))
            everyone = [_name(process) for process in usage.processes if _counts(process)]
            if users := (self.strangers(gpu.uuid) if assignment.shared else everyone):
                return f"{label(gpu)} is in use by {', '.join(users[:3])}"
            held = usage.memory_used or 0
            if held > _SURELY_IN_USE and not (assignment.shared or usage.processes):
                return f"{label(gpu)} has {format_size(held)} in use by a process we can't see"
        return None

    async def describe_use(self, assignment: Assignment) -> list[str]:
        await self.sample()
        return [
            f"{label(gpu)}: {usage.utilization}% busy, {format_size(usage.memory_used or 0)} in use"
            for gpu in assignment.gpus
            if (usage := self.usage.get(gpu.uuid))
        ]

    def find(self, name: str) -> AssignedGpu:
        """The card that an operator means. One that is gone can still be uncordoned."""
        pool = Pool(self._fleet.inventory)
        gpu = (
            pool.find(int(name) if name.isdecimal() and len(name) < 10 else name) if name else None
        )
        if gpu:
            return pool.devices[gpu.card]
        if name in self._site.state.cordons:
            return AssignedGpu(index=None, uuid=name)
        raise NotFound(f"there is no GPU {name!r}. `trtllmctl gpus` lists them.")

    def users(self, card: str) -> list[Runner]:
        """The slots whose running group has this card."""
        return [
            runner
            for runner in self._fleet.runners.values()
            if runner.launch and any(gpu.card == card for gpu in runner.launch.assignment.gpus)
        ]

    def set_cordon(self, card: str, cordon: Cordon | None) -> None:
        others = {uuid: kept for uuid, kept in self._site.state.cordons.items() if uuid != card}
        self._site.note(cordons=others | ({card: cordon} if cordon else {}))
        if self._monitor:
            self._monitor.exclude(self._site.state.cordons)

    def _on_fault(self, fault: GpuFault) -> None:
        node, events = self._site.node, self._site.events
        what = {
            "xid": f"XID {fault.xid}",
            "ecc": "an uncorrectable ECC error",
            "lost": "the card is lost",
        }[fault.kind]
        what += f", for which the driver advises {fault.recovery}" if fault.recovery else ""
        if fault.kind != "xid" or fault.xid in node.hardware_xids:
            earlier = self._site.state.cordons.get(fault.uuid)
            if earlier is None or earlier.by_hand:
                self.set_cordon(fault.uuid, Cordon(reason=what, time=time.time(), by_hand=False))
                events.add("gpu", f"{fault.uuid} is cordoned: {what}", warning=True)
                self._site.spawn(self.refresh)
            for runner in self.users(fault.uuid):
                runner.condemn(causes.gpu_fault(fault.uuid, what))
            return
        kind = "an application's fault" if fault.xid in node.application_xids else "in neither list"
        line = f"{what} on {fault.uuid} ({kind})"
        users = self.users(fault.uuid)
        for runner in users:
            assert runner.launch and runner.health
            kept = runner.launch.gpu_evidence
            if line not in kept:
                kept[:] = [*kept, line][-_XIDS_KEPT:]
                events.add("gpu", line, slot=runner.name, warning=True)
            runner.health.notice(f"xid-{fault.xid}", line, causes.XID_ADVICE)
            runner.health.probe_now()
        if not users:
            events.add("gpu", line, warning=True)

    def _awaiting_fabric(self, assignment: Assignment) -> AssignedGpu | None:
        pending = {gpu.uuid for gpu in self._fleet.inventory.gpus if gpu.fabric == "pending"}
        return next((gpu for gpu in assignment.gpus if gpu.card in pending), None)

    def _owner(self, process: GpuProcess) -> Launch | None:
        if not _is_local(process):
            return None
        token = procfs.marker(process.pid)
        launches = self._fleet.launches()
        marked = (launch for launch in launches if launch.group.id.token == token)
        return next(marked, None)

    def _report_stray(self, launch: Launch, uuid: str) -> None:
        warning = f"it is using {uuid}, which is not in its slot; does it set CUDA_VISIBLE_DEVICES?"
        if warning not in launch.stray_gpus:
            launch.stray_gpus.append(warning)
            self._site.events.add("gpu", warning, slot=launch.name, warning=True)


def _is_local(process: GpuProcess) -> bool:
    """In a container NVML may give the host's pids, and ours of the same number are unrelated."""
    if os.stat("/proc/self/ns/pid").st_ino == _HOST_PID_NAMESPACE:
        return True
    return any(target.startswith("/dev/nvidia") for target in _open_files(process.pid))


def _open_files(pid: int) -> Iterable[str]:
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                yield os.readlink(f"/proc/{pid}/fd/{descriptor}")


def _counts(process: GpuProcess) -> bool:
    found = procfs.find(process.pid)
    return not (found and found.name == _MPS_SERVER)


def _name(process: GpuProcess) -> str:
    found = procfs.find(process.pid) if _is_local(process) else None
    who = printable(found.name) if found else "of another pid namespace or user"
    memory = f", {format_size(process.memory_bytes)}" if process.memory_bytes else ""
    return f"pid {process.pid} ({who}{memory})"
