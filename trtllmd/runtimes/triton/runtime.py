"""Triton Inference Server, in every way that TensorRT-LLM runs under it."""

import shlex
from collections.abc import Iterator, Mapping
from functools import cached_property
from urllib.parse import quote

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.errors import Problem, Severity
from trtllmd.common.record import changed
from trtllmd.models.facts import Model, ModelFacts
from trtllmd.models.files import is_remote
from trtllmd.models.repository import Selection, read_repository
from trtllmd.runtimes.assemble import options
from trtllmd.runtimes.assemble.container import on_host
from trtllmd.runtimes.assemble.placeholders import fill_all
from trtllmd.runtimes.base import Runtime, ServerTraits, keep_affinity, time_for_requests
from trtllmd.runtimes.spec import InferenceProbe, MetricNames, Progress
from trtllmd.runtimes.triton.shape import Shape

_SERVICES = ("http", "grpc", "metrics")
_OURS = {
    **{f"--{service}-port": "Use the key ports." for service in _SERVICES},
    **{f"--{service}-address": "Use the key address." for service in _SERVICES},
    **dict.fromkeys(
        ("--reuse-http-port", "--reuse-grpc-port"),
        "Remove it: only rank 0 listens, on the slot's own ports.",
    ),
    "--exit-timeout-secs": "Use the key stop_timeout.",
}
_MODE_VARIABLES = {
    "TRTLLM_ORCHESTRATOR": "mode",
    "TRTLLM_ORCHESTRATOR_SPAWN_PROCESSES": "spawn_workers",
}
_COUNTERS = (
    "nv_inference_request_success",
    'nv_trt_llm_general_metrics{general_type="iteration_counter"}',
)
_LLM_METRICS = MetricNames(
    running=('nv_trt_llm_request_metrics{request_type="active"}',),
    queued=(
        'nv_trt_llm_request_metrics{request_type="waiting"}',
        "nv_inference_pending_request_count",
    ),
    each_step=_COUNTERS[1:],
)
_PYTHON_SHM_BYTES = 2**20  # the Python backend's first allocation for each model instance


