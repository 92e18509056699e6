"""The settings, after defaults, replicas and includes are applied. Paths are absolute."""

from typing import Literal

from trtllmd.common.record import Record

RuntimeName = Literal["triton", "trtllm-serve", "command"]
Mode = Literal["leader", "orchestrator", "llmapi"]


class RestartSettings(Record):
    policy: Literal["always", "on-failure", "never"] = "always"
    backoff: float = 1.0
    backoff_max: float = 300.0
    max_failures: int = 5
    stable_after: float = 120.0


class InferenceSettings(Record):
    enabled: bool = True
    path: str | None = None
    body: str | None = None
    expect: str | None = None
    interval: float = 30.0
    timeout: float = 30.0


class ProgressSettings(Record):
    path: str = "/metrics"
    counters: tuple[str, ...] = ()


class HealthSettings(Record):
    path: str | None = None
    interval: float = 5.0
    timeout: float = 5.0
    failures: int = 3
    inference: InferenceSettings = InferenceSettings()
    progress: ProgressSettings = ProgressSettings()


class HookSettings(Record):
    on_event: tuple[str, ...] = ()
    post_stop: tuple[str, ...] = ()
    timeout: float = 30.0


class SlotSettings(Record):
    name: str
    replica_set: str | None = None
    # The variables that `env_file` held when the config was read. All are secret.
    env_file_values: dict[str, str] = {}

    runtime: RuntimeName = "triton"
    gpus: int | tuple[int | str, ...] | None = None
    share_gpus: bool = False
    ranks: int | None = None
    address: str = "127.0.0.1"
    ports: dict[str, int] = {}
    extra_ports: dict[str, int] = {}  # name: how many in a row
    model_repository: str | None = None
    mode: Mode | None = None
    worker_models: tuple[str, ...] | None = None
    spawn_workers: bool | None = None
    mpi: bool | None = None
    auto_complete: bool | None = None
    rank0_args: tuple[str, ...] = ()
    rank_wrapper: tuple[str, ...] = ()
    model: str | None = None
    command: tuple[str, ...] = ()
    executable: str | None = None
    args: tuple[str, ...] = ()
    wrapper: tuple[str, ...] = ()
    env: dict[str, str] = {}
    env_file: str | None = None
    workdir: str = "/"
    cpus: tuple[int, ...] | None = None
    memory_max: int | None = None
    autostart: bool = True
    start_timeout: float = 1800.0
    stop_timeout: float = 60.0
    drain_delay: float = 0.0
    restart: RestartSettings = RestartSettings()
    health: HealthSettings = HealthSettings()
    hooks: HookSettings = HookSettings()


class NodeSettings(Record):
    runtime_dir: str
    state_dir: str
    log_dir: str
    ports: tuple[int, int] = (8000, 8999)  # both ends included
    mpirun: str = "mpirun"
    reserved_gpus: tuple[int | str, ...] = ()
    virtual_gpus: int | None = None
    inventory: str | None = None
    include: tuple[str, ...] = ()
    metrics: tuple[str, int] | None = None
    max_parallel_starts: int | None = None
    log_max_size: int = 100 * 2**20
    log_keep: int = 5
    signatures: tuple[str, ...] = ()  # files of further failure signatures
    application_xids: tuple[int, ...] = (13, 31, 43, 45, 68, 94)
    hardware_xids: tuple[int, ...] = (48, 62, 64, 74, 79, 95, 119, 120)
