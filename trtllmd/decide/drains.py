"""Moves servers off the cards that an operator has drained, whatever else is changing."""

from trtllmd.allocation.pool import label
from trtllmd.decide import spare
from trtllmd.decide.steps import (
    CallOff,
    Decision,
    GiveUpDrain,
    Promote,
    Restart,
    Setback,
    StartBeside,
    Step,
)
from trtllmd.decide.trials import Trials
from trtllmd.decide.world import CopyView, World
from trtllmd.plan.blueprint import Blueprint
from trtllmd.slot.copy import Role
from trtllmd.slot.machine import RUNNING, Phase

_ON_ITS_GPU = (*RUNNING, Phase.WAKING)


def must_move(world: World, active: CopyView | None) -> bool:
    """Says whether this active copy serves on a card that is being drained."""
    return bool(active and active.is_serving and world.is_draining(active))


def drain_steps(world: World, trials: Trials, decision: Decision) -> list[Step]:
    """Returns the steps of one slot, since the next must see the place that this one takes."""
    for name, copies in world.slots.items() if world.draining else ():
        decision.awaited |= {
            (name, c.lane) for c in copies if c.role is Role.OLD and world.is_draining(c)
        }
        active = world.active(name)
        if not (active and active.phase in _ON_ITS_GPU and world.is_draining(active)):
            continue
        if active.stands_aside:  # It is about to serve again, and can then move without a gap.
            continue
        if step := _move(world, active, trials):
            return [step]
    return []


def _move(world: World, active: CopyView, trials: Trials) -> Step | None:
    """Returns the next step that takes a slot off its card, with no gap if a GPU is spare."""
    name, settings = active.slot, active.blueprint.settings
    if must_move(world, active) and settings.front:
        movers = (copy for copy in world.slots[name] if copy.role is Role.MOVING)
        if mover := next((copy for copy in movers if not copy.is_stopped), None):
            return _judge(world, mover, trials)
        may_try = name not in world.no_spare
        placed = spare.place_beside(world, active.blueprint, lambda _: True) if may_try else ""
        if isinstance(placed, str):
            # A new copy will take it off the card without a gap, or else leave its place free.
            others = (copy for copy in world.slots[name][1:] if copy.phase is not Phase.STUCK)
            if any(copy.role is Role.NEW or copy.is_stopped for copy in others):
                return None
            if may_try and not settings.on_demand:
                placed = spare.place_by_eviction(world, active.blueprint)
        if isinstance(placed, Blueprint):
            return StartBeside(placed, Role.MOVING)
    card = next(gpu for gpu in active.current.assignment.gpus if gpu.card in world.draining)
    return Restart(name, f"{label(card)} is being drained")


def _judge(world: World, mover: CopyView, trials: Trials) -> Step | None:
    """Promotes the copy that was started on other GPUs, gives it up, or lets it go on loading."""
    # A reload may since have given its place to another slot.
    is_taken = world.claims.in_the_way(
        mover.blueprint.assignment,
        lambda claim: claim.slot != mover.slot and spare.is_firm(world, claim),
    )
    if is_taken or world.is_draining(mover):
        return CallOff(mover.slot, mover.lane, "its GPU can't be used", try_elsewhere=True)
    if mover.is_serving and (mover.proof.has_passed or mover.proof.rejects_probe):
        return Promote(mover.slot, mover.lane)
    # A restart would meet the same, and cost the slot its working server.
    if mover.proof.has_failed:
        return GiveUpDrain(Setback(mover.slot, mover.proof.reason, mover.proof.failure))
    if mover.lifecycle.finished or trials.is_blocked(mover):
        return GiveUpDrain(Setback(mover.slot, mover.lifecycle.reason))
    return None
