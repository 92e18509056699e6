"""Who sleeps, and who wakes where: a pure function of the on-demand slots and the time.

The rules:
- Those that are asked for go in the order of asking. Each claims the GPUs that it can have
  soonest, and no later one may take those. So none starves.
- A free GPU comes first; then that of the slot that has been idle longest; then that of the busy
  slot that has been awake longest. None must leave before its `stays_until`.
- On a shared card, only as many leave as must. Of the cards with room, the fullest comes first.
- A slot wakes only on GPUs that are free now.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from trtllmd.allocation.assignment import USUAL_MEMORY
from trtllmd.allocation.packing import fewest

# It picks that many of the given GPUs, and prefers those that are best connected.
Choose = Callable[[Sequence[str], int], Sequence[str]]


@dataclass(frozen=True)
class Contender:
    """A slot that holds or wants GPUs of the pool."""

    name: str
    need: int
    holds: frozenset[str] = frozenset()
    home: tuple[str, ...] = ()  # the GPUs that it had last
    is_pinned: bool = False  # It may wake only at home.
    has_checkpoint: bool = False  # It loses the checkpoint if it wakes anywhere but at home.
    memory: int | None = None  # These are its bytes on each GPU. None is the whole card.
    shuns: frozenset[str] = frozenset()  # It does not wake on these GPUs.
    # These two apply while it is asleep.
    asked_since: float | None = None
    is_extra: bool = False  # A further replica takes only what is free.
    # These apply while it is awake.
    is_awake: bool = False
    is_leaving: bool = False  # It takes no new request.
    stays_until: float = math.inf
    idle_since: float | None = None  # This is None while it is busy.
    idle_limit: float = math.inf


class Card(NamedTuple):
    capacity: int = USUAL_MEMORY
    taken: int = 0  # Always-on slots have so much of it.


class Cause(Enum):
    NO_GPU = auto()  # Only an operator can help.
    QUEUE = auto()  # Others asked first.
    STAYING = auto()  # Others have not yet had their turn.
    EMPTYING = auto()  # Others are making room.


@dataclass(frozen=True)
class Wait:
    cause: Cause
    others: tuple[str, ...] = ()

    def __str__(self) -> str:
        others = ", ".join(self.others)
        return {
            Cause.NO_GPU: "a usable GPU"
            + (f", as {others} has moved to its own" if others else ""),
            Cause.QUEUE: f"its turn, after {others}",
            Cause.STAYING: f"{others} to have had its turn",
            Cause.EMPTYING: f"{others} to make room",
        }[self.cause]


@dataclass
class Turns:
    sleep: dict[str, str] = field(default_factory=dict)  # slot: why it sleeps
    # slot: the GPUs that it wakes on
    wake: dict[str, tuple[str, ...]] = field(default_factory=dict)
    waits: dict[str, Wait] = field(default_factory=dict)  # slot: what it waits for


class _Cost(IntEnum):
    FREE = 0
    LEAVING = 1
    IDLE = 2
    BUSY = 3
    STAYING = 4


def _first(gpus: Sequence[str], count: int) -> Sequence[str]:
    return gpus[:count]


def take_turns(
    contenders: Collection[Contender],
    pool: Sequence[str],
    now: float,
    choose: Choose = _first,
    cards: Mapping[str, Card] = {},
) -> Turns:
    turns = Turns()
    for slot in contenders:
        is_over = slot.idle_since is not None and now - slot.idle_since >= slot.idle_limit
        if slot.is_awake and is_over and now >= slot.stays_until:
            turns.sleep[slot.name] = "it was idle"
    asking = [one for one in contenders if one.asked_since is not None and not one.is_awake]
    holders: dict[str, list[Contender]] = {gpu: [] for gpu in pool}
    for slot in sorted(contenders, key=lambda one: _cost(one, now)) if asking else ():
        for gpu in slot.holds & holders.keys():
            holders[gpu].append(slot)
    claimed: dict[str, list[Contender]] = {gpu: [] for gpu in pool}

    def offers_to(slot: Contender, claims: Mapping[str, list[Contender]]) -> dict[str, _Offer]:
        offers = {}
        for gpu in (gpu for gpu in pool if gpu not in slot.shuns):
            ahead = claims.get(gpu, [])
            offer = _offer(slot, cards.get(gpu, Card()), ahead, holders[gpu], now)
            # Only the first slot that waits for a card may have others put to sleep for it.
            if offer and not (offer.leavers and any(one.name in turns.waits for one in ahead)):
                offers[gpu] = offer
        return offers

    for slot in sorted(asking, key=lambda one: (one.is_extra, one.asked_since, one.name)):
        offers = offers_to(slot, claimed)
        gpus = _pick(slot, offers, choose)
        in_the_way = [*dict.fromkeys(one for gpu in gpus or () for one in offers[gpu].leavers)]
        if slot.is_extra and (gpus is None or in_the_way):
            continue
        if gpus is None:
            has_hope = _pick(slot, offers_to(slot, {}), choose)
            ahead = dict.fromkeys(one.name for some in claimed.values() for one in some if has_hope)
            turns.waits[slot.name] = Wait(Cause.QUEUE if ahead else Cause.NO_GPU, tuple(ahead))
            continue
        for gpu in gpus:
            claimed[gpu].append(slot)
        if staying := [one.name for one in in_the_way if _cost(one, now)[0] is _Cost.STAYING]:
            turns.waits[slot.name] = Wait(Cause.STAYING, tuple(staying))
        elif in_the_way:
            turns.waits[slot.name] = Wait(Cause.EMPTYING, tuple(one.name for one in in_the_way))
            turns.sleep |= {
                o.name: f"it made room for {slot.name}" for o in in_the_way if o.is_awake
            }
        else:
            turns.wake[slot.name] = gpus
    return turns


class _Offer(NamedTuple):
    cost: tuple[_Cost, float]
    leavers: list[Contender]


def _offer(
    slot: Contender, card: Card, ahead: list[Contender], holders: list[Contender], now: float
) -> _Offer | None:
    """Returns who would have to leave this card for the slot. The cheapest holders come first."""

    def spare(leavers: list[Contender]) -> int:
        staying = (one for one in holders if not any(one is other for other in leavers))
        used = sum(one.memory or card.capacity for one in (slot, *ahead, *staying))
        return card.capacity - card.taken - used

    if (leavers := fewest(holders, lambda some: spare(some) >= 0)) is None:
        return None
    if leavers:
        return _Offer(_cost(leavers[-1], now), leavers)
    return _Offer((_Cost.FREE, spare([]) / card.capacity), [])


def _cost(holder: Contender, now: float) -> tuple[_Cost, float]:
    if holder.is_leaving:
        return _Cost.LEAVING, 0
    if now < holder.stays_until:
        return _Cost.STAYING, holder.stays_until
    if holder.idle_since is None:
        return _Cost.BUSY, holder.stays_until
    return _Cost.IDLE, holder.idle_since


def _pick(slot: Contender, offers: dict[str, _Offer], choose: Choose) -> tuple[str, ...] | None:
    costs = {gpu: offer.cost for gpu, offer in offers.items()}
    has_home = len(slot.home) == slot.need and costs.keys() >= set(slot.home)
    if slot.is_pinned or not slot.need:
        return slot.home if has_home else None
    if len(costs) < slot.need:
        return None
    dearest = sorted(costs.values())[slot.need - 1]
    if has_home:
        at_home = max(costs[gpu] for gpu in slot.home)
        # A checkpoint is worth a wait, but not turns with a busy slot while a GPU stands free.
        is_worth_it = at_home[0] <= _Cost.IDLE or dearest[0] is not _Cost.FREE
        if at_home <= dearest or (slot.has_checkpoint and is_worth_it):
            return slot.home
    # The cheaper ones are all taken, or a slot could be put to sleep beside a free GPU.
    cheaper = [gpu for gpu, cost in costs.items() if cost < dearest]
    equal = [gpu for gpu, cost in costs.items() if cost == dearest]
    return (*cheaper, *choose(equal, slot.need - len(cheaper)))
