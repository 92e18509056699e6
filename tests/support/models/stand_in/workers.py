"""MPI workers that each hold some rows of the demo's matrix. Run as a script, it is one of them."""

import os
import shutil
import signal
import threading
import time
from pathlib import Path

from mpi4py import MPI
from weights import SIZE, weight

_LAUNCHERS = ("mpirun", "orted", "prte", "prterun", "trtllmd-shim")


class Pool:
    def __init__(self, comm, ranks):
        self.comm, self.ranks, self.lock = comm, ranks, threading.Lock()

    @classmethod
    def spawn(cls, size):
        return cls(MPI.COMM_SELF.Spawn(shutil.which("python3"), [__file__], size), range(size))

    def product(self, x):
        with self.lock:
            for share, rank in enumerate(self.ranks):
                self.comm.send((x, range(share, SIZE, len(self.ranks))), dest=rank)
            parts = [receive(self.comm, rank) for rank in self.ranks]
        return [sum(column) for column in zip(*parts, strict=True)]

    def close(self):
        for rank in self.ranks:
            self.comm.send(None, dest=rank)
        if self.comm.is_inter:
            self.comm.Disconnect()


def receive(comm, rank):
    while not comm.iprobe(source=rank):  # a blocking recv would spin a core
        time.sleep(0.005)
    return comm.recv(source=rank)


def serve(comm):
    while job := receive(comm, 0):
        x, rows = job
        comm.send([sum(x[r] * weight(r, c) for r in rows) for c in range(SIZE)], dest=0)


def crash(*_):
    """As TensorRT-LLM's spawned workers do, but never to a parent from outside the group."""
    parent = os.getppid()
    if Path(f"/proc/{parent}/comm").read_text().strip() in _LAUNCHERS:
        os.kill(parent, signal.SIGKILL)
    MPI.COMM_WORLD.Abort(1)


if __name__ == "__main__":
    signal.signal(signal.SIGABRT, crash)
    serve(leader := MPI.Comm.Get_parent())
    leader.Disconnect()
