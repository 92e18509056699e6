"""SGLang's server."""

import os
from collections.abc import Mapping
from dataclasses import replace

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.record import changed
from trtllmd.models.facts import Parallelism
from trtllmd.runtimes.base import ServerTraits
from trtllmd.runtimes.openai.base import LOOPBACK_ONLY, OpenAiServer
from trtllmd.runtimes.spec import MetricNames

_DERIVED_PORTS = 8  # data-parallel attention takes these after its first, and one for each rank


class Sglang(OpenAiServer):
    PROGRAM = "python3"
    METRICS = MetricNames(
        running=("sglang:num_running_reqs",),
        queued=("sglang:num_queue_reqs",),
        tokens=('sglang:realtime_tokens_total{mode="decode"}', "sglang:generation_tokens_total"),
        each_step=("sglang:realtime_tokens_total",),  # not in 0.4
        each_request=("sglang:generation_tokens_total", "sglang:prompt_tokens_total"),
    )
    SIZE_FLAGS = {
        "tp": ("--tp-size", "--tp", "--tensor-parallel-size", "--tensor-parallel", "--tp_size"),
        "pp": ("--pp-size", "--pp", "--pipeline-parallel-size", "--pp_size"),
        "dp": ("--dp-size", "--dp", "--data-parallel-size", "--dp_size"),
    }
    CONFIG_FLAGS = ("--config",)
    MODEL_FLAGS = ("--model-path", "--model")

    @property
    def sizes(self) -> Parallelism:
        """Data-parallel attention divides the tensor-parallel GPUs, and adds none."""
        return changed(super().sizes, dp=None) if self._has_dp_attention else super().sizes

    @property
    def splits_heads(self) -> bool:
        return not (self._has_dp_attention or self.sets("--attn-dp-size", "--attn-cp-size"))

    @property
    def internal_ports(self) -> dict[str, int]:
        """Left alone, old versions take a random port a little above the HTTP port: in our pool."""
        # Whole copies of the model each need a port of their own, and no flag gives them that.
        if (self.sizes.dp or 1) > 1 or self.sets("--dist-init-addr", "--nccl-port"):
            return {}
        return {"dist": 1 if self.splits_heads else 1 + _DERIVED_PORTS + self.gpu_count}

    def first_arguments(self) -> list[str]:
        is_command = os.path.basename(self.executables[0]) == "sglang"
        module = ["serve"] if is_command else ["-m", "sglang.launch_server"]
        return [*module, *super().first_arguments()]

    def more_arguments(self, values: Mapping[str, str]) -> list[str]:
        argv = ["--enable-metrics", *self.name_arguments()]
        if self.internal_ports:
            argv += ["--dist-init-addr", f"127.0.0.1:{values.get('dist_port')}"]
        return argv

    def server(self, assignment: Assignment) -> ServerTraits:
        usual = super().server(assignment)
        return replace(
            usual,
            # No route says whether a client has released its memory, and a probe would then end it.
            inference=None if self.sets("--enable-memory-saver") else usual.inference,
            default_env={
                # Or else /health generates, takes a second or more, and fails during a JIT step.
                "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
                "SGLANG_HOST_IP": "127.0.0.1",
                **LOOPBACK_ONLY,
            },
            caches={"SGLANG_CACHE_DIR": "sglang"},
        )

    @property
    def _has_dp_attention(self) -> bool:
        return self.sets("--enable-dp-attention")
