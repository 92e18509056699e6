"""Moves processes' GPU memory to the host and back. It runs as a process of its own, as a call
into the driver can hang.

Arguments: "probe"; or "sleep", "wake" or "undo", and pids. It prints the pids that use CUDA, or on
stderr why it failed. Each step begins from the state that the driver reports, so a second run
finishes what a killed one began.

A running release starts this module by name in newly installed code, so the name must stay.
"""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

# From cuda.h.
_RUNNING, _LOCKED, _CHECKPOINTED = 0, 1, 2
_NOT_INITIALIZED = 3  # The driver also says this of a process that uses no CUDA.
_ERRORS = {2: "out of memory", 304: "a system call failed", 801: "not supported"}
_LOCK_TIMEOUT_MS = 30_000  # The work that is on the GPU has this long to end.
_STEPS = {
    "sleep": ((_RUNNING, "Lock"), (_LOCKED, "Checkpoint")),
    "wake": ((_CHECKPOINTED, "Restore"), (_LOCKED, "Unlock")),
}
_STEPS["undo"] = _STEPS["wake"]  # It differs only in that some of its pids may not use CUDA.
_GOALS = {"sleep": _CHECKPOINTED, "wake": _RUNNING, "undo": _RUNNING}


class _Refused(Exception):
    pass


class _Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise _Refused("there is no NVIDIA driver (libcuda.so.1)") from None
        if not hasattr(self._library, "cuCheckpointProcessLock"):
            raise _Refused("this NVIDIA driver has no checkpoints, which came with 570")

    def state(self, pid: int) -> int | None:
        state = ctypes.c_int()
        code = self._library.cuCheckpointProcessGetState(pid, ctypes.byref(state))
        if code == _NOT_INITIALIZED:
            return None
        self._check("GetState", code)
        return state.value

    def call(self, step: str, pid: int) -> None:
        arguments = (ctypes.c_uint * 16)(_LOCK_TIMEOUT_MS if step == "Lock" else 0)
        function = getattr(self._library, f"cuCheckpointProcess{step}")
        code = function(pid, arguments)
        # Without persistence mode a restore needs cuInit, which opens every card and so is slow.
        if (step, code) == ("Restore", _NOT_INITIALIZED):
            code = self._library.cuInit(0) or function(pid, arguments)
        self._check(step, code)

    def _check(self, step: str, code: int) -> None:
        if code:
            what = f" ({_ERRORS[code]})" if code in _ERRORS else ""
            raise _Refused(f"the driver's {step} failed with error {code}{what}")


def _move(driver: _Driver, verb: str, candidates: list[int]) -> list[int]:
    pids = [pid for pid in candidates if driver.state(pid) is not None]
    if not pids or (verb == "wake" and pids != candidates):
        raise _Refused("no process of it uses CUDA" if verb == "sleep" else "a process is gone")
    with ThreadPoolExecutor(len(pids)) as threads:
        # All take one step before any takes the next: one may wait on the GPU for another.
        for before, step in _STEPS[verb]:
            due = [pid for pid in pids if driver.state(pid) == before]
            list(threads.map(driver.call, [step] * len(due), due))
    if any(driver.state(pid) != _GOALS[verb] for pid in pids):
        raise _Refused("the driver has left a process in a failed state")
    return pids


def main() -> int:
    verb, *pids = sys.argv[1:]
    try:
        driver = _Driver()
        print(*(() if verb == "probe" else _move(driver, verb, [*map(int, pids)])))
    except _Refused as why:
        print(why, file=sys.stderr)
        return 1
    return 0
