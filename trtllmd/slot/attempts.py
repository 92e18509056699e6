"""How a slot's attempts to build a standby are going. No I/O."""

import math
from dataclasses import dataclass

_BACKOFF, _BACKOFF_MAX = 30.0, 3600.0


@dataclass
class Attempts:
    """This is not stored. Each new server begins with none, unless a sleep ended the last one."""

    is_under_way: bool = False
    is_wished: bool = False  # An operator has asked for one now, even if requests must wait.
    setbacks: int = 0
    last_setback: float = 0.0
    last_failed_sleep: float = -math.inf  # This is when the serving copy could not stand aside.
    has_cost_server: bool = False  # The serving copy ended in its sleep, and none has served since.
    reason: str = ""  # This is why the last attempt ended, or the last standby was lost.

    @property
    def not_before(self) -> float:
        """Returns when the next attempt may begin. The first setback costs no wait."""
        wait = _BACKOFF * (2.0 ** min(self.setbacks - 1, 20) - 1)
        return self.last_setback + min(wait, _BACKOFF_MAX) if self.setbacks else 0.0

    def wish(self) -> None:
        self.is_wished = True

    def note_begun(self) -> None:
        self.is_under_way = True

    def note_success(self) -> None:
        """Ends an attempt. The setbacks stay, or a standby that never lasts is built for ever."""
        self.is_under_way = self.is_wished = False
        self.reason = ""

    def note_setback(self, reason: str, now: float) -> None:
        is_recent = now - self.not_before < _BACKOFF_MAX
        self.setbacks = self.setbacks + 1 if is_recent else 1
        self.is_under_way = self.is_wished = False
        self.last_setback, self.reason = now, reason

    def note_failed_sleep(self, reason: str, now: float) -> None:
        self.last_failed_sleep = now
        self.note_setback(reason, now)

    def note_lost_server(self, now: float) -> None:
        self.has_cost_server = True
        self.note_setback("the last server ended while it was asleep", now)

    def note_serving(self) -> None:
        self.has_cost_server = False

    def for_next_server(self) -> "Attempts":
        """Returns what the next server begins with: these setbacks, if a sleep ended the last one.

        Otherwise a server that never survives its sleep would be lost after every quiet spell.
        """
        return self if self.has_cost_server else Attempts()

    def note_cause(self, reason: str) -> None:
        """Replaces the last setback's reason with the diagnosis, which comes a little later."""
        self.reason = reason
