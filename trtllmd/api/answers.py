"""The API's JSON. Fields are released: add freely, and never rename or remove.

trtllmctl imports this for type checks only.
"""

from typing import Any, TypedDict


class FailureJson(TypedDict):
    id: str
    cause: str
    advice: str
    rank: int | None
    evidence: list[str]
    time: float
    phase: str
    launch: int
    exit_code: int | None
    signal: int | None
    action: str
    error: str
    log_lost: str


class EventJson(TypedDict):
    seq: int
    time: float
    kind: str
    slot: str | None
    message: str
    uid: int | None
    state: str | None


class GpuNameJson(TypedDict):
    index: int | None
    uuid: str


class FlappingJson(TypedDict):
    failed: int
    of: int
    rate: float


class LoadJson(TypedDict):
    running: int
    queued: int
    tokens_per_second: float | None


class ContainerJson(TypedDict):
    engine: str
    id: str | None
    image: str
    image_id: str | None


class FrontJson(TypedDict):
    address: str
    port: int
    grpc_port: int | None
    waiting: int


class OfferJson(TypedDict):
    models: list[str]  # These are its names at the gateway.
    waiting: int


class GatewayJson(TypedDict):
    address: str
    port: int
    tls: bool
    keys: list[str] | None  # These are their names. With None, a request needs no key.
    models: list[str]
    pid: int | None


class CopyJson(TypedDict):
    role: str  # "new" or "old"
    state: str
    reason: str | None
    launch: int | None
    pid: int | None
    gpus: list[GpuNameJson]
    ports: dict[str, int | None]


class OnDemandJson(TypedDict):
    held_bytes: int | None  # of host memory, while it sleeps
    wakes: dict[str, int]  # "cold", "checkpoint" and "server", under this daemon
    last_wake_seconds: float | None


class StandbyJson(TypedDict):
    state: str  # It is "ready", "loading" or "missing".
    reason: str | None
    launch: int | None
    pid: int | None
    held_bytes: int | None  # It keeps so much of the host's memory while it is ready.


class ModelJson(TypedDict):
    name: str  # This is the id or path that the config gives.
    revision: str | None


class GpuMemoryJson(TypedDict):
    declared: int
    used: int | None


class SlotJson(TypedDict):
    name: str
    replica_set: str | None
    runtime: str
    state: str
    reason: str | None
    wanted: bool
    since: float
    next_try: float | None
    uptime: float | None
    loading_seconds: float | None
    last_load_seconds: float | None
    pid: int | None
    shim_pid: int | None
    rank_pids: list[int]
    restarts: int
    address: str
    gpus: list[GpuNameJson]
    ports: dict[str, int | None]
    listens: list[str]
    cpus: list[int]
    shm_prefix: str
    mpi_namespace: str | None
    model: ModelJson | None
    gpu_memory: GpuMemoryJson | None
    model_path: str | None
    containment: str
    launch: int
    load: LoadJson | None
    container: ContainerJson | None
    front: FrontJson | None
    gateway: OfferJson | None
    on_demand: OnDemandJson | None
    standby: StandbyJson | None
    other_copy: CopyJson | None  # The newest of `other_copies`.
    other_copies: list[CopyJson]
    flapping: FlappingJson | None
    drift: str | None
    warnings: list[str]
    last_failure: FailureJson | None


class DaemonJson(TypedDict):
    pid: int
    version: str
    keeper_pid: int
    uptime: float
    respawns: int
    containment: str
    config: str
    gpu_source: str
    stopping: bool
    pulls: list[str]
    changing: list[str]  # A change of these replica sets or slots is under way.
    unapplied: dict[str, str]  # By slot, this says why an edit that nobody undid is not in force.
    haproxy_pid: int | None
    gateway: GatewayJson | None
    warnings: list[str]


class StatusJson(TypedDict):
    daemon: DaemonJson
    slots: list[SlotJson]


class NoticeJson(TypedDict):
    id: str
    text: str
    advice: str
    count: int
    time: float


class OutageJson(TypedDict):
    first: FailureJson
    failures: int
    seconds: float
    ongoing: bool


class RequestJson(TypedDict):
    time: float  # This is when it arrived.
    group: str  # This is the replica set or slot whose front it came to.
    protocol: str  # It is "http" or "grpc".
    client: str
    method: str | None
    path: str | None
    passive: bool
    slot: str | None
    launch: int | None
    status: int | None
    grpc_status: int | None
    outcome: str  # It is "answered", "refused", "left" or "broken".
    wait: float
    duration: float
    via_gateway: bool
    key: str | None  # This is the key's name. Only the gateway knows it, and those below.
    model: str | None
    input_tokens: int | None
    output_tokens: int | None


class ExplainJson(TypedDict):
    slot: SlotJson  # Of a replica set, this is the one that most needs explaining.
    replicas: dict[str, str]  # If a replica set was named, this has the state of each.
    requests: list[RequestJson]  # A failed launch had these at its end. The newest is first.
    notices: list[NoticeJson]
    advice: str | None
    failures: list[FailureJson]
    outage: OutageJson | None
    events: list[EventJson]
    log: str


class ResultJson(TypedDict):
    name: str
    ok: bool
    state: str
    reason: str | None
    failure: FailureJson | None
    warning: str | None
    log: str | None  # It is given if the slot went with its change, and so can't be asked about.


class ResultsJson(TypedDict):
    ok: bool
    results: list[ResultJson]


class ChangeJson(TypedDict):
    slot: str
    kind: str
    keys: list[str]
    effect: str | None  # In a dry run, this says how a slot behind a front will change.


class PulledJson(TypedDict):
    name: str
    image: str | None
    model: str | None
    revision: str | None
    error: str | None


class PullJson(TypedDict):
    ok: bool
    pulls: list[PulledJson]


class ReloadJson(ResultsJson):
    dry_run: bool
    changes: list[ChangeJson]
    node: list[str]
    notes: list[str]
    error: str | None


class VersionJson(TypedDict):
    number: int
    time: float
    uid: int | None
    how: str
    keys: list[str]
    model_path: str | None
    image: str | None
    image_id: str | None
    running: bool
    settings: dict[str, Any]


class HistoryJson(TypedDict):
    name: str
    versions: list[VersionJson]


class CordonJson(ResultsJson):
    gpu: GpuNameJson
    message: str


UpgradeJson = TypedDict("UpgradeJson", {"ok": bool, "pid": int, "from": str, "to": str})


class GpuJson(GpuNameJson):
    name: str
    slots: list[str]
    sleepers: list[str]  # These on-demand slots are asleep on it, with their processes.
    memory_used: int | None
    memory_total: int | None
    memory_declared: int | None  # This is the sum of gpu_memory over the servers on it.
    declared: dict[str, GpuMemoryJson]  # It has each of those servers, by its slot.
    utilization: int | None
    temperature: int | None
    health: str
    reserved: bool
    reason: str | None
    strangers: list[str]


class GpusJson(TypedDict):
    source: str
    error: str
    gpus: list[GpuJson]


class EndpointJson(TypedDict):
    name: str
    group: str  # its replica set
    address: str
    ports: dict[str, int | None]
    ready: bool
    front: FrontJson | None


class ListenerJson(TypedDict):
    address: str
    port: int


class EndpointsJson(TypedDict):
    endpoints: list[EndpointJson]
    listener: ListenerJson | None


class TargetJson(TypedDict):
    """One entry in Prometheus's HTTP service discovery."""

    targets: list[str]
    labels: dict[str, str]
