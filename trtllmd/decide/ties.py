"""Groups the goals that can only succeed or fail together."""

from collections.abc import Iterator, Mapping
from functools import partial

from trtllmd.allocation.claims import Claim, Kind, promised
from trtllmd.common.graph import reachable
from trtllmd.decide.world import World
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.model_names import claimed_names, default_names
from trtllmd.state.records import Goal

Members = Mapping[str, Blueprint | None]


def tied_goals(world: World) -> Iterator[dict[str, Goal]]:
    """Yields the goals under way in groups, by replica set.

    Two goals are tied if one aims at a GPU, a port or a way in for clients that the other has or
    may need back.
    """
    goals, seen = world.under_way, set[str]()
    ties = _ties(world) if len(goals) > 1 else {}
    for name in goals:
        if name not in seen:
            group = reachable(name, lambda member: sorted(ties.get(member, ())))
            seen.update(group)
            yield {member: goals[member] for member in group}


def _ties(world: World) -> dict[str, set[str]]:
    """Returns, for each goal under way, those that it is directly tied to."""
    goals = world.under_way
    set_of = {slot: name for name, goal in goals.items() for slot in goal.target}
    given_up = {name: only_in(goal.good, goal.target) for name, goal in goals.items()}
    ties: dict[str, set[str]] = {name: set() for name in goals}
    pinned = {name: one for name, one in goals.items() if pins(one.good) or pins(one.target)}
    for name, goal in goals.items():
        gained = only_in(goal.target, goal.good)
        others: set[str | None] = {giver for giver in goals if gained & given_up[giver]}
        for blueprint in filter(None, goal.aim.values()):
            claims = world.claims.in_the_way(
                promised(blueprint.assignment),
                partial(_is_anothers, blueprint.name),
            )
            others.update(set_of.get(claim.slot) for claim in claims)
            others.update(
                giver
                for giver, one in pinned.items()
                if leaving_pins(blueprint, one.good, one.target)
                or leaving_pins(blueprint, one.target, one.good)
            )
        for other in filter(None, others):
            ties[name].add(other)
            ties[other].add(name)
    return ties


def pins(batch: Members) -> dict[str, Blueprint]:
    """Returns the on-demand slots that name their GPUs."""
    return {
        name: one
        for name, one in batch.items()
        if one and one.settings.on_demand and one.settings.has_pinned_gpus
    }


def leaving_pins(taker: Blueprint, before: Members, after: Members) -> list[str]:
    """Returns the on-demand slots that are pinned to the taker's GPUs before a change, not after.

    The plan keeps no GPU for such a slot, but its old version could not wake beside the taker.
    """
    taken = promised(taker.assignment).gpu_ids
    return [
        name
        for name, old in pins(before).items()
        if name != taker.name
        if (new := after.get(name)) and taken & old.assignment.gpu_ids - new.assignment.gpu_ids
    ]


def _is_anothers(slot: str, claim: Claim) -> bool:
    return claim.kind in (Kind.PLANNED, Kind.WAY_BACK) and claim.slot != slot


def addresses_of(batch: Members) -> set[int | str]:
    """Returns the fronts' ports and the gateway's names, which are no part of a version."""
    return {address for one in batch.values() if one for address in one.settings.addresses}


def gains_address(goal: Goal, slot: str) -> bool:
    return bool(addresses_of({slot: goal.target[slot]}) - addresses_of({slot: goal.good[slot]}))


def ways_in(batch: Members) -> set[int | str]:
    """Returns all that clients reach the slots by: their addresses, and their servers' own names.

    Unlike an address, a server's default name may belong to several sets.
    """
    slots = filter(None, batch.values())
    names = (name for one in slots for name in (*claimed_names(one.settings), *default_names(one)))
    return {*addresses_of(batch), *names}


def only_in(batch: Members, other: Members) -> set[int | str]:
    """Returns the ways in that the first batch has and the other lacks."""
    return ways_in(batch) - ways_in(other)
