"""A failure as it is stored and shown, and those that the daemon finds without a log."""

from typing import Literal

from trtllmd.common.record import Record
from trtllmd.common.text import plural, printable, shorten
from trtllmd.common.units import format_duration, format_size
from trtllmd.diagnose.wording import signal_name

HUNG = "hung"
UNANSWERED = (HUNG, "unhealthy")
START_TIMEOUT = "start-timeout"
RANK_GONE = "rank-gone"
STUB_GONE = "stub-gone"
WORKER_DIED = "worker-died"
GPU_FAULT = "gpu-fault"
DETACHED = "detached"
PORT_HELD = "port-held"  # This is the id of a signature.

XID_ADVICE = (
    "The server's own GPU code faulted. It is restarted only if its probes fail; "
    "if this recurs on one card whatever runs there, cordon the card."
)
# A SIGKILL could be behind these.
MAY_BE_KILLED = ("rank-killed", "engine-died", "stub-dead", STUB_GONE, WORKER_DIED, "shim-lost")
CONTAINER_USER_ADVICE = (
    "The container runs as the daemon's user. "
    'If its image expects root, set container.user = "root".'
)
OOM_ADVICE = (
    "The kernel's OOM killer has struck on this node since the launch: "
    "`journalctl -k` shows whether it was here."
)


class Failure(Record):
    id: str
    cause: str
    advice: str
    rank: int | None = None
    evidence: tuple[str, ...] = ()
    time: float = 0.0
    phase: Literal["load", "serving"] = "load"
    launch: int = 0
    exit_code: int | None = None
    signal: int | None = None
    action: str = ""
    error: str = ""  # the server's own words for it
    log_lost: str = ""  # why its log is not whole


def unanswered(kind: str, said: str, count: int, *, timed_out: bool, measured: bool) -> Failure:
    """Describes probes that kept failing. `measured` says that the slot has progress counters."""
    failed = f"{plural(count, f'{kind} probe')}{' in a row' if count > 1 else ''} failed"
    if timed_out:
        return _hung(failed, f"raise {_timeout_key(kind)}", said, measured=measured)
    return Failure(
        id="unhealthy",
        cause=failed,
        advice="Read the server's answer and its last lines. If it was right to answer so, "
        "correct the probe under `health`.",
        evidence=(said,),
    )


def broken_numbers(said: str) -> Failure:
    return Failure(
        id="unhealthy",
        cause="its output is numerically broken (NaN)",
        advice="Check the weights' files, and the dtype and quantization: float16 overflows in "
        "many models that were trained in bfloat16.",
        evidence=(said,),
    )


def silent(kind: str, said: str, *, measured: bool) -> Failure:
    sign, remedy = f"its {kind} probe got no answer", f"set a long {_timeout_key(kind)}"
    return _hung(sign, remedy, said, measured=measured)


def _hung(sign: str, remedy: str, said: str, *, measured: bool) -> Failure:
    return Failure(
        id=HUNG,
        cause=f"it hung: {sign}" + (", with no progress" if measured else ""),
        advice="Look for a process that is stopped, stuck or spinning. If the server was only "
        f"slow, {remedy}" + ("." if measured else ", or set health.progress.counters."),
        evidence=(said,),
    )


def _timeout_key(kind: str) -> str:
    return "health.timeout" if kind == "liveness" else "health.inference.timeout"


def start_timed_out(seconds: float, last_seen: str) -> Failure:
    return Failure(
        id=START_TIMEOUT,
        cause=f"it was not ready within start_timeout ({format_duration(seconds)})",
        advice="If the model needs longer to load, raise start_timeout. If not, check that the "
        "server listens on the slot's HTTP port and that health.path is its health route.",
        evidence=(f"last seen: {last_seen}",),
    )


def wrong_route(path: str, status: int | None, former: str) -> Failure:
    return Failure(
        id="wrong-route",
        cause=f"it answers {status} to its new health.path, {path}, though {former} says it is up",
        advice="Correct health.path.",
    )


def slow_route(path: str, seconds: float, timeout: float) -> Failure:
    return Failure(
        id="slow-route",
        cause=f"it takes {format_duration(round(seconds, 2))} to answer {path}, and its new "
        f"health.timeout is {format_duration(timeout)}",
        advice="Raise health.timeout, or remove it.",
    )


def rank_gone(rank: int) -> Failure:
    return Failure(
        id=RANK_GONE,
        cause=f"rank {rank} exited while the others ran on",
        advice=f"Read its last lines with `trtllmctl logs SLOT --rank {rank}`.",
        rank=rank,
    )


