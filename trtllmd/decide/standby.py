"""Keeps a second copy of a slot asleep on the slot's own GPUs, and puts it in place of a dead one.

The rules:
- A further copy may borrow the slot's GPUs: a standby while it loads, or the slot's next version.
  The serving copy stands aside for it: it finishes its requests, and sleeps until they are free.
- A standby loads only while no client needs that copy, unless an operator asks for it.
- Of two proven copies, the one that has served goes on serving if it can wake beside the other.
- Whenever the active copy is down, a standby takes its place.
"""

from trtllmd.allocation.claims import Kind
from trtllmd.allocation.pool import label
from trtllmd.common.units import format_duration, format_size
from trtllmd.decide import spare
from trtllmd.decide.steps import (
    CallOff,
    Decision,
    GiveUpStandby,
    Promote,
    Resume,
    StartBeside,
    Step,
    Suspend,
)
from trtllmd.decide.world import CopyView, World
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.sleep_cost import USUAL_REMAINDER
from trtllmd.slot.copy import Role
from trtllmd.slot.machine import ENDING, PREPARING, Phase

QUIET_SPELL = 30.0
_DOWN = (*PREPARING, Phase.LOADING, Phase.BACKOFF)
# A server that has more of its card than this counts on all of it, also for what it needs later.
_FULL_CARD = 0.95
_TIME_TO_WAKE = 30.0
_TIME_TO_COUNT = 2.0  # Even an idle server is known to be so only once its front has said it.


def standby_steps(world: World, decision: Decision) -> list[Step]:
    """Returns the step of one slot, since its replicas must see that it stands aside."""
    for active in world.actives():
        name = active.slot
        is_concerned = name in world.attempts or active.stands_aside or world.standby(name)
        if is_concerned and (step := _Standby(world, active, decision).step()):
            return [step]
    return []


def can_lend_gpus(world: World, active: CopyView, aim: Blueprint) -> bool:
    """Says whether this serving copy can sleep while the slot's next version loads in its place."""
    old, new = active.current.assignment, aim.assignment
    is_smaller = new.shared and (new.memory or 0) <= (old.memory or 0)
    fits = new.gpu_ids <= old.gpu_ids and (is_smaller or not old.shared)
    # A version that keeps a standby has to load beside a sleeper in any case.
    both_sleep = active.current.settings.standby and aim.settings.standby
    return both_sleep and fits and _lack_of_room(world, active) is None


