"""Keeps a killed process from ending, as the freeing of its GPU memory does."""

import contextlib
import ctypes
import os

import pytest

_PTRACE_SEIZE, _ANY_KIND_OF_CHILD = 0x4206, 0x40000000


@contextlib.contextmanager
def slow_death(process):
    """Kills a process that has threads. It ends, and its parent hears of it, after the block.

    The kernel keeps a traced thread until its tracer has waited for it.
    """
    if tuple(map(int, os.uname().release.split(".")[:2])) < (6, 9):
        pytest.skip("this Linux can't show the end of a thread")
    thread = next(one.id for one in process.threads() if one.id != process.pid)
    if ctypes.CDLL(None).ptrace(_PTRACE_SEIZE, thread, None, None) != 0:
        pytest.skip("this user may not trace a process")
    try:
        process.kill()
        yield
    finally:
        os.waitpid(thread, _ANY_KIND_OF_CHILD)
