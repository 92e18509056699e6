"""The settings, after defaults, replicas and includes are applied. Paths are absolute.

A field with a `Key` can be set in the config. The models themselves hold only normal forms, so
that stored settings load again without the files that they came from. A field `X_is_set`
says that the config gives X, where leaving it out means more than a number.
"""

from typing import Annotated, Literal, get_args

from trtllmd.common.record import Record, changed
from trtllmd.config import argv, container_values, kinds, resources
from trtllmd.config.container_values import Mount
from trtllmd.config.keys import ENV, EXTRA_PORTS, HEADERS, PORTS, Key, Section, keys_of
from trtllmd.config.kinds import DELAY, PATH, PERIOD, boolean, choice, integer
from trtllmd.config.limits import MAX_SLOTS

RuntimeName = Literal["triton", "trtllm-serve", "vllm", "sglang", "llama-cpp", "command"]
Mode = Literal["leader", "orchestrator", "llmapi"]
Policy = Literal["always", "on-failure", "never"]
Words = tuple[str, ...]

_COUNT = integer(1, 1_000_000_000)
_TRITON = ("triton",)
# These runtimes serve one `model` through OpenAI's API.
MODEL_RUNTIMES = tuple(name for name in get_args(RuntimeName) if name not in ("triton", "command"))


class RestartSettings(Record):
    policy: Annotated[
        Policy, Key(choice(get_args(Policy)), "Whether a server that has ended is started again.")
    ] = "always"
    backoff: Annotated[
        float, Key(DELAY, "The first wait after a failure. It doubles each time.")
    ] = 1.0
    backoff_max: Annotated[float, Key(DELAY, "The longest wait between two starts.")] = 300.0
    max_failures: Annotated[int, Key(_COUNT, "Failures in a row that make a slot failed.")] = 5
    retry_after: Annotated[
        float | None,
        Key(kinds.period_or_never, "The longest wait of a failed slot, or false for no retry."),
    ] = 300.0
    stable_after: Annotated[
        float,
        Key(
            DELAY,
            "Once a server has been ready this long, its earlier failures are forgotten, and a "
            "crash restarts it at once.",
        ),
    ] = 120.0


class InferenceSettings(Record):
    enabled: Annotated[bool, Key(boolean, "Whether inference probes are sent.")] = True
    path: Annotated[
        str | None,
        Key(
            kinds.route,
            "The route of the inference probe. By default it asks for one token, where the "
            "runtime knows how.",
        ),
    ] = None
    body: Annotated[
        str | None, Key(kinds.body, "JSON to POST, as a table or a string. Without one, a GET.")
    ] = None
    expect: Annotated[str | None, Key(kinds.TEXT, "Text that the reply must contain.")] = None
    interval: Annotated[
        float,
        Key(
            PERIOD,
            "Time between inference probes. The default is 30 s, or 10 s for a server with a "
            "token counter.",
        ),
    ] = 30.0
    timeout: Annotated[
        float,
        Key(
            PERIOD,
            "How long an inference probe may take with no progress. By default, as long as the "
            "server may be busy.",
        ),
    ] = 30.0
    interval_is_set: bool = False
    timeout_is_set: bool = False


class ProgressSettings(Record):
    path: Annotated[str, Key(kinds.route, "The route of the server's metrics.")] = "/metrics"
    counters: Annotated[
        Words,
        Key(
            kinds.names,
            "Prometheus counters that advance while the server works. While they do, a slow probe "
            "is not a failure. Each runtime has defaults.",
        ),
    ] = ()
    in_flight: Annotated[
        Words,
        Key(
            kinds.names,
            "Prometheus gauges that count unfinished requests. A stop waits until their sum is 0.",
        ),
    ] = ()


