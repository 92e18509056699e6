"""Processes as /proc shows them. The shim imports this, so it imports next to nothing.

An OSError from here means "can't tell", which is never to be taken for "dead".
"""

import ctypes
import os
import resource

from trtllmd.common.shortage import SHORTAGES

# These system calls are made by number, since Pythons built on an old system, as conda's are, lack
# os.pidfd_open. The numbers are the same on every architecture that has CUDA.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
LIBC = ctypes.CDLL(None)

# Linux has ignored this limit since 2.4, yet every child inherits it, whatever it does to its
# session, parent or environment. A launch's own number in it marks the launch's processes.
MARKER_LIMIT = 10  # RLIMIT_LOCKS
_FREE_DESCRIPTORS = 48
_EXITING_OR_SIGNALED = 0x4 | 0x400  # These are task flags, from linux/sched.h.
_SIGKILL_BIT = 1 << 8


class Process:
    """One reading of /proc/PID/stat. A pid can be reused; a pid with its start time is not."""

    __slots__ = ("flags", "name", "parent", "pending", "pid", "start", "state", "threads", "ticks")

    def __init__(self, pid: int, stat: bytes) -> None:
        head, _, tail = stat.rpartition(b")")
        fields = tail.split()
        self.pid = pid
        self.name = head.partition(b"(")[2].decode(errors="replace")
        self.state = fields[0].decode()
        self.parent = int(fields[1])
        self.flags = int(fields[6])
        self.ticks = int(fields[11]) + int(fields[12])  # of CPU time
        self.threads = int(fields[17])
        self.start = int(fields[19])
        self.pending = int(fields[28])  # This is a mask of signals.

    @property
    def alive(self) -> bool:
        # A dying server shows as a zombie while its other threads still hold its GPU memory.
        return self.state not in "ZX" or self.threads > 1

    @property
    def is_ending(self) -> bool:
        """Says whether the main thread is exiting, or has yet to wake up to its SIGKILL."""
        return bool(self.flags & _EXITING_OR_SIGNALED or self.pending & _SIGKILL_BIT)


def read(pid: int, name: str) -> bytes:
    """Reads a file of /proc/PID. It is empty if the process is gone or not ours to see."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        return b""


def listing(pid: int, name: str) -> list[str]:
    """Lists a folder of /proc/PID. It is empty if the process is gone or not ours to see."""
    try:
        return os.listdir(f"/proc/{pid}/{name}")
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        return []


def find(pid: int, start: int | None = None) -> Process | None:
    stat = read(pid, "stat")
    process = Process(pid, stat) if stat else None
    return process if process and start in (None, process.start) else None


def running(pid: int, start: int) -> bool:
    """Returns whether the process is alive. If that can't be told, it counts as alive."""
    try:
        process = find(pid, start)
    except OSError:
        return os.path.exists(f"/proc/{pid}")
    return process is not None and process.alive


def everyone() -> list[Process]:
    return [p for name in os.listdir("/proc") if name.isdigit() and (p := find(int(name)))]


def descendants(roots: list[int], among: list[Process]) -> list[Process]:
    """Returns the descendants of `roots` among these processes, parents first."""
    children: dict[int, list[Process]] = {}
    for process in among:
        children.setdefault(process.parent, []).append(process)
    found = [child for root in roots for child in children.pop(root, ())]
    for process in found:
        found.extend(children.pop(process.pid, ()))
    return found


def family(pid: int) -> list[Process]:
    """Finds the descendants of `pid` without reading all of /proc. It may miss a new one."""
    if not os.path.exists("/proc/thread-self/children"):
        return descendants([pid], everyone())
    found = []
    parents = [pid]
    for parent in parents:
        for thread in listing(parent, "task"):
            for child in map(int, read(parent, f"task/{thread}/children").split()):
                if child not in parents and (p := find(child)) and p.parent == parent:
                    found.append(p)
                    parents.append(child)
    return found


def environment(pid: int) -> dict[str, str]:
    pairs = (os.fsdecode(entry).partition("=") for entry in read(pid, "environ").split(b"\0"))
    return {name: value for name, _, value in pairs}


def marker(pid: int) -> int | None:
    """Returns the process's MARKER_LIMIT. For this user's processes, that needs no descriptor."""
    try:
        return resource.prlimit(pid, MARKER_LIMIT)[0]
    except ProcessLookupError:
        return None
    except OSError:
        limit = read(pid, "limits").partition(b"Max file locks")[2].split(None, 1)
    return int(limit[0]) if limit and limit[0].isdigit() else None


def catches(pid: int, signum: int) -> bool:
    mask = read(pid, "status").partition(b"\nSigCgt:")[2].split(None, 1)
    return bool(mask and int(mask[0], 16) >> (signum - 1) & 1)


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def pid_namespace() -> str:
    """Returns a name for our pid namespace that no later namespace will have."""
    number = os.stat("/proc/self/ns/pid").st_ino
    # The kernel gives a namespace's number to the next container, whose pid 1 starts later.
    first = find(1)
    return f"{number}.{first.start}" if first else str(number)


def can_spare(descriptor: int) -> bool:
    """Returns whether an optional descriptor may stay open and leave enough for real work."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return descriptor < limit - max(_FREE_DESCRIPTORS, limit // 4)


def open_pidfd(pid: int, flags: int = 0) -> int | None:
    """Returns a pidfd, or None if the process is gone or the kernel is older than 5.3."""
    pidfd: int = LIBC.syscall(_PIDFD_OPEN, pid, flags)
    return pidfd if pidfd >= 0 else None


def send(pid: int, start: int, signum: int) -> None:
    """Signals that very process, if we may, and never a later owner of its pid."""
    pidfd = open_pidfd(pid)
    try:
        if find(pid, start) is None:
            return
        if pidfd is None:
            os.kill(pid, signum)
        else:
            LIBC.syscall(_PIDFD_SEND_SIGNAL, pidfd, signum, None, 0)
    except (ProcessLookupError, PermissionError):
        return
    finally:
        if pidfd is not None:
            os.close(pidfd)


def wait_status(pid: int) -> int | None:
    """Returns the wait status of a zombie, or None if it is gone."""
    fields = read(pid, "stat").split()
    return int(fields[-1]) if fields else None


def inner_pid(pid: int) -> int:
    """Returns a process's pid in its own namespace, or 0 if it is gone."""
    pids = read(pid, "status").partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
    return int(pids[-1]) if pids else 0
