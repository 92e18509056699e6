"""Watches a serving launch: its probes, its log and its vital processes."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from trtllmd.common.tasks import Pulse, first, in_thread
from trtllmd.common.text import shorten
from trtllmd.common.units import format_duration
from trtllmd.config.settings import HealthSettings
from trtllmd.logs.reader import Position, before, chunks, end_of
from trtllmd.supervisor import causes, vitals
from trtllmd.supervisor.judging import Outcome, Tally, judge_inference, judge_liveness
from trtllmd.supervisor.launch import Launch
from trtllmd.supervisor.machine import Answered, Event, Faltered
from trtllmd.supervisor.probes import Prober, Reply
from trtllmd.supervisor.records import Failure
from trtllmd.supervisor.site import Site

_MOST_SCANNED = 256 * 1024  # of the log, in one interval: a flood costs the daemon little


@dataclass
class Notice:
    """Something that the operator should know, and that the server has survived."""

    id: str
    text: str
    advice: str
    count: int = 0
    time: float = 0.0


class Health:
    def __init__(
        self,
        site: Site,
        launch: Launch,
        prober: Prober,
        feed: Callable[[Event], None],
        condemn: Callable[[Failure], None],
    ) -> None:
        self._site, self._launch, self._prober = site, launch, prober
        self._feed, self._condemn = feed, condemn
        self.tallies = {"liveness": Tally(), "inference": Tally()}
        self.latency: dict[str, float] = {}
        self.bad_probes: dict[str, str] = {}
        self.notices: dict[str, Notice] = {}
        self.first_inference: Outcome | None = None
        self.trouble_since: float | None = None
        self._complaints: dict[str, str] = {}
        self._counts: dict[str, float] = {}
        self._suspect = Pulse()
        self._scanned = Position(launch.record.number, 0, 0)
        self._calm = deque([self._scanned], maxlen=3)

    @property
    def calm_until(self) -> Position:
        """The server was still well a while after it logged this, so a cause lies beyond it."""
        return self._calm[0]

    @property
    def flapping(self) -> tuple[int, int] | None:
        return next(filter(None, (tally.flapping for tally in self.tallies.values())), None)

    def probe_now(self) -> None:
        self._suspect.fire()

    def notice(self, key: str, text: str, advice: str) -> None:
        notice = self.notices.setdefault(key, Notice(key, text, advice))
        notice.count += 1
        notice.time = time.time()

    async def watch(self) -> None:
        """Until cancelled."""
        self._counts.clear()
        self.bad_probes.clear()
        probes = self._launch.spec.probes
        for kind, probe in (("liveness", probes.live_path), ("inference", probes.inference)):
            if probe is None:  # a reload took it away
                self._complain(kind, None)
        await first(self._watch_liveness(), self._watch_inference(), self._watch_vitals())

    @property
    def _settings(self) -> HealthSettings:
        return self._launch.record.blueprint.settings.health

    async def _watch_liveness(self) -> None:
        while True:
            await self._suspect.wait(_until_next(self._settings.interval))
            await self._scan_log()
            if path := self._launch.spec.probes.live_path:
                reply, busy = await self._ask("liveness", path, None, self._settings.timeout)
                outcome = Outcome.BUSY if busy else judge_liveness(reply)
                self._count("liveness", outcome, path, reply)
            # An inference probe may be slow to notice what the log said at once.
            if not self._complaints and self._launch.spec.probes.inference is None:
                self._calm.append(self._scanned)

    async def _watch_inference(self) -> None:
        tally = self.tallies["inference"]
        while probe := self._launch.spec.probes.inference:
            settings, asked_at = self._settings.inference, self._scanned
            reply, busy = await self._ask("inference", probe.path, probe.body, settings.timeout)
            signature = self._site.signatures.match(reply.text[:4096])
            outcome = judge_inference(reply, probe, signature, has_passed=tally.has_passed)
            outcome = Outcome.BUSY if busy else outcome
            if self.first_inference is None and outcome not in (Outcome.FAILED, Outcome.UNKNOWN):
                self.first_inference = outcome
                self._site.changed.fire()
            self._count("inference", outcome, probe.path, reply)
            if not self._complaints:
                self._calm.append(asked_at)
            soon = min(settings.interval, self._settings.interval)
            await self._suspect.wait(_until_next(soon if tally.streak else settings.interval))
        await asyncio.Future()

    async def _watch_vitals(self) -> None:
        failure = await vitals.first_loss(self._launch)
        self._complain("vitals", failure.cause)
        await asyncio.sleep(vitals.REPORT_SECONDS)
        self._condemn(failure)

    async def _ask(
        self, kind: str, path: str, body: str | None, timeout: float
    ) -> tuple[Reply, bool]:
        """Also says whether a server that did not answer in time got other work done."""
        probes = self._launch.spec.probes
        if probes.progress is None:
            return await self._prober.ask(probes.host, probes.port, path, timeout, body), False
        # Only a slow probe reads the counters, so that an idle node stays idle.
        baseline: list[asyncio.Future[bool]] = []
        timer = asyncio.get_running_loop().call_later(
            timeout / 4, lambda: baseline.append(asyncio.ensure_future(self._advanced(kind)))
        )
        try:
            reply = await self._prober.ask(probes.host, probes.port, path, timeout, body)
            if not reply.timed_out:
                self._counts.pop(kind, None)
                return reply, False
            return reply, any([*await asyncio.gather(*baseline), await self._advanced(kind)])
        finally:
            timer.cancel()
            for reading in baseline:
                reading.cancel()

    async def _advanced(self, kind: str) -> bool:
        """Whether the counters have grown since this probe last read them."""
        probes = self._launch.spec.probes
        assert probes.progress
        patience = max(self._settings.timeout, 2.0)
        count = await self._prober.count(probes.host, probes.progress, patience)
        if count is None:
            return False
        earlier, self._counts[kind] = self._counts.get(kind, count), count
        return count > earlier

    def _count(self, kind: str, outcome: Outcome, path: str, reply: Reply) -> None:
        tally = self.tallies[kind]
        tally.add(outcome)
        self.latency[kind] = reply.seconds
        if outcome is Outcome.UNKNOWN:
            return
        said = "" if outcome is Outcome.PASSED else f"{path} {self._describe(reply)}"
        if outcome is Outcome.REJECTED:
            key = "health.path" if kind == "liveness" else "health.inference"
            self.bad_probes[kind] = f"bad probe, which restarts nothing: {said}; correct {key}"
        elif outcome is not Outcome.BUSY:
            self.bad_probes.pop(kind, None)
        limit = self._settings.failures
        complaint = f"{tally.streak} of {limit} {kind} probes in a row failed: {said}"
        self._complain(kind, complaint if tally.streak else None)
        if tally.streak >= limit:
            self._condemn(causes.unanswered(kind, said, limit, timed_out=reply.timed_out))

    def _describe(self, reply: Reply) -> str:
        if reply.timed_out:
            return f"gave no answer in {format_duration(reply.seconds)}"
        text = shorten(" ".join(self._site.redact(reply.text[:65536]).split()), 160)
        if reply.status is None:
            return f"can't be reached ({text})"
        unexpected = " without the expected text" if reply.ok else ""
        return f"answered {reply.status}{unexpected}" + (f": {text}" if text else "")

    def _complain(self, source: str, complaint: str | None) -> None:
        if complaint:
            self._complaints[source] = complaint
            self.trouble_since = self.trouble_since or time.monotonic()
        else:
            self._complaints.pop(source, None)
        if self._complaints:
            self._feed(Faltered(next(iter(self._complaints.values()))))
        else:
            self.trouble_since = None
            self._feed(Answered())

    async def _scan_log(self) -> None:
        """A log holds clients' text, so a line can do no more than bring a probe forward."""
        folder = self._launch.log_dir
        end = end_of(folder, self._scanned.launch)
        if end == self._scanned:
            return
        start, self._scanned = max(self._scanned, before(folder, end, _MOST_SCANNED)), end
        scan = self._site.signatures.scan
        for signature, _ in await in_thread(lambda: scan(b"".join(chunks(folder, start, end)))):
            if signature.probe:
                self.probe_now()
            if signature.notice:
                self.notice(signature.id, signature.cause, signature.advice)


def _until_next(interval: float) -> float:
    """All slots probe on the same beat, so that the daemon wakes once for them."""
    wait = interval - time.monotonic() % interval
    return wait if wait > interval / 4 else wait + interval
