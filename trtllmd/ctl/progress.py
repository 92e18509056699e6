"""A line on the terminal that says what a long command is waiting for."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from trtllmd.common.terminal import is_terminal, show, terminal_width
from trtllmd.common.text import printable, shorten
from trtllmd.ctl.client import Client, Json, target
from trtllmd.ctl.errors import CommandError
from trtllmd.ctl.status_table import other_copies, situation

if TYPE_CHECKING:
    from trtllmd.api.answers import SlotJson

_ERASE = "\r\x1b[K"
_SETTLED = ("ready", "sleeping", "stopped", "failed")


def post_with_progress(
    client: Client, path: str, body: Json, slots: Sequence[str], timeout: float | None = None
) -> Any:
    if not is_terminal(sys.stderr):
        return client.post(path, body, timeout=timeout, idle=None)

    def draw() -> None:
        with suppress(CommandError):  # The command's own connection reports what is wrong.
            status = client.get(target("/v1/status", slot=list(slots)), timeout=1)
            width = terminal_width(sys.stderr)
            line = "; ".join(status["daemon"]["pulls"]) or summary(status["slots"])
            _write(shorten(printable(line), max(width - 1, 10)))

    try:
        return client.post(path, body, timeout=timeout, idle=draw)
    except KeyboardInterrupt:
        show([f"{_ERASE}No longer waiting; the daemon carries on."], sys.stderr)
        raise
    finally:
        _write("")


def summary(slots: list[SlotJson]) -> str:
    for slot in slots:
        if copies := other_copies(slot):
            return f"{slot['name']}: {copies[0]}"
    busy = [slot for slot in slots if slot["state"] not in _SETTLED]
    if not busy:
        return "waiting for the daemon"
    # A slot that is queued has less to tell than the one it is queued behind.
    slot = min(busy, key=lambda slot: slot["state"] == "waiting")
    count = f"[{len(slots) - len(busy)}/{len(slots)}] " if len(slots) > 1 else ""
    return f"{count}{slot['name']} {slot['state']}: {situation(slot)}"


def _write(text: str) -> None:
    sys.stderr.write(_ERASE + text)
    sys.stderr.flush()
