"""Asks a server to give up its GPU memory, and to take it back."""

import asyncio
from collections.abc import Iterable
from functools import partial

from trtllmd.common.tasks import first, sleep_awake
from trtllmd.common.text import printable, shorten
from trtllmd.common.units import format_duration
from trtllmd.runtimes.spec import Call, Sleep, SleepCalls
from trtllmd.slot.health.client import ServerClient
from trtllmd.slot.health.http import Reply, Timeout, until_sent

_MIN_TIMEOUT = 20.0
# The first sleep pins the host's memory, which an H200 was seen to do at 2 GiB a second.
_SLOWEST_SLEEP, _SLOWEST_WAKE = 2**28, 2**30
_POLL = 0.02


class SleepError(Exception):
    """A sleep or a wake has failed. The message is one clause, with no full stop."""


class ServerCalls:
    def __init__(self, client: ServerClient, sleep: Sleep, size: int) -> None:
        """`size` is how many bytes a call may have to move."""
        self._client, self._sleep, self._size = client, sleep, size

    async def release(self) -> SleepCalls | None:
        """Asks the server to release its GPU memory, and returns the way that it took.

        Returns None if it took none, which is no error if a checkpoint follows.
        """
        seconds = _MIN_TIMEOUT + self._size / _SLOWEST_SLEEP
        for way in self._sleep.ways:
            opening, *rest = way.sleep
            reply = await self._send(opening.path, seconds, opening.body)
            if self._sleep.by_driver and 400 <= (reply.status or 0) < 500:
                continue  # This release lacks the route, or has refused and changed nothing.
            self._check(opening.path, reply)
            await self._make(rest, seconds)
            if way.status and await first(self._await_ok(way.status), sleep_awake(seconds)):
                raise SleepError(f"{way.status} was not ready in {format_duration(seconds)}")
            return way
        return None

    async def take_back(self, calls: Iterable[tuple[str, str]]) -> None:
        await self._make(map(Call._make, calls), _MIN_TIMEOUT + self._size / _SLOWEST_WAKE)

    async def _make(self, calls: Iterable[Call], seconds: float) -> None:
        for call in calls:
            self._check(call.path, await self._send(call.path, seconds, call.body))

    async def _send(self, path: str, timeout: Timeout, body: str | None = None) -> Reply:
        ask = partial(self._client.ask, path, timeout, body)
        if key := self._sleep.key:
            reply = await until_sent(partial(ask, headers={"Authorization": f"Bearer {key}"}))
            if reply.status != 401:  # A release that ignores the key's variable wants its API key.
                return reply
        return await until_sent(ask)

    async def _await_ok(self, path: str) -> None:
        while True:
            reply = await self._send(path, asyncio.Future)
            if reply.status != 503:
                return self._check(path, reply)
            await asyncio.sleep(_POLL)

    def _check(self, path: str, reply: Reply) -> None:
        route = path.partition("?")[0]
        text = shorten(printable(" ".join(self._client.redact(reply.text[:4096]).split())), 160)
        if reply.timed_out:
            raise SleepError(f"{route} gave no answer in {format_duration(reply.seconds)}")
        if reply.status is None:
            raise SleepError(f"{route} can't be reached ({text})")
        if not reply.ok:
            raise SleepError(f"{route} answered {reply.status}" + (f": {text}" if text else ""))
