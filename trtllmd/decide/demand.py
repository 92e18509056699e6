"""Tracks what clients and operators want of a slot that may sleep, and since when."""

import math
from dataclasses import dataclass

from trtllmd.config.settings import FrontSettings
from trtllmd.front.routes import Counts
from trtllmd.slot.machine import ASLEEP, SERVING, Lifecycle, Phase

# A slot that is closed, so that it can empty and sleep, lets new requests wait this long at first.
# The time doubles at each try, so that one long stream costs others little, and steady traffic
# still lets the slot empty.
_FIRST_TRY_TO_EMPTY = 10.0


@dataclass
class Demand:
    """This is not stored. A new daemon takes each slot to be busy, which keeps it awake."""

    last_active: float  # This is when the slot last had work, or was asked for.
    is_busy: bool = True
    work: int = 0  # This is its front's last count of requests that are not passive.
    waiting: int = 0
    asked_since: float | None = None
    # These two say that an operator has run `wake` or `sleep`, and that has yet to come true.
    wake_wished: bool = False
    sleep_wished: bool = False
    is_test: bool = False  # It was woken only to try a new version, and no one has asked since.
    serving_since: float | None = None
    closed_since: float | None = None  # Its front has sent it nothing new since then.
    tries_to_empty: int = 0  # This counts how often it had to open again before it was empty.

    def note_wish(self, *, awake: bool) -> None:
        self.wake_wished, self.sleep_wished = awake, not awake
        self.is_test = False

    def note_wake(self, *, is_test: bool) -> None:
        self.is_test = is_test

    def forget_wish(self) -> None:
        self.wake_wished = self.sleep_wished = False

    def go_to_the_back(self) -> None:
        """Puts the slot behind all others that wait for GPUs."""
        self.asked_since = None

    def note_counts(self, counts: Counts | None, now: float) -> None:
        """Takes in the front's counts, in which health checks and their like are no work.

        If the front could not be asked, `counts` is None and the slot is taken to be busy.
        """
        self.is_busy = counts is None or bool(
            counts.waiting or counts.working or counts.work != self.work
        )
        if self.is_busy:
            self.last_active = now
        if counts:
            self.is_test &= not self.is_busy
            self.work, self.waiting = counts.work, counts.waiting

    def note_state(self, lifecycle: Lifecycle, is_routed: bool, now: float) -> None:
        """Takes in the slot's state. `is_routed` says that its front may send it requests."""
        phase = lifecycle.phase
        if self.wake_wished:  # It counts as work, or the slot would be idle as soon as it is up.
            self.last_active = now
        self.wake_wished &= lifecycle.wanted and phase not in (*SERVING, Phase.FAILED)
        self.sleep_wished &= lifecycle.wanted and phase not in (*ASLEEP, Phase.FAILED)
        is_asked = (self.waiting or self.wake_wished) and not lifecycle.needs_operator
        self.asked_since = (self.asked_since or now) if is_asked else None
        if not is_routed:
            self.serving_since, self.tries_to_empty = None, 0
        elif self.serving_since is None:
            self.serving_since = self.last_active = now

    def note_closed(self, is_closed: bool, front: FrontSettings, now: float) -> None:
        if not is_closed and now >= self.opens_at(front):
            self.tries_to_empty += 1
        self.closed_since = (self.closed_since or now) if is_closed else None

    def opens_at(self, front: FrontSettings) -> float:
        """Returns when a closed slot must take its waiting requests, even if it has not emptied."""
        if self.closed_since is None or self.asked_since is None:
            return math.inf
        limit = min(_FIRST_TRY_TO_EMPTY * 2 ** min(self.tries_to_empty, 20), front.hold / 2)
        return max(self.asked_since, self.closed_since) + limit
