"""Gives each slot its GPUs, by the best of a few tries that spare more or fewer cards."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

from trtllmd.allocation.assignment import Assignment
from trtllmd.allocation.placer import Placement, Placer, is_as_before
from trtllmd.allocation.pool import Pool
from trtllmd.allocation.request import Request
from trtllmd.common.errors import Severity

SPREAD = "the slots that share cards are spread over too many; restart them to pack them again"


def place_gpus(
    requests: Sequence[Request],
    pool: Pool,
    previous: Mapping[str, Assignment],
    relocate: Collection[str],
    avoided: Sequence[frozenset[str]] = (),
    lenders: Collection[str] = (),
) -> dict[str, Placement]:
    """Returns each slot's GPUs. Of two equal requests, the one that comes first wins.

    A slot that asks for a number of GPUs gets none of the `avoided` sets if that can be helped; the
    largest set comes first. An on-demand slot may stay on the GPUs of one of the `lenders`.
    Slots on shared cards stay where they are, unless they start anew and another slot lacks room.
    """
    place = partial(_place, requests, pool, relocate=relocate, avoided=avoided, lenders=lenders)
    placed = place(previous)
    sharers = [one for one in requests if one.shared and isinstance(one.gpus, int)]
    could_move = (one for one in requests if isinstance(one.gpus, int))
    lacks_room = _misfits(placed) or any(placed[one.name].unplaced for one in could_move)
    if not (sharers and lacks_room):
        return placed
    always = [one for one in requests if not one.on_demand]

    def without(leaving: Iterable[Request]) -> dict[str, Assignment]:
        names = {one.name for one in leaving if not one.on_demand}
        return {name: one for name, one in previous.items() if name not in names}

    def cost(plan: Mapping[str, Placement]) -> tuple[int, int, int]:
        cards = {gpu for one in always for gpu in plan[one.name].gpus}
        return len(_misfits(plan)), sum(bool(one.unplaced) for one in plan.values()), len(cards)

    movable = (one for one in sharers if one.name in relocate or not is_as_before(one, previous))
    placed = min(placed, place(without(movable)), key=cost)
    # A crash or a cordon can spread them over an on-demand slot's room. No edit has done that, so
    # it must not refuse a reload or a boot.
    misfits = _misfits(placed)
    sleepers = [one for one in requests if one.on_demand and one.name in misfits]
    is_unedited = all(
        is_as_before(one, previous) and previous[one.name].pool_rule == pool.rule
        for one in (*always, *sleepers)
    )
    if len(sleepers) == len(misfits) > 0 and is_unedited and not _misfits(place(without(sharers))):
        placed |= {name: Placement(previous[name].gpus, SPREAD) for name in misfits}
    return placed


def _misfits(placed: Mapping[str, Placement]) -> list[str]:
    return [name for name, one in placed.items() if one.severity is Severity.ERROR]


def _place(
    requests: Sequence[Request],
    pool: Pool,
    previous: Mapping[str, Assignment],
    *,
    relocate: Collection[str],
    avoided: Sequence[frozenset[str]],
    lenders: Collection[str],
) -> dict[str, Placement]:
    always = [request for request in requests if not request.on_demand]
    on_demand = [request for request in requests if request.on_demand]
    # If it can be helped, an always-on slot takes no GPU that an on-demand one names or is on.
    theirs = {gpu for one in on_demand if one.name in previous for gpu in previous[one.name].gpus}
    named = (name for one in on_demand if isinstance(one.gpus, tuple) for name in one.gpus)
    pinned = frozenset(filter(None, map(pool.find, named)))
    tries = []
    tiers = [frozenset(filter(None, map(pool.find, one))) for one in (*avoided, ())]
    preferred = [pinned | theirs | tiers[0], *(pinned | tier for tier in tiers), *tiers[-2:]]
    # Where it does share a card with them, it leaves the room that those pinned there need.
    sized = [one for one in on_demand if one.memory and isinstance(one.gpus, tuple)]
    ways = [(spared, sized) for spared in dict.fromkeys(preferred)]
    ways += [(spared, []) for spared in tiers[-2:] if sized]
    for spared, sleepers in ways:
        placer = Placer(pool, previous)
        placed = placer.place(always, set(relocate), spared, sleepers)
        tries.append((sum(bool(one.unplaced) for one in placed.values()), placer, placed))
        if not tries[-1][0]:
            break
    _, placer, placed = min(tries, key=lambda one: one[0])
    lent = [request for request in always if request.name in lenders]
    return placed | {
        request.name: placer.place_on_demand(request, set(relocate), lent) for request in on_demand
    }
