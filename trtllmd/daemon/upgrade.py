"""Asks newly installed code whether it can replace this daemon. `cli.upgrade` answers."""

import errno
import os
import subprocess

from trtllmd.common.python import python_argv
from trtllmd.host import procfs
from trtllmd.node.errors import Refused
from trtllmd.process.keeper import KeeperState

_TIMEOUT = 120


def try_new_code(keeper_state: KeeperState) -> str:
    """Returns the new code's version, or raises Refused. This call blocks."""
    argv = python_argv("trtllmd.cli.upgrade", keeper_state.dump())
    try:
        status, out, errors = _run(argv)
    except OSError as error:
        why = error.strerror
        raise Refused(f"the installed code can't be tried ({why}); nothing changed.") from None
    if status != 0 or not out.strip():
        said = errors.strip().splitlines() or [f"it exited with {status}"]
        raise Refused(
            f"the installed code failed its check, so nothing changed: {said[-1].rstrip('.')}. "
            "Mend that, or install the working version again: a respawn would run this one."
        )
    return out.split()[-1]


def _run(argv: list[str]) -> tuple[int, str, str]:
    child = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    has_exited = False
    for _ in range(_TIMEOUT):
        try:
            out, errors = child.communicate(timeout=1)
            status = child.returncode
        except subprocess.TimeoutExpired as late:
            # A thread that waits on a dead mount can keep a process from ending after its exit.
            if not has_exited:
                process = procfs.find(child.pid)
                has_exited = bool(process and process.state == "Z")
                continue
            out, errors = late.stdout or b"", late.stderr or b""
            status = os.waitstatus_to_exitcode(procfs.wait_status(child.pid) or 0)
        return status, out.decode(errors="replace"), errors.decode(errors="replace")
    child.kill()
    raise TimeoutError(errno.ETIMEDOUT, "it did not finish in time")
