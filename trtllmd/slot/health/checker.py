"""Watches a serving launch: its probes, its metrics, its log and its processes."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from trtllmd.common.folder_calls import Hung
from trtllmd.common.tasks import Pulse, first, until_beat
from trtllmd.config.settings import HealthSettings
from trtllmd.diagnose.failures import Failure
from trtllmd.diagnose.signatures import Signature
from trtllmd.logs.lines import Line
from trtllmd.logs.reader import Position, before, chunks, end_of
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.probe_terms import ProbeKind, digest_of
from trtllmd.runtimes.spec import InferenceProbe
from trtllmd.slot.health import processes
from trtllmd.slot.health.client import ServerClient
from trtllmd.slot.health.complaints import Complaints
from trtllmd.slot.health.gentle import GentleClient
from trtllmd.slot.health.http import Prober, Reply, until_sent
from trtllmd.slot.health.metrics import ServerMetrics
from trtllmd.slot.health.numbers import has_broken_numbers
from trtllmd.slot.health.probe import Attempt, Probe, Request
from trtllmd.slot.health.process_watch import ProcessWatch
from trtllmd.slot.health.readiness import await_ready
from trtllmd.slot.health.silence import SILENCE
from trtllmd.slot.health.verdict import Verdict, is_server_error, judge_inference, judge_liveness
from trtllmd.slot.launch import Launch
from trtllmd.slot.machine import Faltered, Input
from trtllmd.state.live_config import LiveConfig

# At most so much of the log is scanned in one interval, so that a flood costs little.
_MAX_SCANNED = 256 * 1024
_MIN_PAUSE = 0.2
_LOG_TIMEOUT = 2.0
# An idle engine shows that it is frozen only when it is asked. With this, that takes under 60 s.
_INTERVAL_WITH_TOKEN_COUNTER = 10.0


@dataclass(frozen=True)
class Notice:
    """Something that the operator should know, and that the server has survived."""

    id: str
    text: str
    advice: str
    count: int = 0
    time: float = 0.0


class HealthChecker:
    def __init__(
        self,
        prober: Prober,
        config: LiveConfig,
        redact: Callable[[str], str],
        last_good: Callable[[str], Blueprint | None],
        launch: Launch,
        feed: Callable[[Input], None],
        fail: Callable[[Failure], None],
        on_first_inference: Callable[[], None],
        announce: Callable[[], None],
    ) -> None:
        self._on_first_inference, self._complaints = on_first_inference, Complaints(feed)
        self._config, self._launch, self._feed, self._fail = config, launch, feed, fail
        self.client, self._announce = ServerClient(prober, launch), announce
        self.metrics, self._last_good = ServerMetrics(self.client, launch), last_good
        self._gentle = GentleClient(self.client, self.metrics, launch)
        self.processes = ProcessWatch(
            launch, self.client, self._complaints, self.is_down, fail, announce
        )

        def probe(kind: ProbeKind) -> Probe:
            complain = partial(self._complaints.note, kind)
            return Probe(kind, launch, self.client, self.metrics, redact, complain)

        self.liveness, self.inference = self.probes = probe("liveness"), probe("inference")
        self.notices: dict[str, Notice] = {}
        self.first_inference: Verdict | None = None
        self._digests: dict[str, str] = {}
        # This is the form of the inference probe that has passed.
        self._accepted: InferenceProbe | None = None
        self._has_just_answered = False
        self._suspect = Pulse()
        self._suspicions = 0
        self._scanned = Position(launch.record.number, 0, 0)
        self._well_until: deque[Position] = deque(maxlen=2)

    @property
    def suspect_from(self) -> Position | None:
        """Returns where in the log a cause may begin, since a probe passed after all before it.

        It is None for a group that may have served for weeks before this daemon saw it.
        """
        launch = self._launch
        if self._well_until:
            return self._well_until[0]
        is_old = launch.adopted and launch.record.ready is not None
        return None if is_old else Position(launch.record.number, 0, 0)

    @property
    def flapping(self) -> tuple[int, int] | None:
        return next(filter(None, (probe.tally.flapping for probe in self.probes)), None)

    @property
    def rejections(self) -> list[str]:
        return [probe.rejection for probe in self.probes if probe.rejection]

    @property
    def trouble_since(self) -> float | None:
        return self._complaints.since

    def probe_now(self) -> None:
        self._suspicions += 1
        self._suspect.fire()

    def notice(self, key: str, text: str, advice: str) -> None:
        first_seen = self.notices.get(key, Notice(key, text, advice))
        self.notices[key] = replace(first_seen, count=first_seen.count + 1, time=time.time())

    async def await_ready(self) -> bool:
        """Returns False if the group never ran, has lost a process, or can't pass its check."""

        async def watch(loss: Callable[[Launch], Awaitable[Failure]]) -> None:
            self._fail(await loss(self._launch))

        def explain(why: str) -> None:
            self._feed(Faltered(why))

        answered = asyncio.ensure_future(
            await_ready(self._launch, self.client, self._last_good, explain, self._fail)
        )
        losses = watch(processes.rank_lost_in_load), watch(processes.worker_lost_in_load)
        return await first(answered, *losses) == 0 and answered.result()

    async def round_trip(self) -> None:
        """Sends the inference probe and waits for its answer, without judging it."""
        if probe := self._accepted or self._launch.spec.probes.inference:
            await self._gentle.ask(probe, asyncio.Future)

    async def answers_within(self, seconds: float) -> bool:
        """Returns whether the inference probe passes in time, or with none, the health route."""
        path = self._launch.spec.probes.ready_path
        for probe in self._forms():
            reply = await until_sent(partial(self._gentle.ask, probe, seconds))
            verdict = self._judge_inference(probe, reply, self._accepted is not None)
            if verdict is not Verdict.REJECTED:
                self._has_just_answered = verdict is Verdict.PASSED
                return self._has_just_answered or reply.spared
        return not path or (await until_sent(partial(self.client.ask, path, seconds))).ok

    async def is_down(self) -> bool:
        """Returns whether the health route gives a server's error now. This is not counted."""
        if path := self._launch.spec.probes.live_path:
            return is_server_error(await self.client.ask(path, self._settings.timeout))
        return False

    async def watch(self) -> None:
        """Watches the launch until cancelled. A reload that changes the probes calls it anew."""
        probes = self._launch.spec.probes
        self.metrics.reset()
        for probe, sends in ((self.liveness, probes.live_path), (self.inference, probes.inference)):
            digest = digest_of(sends)
            if self._digests.setdefault(probe.kind, digest) != digest:
                self._digests[probe.kind] = digest
                probe.forget()
                if probe is self.inference:
                    self.first_inference = self._accepted = None
        if self._launch.record.trusted_probes is None:
            guess = "inference" if probes.inference and probes.inference.guessed else None
            given = (digest for kind, digest in self._digests.items() if kind != guess)
            self._launch.note_trusted_probes(tuple(given))
        await first(
            self._watch_liveness(),
            self._watch_inference(),
            self._watch_load(),
            self.processes.watch_ranks(),
            self.processes.watch_engine(),
            self.processes.watch_deaths(),
            processes.watch_workers(self._launch, self.probe_now),
        )

    async def watch_asleep(self) -> None:
        """Watches only the processes, since a server that sleeps can pass no probe."""
        await first(self.processes.watch_ranks(), self.processes.watch_engine())

    @property
    def _settings(self) -> HealthSettings:
        return self._launch.record.blueprint.settings.health

    async def _watch_liveness(self) -> None:
        logged, seen = await self._log_end(), self._suspicions
        while True:
            await self._pause(self._settings.interval, seen)
            await self._scan_log()
            seen = self._suspicions
            if path := self._launch.spec.probes.live_path:
                self._count(self.liveness, await self.liveness.send(self._liveness_request(path)))
            # An inference probe may be slow to notice what the log said at once.
            if not self.trouble_since and self._launch.spec.probes.inference is None:
                self._well_until.append(logged)
            logged = self._scanned

    async def _watch_inference(self) -> None:
        has_answered, self._has_just_answered = self._has_just_answered, False
        # A probe right after a wake would delay the request that caused the wake.
        if has_answered and self.first_inference:
            await self._pause(self._inference_interval(), self._suspicions)
        seen = self._suspicions
        while probe := self._launch.spec.probes.inference:
            logged = await self._log_end()
            is_calm = seen == self._suspicions and not self.inference.tally.streak
            seen = self._suspicions
            has_inferred = self._launch.record.first_inference != "due"
            attempt = await self._ask_for_inference(is_routine=is_calm and has_inferred)
            self._count(self.inference, attempt)
            if self.first_inference is None and await self._is_conclusive(attempt):
                self.first_inference = attempt.verdict
                may_be_unfit = probe.guessed and not is_server_error(attempt.reply)
                is_wrong = attempt.verdict is Verdict.REJECTED and not may_be_unfit
                self._launch.note_first_inference(rejected=is_wrong)
                self._on_first_inference()
                if self.metrics.may_show_load:  # a token counter shows only once it has moved
                    await self.metrics.read(self._settings.timeout)
            if not self.trouble_since and (attempt.reply.status or 500) < 500:
                self._well_until.append(logged)
            await self._pause(self._inference_interval(), seen)
        await asyncio.Future()

    async def _pause(self, interval: float, seen: int) -> None:
        """Waits for the next probe, but only briefly if a suspicion has come since `seen`."""
        if self._suspicions == seen:
            await self._suspect.wait(until_beat(interval))
        else:
            await asyncio.sleep(min(interval, _MIN_PAUSE))

    def _forms(self) -> list[InferenceProbe]:
        probe = self._launch.spec.probes.inference
        if self._accepted:
            return [self._accepted]
        return probe.forms if probe else []

    async def _ask_for_inference(self, *, is_routine: bool) -> Attempt:
        """Tries each form in turn. If none passes, the first error or else rejection says why."""
        refusals: list[Attempt] = []
        for form in self._forms():
            attempt = await self._ask_each_engine(form, is_routine)
            if attempt.verdict is Verdict.PASSED:
                self._accepted = form
            may_be_unfit = (
                form.errs_if_unfit
                and attempt.verdict is Verdict.FAILED
                and is_server_error(attempt.reply)
                and not attempt.shows_nan
            )
            if not (attempt.verdict is Verdict.REJECTED or may_be_unfit):
                return attempt
            refusals.append(attempt)
        return next((one for one in refusals if one.verdict is Verdict.FAILED), refusals[0])

    def _liveness_request(self, path: str) -> Request:
        def judge(reply: Reply, trusted: bool) -> Verdict:
            return judge_liveness(reply, trusted=trusted)

        return Request(path, partial(self.client.ask, path), digest_of(path), judge)

    async def _ask_each_engine(self, form: InferenceProbe, is_routine: bool) -> Attempt:
        """Returns the first attempt that went wrong, or else the last."""
        engines: Sequence[str | None] = self.metrics.engines or [None]
        for engine in engines:
            attempt = await self.inference.send(self._inference_request(form, is_routine, engine))
            if attempt.verdict not in (Verdict.PASSED, Verdict.BUSY):
                break
        return attempt

    def _inference_request(
        self, form: InferenceProbe, is_routine: bool, engine: str | None
    ) -> Request:
        return Request(
            form.path,
            partial(self._gentle.ask, form, is_routine=is_routine, engine=engine),
            digest_of(form),
            partial(self._judge_inference, form),
            is_standard=form.is_standard,
            # An engine answers nothing while it moves its weights, which can take minutes.
            min_timeout=SILENCE[1] if self._gentle.takes_sleep_orders else 0.0,
            engine=engine,
        )

    def _judge_inference(self, form: InferenceProbe, reply: Reply, trusted: bool) -> Verdict:
        if form.is_standard and has_broken_numbers(reply):
            return Verdict.FAILED if trusted else Verdict.REJECTED
        signature = self._config.signatures.match(reply.text[:4096])
        return judge_inference(reply, form.expect, signature, trusted=trusted)

    async def _is_conclusive(self, attempt: Attempt) -> bool:
        """Returns whether an attempt settles the launch's first inference, one way or another."""
        path = self._launch.spec.probes.live_path
        if attempt.verdict is Verdict.REJECTED and (attempt.reply.status or 0) >= 500 and path:
            # An engine that has died of the request answers it with an error too.
            return (await self.client.ask(path, self._settings.timeout)).ok
        return attempt.verdict in (Verdict.PASSED, Verdict.REJECTED) or attempt.reply.spared

    def _inference_interval(self) -> float:
        given = self._settings.inference
        if self.inference.tally.streak:
            return min(given.interval, self._settings.interval)
        is_ours = not (given.interval_is_set or given.timeout_is_set)
        return (
            _INTERVAL_WITH_TOKEN_COUNTER
            if is_ours and self.metrics.has_token_counter
            else given.interval
        )

    async def _watch_load(self) -> None:
        while self.metrics.may_show_load:
            await self.metrics.read(self._settings.timeout)
            await asyncio.sleep(until_beat(self._settings.interval))
        await asyncio.Future()

    def _count(self, probe: Probe, attempt: Attempt) -> None:
        was_unproven, failure = self._launch.is_probe_unproven(probe.kind), probe.count(attempt)
        # Probes fail for a rank or stub that is gone. Its watch ends the launch, with that cause.
        if failure and not self.processes.loss:
            self._fail(failure)
        elif was_unproven and not self._launch.is_probe_unproven(probe.kind):
            self._announce()

    async def _log_end(self) -> Position:
        log, number = self._launch.log, self._launch.record.number
        with suppress(Hung):
            return await log.check(lambda: end_of(log.path, number), _LOG_TIMEOUT)
        return self._scanned

    async def _scan_log(self) -> None:
        """Scans the log's new part. As clients can write there, a line only prompts a probe."""
        log, scanned, signatures = self._launch.log, self._scanned, self._config.signatures

        def scan() -> tuple[Position, list[tuple[Signature, Line]]]:
            end = end_of(log.path, scanned.launch)
            if end == scanned:
                return end, []
            start = max(scanned, before(log.path, end, _MAX_SCANNED))
            return end, signatures.scan(b"".join(chunks(log.path, start, end)))

        try:
            self._scanned, found = await log.check(scan, _LOG_TIMEOUT)
        except Hung:
            return
        for signature, _ in found:
            if signature.probe:
                self.probe_now()
            if signature.notice:
                self.notice(signature.id, signature.cause, signature.advice)
