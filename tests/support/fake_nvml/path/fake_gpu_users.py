"""Who is on a fake card. A process takes memory by writing its bytes to the file use.UUID.PID.

Its start time follows them, so that a later process with the same pid does not inherit the memory.
"""

import contextlib
import os
from pathlib import Path


def start_of(pid):
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()


def users_of(folder, gpu):
    """Returns those that are alive, and that the fake CUDA driver has not checkpointed."""
    found = []
    prefix = f"use.{gpu['uuid']}."
    for file in (folder / name for name in os.listdir(folder) if name.startswith(prefix)):
        pid = file.suffix[1:]
        state = Path(os.environ.get("FAKE_CUDA", "/nonexistent"), pid)
        with contextlib.suppress(OSError):
            size, start = file.read_text().split()
            is_alive = Path(f"/proc/{pid}/cmdline").read_bytes() and start_of(pid) == start
            if is_alive and not (state.exists() and state.read_text() == "2"):
                found.append({"pid": int(pid), "memory_bytes": int(size)})
    return found
