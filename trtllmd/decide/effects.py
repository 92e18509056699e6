"""Says what clients will notice of a change, for a dry run."""

from dataclasses import replace

from trtllmd.allocation.claims import Claim, Kind
from trtllmd.common.units import format_duration, format_ranges
from trtllmd.decide import goals, spare
from trtllmd.decide.proposal import Proposal
from trtllmd.decide.standby import can_lend_gpus
from trtllmd.decide.ties import only_in, ways_in
from trtllmd.decide.world import CopyView, World
from trtllmd.plan.blueprint import Blueprint
from trtllmd.state.records import Batch


def effects_of(world: World, proposal: Proposal) -> dict[str, str]:
    slots = [c.slot for c in proposal.changes if c.kind in ("added", "restarted", "removed")]
    batch = {slot: proposal.batch.get(slot, world.wanted.get(slot)) for slot in slots}
    # A spare place is judged by the plan that the command leads to, without the slots it removes.
    targets = goals.targets_of(world, proposal).items()
    written = {name: goals.new_goal(world, name, one, lambda _: True) for name, one in targets}
    world = replace(world, goals={**world.goals, **written})
    effects = {slot: effect for slot in batch if (effect := _effect(slot, batch, world))}
    return effects | proposal.untested


def _effect(slot: str, batch: Batch, world: World) -> str | None:
    """Says what one slot's clients will notice of `batch`, which adds, restarts or removes it."""
    new, active = batch[slot], world.active(slot)
    if active and not (active.is_serving or active.stands_aside):
        return None
    if new is None:
        assert active
        if not active.current.settings.front:
            return f"it stops{_cut(active)}"
        takers = (
            one
            for one in batch.values()
            if one and one.assignment.excludes(active.current.assignment)
        )
        if any(isinstance(_spare_place(one, batch, world), str) for one in takers):
            return f"it stops, as its GPUs or ports are needed{_cut(active)}"
        return "it stops once its requests have ended"
    ways = ways_in({slot: new})
    serving = [
        copy
        for copy in world.actives()
        if copy.is_serving or copy.stands_aside
        if copy.blueprint.set_name == new.set_name
        or ways & only_in({slot: copy.blueprint}, {slot: world.wanted.get(copy.slot)})
    ]
    others = [
        copy
        for copy in serving
        if copy.slot != slot and batch.get(copy.slot, True)
        if copy.blueprint.set_name == new.set_name or copy.slot not in batch
    ]
    if new.settings.front is None or not serving:
        if active is None:
            return None
        meanwhile = "the other replicas serve" if others else "its clients are refused"
        return f"it has no front, so {meanwhile} until the new server has loaded{_cut(active)}"
    if isinstance(found := _spare_place(new, batch, world), Blueprint):
        indices = format_ranges(gpu.index or 0 for gpu in found.assignment.gpus)
        # Where several start on shared cards, each one's card depends on their order.
        is_sure = not found.assignment.shared or sum(map(bool, batch.values())) == 1
        where = f", on GPU {indices}" if indices and is_sure else ""
        return f"the new server starts before the old one stops{where}; clients notice nothing"
    hold = format_duration(new.settings.front.hold)
    meanwhile = (
        "the other replicas serve meanwhile"
        if others
        else f"requests wait at the front for up to {hold}"
    )
    how = f"it is replaced in place, as {found}"
    if active and can_lend_gpus(world, active, new):
        how += ", and the old server sleeps until the new one has passed"
    return f"{how}; {meanwhile}{_cut(active or serving[0])}"


def _spare_place(new: Blueprint, batch: Batch, world: World) -> Blueprint | str:
    def blocks(claim: Claim) -> bool:
        return claim.slot != new.name or claim.kind not in (Kind.TARGET, Kind.WAY_BACK, Kind.BESIDE)

    others = [one.assignment for one in batch.values() if one and one.name != new.name]
    return spare.place_beside(world, new, blocks, [one for one in others if not one.on_demand])


def _cut(old: CopyView) -> str:
    limit = format_duration(old.current.settings.stop_timeout)
    return f", and an answer that takes longer than stop_timeout ({limit}) is cut"
