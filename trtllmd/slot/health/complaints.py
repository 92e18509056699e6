"""Collects what is wrong with a serving launch, and tells its state machine the oldest of it."""

import time
from collections.abc import Callable

from trtllmd.slot.machine import Answered, Faltered, Input


class Complaints:
    def __init__(self, feed: Callable[[Input], None]) -> None:
        self._feed = feed
        self.by_source: dict[str, str] = {}
        self.since: float | None = None

    def note(self, source: str, complaint: str | None) -> None:
        """Takes this source's complaint, or with None, withdraws it."""
        if complaint:
            self.by_source[source] = complaint
            self.since = self.since or time.monotonic()
        else:
            self.by_source.pop(source, None)
        if self.by_source:
            self._feed(Faltered(next(iter(self.by_source.values()))))
        else:
            self.since = None
            self._feed(Answered())

    def replace_all(self, source: str, complaint: str) -> None:
        """Takes a complaint that explains all the others, and so is the reason to show."""
        self.by_source.clear()
        self.note(source, complaint)
