"""Acts on the loss of a launch's processes: keeps requests from its server, or fails it."""

import asyncio
from collections.abc import Awaitable, Callable

from trtllmd.common.tasks import first
from trtllmd.diagnose.failures import RANK_GONE, Failure
from trtllmd.slot.health import processes
from trtllmd.slot.health.client import ServerClient
from trtllmd.slot.health.complaints import Complaints
from trtllmd.slot.launch import Launch

_PAUSE_WHILE_DOWN = 0.2
_LONGEST_DEATH, _TIME_TO_JUDGE_A_DEATH = 10.0, 1.0


class ProcessWatch:
    def __init__(
        self,
        launch: Launch,
        client: ServerClient,
        complaints: Complaints,
        is_down: Callable[[], Awaitable[bool]],
        fail: Callable[[Failure], None],
        announce: Callable[[], None],
    ) -> None:
        self._launch, self._client, self._complaints = launch, client, complaints
        self._is_down, self._fail, self._announce = is_down, fail, announce
        # A rank is gone, and mpirun has a moment to say why.
        self.loss: Failure | None = None
        self._is_part_dying = False

    @property
    def has_lost_a_part(self) -> bool:
        """Returns whether a process is gone or going, without which no request could succeed."""
        is_engine_lost = "engine" in self._complaints.by_source
        return self._is_part_dying or self.loss is not None or is_engine_lost

    async def watch_ranks(self) -> None:
        """Fails the launch when it loses a rank or a Python stub."""
        failure = self.loss = self.loss or await processes.first_loss(self._launch)
        self._complaints.replace_all("ranks", failure.cause)
        if failure.id == RANK_GONE or not self._launch.record.blueprint.settings.standby:
            await asyncio.sleep(processes.REPORT_SECONDS)
        self._fail(failure)

    async def watch_engine(self) -> None:
        """Takes a server out of service when it loses its engine.

        It is left to exit and say why, unless that would keep a standby waiting.
        """
        launch = self._launch
        while path := launch.spec.probes.live_path:
            if "engine" not in self._complaints.by_source:
                failure = await processes.engine_lost(launch, self._is_down)
                if launch.record.blueprint.settings.standby:
                    self._fail(failure)
                    break
                self._complaints.replace_all("engine", failure.cause)
            await asyncio.sleep(_PAUSE_WHILE_DOWN)
            if (await self._client.ask(path, launch.record.blueprint.settings.health.timeout)).ok:
                self._complaints.note("engine", None)
        await asyncio.Future()

    async def watch_deaths(self) -> None:
        """Keeps requests from a server that would accept them while one of its processes dies.

        That says nothing of its health. The other watches judge it once the process is dead.
        Only a front can keep requests back, so this is idle until the slot has one.
        """
        launch = self._launch
        while True:
            if not launch.record.blueprint.settings.front:
                # The group remembers its listener, which a stop in a shortage could not find.
                await launch.group.listener(launch.spec.probes.port)
                await launch.updated.until(lambda: launch.record.blueprint.settings.front)
            process = await processes.first_dying(launch)
            try:
                self._note_dying(True)
                await first(launch.group.exited(process), timeout=_LONGEST_DEATH)
                await asyncio.sleep(_TIME_TO_JUDGE_A_DEATH)
            finally:
                self._note_dying(False)

    def _note_dying(self, is_dying: bool) -> None:
        self._is_part_dying = is_dying
        self._announce()
