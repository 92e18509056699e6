"""Who is calling, and how many may call at once."""

import asyncio
import os
import pwd
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web

_SO_PEERGROUPS = 59  # Linux 4.13
_MOST_CONNECTIONS = 128
_SLOWEST_REQUEST = 10.0
_TURN_SECONDS = 0.001


def caller(request: web.Request) -> int | None:
    """The uid at the other end of the unix socket."""
    credentials = _credentials(request)
    return credentials and credentials[0]


def may_command(request: web.Request) -> bool:
    """Root, the daemon's user and its group, whatever the socket's mode has become."""
    if (credentials := _credentials(request)) is None:
        return False
    uid, gid = credentials
    return uid in (0, os.geteuid()) or os.getegid() in (gid, *_groups(request, uid, gid))


def _credentials(request: web.Request) -> tuple[int, int] | None:
    peer = request.get_extra_info("socket")
    if peer is None or peer.family != socket.AF_UNIX:
        return None
    _, uid, gid = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return uid, gid


def _groups(request: web.Request, uid: int, gid: int) -> list[int]:
    with suppress(OSError):
        peer = request.get_extra_info("socket")
        packed = peer.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)
        return [group for (group,) in struct.iter_unpack("I", packed)]
    with suppress(KeyError):  # more groups than Python lets us ask for
        return os.getgrouplist(pwd.getpwuid(uid).pw_name, gid)
    return []


class Door:
    """Bounds one listener's connections. Idle ones make way, so they can't lock anyone out."""

    def __init__(self, handler: Callable[[], asyncio.Protocol]) -> None:
        self._handler = handler
        self._open: set[asyncio.BaseTransport] = set()
        self._unheard: dict[asyncio.BaseTransport, asyncio.TimerHandle] = {}
        self._turn = asyncio.Lock()

    def __call__(self) -> asyncio.Protocol:
        return _Visit(self, self._handler())

    async def heard(self, transport: asyncio.BaseTransport | None) -> None:
        """A whole request has come in. Requests then take turns, with supervision in between."""
        if transport and (timer := self._unheard.pop(transport, None)):
            timer.cancel()
        async with self._turn:
            if len(self._open) > 4:
                await asyncio.sleep(_TURN_SECONDS)

    def enter(self, transport: asyncio.Transport) -> None:
        self._open.add(transport)
        timer = asyncio.get_running_loop().call_later(_SLOWEST_REQUEST, transport.abort)
        self._unheard[transport] = timer
        if len(self._open) > _MOST_CONNECTIONS:
            oldest = next(iter(self._unheard))
            self.leave(oldest)
            oldest.close()

    def leave(self, transport: asyncio.BaseTransport) -> None:
        self._open.discard(transport)
        if timer := self._unheard.pop(transport, None):
            timer.cancel()


class _Visit(asyncio.Protocol):
    def __init__(self, door: Door, inner: asyncio.Protocol) -> None:
        self._door, self._inner = door, inner

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._inner.connection_made(transport)
        self._door.enter(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._door.leave(self._transport)
        self._inner.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
