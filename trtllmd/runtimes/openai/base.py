"""What these servers share: one port, no outer mpirun, parallel sizes, and a one-token probe."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.errors import Problem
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
from trtllmd.runtimes.spec import InferenceProbe, KeySources, MetricNames, Progress

# PyTorch's ranks find each other over these, and would otherwise listen on the host's address.
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_SIZE = re.compile("[1-9][0-9]{0,2}")
_SIZE_NAMES = ("tp", "pp", "cp", "dp")
_OUR_FLAGS = {"--host": "address", "--port": "ports"}
_TLS_FLAGS = ("--ssl-keyfile", "--ssl-certfile", "--ssl-key-file", "--ssl-cert-file")


class OpenAiServer(Runtime):
    PROGRAM: ClassVar[str]
    METRICS: ClassVar[MetricNames]
    # The flags for tp, pp, cp and dp. We pass the first; the last is its key in an options file.
    SIZE_FLAGS: ClassVar[dict[str, tuple[str, ...]]] = {}
    CONFIG_FLAGS: ClassVar[tuple[str, ...]] = ()  # they name a YAML file of options
    MODEL_FLAGS: ClassVar[tuple[str, ...]] = ()  # we pass the first; with none, the bare model
    KEY_VARIABLE: ClassVar[str | None] = None
    # Its probe asks for the token's log probability, which is the only place where a NaN shows.
    SHOWS_LOGPROBS: ClassVar[bool] = False
    KEEPS_FEW_PROMPTS: ClassVar[bool] = False  # Any new prompt may evict a client's.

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

    # The disk

    def read(self, env: Mapping[str, str]) -> tuple[ModelFacts, list[Problem]]:
        facts, problems, model = self.facts, [], self.facts.path or ""
        try:
            if path := checkpoint.require_model(model, self.settings.workdir):
                self.check_files(path)
            if folder := path or checkpoint.in_hub_cache(model, env):
                facts = changed(facts, attention_heads=checkpoint.attention_heads(folder))
        except Unreadable as error:
            problems.append(error.problem)
        if file := self.file_of(*self.CONFIG_FLAGS):
            flags = [self.SIZE_FLAGS.get(name, ("",))[-1] for name in _SIZE_NAMES]
            try:
                sizes, keys = read_llm_options(file, [_key_of(flag) for flag in flags])
                facts = changed(facts, parallelism=sizes, option_keys=tuple(sorted(keys)))
            except Unreadable as error:
                problems.append(replace(error.problem, key="args"))
        return facts, problems

    def check_files(self, path: str) -> None:
        """Raises Unreadable."""
        checkpoint.require_config(path)

    # The operator's arguments

    def value_of(self, *flags: str) -> str | None:
        """The last counts. In a long flag, - and _ are the same."""
        spellings = {
            f"--{flag[2:].replace(a, b)}"
            for flag in flags
            if flag[1] == "-"
            for a, b in ("-_", "_-")
        }
        return options.last(self.settings.args, *flags, *spellings)

    def sets(self, *flags: str) -> bool:
        """In `args` or in the options file."""
        in_file = any(_key_of(flag) in self.facts.option_keys for flag in flags)
        return in_file or self.value_of(*flags) is not None

    def variable(self, name: str) -> str | None:
        """Returns the value that the slot's `env` or `env_file` gives."""
        return (self.settings.env_file_values | self.settings.env).get(name)

    def file_of(self, *flags: str) -> str | None:
        name = self.value_of(*flags)
        slot = self.settings
        return name and on_host(os.path.join(slot.workdir, fill(name, {"name": slot.name})), slot)

    def written_sizes(self) -> dict[str, str]:
        found = {name: self.value_of(*flags) for name, flags in self.SIZE_FLAGS.items()}
        return {name: text for name, text in found.items() if text is not None}

    @property
    def sizes(self) -> Parallelism:
        """From `args` and the options file."""
        written = {name: int(text) for name, text in self._filled_sizes if _SIZE.fullmatch(text)}
        in_file = self.facts.parallelism or Parallelism()
        tp, pp, cp, dp = (written.get(name, getattr(in_file, name)) for name in _SIZE_NAMES)
        source = " and ".join(filter(None, ("args" if written else "", in_file.source)))
        return Parallelism(tp=tp, pp=pp, cp=cp, dp=dp, source=source)

    @property
    def tensor_parallel(self) -> int:
        """Unless it is given, it takes the GPUs that the other sizes leave."""
        return self.sizes.tp or self.gpu_count // self.sizes.size

    @property
    def splits_heads(self) -> bool:
        """Whether each of `tensor_parallel` GPUs gets an equal share of the attention heads."""
        return bool(self.SIZE_FLAGS)

    @property
    def _filled_sizes(self) -> list[tuple[str, str]]:
        gpus = {"gpus": str(self.given_gpus or 1)}
        return [(name, fill(text, gpus)) for name, text in self.written_sizes().items()]

    def problems(self, assignment: Assignment) -> Iterator[Problem]:
        for flag, key in (_OUR_FLAGS | dict.fromkeys(self.MODEL_FLAGS, "model")).items():
            if self.value_of(flag) is not None:
                yield Problem(f"trtllmd sets {flag} itself. Use the key {key}.", key="args")
        if self.sets(*_TLS_FLAGS):
            message = (
                "health is probed over plain HTTP. Leave TLS to a gateway in front of the slot."
            )
            yield Problem(message, key="args")
        yield from self._size_problems()

    def _size_problems(self) -> Iterator[Problem]:
        in_file = self.facts.parallelism or Parallelism()
        for name, text in self._filled_sizes:
            flag, other = self.SIZE_FLAGS[name][0], getattr(in_file, name)
            if not _SIZE.fullmatch(text):
                yield Problem(f"{flag} must be a number from 1 to 999, or {{gpus}}.", key="args")
            elif other not in (None, int(text)):  # which one wins depends on server and release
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

    # The launch

    def arguments(self, assignment: Assignment, rank: int, values: Mapping[str, str]) -> list[str]:
        argv = [
            *self.first_arguments(),
            "--host",
            self.settings.address,
            "--port",
            values["http_port"],
        ]
        if self.SIZE_FLAGS and not self.sizes.tp and self.tensor_parallel:
            argv += [self.SIZE_FLAGS["tp"][0], str(self.tensor_parallel)]
        return [*argv, *self.more_arguments(values), *fill_all(self.settings.args, values)]

    def first_arguments(self) -> list[str]:
        return [*self.MODEL_FLAGS[:1], self.facts.path or ""]

    def more_arguments(self, values: Mapping[str, str]) -> list[str]:
        return []

    def name_arguments(self) -> list[str]:
        """Clients ask for the model as the config names it, wherever its link leads."""
        keeps_name = self.facts.path == self.model_source or self.sets("--served-model-name")
        return [] if keeps_name else ["--served-model-name", self.model_source or ""]

    def server(self, assignment: Assignment) -> ServerTraits:
        port = assignment.ports.get("http", 0)
        return ServerTraits(
            listens=("http", *self.internal_ports, *self.settings.extra_ports),
            ready_path="/health",
            live_path="/health",
            inference=self.one_token_probe(),
            progress=Progress(port, "/metrics", (), names=(self.METRICS,)),
            api_key=KeySources(
                value=self.value_of("--api-key"),
                text_file=self.file_of("--api-key-file"),
                yaml_file=self.file_of(*self.CONFIG_FLAGS) if self.sets("--api-key") else None,
                variables=(self.KEY_VARIABLE,) if self.KEY_VARIABLE else (),
            ),
            cuts_requests=self.METRICS.cuts_requests,
        )

    def one_token_probe(self, prefix: str = "") -> InferenceProbe:
        """A model that generates nothing is asked for an embedding."""
        name = self.value_of("--served-model-name")
        if name is None and not self.sets("--served-model-name"):
            name = self.model_source
        # Old versions need the name. New ones refuse only a wrong one.
        model = {"model": fill(name, {"name": self.settings.name})} if name else {}
        embed = json.dumps({**model, "input": "Hello"})
        complete = {**model, "prompt": "Hello", "max_tokens": 1}
        fallback = InferenceProbe(f"{prefix}/v1/embeddings", embed, None, True, is_standard=True)
        plain = InferenceProbe(
            f"{prefix}/v1/completions", json.dumps(complete), None, True, is_standard=True
        )
        plain = replace(plain, evicts_prompt=self.KEEPS_FEW_PROMPTS)
        stricter = replace(plain, body=json.dumps({**complete, "logprobs": 1}), errs_if_unfit=True)
        return replace(plain, fallback=fallback, stricter=stricter if self.SHOWS_LOGPROBS else None)


def _key_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")
