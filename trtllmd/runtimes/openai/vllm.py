"""`vllm serve`."""

from collections.abc import Mapping
from dataclasses import replace

from trtllmd.allocation.assignment import Assignment
from trtllmd.runtimes.base import ServerTraits
from trtllmd.runtimes.openai.base import LOOPBACK_ONLY, OpenAiServer
from trtllmd.runtimes.spec import MetricNames


class Vllm(OpenAiServer):
    PROGRAM = "vllm"
    METRICS = MetricNames(
        running=("vllm:num_requests_running",),
        queued=("vllm:num_requests_waiting",),
        tokens=("vllm:generation_tokens_total",),
        # A long prompt is counted only with its first token. Until then it fills the KV cache.
        each_step=(
            "vllm:generation_tokens_total",
            "vllm:prompt_tokens_total",
            "vllm:kv_cache_usage_perc",
            "vllm:gpu_cache_usage_perc",
        ),
        cuts_requests=True,
    )
    SIZE_FLAGS = {
        "tp": ("--tensor-parallel-size", "-tp", "--tensor-parallel", "--tensor_parallel_size"),
        "pp": (
            "--pipeline-parallel-size",
            "-pp",
            "--pipeline-parallel",
            "--pipeline_parallel_size",
        ),
        "cp": ("-pcp", "--prefill_context_parallel_size"),
        "dp": ("--data-parallel-size", "-dp", "--data_parallel_size"),
    }
    CONFIG_FLAGS = ("--config",)
    MODEL_FLAGS = ("--model",)
    KEY_VARIABLE = "VLLM_API_KEY"
    SHOWS_LOGPROBS = True

    def first_arguments(self) -> list[str]:
        return ["serve", self.facts.path or ""]

    def more_arguments(self, values: Mapping[str, str]) -> list[str]:
        return self.name_arguments()

    def server(self, assignment: Assignment) -> ServerTraits:
        usual = super().server(assignment)
        return replace(
            usual,
            # An engine that a client has put to sleep can't answer, and is not hung.
            inference=None if self.sets("--enable-sleep-mode") else usual.inference,
            # With no VLLM_PORT, its internal ports are ephemeral ones: outside every pool.
            default_env={"VLLM_HOST_IP": "127.0.0.1", **LOOPBACK_ONLY},
            caches={"VLLM_CACHE_ROOT": "vllm"},
        )
