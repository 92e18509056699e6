"""An event loop whose clock jumps to the next timer whenever nothing else can happen."""

import asyncio
import contextlib
import queue
import selectors
import threading

from trtllmd.common import tasks, threads

_MAX_TURNS = 50_000


class VirtualLoop(asyncio.SelectorEventLoop):
    """Patch `time.monotonic` with its `time`. Work in threads takes no time at all."""

    def __init__(self):
        self._now, self._turns = 1000.0, 0
        self._ignored = set(threading.enumerate())
        super().__init__(_Selector(self._wait))

    def time(self):
        return self._now

    def pause(self, seconds):
        """Nothing runs for so long, as when the machine is suspended."""
        self._now += seconds

    def hang_until(self, event):
        """For a thread that stands for a call on a dead mount: time goes on without it.

        The test must have called `use_threads`.
        """
        self._ignored.add(threading.current_thread())
        event.wait()

    def _write_to_self(self):
        """This loop never blocks, so a thread that adds a callback need not wake it."""

    def _wait(self, timeout, poll):
        while working := set(threading.enumerate()) - self._ignored:
            with contextlib.suppress(RuntimeError):  # another thread is only starting it
                working.pop().join(0.001)
        # The loop's own wake-up socket is always registered.
        ready = poll() if len(self._selector.get_map()) > 1 else []
        if not (ready or self._ready):
            assert timeout is not None, "everything waits, and no timer is set"
            self._now += timeout
        self._turns = self._turns + 1 if ready or self._ready else 0
        assert self._turns < _MAX_TURNS, "something spins, and so the clock stands still"
        return ready


def use_threads(monkeypatch):
    """Blocking calls leave the loop again. No thread lingers, since the clock waits for each."""
    monkeypatch.setattr(tasks, "run_in_thread", threads.run_in_thread)
    monkeypatch.setattr(threads, "_LINGER", 0)
    # On Python 3.10, a SimpleQueue may wait for ever if its timeout is 0.
    monkeypatch.setattr(threads, "SimpleQueue", queue.Queue)


class _Selector(selectors.DefaultSelector):
    def __init__(self, wait):
        super().__init__()
        self._wait = wait

    def select(self, timeout=None):
        return self._wait(timeout, lambda: selectors.DefaultSelector.select(self, 0))
