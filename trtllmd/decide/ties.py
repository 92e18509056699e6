"""Groups the goals that can only succeed or fail together."""

from collections.abc import Iterator
from functools import partial

from trtllmd.allocation.claims import Claim, Kind, promised
from trtllmd.decide.world import World
from trtllmd.state.records import Batch, Goal


def tied_goals(world: World) -> Iterator[dict[str, Goal]]:
    """Yields the goals under way in groups, by replica set.

    Two goals are tied if one aims at a GPU, port or front that the other has or may need back.
    """
    goals = world.under_way
    set_of = {slot: name for name, goal in goals.items() for slot in goal.target}
    front_owners = {one: name for name, goal in goals.items() for one in addresses_of(goal.good)}
    ties: dict[str, set[str]] = {name: set() for name in goals}
    for name, goal in goals.items() if len(goals) > 1 else ():
        others = set(map(front_owners.get, addresses_of(goal.target)))
        for blueprint in filter(None, goal.aim.values()):
            claims = world.claims.in_the_way(
                promised(blueprint.assignment),
                partial(_is_anothers, blueprint.name),
            )
            others.update(set_of.get(claim.slot) for claim in claims)
        for other in filter(None, others):
            ties[name].add(other)
            ties[other].add(name)
    seen: set[str] = set()
    for name in goals:
        if name not in seen:
            group = [name]
            seen.add(name)
            for member in group:  # The list grows as it is walked.
                group += sorted(ties[member] - seen)
                seen |= ties[member]
            yield {member: goals[member] for member in group}


def _is_anothers(slot: str, claim: Claim) -> bool:
    return claim.kind in (Kind.PLANNED, Kind.WAY_BACK) and claim.slot != slot


def addresses_of(batch: Batch) -> set[int | str]:
    return {address for one in batch.values() if one for address in one.settings.addresses}
