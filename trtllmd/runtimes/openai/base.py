"""What these servers share: one port, no outer mpirun, parallel sizes, and a one-token probe."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from ipaddress import ip_address
from typing import ClassVar

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.errors import Problem, Severity
from trtllmd.common.record import changed
from trtllmd.common.text import plural
from trtllmd.models import checkpoint
from trtllmd.models.facts import ModelFacts, Parallelism
from trtllmd.models.files import Unreadable
from trtllmd.models.llm_options import read_llm_options
from trtllmd.runtimes.assemble import options
from trtllmd.runtimes.assemble.container import on_host
from trtllmd.runtimes.assemble.placeholders import fill, fill_all
from trtllmd.runtimes.base import Runtime, ServerTraits
from trtllmd.runtimes.openai.memory import (
    OFTEN_SHORTENED,
    memory_arguments,
    memory_problems,
    own_share,
)
from trtllmd.runtimes.openai.sleep import SleepSupport
from trtllmd.runtimes.spec import InferenceProbe, KeySources, MetricNames, Progress, Sleep

# PyTorch's ranks find each other over these, and would otherwise listen on the host's address.
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
COMPLETIONS, EMBEDDINGS, RERANK = "/v1/completions", "/v1/embeddings", "/v1/rerank"
CLASSIFY, POOLING, OWN_PROBE = "/classify", "/pooling", "/health_generate"
HUB_FLAGS = ("--revision", "--download-dir", "--load-format")
_SIZE = re.compile("[1-9][0-9]{0,2}")
_SIZE_NAMES = ("tp", "pp", "cp", "dp")
_OUR_FLAGS = {"--host": "address", "--port": "ports"}
TLS_FLAGS = ("--ssl-keyfile", "--ssl-certfile", "--ssl-key-file", "--ssl-cert-file")
_TWO_WORDS = re.compile(r"(--\w[\w-]*)\s")
NO_HTTP = "then it serves no HTTP on its port, so it would never turn ready. Remove the flag"
# These are the requests that show each kind of model at work.
_REQUESTS: dict[str, dict[str, object]] = {
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 1},
    EMBEDDINGS: {"input": "Hello"},
    RERANK: {"query": "Hello", "documents": ["Hello"]},
    CLASSIFY: {"input": "Hello"},
    POOLING: {"input": "Hello"},
}
# The end of an architecture's name tells which routes it is likely to serve.
_LIKELY_ROUTES = {
    "ForSequenceClassification": (RERANK, CLASSIFY),
    "ForTokenClassification": (POOLING,),
    "BertModel": (EMBEDDINGS,),
    "RobertaModel": (EMBEDDINGS,),
    "WhisperForConditionalGeneration": (OWN_PROBE,),
}


class OpenAiServer(Runtime):
    PROGRAM: ClassVar[str]
    METRICS: ClassVar[MetricNames]
    # The flags for tp, pp, cp and dp. We pass the first, and an options file takes any long one.
    SIZE_FLAGS: ClassVar[dict[str, tuple[str, ...]]] = {}
    CONFIG_FLAGS: ClassVar[tuple[str, ...]] = ()  # they name a YAML file of options
    NEEDS_BARE_CONFIG: ClassVar[bool] = False  # It reads the file only if --config is a whole word.
    NODES_FLAGS: ClassVar[tuple[str, ...]] = ()  # They give the number of nodes.
    # We pass the first of these, or with none the bare model.
    MODEL_FLAGS: ClassVar[tuple[str, ...]] = ()
    VALUES_IN_FILE: ClassVar[tuple[str, ...]] = ()  # These are stored, so none may be a secret.
    REFUSED: ClassVar[dict[str, str]] = {}  # Each of these flags has the reason and the way out.
    # One of these may begin `args`, and goes before the model. Each serves one route, on one GPU.
    SUBCOMMANDS: ClassVar[dict[str, str]] = {}
    KEY_VARIABLE: ClassVar[str | None] = None
    SLEEP_KEY_VARIABLE: ClassVar[str | None] = None
    PROBED_ROUTES: ClassVar[tuple[str, ...]] = (COMPLETIONS, EMBEDDINGS)  # They are tried in turn.
    ERRS_IF_UNFIT: ClassVar[tuple[str, ...]] = ()  # These may give a 5xx if the model lacks them.
    # Its probe asks for the token's log probability, which is the only place where a NaN shows.
    SHOWS_LOGPROBS: ClassVar[bool] = False
    KEEPS_FEW_PROMPTS: ClassVar[bool] = False  # Any new prompt may evict a client's.
    SLEEPS: ClassVar[dict[str, SleepSupport]] = {}  # by the value of `on_demand.sleep`

    @property
    def port_names(self) -> tuple[str, ...]:
        return ("http",)

    @property
    def model_key(self) -> str:
        return "model"

    @property
    def model_source(self) -> str | None:
        return self.settings.model

    @property
    def executables(self) -> tuple[str, ...]:
        return (self.settings.executable or self.PROGRAM,)

    @property
    def ranks(self) -> int:
        return 0

    @property
    def model_gpus(self) -> int:
        return self.sizes.size

    @property
    def own_share(self) -> float:
        return own_share(self)

    @property
    def model_copies(self) -> int:
        return self.sizes.dp or 1

    # The disk

    def read(self, env: Mapping[str, str]) -> tuple[ModelFacts, list[Problem]]:
        facts, problems, model = self.facts, [], self.facts.path or ""
        if file := self.file_of(*self.CONFIG_FLAGS):
            try:
                facts = self._with_options(file)
            except Unreadable as error:
                problems.append(replace(error.problem, key="args"))
        try:
            if path := checkpoint.require_model(model, self.settings.workdir):
                self.check_files(path)
                heads, name = checkpoint.attention_heads(path), checkpoint.architecture(path)
                facts = changed(facts, attention_heads=heads, architecture=name)
        except Unreadable as error:
            problems.insert(0, error.problem)
        return facts, problems

    def _with_options(self, file: str) -> ModelFacts:
        size_keys = [_keys_of(self.SIZE_FLAGS.get(name, ())) for name in _SIZE_NAMES]
        sizes, found = read_llm_options(file, size_keys)
        values = {key: found[key] for key in _keys_of(self.VALUES_IN_FILE) if key in found}
        keys = tuple(sorted(found))
        return changed(self.facts, parallelism=sizes, option_keys=keys, option_values=values)

    def check_files(self, path: str) -> None:
        """Raises Unreadable if the server could not load the model at this path."""
        checkpoint.require_config(path)

    # The operator's arguments

    @property
    def subcommand(self) -> str | None:
        return next((word for word in self.settings.args[:1] if word in self.SUBCOMMANDS), None)

    def value_of(self, *flags: str) -> str | None:
        """Returns the last value of these flags in `args`, or else in llama.cpp's variables."""
        abbreviated = not OFTEN_SHORTENED.isdisjoint(flags)
        return options.last(options.of_slot(self.settings), *flags, abbreviated=abbreviated)

    def sets(self, *flags: str) -> bool:
        """Says whether any of these flags is set, in `args` or in the options file."""
        in_file = any(key in self.facts.option_keys for key in _keys_of(flags))
        return in_file or self.value_of(*flags) is not None

    def option(self, *flags: str) -> str | None:
        """Returns the value in `args`, or else in the options file if it is in VALUES_IN_FILE."""
        in_file = (self.facts.option_values.get(key) for key in _keys_of(flags))
        return self.value_of(*flags) or next(filter(None, in_file), None)

    def variable(self, name: str) -> str | None:
        """Returns the value that the slot's `env` or `env_file` gives."""
        return self.settings.variables.get(name)

    def file_of(self, *flags: str) -> str | None:
        name, slot = self.value_of(*flags), self.settings
        return name and on_host(os.path.join(slot.workdir, name), slot)

    def written_sizes(self) -> dict[str, str]:
        found = {name: self.value_of(*flags) for name, flags in self.SIZE_FLAGS.items()}
        return {name: text for name, text in found.items() if text is not None}

    @property
    def sizes(self) -> Parallelism:
        """Returns the parallel sizes from `args` and the options file."""
        written = {name: int(text) for name, text in self._filled_sizes if _SIZE.fullmatch(text)}
        in_file = self.facts.parallelism or Parallelism()
        tp, pp, cp, dp = (written.get(name, getattr(in_file, name)) for name in _SIZE_NAMES)
        source = " and ".join(filter(None, ("args" if written else "", in_file.source)))
        return Parallelism(tp=tp, pp=pp, cp=cp, dp=dp, source=source)

    @property
    def tensor_parallel(self) -> int:
        """Returns the tensor parallel size: as given, or else what the other sizes leave."""
        return self.sizes.tp or self.gpu_count // self.sizes.size

    @property
    def splits_heads(self) -> bool:
        """Says whether each tensor parallel GPU gets an equal share of the attention heads."""
        return bool(self.SIZE_FLAGS)

    @property
    def _filled_sizes(self) -> list[tuple[str, str]]:
        gpus = {"gpus": str(self.given_gpus or 1)}
        return [(name, fill(text, gpus)) for name, text in self.written_sizes().items()]

    def problems(self, assignment: Assignment) -> Iterator[Problem]:
        for flag, key in (_OUR_FLAGS | dict.fromkeys(self.MODEL_FLAGS, "model")).items():
            if any(options.find(self.settings.args, flag)):  # Our flag overrules a variable.
                yield Problem(f"trtllmd sets {flag} itself. Use the key {key}.", key="args")
        if self.sets(*TLS_FLAGS):
            message = (
                "health is probed over plain HTTP. Leave TLS to a gateway in front of the slot."
            )
            yield Problem(message, key="args")
        for flag, why in self.REFUSED.items():
            if self.sets(flag):
                yield Problem(f"{flag} is not supported: {why}.", key="args")
        for glued in filter(None, map(_TWO_WORDS.match, self.settings.args)):
            message = f"{glued[1]} and its value are one word. Make them two entries of the list."
            yield Problem(message, key="args")
        if self.NEEDS_BARE_CONFIG and any(w.startswith("--config=") for w in self.settings.args):
            message = "the server ignores the file of --config=FILE. Write --config FILE."
            yield Problem(message, key="args")
        yield from memory_problems(self, assignment)
        yield from self._sleep_problems()
        if self.option(*self.NODES_FLAGS) not in (None, "1"):
            message = "a slot runs on one node, so --nnodes must be 1. For a part of a larger "
            yield Problem(f'{message}server, use runtime = "command".', key="args")
        elif self.subcommand and self.gpu_count > 1:
            message = f"`{self.PROGRAM} {self.subcommand}` uses one GPU. For more, use replicas."
            yield Problem(message, key="gpus")
        else:
            yield from self._size_problems()

    def _size_problems(self) -> Iterator[Problem]:
        in_file = self.facts.parallelism or Parallelism()
        for name, text in self._filled_sizes:
            flag, other = self.SIZE_FLAGS[name][0], getattr(in_file, name)
            if not _SIZE.fullmatch(text):
                yield Problem(f"{flag} must be a number from 1 to 999, or {{gpus}}.", key="args")
            # Which one would win depends on the server and release.
            elif other not in (None, int(text)):
                message = f"{flag} is {text}, but {in_file.source} says {other}. Keep one."
                yield Problem(message, key="args")
        sizes, count = self.sizes, self.gpu_count
        heads, tp = self.facts.attention_heads, self.tensor_parallel
        # With no GPU, the sizes count a CPU build's processes.
        if count and (count != sizes.size if sizes.tp else count % sizes.size):
            needed = plural(sizes.size, "GPU") if sizes.tp else f"a multiple of {sizes.size} GPUs"
            message = f"the model needs {needed} ({sizes}), but the slot has {count}."
            yield Problem(f"{message} Change one, or remove gpus.", key="gpus")
        elif heads and tp and heads % tp and self.splits_heads:
            fits = ", ".join(str(size) for size in range(1, 17) if heads % size == 0)
            yield Problem(
                f"the model's {heads} attention heads can't be split {tp} ways. Use a tensor "
                f"parallel size of {fits}; {self.SIZE_FLAGS['pp'][0]} in args can use more GPUs.",
                key="args" if sizes.tp else "gpus",
            )

    # Sleep

    @property
    def has_own_sleep(self) -> bool:
        return "server" in self.SLEEPS

    @property
    def sleep_support(self) -> SleepSupport | None:
        """Returns what we switch on, so that the server gives up GPU memory when we ask."""
        support = self.SLEEPS.get(self.way_to_sleep)
        return None if support is None or self._against_sleep(support) else support

    def _against_sleep(self, support: SleepSupport) -> tuple[str, str] | None:
        """Returns the key that rules this out, and a message."""
        if not ip_address(self.settings.address).is_loopback:
            message = "the routes that put it to sleep would be open to other hosts. Remove "
            return "address", f"{message}address, and set front.address to serve them."
        for flag in support.flags:
            if self.sets(opposite := f"--no-{flag[2:]}"):
                return "args", f"{opposite} keeps it from releasing its memory. Remove the flag."
        for name, value in support.env.items():
            if self.variable(name) not in (None, value):
                key = self.settings.key_that_sets(name)
                return key, f"it has no route for sleep unless {name} is {value}. Remove that."
        return None

    def _sleep_problems(self) -> Iterator[Problem]:
        support = self.SLEEPS.get(self.way_to_sleep)
        if support and (against := self._against_sleep(support)):
            key, message = against
            if self.way_to_sleep == "server":
                yield Problem(message, key=key)
            else:
                message = f"its checkpoint will hold its KV cache too, as {message}"
                yield Problem(message, key=key, severity=Severity.WARNING)

    # The launch

    def arguments(self, assignment: Assignment, rank: int, values: Mapping[str, str]) -> list[str]:
        argv = [
            *self.first_arguments(),
            "--host",
            self.settings.address,
            "--port",
            values["http_port"],
        ]
        if self.SIZE_FLAGS and not (self.sizes.tp or self.subcommand) and self.tensor_parallel:
            argv += [self.SIZE_FLAGS["tp"][0], str(self.tensor_parallel)]
        if support := self.sleep_support:
            argv += [flag for flag in support.flags if not self.sets(flag)]
        own = self.settings.args[1:] if self.subcommand else self.settings.args
        argv += memory_arguments(self, assignment)
        return [*argv, *self.more_arguments(values), *fill_all(own, values)]

    def first_arguments(self) -> list[str]:
        return [*filter(None, [self.subcommand]), *self.MODEL_FLAGS[:1], self.facts.path or ""]

    def more_arguments(self, values: Mapping[str, str]) -> list[str]:
        return []

    def name_arguments(self, flag: str = "--served-model-name", *others: str) -> list[str]:
        """Returns the flag that lets clients name the model as the config does, if needed."""
        keeps_name = self.facts.path == self.model_source or self.sets(flag, *others)
        return [] if keeps_name else [flag, self.model_source or ""]

    def server(self, assignment: Assignment) -> ServerTraits:
        port, support = assignment.ports.get("http", 0), self.sleep_support
        return ServerTraits(
            listens=("http", *self.internal_ports, *self.settings.extra_ports),
            ready_path="/health",
            live_path="/health",
            inference=self.default_probe(),
            progress=Progress(port, "/metrics", (), names=(self.METRICS,)),
            api_key=KeySources(
                value=self.value_of("--api-key"),
                text_file=self.file_of("--api-key-file"),
                yaml_file=self.file_of(*self.CONFIG_FLAGS) if self.sets("--api-key") else None,
                variables=(self.KEY_VARIABLE,) if self.KEY_VARIABLE else (),
            ),
            cuts_requests=self.METRICS.cuts_requests,
            uses_own_tools=True,
            env=support.env if support else {},
            sleep=Sleep(
                ways=support.ways, closed=support.closed, key_variable=self.SLEEP_KEY_VARIABLE
            )
            if support
            else Sleep(),
        )

    @property
    def likely_routes(self) -> Sequence[str]:
        """Returns the routes to try first, where the model or the flags tell its kind."""
        name = self.facts.architecture
        return next((routes for end, routes in _LIKELY_ROUTES.items() if name.endswith(end)), ())

    def default_probe(self, prefix: str = "") -> InferenceProbe | None:
        """Returns a probe that has a form for each kind of model."""
        name = self.value_of("--served-model-name")
        if name is None and not self.sets("--served-model-name"):
            name = self.model_source
        # Old versions need the name. New ones refuse only a wrong one.
        model = {"model": name} if name else {}
        probe = None
        routes = sorted(self.PROBED_ROUTES, key=lambda route: route not in self.likely_routes)
        if self.subcommand:
            routes = [self.SUBCOMMANDS[self.subcommand]]
        for route in reversed(routes):
            request = {**model, **_REQUESTS[route]} if route in _REQUESTS else None
            form = InferenceProbe(
                f"{prefix}{route}",
                json.dumps(request) if request else None,
                expect=None,
                guessed=True,
                is_standard=request is not None,
                errs_if_unfit=route in self.ERRS_IF_UNFIT,
                evicts_prompt=route == COMPLETIONS and self.KEEPS_FEW_PROMPTS,
            )
            stricter = None
            if request and route == COMPLETIONS and self.SHOWS_LOGPROBS:
                body = json.dumps({**request, "logprobs": 1})
                stricter = replace(form, body=body, errs_if_unfit=True)
            probe = replace(form, stricter=stricter, fallback=probe)
        return probe


def _keys_of(flags: Sequence[str]) -> list[str]:
    """Returns the keys that stand for these flags in an options file."""
    return [flag[2:].replace("-", "_") for flag in flags if flag.startswith("--")]
