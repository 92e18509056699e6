"""`status --watch`. It outlasts a restart of the daemon, and ends with Ctrl-C."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trtllmd.common.terminal import is_terminal, show
from trtllmd.ctl.client import Client
from trtllmd.ctl.errors import CommandError
from trtllmd.ctl.output import clock, wants_colour, wrap
from trtllmd.ctl.status_table import render

if TYPE_CHECKING:
    from trtllmd.api.answers import SlotJson, StatusJson

_INTERVAL = 1.0
_USUAL_HEIGHT = 24
_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"
_LINE_UP, _ERASE_BELOW = "\x1b[A", "\x1b[J"


def watch(client: Client, path: str, first: StatusJson, *, as_json: bool) -> None:
    statuses = _poll(client, path, first)
    if not as_json and is_terminal(sys.stdout):
        _live(statuses)
        return
    shown = None
    for status in statuses:
        if as_json:
            show([json.dumps({"error": status} if isinstance(status, str) else status)])
        elif (gist := _gist(status)) != shown:
            show([clock(time.time()), *_screen(status), ""])
            shown = gist


def _poll(client: Client, path: str, first: StatusJson) -> Iterator[StatusJson | str]:
    """Yields the status every second, or a text that says why there is none just now."""
    status: StatusJson | str = first
    while True:
        yield status
        time.sleep(_INTERVAL)
        try:
            status = client.get(path)
        except CommandError as error:
            status = str(error)


def _live(statuses: Iterator[StatusJson | str]) -> None:
    """Draws each status over the one before, and leaves the last on the screen."""
    drawn = 0
    try:
        _write(_HIDE_CURSOR)
        for status in statuses:
            lines = _cropped(_screen(status))
            text = "".join(f"{line}\n" for line in lines)
            # A line that wrapped would take more rows than we go up by.
            _write(f"\r{_LINE_UP * drawn}{_ERASE_BELOW}{_WRAP_OFF}{text}{_WRAP_ON}")
            drawn = len(lines)
    finally:
        _write(_SHOW_CURSOR)


def _cropped(lines: list[str]) -> list[str]:
    """Keeps the lines that fit on the terminal, since those that scroll off can't be redrawn."""
    height = os.get_terminal_size(sys.stdout.fileno()).lines or _USUAL_HEIGHT
    rows = max(height - 1, 1)  # The cursor needs the last row.
    if len(lines) <= rows:
        return lines
    return [*lines[: rows - 1], f"... and {len(lines) - rows + 1} more lines"]


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


def _screen(status: StatusJson | str) -> list[str]:
    return wrap(status, "") if isinstance(status, str) else render(status, colour=wants_colour())


def _gist(status: StatusJson | str) -> list[str]:
    """Returns the screen without its clocks, so that a pipe gets a new table only on a change."""
    if isinstance(status, str):
        return _screen(status)
    slots: list[SlotJson] = [
        {**slot, "uptime": None, "loading_seconds": None, "load": None, "next_try": None}
        for slot in status["slots"]
    ]
    return _screen({**status, "slots": slots})
