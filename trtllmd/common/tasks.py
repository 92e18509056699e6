"""asyncio helpers."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from trtllmd.common.shortage import SHORTAGES, WHILE_SHORT, is_short
from trtllmd.common.threads import run_in_thread

T = TypeVar("T")


def in_thread(call: Callable[..., T], *args: Any, **kwargs: Any) -> "asyncio.Future[T]":
    """Runs a call in a thread. Unlike with asyncio.to_thread, a stuck one delays nothing else."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def deliver(setter: Callable[[Any], None], outcome: object) -> None:
        if not future.done():
            setter(outcome)

    def work() -> None:
        outcome: tuple[Callable[[Any], None], object]
        try:
            outcome = future.set_result, call(*args, **kwargs)
        except Exception as error:
            outcome = future.set_exception, error
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(deliver, *outcome)

    run_in_thread(work)
    return future


async def despite_shortages(call: Callable[..., T], *args: Any) -> T:
    """Runs a call in a thread, again and again for as long as it lacks descriptors or memory."""
    while True:
        try:
            return await in_thread(call, *args)
        except OSError as error:
            if error.errno not in SHORTAGES:
                raise
        await asyncio.sleep(WHILE_SHORT)


async def outside_shortages(work: Callable[[], Awaitable[T]]) -> T:
    """Does the work until it has run with no shortage. It suits work that hides such errors."""
    while True:
        was_short = is_short()
        result = await work()
        if not (was_short or is_short()):
            return result
        await asyncio.sleep(WHILE_SHORT)


async def first(*waits: Awaitable[object], timeout: float | None = None) -> int | None:
    """Returns the index of the first to finish, or None at the timeout. It cancels the rest."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    never = asyncio.get_running_loop().create_future()  # asyncio refuses to wait for nothing
    try:
        await asyncio.wait([*tasks, never], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        for position, task in enumerate(tasks):
            if task.done():
                task.result()
                return position
        return None
    finally:
        for task in tasks:
            task.cancel()


async def within(wait: Awaitable[T], timeout: float) -> T:
    """Returns the result, or raises asyncio.TimeoutError. A pause of the machine does not count.

    `asyncio.wait_for` would count it, and before Python 3.12 can swallow a cancellation.
    """
    task = asyncio.ensure_future(wait)
    if await first(task, sleep_awake(timeout)) != 0:
        raise asyncio.TimeoutError
    return task.result()


async def readable(descriptor: int) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(descriptor)


class AwakeTimer:
    """A timer that counts in slices, so that a pause of the machine uses up only one slice."""

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self._left, self._slice, self._callback = seconds, min(seconds / 8, 1.0), callback
        self._schedule()

    def cancel(self) -> None:
        self._handle.cancel()

    def _schedule(self) -> None:
        step = min(self._left, self._slice)
        self._left -= step
        then = self._schedule if self._left > 1e-6 else self._callback
        self._handle = asyncio.get_running_loop().call_later(step, then)


async def sleep_awake(seconds: float) -> None:
    """Sleeps without counting a pause of the machine. Use it where a false timeout does harm."""
    over = asyncio.Event()
    timer = AwakeTimer(seconds, over.set)
    try:
        await over.wait()
    finally:
        timer.cancel()


def until_beat(interval: float) -> float:
    """Returns the wait until the next multiple of `interval`, so that timers fire together."""
    wait = interval - time.monotonic() % interval
    return wait if wait > interval / 4 else wait + interval


class Pulse:
    """Wakes whoever waits for something to change."""

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def fire(self) -> None:
        for waiter in self._waiters:
            settle(waiter)

    async def wait(self, timeout: float | None = None) -> None:
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        timer = None if timeout is None else loop.call_later(timeout, settle, waiter)
        self._waiters.add(waiter)
        try:
            await waiter
        finally:
            self._waiters.discard(waiter)
            if timer:
                timer.cancel()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()


def settle(waiter: "asyncio.Future[None]") -> None:
    if not waiter.done():
        waiter.set_result(None)
