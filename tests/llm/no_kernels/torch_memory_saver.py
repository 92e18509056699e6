"""Lets SGLang answer its calls for sleep on a CPU, where there is no memory to give up."""

from contextlib import nullcontext
from types import SimpleNamespace


def _nothing(*_, **__):
    return nullcontext()


configure_subprocess = _nothing
torch_memory_saver = SimpleNamespace(
    enabled=True, region=_nothing, disable=_nothing, pause=_nothing, resume=_nothing
)
