"""Says why a launch ended."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.folder_calls import NO_ANSWER, Hung
from trtllmd.common.record import changed
from trtllmd.common.tasks import first, in_thread
from trtllmd.common.text import printable, shorten
from trtllmd.common.units import format_duration
from trtllmd.diagnose import failures
from trtllmd.diagnose.excerpt import Excerpt, LastWords, LogExcerpt
from trtllmd.diagnose.failures import Failure
from trtllmd.diagnose.log_cause import Cause, find_cause, says_it_died
from trtllmd.diagnose.signatures import RetryRule
from trtllmd.diagnose.wording import signal_name
from trtllmd.groups.base import Backend
from trtllmd.logs.lines import Line
from trtllmd.logs.reader import Position, before, end_of
from trtllmd.logs.tail import tail
from trtllmd.logs.writer import NOTE, log_parts
from trtllmd.slot.launch import DeadWorker, Launch
from trtllmd.state.internal_errors import InternalErrors
from trtllmd.state.live_config import LiveConfig

_LAST_LINES = 5
_EVIDENCE_TIMEOUT = 3.0
_LOG_TIMEOUT, _SEARCH_TIMEOUT = 2.0, 60.0
_LINES_AT_EXIT = 50
_UNSEEN_LOG = 64 * 1024  # This much counts of a log that was written before this daemon came.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
# A server that ran on for longer had survived its worker. To be found hung takes longer.
_WORKER_TO_EXIT, _WORKER_TO_HANG = 60.0, 300.0
_LAUNCHER_LIFE = 60.0  # A command that ran for longer did more than start something.


class Diagnosis(NamedTuple):
    failure: Failure
    retry: RetryRule
    clean: bool = False  # it ended by itself, as it was meant to


class Postmortem:
    def __init__(
        self,
        backend: Backend,
        config: LiveConfig,
        errors: InternalErrors,
        redact: Callable[[str], str],
        describe_gpus: Callable[[Assignment], Awaitable[list[str]]],
        neighbours_over: Callable[[Launch], Awaitable[list[str]]],
    ) -> None:
        self._backend, self._config, self._errors, self._redact = backend, config, errors, redact
        self._describe_gpus, self._neighbours_over = describe_gpus, neighbours_over

    async def keep_evidence(self, launch: Launch) -> None:
        """Adds to the launch's failure what can be seen only before the group is killed."""

        def add(lines: list[str], stopped_rank: int | None = None) -> None:
            if failure := launch.record.condemned:
                if failure.id == failures.HUNG and stopped_rank is not None:
                    failure = changed(failure, rank=stopped_rank)
                launch.note_failure(changed(failure, evidence=(*failure.evidence, *lines)))

        async def processes_and_log() -> None:
            ranks = {process.pid: rank for rank, process in launch.record.ranks.items()}
            add(*await launch.group.snapshot(ranks))
            add([f"log: {line}" for line in await _tail(launch, _LAST_LINES) if line.text.strip()])

        async def gpus() -> None:
            add(await self._describe_gpus(launch.assignment))

        if _has_lost_engine(launch):  # What is left of it has nothing to show.
            return
        for gather in (processes_and_log, gpus):
            await first(gather(), timeout=_EVIDENCE_TIMEOUT)

    async def review_stop(self, launch: Launch) -> None:
        """Warns if the log says that the server gave up on some requests in its drain."""
        marker = launch.spec.cut_marker
        if marker and any(marker in line.text for line in await _tail(launch, _LINES_AT_EXIT)):
            timeout = format_duration(launch.record.blueprint.settings.stop_timeout)
            launch.note_stop_warning(
                "it ran out of time for its drain, and cut any request that was left; "
                f"raise stop_timeout ({timeout})"
            )

    async def examine(self, launch: Launch, suspect_from: Position | None) -> Diagnosis:
        """Says why the launch ended. Call it once the group is gone, and before it is released."""
        try:
            found = await self._from_log_or_memory(launch, suspect_from)
        except Exception as error:  # no fault in a diagnosis may keep a slot from restarting
            self._errors.report(error, False)
            found = Diagnosis(launch.record.condemned or failures.undiagnosed(), "yes")
        return found._replace(
            failure=self._completed(launch, await self._blamed(launch, found.failure))
        )

    async def _blamed(self, launch: Launch, failure: Failure) -> Failure:
        """Adds to the failure any neighbour that takes more of the card than it has declared."""
        if not launch.assignment.shared or failure.id == failures.GPU_FAULT:
            return failure
        asking = asyncio.ensure_future(self._neighbours_over(launch))
        if await first(asking, timeout=_EVIDENCE_TIMEOUT) is None or not (over := asking.result()):
            return failure
        advice = f"First lower that slot's use, or raise its gpu_memory. {failure.advice}"
        return changed(failure, cause=f"{failure.cause}, while {over[0]}", advice=advice)

    async def _from_log_or_memory(self, launch: Launch, suspect_from: Position | None) -> Diagnosis:
        log, number = launch.log, launch.record.number

        def from_log() -> Diagnosis:
            start = suspect_from or before(log.path, end_of(log.path, number), _UNSEEN_LOG)
            return self._examine(launch, LogExcerpt(log.path, start), "")

        async def from_memory(lost: str) -> Diagnosis:
            words = LastWords(launch.group.last_words())
            return await in_thread(self._examine, launch, words, lost)

        trouble = launch.group.status().log_trouble
        try:
            if number not in dict(await log.call(partial(log_parts, log.path), _LOG_TIMEOUT)):
                trouble = trouble or "it was removed, or can't be read"
            if not trouble:
                found = await log.call(from_log, _SEARCH_TIMEOUT)
                # The cause may have been in a gap near the log's end.
                gap = found.failure.id == "unknown" and found.failure.log_lost
                return await from_memory(gap) if gap and launch.group.last_words() else found
        except Hung:
            trouble = NO_ANSWER
        return await from_memory(f"its log in {log.path} was lost: {trouble}")

    def _examine(self, launch: Launch, log: Excerpt, lost: str) -> Diagnosis:
        failure, retry, _ = self._explain(launch, log)
        is_zero = not launch.record.condemned and launch.group.status().returncode == 0
        clean = (
            is_zero and launch.spec.may_finish and not says_it_died(self._config.signatures, log)
        )
        is_silent = failure.id == "unknown" and not failure.error
        if is_zero and _dead_worker(launch):
            clean = False
        elif is_zero and _has_detached(launch):
            program = launch.record.blueprint.settings.command or launch.spec.argv
            script = next((word for word in program if word.endswith((".py", ".sh"))), program[0])
            failure = failures.went_to_background(script, launch.group.status().left)
            # With no health route, it may be a job that left a helper.
            if launch.spec.probes.ready_path:
                retry, clean = "once", False
        notes = (line.text for line in reversed(log.ending) if line.text.startswith(NOTE))
        lost = lost or next(notes, "").removeprefix(NOTE)
        if lost and is_silent and failure.id == "unknown":
            advice = "Mend node.log_dir, so that the next failure leaves a log."
            failure = changed(failure, advice=advice)
        return Diagnosis(changed(failure, log_lost=lost), retry, clean)

    def _explain(self, launch: Launch, log: Excerpt) -> Diagnosis:
        record, status = launch.record, launch.group.status()
        ours = record.condemned
        if status.error and launch.spec.container:
            return Diagnosis(
                failures.container_not_started(self._redact(status.error)), "when-clear"
            )
        if status.container_lost and ours is None:
            return Diagnosis(failures.container_lost(), "when-clear")
        if status.error:
            return Diagnosis(failures.not_runnable(launch.spec.argv[0], status.error), "yes")
        if ours and ours.id == failures.GPU_FAULT:
            return Diagnosis(ours, "when-clear")
        if launch.group.was_oom_killed():
            is_limited = self._backend.limits_memory or launch.spec.container
            limit = record.blueprint.settings.memory_max if is_limited else None
            return Diagnosis(failures.over_memory(limit), "yes")
        if ours is None and status.returncode is None:
            lost = failures.shim_lost() if status.child else failures.shim_never_ran()
            return Diagnosis(lost, "yes")
        found = find_cause(
            self._config.signatures,
            log,
            None if ours else status.returncode,
            served=record.ready is not None,
            redact=self._redact,
        )
        logged = _as_failure(found)
        if ours is None:
            return Diagnosis(
                _with_dead_worker(launch, logged) if found.is_vague else logged, found.retry
            )
        if ours.id in failures.UNANSWERED and (worker := _dead_worker(launch)):
            seen = failures.worker_died(worker.name, worker.pid, worker.signal, hung=True)
            ours = changed(seen, evidence=(*seen.evidence, ours.cause, *ours.evidence))
        if not found.is_known or (found.is_vague and _has_lost_engine(launch)):
            return Diagnosis(ours, "yes")
        # A timeout or a missing rank is only a symptom, so a cause in the log comes first. But a
        # slow load may have logged any error, and only a signature knows one that ends a load.
        has_died = ours.id == failures.RANK_GONE or _has_lost_engine(launch)
        if has_died or (ours.id == failures.START_TIMEOUT and found.id != "unknown"):
            evidence = (*logged.evidence, ours.cause, *ours.evidence)
            return Diagnosis(changed(logged, evidence=evidence), found.retry)
        evidence = (*ours.evidence, f"the log suggests: {found.cause}", *logged.evidence[:1])
        return Diagnosis(changed(ours, evidence=evidence, error=found.error), "yes")

    def _completed(self, launch: Launch, failure: Failure) -> Failure:
        record, advice = launch.record, failure.advice.replace(" SLOT", f" {launch.name}")
        kills = self._backend.oom_kills() if failure.id in failures.MAY_BE_KILLED else None
        if kills is not None and record.oom_kills is not None and kills > record.oom_kills:
            advice = f"{failures.OOM_ADVICE} {advice}"
        if _lacks_rights_in_container(launch, failure):
            advice = f"{failures.CONTAINER_USER_ADVICE} {advice}"
        # If the daemon ended it, the exit status is only our own SIGKILL.
        code = None if record.condemned else launch.group.status().returncode
        evidence = (*failure.evidence, *launch.xids, *filter(None, [failure.log_lost]))
        return changed(
            failure,
            cause=printable(self._redact(failure.cause)),
            advice=advice,
            evidence=tuple(shorten(printable(self._redact(line)), 300) for line in evidence),
            log_lost=shorten(printable(failure.log_lost), 300),
            time=time.time() - time.monotonic() + ended_at(launch),
            phase="load" if record.ready is None else "serving",
            launch=record.number,
            exit_code=code if code is not None and code >= 0 else None,
            signal=-code if code is not None and code < 0 else None,
        )


