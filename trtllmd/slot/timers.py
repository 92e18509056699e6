"""The two timers of a copy. Neither counts the time in which the machine was paused."""

import asyncio
import time
from collections.abc import Callable

from trtllmd.common.tasks import AwakeTimer
from trtllmd.config.settings import SlotSettings
from trtllmd.slot import machine
from trtllmd.slot.machine import Input, Lifecycle

_TICK = 1.0  # A tick that comes more than this late shows that the machine was paused.


class PhaseTimer:
    """Feeds `TimedOut` at a phase's deadline, and `Paused` if that deadline would kill a group."""

    def __init__(self, feed: Callable[[Input], None]) -> None:
        self._feed = feed
        self._handle: asyncio.TimerHandle | None = None

    def follow(self, lifecycle: Lifecycle, settings: SlotSettings) -> None:
        self.cancel()
        if (due := machine.deadline(lifecycle, settings)) is None:
            return
        if lifecycle.phase in machine.TIMED:
            self._schedule_tick(due)
        else:
            loop = asyncio.get_running_loop()
            self._handle = loop.call_later(due - time.monotonic(), self._feed, machine.TimedOut())

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()

    def _schedule_tick(self, due: float) -> None:
        now, loop = time.monotonic(), asyncio.get_running_loop()
        wake = min(due, now + _TICK)
        self._handle = loop.call_later(wake - now, self._tick, max(wake, now), due)

    def _tick(self, expected: float, due: float) -> None:
        if (late := time.monotonic() - expected) > _TICK:
            self._feed(machine.Paused(seconds=late + _TICK))
        elif expected >= due:
            self._feed(machine.TimedOut())
        else:
            self._schedule_tick(due)


class ProofTimer:
    """Says when a launch has served for so long that time alone decides its proof."""

    def __init__(self, on_time_up: Callable[[], None]) -> None:
        self.is_up = False
        self._on_time_up = on_time_up
        self._running: tuple[float, AwakeTimer] | None = None

    def allow(self, seconds: float | None) -> None:
        """Starts the timer, unless it runs with this limit already. None stops it."""
        if self._running and self._running[0] != seconds:
            self._running[1].cancel()
            self._running = None
        if seconds is not None and self._running is None:
            self._running = seconds, AwakeTimer(seconds, self._run_out)

    def note_launch(self) -> None:
        self.is_up = False

    def _run_out(self) -> None:
        self.is_up = True
        self._on_time_up()
