"""Who holds a TCP port. Other users' sockets can be seen, but not which process has them."""

import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

import psutil

from trtllmd.common.redact import MASK, secrets_in, vllm_keys_in
from trtllmd.common.shortage import SHORTAGES
from trtllmd.common.text import printable, shorten
from trtllmd.host import procfs
from trtllmd.host.ownership import by_pid, is_ours
from trtllmd.host.tcp import ESTABLISHED, entries, listening_inodes

_MAX_COMMAND = 80


class Holder(NamedTuple):
    pid: int | None
    command: str

    def __str__(self) -> str:
        return self.command if self.pid is None else f"pid {self.pid} ({self.command})"


_UNSEEN = Holder(None, "a process of another user or container")


def port_holder(port: int) -> Holder | None:
    """Returns who listens on the port, or else who has a connection from it."""
    inodes = listening_inodes(port) or {
        entry.inode for entry in entries() if entry.port == port and entry.inode != 0
    }
    return _holder_of(inodes) if inodes else None


def is_lingering(port: int) -> bool:
    """Returns whether closed connections, which no process holds, are still on this port."""
    return any(entry.port == port and entry.inode == 0 for entry in entries())


def listener_among(pids: Iterable[int], port: int) -> int | None:
    return _first_owner(pids, listening_inodes(port))


def held_by_stranger(pids: Collection[int], port: int) -> Holder | None:
    """Returns who listens on the port, if it is provably none of `pids` nor a child of theirs."""
    inodes = listening_inodes(port)
    if not inodes or any(_holds(pid, inodes) is not False for pid in pids):
        return None
    holder = _holder_of(inodes)
    if holder.pid is None:
        # If the socket is gone now, one of ours closed it or exited while we looked.
        return holder if inodes & listening_inodes(port) else None
    # It may have been forked since `pids` were listed, or have exited since it was seen.
    return None if is_ours(holder.pid, by_pid(pids)) or not procfs.find(holder.pid) else holder


def open_connections(ports: Collection[int]) -> int:
    return sum(entry.state == ESTABLISHED and entry.port in ports for entry in entries())


def _holds(pid: int, inodes: set[int]) -> bool | None:
    """Returns whether the process has one of these sockets open, or None if we may not look."""
    wanted = {f"socket:[{inode}]" for inode in inodes}
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except PermissionError:
        return None
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        return False
    for descriptor in descriptors:
        try:
            if os.readlink(f"/proc/{pid}/fd/{descriptor}") in wanted:
                return True
        except PermissionError:
            return None
        except OSError:
            continue  # It was closed since the listing.
    return False


def _first_owner(pids: Iterable[int], inodes: set[int]) -> int | None:
    return next((pid for pid in pids if _holds(pid, inodes)), None) if inodes else None


def _holder_of(inodes: set[int]) -> Holder:
    pid = _first_owner(psutil.pids(), inodes)
    if pid is None:
        return _UNSEEN
    try:
        process = psutil.Process(pid)
        program, *args = process.cmdline() or [process.name()]
    except psutil.Error:
        return Holder(pid, "just exited")
    command = " ".join([os.path.basename(program), *args])
    secrets = *secrets_in([program, *args]), *vllm_keys_in([program, *args])
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        command = command.replace(secret, MASK)
    return Holder(pid, shorten(printable(command), _MAX_COMMAND))
