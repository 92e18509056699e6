"""All that earlier daemons stored, read once before the event loop runs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from trtllmd.common.files import is_our_folder
from trtllmd.common.folder_calls import Call, Hung
from trtllmd.config.settings import NodeSettings
from trtllmd.state import files
from trtllmd.state.eventlog import Event, read_events
from trtllmd.state.paths import Paths
from trtllmd.state.records import (
    Forwarded,
    FrontRecord,
    History,
    InForce,
    LaunchRecord,
    NodeState,
    VersionFile,
)

Warn = Callable[[str], None] | None
_TIMEOUT = 10.0  # That is enough for the files of a thousand slots.


@dataclass(frozen=True)
class Durable:
    """What the state folder holds."""

    node: NodeState | None = None
    events: list[Event] = field(default_factory=list)
    histories: dict[str, History] = field(default_factory=dict)
    versions: dict[str, VersionFile] = field(default_factory=dict)


@dataclass(frozen=True)
class Running:
    """What the runtime folder holds."""

    in_force: InForce | None = None
    node: NodeState | None = None
    launches: dict[str, LaunchRecord | None] = field(default_factory=dict)  # None is damaged.
    forwarded: Forwarded | None = None
    front: FrontRecord | None = None


@dataclass(frozen=True)
class Recovered:
    durable: Durable
    running: Running
    warnings: list[str]
    hung: list[str]  # the folders that gave no answer
    first_salt: str

    @property
    def node(self) -> NodeState | None:
        """Returns the newer of the two copies, as either folder may have refused a write."""
        found = filter(None, (self.durable.node, self.running.node))
        return max(found, key=lambda state: state.revision, default=None)

    @property
    def state(self) -> NodeState:
        """Returns the stored state, or that of a new node."""
        return self.node or NodeState(salt=self.first_salt)


def recover(
    node: NodeSettings, first_salt: str, hung: Collection[str] = (), *, set_aside: bool = False
) -> Recovered:
    """Reads all stored state, but for the `hung` folders.

    It raises ConfigError for state of a newer release.
    """
    paths, warnings, silent = Paths(node), list[str](), list(hung)
    warn = warnings.append if set_aside else None
    durable, running = Durable(), Running()
    try:
        if node.state_dir not in hung:
            durable = Call(node.state_dir, lambda: _durable(paths, warn)).result(_TIMEOUT)
    except Hung:
        silent.append(node.state_dir)
    try:
        if node.runtime_dir not in hung:
            reading = Call(node.runtime_dir, lambda: _running(paths, warn))
            running = reading.result(_TIMEOUT)
    except Hung:
        silent.append(node.runtime_dir)
    return Recovered(durable, running, warnings, silent, first_salt)


def _durable(paths: Paths, warn: Warn) -> Durable:
    node, events = files.load(paths.node_state, NodeState, warn), [*read_events(paths.events)]
    histories = {
        name: files.load(paths.history(name), History, warn) for name in paths.remembered()
    }
    versions = {n: files.load(paths.versions_of(n), VersionFile, warn) for n in paths.versioned()}
    return Durable(
        node,
        events,
        {name: one for name, one in histories.items() if one},
        {name: one for name, one in versions.items() if one},
    )


def _running(paths: Paths, warn: Warn) -> Running:
    if not is_our_folder(paths.private):  # Another's files could have us signal any pid.
        return Running()
    return Running(
        files.load(paths.in_force, InForce, warn),
        files.load(paths.node_copy, NodeState, warn),
        {name: files.load(paths.launch(name), LaunchRecord, warn) for name in paths.launched()},
        files.load(paths.forwarded, Forwarded, warn),
        files.load(paths.front, FrontRecord, warn),
    )