class HealthSettings(Record):
    path: Annotated[
        str | None,
        Key(
            kinds.route,
            "The route that says the server is ready, and then alive. Every runtime but `command` "
            "has a default.",
        ),
    ] = None
    interval: Annotated[float, Key(PERIOD, "Time between health probes.")] = 5.0
    timeout: Annotated[
        float,
        Key(
            PERIOD,
            "How long a health probe may take. The default is 5 s for Triton; for others, as long "
            "as the server may be busy.",
        ),
    ] = 5.0
    failures: Annotated[int, Key(_COUNT, "Failed probes in a row that cause a restart.")] = 3
    timeout_is_set: bool = False
    headers: Annotated[
        dict[str, str],
        Key(
            HEADERS,
            "Headers for every probe and metrics request. `{env.NAME}` in a value is the slot's "
            "variable.",
        ),
    ] = {}
    inference: Annotated[
        InferenceSettings,
        Key(Section(InferenceSettings, "enabled"), "A real request as a probe, or false."),
    ] = InferenceSettings()
    progress: Annotated[
        ProgressSettings, Key(Section(ProgressSettings), "How to tell busy from hung.")
    ] = ProgressSettings()


class HookSettings(Record):
    on_event: Annotated[
        Words, Key(argv.command, "A command to run on each event. It gets JSON on stdin.")
    ] = ()
    post_stop: Annotated[
        Words, Key(argv.command, "A command to run after each launch has ended.")
    ] = ()
    timeout: Annotated[float, Key(PERIOD, "How long a hook may run.")] = 30.0


class ContainerSettings(Record):
    image: Annotated[str, Key(container_values.image, "The image that the server runs in.")] = ""
    engine: Annotated[
        Words, Key(argv.command, "The engine's client. By default docker, else podman.")
    ] = ()
    mounts: Annotated[
        tuple[Mount, ...],
        Key(container_values.mounts, "More host paths to mount, each as `SRC[:DST][:ro]`."),
    ] = ()
    shm_size: Annotated[int, Key(kinds.size(2**20), "The most that its /dev/shm may hold.")] = (
        16 * 2**30
    )
    user: Annotated[
        str | None,
        Key(container_values.user, "The user in the container. By default the daemon's."),
    ] = None
    pull: Annotated[
        Literal["missing", "never"],
        Key(choice(("missing", "never")), "Whether an image that the host lacks is pulled."),
    ] = "missing"
    args: Annotated[Words, Key(argv.arguments, "Further options for the engine's `run`.")] = ()
    workdir_is_set: bool = False  # Unless the slot sets a workdir, the image's is kept.


class FrontSettings(Record):
    """A slot's front. One that only the gateway uses needs no port of its own."""

    gateway_port: int | None = None  # This is set if the gateway offers the slot.
    aliases: Words = ()

    port: Annotated[
        int | None, Key(resources.PORT, "The HTTP port for clients. A replica set has one.")
    ] = None
    grpc_port: Annotated[int | None, Key(resources.PORT, "The same for gRPC.")] = None
    address: Annotated[
        str | None,
        Key(
            resources.address,
            "The IP address that the front binds. By default the slot's. Set only this one to "
            "keep the servers on loopback.",
        ),
    ] = None
    hold: Annotated[float, Key(DELAY, "How long a request may wait for a server.")] = 300.0


class OnDemandSettings(Record):
    enabled: Annotated[
        bool,
        Key(
            boolean,
            "Whether the slot sleeps until its front gets a request. Setting any `on_demand` key "
            "turns it on.",
        ),
    ] = True
    idle: Annotated[float, Key(PERIOD, "Time with no request after which it sleeps.")] = 900.0
    min_awake: Annotated[float, Key(DELAY, "How long it may stay busy while others wait.")] = 60.0
    sleep: Annotated[
        Literal["stop", "server", "checkpoint"],
        Key(
            choice(("stop", "server", "checkpoint")),
            "Whether a sleeping server is stopped, or kept in host memory: by its own sleep, or "
            "by the driver.",
        ),
    ] = "stop"


