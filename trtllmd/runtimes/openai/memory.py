"""Holds a server to its `gpu_memory`, by the flag that each has for it.

Only vLLM's is a share of the whole card. The others go by what is free when they start, so their
values are worked out anew for each launch, while nothing else on the card may change.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from trtllmd.allocation.assignment import USUAL_MEMORY, Assignment
from trtllmd.common.errors import Problem, Severity
from trtllmd.common.units import format_size

if TYPE_CHECKING:
    from trtllmd.runtimes.openai.base import OpenAiServer

VLLM_SHARE, SGLANG_SHARE = "--gpu-memory-utilization", "--mem-fraction-static"
# We pass the first of each. The others would overrule it.
_FLAGS = {
    "vllm": (VLLM_SHARE, "--kv-cache-memory-bytes", "--num-gpu-blocks-override"),
    "sglang": (SGLANG_SHARE,),
    "trtllm-serve": ("--kv_cache_free_gpu_memory_fraction", "--free_gpu_memory_fraction"),
    "llama-cpp": ("--fit-target", "-fitt"),
}
# argparse takes the start of a flag for the whole, and vLLM's log suggests --kv-cache-memory.
OFTEN_SHORTENED = {*_FLAGS["vllm"], SGLANG_SHARE}
# With any of these, less is on the GPU than the files hold.
_SHRINKS_WEIGHTS = (
    *("--quantization", "-q", "--cpu-offload-gb"),
    *("--n-gpu-layers", "--gpu-layers", "-ngl", "--override-tensor", "-ot"),
    *("--cpu-moe", "-cmoe", "--n-cpu-moe", "-ncmoe"),
)
# The flags of the other servers leave out their CUDA context, and but for llama.cpp's also their
# working memory. SGLang's own default keeps about this share for that.
_CONTEXT, _WORKING_SHARE = 2**29, 0.15
# A vLLM that fills its card could not wake once another sleeper had left its CUDA context there.
_SLEEPERS_SHARE = "0.9"
_LOADS_ADAPTERS = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def own_share(server: "OpenAiServer") -> float:
    """Returns the share of a card that the slot's `args` give it, or 0."""
    with suppress(ValueError):
        share = float(server.option(VLLM_SHARE, SGLANG_SHARE) or 0)
        return share if 0 < share <= 1 else 0
    return 0


def memory_arguments(server: "OpenAiServer", assignment: Assignment) -> list[str]:
    slot, size = server.settings, server.settings.gpu_memory
    flag, card = _FLAGS[slot.runtime][0], assignment.card_memory or USUAL_MEMORY
    if not assignment.gpus or server.sets(flag):
        return []
    if not size:
        return [flag, _SLEEPERS_SHARE] if flag == VLLM_SHARE and _must_wake_again(server) else []
    if slot.runtime == "vllm":
        return [flag, _fraction(size, card)]
    free = max(assignment.free_memory or card, size)
    if slot.runtime == "llama-cpp":
        return [flag, str(math.ceil((free - size + _CONTEXT) / 2**20))]
    static = size * (1 - _WORKING_SHARE) - _CONTEXT
    # TensorRT-LLM's is a share of what the weights have left.
    weights = (_weights_a_gpu(server) or size / 2) if slot.runtime == "trtllm-serve" else 0
    return [flag, _fraction(static - weights, free - _CONTEXT - weights)]


def _must_wake_again(server: "OpenAiServer") -> bool:
    """Says whether the server must leave room on its card to wake again.

    One that fills its card leaves the serving to its standby, and so needs no such room, unless it
    takes adapters: those that clients have loaded would go to sleep with it.
    """
    takes_adapters = server.variable(_LOADS_ADAPTERS) not in (None, "0", "false", "False")
    return server.way_to_sleep == "server" and (takes_adapters or not server.settings.standby)


def memory_problems(server: "OpenAiServer", assignment: Assignment) -> Iterator[Problem]:
    slot, size = server.settings, server.settings.gpu_memory
    if not size:
        is_bounded = slot.runtime == "llama-cpp" or server.sets(*_FLAGS[slot.runtime])
        if slot.share_gpus and server.gpu_count and not (is_bounded or server.facts.option_keys):
            message = "this server takes nearly all of a card's memory, so the next one there may "
            message += "fail to load. Set gpu_memory instead."
            yield Problem(message, key="share_gpus", severity=Severity.WARNING)
        return
    card = assignment.card_memory or USUAL_MEMORY
    keeps_within = slot.runtime == "vllm" and 0 < own_share(server) * card <= size
    for flag in _FLAGS[slot.runtime]:
        if server.sets(flag) and not (flag == VLLM_SHARE and keeps_within):
            message = f"{flag} contradicts gpu_memory, from which trtllmd sets the limit. Keep one."
            yield Problem(message, key="args")
    if slot.runtime == "llama-cpp" and server.option("--fit", "-fit") == "off":
        yield Problem("with --fit off, nothing holds it to gpu_memory. Keep one.", key="args")
    if (weights := _weights_a_gpu(server)) >= size and not server.sets(*_SHRINKS_WEIGHTS):
        message = f"the weights alone take {format_size(int(weights))} of each of its GPUs. "
        yield Problem(f"{message}Raise it, to leave room for a cache too.", key="gpu_memory")


def _weights_a_gpu(server: "OpenAiServer") -> float:
    return (server.facts.weights or 0) * server.model_copies / max(server.gpu_count, 1)


def _fraction(part: float, whole: float) -> str:
    """Formats a share, rounded down so that those of one card never add up to more than 1."""
    return f"{max(math.floor(part / max(whole, 1) * 10_000), 1) / 10_000:.4f}"
