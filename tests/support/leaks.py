"""Finds every process that a test started, without trusting the daemon to know them."""

import contextlib
import random
import re
import resource
from pathlib import Path

import psutil

from tests.support.waiting import alive, until

# Linux ignores this limit, but children inherit it through setsid, a double fork, a cleared
# environment and a change of user, and anyone may read it. The shim marks its group with the soft
# limit, below 2**62; ours is the hard one.
RLIMIT_LOCKS = 10


class Marker:
    def __init__(self):
        self.value = random.SystemRandom().randrange(2**62, 2**63 - 1)
        self.pattern = re.compile(rf"^Max file locks +\S+ +{self.value} ", re.MULTILINE)

    def apply(self):
        """Call between fork and exec."""
        resource.setrlimit(RLIMIT_LOCKS, (self.value, self.value))

    def processes(self, slot=None):
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if self.pattern.search(Path(f"/proc/{pid}/limits").read_text()) and alive(pid):
                    process = psutil.Process(pid)
                    if slot is None or _slot_of(process) == slot:
                        found.append(process)
        return found

    def kill_all(self):
        """Returns a description of each."""
        killed = {}

        def none_left():
            processes = self.processes()
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    killed.setdefault(process.pid, " ".join(process.cmdline())[:300])
                    process.kill()
            return not processes

        until(none_left, "leaked processes to die")
        return [f"{pid}: {command}" for pid, command in killed.items()]


def _slot_of(process):
    """One that cleared its environment is known by the shim above it. A shim is in no slot."""
    if slot := process.environ().get("TRTLLMD_SLOT"):
        return slot
    for ancestor in process.parents():
        if "trtllmd.process.shim" in " ".join(command := ancestor.cmdline()):
            return command[-1]
    return None
