"""Keeps long-lived processes small."""

import ctypes
import gc


def settle() -> None:
    """After start-up: give back what it used, and never scan what it left for garbage again."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc's
        trim(0)
