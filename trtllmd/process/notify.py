"""What the keeper tells systemd: sd_notify(3), and which process is to succeed it."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path


def notify(*fields: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address:
        return
    # systemd also reads the PID file after a drop-in's ExecStartPost= or ExecReload=, and then
    # takes the heir for the main process. This puts that right.
    fields = (f"MAINPID={os.getpid()}", *fields)
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.settimeout(1)
        abstract = "\0" + address[1:] if address.startswith("@") else address
        sender.sendto("\n".join(fields).encode(errors="replace"), abstract)


def notify_reloading() -> None:
    notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")


def name_heir(pid: int) -> bool:
    """Puts the pid in the unit's PID file. Returns False if that has to wait for a reload's end.

    When the main process dies, systemd follows that file to a new one, and stops nothing. It also
    does so after a reload. So the unit's last reload command writes the keeper's pid there, and
    then its own, which is in /proc until systemd has read the file.
    """
    # $PIDFILE would be missing after an upgrade from a release whose unit had no such file.
    folder = os.environ.get("RUNTIME_DIRECTORY", "").split(":")[0]
    if folder and os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), Path(folder, "heir.pid").open("a+", errors="replace") as file:
            file.seek(0)
            pids = file.read().split()
            if any(os.path.exists(f"/proc/{command}") for command in pids[1:]):
                return False
            if pids != [str(pid)]:
                file.truncate(0)
                file.write(f"{pid}\n")
    return True


def watchdog_interval() -> float | None:
    """Returns how often systemd's watchdog should hear from us, or None if it is off."""
    limit = os.environ.get("WATCHDOG_USEC", "")
    for_us = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(limit) / 1e6 / 4 if for_us and limit.isdecimal() and int(limit) else None
