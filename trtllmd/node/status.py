"""What is worth telling an operator about the node, a slot or a GPU."""

import asyncio
from functools import partial
from typing import Literal

from trtllmd.allocation.assignment import AssignedGpu
from trtllmd.allocation.claims import Claims
from trtllmd.common.folder_calls import NO_ANSWER, FolderCalls
from trtllmd.config.certificate import date_problem
from trtllmd.groups.base import Backend
from trtllmd.node.changes.drift import Drift
from trtllmd.node.fronts.fronts import Fronts
from trtllmd.node.gpus.users import stray_warning
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.sleep.obstacles import WakeObstacles
from trtllmd.node.sleep.sleepers import Sleepers
from trtllmd.node.slots import Slots
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import is_same_version, renamed_as
from trtllmd.slot.machine import ASLEEP, RUNNING, SERVING, Phase
from trtllmd.slot.slot import Slot
from trtllmd.state.warnings import Warnings

GpuHealth = Literal["ok", "cordoned", "lost", "unknown"]
_REFRESH_TIMEOUT = 0.5
CERTIFICATE_TOPIC = "certificate"
_DRIFT = "the config on disk differs from the running one"


class NodeStatus:
    def __init__(
        self,
        plan: PlanInForce,
        slots: Slots,
        claims: Claims,
        gpus: GpuWatch,
        backend: Backend,
        warnings: Warnings,
        drift: Drift,
        fronts: Fronts,
        sleepers: Sleepers,
    ) -> None:
        self._plan, self._slots, self._gpus = plan, slots, gpus
        self._backend, self._warnings, self._drift, self._fronts = backend, warnings, drift, fronts
        self._sleepers, self._obstacles = sleepers, WakeObstacles(slots, claims, gpus)
        self._certificates = FolderCalls("the gateway's certificate")
        self._refreshing: asyncio.Future[tuple[bool, None, None, None]] | None = None

    async def refresh(self) -> None:
        """Looks briefly at the fronts, the disk and the certificate. Callers share one look."""
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.gather(
                self._fronts.sample(),
                self._drift.look(),
                self._obstacles.look(),
                self._look_at_certificate(),
            )
        await asyncio.wait([self._refreshing], timeout=_REFRESH_TIMEOUT)

    async def _look_at_certificate(self) -> None:
        gateway, problem = self._fronts.gateway.settings, None
        if gateway and gateway.certificate_text:
            look = partial(date_problem, gateway.certificate_text)
            try:
                problem = await self._certificates.call(look)
            except OSError:
                return  # The last finding stands.
        if problem:
            advice = "Replace it, and run `trtllmctl reload`"
            self._warnings.add(f"{problem} {advice}", CERTIFICATE_TOPIC)
        else:
            self._warnings.clear(CERTIFICATE_TOPIC)

    @property
    def gpu_source(self) -> str:
        """Returns where the inventory comes from, or "none" if that fails and no slot needs it."""
        return "none" if self._gpus.error and not self._needs_gpus else self._gpus.inventory.source

    def warnings(self) -> list[str]:
        found = self._warnings.messages
        found += [f"{n}: {self.drift(n)}" for n in self._plan.drift if not self._slots.get(n)]
        if self._drift.is_gateway_edited(self._fronts.gateway.settings):
            found.append(
                "the gateway's keys, certificate or settings differ from those on disk; "
                "`trtllmctl reload` applies them"
            )
        if self._gpus.error and self._needs_gpus:
            found.append(f"the GPUs can't be watched: {self._gpus.error}")
        for name, goal in self._plan.goals.items():
            if goal.is_under_way and any(goal.good.values()) and any(goal.target.values()):
                going = "being undone" if goal.stage == "back" else "under way"
                found.append(f"a rollout of {name} is {going}")
        found += (
            f"the replicas of {name} run different versions; `trtllmctl rollout {name}` gives all "
            "of them the config's"
            for name in self._mixed_sets()
        )
        return found

    def changing(self) -> list[str]:
        """Returns the replica sets and slots whose change, or way back, has not ended."""
        return [name for name, goal in self._plan.goals.items() if goal.is_under_way]

    def unapplied(self) -> dict[str, str]:
        """Says, by slot, why an edit is not in force, unless an operator has undone that edit."""
        undone = tuple(held.reason for held in self._plan.held_out if held.by_operator)
        return {slot: why for slot, why in self._plan.drift.items() if not why.startswith(undone)}

    def _mixed_sets(self) -> list[str]:
        """Returns the sets that a change has left on two versions, as when its way back failed."""
        plan, firsts, mixed = self._plan, dict[str, Blueprint](), dict[str, None]()
        drifting = {one.set_name for name, one in plan.blueprints.items() if name in plan.drift}
        settled = drifting - plan.goals.keys()
        for one in plan.blueprints.values():
            first = firsts.setdefault(one.set_name, one)
            if one.set_name in settled and not is_same_version(first, renamed_as(first, one)):
                mixed[one.set_name] = None
        return [*mixed]

    def drift(self, slot: str) -> str | None:
        why = self._plan.drift.get(slot)
        link, change = self._drift.link(slot), self._drift.change(slot)
        if why or not (link or change):
            return why and f"{_DRIFT}: {why}"
        name = self._slots[slot].blueprint.set_name
        if link:
            return f"{link}; `trtllmctl rollout {name}` follows it"
        if any(name in held.digests for held in self._plan.held_out):
            return f"{change}; if that is held out, only `trtllmctl rollout {name}` applies it"
        return f"{change}; `trtllmctl reload` applies that"

    def containment(self, slot: Slot | None = None) -> str:
        launch = slot.launch if slot else None
        return launch.group.id.containment if launch else self._backend.containment

    def slot_warnings(self, slot: Slot) -> list[str]:
        found = slot.health.rejections if slot.health else []
        on_demand = slot.blueprint.settings.on_demand
        trouble = self._sleepers.trouble_of(slot.current)
        if trouble and on_demand and on_demand.sleep != "stop":
            found.append(f"{trouble}; it starts cold")
        if obstacle := self.obstacle_to_wake(slot):
            found.append(obstacle)
        if slot.name in self._fronts.closed:
            found.append("it takes no new request, and sleeps once the present ones have ended")
        if slot.leaving and slot.phase in SERVING:
            found.append("it was removed from the config, and stops once its requests have ended")
        if (goal := self._plan.goal_of(slot.name)) and goal.stage == "untested":
            found.append(
                "its version is untested; if its next start fails, the last good one comes back"
            )
        container = slot.current.survey.container
        is_limited = container.engine.limits_memory if container else self._backend.limits_memory
        if slot.current.settings.memory_max and not is_limited:
            found.append("memory_max is not enforced: no cgroup with the memory controller")
        if slot.launch and slot.phase in RUNNING:
            log, trouble = slot.launch.log, slot.launch.group.status().log_trouble
            if trouble or log.is_hung:
                found.append(f"its log in {log.path} can't be kept: {trouble or NO_ANSWER}")
            if (
                slot.blueprint.assignment.cache_dir
                and not slot.launch.assignment.cache_dir
                and not slot.launch.adopted
            ):
                found.append("it runs with no compile cache, as node.cache_dir could not be used")
            found += map(stray_warning, slot.launch.stray_gpus)
            found += [
                f"{gpu.card} is cordoned; the slot leaves it at its next start"
                for gpu in slot.launch.assignment.gpus
                if gpu.card in self._gpus.cordons
            ]
        return found

    def obstacle_to_wake(self, slot: Slot) -> str | None:
        return self._obstacles.of(slot)

    def gpu_health(self, gpu: AssignedGpu) -> tuple[GpuHealth, str | None]:
        """Returns the GPU's health, and the reason if it is cordoned or lost."""
        card = next((one for one in self._gpus.inventory.gpus if one.uuid == gpu.card), None)
        if cordon := self._gpus.cordons.get(gpu.card):
            return "cordoned", cordon.reason
        if self._gpus.error:
            return "unknown", None
        if card is None or card.error:
            return "lost", card.error if card else "it is not in the inventory"
        return "ok", None

    @property
    def _needs_gpus(self) -> bool:
        assignments = (blueprint.assignment for blueprint in self._plan.blueprints.values())
        return any(assignment.gpus or assignment.unplaced for assignment in assignments)


