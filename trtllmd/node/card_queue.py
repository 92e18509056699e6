"""Whose turn it is to load on a shared card.

A server sizes its cache by how the card's free memory falls while it loads. So the rules are:
- A load begins only while no other copy on its cards is loading, waking, falling asleep or ending.
- A slot that has just crashed, or that a request waits for, goes first. Other loads give way to
  it, but each only so often.
- A load starts over if a neighbour ends, sleeps or wakes meanwhile, as its measure is then wrong.
  `decide` puts off what can wait.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from trtllmd.allocation.pool import label
from trtllmd.slot.copy import Copy, Role
from trtllmd.slot.machine import (
    CHANGES_MEMORY,
    PREPARING,
    SERVING,
    Blocked,
    Phase,
    RestartAsked,
    WaitsFor,
)

_MAX_RESTARTS = 3


class CardQueue:
    def __init__(self, is_asked_for: Callable[[str], bool]) -> None:
        """`is_asked_for` says whether a request waits for this on-demand slot."""
        self._is_asked_for = is_asked_for
        # By card, these copies wait for their turn there, or are changing its free memory.
        self._on: dict[str, dict[Copy, None]] = defaultdict(dict)
        self._cards: dict[Copy, frozenset[str]] = {}
        self._line: dict[Copy, None] = {}
        self._restarts = Counter[Copy]()

    def obstacle(self, copy: Copy) -> Blocked | None:
        """Puts a copy that is about to launch in line, and returns why it is not yet its turn."""
        assignment = copy.blueprint.assignment
        if not assignment.shared:
            return None
        self._line.setdefault(copy)
        self._index(copy)
        line = sorted(self._line, key=lambda one: not self._is_urgent(one))
        ahead = line[: line.index(copy)]
        for gpu in assignment.gpus:
            others = [one for one in self._on[gpu.uuid] if one is not copy]
            if first := next((one for one in others if _is_at_work(one) or one in ahead), None):
                self._review_soon(copy)
                reason = f"waiting for its turn on {label(gpu)}, after {first.name}"
                return Blocked(reason, WaitsFor.TIME)
        return None

    def leave(self, copy: Copy) -> list[Copy]:
        """Takes a copy that something else holds back out of the line. Returns those behind it."""
        self._line.pop(copy, None)
        return self.observe(copy)

    def observe(self, copy: Copy) -> list[Copy]:
        """Returns the copies whose turn it may now be."""
        if not (copy.current.assignment.shared or copy in self._cards):
            return []
        if copy.phase not in PREPARING or copy.held or copy.lifecycle.needs_operator:
            self._line.pop(copy, None)
        if copy.phase in SERVING or not copy.lifecycle.is_awake:
            self._restarts.pop(copy, None)
        before = [*self._neighbours(copy)]
        self._index(copy)
        self._review_soon(copy)
        return [one for one in (*before, *self._neighbours(copy)) if one in self._line]

    def keeps_card(self, copy: Copy) -> bool:
        """Says whether it is loading on a shared card, and would give way to no one."""
        is_firm = self._is_urgent(copy) or self._restarts[copy] >= _MAX_RESTARTS
        return copy in self._cards and copy.is_loading and is_firm

    def _is_urgent(self, copy: Copy) -> bool:
        if copy.role is not Role.ACTIVE:
            return False
        if copy.blueprint.settings.on_demand:
            return self._is_asked_for(copy.name)
        return copy.has_served and copy.lifecycle.failures <= 1

    def _index(self, copy: Copy) -> None:
        place = copy.held if _is_at_work(copy) else None
        # The end of a sleeper frees what it had left on the card.
        place = copy.current.assignment if place and copy.left else place
        place = copy.blueprint.assignment if copy in self._line else place
        for uuid in self._cards.pop(copy, ()):
            del self._on[uuid][copy]
        if place and place.shared and place.gpus:
            self._cards[copy] = place.gpu_ids
            for uuid in place.gpu_ids:
                self._on[uuid][copy] = None

    def _neighbours(self, copy: Copy) -> Iterator[Copy]:
        others = (one for uuid in self._cards.get(copy, ()) for one in self._on[uuid])
        return (one for one in others if one is not copy)

    def _review_soon(self, copy: Copy) -> None:
        """Schedules a review of the loads on the copy's cards.

        That waits for the next turn of the loop, as a copy may be in the middle of a step.
        """
        for one in (copy, *self._neighbours(copy)):
            if one.phase is Phase.LOADING:
                asyncio.get_running_loop().call_soon(self._review, one)

    def _review(self, loader: Copy) -> None:
        for other in self._neighbours(loader) if loader.phase is Phase.LOADING else ():
            if other.phase in CHANGES_MEMORY:
                reason = f"it loads again, as {other.name} has changed the free memory of its GPU"
            elif other in self._line and self._is_urgent(other) and not self.keeps_card(loader):
                reason = f"it loads again after {other.name}, which clients are waiting for"
            else:
                continue
            self._restarts[loader] += 1
            loader.feed(RestartAsked(reason))
            return


def _is_at_work(copy: Copy) -> bool:
    return copy.is_loading or copy.phase in CHANGES_MEMORY
