"""`vllm serve`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.errors import Problem, Severity
from trtllmd.common.record import changed
from trtllmd.models.facts import Parallelism
from trtllmd.runtimes.base import ServerTraits
from trtllmd.runtimes.openai import sleep
from trtllmd.runtimes.openai.base import (
    CLASSIFY,
    COMPLETIONS,
    EMBEDDINGS,
    HUB_FLAGS,
    LOOPBACK_ONLY,
    NO_HTTP,
    OWN_PROBE,
    POOLING,
    RERANK,
    OpenAiServer,
)
from trtllmd.runtimes.openai.memory import VLLM_SHARE
from trtllmd.runtimes.spec import MetricNames

_LOCAL_SIZE, _RANK = ("--data-parallel-size-local", "-dpl"), ("--data-parallel-rank", "-dpn")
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
        "tp": ("--tensor-parallel-size", "-tp", "--tensor-parallel"),
        "pp": ("--pipeline-parallel-size", "-pp", "--pipeline-parallel"),
        "cp": ("-pcp", "--prefill-context-parallel-size"),
        "dp": ("--data-parallel-size", "-dp"),
    }
    CONFIG_FLAGS = ("--config",)
    MODEL_FLAGS = ("--model",)
    KEY_VARIABLE = "VLLM_API_KEY"
    SHOWS_LOGPROBS = True
    SLEEPS = sleep.VLLM
    NEEDS_BARE_CONFIG = True
    NODES_FLAGS = ("--nnodes", "-n")
    VALUES_IN_FILE = (*HUB_FLAGS, VLLM_SHARE, "--device-ids", *NODES_FLAGS, *_LOCAL_SIZE)
    REFUSED = dict.fromkeys(("--grpc", "--uds", "--headless"), NO_HTTP)
    # It mounts only the routes that the model serves. The last came with 0.36.
    PROBED_ROUTES = (COMPLETIONS, EMBEDDINGS, RERANK, CLASSIFY, POOLING, OWN_PROBE)

    @property
    def sizes(self) -> Parallelism:
        """Returns the sizes, counting only the data-parallel engines that this server starts."""
        local = "1" if self.sets(*_RANK) else self.option(*_LOCAL_SIZE) or ""
        is_given = re.fullmatch("[1-9][0-9]{0,2}", local)
        return changed(super().sizes, dp=int(local)) if is_given else super().sizes

    def problems(self, assignment: Assignment) -> Iterator[Problem]:
        yield from super().problems(assignment)
        own = {str(number) for number in range(self.gpu_count)}
        ids = {one.strip() for one in (self.option("--device-ids") or "").split(",")}
        if self.sets("--device-ids") and not ids <= own:
            message = "--device-ids may only count the slot's own GPUs, from 0, as in 0,1. "
            yield Problem(f"{message}To choose cards, use the key gpus.", key="args")
        if self.sets("--disable-log-stats"):
            message = (
                "with --disable-log-stats there are no token counters, so a hang takes over 4 "
                "minutes to notice, a longer queue is taken for one, and status shows no load."
            )
            yield Problem(message, key="args", severity=Severity.NOTE)
        if ".gguf" in (self.model_source or ""):
            message = "from 0.33 on, vLLM loads a GGUF file only if its GGUF plugin is installed."
            yield Problem(message, key="model", severity=Severity.NOTE)
        probe = self.settings.health.inference
        if OWN_PROBE in self.likely_routes and probe.enabled and not probe.path:
            message = f"the only probe for this model is {OWN_PROBE}, which needs vLLM 0.36. "
            message += "On an older one, a hang goes unnoticed."
            yield Problem(message, key="model", severity=Severity.NOTE)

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
        """Returns the routes that show whether a client has put the engine to sleep or paused it.

        Such an engine can't answer, and is not hung.
        """
        if self.sleep_support:  # No client can do that.
            return ()
        takes_orders = self.variable("VLLM_SERVER_DEV_MODE") not in (None, "0")
        if not self.sets("--enable-sleep-mode"):
            return (_SLEEPS,) if takes_orders else ()
        return (_IS_OLD, _IS_PREPARED, _SLEEPS) if takes_orders else (_IS_PREPARED, _SLEEPS)