def stub_gone(rank: int | None, pid: int) -> Failure:
    return Failure(
        id=STUB_GONE,
        cause=f"the Python stub of {'the server' if rank is None else f'rank {rank}'} died",
        advice="The model's Python code crashed or was killed: see `trtllmctl logs SLOT`.",
        rank=rank,
        evidence=(f"triton_python_backend_stub, pid {pid}, is dead",),
    )


def worker_died(name: str, pid: int, number: int, *, hung: bool) -> Failure:
    then = "stopped answering" if hung else "exited with status 0"
    return Failure(
        id=WORKER_DIED,
        cause=f"a worker died of {signal_name(number)}, and the server then {then}",
        advice="Read its last lines with `trtllmctl logs SLOT`.",
        evidence=(f"pid {pid} ({name}) died of signal {number}",),
    )


def worker_died_in_load(name: str, pid: int, code: int) -> Failure:
    """Describes a worker's death. `code` is its exit status, or the negative of its signal."""
    how = _how_it_ended(code)
    return Failure(
        id=WORKER_DIED,
        cause=f"a worker {how} during the load, and the server kept waiting for it",
        advice="Read its last lines with `trtllmctl logs SLOT`.",
        evidence=(f"pid {pid} ({name}) {how}",),
    )


def engine_lost(name: str, pid: int, code: int | None) -> Failure:
    """Describes a worker's end. `code` is None if the server collected its status first."""
    how = "ended" if code is None else _how_it_ended(code)
    return Failure(
        id=WORKER_DIED,
        cause=f"a worker {how}, and the server then failed its health route",
        advice="Read its last lines with `trtllmctl logs SLOT`.",
        evidence=(f"pid {pid} ({name}) {how}",),
    )


def _how_it_ended(code: int) -> str:
    return f"died of {signal_name(-code)}" if code < 0 else f"exited with {code}"


def went_to_background(program: str, left: str) -> Failure:
    return Failure(
        id=DETACHED,
        cause=f"it put {left} in the background and exited, which ends a launch",
        advice=f"Have the slot run the server itself, in the foreground, in place of {program}. "
        "In a shell script, use `exec` and no `&`. For NVIDIA's launch_triton_server.py, "
        "`trtllmd import` writes the slot.",
    )


def gpu_fault(uuid: str, what: str) -> Failure:
    return Failure(
        id=GPU_FAULT,
        cause=f"{uuid} failed: {what}",
        advice=f"Have the card reset or replaced, then run `trtllmctl uncordon {uuid}`.",
    )


def over_memory(limit: int | None) -> Failure:
    if limit is None:
        cause, advice = "the node ran out of memory", "Free memory, or run fewer slots here."
    else:
        cause = f"it went over memory_max ({format_size(limit)})"
        advice = "Raise memory_max, or lower what the server keeps in host memory."
    return Failure(id="host-memory", cause=f"{cause}, and the kernel killed it", advice=advice)


def not_runnable(program: str, error: str) -> Failure:
    return Failure(
        id="not-runnable",
        cause=f"{program} could not be run",
        advice="Check that it is a program for this machine, or a script whose first line names "
        "an interpreter that exists.",
        evidence=(error,),
    )


def container_not_started(error: str) -> Failure:
    advice = "`trtllmd plan` shows the engine's command. Check container.args and the mounts."
    if "/bin/sh" in error:
        advice = "The image needs a /bin/sh, and the engine must run on this host."
    elif "gpu" in error.lower() or "nvidia" in error.lower():
        advice = "See that nvidia-container-toolkit is installed, and its CDI spec up to date."
    return Failure(
        id="container-not-started",
        cause=f"its container could not be started: {shorten(error, 240)}",
        advice=advice,
        error=shorten(printable(error), 2000),
    )


def container_lost() -> Failure:
    return Failure(
        id="container-lost",
        cause="its container was stopped from outside",
        advice="Someone stopped or removed it, or Docker was restarted without live-restore: "
        "see `journalctl -u docker`. To stop a slot, use `trtllmctl stop`.",
    )


def undiagnosed() -> Failure:
    return Failure(
        id="unknown",
        cause="it ended, and its log could not be examined",
        advice="Read `trtllmctl logs SLOT`, and report the error in the daemon's log as a bug.",
    )


def shim_never_ran() -> Failure:
    return Failure(
        id="shim-lost",
        cause="its shim ended before it had started the server",
        advice="If trtllmd is being reinstalled, let that finish and run `trtllmctl upgrade`. "
        "Otherwise check that its Python and its files are still in place.",
    )


def shim_lost() -> Failure:
    return Failure(
        id="shim-lost",
        cause="its shim, the process that keeps its log, was killed",
        advice="Find what sent it SIGKILL. A crashing TensorRT-LLM worker can kill its parent.",
    )