class SlotSettings(Record):
    name: str
    replica_set: str | None = None
    # The variables that `env_file` held when the config was read. All are secret.
    env_file_values: dict[str, str] = {}
    env_file_is_unread: bool = False  # It did not answer, so it is read before the first launch.

    runtime: Annotated[RuntimeName, Key(choice(get_args(RuntimeName)), "The kind of server.")] = (
        "triton"
    )
    gpus: Annotated[
        int | tuple[int | str, ...] | None,
        Key(
            resources.gpus,
            "A count of GPUs, which may be 0, or a list of indices or UUIDs. By default what the "
            "model needs, else `ranks`, else 1.",
        ),
    ] = None
    gpu_memory: Annotated[
        int | None,
        Key(
            kinds.size(2**20),
            "What the slot may use on each of its GPUs, which it then shares. Default: all.",
        ),
    ] = None
    share_gpus: Annotated[
        bool, Key(boolean, "Lets the slot share GPUs without saying how much of them it uses.")
    ] = False
    ranks: Annotated[
        int | None,
        Key(
            integer(1, 1024),
            "The number of MPI ranks. Triton's is detected; a `command` without it gets no mpirun.",
            ("triton", "command"),
        ),
    ] = None
    address: Annotated[
        str,
        Key(resources.address, "The IP address that the server binds. 0.0.0.0 serves other hosts."),
    ] = resources.LOOPBACK
    ports: Annotated[
        dict[str, int],
        Key(
            PORTS,
            "Pins any of `http`, `grpc` and `metrics`. The rest come from the pool. Replicas "
            "can't pin ports.",
        ),
    ] = {}
    front: Annotated[
        FrontSettings | None,
        Key(Section(FrontSettings, "port"), "One address that outlasts the slot's servers."),
    ] = None
    extra_ports: Annotated[
        dict[str, int],
        Key(
            EXTRA_PORTS,
            "More ports, each given as `{NAME_port}`. A list of names, or `{ NAME = 8 }` for "
            "eight in a row.",
        ),
    ] = {}
    model_repository: Annotated[
        str | None, Key(kinds.location, "Triton's model repository: a folder or a URL.", _TRITON)
    ] = None
    mode: Annotated[
        Mode | None,
        Key(
            choice(get_args(Mode)),
            "How TensorRT-LLM gets its workers. Detected by default.",
            _TRITON,
        ),
    ] = None
    worker_models: Annotated[
        Words | None,
        Key(
            kinds.names,
            "The models that ranks above 0 load. By default the TensorRT-LLM models, or the only "
            "model.",
            _TRITON,
        ),
    ] = None
    spawn_workers: Annotated[
        bool | None,
        Key(
            boolean,
            "Whether the orchestrator spawns its own workers, or mpirun starts them. Detected by "
            "default.",
            _TRITON,
        ),
    ] = None
    mpi: Annotated[
        bool | None,
        Key(
            boolean,
            "Whether Triton runs under mpirun. By default it does, unless an LLM API model has "
            "several instances.",
            _TRITON,
        ),
    ] = None
    auto_complete: Annotated[
        bool | None,
        Key(
            boolean,
            "Whether Triton completes model configs. By default only if a model needs it.",
            _TRITON,
        ),
    ] = None
    rank0_args: Annotated[Words, Key(argv.arguments, "Arguments for rank 0 only.", _TRITON)] = ()
    rank_wrapper: Annotated[
        Words, Key(argv.command, "A command put before each rank's tritonserver.", _TRITON)
    ] = ()
    model: Annotated[
        str | None,
        Key(
            kinds.model,
            "A model's folder, GGUF file or hub id. Not for `triton` or `command`.",
            MODEL_RUNTIMES,
        ),
    ] = None
    revision: Annotated[
        str | None,
        Key(
            kinds.revision,
            "A branch, tag or commit of a hub model. Default: its main branch.",
            MODEL_RUNTIMES,
        ),
    ] = None
    command: Annotated[
        Words,
        Key(
            argv.command, "What a `command` slot runs: the program and its arguments.", ("command",)
        ),
    ] = ()
    executable: Annotated[
        str | None,
        Key(kinds.program, "The server's program: a name or a path.", (*_TRITON, *MODEL_RUNTIMES)),
    ] = None
    args: Annotated[Words, Key(argv.arguments, "Further arguments for the server.")] = ()
    wrapper: Annotated[
        Words, Key(argv.command, "A command put before the whole launch, mpirun included.")
    ] = ()
    container: Annotated[
        ContainerSettings | None,
        Key(Section(ContainerSettings, "image"), "Runs the slot in a container of this image."),
    ] = None
    env: Annotated[dict[str, str], Key(ENV, "Variables for all of the server's processes.")] = {}
    env_file: Annotated[str | None, Key(PATH, "A file of NAME=value lines, all secret.")] = None
    workdir: Annotated[
        str,
        Key(
            PATH,
            "The folder that the server starts in. By default the config file's, or in a "
            "container the image's.",
        ),
    ] = "/"
    cpus: Annotated[
        tuple[int, ...] | None,
        Key(resources.cpus, "The CPUs to run on, such as `0-15`. By default those near its GPUs."),
    ] = None
    memory_max: Annotated[
        int | None,
        Key(
            kinds.size(2**20),
            "The most host memory that the server may use before it is restarted. It needs a "
            "cgroup, as under the systemd unit.",
        ),
    ] = None
    autostart: Annotated[bool, Key(boolean, "Whether the slot starts with the daemon.")] = True
    on_demand: Annotated[
        OnDemandSettings | None,
        Key(Section(OnDemandSettings, "enabled"), "It sleeps until its front gets a request."),
    ] = None
    standby: Annotated[
        bool, Key(boolean, "Whether a second copy sleeps on its GPUs, to take over from a crash.")
    ] = False
    start_timeout: Annotated[float, Key(PERIOD, "How long a start may take.")] = 1800.0
    stop_timeout: Annotated[float, Key(DELAY, "How long a drain may take before SIGKILL.")] = 60.0
    drain_delay: Annotated[
        float, Key(DELAY, "Time out of the load balancer before the first signal.")
    ] = 0.0
    restart: Annotated[
        RestartSettings, Key(Section(RestartSettings, "policy"), "What follows a failure.")
    ] = RestartSettings()
    health: Annotated[HealthSettings, Key(Section(HealthSettings), "How the slot is probed.")] = (
        HealthSettings()
    )
    hooks: Annotated[HookSettings, Key(Section(HookSettings), "Commands run on events.")] = (
        HookSettings()
    )

    @property
    def set_name(self) -> str:
        """Returns the name of its replica set. A slot that is in none is a set of one."""
        return self.replica_set or self.name

    @property
    def has_pinned_gpus(self) -> bool:
        return isinstance(self.gpus, tuple)

    @property
    def variables(self) -> dict[str, str]:
        """Returns the variables of `env_file` and `env`, with no placeholder filled."""
        return self.env_file_values | self.env

    def key_that_sets(self, variable: str) -> str:
        """Returns the key to name in an error about one of `variables`."""
        return f"env.{variable}" if variable in self.env else "env_file"

    @property
    def may_sleep(self) -> bool:
        return self.standby or self.on_demand is not None

    def served_as(self, other: "SlotSettings") -> "SlotSettings":
        """Returns this version behind the other's front, and awake on the other's terms."""
        return changed(self, front=other.front, on_demand=other.on_demand, standby=other.standby)

    @property
    def front_address(self) -> str:
        return (self.front and self.front.address) or self.address

    @property
    def front_ports(self) -> dict[str, int]:
        """Returns the front's ports by their keys in the config."""
        ports = {"port": self.front.port, "grpc_port": self.front.grpc_port} if self.front else {}
        return {key: port for key, port in ports.items() if port}

    @property
    def addresses(self) -> set[int | str]:
        """Returns what clients reach the slot by: its front's ports, and its gateway names."""
        return {*self.front_ports.values(), *self.gateway_names}

    @property
    def gateway_names(self) -> Words:
        """Returns the names that the config gives it at the gateway, if that offers it."""
        if not (self.front and self.front.gateway_port):
            return ()
        return self.set_name, *self.front.aliases


