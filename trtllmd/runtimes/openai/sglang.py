"""SGLang's server."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.errors import Problem, Severity
from trtllmd.common.record import changed
from trtllmd.models.facts import Parallelism
from trtllmd.models.files import Unreadable, list_folder
from trtllmd.runtimes.base import ServerTraits
from trtllmd.runtimes.openai import sleep
from trtllmd.runtimes.openai.base import (
    COMPLETIONS,
    EMBEDDINGS,
    HUB_FLAGS,
    LOOPBACK_ONLY,
    NO_HTTP,
    OWN_PROBE,
    OpenAiServer,
)
from trtllmd.runtimes.spec import MetricNames

# Data-parallel attention takes this many ports after its first, and one for each rank.
_DERIVED_PORTS = 8
_ATTENTION_SIZES = (
    "--attn-dp-size",
    "--attention-data-parallel-size",
    "--attn-cp-size",
    "--attention-context-parallel-size",
)
_ADMIN_KEY = "--admin-api-key"
_USUAL_PLACEMENT = {"--base-gpu-id": "0", "--gpu-id-step": "1"}


class Sglang(OpenAiServer):
    PROGRAM = "python3"
    SLEEP_KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"  # Without a key, 1.0 refuses all calls for sleep.
    METRICS = MetricNames(
        # With priority scheduling, each of these has its total and a part for every priority.
        running=('sglang:num_running_reqs{priority=""}',),
        queued=('sglang:num_queue_reqs{priority=""}',),
        tokens=('sglang:realtime_tokens_total{mode="decode"}', "sglang:generation_tokens_total"),
        each_step=("sglang:realtime_tokens_total",),  # not in 0.4
        each_request=("sglang:generation_tokens_total", "sglang:prompt_tokens_total"),
    )
    SIZE_FLAGS = {
        "tp": ("--tp-size", "--tp", "--tensor-parallel-size", "--tensor-parallel"),
        "pp": ("--pp-size", "--pp", "--pipeline-parallel-size"),
        "dp": ("--dp-size", "--dp", "--data-parallel-size"),
    }
    CONFIG_FLAGS = ("--config",)
    MODEL_FLAGS = ("--model-path", "--model")
    NEEDS_BARE_CONFIG = True
    NODES_FLAGS = ("--nnodes",)
    VALUES_IN_FILE = (*HUB_FLAGS, *NODES_FLAGS, *_USUAL_PLACEMENT)
    REFUSED = {"--grpc-mode": NO_HTTP}
    SLEEPS = sleep.SGLANG
    # The last serves any other model, and the prefill and decode roles.
    PROBED_ROUTES = (COMPLETIONS, EMBEDDINGS, OWN_PROBE)

    def check_files(self, path: str) -> None:
        super().check_files(path)
        names = list_folder(path) if os.path.isdir(path) else []
        if "model_index.json" in names and "config.json" not in names and not self._is_command:
            message = f"{path} is a diffusion model, which this server can't load. Run "
            message += '`sglang serve` with --num-gpus, under runtime = "command".'
            raise Unreadable(message, severity=Severity.ERROR)

    def problems(self, assignment: Assignment) -> Iterator[Problem]:
        yield from super().problems(assignment)
        if self.sleep_support and self.sets(_ADMIN_KEY) and not self.value_of(_ADMIN_KEY):
            message = "its sleep needs the admin key, which trtllmd does not read from --config. "
            message += f"Move it to env_file, as {self.SLEEP_KEY_VARIABLE}."
            yield Problem(message, key="args")
        for flag, usual in _USUAL_PLACEMENT.items():
            if self.option(flag) not in (None, usual):
                message = f"{flag} would lead past the slot's own GPUs, which count from 0. "
                yield Problem(f"{message}To choose cards, use the key gpus.", key="args")

    @property
    def sizes(self) -> Parallelism:
        """Returns the sizes, without dp under data-parallel attention, which adds no GPUs."""
        return changed(super().sizes, dp=None) if self._has_dp_attention else super().sizes

    @property
    def splits_heads(self) -> bool:
        return not (self._has_dp_attention or self.sets(*_ATTENTION_SIZES))

    @property
    def internal_ports(self) -> dict[str, int]:
        """Reserves the ranks' ports, as old versions would take a random one in our pool."""
        # Whole copies of the model each need a port of their own, and no flag gives them that.
        if (self.sizes.dp or 1) > 1 or self.sets("--dist-init-addr", "--nccl-port"):
            return {}
        return {"dist": 1 if self.splits_heads else 1 + _DERIVED_PORTS + self.gpu_count}

    def first_arguments(self) -> list[str]:
        module = ["serve"] if self._is_command else ["-m", "sglang.launch_server"]
        return [*module, *super().first_arguments()]

    def more_arguments(self, values: Mapping[str, str]) -> list[str]:
        argv = ["--enable-metrics", *self.name_arguments()]
        if self.internal_ports:
            argv += ["--dist-init-addr", f"127.0.0.1:{values.get('dist_port')}"]
        return argv

    def server(self, assignment: Assignment) -> ServerTraits:
        usual = super().server(assignment)
        obeys_clients = self.sets("--enable-memory-saver") and not self.sleep_support
        return replace(
            usual,
            # No route says whether a client has released its memory, and a probe would then end it.
            inference=None if obeys_clients else usual.inference,
            sleep=replace(usual.sleep, key=self.value_of(_ADMIN_KEY)),
            default_env={
                # Or else /health generates, takes a second or more, and fails during a JIT step.
                "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
                "SGLANG_HOST_IP": "127.0.0.1",
                **LOOPBACK_ONLY,
            },
            caches={"SGLANG_CACHE_DIR": "sglang"},
        )

    @property
    def _is_command(self) -> bool:
        return os.path.basename(self.executables[0]) == "sglang"

    @property
    def _has_dp_attention(self) -> bool:
        return self.sets("--enable-dp-attention")
