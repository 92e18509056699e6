"""llama.cpp's `llama-server`. It splits a model over whatever GPUs it sees."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.errors import Problem, Severity
from trtllmd.models import checkpoint
from trtllmd.models.facts import ModelFacts
from trtllmd.models.key_file import unsendable_keys
from trtllmd.runtimes.base import ServerTraits
from trtllmd.runtimes.openai.base import COMPLETIONS, EMBEDDINGS, RERANK, OpenAiServer
from trtllmd.runtimes.spec import MetricNames


class LlamaCpp(OpenAiServer):
    PROGRAM = "llama-server"
    METRICS = MetricNames(
        running=("llamacpp:requests_processing",),
        queued=("llamacpp:requests_deferred",),
        tokens=("llamacpp:n_decode_total",),  # tokens_predicted_total moves when a request ends
        tokens_are_steps=True,
        each_step=("llamacpp:n_decode_total",),
        each_request=("llamacpp:tokens_predicted_total", "llamacpp:prompt_tokens_total"),
        cuts_requests=True,
    )
    REPO_FLAGS = ("--hf-repo", "-hf", "-hfr")
    MODEL_FLAGS = ("--model", "-m", *REPO_FLAGS)
    KEY_VARIABLE = "LLAMA_API_KEY"
    SHOWS_LOGPROBS = True
    KEEPS_FEW_PROMPTS = True
    PROBED_ROUTES = ERRS_IF_UNFIT = (COMPLETIONS, EMBEDDINGS, RERANK)

    @property
    def likely_routes(self) -> Sequence[str]:
        if self.sets("--rerank", "--reranking"):
            return (RERANK,)
        return (EMBEDDINGS,) if self.sets("--embedding", "--embeddings") else ()

    def read(self, env: Mapping[str, str]) -> tuple[ModelFacts, list[Problem]]:
        facts, problems = super().read(env)
        if file := self.file_of("--api-key-file"):
            problems += unsendable_keys(file)
        return facts, problems

    def check_files(self, path: str) -> None:
        if not self._router_flag:
            checkpoint.require_gguf(path)

    @property
    def _router_flag(self) -> str | None:
        """Returns the flag that makes it a router, which loads models as clients ask for them."""
        model = self.model_source or ""
        if model.endswith(".ini"):
            return "--models-preset"
        return "--models-dir" if self.sets("--models-max") and ".gguf" not in model else None

    def problems(self, assignment: Assignment) -> Iterator[Problem]:
        yield from super().problems(assignment)
        if self._router_flag and not self.settings.health.inference.path:
            message = "a probe would make a router load a model, so a hung one goes unnoticed. "
            yield Problem(
                f"{message}A slot for each has probes.", key="model", severity=Severity.NOTE
            )

    def first_arguments(self) -> list[str]:
        model = self.facts.path or ""
        if self._router_flag:
            return [self._router_flag, model]
        if model.startswith(("http://", "https://")):
            return ["--model-url", model]
        is_file = os.path.isabs(model) or model.endswith(".gguf")
        return ["--model" if is_file else "--hf-repo", model]

    def more_arguments(self, values: Mapping[str, str]) -> list[str]:
        argv, pin = ["--metrics"], self.facts.hub
        if pin:
            argv += self.name_arguments("--alias", "-a")
        return [*argv, "--mmproj", pin.projector] if pin and pin.projector else argv

    def server(self, assignment: Assignment) -> ServerTraits:
        usual = super().server(assignment)
        prefix = self.value_of("--api-prefix") or ""
        assert usual.progress
        # In old builds a waiting request holds one of a few threads, and /health waits behind it.
        env = {"LLAMA_ARG_THREADS_HTTP": "128"}
        # A request for a token or for metrics would make these load a model.
        sleeps = self.sets("--sleep-idle-seconds") or self._router_flag
        return replace(
            usual,
            ready_path=f"{prefix}/health",
            live_path=f"{prefix}/health",
            inference=None if sleeps else self.default_probe(prefix),
            progress=None if sleeps else replace(usual.progress, path=f"{prefix}/metrics"),
            api_key=replace(usual.api_key, are_lists=True),
            default_env=env,
        )