class GatewaySettings(Record):
    # These two are what the files held when the config was read. The first is by SHA-256 digest.
    key_names: dict[str, str] | None = None
    certificate_text: str = ""

    port: Annotated[int, Key(resources.PORT, "The port at which every model is offered.")]
    address: Annotated[
        str, Key(resources.address, "The IP address that it binds. 0.0.0.0 serves other hosts.")
    ] = resources.LOOPBACK
    keys_file: Annotated[
        str | None,
        Key(
            kinds.path_or_none,
            "A file of NAME=KEY lines. A request needs one of the keys. Beyond loopback, only "
            "`false` does without.",
        ),
    ] = None
    certificate: Annotated[
        str | None, Key(PATH, "A PEM file with a certificate and its private key. It turns on TLS.")
    ] = None
    body_max_size: Annotated[int, Key(kinds.size(1024), "The largest body of a request.")] = (
        128 * 2**20
    )
    spool_max_size: Annotated[
        int, Key(kinds.size(0), "The most that large bodies may take up in `cache_dir` together.")
    ] = 4 * 2**30


class NodeSettings(Record):
    gateway: GatewaySettings | None = None  # The config has this as a table of its own.

    runtime_dir: Annotated[str, Key(PATH, "Holds control.sock. As a service, /run/trtllmd.")]
    state_dir: Annotated[
        str, Key(PATH, "Holds assignments and history. As a service, /var/lib/trtllmd.")
    ]
    log_dir: Annotated[str, Key(PATH, "Holds the servers' logs. As a service, /var/log/trtllmd.")]
    cache_dir: Annotated[
        str,
        Key(
            PATH,
            "Holds each slot's compile caches and TMPDIR. As a service, /var/cache/trtllmd; "
            "otherwise inside `state_dir`.",
        ),
    ] = ""
    cache_max_size: Annotated[int, Key(kinds.size(0), "The most cache that one slot keeps.")] = (
        20 * 2**30
    )
    ports: Annotated[
        tuple[int, int], Key(resources.port_pool, "The pool of ports, both ends included.")
    ] = (8000, 8999)
    internal_ports: Annotated[
        tuple[int, int],
        Key(
            resources.port_pool,
            "The pool of ports that no client needs. Keep it closed in the firewall.",
        ),
    ] = (32000, 32399)  # It lies between SGLang's random ports and the kernel's ephemeral ones.
    mpirun: Annotated[str, Key(kinds.program, "Open MPI's launcher: a name or a path.")] = "mpirun"
    haproxy: Annotated[str, Key(kinds.program, "HAProxy, for fronts: a name or a path.")] = (
        "haproxy"
    )
    reserved_gpus: Annotated[
        tuple[int | str, ...], Key(resources.gpu_list, "GPUs that no slot is given.")
    ] = ()
    virtual_gpus: Annotated[
        int | None,
        Key(integer(0, resources.MAX_GPUS), "A number of pretend GPUs, for demos and CI."),
    ] = None
    inventory: Annotated[
        str | None,
        Key(PATH, "A file from `trtllmd inventory --json`, to plan for a node from elsewhere."),
    ] = None
    include: Annotated[Words, Key(kinds.paths, "Globs of files that hold more slots.")] = ()
    metrics: Annotated[
        tuple[str, int] | None,
        Key(
            resources.listener,
            "`host:port` of the read-only listener. It is off by default, and a bare port is on "
            "loopback.",
        ),
    ] = None
    max_parallel_starts: Annotated[
        int | None, Key(_COUNT, "How many slots load at once, in config order. By default all.")
    ] = None
    log_max_size: Annotated[int, Key(kinds.size(1024), "The size of one log file.")] = 100 * 2**20
    log_keep: Annotated[int, Key(integer(0, 10**6), "How many older log files a slot keeps.")] = 5
    log_to: Annotated[
        Words,
        Key(
            kinds.choices(("journal", "stdout")),
            "Where servers' output also goes: `journal`, `stdout` or both.",
        ),
    ] = ()
    signatures: Annotated[Words, Key(kinds.paths, "Files of further failure signatures.")] = ()
    application_xids: Annotated[
        tuple[int, ...],
        Key(
            resources.xids,
            "XIDs that only trigger a probe. One that you add here is dropped from the default "
            "`hardware_xids`.",
        ),
    ] = (13, 31, 43, 45, 68, 94)
    hardware_xids: Annotated[tuple[int, ...], Key(resources.xids, "XIDs that cordon a GPU.")] = (
        46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158,
    )  # fmt: skip


NODE_KEYS = keys_of(NodeSettings)
GATEWAY_KEYS = keys_of(GatewaySettings)
_OFFERED = (*MODEL_RUNTIMES, "command")
FOLDER_KEYS = ("runtime_dir", "state_dir", "log_dir")  # A running daemon has these locked.
# `replicas` is no field: a replica's own settings don't change when its set grows. The other two
# become fields of its front, and so change as that does.
SLOT_KEYS = keys_of(SlotSettings) | {
    "replicas": Key(integer(1, MAX_SLOTS), "Makes N slots, NAME-1 to NAME-N."),
    "gateway": Key(
        boolean, "Whether the gateway offers the slot. A `command` slot must ask for it.", _OFFERED
    ),
    "aliases": Key(kinds.names, "More names for its model at the gateway.", _OFFERED),
}
