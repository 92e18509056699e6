"""HAProxy's master CLI, through which every worker is reached."""

import asyncio
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trtllmd.common.folder_calls import FolderCalls
from trtllmd.common.folders import socket_address
from trtllmd.common.tasks import within
from trtllmd.front.config import MASTER
from trtllmd.front.routes import FrontError

T = TypeVar("T")
TIMEOUT = 5.0
_MAX_LINE = 8000  # This is half the buffer of the last release's workers.
# After these, some releases neither go on nor hang up.
_LAST_WORDS = re.compile(rb"^(Can't find the target PID|Success=)", re.MULTILINE)
_MASTER = re.compile(r"^\d+\s+master\s+(\d+)", re.MULTILINE)
_WORKER = re.compile(r"^(\d+)\s+worker\s", re.MULTILINE)


class Unsettled(FrontError):
    """HAProxy is starting, reloading or gone, or a worker ended while it was asked."""


@dataclass(frozen=True)
class Processes:
    reloads: int  # Failed reloads count too.
    current: int | None
    old: tuple[int, ...]


class Master:
    def __init__(self, folder: Path, calls: FolderCalls) -> None:
        self._folder, self._calls = folder, calls

    async def processes(self) -> Processes:
        text = await self.ask("show proc")
        if not (master := _MASTER.search(text)):
            raise Unsettled("HAProxy does not list its processes")
        current, _, old = text.partition("# old workers")
        pid = next(map(int, _WORKER.findall(current)), None)
        return Processes(int(master[1]), pid, tuple(map(int, _WORKER.findall(old))))

    async def ask_worker(self, pid: int, *commands: str) -> str:
        return await self.ask("; ".join(f"@!{pid} {command}" for command in commands))

    async def order(self, pid: int, commands: Sequence[str]) -> str:
        """Gives a worker any number of commands, and returns all that it said."""
        return " ".join([await self.ask_worker(pid, *batch) for batch in _batches(commands)])

    async def ask(self, line: str) -> str:
        try:
            connection = await self._calls.call(self.connect)
            exchange = asyncio.ensure_future(_exchange(connection, line))
            exchange.add_done_callback(lambda _: connection.close())
            return await within(exchange, TIMEOUT)
        except asyncio.TimeoutError:
            raise FrontError(f"HAProxy gave no answer in {TIMEOUT:g} s") from None
        except (FileNotFoundError, ConnectionError, BlockingIOError):
            raise Unsettled("HAProxy is not running") from None
        except OSError as error:
            raise FrontError(f"can't reach HAProxy in {self._folder}: {error.strerror}") from None

    async def off_loop(self, work: Callable[[], T]) -> T:
        """Does work in HAProxy's folder, which may hang."""
        try:
            return await self._calls.call(work)
        except OSError as error:
            raise FrontError(
                f"can't keep HAProxy's files in {self._folder}: {error.strerror}"
            ) from None

    def connect(self, name: str = MASTER) -> socket.socket:
        """Connects to one of the sockets in HAProxy's folder. This blocks."""
        return connect(self._folder / name)


def connect(path: Path) -> socket.socket:
    """Returns a non-blocking connection to a Unix socket. This blocks if its folder hangs."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        with socket_address(str(path)) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def _batches(commands: Sequence[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    for command in commands:
        if batch and sum(len(one) + 16 for one in (*batch, command)) > _MAX_LINE:
            yield batch
            batch = []
        batch.append(command)
    yield batch


async def _exchange(connection: socket.socket, line: str) -> str:
    loop, answer = asyncio.get_running_loop(), bytearray()
    # If we closed our side instead, 3.4 might keep the session for ever, and after ten it is deaf.
    await loop.sock_sendall(connection, f"{line}; quit\n".encode())
    while chunk := await loop.sock_recv(connection, 65536):
        last_line = answer.rfind(b"\n") + 1  # a list of streams can have megabytes
        answer += chunk
        if _LAST_WORDS.search(answer, last_line):
            break
    return answer.decode(errors="replace")
