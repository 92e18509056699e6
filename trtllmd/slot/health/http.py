"""Single HTTP requests to a server."""

import asyncio
import errno
import os
import re
import socket
import struct
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection

from trtllmd.common.net import host_and_port
from trtllmd.common.shortage import SHORTAGES, WHILE_SHORT
from trtllmd.common.tasks import first, settle, sleep_awake

# A timeout is a number of seconds, or a function whose result is awaited until time is up.
Timeout = float | Callable[[], Awaitable[object]]
_MAX_REPLY = 4 * 2**20
_MAX_HEAD = 64 * 1024  # This includes any interim replies, such as 100 Continue.
_FINAL_STATUS = re.compile(rb"(?:^|\n)HTTP/\d\.\d [2-9]")
_MAX_KEPT = 256 * 1024
_MAX_STREAM = 20.0
# The daemon's own shortages say nothing about the server.
_OUR_TROUBLE = (*SHORTAGES, errno.EADDRNOTAVAIL)


@dataclass(frozen=True)
class Reply:
    seconds: float
    status: int | None = None
    text: str = ""  # the body, or why there is none
    timed_out: bool = False  # With a status, this means that the reply began and did not end.
    our_fault: bool = False
    spared: bool = False  # The request was not sent, because it would have harmed the server.

    @property
    def ok(self) -> bool:
        return self.status is not None and 200 <= self.status < 300


@dataclass(frozen=True)
class Target:
    host: str
    port: int
    headers: Mapping[str, str] = field(default_factory=dict)
    reset: bool = False  # end the connection so that it leaves no TIME_WAIT


class _Body:
    """What is worth keeping of a reply, however much of it there is."""

    def __init__(self, expect: str, series: Collection[str]) -> None:
        self.size, self.has_expected = 0, False
        self._expect, self._kept, self._last = expect.encode(), bytearray(), b""
        names = b"|".join(re.escape(name.encode()) for name in series)
        self._line = re.compile(rb"\n(?:%b)[ \t{][^\n]{0,2000}(?=\n)" % names) if series else None

    def add(self, data: bytes) -> None:
        self.size += len(data)
        joined = self._last + data
        if self._line:
            self._last = joined[joined.rfind(b"\n") + 1 :][:4096]
            data = b"".join(self._line.findall(b"\n" + joined))
        else:
            self._last = joined[-len(self._expect) :] if self._expect else b""
        self.has_expected |= self._expect in joined
        self._kept += data[: _MAX_KEPT - len(self._kept)]

    def text(self) -> str:
        if self._line:
            self.add(b"\n")
        is_cut_off = self.has_expected and self._expect not in self._kept
        return (self._kept + (self._expect if is_cut_off else b"")).decode(errors="replace")


class Prober:
    def __init__(self) -> None:
        self._sessions: dict[bool, aiohttp.ClientSession] = {}

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    async def ask(
        self,
        target: Target,
        path: str,
        timeout: Timeout,
        body: str | None = None,
        expect: str = "",
        series: Collection[str] = (),
    ) -> Reply:
        """Sends one request. A stream that has sent data, and `expect`, need not end.

        With `series`, only the lines that begin with one of them are kept.
        """
        began, content = time.monotonic(), _Body(expect, series)
        status: int | None = None
        loop = asyncio.get_running_loop()
        stream_is_long: asyncio.Future[None] = loop.create_future()
        stream_timer: asyncio.TimerHandle | None = None
        headers = {} if body is None else {"Content-Type": "application/json"}

        async def exchange() -> None:
            nonlocal status, stream_timer
            async with self._session(target.reset).request(
                "GET" if body is None else "POST",
                f"http://{host_and_port(target.host, target.port)}{path}",
                data=None if body is None else body.encode(),
                headers={**headers, **target.headers},
                allow_redirects=False,
            ) as response:
                status = response.status
                while content.size < _MAX_REPLY and (data := await response.content.readany()):
                    content.add(data)
                    if content.has_expected and callable(timeout) and not stream_timer:
                        stream_timer = loop.call_later(_MAX_STREAM, settle, stream_is_long)

        try:
            ended = await first(exchange(), expiry(timeout), stream_is_long) == 0
        except (aiohttp.ClientError, OSError, ValueError) as error:
            code = getattr(error, "errno", None)
            known = isinstance(code, int) and code in errno.errorcode
            why = os.strerror(code or 0).lower() if known else str(error) or type(error).__name__
            return Reply(time.monotonic() - began, text=why, our_fault=code in _OUR_TROUBLE)
        finally:
            if stream_timer:
                stream_timer.cancel()
        seconds = time.monotonic() - began if ended or callable(timeout) else timeout
        return Reply(seconds, status, content.text(), timed_out=not ended)

    def _session(self, reset: bool) -> aiohttp.ClientSession:
        if reset not in self._sessions:
            connector = _ResettingConnector if reset else _Connector
            self._sessions[reset] = aiohttp.ClientSession(
                # One idle connection makes Triton use up its whole exit timeout, so none is kept.
                connector=connector(force_close=True, limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"User-Agent": "trtllmd", "Accept-Encoding": "identity"},
                timeout=aiohttp.ClientTimeout(),
                auto_decompress=False,
            )
        return self._sessions[reset]


class _Bounded(asyncio.Protocol):
    """Ends a connection on which too much comes. aiohttp itself reads interim replies and the
    framing of chunks without limit, and holds up the event loop while it does."""

    def __init__(self, transport: asyncio.Transport, inner: ResponseHandler) -> None:
        self._transport, self._inner = transport, inner
        self._head, self._size = b"", 0
        self._limit = _MAX_HEAD

    def data_received(self, data: bytes) -> None:
        self._size += len(data)
        if self._limit == _MAX_HEAD:
            searched = max(len(self._head) - 16, 0)
            self._head = (self._head + data)[:_MAX_HEAD]
            if _FINAL_STATUS.search(self._head, searched):
                self._limit = 2 * _MAX_REPLY
        if self._size <= self._limit:
            self._inner.data_received(data)
        else:
            self._inner.set_exception(aiohttp.ClientPayloadError("its reply does not end"))
            self._transport.abort()

    def eof_received(self) -> None:
        self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        connection = await super().connect(*args, **kwargs)
        if (transport := connection.transport) and connection.protocol is not None:
            transport.set_protocol(_Bounded(transport, connection.protocol))
        return connection


class _ResettingConnector(_Connector):
    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        connection = await super().connect(*args, **kwargs)
        if connection.transport and (sock := connection.transport.get_extra_info("socket")):
            with suppress(OSError):  # with no time to linger, a close sends RST
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return connection


async def until_sent(ask: Callable[[], Awaitable[Reply]]) -> Reply:
    """Asks again for as long as the daemon itself can't send the request."""
    while (reply := await ask()).our_fault:
        await asyncio.sleep(WHILE_SHORT)
    return reply


def expiry(timeout: Timeout) -> Awaitable[object]:
    return timeout() if callable(timeout) else sleep_awake(timeout)
