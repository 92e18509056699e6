"""Keeps a request's body until a server has it: a small one in memory, a large one on disk.

If the disk is full or read-only, large bodies are kept in memory too, up to a limit.
"""

import asyncio
import errno
import io
import mmap
import os
import tempfile
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from aiohttp import StreamReader

from trtllmd.common.units import format_size
from trtllmd.gateway.errors import Refusal
from trtllmd.gateway.fields import Fields, read_fields
from trtllmd.gateway.table import Table

T = TypeVar("T")
_IN_MEMORY = 64 * 1024  # A larger body goes to disk.
_WITHOUT_DISK = 256 * 2**20  # Large bodies may take up this much while the disk takes none.
_ALL_READS, _MIN_READ = 12 * 2**20, 8 * 1024
_READ_TIMEOUT = 60.0  # A client that stalls must not keep its share of the disk.


class SmallReads(asyncio.BufferedProtocol):
    """Has a connection read in small pieces while there are many.

    The loop would take 256 KiB from each at once, long before the disk has taken the first.
    """

    _buffer = memoryview(bytearray(256 * 1024))
    _count = 0

    def __init__(self, protocol: asyncio.Protocol) -> None:
        self._protocol = protocol

    @classmethod
    def size(cls) -> int:
        return min(max(_ALL_READS // max(cls._count, 1), _MIN_READ), len(cls._buffer))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        SmallReads._count += 1
        self._protocol.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        SmallReads._count -= 1
        self._protocol.connection_lost(error)

    def get_buffer(self, _: int) -> memoryview:
        return self._buffer[: self.size()]

    def buffer_updated(self, size: int) -> None:
        self._protocol.data_received(bytes(self._buffer[:size]))

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()


class Spool:
    def __init__(self) -> None:
        self.size = 0
        # A slow disk holds up no stream. With one thread, a file is closed after its last write.
        self.thread = ThreadPoolExecutor(1)


class Body:
    def __init__(self, spool: Spool, table: Table) -> None:
        self._spool, self._table = spool, table
        self._data = b""
        self._file: io.BufferedRandom | None = None
        self._disk_errno = 0  # Its file has been in memory since the disk gave this error.
        self._size = self._spooled = self._expected = 0

    def expect(self, size: int) -> None:
        """Raises Refusal if a body of this size has no room."""
        self._check_room(size)
        self._expected = size

    def _check_room(self, size: int) -> None:
        """Raises Refusal unless the body may grow to this size."""
        limit = min(self._table.body_max_size, max(self._table.spool_max_size, _IN_MEMORY))
        if size > limit:
            raise Refusal(413, f"the body is larger than {format_size(limit)}")
        if (
            size > _IN_MEMORY
            and self._spool.size - self._spooled + size > self._table.spool_max_size
        ):
            raise Refusal(503, "too many large requests are in hand")

    async def receive(self, content: StreamReader) -> None:
        while piece := content.read_nowait() or await _next_piece(content):
            self._check_room(self._size + len(piece))
            self._size += len(piece)
            self._data += piece
            del piece
            if max(self._size, self._expected) > _IN_MEMORY:
                self._spool.size += self._size - self._spooled
                self._spooled = self._size
                await self._on_disk(self._write)

    async def fields(self, content_type: str) -> Fields:
        def read() -> Fields:
            mapped = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
            return read_fields(mapped, content_type)

        return await self._on_disk(read) if self._file else read_fields(self._data, content_type)

    def naming(self, fields: Fields, model: str) -> tuple[bytes | AsyncIterator[bytes], int]:
        """Returns the body with this model in it, and its size."""
        start, end, name = fields.start, fields.end, fields.spell(model)
        if model == fields.model:
            start, end, name = 0, 0, b""
        size = self._size - (end - start) + len(name)
        if self._file:
            return self._pieces(start, end, name), size
        return self._data[:start] + name + self._data[end:], size

    def close(self) -> None:
        if self._spooled:
            self._spool.size -= self._spooled
            self._spool.thread.submit(lambda: self._file.close() if self._file else None)

    @property
    def _descriptor(self) -> int:
        assert self._file
        return self._file.fileno()

    def _write(self) -> None:
        if not self._disk_errno:
            try:
                return self._append()
            except OSError as error:
                self._disk_errno = error.errno or errno.EIO
                self._check_memory()
                self._move_to_memory()
        self._check_memory()
        return self._append()

    def _check_memory(self) -> None:
        if self._spool.size > _WITHOUT_DISK:
            raise OSError(self._disk_errno, os.strerror(self._disk_errno))

    def _move_to_memory(self) -> None:
        on_disk = self._file
        self._file = open(os.memfd_create("body"), "r+b")  # noqa: SIM115
        if on_disk:
            try:
                # What follows these bytes is a part of the write that failed.
                self._file.write(os.pread(on_disk.fileno(), self._size - len(self._data), 0))
            finally:
                with suppress(OSError):  # It tries that write again.
                    on_disk.close()

    def _append(self) -> None:
        if not self._file:
            os.makedirs(self._table.spool_dir, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._table.spool_dir)  # noqa: SIM115
        self._file.write(self._data)
        self._file.flush()
        self._data = b""

    async def _pieces(self, start: int, end: int, name: bytes) -> AsyncIterator[bytes]:
        def read(at: int, stop: int) -> bytes:
            return os.pread(self._descriptor, min(size, stop - at), at)

        size = SmallReads.size()
        for first, stop, after in ((0, start, name), (end, self._size, b"")):
            for at in range(first, stop, size):
                yield await self._on_disk(partial(read, at, stop))
            yield after

    async def _on_disk(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._spool.thread.submit(work))
        except OSError as error:
            print(f"can't keep a body in {self._table.spool_dir}: {error.strerror}", flush=True)
            raise Refusal(503, f"the body can't be stored: {error.strerror}") from None


async def _next_piece(content: StreamReader) -> bytes:
    if content.at_eof():
        return b""
    try:
        return await asyncio.wait_for(content.readany(), _READ_TIMEOUT)
    except asyncio.TimeoutError:
        raise Refusal(408, f"no more of the body came for {_READ_TIMEOUT:.0f} s") from None
