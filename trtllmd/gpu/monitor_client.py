"""GPUs as the daemon sees them: through monitor processes, with a deadline on every question.

A short-lived monitor reads each inventory, because NVML lists the cards once, when it starts.
A lasting one watches the cards that are in use. It is replaced when that set changes, because
NVML lets go of a card that it has worked with only by letting go of all.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from trtllmd.common.record import changed
from trtllmd.config.settings import NodeSettings
from trtllmd.gpu import sysfs
from trtllmd.gpu.channel import Channel, MonitorError, late
from trtllmd.gpu.inventory import Gpu, GpuFault, GpuUsage, Inventory
from trtllmd.gpu.static import static_inventory

T = TypeVar("T")

_MAX_UNKILLABLE = 2
_MAX_BACKOFF = 15.0
_EVENT_KINDS = ("xid", "ecc", "unavailable", "advice")
_FALLEN_OFF_THE_BUS = 79  # This is an XID.
_LASTING_ERRORS = (sysfs.LOST, sysfs.LEFT_ALONE, sysfs.FORBIDDEN)


class GpuMonitor:
    def __init__(
        self,
        on_fault: Callable[[GpuFault], None],
        on_inventory: Callable[[Inventory], None] = lambda inventory: None,
        *,
        start_deadline: float = 40.0,  # without persistence mode, each card takes seconds to open
        deadline: float = 4.0,
        backoff: float = 1.0,
    ) -> None:
        self._on_fault, self._on_inventory = on_fault, on_inventory
        self._start_deadline = start_deadline
        self._deadline = deadline
        self._backoff = backoff
        self._known = Inventory(source="nvml")  # This is the last inventory that could be read.
        self._excluded: frozenset[str] = frozenset()
        self._lost: set[str] = set()  # These have been reported as lost.
        self._suspects: set[str] = set()  # These have had a fault since the last survey.
        self._channels: list[Channel] = []
        self._replaced: list[Channel] = []  # These watch until their successor is up.
        self._watcher: Channel | None = None
        self._tasks: dict[str, asyncio.Task[Any]] = {}
        self._survey_error = ""
        self._watch_error = ""
        self._closed = False

    @property
    def error(self) -> str:
        """Returns why NVML can't be used just now, or "" if it can."""
        return self._survey_error or self._watch_error

    @property
    def _cards(self) -> tuple[Gpu, ...]:
        return self._known.gpus

    @property
    def _has_failing_card(self) -> bool:
        """Says whether a card that is not excluded failed its survey, and may pass the next."""
        failing = {card.uuid for card in self._cards if card.error not in ("", *_LASTING_ERRORS)}
        # A card that has never given its UUID may be an excluded one, in mid-reset.
        if self._excluded - {card.uuid for card in self._cards}:
            failing.discard("")
        return bool(failing - self._excluded)

    def assume(self, inventory: Inventory, excluded: Iterable[str]) -> None:
        """Starts from an inventory that was read earlier, so that `usage` needs no survey."""
        self._known, self._excluded = inventory, frozenset(excluded)

    async def inventory(self) -> Inventory:
        """Reads the inventory anew, except for excluded cards. It also starts fault reports."""
        return await asyncio.shield(self._task(self._survey))

    async def usage(self) -> dict[str, GpuUsage] | None:
        """Returns the use of each card and MIG instance that answers and is not excluded."""
        if self._watch_error or (self._survey_error and not self._watcher):
            return None
        earlier, timeout = self._tasks.get(self._measure.__name__), self._timeout
        is_under_way = earlier and not earlier.done()
        await asyncio.wait([task := self._task(self._measure)], timeout=timeout)
        # The earlier reading may predate the change that the caller wants to see.
        if is_under_way and task.done():
            await asyncio.wait([task := self._task(self._measure)], timeout=timeout)
        if task.done():
            return task.result()
        self._watch_error = self._watch_error or late(timeout)
        return None

    def exclude(self, uuids: Iterable[str]) -> None:
        """Closes our handles on exactly these cards, so that they can be reset."""
        self._excluded = frozenset(uuids)
        self._update_watcher()

    async def released(self) -> None:
        """Waits until no monitor that can be killed has an excluded card open."""
        await asyncio.shield(self._task(self._hand_over))

    async def close(self) -> None:
        self._closed = True
        self._watcher = None
        if recovery := self._tasks.get(self._recover.__name__):
            recovery.cancel()
        await asyncio.gather(*(channel.close() for channel in self._channels))
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    @property
    def _timeout(self) -> float:
        """Returns the time allowed for a reading: more while a watcher is opening its cards."""
        running = self._watcher and self._watcher.has_answered
        return self._deadline if running else max(self._deadline, self._start_deadline / 4)

    def _task(self, work: Callable[[], Coroutine[Any, Any, T]]) -> "asyncio.Task[T]":
        """Returns the task that is running `work`, and starts one if there is none."""
        task = self._tasks.get(work.__name__)
        if task is None or task.done():
            task = self._tasks[work.__name__] = asyncio.create_task(work())
        return task

    def _open(self, kind: str, job: dict[str, Any], *callbacks: Callable[[Any], None]) -> Channel:
        if self._closed:
            raise MonitorError("the GPU monitor was stopped")
        self._channels = [channel for channel in self._channels if not channel.is_gone]
        if sum(channel.is_unkillable for channel in self._channels) >= _MAX_UNKILLABLE:
            raise MonitorError("NVML is stuck in the kernel, which may need a reboot")
        self._channels.append(Channel(kind, job, *callbacks))
        return self._channels[-1]

    async def _survey(self) -> Inventory:
        while True:
            # A card may be in mid-reset, and a look at one that hangs can leave a process stuck.
            spared, self._suspects = self._excluded - self._suspects, set()
            skip = [card.index for card in self._cards if card.uuid in spared]
            job, lost = {"skip": skip, "count": len(self._cards)}, set(self._lost)
            inventory = await _survey(self._open, job, self._start_deadline)
            # A card that failed or was uncordoned meanwhile makes the answer old.
            failed = (self._lost - lost) | (self._suspects & self._excluded)
            if inventory.error or (not failed and spared <= self._excluded):
                break
        self._survey_error = inventory.error
        if inventory.error:
            if inventory.may_appear:
                self._start_recovery()
            self._on_inventory(inventory)
            return inventory
        before = self._cards
        self._learn(inventory, _recognise(inventory.gpus, before))
        self._lost -= {card.uuid for card in self._cards if not card.error}
        present = {card.uuid for card in self._cards if card.error != sysfs.LOST}
        for card in before:
            if not card.error and card.uuid not in present:
                asyncio.get_running_loop().call_soon(
                    self._report, {"uuid": card.uuid, "kind": "lost"}
                )
        self._update_watcher()
        if self._has_failing_card:
            self._start_recovery()
        return self._known

    def _learn(self, inventory: Inventory, cards: Iterable[Gpu]) -> None:
        self._known = changed(inventory, gpus=tuple(cards))
        self._on_inventory(self._known)

    def _update_watcher(self) -> None:
        """Replaces the watcher unless it watches exactly the cards that are wanted."""
        cards = [
            card.model_dump(include={"index", "uuid", "pci", "minor"})
            for card in self._cards
            if not card.error and card.uuid not in self._excluded
        ]
        job = {"cards": cards, "patience": self._deadline / 2, "kinds": _EVENT_KINDS}
        if self._watcher:
            if self._watcher.job == job:
                return
            self._watcher.on_failure = lambda why: None
            self._replaced.append(self._watcher)
            self._watcher = None
            self._task(self._hand_over)
        if not cards:
            self._watch_error = ""
            return
        try:
            self._watcher = self._open("watch", job, self._report, self._watch_failed)
        except MonitorError as error:
            self._watch_failed(str(error))

    async def _hand_over(self) -> None:
        """Ends replaced watchers once the new one is up, so that no fault is missed in between."""
        while self._replaced:
            if self._watcher:
                await asyncio.wait([self._task(self._measure)], timeout=self._timeout)
            leaving, self._replaced = self._replaced, []
            await asyncio.gather(*(watcher.close() for watcher in leaving))

    async def _measure(self) -> dict[str, GpuUsage] | None:
        if not self._cards:
            await self.inventory()
        elif not self.error:
            self._update_watcher()
        while watcher := self._watcher:
            try:
                deadline = self._deadline if watcher.has_answered else self._start_deadline
                answer = await watcher.ask(deadline)
            except MonitorError:
                continue  # Try its successor, if it has one.
            if watcher is self._watcher:
                self._watch_error = ""
                return {usage["uuid"]: GpuUsage.model_validate(usage) for usage in answer}
        return None if self.error or self._closed else {}

    def _report(self, fields: dict[str, Any]) -> None:
        fault = GpuFault.model_validate(fields)
        if self._closed or (fault.kind == "lost" and fault.uuid in self._lost):
            return
        if fault.kind == "lost" or fault.xid == _FALLEN_OFF_THE_BUS:
            # CUDA now numbers the later cards differently, and NVML may be too ill for a survey.
            self._lost.add(fault.uuid)
            cards = (
                changed(c, error=sysfs.LOST) if c.uuid == fault.uuid else c for c in self._cards
            )
            self._learn(self._known, cards)
        elif fault.uuid not in self._excluded:
            self._suspects.add(fault.uuid)
        self._on_fault(fault)

    def _watch_failed(self, why: str) -> None:
        self._watcher = None
        self._watch_error = why
        self._start_recovery()

    def _start_recovery(self) -> None:
        if not self._closed:
            self._task(self._recover)

    async def _recover(self) -> None:
        delay = self._backoff
        while self.error or self._has_failing_card:
            await asyncio.sleep(delay)
            delay = min(delay * 2, _MAX_BACKOFF)
            # A second stuck process would leave the sound cards with no new watcher.
            if not self.error and any(channel.is_unkillable for channel in self._channels):
                continue
            if not (await self.inventory()).error:
                await asyncio.shield(self._task(self._measure))