class _Standby:
    def __init__(self, world: World, active: CopyView, decision: Decision) -> None:
        self._world, self._active, self._decision = world, active, decision
        self._name, self._standby = active.slot, world.standby(active.slot)
        self._attempts = world.attempts.get(active.slot)
        self._demand = world.demands.get(active.slot)

    def step(self) -> Step | None:
        active, standby, attempts = self._active, self._standby, self._attempts
        if standby and (why := self._against_keeping(standby)):
            return GiveUpStandby(self._name, why)
        candidate = self._world.candidate(self._name)
        new = candidate if candidate and candidate.borrows_gpus else None
        if active.phase in _DOWN:
            if standby:
                return Promote(self._name, standby.lane)
            if new and not new.proof.has_failed:
                return Promote(self._name, new.lane)
        if standby and active.phase in ENDING:  # The standby is needed once that copy is gone.
            return None
        if standby is None or standby.phase is not Phase.SUSPENDED:
            is_building = bool(standby or (attempts and attempts.is_under_way))
            if is_building or not (new or active.stands_aside):
                return self._build(is_building)
        return self._stand_aside_for(new) if new else self._wake()

    def _against_keeping(self, standby: CopyView) -> str | None:
        if not self._active.blueprint.settings.standby:
            return "its config no longer asks for one"
        if not self._active.lifecycle.is_awake:
            return "the slot is not serving"
        if standby.current.assignment.gpu_ids != self._active.blueprint.assignment.gpu_ids:
            return "the slot has moved to other GPUs"
        if not standby.fits_active:
            if standby.phase in PREPARING:
                return "its files have changed since the server loaded them; run `trtllmctl reload`"
            return "it had another version than the one in force"
        return self._gpu_trouble()

    def _gpu_trouble(self) -> str | None:
        troubles = map(self._world.pool.trouble, self._active.blueprint.assignment.gpus)
        return next(filter(None, troubles), None)

    # Building

    def _build(self, is_building: bool) -> Step | None:
        """Returns the next step towards a sleeping standby, or notes why there is none."""
        if self._attempts is None:
            return self._wake()
        # The new copy is to serve. This comes before the interruptions, as under the last daemon
        # it may have taken requests already.
        if self._standby and self._standby.is_proven and self._fills_card():
            return Promote(self._name, self._standby.lane, keeps_old=True)
        is_asked = is_building or self._attempts.is_wished
        if why := self._obstacle() or (self._interruption() if is_asked else None):
            return self._go_without(why, gives_up=is_asked)
        if self._standby:
            return self._judge(self._standby)
        if not is_building and (why := self._delay()):
            return self._go_without(why, gives_up=False)
        placed = spare.place_on_own_gpus(self._world, self._active.blueprint)
        if isinstance(placed, str):
            return self._go_without(placed, gives_up=is_asked)
        if self._active.phase is Phase.SUSPENDED:
            return StartBeside(placed, Role.STANDBY, borrows_gpus=True)
        if self._is_slow_to_empty():
            why = "the server did not finish its requests within stop_timeout"
            return self._go_without(why, gives_up=True)
        self._decision.no_standby[self._name] = "it loads once the server has gone to sleep"
        return self._fall_asleep("it sleeps while its standby loads", begins_attempt=True)

    def _is_slow_to_empty(self) -> bool:
        """Says whether the server has been closed for too long, as one endless stream can cause."""
        assert self._attempts
        since = self._demand.closed_since if self._demand else None
        return since is not None and self._is_overdue(max(since, self._attempts.last_setback))

    def _go_without(self, why: str, *, gives_up: bool) -> Step | None:
        self._decision.no_standby[self._name] = why
        return GiveUpStandby(self._name, why) if gives_up else None

    def _judge(self, standby: CopyView) -> Step | None:
        """Puts a standby that has passed its proof to sleep, and gives up one that has failed."""
        if standby.proof.has_failed:
            return GiveUpStandby(self._name, standby.proof.reason)
        if standby.lifecycle.needs_operator:
            return GiveUpStandby(self._name, standby.lifecycle.reason)
        if standby.is_proven:
            return Suspend(self._name, standby.lane, "it takes over if the server fails")
        return None

    def _fills_card(self) -> bool:
        """Says whether the copy that stands aside could not wake beside a sleeper.

        By default vLLM fills its card. The newer copy has left room, since it loaded beside one.
        """
        needs, pool = self._active.needs_beside_sleeper, self._world.pool
        is_full = any(need > pool.capacity(uuid) * _FULL_CARD for uuid, need in needs.items())
        return is_full and self._active.phase is Phase.SUSPENDED

    def _obstacle(self) -> str | None:
        """Returns why no standby can load, whatever clients do."""
        world, active = self._world, self._active
        if not (active.is_serving or active.stands_aside):
            return "the slot is not serving"
        if self._name in world.set_of:
            return "a change of the slot is under way"
        if active.proof.has_failed or active.phase is Phase.UNHEALTHY:
            return "the server does not pass its probes"
        if any(c.role is Role.STANDBY and c.phase is Phase.STUCK for c in world.slots[self._name]):
            return "a process of the last one can't be killed"
        return self._gpu_trouble() or (None if self._standby else _lack_of_room(world, active))

    def _interruption(self) -> str | None:
        """Returns why the attempt that is under way must end."""
        assert self._attempts
        demand, front = self._demand, self._active.blueprint.settings.front
        if self._attempts.is_wished:
            limit = front.hold - min(front.hold / 4, _TIME_TO_WAKE) if front else 0
            since = demand.asked_since if demand else None
            if since and self._decision.has_passed(since + limit, self._world.now):
                return f"requests had waited for {format_duration(limit)}; raise front.hold"
            return None
        if demand and (demand.waiting or (demand.is_busy and not self._is_covered())):
            return "a request needed the server"
        return self._for_other_loads()

    def _delay(self) -> str | None:
        """Returns what the next attempt waits for."""
        assert self._attempts
        world, attempts, demand = self._world, self._attempts, self._demand
        if not self._active.is_proven:
            return "the server has yet to pass its probes"
        if any(copy.role is Role.STANDBY for copy in world.slots[self._name]):
            return "the last one is still ending"
        if building := next(filter(self._is_building, self._peers()), None):
            return f"it loads after that of {building.slot}"
        # Servers go to sleep one at a time, and one that waits for that could not serve a request.
        copies = (copy for own in world.slots.values() for copy in own)
        if other := next((copy for copy in copies if copy.phase is Phase.SUSPENDING), None):
            return f"it loads after a copy of {other.slot} has gone to sleep"
        if attempts.is_wished:
            return None
        if not self._decision.has_passed(attempts.not_before, world.now):
            return "the next attempt is put off, as the last ones have failed"
        if why := self._for_other_loads():
            return why
        if world.would_spoil_load(self._active, is_urgent=False):
            return "it loads after another server on its GPU"
        if demand and not demand.waiting:
            end_of_spell = max(demand.last_active, self._active.role_since) + QUIET_SPELL
            if self._is_covered():
                return None
            if not demand.is_busy and self._decision.has_passed(end_of_spell, world.now):
                return None
        return f"it loads after {format_duration(QUIET_SPELL)} with no request"

    def _for_other_loads(self) -> str | None:
        """Says which slot waits under `max_parallel_starts`, as a standby must not hold one up."""
        queued = (one for one in self._world.starting if one.lifecycle.awaits_turn)
        waiter = next(queued, None) if self._world.node.max_parallel_starts else None
        return f"{waiter.slot} must load first" if waiter else None

    def _replicas(self) -> list[CopyView]:
        name = self._active.blueprint.set_name
        members = (one for one in self._world.actives() if one.blueprint.set_name == name)
        return [one for one in members if one.slot != self._name]

    def _peers(self) -> list[CopyView]:
        """Returns its replicas, and the slots on its cards, whose sleep would spoil its load."""
        own = self._active.current.assignment.gpu_ids
        others = (one for one in self._world.actives() if one.slot != self._name)
        return [*self._replicas(), *(one for one in others if own & one.current.assignment.gpu_ids)]

    def _is_building(self, peer: CopyView) -> bool:
        return peer.stands_aside or peer.slot in self._decision.closed

    def _is_covered(self) -> bool:
        """Says whether another replica serves the slot's clients."""
        well = (one for one in self._replicas() if one.is_proven and one.phase is Phase.READY)
        return not all(map(self._is_building, well))

    # The serving copy

    def _stand_aside_for(self, new: CopyView) -> Step | None:
        """Puts the serving copy to sleep, so that the new version can load on its GPUs.

        If it can't sleep, or can't finish its requests, the new copy is called off, and the slot is
        replaced in place like any other.
        """
        active = self._active
        if not active.is_serving:
            return None
        if self._attempts and self._attempts.last_failed_sleep >= new.role_since:
            return CallOff(self._name, new.lane, self._attempts.reason, try_elsewhere=False)
        if self._is_overdue(new.role_since):
            why = "the old version has not finished its requests"
            return CallOff(self._name, new.lane, why, try_elsewhere=False)
        self._decision.awaited.add((self._name, active.lane))
        return self._fall_asleep("it sleeps while its new version loads", begins_attempt=False)

    def _is_overdue(self, since: float) -> bool:
        """Says whether the serving copy still has requests, stop_timeout after `since`."""
        limit = since + max(self._active.current.settings.stop_timeout, _TIME_TO_COUNT)
        return self._active.requests != 0 and self._decision.has_run_out(limit, self._world)

    def _fall_asleep(self, reason: str, *, begins_attempt: bool) -> Step | None:
        if not self._active.is_serving:
            return None
        if self._active.requests == 0:
            return Suspend(self._name, self._active.lane, reason, begins_attempt)
        self._decision.closed.add(self._name)
        return None

    def _wake(self) -> Step | None:
        """Wakes the copy that stands aside, once no other copy of its slot is awake on its GPUs."""
        if not (self._active.stands_aside and self._active.phase is Phase.SUSPENDED):
            return None
        own = self._active.current.assignment.gpu_ids
        for other in self._world.slots[self._name][1:]:
            is_there = other.has_group and other.phase is not Phase.SUSPENDED
            is_passing = other.borrows_gpus or other.phase in (*ENDING, Phase.LOADING)
            # A process that can't be killed is not waited for here, so that the wake reports it.
            is_passing &= other.phase is not Phase.STUCK
            if is_there and is_passing and own & other.current.assignment.gpu_ids:
                return None
        return Resume(self._name)


def _lack_of_room(world: World, active: CopyView) -> str | None:
    """Says why no other copy could load on this one's cards while it sleeps, or returns None."""
    for gpu in active.current.assignment.gpus:
        if gpu.uuid in world.occupied:
            return f"a process of no slot is on {label(gpu)}; see `trtllmctl gpus`"
    if not active.current.assignment.shared or active.current.runtime().way_to_sleep != "server":
        return None
    for gpu in active.current.assignment.gpus:
        room = world.claims.room(gpu.uuid, lambda claim: claim.kind in (Kind.PLANNED, Kind.TURN))
        copies = (one for own in world.slots.values() for one in own if one is not active)
        if room - sum(one.left.get(gpu.uuid, 0) for one in copies) < USUAL_REMAINDER:
            size = format_size(USUAL_REMAINDER)
            return f"{label(gpu)} lacks the {size} that a sleeper leaves on it; lower gpu_memory"
    return None
