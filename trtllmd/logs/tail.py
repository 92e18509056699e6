"""The last lines of a launch."""

from collections import deque
from collections.abc import Iterator

from trtllmd.logs.lines import LONGEST_LINE, Line, LineParser
from trtllmd.logs.reader import Position, before, chunks, end_of, line_start

_FIRST_WINDOW = 64 * 1024
# How far back to look for a quiet rank's lines.
_WIDEST_WINDOW = 16 * 1024 * 1024
_MOST_LINES = 100_000


def tail(
    folder: str, launch: int, count: int, rank: int | None = None, *, finished_only: bool = False
) -> tuple[list[Line], Position]:
    """Up to `count` lines, of one rank or of all, and the position to follow on from."""
    end = end_of(folder, launch)
    if finished_only:
        end = line_start(folder, end, LONGEST_LINE)
    window = _FIRST_WINDOW
    while True:
        start = before(folder, end, window)
        kept: deque[Line] = deque(maxlen=max(0, min(count, _MOST_LINES)))
        seen = 0
        for line in lines_between(folder, start, end, cut=start.offset > 0):
            seen += 1
            if rank is None or line.rank == rank:
                kept.append(line)
        whole = start == (launch, 0, 0)
        if whole or len(kept) == kept.maxlen or window >= _WIDEST_WINDOW or seen >= _MOST_LINES:
            return list(kept), end
        window *= 4


def lines_between(folder: str, start: Position, end: Position, *, cut: bool) -> Iterator[Line]:
    """If `start` may `cut` a line, the first one is left out."""
    parser = LineParser()
    for chunk in chunks(folder, start, end):
        lines = parser.feed(chunk)
        yield from lines[cut:]
        cut = cut and not lines
    yield from parser.flush()