def read_inventory(node: NodeSettings | None, deadline: float = 40.0) -> Inventory:
    """Reads the inventory once, and blocks. Raises ConfigError for a bad inventory file."""
    if node and (static := static_inventory(node)):
        return static
    return asyncio.run(_survey(Channel, {"skip": [], "count": 0}, deadline))


async def _survey(
    open_channel: Callable[[str, dict[str, Any]], Channel], job: dict[str, Any], deadline: float
) -> Inventory:
    try:
        channel = open_channel("survey", {**job, "patience": deadline / 4})
        try:
            fields = await channel.ask(deadline)
        finally:
            await channel.close()
    except MonitorError as error:
        fields = {"error": str(error), "may_appear": True}
    return Inventory.model_validate({"source": "nvml", **sysfs.cpus(), **fields})


def _recognise(cards: tuple[Gpu, ...], before: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    """Fills in each card that gave no answer, or was skipped, from the one last at its index."""
    if len(cards) != len(before):
        return cards
    answering = {card.uuid for card in cards}

    def merge(new: Gpu, old: Gpu) -> Gpu:
        if new.error and old.uuid not in answering:
            left_alone = new.error == sysfs.LEFT_ALONE
            return old if left_alone else changed(old, error=new.error)
        if new.uuid != old.uuid:
            return new
        unasked = {uuid: link for uuid, link in old.peers.items() if uuid not in answering}
        return changed(new, peers=unasked | new.peers)

    return tuple(map(merge, cards, before))
