"""The only owner of the inventory and of the GPU monitor: which cards there are, and their use."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from trtllmd.allocation.assignment import AssignedGpu, Assignment
from trtllmd.allocation.pool import Pool
from trtllmd.common.errors import ConfigError
from trtllmd.common.folder_calls import FolderCalls, Hung
from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import first
from trtllmd.gpu.inventory import GpuFault, GpuUsage, Inventory
from trtllmd.gpu.monitor_client import GpuMonitor
from trtllmd.gpu.static import is_static, static_inventory
from trtllmd.node.errors import NotFound
from trtllmd.state.live_config import LiveConfig
from trtllmd.state.node_file import NodeFile
from trtllmd.state.records import Cordon

_INVENTORY_TIMEOUT = 5.0


class GpuWatch:
    def __init__(
        self, inventory: Inventory, config: LiveConfig, node_file: NodeFile, tasks: Tasks
    ) -> None:
        self._config, self._node_file, self._tasks = config, node_file, tasks
        self.inventory = inventory
        self._monitor: GpuMonitor | None = None
        self._refreshed = 0.0
        self._pool = Pool(inventory)
        self._pool_rules: object = None
        self._listeners: list[Callable[[GpuFault], None]] = []
        self.configure(inventory)

    @property
    def is_monitored(self) -> bool:
        return self._monitor is not None

    @property
    def error(self) -> str:
        return (self._monitor.error if self._monitor else "") or self.inventory.error

    @property
    def cordons(self) -> dict[str, Cordon]:
        return self._node_file.state.cordons

    @property
    def draining(self) -> set[str]:
        return {card for card, cordon in self.cordons.items() if cordon.drains}

    def pool(self) -> Pool:
        """Returns the pool. Every decision asks, so it is made anew only after a change."""
        reserved, visible = self._config.node.reserved_gpus, os.environ.get("CUDA_VISIBLE_DEVICES")
        state = self._node_file.state
        rules = reserved, visible, state.cordon_reasons, state.reserved_cards
        if self._pool.inventory is not self.inventory or self._pool_rules != rules:
            self._pool, self._pool_rules = Pool(self.inventory, *rules), rules
        return self._pool

    def capacity(self, uuid: str) -> int:
        return self.pool().capacity(uuid)

    def trouble(self, assignment: Assignment) -> str:
        """Returns why a launch can't have the GPUs of this assignment, or nothing."""
        if not assignment.gpus:
            return assignment.unplaced
        pool = self.pool()
        now = [pool.refresh(gpu) for gpu in assignment.gpus]
        renumbered = pool.export(now) != assignment.visible_devices
        trouble = next(filter(None, map(pool.trouble, now)), "")
        return assignment.unplaced or trouble or ("its GPUs were renumbered" if renumbered else "")

    def subscribe(self, listener: Callable[[GpuFault], None]) -> None:
        self._listeners.append(listener)

    def configure(self, inventory: Inventory) -> None:
        """Starts or stops the monitor as [node] says. If it runs on, `inventory` is not used."""
        if is_static(self._config.node):
            if self._monitor:
                self._tasks.spawn(self._monitor.close)
            self._monitor, self.inventory = None, inventory
        elif self._monitor is None:
            self._monitor, self.inventory = GpuMonitor(self._on_fault, self._learn), inventory
            self._monitor.assume(inventory, self.cordons)

    async def close(self) -> None:
        if self._monitor:
            await self._monitor.close()

    async def refresh(self, older_than: float = 0.0) -> None:
        """Reads the inventory again. While NVML is stuck, the last good one serves."""
        if time.monotonic() - self._refreshed < older_than:
            return
        if self._monitor:
            await first(self._monitor.inventory(), timeout=_INVENTORY_TIMEOUT)
        elif not older_than:
            node, known = self._config.node, self.inventory
            with suppress(ConfigError, Hung):  # a reload reports it
                read = await FolderCalls(node.inventory or "").call(lambda: static_inventory(node))
                if read and self.inventory is known:
                    self.inventory = read

    def refresh_soon(self) -> None:
        """Marks the inventory as stale, and reads it again in the background."""
        self._refreshed = 0.0
        self._tasks.spawn(self.refresh)

    async def usage(self) -> dict[str, GpuUsage]:
        return (await self._monitor.usage() if self._monitor and self.inventory.gpus else {}) or {}

    def find(self, name: str) -> AssignedGpu:
        """Returns the card that an operator names, even a cordoned one that is gone."""
        pool, is_index = self.pool(), name.isdecimal() and len(name) < 10
        if name and (gpu := pool.find(int(name) if is_index else name)):
            return pool.devices[gpu.card]
        if name in self.cordons:
            return AssignedGpu(index=None, uuid=name)
        raise NotFound(f"there is no GPU {name!r}. `trtllmctl gpus` lists them.")

    def set_cordon(self, card: str, cordon: Cordon | None) -> None:
        self._node_file.set_cordon(card, cordon)
        if self._monitor:
            self._monitor.exclude(self.cordons)

    async def released(self) -> None:
        """Waits until our own monitor keeps no cordoned card from being reset."""
        if self._monitor:
            await self._monitor.released()

    def _learn(self, inventory: Inventory) -> None:
        known = self.inventory
        if self._monitor and (not inventory.error or known.source != "nvml" or known.error):
            self.inventory = inventory
        self._refreshed = time.monotonic()

    def _on_fault(self, fault: GpuFault) -> None:
        for listener in self._listeners:
            listener(fault)
