"""Finds GPUs and ports that nothing holds or is promised, for a further copy of a slot."""

from collections.abc import Collection
from dataclasses import replace

from trtllmd.allocation.assignment import Assignment
from trtllmd.allocation.claims import Claim, ClaimFilter, Kind
from trtllmd.allocation.names import LANES
from trtllmd.common.record import changed
from trtllmd.decide.world import World
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.build import Context, replan
from trtllmd.plan.fronts import front_ports
from trtllmd.slot.copy import Role
from trtllmd.slot.machine import Phase

_NO_LANE = "its earlier copies are still finishing their requests"


def free_lane(world: World, slot: str) -> int | None:
    used = {copy.lane for copy in world.slots.get(slot, ())}
    return next((lane for lane in range(LANES) if lane not in used), None)


def is_free(world: World, blueprint: Blueprint, counts: ClaimFilter) -> bool:
    """Says whether the blueprint could run on the GPUs and ports that it names."""
    assignment = blueprint.assignment
    return not (
        assignment.unplaced
        or world.claims.in_the_way(assignment, counts)
        or any(map(world.pool.trouble, assignment.gpus))
        or assignment.gpu_ids & _needed_by_sleepers(world, blueprint)
    )


def place_beside(
    world: World, blueprint: Blueprint, counts: ClaimFilter, also_taken: Collection[Assignment] = ()
) -> Blueprint | str:
    """Returns the blueprint in a free lane and a spare place, or else why there is none."""
    if (lane := free_lane(world, blueprint.name)) is None:
        return _NO_LANE
    is_wanted = any(blueprint.assignment.clash(other) for other in also_taken)
    if not is_wanted and is_free(world, blueprint, counts):
        return blueprint.in_lane(lane, world.node, world.context.node_id)
    taken = _needed_by_sleepers(world, blueprint).union(*(other.gpu_ids for other in also_taken))
    placed = place(world, blueprint, lane, counts, counts, taken)
    if isinstance(placed, Blueprint) and _strands_sleeper(world, placed):
        return "an on-demand slot needs the room that is free"
    return placed


def place_by_eviction(world: World, blueprint: Blueprint) -> Blueprint | str:
    """Works like `place_beside`, but may take GPUs that sleepers or passing copies must leave."""
    if (lane := free_lane(world, blueprint.name)) is None:
        return _NO_LANE
    return place(world, blueprint, lane, lambda _: True, lambda claim: is_firm(world, claim))


def place_on_own_gpus(world: World, blueprint: Blueprint) -> Blueprint | str:
    """Returns the blueprint on the GPUs that it names, in a free lane and with spare ports."""
    if (lane := free_lane(world, blueprint.name)) is None:
        return _NO_LANE
    there = changed(blueprint.assignment, lane=lane, ports={}, port_counts={})
    context = replace(
        world.context,
        previous={blueprint.name: there},
        reserved_ports=_taken_ports(world, lambda _: True),
    )
    placed = _replanned(world, blueprint, context)
    if isinstance(placed, Blueprint) and placed.assignment.gpus != there.gpus:
        return "its GPUs can't be used"
    return placed


def is_firm(world: World, claim: Claim) -> bool:
    """Says whether the claim stands even against a server that must leave its card."""
    if claim.kind is Kind.BESIDE:
        return world.copy(claim.slot, claim.lane).role is Role.MOVING
    is_target = claim.kind is Kind.TARGET and world.candidate(claim.slot) is None
    return is_target or claim.kind is Kind.PLANNED


def place(
    world: World,
    blueprint: Blueprint,
    lane: int,
    has_ports: ClaimFilter,
    has_gpus: ClaimFilter,
    taken: frozenset[str] = frozenset(),
) -> Blueprint | str:
    """Returns the blueprint in a new place in this lane, or else why there is none.

    The place has none of the `taken` GPUs, and is clear of the claims that `has_ports` and
    `has_gpus` select. Of the other GPUs it takes free ones first, then idle ones, and last those
    that a sleeper needs. A slot that shares prefers a card that is shared already.
    """
    taken = taken.union(world.claims.too_full(blueprint.assignment, has_gpus))
    # The cards of further copies count too, or slots that leave one card together would scatter.
    shared = world.claims.gpus(lambda claim: claim.kind in (Kind.PLANNED, Kind.BESIDE))
    needed, (in_use, busy) = _needed_by_sleepers(world, blueprint), world.context.avoided
    unshared = world.pool.cards.keys() - shared
    whole = [needed.union(unshared)] if blueprint.assignment.shared else []
    context = replace(
        world.context,
        previous={blueprint.name: Assignment(lane=lane)},
        cordoned=dict.fromkeys(taken, "in use") | {**world.context.cordoned},
        reserved_ports=_taken_ports(world, has_ports),
        avoided=(*whole, needed | in_use, needed | busy, needed, busy),
    )
    return _replanned(world, blueprint, context)


def _taken_ports(world: World, counts: ClaimFilter) -> dict[int, str]:
    planned = [copies[0].blueprint for copies in world.slots.values()]
    planned += (one for goal in world.goals.values() for one in goal.target.values() if one)
    return world.claims.ports(counts) | front_ports(one.settings for one in planned)


def _replanned(world: World, blueprint: Blueprint, context: Context) -> Blueprint | str:
    settings = blueprint.settings
    placed = replan({blueprint.name: blueprint}, world.node, context).blueprints.get(blueprint.name)
    if placed is None:
        return "its ports are pinned" if settings.ports else "the pool has too few ports"
    if placed.assignment.unplaced:
        return "its GPUs are pinned" if settings.has_pinned_gpus else "too few GPUs are free"
    return placed


def _strands_sleeper(world: World, placed: Blueprint) -> bool:
    """Says whether a slot that shares GPUs would, in this place, leave a sleeper no room."""
    sleepers = [name for name, one in world.wanted.items() if one.settings.on_demand]
    if not (sleepers and placed.assignment.shared) or placed.settings.on_demand:
        return False
    previous = {**world.context.previous, placed.name: placed.assignment}
    context = replace(world.context, previous=previous)
    plan = replan(world.wanted | {placed.name: placed}, world.node, context).blueprints
    return any(name not in plan or plan[name].assignment.unplaced for name in sleepers)


def _needed_by_sleepers(world: World, taker: Blueprint) -> frozenset[str]:
    """Returns the GPUs that a sleeper is pinned to or suspended on, if `taker` would keep them."""
    sleepers = (
        copy.blueprint.assignment
        for copy in world.actives()
        if copy.blueprint.settings.on_demand
        if copy.phase is Phase.SUSPENDED or copy.blueprint.settings.has_pinned_gpus
    )
    return world.claims.needed_by(sleepers, taker.name, taker.assignment)
