"""One kind of probe of one launch: sends it, judges the reply, and keeps the tally."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from trtllmd.common.text import shorten
from trtllmd.common.units import format_duration
from trtllmd.config.settings import HealthSettings, InferenceSettings
from trtllmd.diagnose import failures
from trtllmd.diagnose.failures import Failure
from trtllmd.plan.probe_terms import ProbeKind
from trtllmd.slot.health.client import ServerClient
from trtllmd.slot.health.http import Reply, Timeout
from trtllmd.slot.health.metrics import ServerMetrics
from trtllmd.slot.health.numbers import has_broken_numbers
from trtllmd.slot.health.silence import Silence, ask_until_hung
from trtllmd.slot.health.verdict import Tally, Verdict, if_working
from trtllmd.slot.launch import Launch

_READINGS = 5
_MAX_TRUSTED = 64
_USUAL_FAILURES = HealthSettings().failures


class Request(NamedTuple):
    path: str
    ask: Callable[[Timeout], Awaitable[Reply]]
    digest: str  # stands for it in the launch's list of trusted probes
    judge: Callable[[Reply, bool], Verdict]  # also takes whether it is trusted
    is_standard: bool = False  # `InferenceProbe` explains this.
    min_timeout: float = 0.0  # The server may be silent for so many seconds in any case.
    engine: str | None = None  # It goes to this one of several data-parallel engines.


class Attempt(NamedTuple):
    request: Request
    reply: Reply
    verdict: Verdict

    @property
    def shows_nan(self) -> bool:
        return self.request.is_standard and has_broken_numbers(self.reply)


class Probe:
    def __init__(
        self,
        kind: ProbeKind,
        launch: Launch,
        client: ServerClient,
        metrics: ServerMetrics,
        redact: Callable[[str], str],
        complain: Callable[[str | None], None],
    ) -> None:
        self.kind, self._launch, self._client, self._metrics = kind, launch, client, metrics
        self._redact, self._complain = redact, complain
        self.tally = Tally()
        self.latency: float | None = None
        self.refusal: str | None = None  # why the probe, and not the server, seems at fault
        self._complaint: str | None = None
        self._progress: tuple[float, ...] | None = None  # as this probe last read it
        self._was_troubled = False

    def forget(self) -> None:
        """Drops its results, after a reload has changed what it sends."""
        self.tally, self.latency, self.refusal, self._complaint = Tally(), None, None, None
        self._complain(None)

    @property
    def rejection(self) -> str | None:
        return self.refusal and f"bad probe, which restarts nothing: {self.refusal}"

    @property
    def _health(self) -> HealthSettings:
        return self._launch.record.blueprint.settings.health

    @property
    def _settings(self) -> HealthSettings | InferenceSettings:
        return self._health if self.kind == "liveness" else self._health.inference

    @property
    def _waits_until_hung(self) -> bool:
        may_queue = self.kind == "inference" or self._launch.spec.probes.live_path_queues
        return may_queue and not self._settings.timeout_is_set

    async def send(self, request: Request) -> Attempt:
        health, timeout, advanced = self._health, self._settings.timeout, False
        if not self._was_troubled:
            self._progress = None  # what moved before this probe says nothing of now
        if self._waits_until_hung:
            # A config that allows more failures than usual means to allow a long silence.
            allowed = self._health.failures
            given = allowed * timeout if allowed > _USUAL_FAILURES else 0
            at_least = max(given, request.min_timeout)
            reply = await ask_until_hung(
                request.ask, self._launch, self._metrics, request.engine, at_least, self._on_late
            )
        else:
            reply, advanced = await self._ask_within(request, timeout)
        verdict = request.judge(reply, self._trusts(request))
        if_busy = if_working(reply, is_sound=self.tally.has_passed or request.is_standard)
        may_be_busy = if_busy is not Verdict.FAILED and not (
            self._waits_until_hung and reply.timed_out
        )
        if (
            verdict is Verdict.FAILED
            and may_be_busy
            and (advanced or await self._is_working(reply, request.engine))
        ):
            verdict = if_busy
        self._was_troubled = may_be_busy and verdict is not Verdict.PASSED
        if verdict is Verdict.FAILED and self._launch.is_probe_unproven(self.kind):
            verdict = Verdict.REJECTED
        # A reload cancels the watch, but an answer that came at the same moment still gets here.
        is_current = health is self._health or health == self._health
        return Attempt(request, reply, verdict if is_current else Verdict.UNKNOWN)

    def _trusts(self, request: Request) -> bool:
        """Returns whether an error counts against the server.

        It does for a launch that has yet to show that it can infer. A launch that already serves is
        not ended by a probe that is new.
        """
        record = self._launch.record
        is_unproven = self.kind == "inference" and record.first_inference == "due"
        return is_unproven or request.digest in (record.trusted_probes or ())

    def count(self, attempt: Attempt) -> Failure | None:
        """Counts an attempt. Returns the failure if this was one failed probe too many."""
        request, reply, verdict = attempt
        self.tally.add(verdict)
        self.latency = self.latency if reply.spared else reply.seconds
        if verdict is Verdict.UNKNOWN:
            return None
        trusted = self._launch.record.trusted_probes or ()
        if verdict is Verdict.PASSED:
            self._launch.note_probe_passed(self.kind)
        if verdict is Verdict.PASSED and request.digest not in trusted:
            self._launch.note_trusted_probes((*trusted[-_MAX_TRUSTED:], request.digest))
        asked = f"{request.path} of engine {request.engine}" if request.engine else request.path
        said = "" if verdict is Verdict.PASSED else f"{asked} {self._describe(attempt)}"
        if verdict is Verdict.REJECTED:
            route_key = "health.timeout" if reply.timed_out else "health.path"
            key = route_key if self.kind == "liveness" else "health.inference"
            step = (
                "give its key in health.headers" if reply.status in (401, 403) else f"correct {key}"
            )
            self.refusal = f"{said}; {step}"
        elif verdict is not Verdict.BUSY:
            self.refusal = None
        streak, limit = self.tally.streak, self._health.failures
        complaint = f"its {self.kind} probe failed ({streak} of {limit} in a row): {said}"
        self._complaint = complaint if streak else None
        measured = bool(self._metrics.last and self._metrics.last.progress)
        if verdict is Verdict.FAILED and reply.timed_out and self._waits_until_hung:
            return failures.silent(self.kind, said, measured=measured)
        self._complain(self._complaint)
        if streak < limit:
            return None
        if attempt.shows_nan:
            return failures.broken_numbers(said)
        return failures.unanswered(
            self.kind, said, limit, timed_out=reply.timed_out, measured=measured
        )

    def _on_late(self, silence: Silence) -> None:
        if self._launch.is_probe_unproven(self.kind):
            return
        # A health route that is late although its process does nothing is not in a queue.
        prompt = self.kind == "liveness" and silence.is_idle and not self._metrics.has_token_counter
        late = self._settings.timeout if prompt else silence.limits[0]
        complaint = f"its {self.kind} probe has had no answer, nor is there any other sign of life"
        self._complain(complaint if silence.seconds >= late else self._complaint)

    async def _ask_within(self, request: Request, timeout: float) -> tuple[Reply, bool]:
        """Returns the reply and, if it is a failure, whether the counters moved meanwhile.

        Only a slow probe reads them, so that an idle node stays idle.
        """
        early: list[asyncio.Future[bool]] = []
        timer = asyncio.get_running_loop().call_later(
            timeout / 4, lambda: early.append(asyncio.ensure_future(self._advanced(request.engine)))
        )
        try:
            reply = await request.ask(timeout)
            timer.cancel()
            failed = reply.timed_out or not reply.ok
            return reply, failed and any(await asyncio.gather(*early))
        finally:
            timer.cancel()
            for reading in early:
                reading.cancel()

    async def _is_working(self, reply: Reply, engine: str | None) -> bool:
        """Returns whether the counters advance. After a quick refusal they get time to do so."""
        if not self._metrics.page:
            return False
        for count in range(1 if reply.timed_out else _READINGS):
            await asyncio.sleep(self._health.timeout / _READINGS if count else 0)
            if await self._advanced(engine):
                return True
        return False

    async def _advanced(self, engine: str | None) -> bool:
        """Returns whether the counters have moved since this probe last read them."""
        reading = await self._metrics.read(max(self._health.timeout, 2.0))
        if reading is None:
            return False
        earlier, self._progress = self._progress, reading.progress_of(engine)
        return earlier not in (None, self._progress)

    def _describe(self, attempt: Attempt) -> str:
        reply = attempt.reply
        if reply.timed_out:
            what = "gave no answer" if reply.status is None else "did not finish its answer"
            return f"{what} in {format_duration(reply.seconds)}"
        text = self._client.redact(self._redact(reply.text[:65536]))
        text = shorten(" ".join(text.split()), 160)
        if reply.status is None:
            return f"can't be reached ({text})"
        unexpected = " without the expected text" if reply.ok else ""
        flaw = " with NaN for a number" if attempt.shows_nan else unexpected
        return f"answered {reply.status}{flaw}" + (f": {text}" if text else "")