class Triton(Runtime):
    @cached_property
    def _shape(self) -> Shape:
        return Shape(self.settings, self.facts.models, self.given_gpus)

    @property
    def model_key(self) -> str:
        return "model_repository"

    @property
    def model_source(self) -> str | None:
        return self.settings.model_repository

    @property
    def executables(self) -> tuple[str, ...]:
        given = self.settings.executable
        return (given,) if given else ("tritonserver", "/opt/tritonserver/bin/tritonserver")

    @property
    def mode(self) -> str:
        return self._shape.mode

    @property
    def ranks(self) -> int:
        return self._shape.ranks if self._shape.uses_mpirun else 0

    @property
    def model_gpus(self) -> int | None:
        return self._shape.gpus

    def read(self, env: Mapping[str, str]) -> tuple[ModelFacts, list[Problem]]:
        path = self.facts.path or ""
        if is_remote(path):
            message = "a remote repository is not checked. Set gpus or ranks to fit its engine."
            return self.facts, [Problem(message, severity=Severity.NOTE)]
        control, loaded = self._last("--model-control-mode").lower(), self._values("--load-model")
        only = None
        if control == "explicit" and loaded and "*" not in loaded:
            only = (*loaded, *(self.settings.worker_models or ()))
        selection = Selection(
            workdir=self.settings.workdir,
            on_host=lambda named: on_host(named, self.settings),
            only=only,
            may_be_empty=control in ("explicit", "poll") or self._has_more_repositories,
            config_name=self._last("--model-config-name"),
            options_name=env.get("LLM_CONFIG_PATH", "model.yaml"),
        )
        models, problems = read_repository(path, selection)
        return changed(self.facts, models=models), problems

    def problems(self, assignment: Assignment) -> Iterator[Problem]:
        slot = self.settings
        yield from _argument_problems(slot.args, "args")
        yield from _argument_problems(slot.rank0_args, "rank0_args")
        for name, key in _MODE_VARIABLES.items():
            if name in slot.variables:
                where = slot.key_that_sets(name)
                yield Problem(f"trtllmd sets {name} itself. Use the key {key}.", key=where)
        yield from self._shape.problems(self.gpu_count, assignment)
        if not self._has_more_repositories:
            yield from self._shape.worker_problems()
        for model in self.facts.models:
            if model.backend == "python" and not _is_plain(model.name):
                message = "Triton gives this model's name to a shell unquoted. Rename its folder."
                yield Problem(message, model.config, 1, severity=Severity.WARNING)
        if self.mode == "llmapi" and not self._auto_completes:
            message = "without it the LLM API model can't apply the triton_config of model.yaml."
            yield Problem(message, key="auto_complete", severity=Severity.WARNING)

    def arguments(self, assignment: Assignment, rank: int, values: Mapping[str, str]) -> list[str]:
        argv = [
            f"--model-repository={self._repository(assignment)}",
            f"--backend-config=python,shm-region-prefix-name={values['shm_prefix']}",
            f"--exit-timeout-secs={int(time_for_requests(self.settings.stop_timeout))}",
        ]
        if not self._auto_completes:
            argv.append("--disable-auto-complete-config")
        if self.mode == "orchestrator" and self._shape.spawns:
            # As NVIDIA's launcher does: the orchestrator leaves the GPUs' memory to its workers.
            argv += ["--pinned-memory-pool-byte-size=0", "--enable-peer-access=false"]
            argv += [f"--cuda-memory-pool-byte-size={gpu}:0" for gpu in range(self.gpu_count)]
        if rank == 0:
            for service in _SERVICES:
                argv.append(f"--{service}-address={_address(self.settings.address, service)}")
                argv.append(f"--{service}-port={assignment.ports.get(service)}")
            return [*argv, *fill_all(self._rank0_args, values)]
        args = self.settings.args
        loads = options.find(args, "--load-model", abbreviated=True)
        skipped = {at for option in loads for at in option.span}
        argv += fill_all((word for at, word in enumerate(args) if at not in skipped), values)
        # These come last, so they win. A rank that returned from model load and then listened
        # would clash with rank 0.
        argv += ["--model-control-mode=explicit"]
        argv += [f"--load-model={name}" for name in self._shape.worker_models]
        return [*argv, *(f"--allow-{service}=false" for service in _SERVICES)]

    def server(self, assignment: Assignment) -> ServerTraits:
        shape = self._shape
        listens = tuple(name for name in _SERVICES if not _is_off(self._last(f"--allow-{name}")))
        env = keep_affinity(assignment) if shape.mode == "llmapi" else {}
        if shape.mode == "orchestrator":
            env = dict(zip(_MODE_VARIABLES, ("1", str(int(shape.spawns))), strict=True))
        progress = None
        if "metrics" in listens and (port := assignment.ports.get("metrics")):
            progress = Progress(
                port,
                "/metrics",
                _COUNTERS,
                models=tuple(model.name for model in shape.llms),
                ignored=tuple(
                    (_COUNTERS[0], m.name) for m in self.facts.models if _counts_on_accepting(m)
                ),
                names=(_LLM_METRICS,) if shape.llms else (),
            )
        stubs = sum(model.instances for model in self.facts.models if model.backend == "python")
        path, repository = self.facts.path or "", self._repository(assignment)
        return ServerTraits(
            listens=(*listens, *self.settings.extra_ports),
            ready_path="/v2/health/ready",
            live_path="/v2/health/live",
            live_path_queues=False,
            inference=self._one_token_probe(),
            progress=progress,
            counters_port="metrics",
            # Not "All models are stopped": Triton logs that while gRPC requests still execute.
            drained_marker="Found 0 live models",
            cut_marker="Exit timeout expired",
            spawns=shape.spawns,
            leaves_job=shape.mode == "llmapi" and shape.ranks == 1,
            env=env,
            shm_bytes=stubs * _PYTHON_SHM_BYTES,
            links={} if repository == path else {repository: path},
        )

    def _repository(self, assignment: Assignment) -> str:
        path = self.facts.path or ""
        return path if is_remote(path) or _is_plain(path) else f"{assignment.tmp_dir}/models"

    @property
    def _rank0_args(self) -> tuple[str, ...]:
        return (*self.settings.args, *self.settings.rank0_args)

    @property
    def _has_more_repositories(self) -> bool:
        return bool(self._values("--model-repository") or self._values("--model-store"))

    @property
    def _auto_completes(self) -> bool:
        # It is off where it can be, as under NVIDIA's launcher: to complete a Python model's config
        # Triton imports the model in an extra process, and a rank can join MPI only once.
        if self.settings.auto_complete is not None:
            return self.settings.auto_complete
        return self.mode == "llmapi" or not all(model.config for model in self.facts.models)

    def _one_token_probe(self) -> InferenceProbe | None:
        if self._last("--model-control-mode").lower() == "explicit":
            return None  # clients may load and unload any model
        askable = [model for model in self.facts.models if model.one_token]
        if not askable:
            return None
        model = min(askable, key=lambda model: not model.steps)  # clients use the ensemble
        path = f"/v2/models/{quote(model.name, safe='')}/generate"
        return InferenceProbe(path, model.one_token, None, guessed=True)

    def _values(self, name: str) -> list[str]:
        return [option.value for option in options.find(self._rank0_args, name, abbreviated=True)]

    def _last(self, name: str) -> str:
        return "".join(self._values(name)[-1:])


def _argument_problems(args: tuple[str, ...], key: str) -> Iterator[Problem]:
    refused = {
        option.written: way_out
        for name, way_out in _OURS.items()
        for option in options.find(args, name, abbreviated=True)
    }
    if any("shm-region-prefix-name" in word for word in args):
        refused["shm-region-prefix-name"] = "Remove it: each rank gets its own, {shm_prefix}."
    for written, way_out in refused.items():
        yield Problem(f"trtllmd decides {written} itself. {way_out}", key=key)
    if any(_is_off(o.value) for o in options.find(args, "--allow-http", abbreviated=True)):
        message = "health is probed over HTTP. Leave it on; the key address says who can reach it."
        yield Problem(message, key=key)
    if any(options.find(args, "--log-file", abbreviated=True)):
        yield Problem(
            "with --log-file, `logs` and `explain` miss Triton's own lines, and a stop may take "
            "all of stop_timeout. trtllmd keeps and rotates a log itself.",
            key=key,
            severity=Severity.WARNING,
        )


def _counts_on_accepting(model: Model) -> bool:
    """Returns whether Triton counts a success for this model before it has answered.

    The Python backend counts one when `execute` returns, and a streaming model's returns at once.
    """
    return model.backend == "python" and (model.decoupled or model.kind in ("llmapi", "engine"))


def _is_plain(path: str) -> bool:
    """Returns whether a path needs no quoting. Triton gives it to `bash -c` without any."""
    return shlex.quote(path) == path or all(char.isalnum() or char in "/._-" for char in path)


def _is_off(value: str) -> bool:
    return value.lower() in ("false", "off", "0")


def _address(address: str, service: str) -> str:
    """Spells an IPv6 address as each service wants it: in brackets, or after "ipv6:"."""
    if ":" not in address:
        return address
    return f"[{address}]" if service == "grpc" else f"ipv6:{address}"
