"""One launch: its group, and the only writer of the record by which another daemon adopts it."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.folder_calls import FolderCalls
from trtllmd.common.record import changed
from trtllmd.common.shortage import SHORTAGES, WHILE_SHORT
from trtllmd.common.tasks import Pulse, first
from trtllmd.diagnose.failures import Failure
from trtllmd.groups.base import Group, Member, ProcessId
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.probe_terms import PROBE_KINDS, ProbeKind, digest_of, probe_terms
from trtllmd.runtimes.assemble import mpirun
from trtllmd.runtimes.spec import LaunchSpec
from trtllmd.state.records import Checkpoint, LaunchRecord
from trtllmd.state.store import Store

_XIDS_KEPT = 4
_WORKERS_KEPT = 32
_STORE_TIMEOUT = 1.0


class DeadWorker(NamedTuple):
    pid: int
    name: str
    signal: int
    time: float


class Launch:
    def __init__(
        self,
        record: LaunchRecord,
        group: Group,
        log: FolderCalls,
        store: Store,
        path: Path,
        *,
        adopted: bool,
    ) -> None:
        self.record, self.group, self.log = record, group, log
        self._store, self._path = store, path
        self.adopted = adopted
        self.updated = Pulse()  # It fires when the launch has taken new settings.
        self.spec = self._new_spec()
        self.name, self.lane_name = record.blueprint.name, record.blueprint.lane_name
        # These tell what was seen while it ran. They are not stored.
        self.xids: list[str] = []
        self.shared_a_gpu = False  # A process that was not its own was on one of its GPUs.
        self.stray_gpus: list[str] = []  # It used these, and was not given them.
        self.dead_workers: list[DeadWorker] = []  # the last few that a signal ended
        self.port_lingered = False  # closed connections were on one of its ports when it began

    @property
    def assignment(self) -> Assignment:
        return self.record.blueprint.assignment

    @property
    def is_asleep(self) -> bool:
        return self.record.checkpoint is not None and self.record.checkpoint.stage == "suspended"

    @property
    def left(self) -> dict[str, int]:
        """Returns the bytes that it still has on each GPU while it is asleep."""
        return self.record.checkpoint.left if self.record.checkpoint and self.is_asleep else {}

    @property
    def pid(self) -> int | None:
        return self.group.child.pid if self.group.child else None

    @property
    def rank_pids(self) -> list[int]:
        return [process.pid for _, process in sorted(self.record.ranks.items())]

    @property
    def ranks_known(self) -> bool:
        return len(self.record.ranks) >= self.spec.ranks

    async def find_ranks(self) -> None:
        if self.ranks_known:
            return
        ranks: dict[int, ProcessId] = {}
        namespace = None
        for member in await self.group.members(env=True):
            if (rank := mpirun.rank_of(member.env)) is not None:
                # Parents come first, so a rank is found before the stubs that inherit its number.
                ranks.setdefault(rank, member.id)
                namespace = namespace or mpirun.namespace_of(member.env)
        if not ranks.keys() <= self.record.ranks.keys() and self.group.running:
            ranks |= self.record.ranks
            self._update(changed(self.record, ranks=ranks, mpi_namespace=namespace))

    def update_settings(self, blueprint: Blueprint) -> None:
        """Takes the settings that need no restart. What the group was given stays as it was."""
        old = self.record.blueprint.settings.health
        proven = {
            kind: probe_terms(kind, old)
            for kind in PROBE_KINDS
            if probe_terms(kind, old) != probe_terms(kind, blueprint.settings.health)
        }
        assignment = self.assignment.on_terms_of(blueprint.assignment)
        loaded = self.record.blueprint.survey
        survey = changed(
            blueprint.survey, links=loaded.links, files=blueprint.survey.files | loaded.files
        )
        if loaded.facts.hub and survey.facts.path != loaded.facts.path:
            survey = loaded  # A commit that stands in for a pruned one is for the next launch.
        self._update(
            changed(
                self.record,
                blueprint=changed(blueprint, assignment=assignment, survey=survey),
                proven_probes=proven | self.record.proven_probes,
            )
        )
        self.spec = self._new_spec()
        self.updated.fire()

    def _new_spec(self) -> LaunchSpec:
        spec = self.record.blueprint.spec()
        return replace(spec, sleep=replace(spec.sleep, key=spec.sleep.key or self.record.sleep_key))

    async def stored(self) -> None:
        """Waits briefly for the record's write, so the next daemon can explain what follows."""
        await first(self._store.flush(), timeout=_STORE_TIMEOUT)

    async def stored_despite_shortages(self) -> None:
        """Waits briefly for the record's write, and for as long as a shortage prevents it."""
        await self.stored()
        while (trouble := self._store.trouble) and trouble.errno in SHORTAGES:
            await asyncio.sleep(WHILE_SHORT)
            await self.stored()

    @property
    def has_inferred(self) -> bool:
        """Says whether it has passed its inference probe, in any of that one's forms."""
        probe, trusted = self.spec.probes.inference, self.record.trusted_probes or ()
        is_trusted = probe and any(digest_of(form) in trusted for form in probe.forms)
        return bool(is_trusted) and self.record.first_inference == "passed"

    def is_probe_unproven(self, kind: ProbeKind) -> bool:
        """Says whether a reload has changed this probe, and it has not passed since."""
        proven = self.record.proven_probes.get(kind)
        health = self.record.blueprint.settings.health
        return proven is not None and proven != probe_terms(kind, health)

    @property
    def unproven_probes(self) -> list[ProbeKind]:
        """Returns the kinds of probe that it has, and that have not passed since an edit."""
        probes = self.spec.probes
        given = {"liveness": probes.ready_path, "inference": probes.inference}
        return [kind for kind in PROBE_KINDS if given[kind] and self.is_probe_unproven(kind)]

    def note_probe_passed(self, kind: ProbeKind) -> None:
        if kind in (proven := self.record.proven_probes):
            self.note_proven_probes({key: one for key, one in proven.items() if key != kind})

    def note_proven_probes(self, proven: dict[str, str]) -> None:
        if proven != self.record.proven_probes:
            self._update(changed(self.record, proven_probes=proven))

    def note_ready(self, now: float) -> None:
        self._update(changed(self.record, ready=now))

    def note_first_inference(self, *, rejected: bool) -> None:
        self._update(changed(self.record, first_inference="rejected" if rejected else "passed"))

    def note_stop(self, reason: str | None, began: float) -> None:
        self._update(changed(self.record, stop_reason=reason, stop_began=began))

    def note_what_follows(self, *, stays_down: bool, dormant: bool) -> None:
        self._update(changed(self.record, stays_down=stays_down, dormant=dormant))

    def note_checkpoint(self, checkpoint: Checkpoint | None) -> None:
        self._update(changed(self.record, checkpoint=checkpoint))

    def note_file_key(self, key: str | None) -> None:
        if self.group.running:  # Once it has ended, its record's file may be another launch's.
            self._update(changed(self.record, file_key=key))

    def note_signalled(self, process: ProcessId) -> None:
        self._update(changed(self.record, signalled=process))

    def note_stop_warning(self, warning: str) -> None:
        earlier = self.record.stop_warning
        if warning not in (earlier or ""):
            both = f"{earlier}; {warning}" if earlier else warning
            self._update(changed(self.record, stop_warning=both))

    def note_failure(self, failure: Failure) -> None:
        """Stores a failure that the daemon has found, as opposed to an exit."""
        self._update(changed(self.record, condemned=failure))

    def note_trusted_probes(self, digests: tuple[str, ...]) -> None:
        self._update(changed(self.record, trusted_probes=digests))

    def note_xid(self, line: str) -> None:
        if line not in self.xids:
            self.xids = [*self.xids, line][-_XIDS_KEPT:]

    def note_dead_worker(self, worker: Member, signal: int) -> None:
        dead = DeadWorker(worker.id.pid, worker.name, signal, time.monotonic())
        self.dead_workers = [*self.dead_workers, dead][-_WORKERS_KEPT:]

    def note_lingering_port(self) -> None:
        self.port_lingered = True

    def note_shared_gpu(self) -> None:
        self.shared_a_gpu = True

    def note_stray_gpu(self, uuid: str) -> None:
        self.stray_gpus.append(uuid)

    def _update(self, record: LaunchRecord) -> None:
        if record != self.record:
            self.record = record
            self._store.save(self._path, record)