async def _tail(launch: Launch, count: int) -> list[Line]:
    reading = partial(tail, launch.log.path, launch.record.number, count)
    with suppress(Hung):
        return (await launch.log.call(reading, _LOG_TIMEOUT))[0]
    return []


def _with_dead_worker(launch: Launch, vague: Failure) -> Failure:
    """Adds a worker's death that the daemon saw to a failure whose log does not say why."""
    code = launch.group.status().returncode
    if (worker := _dead_worker(launch)) is None:
        return vague
    if code and worker.signal == signal.SIGKILL and worker.time > ended_at(launch):
        return vague  # The workers that a server leaves behind are killed by its shim.
    seen = failures.worker_died(worker.name, worker.pid, worker.signal, hung=False)
    died = f"a worker died of {signal_name(worker.signal)}"
    then = f"reported: {shorten(vague.error, 200)}" if vague.error else f"exited with status {code}"
    return changed(
        vague,
        id=seen.id if vague.id == "unknown" else vague.id,
        cause=f"{died}, and the server then {then}",
        advice=seen.advice,
        evidence=(*seen.evidence, *vague.evidence),
    )


def _dead_worker(launch: Launch) -> DeadWorker | None:
    """Returns the worker whose death likely ended the launch, if there is one.

    After its engine has died vLLM exits with 0, and SGLang may just stop answering.
    """
    window = _WORKER_TO_HANG if launch.record.condemned else _WORKER_TO_EXIT
    # A job may kill its own workers when it is done; a server is never done.
    is_server = launch.spec.probes.ready_path is not None
    for worker in launch.dead_workers:
        fatal = worker.signal in _CRASHES or (is_server and worker.signal == signal.SIGKILL)
        if fatal and ended_at(launch) - worker.time < window:
            return worker
    return None


def _has_lost_engine(launch: Launch) -> bool:
    """Says whether the daemon ends a server that has served, since one of its workers has died."""
    ours = launch.record.condemned
    return bool(ours and ours.id == failures.WORKER_DIED and launch.record.ready is not None)


def _has_detached(launch: Launch) -> bool:
    has_answered = launch.record.ready is not None and launch.spec.probes.ready_path is not None
    was_brief = ended_at(launch) - launch.record.started < _LAUNCHER_LIFE
    return bool(launch.group.status().left) and was_brief and not has_answered


def _as_failure(found: Cause) -> Failure:
    return Failure(
        id=found.id,
        cause=found.cause,
        advice=found.advice,
        rank=found.rank,
        evidence=tuple(found.evidence),
        error=found.error,
    )


def ended_at(launch: Launch) -> float:
    return launch.group.status().ended or time.monotonic()


def _lacks_rights_in_container(launch: Launch, failure: Failure) -> bool:
    blueprint = launch.record.blueprint
    settings, facts = blueprint.settings.container, blueprint.survey.container
    is_ours = settings and facts and not (settings.user or facts.user.startswith("0:"))
    return bool(is_ours) and "permission denied" in f"{failure.cause} {failure.error}".lower()
