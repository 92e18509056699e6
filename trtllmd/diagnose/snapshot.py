"""What each process of a hung group was doing, kept as evidence before it is killed.

Reads only `stat` and `wchan`. Files like `cmdline` and `environ` need the process's memory lock,
which one that is stuck in a driver may hold for ever.
"""

import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trtllmd.common.text import plural, printable

_SAMPLE_SECONDS = 0.1
_MOST_PROCESSES = 64
_STATES = {
    "R": "running",
    "S": "sleeping",
    "D": "stuck in the kernel",
    "T": "stopped",
    "t": "stopped by a debugger",
    "Z": "zombie",
}


class _Stat(NamedTuple):
    name: str
    state: str
    ticks: int
    threads: int


def snapshot(pids: Sequence[int], ranks: Mapping[int, int]) -> list[str]:
    """One line a process, the ranks first."""
    ordered = sorted(pids, key=lambda pid: (pid not in ranks, ranks.get(pid, 0)))
    began = time.monotonic()
    earlier = {pid: _stat(pid) for pid in ordered[:_MOST_PROCESSES]}
    time.sleep(_SAMPLE_SECONDS)
    ticks_passed = (time.monotonic() - began) * os.sysconf("SC_CLK_TCK")
    lines = []
    for pid, first in earlier.items():
        who = f"rank {ranks[pid]}, pid {pid}" if pid in ranks else f"pid {pid}"
        if first is None or (now := _stat(pid)) is None:
            lines.append(f"{who}: gone")
            continue
        channel = _read(pid, "wchan")
        where = f" in {channel}" if channel not in ("", "0") else ""
        cpu = (now.ticks - first.ticks) / ticks_passed
        lines.append(
            f"{who} ({printable(now.name)}): {_STATES.get(now.state, now.state)}{where}, "
            f"CPU {cpu:.0%}, {plural(now.threads, 'thread')}"
        )
    if len(ordered) > _MOST_PROCESSES:
        lines.append(f"and {len(ordered) - _MOST_PROCESSES} more")
    return lines


def _stat(pid: int) -> _Stat | None:
    # The name is in parentheses and may hold any character. Fields are numbered in proc(5).
    head, _, rest = _read(pid, "stat").rpartition(") ")
    if not head:
        return None
    field = dict(enumerate(rest.split(), 3))
    return _Stat(head.partition("(")[2], field[3], int(field[14]) + int(field[15]), int(field[20]))


def _read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
