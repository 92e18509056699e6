"""A line of the table."""

import statistics
import time
from dataclasses import dataclass


@dataclass
class Row:
    measure: str
    ours: str
    against: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None

    def __str__(self):
        verdict = {True: "met", False: "MISSED", None: ""}[self.met]
        cells = self.measure, self.ours, self.against, self.ratio, self.target, verdict
        return f"| {' | '.join(cells)} |"


def ms(seconds):
    return f"{seconds * 1000:.0f} ms" if abs(seconds) >= 0.01 else f"{seconds * 1000:.1f} ms"


def versus(measure, ours, peer, theirs, limit=None, show=ms):
    ratio = ours / theirs
    target, met = ("", None) if limit is None else (f"≤ {limit}", ratio <= limit)
    return Row(measure, show(ours), f"{peer} {show(theirs)}", f"{ratio:.3g}", target, met)


def at_most(measure, ours, limit, show=ms):
    return Row(measure, show(ours), target=f"≤ {show(limit)}", met=ours <= limit)


def timed(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def medians(rounds, *trials):
    """The trials take turns, so that a slow spell of the machine hits them all."""
    results = [[trial() for trial in trials] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]
