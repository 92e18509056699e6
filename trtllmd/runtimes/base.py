"""What a kind of server must say about itself. `assemble` does everything that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.errors import Problem
from trtllmd.config.settings import SlotSettings
from trtllmd.models.facts import ModelFacts
from trtllmd.runtimes.spec import InferenceProbe, KeySources, Progress, Sleep


@dataclass(frozen=True)
class ServerTraits:
    """How a server behaves once it runs, unless the slot's settings say otherwise.

    `LaunchSpec` and `Probes` explain the fields that they share with it.
    """

    listens: tuple[str, ...]  # names of ports
    ready_path: str | None = None
    live_path: str | None = None
    live_path_queues: bool = True
    inference: InferenceProbe | None = None
    progress: Progress | None = None
    possible_progress: Progress | None = None
    signs_of_sleep: tuple[tuple[str, str], ...] = ()
    counters_port: str = "http"
    api_key: KeySources = field(default_factory=KeySources)
    drained_marker: str | None = None
    cut_marker: str | None = None
    cuts_requests: bool = False
    may_finish: bool = False
    binds_exclusively: bool = False  # It binds without SO_REUSEADDR.
    writes_in_workdir: bool = False
    # It compiles kernels with tools such as ninja, which pip has installed beside it.
    uses_own_tools: bool = False
    spawns: bool = False  # it starts workers with MPI_Comm_spawn
    leaves_job: bool = False  # It drops mpirun's variables, and starts a launcher of its own.
    env: dict[str, str] = field(default_factory=dict)
    default_env: dict[str, str] = field(default_factory=dict)  # Inherited values overrule these.
    caches: dict[str, str] = field(default_factory=dict)  # a variable, and its folder's name
    shm_bytes: int = 0
    links: dict[str, str] = field(default_factory=dict)
    sleep: Sleep = field(default_factory=Sleep)


@dataclass(frozen=True)
class Runtime(ABC):
    """One slot's server. Only `read` touches the disk."""

    settings: SlotSettings
    facts: ModelFacts

    @property
    def port_names(self) -> tuple[str, ...]:
        return ("http", "grpc", "metrics")

    @property
    def internal_ports(self) -> dict[str, int]:
        """Returns the ports that no client needs, with how many in a row each name takes."""
        return {}

    @property
    def model_key(self) -> str:
        """Returns the setting that names the model."""
        return ""

    @property
    def model_source(self) -> str | None:
        return None

    @property
    def executable_key(self) -> str:
        return "executable"

    @property
    @abstractmethod
    def executables(self) -> tuple[str, ...]:
        """Returns the programs to look for. The first that exists is run, or else the last."""

    @property
    def mode(self) -> str | None:
        return None

    @property
    @abstractmethod
    def ranks(self) -> int:
        """Returns the number of MPI ranks, or 0 for a launch without mpirun."""

    @property
    def model_gpus(self) -> int | None:
        """Returns how many GPUs the model needs, if that is known."""
        return None

    @property
    def given_gpus(self) -> int | None:
        gpus = self.settings.gpus
        return len(gpus) if isinstance(gpus, tuple) else gpus

    @property
    def gpu_count(self) -> int:
        if self.given_gpus is not None:
            return self.given_gpus
        return self.model_gpus or self.settings.ranks or 1

    @property
    def own_share(self) -> float:
        """Returns the share of a card that the server's own flags give it, or 0."""
        return 0

    @property
    def model_copies(self) -> int:
        """Returns how many whole copies of the weights one server has on its GPUs."""
        return 1

    @property
    def way_to_sleep(self) -> str:
        """Returns the value of `on_demand.sleep` that its launch must be fit for."""
        slot = self.settings
        if slot.standby and self.gpu_count:
            return "server" if self.has_own_sleep else "checkpoint"
        return slot.on_demand.sleep if slot.on_demand and self.gpu_count else "stop"

    @property
    def has_own_sleep(self) -> bool:
        return False

    def read(self, env: Mapping[str, str]) -> tuple[ModelFacts, list[Problem]]:
        """Returns the facts with what the files at `facts.path` say, and any problems there."""
        return self.facts, []

    def problems(self, assignment: Assignment) -> Iterator[Problem]:
        """Yields the contradictions between the settings, the model and the assignment."""
        yield from ()

    @abstractmethod
    def arguments(self, assignment: Assignment, rank: int, values: Mapping[str, str]) -> list[str]:
        """Returns the words after the executable. `values` fills the operator's placeholders."""

    @abstractmethod
    def server(self, assignment: Assignment) -> ServerTraits: ...


def keep_affinity(assignment: Assignment) -> dict[str, str]:
    """Returns the variable that keeps TensorRT-LLM's workers from undoing our CPU pinning."""
    return {"TLLM_NUMA_AWARE_WORKER_AFFINITY": "0"} if assignment.cpus else {}


def time_for_requests(stop_timeout: float) -> float:
    """Returns how long requests get in a stop, which leaves time to unload before SIGKILL."""
    return stop_timeout - min(5, stop_timeout / 4)
