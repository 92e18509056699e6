"""CUDA checkpoints, through the helper process. Every call blocks, and has a deadline.

A call raises OSError if the daemon is short of descriptors or memory. It has then done nothing.
"""

import subprocess
from collections.abc import Sequence

from trtllmd.common.python import python_argv
from trtllmd.common.shortage import SHORTAGES
from trtllmd.common.text import printable, shorten
from trtllmd.common.units import format_duration

_MIN_TIMEOUT = 60.0
_SLOWEST_BYTES_A_SECOND = 2**28  # a sixth of what an H100 was seen to do


class CheckpointError(Exception):
    """A checkpoint or a restore failed. The text is one sentence, with no full stop."""


def unfit() -> str | None:
    """Returns why this driver can't take checkpoints, or None if it can."""
    try:
        _helper("probe", (), 0)
    except CheckpointError as error:
        return str(error)
    return None


def take(pids: Sequence[int], size: int) -> list[int]:
    """Moves the processes' GPU memory to the host. Returns the pids that were on the GPU."""
    return _helper("sleep", pids, size)


def restore(pids: Sequence[int], size: int) -> None:
    """Moves their memory back to the GPU. A failure is final, even one for lack of room."""
    _helper("wake", pids, size)


def undo(pids: Sequence[int], size: int) -> None:
    """Lets those of these processes run again that a failed `take` has stopped."""
    _helper("undo", pids, size)


def _helper(verb: str, pids: Sequence[int], size: int) -> list[int]:
    argv = python_argv("trtllmd.gpu.checkpoint_helper", verb, *map(str, pids), bare=True)
    timeout = _MIN_TIMEOUT + size / _SLOWEST_BYTES_A_SECOND
    try:
        helper = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        raise CheckpointError(f"its helper can't be run: {error.strerror}") from None
    try:
        out, errors = helper.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        helper.kill()  # Don't wait for it: it may be stuck in the driver.
        raise CheckpointError(f"the driver gave no answer in {format_duration(timeout)}") from None
    if helper.returncode:
        said = errors.strip().rpartition("\n")[2] or f"its helper ended with {helper.returncode}"
        raise CheckpointError(shorten(printable(said), 200))
    return [int(word) for word in out.split()]
