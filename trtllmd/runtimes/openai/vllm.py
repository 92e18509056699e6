"""`vllm serve`."""

from collections.abc import Mapping
from dataclasses import replace

from trtllmd.allocation.assignment import Assignment
from trtllmd.runtimes.base import ServerTraits
from trtllmd.runtimes.openai.base import LOOPBACK_ONLY, OpenAiServer
from trtllmd.runtimes.spec import MetricNames

_SLEEPS = ("/is_sleeping", r'"is_sleeping": ?true')  # Only development mode has this route.
_IS_PREPARED = ("/checkpoint/status", r'"(preparing|prepared|restoring)"')
# In old releases a request that meets a client's /sleep runs on freed memory.
_IS_OLD = ("/version", r'"0\.([12]?\d|3[0-2])\.')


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
        engine_label="engine",
        engine_header="X-data-parallel-rank",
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
        return replace(
            super().server(assignment),
            signs_of_sleep=self._signs_of_sleep,
            # With no VLLM_PORT, its internal ports are ephemeral ones: outside every pool.
            default_env={"VLLM_HOST_IP": "127.0.0.1", **LOOPBACK_ONLY},
            caches={"VLLM_CACHE_ROOT": "vllm"},
        )

    @property
    def _signs_of_sleep(self) -> tuple[tuple[str, str], ...]:
        """An engine that a client has put to sleep or paused can't answer, and is not hung."""
        takes_orders = self.variable("VLLM_SERVER_DEV_MODE") not in (None, "0")
        if not self.sets("--enable-sleep-mode"):
            return (_SLEEPS,) if takes_orders else ()
        return (_IS_OLD, _IS_PREPARED, _SLEEPS) if takes_orders else (_IS_PREPARED, _SLEEPS)
