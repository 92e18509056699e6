"""Hears from HAProxy, at once, each time that a server answers with an error of its own, and when
a request begins to wait for an on-demand slot.

HAProxy copies those lines of the request log to a datagram socket. It never waits for that, and
drops what nobody reads.
"""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trtllmd.common.folders import socket_address
from trtllmd.front.config import ERRORS
from trtllmd.front.request_log import parse

_MAX_AT_ONCE, _REST = 200, 0.01  # A flood of errors must cost the daemon little.
NO_SERVER = ""
_WAITS = "a request waits for "  # room.lua says this.


class ErrorReports:
    def __init__(self, folder: Path, on_error: Callable[[str], None]) -> None:
        """`on_error` gets the name of the server, or NO_SERVER for a request that waits."""
        self._folder, self._on_error = folder, on_error
        self._descriptor: int | None = None

    @property
    def is_listening(self) -> bool:
        return self._descriptor is not None

    def bind(self) -> int:
        """Takes the socket over from any earlier daemon, and returns it. This blocks."""
        path = self._folder / ERRORS
        path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as ours:
            with socket_address(str(path)) as address:
                ours.bind(address)
            path.chmod(0o600)
            return ours.detach()

    def listen(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._resume()

    def close(self) -> None:
        if self._descriptor is not None:
            asyncio.get_running_loop().remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None

    def _resume(self) -> None:
        if self._descriptor is not None:
            asyncio.get_running_loop().add_reader(self._descriptor, self._read, self._descriptor)

    def _read(self, descriptor: int) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(descriptor)
        loop.call_later(_REST, self._resume)
        with suppress(BlockingIOError):
            for _ in range(_MAX_AT_ONCE):
                line = os.read(descriptor, 2048).decode(errors="replace").rstrip("\n")
                if line.startswith(_WAITS):
                    self._on_error(NO_SERVER)
                elif (request := parse(line)) and request.is_servers_error:
                    self._on_error(f"{request.slot}.{request.launch}")
