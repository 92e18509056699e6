"""Who holds a TCP port, from /proc. Other users' processes can be seen there but not into."""

import os
from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

import psutil

from trtllmd.common.secrets import MASK, secrets_in
from trtllmd.common.text import printable, shorten

# The `st` column of /proc/net/tcp, from the kernel's tcp_states.h.
_ESTABLISHED, _LISTEN = "01", "0A"
_LONGEST_COMMAND = 80


class Holder(NamedTuple):
    pid: int | None
    command: str

    def __str__(self) -> str:
        return self.command if self.pid is None else f"pid {self.pid} ({self.command})"


_UNSEEN = Holder(None, "a process of another user or container")


class _Socket(NamedTuple):
    port: int
    state: str
    inode: str  # "0" once no process has it open, as in TIME_WAIT


def port_holder(port: int) -> Holder | None:
    """The listener on any address, or else a process that has a connection from this port."""
    inodes = _listeners(port) or {
        socket.inode for socket in _sockets() if socket.port == port and socket.inode != "0"
    }
    return _holder_of(inodes) if inodes else None


def is_lingering(port: int) -> bool:
    """Whether closed connections, which no process holds, are still on this port."""
    return any(socket.port == port and socket.inode == "0" for socket in _sockets())


def listener_among(pids: Iterable[int], port: int) -> int | None:
    return _first_owner(pids, _listeners(port))


def held_by_stranger(pids: Collection[int], port: int) -> Holder | None:
    """Whoever listens on the port, if it is provably none of `pids` and no child of theirs."""
    inodes = _listeners(port)
    if not inodes or any(_holds(pid, inodes) is not False for pid in pids):
        return None
    holder = _holder_of(inodes)
    if holder.pid is None:
        # Or else one of ours closed it, or exited, while we looked.
        return holder if inodes & _listeners(port) else None
    try:
        forked_since = any(parent.pid in pids for parent in psutil.Process(holder.pid).parents())
    except psutil.Error:
        return None
    return None if forked_since or holder.pid in pids else holder


def open_connections(ports: Collection[int]) -> int:
    return sum(socket.state == _ESTABLISHED and socket.port in ports for socket in _sockets())


def _listeners(port: int) -> set[str]:
    # Each table lists its listeners first; a busy server's connections need not be read.
    return {
        socket.inode
        for table in ("tcp", "tcp6")
        for socket in takewhile(lambda socket: socket.state == _LISTEN, _table(table))
        if socket.port == port
    }


def _sockets() -> Iterator[_Socket]:
    yield from _table("tcp")
    yield from _table("tcp6")


def _table(name: str) -> Iterator[_Socket]:
    try:
        with open(f"/proc/net/{name}") as table:
            next(table, None)
            for row in table:
                fields = row.split()
                yield _Socket(int(fields[1].rpartition(":")[2], 16), fields[3], fields[9])
    except FileNotFoundError:
        return  # a kernel without IPv6


def _holds(pid: int, inodes: set[str]) -> bool | None:
    """None: we may not look."""
    wanted = {f"socket:[{inode}]" for inode in inodes}
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except PermissionError:
        return None
    except OSError:
        return False
    for descriptor in descriptors:
        try:
            if os.readlink(f"/proc/{pid}/fd/{descriptor}") in wanted:
                return True
        except PermissionError:
            return None
        except OSError:
            continue  # closed since the listing
    return False


def _first_owner(pids: Iterable[int], inodes: set[str]) -> int | None:
    return next((pid for pid in pids if _holds(pid, inodes)), None) if inodes else None


def _holder_of(inodes: set[str]) -> Holder:
    pid = _first_owner(psutil.pids(), inodes)
    if pid is None:
        return _UNSEEN
    try:
        process = psutil.Process(pid)
        program, *args = process.cmdline() or [process.name()]
    except psutil.Error:
        return Holder(pid, "just exited")
    command = " ".join([os.path.basename(program), *args])
    for secret in sorted(filter(None, secrets_in([program, *args])), key=len, reverse=True):
        command = command.replace(secret, MASK)
    return Holder(pid, shorten(printable(command), _LONGEST_COMMAND))
