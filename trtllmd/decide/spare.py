"""Finds GPUs and ports that nothing holds or is promised, for a further copy of a slot."""

from collections.abc import Callable, Collection
from dataclasses import replace

from trtllmd.allocation.assignment import Assignment
from trtllmd.allocation.claims import Claim, Kind
from trtllmd.allocation.names import LANES
from trtllmd.decide.world import World
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.build import in_lane, replan
from trtllmd.plan.fronts import front_ports
from trtllmd.slot.copy import Role
from trtllmd.slot.machine import Phase

Counts = Callable[[Claim], bool]
_NO_LANE = "its earlier copies are still finishing their requests"


def free_lane(world: World, slot: str) -> int | None:
    used = {copy.lane for copy in world.slots.get(slot, ())}
    return next((lane for lane in range(LANES) if lane not in used), None)


def is_free(world: World, blueprint: Blueprint, counts: Counts) -> bool:
    """Whether the blueprint could run just where it says."""
    assignment = blueprint.assignment
    return not (
        assignment.unplaced
        or world.claims.in_the_way(assignment, counts)
        or any(map(world.pool.trouble, assignment.gpus))
        or assignment.gpu_ids & _needed_by_sleepers(world, blueprint)
    )


def place_beside(
    world: World, blueprint: Blueprint, counts: Counts, also_taken: Collection[Assignment] = ()
) -> Blueprint | str:
    """Returns the blueprint in a free lane and a spare place, or else why there is none."""
    if (lane := free_lane(world, blueprint.name)) is None:
        return _NO_LANE
    is_wanted = any(blueprint.assignment.clash(other) for other in also_taken)
    if not is_wanted and is_free(world, blueprint, counts):
        return in_lane(blueprint, lane, world.node, world.context)
    taken = world.claims.gpus(counts) | _needed_by_sleepers(world, blueprint)
    taken = taken.union(*(other.gpu_ids for other in also_taken))
    return place(world, blueprint, lane, counts, taken)


def place_by_eviction(world: World, blueprint: Blueprint) -> Blueprint | str:
    """Like `place_beside`, but what has a GPU only for a while may have to make room."""
    if (lane := free_lane(world, blueprint.name)) is None:
        return _NO_LANE
    taken = world.claims.gpus(lambda claim: is_firm(world, claim))
    return place(world, blueprint, lane, lambda _: True, taken)


def is_firm(world: World, claim: Claim) -> bool:
    """Whether the claim stands even against a server that must leave its card."""
    if claim.kind is Kind.BESIDE:
        return world.copy(claim.slot, claim.lane).role is Role.MOVING
    is_target = claim.kind is Kind.TARGET and world.candidate(claim.slot) is None
    return is_target or claim.kind is Kind.PLANNED


def place(
    world: World,
    blueprint: Blueprint,
    lane: int,
    counts: Counts,
    taken: frozenset[str],
) -> Blueprint | str:
    """Returns the blueprint off the `taken` GPUs, and off the ports of the claims that count.

    Of the other GPUs it takes free ones first, then idle ones, and last what a sleeper needs.
    """
    planned = [copies[0].blueprint for copies in world.slots.values()]
    planned += (one for goal in world.goals.values() for one in goal.target.values() if one)
    needed, (in_use, busy) = _needed_by_sleepers(world, blueprint), world.context.avoided
    context = replace(
        world.context,
        previous={blueprint.name: Assignment(lane=lane)},
        cordoned=dict.fromkeys(taken, "in use") | {**world.context.cordoned},
        reserved_ports=world.claims.ports(counts) | front_ports(one.settings for one in planned),
        avoided=(needed | in_use, needed | busy, needed, busy),
    )
    settings = blueprint.settings
    placed = replan({blueprint.name: blueprint}, world.node, context).blueprints.get(blueprint.name)
    if placed is None:
        return "its ports are pinned" if settings.ports else "the pool has too few ports"
    if placed.assignment.unplaced:
        return (
            "its GPUs are pinned" if isinstance(settings.gpus, tuple) else "too few GPUs are free"
        )
    return placed


def _needed_by_sleepers(world: World, taker: Blueprint) -> frozenset[str]:
    """An always-on slot keeps the GPUs that it takes, so it spares those that a sleeper needs."""
    if taker.settings.on_demand:
        return frozenset()
    return frozenset(
        uuid
        for copy in world.actives()
        if copy.blueprint.settings.on_demand
        if copy.phase is Phase.SUSPENDED or isinstance(copy.blueprint.settings.gpus, tuple)
        for uuid in copy.blueprint.assignment.gpu_ids
    )
