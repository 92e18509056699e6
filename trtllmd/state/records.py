"""What the daemon stores.

A release takes a field that it does not know for damage. So any new field, here or in a record that
these hold, needs a FORMAT that no release has used: that one it refuses, and leaves alone.
"""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from trtllmd.allocation.assignment import AssignedGpu, Assignment
from trtllmd.allocation.names import node_id_of
from trtllmd.common.record import Record
from trtllmd.config.settings import NodeSettings, SlotSettings
from trtllmd.containers.facts import ImageFacts
from trtllmd.diagnose.failures import Failure
from trtllmd.gpu.inventory import Inventory
from trtllmd.groups.base import GroupId, ProcessId
from trtllmd.hub.facts import Pin
from trtllmd.plan.blueprint import Blueprint, Survey
from trtllmd.plan.build import Context

FORMAT = 3

# New blueprints by slot name. None removes the slot.
Batch = dict[str, Blueprint | None]


class Stored(Record):
    format: int = FORMAT  # This is the format of the file that it was read from.


class Cordon(Record):
    reason: str
    time: float
    by_hand: bool
    drains: bool = False  # Servers leave the card now, and not at their next start.


class HeldOut(Record):
    """A version that failed or was rolled back, which no reload or boot may bring in again."""

    digests: dict[str, str]  # By replica set. Sets that changed together are held out together.
    reason: str  # The drift of its slots begins with this.
    by_operator: bool = False  # It was rolled back or aborted, and did not fail.
    # A version that failed may work with another secret, front or timeout. One that an operator
    # has rolled back or aborted stays out with any.
    is_rollback: bool = False
    # The change that failed kept the set's replicas, so their number is not what went wrong.
    with_any_replicas: bool = False
    # More than its hub commit was rolled back, so no push to the hub lets it in.
    with_any_commit: bool = False
    # These leave out the image and commit, which an engine or hub that is down can't name.
    config_digests: dict[str, str] = {}

    @property
    def ignores_replicas(self) -> bool:
        """Says whether the last good version follows the file's `replicas` meanwhile."""
        return self.is_rollback or self.with_any_replicas


class NodeState(Stored):
    """<state_dir>/node.json: what outlives a reboot. The runtime folder has a copy."""

    revision: int = 0
    # The salt tells apart containers that use the same folder names and share the host's /dev/shm.
    # The first is not random, so that `plan` shows the names that a first `run` will use.
    salt: str = ""
    assignments: dict[str, Assignment] = {}
    surveys: dict[str, Survey] = {}
    stopped: tuple[str, ...] = ()  # An operator has stopped these.
    cordons: dict[str, Cordon] = {}
    reserved_cards: dict[int, AssignedGpu] = {}  # by their index in node.reserved_gpus
    held_out: tuple[HeldOut, ...] = ()
    # By slot, a short digest of each secret that its launches had, and the last one that had it.
    given_secrets: dict[str, dict[str, int]] = {}
    origins: dict[str, str] = {}  # the file that each slot was read from
    missing: tuple[str, ...] = ()  # slots whose file was empty or gone at the start
    internal_errors: int = 0

    @property
    def cordon_reasons(self) -> dict[str, str]:
        return {uuid: cordon.reason for uuid, cordon in self.cordons.items()}

    def context(
        self, node: NodeSettings, inventory: Inventory, relocate: Collection[str] = ()
    ) -> Context:
        return Context(
            node_id=node_id_of(node, self.salt),
            inventory=inventory,
            previous=self.assignments,
            cordoned=self.cordon_reasons,
            relocate=relocate,
            environ=os.environ,
            known=self.surveys,
            reserved_cards=self.reserved_cards,
        )


class SavedLifecycle(Record):
    """The part of a slot's lifecycle that a respawned daemon takes over, and a new run does not."""

    run: str
    wanted: bool
    failed: bool
    failures: int
    reason: str
    restart_for: str | None  # the cause that the next launch is counted under
    gave_up: float | None = None  # This is when it gave up, if its cause may pass.


class Outage(Record):
    """The time from a failure until the slot has been stable again. Times are Unix seconds."""

    first: Failure
    failures: int = 0
    seconds: float = 0.0  # This is the time out of service before `down_since`.
    down_since: float | None = None
    is_over: bool = False


class ModelList(Record):
    """What a server answered to /v1/models, for its front to repeat while it sleeps."""

    version: str  # This is a digest of the blueprint.
    body: str
    needs_key: bool


class History(Stored):
    """<state_dir>/slots/NAME.json"""

    launches: int = 0
    restarts: dict[str, int] = {}  # by cause
    last_load_seconds: float | None = None
    failures: tuple[Failure, ...] = ()  # newest first
    outage: Outage | None = None  # This is the latest.
    standing: SavedLifecycle | None = None
    model_list: ModelList | None = None


class Checkpoint(Record):
    """A launch's sleep, of either kind. It is stored before each call to the server or driver."""

    stage: Literal["releasing", "suspending", "suspended", "waking"]
    size: int = 0  # the bytes that it keeps in host memory
    pids: tuple[int, ...] = ()
    since: float = 0.0
    by_driver: bool = True
    wake: tuple[tuple[str, str], ...] = ()  # These paths and bodies undo what the server has done.
    # By UUID, the bytes that it had on each GPU, as far as that is known, and those it still has.
    awake: dict[str, int] = {}
    left: dict[str, int] = {}

    def need_on(self, gpu: str) -> int:
        """Returns how much must be free there for a wake."""
        usual = self.size if self.by_driver else 0
        return self.awake.get(gpu, usual) - self.left.get(gpu, 0)

    @property
    def needs_beside_sleeper(self) -> dict[str, int]:
        """Returns the bytes that it and a sleeper like it need, on each GPU where that matters."""
        return {gpu: self.awake.get(gpu, 0) + left for gpu, left in self.left.items()}


