"""What the supervisor needs of a group of processes, and of whatever starts one.

Nothing above this package looks at /proc, a cgroup or a socket table.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.record import Record
from trtllmd.plan.blueprint import Blueprint
from trtllmd.runtimes.spec import LAUNCH, ContainerSpec, LaunchSpec

Containment = Literal["cgroup", "subreaper", "container"]


class ProcessId(NamedTuple):
    """A pid can be reused; a pid with its start time is not."""

    pid: int
    start: int


@dataclass(frozen=True)
class Member:
    id: ProcessId
    parent: int
    name: str
    state: str  # a letter, as ps shows it
    alive: bool = True
    cpu: float = 0.0  # seconds used so far
    env: Mapping[str, str] = field(default_factory=dict)  # only if it was asked for


class ContainerId(Record):
    engine: tuple[str, ...]
    name: str
    folder: str  # that it shares with the daemon

    @classmethod
    def of(cls, spec: ContainerSpec | None, launch: int) -> "ContainerId | None":
        if spec is None:
            return None
        name = spec.name.replace(LAUNCH, str(launch))
        return cls(engine=spec.engine, name=name, folder=spec.folder)


class GroupId(Record):
    """All that a later daemon needs to find the group again."""

    boot_id: str
    shim_pid: int
    shim_start: int
    token: int
    status_file: str
    cgroup: str | None = None
    container: ContainerId | None = None

    @property
    def containment(self) -> Containment:
        if self.container:
            return "container"
        return "cgroup" if self.cgroup else "subreaper"


@dataclass(frozen=True)
class Resources:
    """What a server's group is given, and a hook's is not."""

    slot: str
    assignment: Assignment
    links: Mapping[str, str]
    memory_max: int | None


@dataclass(frozen=True)
class GroupSpec:
    label: str  # finds the group again if its record is lost
    argv: Sequence[str]
    env: Mapping[str, str]
    workdir: str
    status_file: str
    log_dir: str
    launch: int
    log_max_size: int
    log_keep: int
    resources: Resources | None = None
    input: str | None = None
    time_limit: float | None = None
    container: ContainerSpec | None = None


@dataclass(frozen=True)
class GroupStatus:
    """What is known so far of the group's first process."""

    child: ProcessId | None = None
    error: str = ""  # why it could not be run
    returncode: int | None = None
    ended: float | None = None
    timed_out: bool = False
    clear: bool = False  # no descendant is left
    left: str = ""  # the name of a process that outlived it
    log_trouble: str = ""  # why its output can't be written now
    container_id: str = ""
    container_lost: bool = False  # it was ended from outside, with the server in it


class Snapshot(NamedTuple):
    lines: list[str]
    stopped_rank: int | None


class Group(Protocol):
    """The processes of one launch, whether this daemon started or adopted them.

    Nothing here raises for want of a descriptor or a thread, nor reports a death without evidence.
    """

    @property
    def id(self) -> GroupId: ...

    @property
    def child(self) -> ProcessId | None:
        """The mpirun or command, once it runs."""

    @property
    def running(self) -> bool: ...

    def status(self) -> GroupStatus: ...

    def was_oom_killed(self) -> bool: ...

    def last_words(self) -> bytes:
        """After `cleared`: the end of its output, whatever became of its log. May be empty."""

    # Its life

    async def started(self) -> bool:
        """False if the child never ran."""

    def kill(self) -> None:
        """Have `ended` and `cleared` finish the group off."""

    async def ended(self) -> None:
        """Until the child has exited, the group is out of our control, or `kill` was called."""

    async def cleared(self, on_stuck: Callable[[str], None]) -> None:
        """After `ended`: until nothing is left. `on_stuck` hears what is in the way of that."""

    def release(self) -> None:
        """After `cleared`: remove what held the group together."""

    # Its processes

    async def members(self, *, env: bool = False) -> list[Member]:
        """Parents first, and zombies too."""

    def owns(self, pid: int) -> bool:
        """Never blocks."""

    def is_running(self, process: ProcessId) -> bool: ...

    def zombie_status(self, process: ProcessId) -> int | None:
        """The wait status of a dead process. None once its parent has collected it."""

    def handles(self, process: ProcessId, signum: int) -> bool: ...

    def signal(self, process: ProcessId, signum: int) -> None: ...

    async def exited(self, process: ProcessId) -> int | None:
        """Until it is dead. Returns its wait status, if that can still be seen."""

    async def snapshot(self, ranks: Mapping[int, int]) -> Snapshot:
        """What each process is doing. `ranks` gives the rank of a pid."""

    # Its sockets

    async def listener(self, port: int) -> ProcessId | None: ...

    async def stranger_on(self, port: int) -> str | None:
        """Who listens on the port, if it is provably no member."""

    async def connections(self, ports: Collection[int]) -> int:
        """How many clients are connected."""


Remember = Callable[[GroupId], Awaitable[bool]]  # whether the runtime folder took the record


class Backend(Protocol):
    """Starts groups, and finds them again."""

    @property
    def containment(self) -> Containment: ...

    @property
    def limits_memory(self) -> bool: ...

    @property
    def boot_id(self) -> str: ...

    async def preflight(self, blueprint: Blueprint, freed: Sequence[LaunchSpec] = ()) -> str | None:
        """One sentence on the first thing that the host lacks for this launch.

        The launches in `freed` will be gone by then.
        """

    def port_obstacle(self, address: str, port: int) -> str | None:
        """Why nothing could listen there. Blocks."""

    def lingering_port(self, blueprint: Blueprint) -> int | None:
        """One of its ports that only a server with SO_REUSEADDR could bind now."""

    async def start(self, spec: GroupSpec, remember: Remember) -> Group:
        """Nothing runs until `remember` has returned. An OSError or a cancel leaves nothing."""

    def adopt(self, identity: GroupId) -> Group | None:
        """Running or not. None if it is of an earlier boot."""

    def find_running(self, status_files: Mapping[str, str]) -> dict[str, tuple[GroupId, int]]:
        """With no record: the group that runs under each of these labels, and its launch number."""

    def sweep(self, assignment: Assignment, called_off: Callable[[], bool]) -> list[str]:
        """Remove the temporary files of a slot that has no group. Blocks. Returns mounts left."""

    def mount_points(self) -> set[str]:
        """Blocks, but on no mount."""

    def remove_containers(self, engine: Sequence[str], node_id: str) -> list[str]:
        """This node's that belong to no group. Blocks. Returns their names; raises EngineError."""

    def read_ahead(self, paths: Sequence[str], called_off: Callable[[], bool]) -> int:
        """Into the page cache, if they fit. Blocks. Returns how many bytes."""

    def memory(self) -> tuple[int, int]:
        """How many bytes can still be had, and of how many. Blocks."""

    def resident(self, pids: list[int]) -> int:
        """How many bytes these have. Blocks."""

    def oom_kills(self) -> int | None:
        """How often the kernel has killed for lack of memory, on the whole host."""

    def process_name(self, pid: int) -> str | None:
        """Of any process that we can see."""

    def uses_a_gpu(self, pid: int) -> bool: ...
