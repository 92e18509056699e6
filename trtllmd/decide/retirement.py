"""Stops the copies that have no part left to play, and forgets the slots that were removed.

An old copy finishes its requests, however long they take. Only a slot that has no server until it
gets the copy's GPUs or ports cuts that short, and then `stop_timeout` applies.
"""

from trtllmd.allocation.claims import Kind
from trtllmd.decide.drains import must_move
from trtllmd.decide.steps import Decision, Forget, Retire, Step
from trtllmd.decide.world import CopyView, World
from trtllmd.slot.copy import Role


def displaced(world: World) -> dict[tuple[str, int], str]:
    """Returns the copies, by slot and lane, that keep an always-on slot from its launch."""
    return {
        (claim.slot, claim.lane): waiter.slot
        for waiter in world.starting
        for claim in world.claims.in_the_way(
            waiter.blueprint.assignment, lambda one: one.kind in (Kind.HELD, Kind.TURN, Kind.BESIDE)
        )
        if (claim.slot, claim.lane) != (waiter.slot, waiter.lane)
    }


def retirement_steps(
    world: World, waiters: dict[tuple[str, int], str], decision: Decision
) -> list[Step]:
    steps: list[Step] = []
    decision.awaited |= waiters.keys()
    changing = {slot for goal in world.under_way.values() for slot in goal.target}
    for name, copies in world.slots.items():
        for copy in copies:
            if copy.role is Role.ACTIVE or copy.is_stopped:
                continue
            if reason := _reason_to_stop(world, copy, waiters.get((name, copy.lane))):
                steps.append(Retire(name, copy.lane, reason))
        is_gone = all(copy.is_stopped and not copy.has_group for copy in copies)
        # A change that goes back would want the slot's history and cache.
        if is_gone and world.active(name) is None and name not in changing:
            steps.append(Forget(name))
    return steps


def _reason_to_stop(world: World, copy: CopyView, waiter: str | None) -> str | None:
    active = world.active(copy.slot)
    if copy is world.candidate(copy.slot) or (
        copy.role is Role.MOVING and must_move(world, active)
    ):
        return None
    if copy.role is not Role.OLD:
        return "it is no longer wanted"
    is_urgent = waiter is not None and not world.slots[waiter][0].is_serving
    if copy.is_serving and copy.requests != 0 and not is_urgent:
        return None
    return "the new copy has taken over" if active else "it was removed from the config"