class LaunchRecord(Stored):
    """<runtime_dir>/launches/NAME.launch.json, by lane. Its times are CLOCK_MONOTONIC."""

    group: GroupId
    blueprint: Blueprint
    number: int
    started: float
    oom_kills: int | None = None  # The host had had so many when it started.
    ready: float | None = None
    first_inference: Literal["due", "passed", "rejected"] = "passed"
    ranks: dict[int, ProcessId] = {}
    mpi_namespace: str | None = None
    stop_reason: str | None = None
    stop_began: float = 0.0
    stays_down: bool = False  # Its slot stays down once it has ended.
    dormant: bool = False  # Its slot sleeps once it has ended.
    checkpoint: Checkpoint | None = None
    sleep_key: str | None = None  # The server was given this for its routes for sleep.
    file_key: str | None = None  # The server read this API key from a file, which may have changed.
    signalled: ProcessId | None = None  # the process that was told to drain
    stop_warning: str | None = None  # This says that its stop cut requests, or needed SIGKILL.
    condemned: Failure | None = None  # The daemon itself is ending it, for this.
    trusted_probes: tuple[str, ...] | None = None  # digests of the probes whose errors count
    # For each kind of probe that a reload has changed: a digest of the settings that last passed.
    proven_probes: dict[str, str] = {}


class FrontRecord(Stored):
    """<runtime_dir>/launches/front.json: the HAProxy that runs."""

    group: GroupId


class Version(Record):
    number: int
    time: float
    uid: int | None
    how: str  # the command that brought it
    keys: tuple[str, ...]  # the keys in which it differs from the one before
    settings: SlotSettings  # Their secrets are masked.
    model_path: str | None  # where the model's link led
    hub: Pin | None = None
    image: ImageFacts | None
    links: dict[str, str] = {}  # where the links in its arguments led
    files: dict[str, str] = {}  # The fingerprints of what it loaded, without its key files.
    has_inferred: bool = False  # It has passed an inference probe, so its successor must too.
    env_file_digest: str = ""
    plain_env_digest: str | None = None  # This one leaves out keys and tokens.


class VersionFile(Stored):
    """<state_dir>/versions/NAME.json, for a replica set or a slot that is in none."""

    versions: tuple[Version, ...] = ()  # newest first


class Fallback(Stored):
    """<state_dir>/fallback.json: the settings that ran last, for a start that finds a bad config.

    The slots' secrets are sealed, and the gateway has neither its keys nor its certificate.
    """

    config_path: str
    node: NodeSettings
    slots: dict[str, SlotSettings]
    variables: dict[str, tuple[str, ...]] = {}  # by slot, digests of the names in its env_file


class Forwarded(Stored):
    """<runtime_dir>/launches/forwarded.json: how far each log has gone to each of `node.log_to`."""

    positions: dict[str, dict[str, tuple[int, int, int]]] = {}


class Goal(Record):
    """What is wanted of one replica set, for as long as that differs from what is known to work.

    Its stage is `forward` while the target is being put in force, and `back` once the target has
    been given up. It is `untested` if the target is in force, but no slot was awake to prove it.
    """

    target: Batch
    good: Batch  # The target replaces these, for the same slots.
    has_served: bool  # Without this, `good` is not worth going back to.
    was_awake: bool = False  # A slot ran when the change was asked for, and so was to prove it.
    stage: Literal["forward", "back", "untested"] = "forward"
    error: str | None = None  # why the target was given up
    on_trial: tuple[str, ...] = ()  # These slots' proof decides this stage.
    forced: tuple[str, ...] = ()  # These slots must restart although nothing has changed.
    command: int = 0  # It is the same in all the goals that one command wrote.
    how: str = "reload"
    uid: int | None = None
    # The drift to restore on the way back. None if the target is the config on disk.
    earlier_drift: dict[str, str] | None = None
    # Its command ended these rollbacks. They hold again if it fails, as the old file may come back.
    lifted: tuple[HeldOut, ...] = ()

    @property
    def aim(self) -> Batch:
        """Returns the blueprints that the slots are heading for now."""
        return self.good if self.stage == "back" else self.target

    @property
    def is_under_way(self) -> bool:
        return self.stage != "untested"


def wanted_plan(in_force: Mapping[str, Blueprint], goals: Iterable[Goal]) -> dict[str, Blueprint]:
    """Returns the plan as it will be once every goal is met."""
    plan: Batch = {**in_force}
    for goal in goals:
        plan |= goal.aim
    return {name: blueprint for name, blueprint in plan.items() if blueprint}


class InForce(Stored):
    """<runtime_dir>/launches/in-force.json: the config that runs, whatever the file says now."""

    run: str
    boot_id: str
    node: NodeSettings
    inventory: Inventory
    blueprints: dict[str, Blueprint] = {}
    goals: dict[str, Goal] = {}  # by replica set
    drift: dict[str, str] = {}
    secrets: tuple[str, ...] = ()  # These are all that this run has met, as its logs may hold them.
    routes: dict[int, str] = {}  # HAProxy's name for each front, by its port
    warning: str = ""  # This says what was wrong with the config on disk, until a reload succeeds.
    was_refused: bool = False
