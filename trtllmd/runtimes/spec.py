"""What a runtime tells the supervisor: how to launch, probe and drain a slot."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trtllmd.runtimes.assemble.environment import environment

CONTROL_FOLDER = "/run/trtllmd"
LAUNCH, MARK = "{launch}", "{mark}"
NODE_LABEL, MARK_LABEL = "trtllmd.node", "trtllmd.mark"


@dataclass(frozen=True)
class InferenceProbe:
    """A real request as a probe. Launches are stored with a digest of its repr, so keep that."""

    path: str
    body: str | None  # JSON to POST; without one, a GET
    expect: str | None
    guessed: bool  # It is a default of ours, and not the operator's.
    # It is tried if the server rejects this one.
    fallback: "InferenceProbe | None" = field(default=None, repr=False)
    stricter: "InferenceProbe | None" = field(default=None, repr=False)  # It is tried first.
    # It is a well-formed request of OpenAI's API, and we can read the numbers in its reply.
    is_standard: bool = field(default=False, repr=False)
    # A sound server that can't serve this form may say so with a 5xx, so the next is tried too.
    errs_if_unfit: bool = field(default=False, repr=False)
    # It takes the place of a client's conversation in the server's cache.
    evicts_prompt: bool = field(default=False, repr=False)

    @property
    def forms(self) -> "list[InferenceProbe]":
        """Returns the requests to try, in order, until the server takes one."""
        later = self.fallback.forms if self.fallback else []
        return [*filter(None, [self.stricter]), self, *later]


@dataclass(frozen=True)
class MetricNames:
    """What one kind of server calls the things that we read. Each is summed over its labels."""

    running: tuple[str, ...]
    queued: tuple[str, ...]
    # These count generated tokens. The first that the page has is used.
    tokens: tuple[str, ...] = ()
    tokens_are_steps: bool = False  # a step makes a token for each running request
    each_step: tuple[str, ...] = ()  # these change with every step of the engine
    each_request: tuple[str, ...] = ()  # These change only when a request ends.
    cuts_requests: bool = False  # this server stops generating at SIGTERM
    # This label tells data-parallel engines apart, and this header sends a request to one.
    engine_label: str | None = None
    engine_header: str = ""


@dataclass(frozen=True)
class Progress:
    """A Prometheus page that shows whether the server works."""

    port: int
    path: str
    counters: tuple[str, ...]
    # If given, samples with a `model` label count only for these. An ensemble's tokenizer
    # keeps counting while the engine behind it hangs.
    models: tuple[str, ...] = ()
    ignored: tuple[tuple[str, str], ...] = ()  # a counter, and a model for which it proves nothing
    in_flight: tuple[str, ...] = ()
    names: tuple[MetricNames, ...] = ()  # the first that fits the page is used


@dataclass(frozen=True)
class KeySources:
    """Where a server may get its API key. The first that gives one counts."""

    value: str | None = None
    text_file: str | None = None
    yaml_file: str | None = None
    variables: tuple[str, ...] = ()
    from_engine: dict[str, str] = field(default_factory=dict)  # `container.args` sets these.
    are_lists: bool = False  # a value or a variable may hold several keys, between commas


@dataclass(frozen=True)
class Probes:
    host: str  # where to connect: never a wildcard
    port: int
    ready_path: str | None = None  # without one, the slot is ready once it runs
    live_path: str | None = None
    live_path_queues: bool = True  # it may have to wait behind clients' requests
    inference: InferenceProbe | None = None
    progress: Progress | None = None
    possible_progress: Progress | None = None  # a page that the server may or may not have
    reset_connections: bool = False  # Probes then leave no TIME_WAIT on the server's port.
    # Each is a route, and a pattern for its reply while the server may have released its memory.
    # The last one says for certain that it is asleep, and fronts go by that.
    signs_of_sleep: tuple[tuple[str, str], ...] = ()


class Call(NamedTuple):
    """A POST to the server."""

    path: str
    body: str = "{}"


@dataclass(frozen=True)
class SleepCalls:
    """One way to have a server give up GPU memory, and take it back."""

    sleep: tuple[Call, ...]
    wake: tuple[Call, ...]
    status: str | None = None  # After the calls, this route answers 503 until the memory is free.
    moves_weights: bool = False  # They go to host memory. Otherwise only the KV cache is dropped.


@dataclass(frozen=True)
class Sleep:
    """How a server leaves its GPUs without being stopped."""

    by_driver: bool = False  # What it has not released itself goes into a CUDA checkpoint.
    ways: tuple[SleepCalls, ...] = ()  # The first that it takes is used.
    closed: tuple[str, ...] = ()  # No client may reach these groups of its routes.
    key: str | None = field(default=None, repr=False)  # These routes may have a key of their own.
    key_variable: str | None = None  # It takes that key from here. If unset, a launch makes one up.


@dataclass(frozen=True)
class ContainerSpec:
    """A launch's container.

    The launch's `argv` is the engine's `run`, and its `env` and `links` hold inside.
    """

    engine: tuple[str, ...]
    name: str  # LAUNCH stands in it for the launch's number.
    folder: str  # in tmp_dir; the container has it at CONTROL_FOLDER
    options: int  # LAUNCH and MARK are filled in only in this many first words of `argv`.
    needed_folders: tuple[str, ...] = ()  # These are made on the host if they are not there.


@dataclass(frozen=True)
class LaunchSpec:
    argv: tuple[str, ...]
    env: dict[str, str]  # added to what the group inherits
    probes: Probes
    defaults: frozenset[str] = frozenset()  # names in `env` for which an inherited value wins
    api_key: KeySources = KeySources()
    writes_in_workdir: bool = False
    ranks: int = 0  # 0: no mpirun
    mpi_namespace: str | None = None  # None: no MPI, or known only once a rank runs
    listens: tuple[int, ...] = ()  # must be free before a launch
    # A log line by which rank 0 says that it has finished its last request.
    drained_marker: str | None = None
    cut_marker: str | None = None  # By this line, it says that it has given up on its requests.
    cuts_requests: bool = False  # It stops generating at SIGTERM.
    may_finish: bool = False  # an exit with 0 can be the end of its job, not a failure
    executables: tuple[str, ...] = ()  # names or paths that must be runnable on the host
    shm_bytes: int = 0  # the least that must be free in /dev/shm
    hooks: dict[str, tuple[str, ...]] = field(default_factory=dict)  # placeholders replaced
    hook_env: dict[str, str] = field(default_factory=dict)
    # These links are made in tmp_dir. Each is a path and a target.
    links: dict[str, str] = field(default_factory=dict)
    caches: tuple[str, ...] = ()  # These folders of the slot's cache hold what it has compiled.
    container: ContainerSpec | None = None
    sleep: Sleep = Sleep()
    tools_dir: str = ""  # This goes at the end of PATH.

    def environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Returns the group's whole environment, given the daemon's.

        A container inherits nothing, as it has its image's variables.
        """
        if self.container:
            return dict(self.env)
        overruled = self.defaults & environ.keys()
        found = environment(environ, {k: v for k, v in self.env.items() if k not in overruled})
        path = os.get_exec_path(found)
        if self.tools_dir and self.tools_dir not in path:
            found["PATH"] = os.pathsep.join([*path, self.tools_dir])
        return found

    def keys_in_variables(self, environ: Mapping[str, str]) -> list[str]:
        """Returns the API keys that the server finds in its variables, given the daemon's."""
        env = self.api_key.from_engine | self.environment(environ)
        return [env[name] for name in self.api_key.variables if env.get(name)]
