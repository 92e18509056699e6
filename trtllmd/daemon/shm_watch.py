"""Finds out which launch uses each new scratch file in /dev/shm, while that can still be seen."""

import asyncio
import os
import time
from contextlib import suppress

from trtllmd.common.tasks import first, in_thread, readable
from trtllmd.host import shm_scratch
from trtllmd.host.shm_scratch import ScratchFile
from trtllmd.node.slots import Slots

_UNTIL_MAPPED = 0.1  # A file is mapped a moment after it is made.
_RETRY = 2.0
_TIMEOUT = 2.0  # The maps of a process that is stuck in the driver can't be read.
# A server may make a file for each request, so each look is followed by a rest this much longer.
_REST, _MAX_REST = 10, 5.0


class ShmWatch:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._seen: set[ScratchFile] = set()

    async def run(self) -> None:
        while (notices := shm_scratch.open_notices()) is None:
            await self._look()
            await asyncio.sleep(_RETRY)
        try:
            while True:
                await self._look()
                await readable(notices)
                os.read(notices, 2**20)
        finally:
            os.close(notices)

    async def _look(self) -> None:
        """Looks at the files that are new, and waits for that if descriptors are short."""
        while True:
            with suppress(OSError):
                files = await in_thread(shm_scratch.present)
                await asyncio.sleep(_UNTIL_MAPPED)
                if new := files - self._seen:
                    await self._note(new)
                self._seen = files
                return
            await asyncio.sleep(_RETRY)

    async def _note(self, files: set[ScratchFile]) -> None:
        began = time.monotonic()
        for launch in self._slots.launches():
            pids = [member.id.pid for member in await launch.group.members()]
            noting = in_thread(shm_scratch.note_used, files, pids, launch.assignment.tmp_dir)
            await first(noting, timeout=_TIMEOUT)
        await asyncio.sleep(min((time.monotonic() - began) * _REST, _MAX_REST))
