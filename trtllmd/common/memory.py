"""Keeps long-lived processes small."""

import ctypes
import gc

_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Before the first thread. glibc gives each its own heap, and keeps what is freed there."""
    if option := getattr(ctypes.CDLL(None), "mallopt", None):
        option(_M_ARENA_MAX, 1)


def settle() -> None:
    """After start-up: give back what it used, and never scan what it left for garbage again."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc's
        trim(0)
