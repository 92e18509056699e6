"""The daemon's end of its line to the keeper. `process.keeper` lists the words."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from trtllmd.common.tasks import until_beat


class Lifeline:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(False)
        self.cut = asyncio.Event()  # The keeper has died.

    def say(self, line: str) -> None:
        with suppress(OSError):  # The keeper may be gone or suspended.
            self._socket.send(line.encode(errors="replace"))

    def listen(self, on_word: Callable[[str], None]) -> None:
        loop = asyncio.get_running_loop()

        def receive() -> None:
            try:
                word = self._socket.recv(64).decode()
            except BlockingIOError:
                return
            except OSError:
                word = ""
            if word:
                on_word(word)
            else:
                loop.remove_reader(self._socket.fileno())
                self.cut.set()

        loop.add_reader(self._socket.fileno(), receive)

    async def beat(self, hang_timeout: float) -> None:
        """Sends heartbeats from the event loop, so that they stop when the loop does."""
        while True:
            self.say("beat")
            await asyncio.sleep(until_beat(hang_timeout / 4))
