"""The daemon's event loop."""

import socket
from typing import Any

import uvloop


class Loop(uvloop.Loop):
    async def getaddrinfo(self, host: Any, port: Any, *, type: int = 0, **rest: Any) -> Any:
        """uvloop's `sock_connect` gives no type, and without one even a numeric address is looked
        up in libuv's thread pool. That would cost each probe a thread's round trip."""
        return await super().getaddrinfo(host, port, type=type or socket.SOCK_STREAM, **rest)