def next_step(slot: Slot, obstacle_to_wake: str | None) -> str | None:
    name = slot.name
    if obstacle_to_wake and slot.phase in ASLEEP:
        return f"Mend what its warning names, and then try `trtllmctl wake {name}`."
    if slot.active.stands_aside:
        return "It wakes by itself once its other copy has loaded."
    if slot.phase is Phase.FAILED and slot.next_try:
        return f"It tries again by itself; `trtllmctl start {name}` does not wait."
    if slot.phase is Phase.STUCK and slot.current.settings.container:
        return "The slot goes on by itself once its engine works again, and its processes are gone."
    return {
        Phase.STOPPED: f"Start it with `trtllmctl start {name}`.",
        **dict.fromkeys(ASLEEP, f"A request wakes it, as does `trtllmctl wake {name}`."),
        Phase.WAITING: "It starts by itself once that clears.",
        Phase.LOADING: f"Follow the load with `trtllmctl logs {name} -f`.",
        Phase.UNHEALTHY: "It is restarted if that goes on, and is ready again once a probe passes.",
        Phase.STUCK: "The process is stuck in the kernel, often in the GPU driver or on a dead "
        "mount: see `dmesg`. The slot goes on by itself once it is gone, which may need a reboot.",
        Phase.BACKOFF: f"It restarts by itself; `trtllmctl start {name}` does not wait.",
        Phase.FAILED: f"Once the cause is mended, run `trtllmctl start {name}`.",
    }.get(slot.phase)
