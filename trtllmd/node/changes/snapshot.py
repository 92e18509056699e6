"""Describes the running node to `decide`."""

import time
from collections.abc import Callable, Collection, Mapping

from trtllmd.allocation.claims import Claims
from trtllmd.decide.world import CopyView, Fact, Work, World
from trtllmd.node.card_queue import CardQueue
from trtllmd.node.fronts.fronts import Fronts
from trtllmd.node.gpus.users import GpuUsers
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.pulls import Pulls
from trtllmd.node.sleep.traffic import Traffic
from trtllmd.node.slots import Slots
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import compare, is_same_version
from trtllmd.slot.copy import Copy, Role
from trtllmd.state.live_config import LiveConfig


class Snapshots:
    def __init__(
        self,
        plan: PlanInForce,
        slots: Slots,
        claims: Claims,
        gpus: GpuWatch,
        gpu_users: GpuUsers,
        fronts: Fronts,
        traffic: Traffic,
        pulls: Pulls,
        cards: CardQueue,
        config: LiveConfig,
    ) -> None:
        self._plan, self._slots, self._claims, self._gpus = plan, slots, claims, gpus
        self._fronts, self._traffic, self._config = fronts, traffic, config
        self._pulls, self._cards, self._gpu_users = pulls, cards, gpu_users
        # Comparing two blueprints is slow, so each copy's last answer is kept.
        self._compared: dict[Copy, tuple[Role, Blueprint, Blueprint, bool]] = {}

    def take(
        self, facts: Mapping[tuple[str, Work], Fact] = {}, no_spare: Collection[str] = ()
    ) -> World:
        self._compared = {c: self._compared[c] for c in self._slots.copies() if c in self._compared}
        return World(
            now=time.monotonic(),
            goals=dict(self._plan.goals),
            slots={slot.name: tuple(map(self._view, slot.copies)) for slot in self._slots},
            claims=self._claims,
            pool=self._gpus.pool(),
            node=self._config.node,
            context=self._plan.context(),
            draining=self._gpus.draining,
            occupied=self._gpu_users.occupied,
            held_out=self._plan.held_out,
            demands=self._traffic.demands,
            attempts={name: self._slots[name].attempts for name in self._slots.with_standby},
            facts=facts,
            no_spare=no_spare,
            open_deadlines=self._traffic.open_deadlines,
        )

    def _fits_aim(self, copy: Copy) -> bool:
        goal, aim = self._plan.goal_of(copy.name), self._plan.aim_of(copy.name)
        if aim is None or (goal and copy.role is Role.ACTIVE and copy.name in goal.forced):
            return False
        if aim is copy.blueprint or goal is None:
            return aim is copy.blueprint
        return self._compare(copy, aim, lambda old, new: compare(old, new).kind != "restarted")

    def _fits_active(self, copy: Copy) -> bool:
        return self._compare(copy, self._slots[copy.name].blueprint, is_same_version)

    def _compare(
        self, copy: Copy, other: Blueprint, fits: Callable[[Blueprint, Blueprint], bool]
    ) -> bool:
        known = self._compared.get(copy)
        if not (
            known and known[0] is copy.role and known[1] is copy.blueprint and known[2] is other
        ):
            known = copy.role, copy.blueprint, other, fits(copy.blueprint, other)
            self._compared[copy] = known
        return known[3]

    def _view(self, copy: Copy) -> CopyView:
        is_standby = copy.role is Role.STANDBY
        kept = copy.launch.record.checkpoint if copy.launch and copy.stands_aside else None
        return CopyView(
            role=copy.role,
            role_since=copy.role_since,
            blueprint=copy.blueprint,
            current=copy.current,
            lifecycle=copy.lifecycle,
            proof=copy.proof,
            has_group=copy.launch is not None,
            fits_aim=not is_standby and self._fits_aim(copy),
            fits_active=is_standby and self._fits_active(copy),
            stands_aside=copy.stands_aside,
            borrows_gpus=copy.borrows_gpus,
            left=copy.left,
            needs_beside_sleeper=kept.needs_beside_sleeper if kept else {},
            unproven_probes=copy.launch.unproven_probes if copy.launch else (),
            keeps_card=self._cards.keeps_card(copy),
            is_pulling=copy.blueprint.needs_pull and self._pulls.is_pulling_for(copy.blueprint),
            requests=self._fronts.requests_of(copy.launch) if copy.launch else 0,
        )
