"""What the plan gives to a slot."""

from trtllmd.common.record import Record, changed

# This is the size of a card that does not tell its own, such as a virtual one.
USUAL_MEMORY = 80 * 2**30


class AssignedGpu(Record):
    index: int | None  # None while the card is missing
    uuid: str
    pci: str = ""
    parent: str = ""  # A MIG instance has the UUID of its card here.

    @property
    def card(self) -> str:
        """Returns the UUID of the physical card, which faults and cordons name."""
        return self.parent or self.uuid


class Assignment(Record):
    gpus: tuple[AssignedGpu, ...] = ()
    shared: bool = False
    # These are set only for a slot that declares its bytes on each GPU.
    memory: int | None = None
    card_memory: int | None = None  # This is the size of the smallest of its GPUs.
    free_memory: int | None = None  # So much was free on each when this launch began.
    # If set, `gpus` are those of its last wake, and other on-demand slots may have them too.
    on_demand: bool = False
    visible_devices: str = ""  # the value of CUDA_VISIBLE_DEVICES
    ports: dict[str, int] = {}  # This gives the first port of each named run.
    port_counts: dict[str, int] = {}  # It has only the runs of more than one port.
    cpus: tuple[int, ...] = ()  # With none, the slot has the daemon's CPUs.
    shm_prefix: str = ""
    tmp_dir: str = ""  # on tmpfs
    # These two are on disk. Both are empty for a launch that has to do without.
    cache_dir: str = ""
    scratch_dir: str = ""  # Like tmp_dir, it lasts for one launch.
    cold: bool = False  # This launch compiles into its scratch folder, and not into the cache.
    mpi_job: str = ""  # the value of PMIX_SERVER_NSPACE
    why: str = ""
    unplaced: str = ""  # why the slot can't have its GPUs now
    # With the request and the pool's rule kept, the next plan can tell an edit from a renumbering.
    requested: int | tuple[int | str, ...] | None = None
    pool_rule: str = ""
    lane: int = 0  # Each live copy of a slot has a lane, and so names of its own.

    @property
    def gpu_ids(self) -> frozenset[str]:
        return frozenset(gpu.uuid for gpu in self.gpus)

    def on_terms_of(self, other: "Assignment") -> "Assignment":
        """Returns this place, shared in the way that the other asks for."""
        card = (self.card_memory or other.card_memory) if other.memory else None
        return changed(
            self,
            shared=other.shared,
            memory=other.memory,
            card_memory=card,
            on_demand=other.on_demand,
        )

    def without_gpus(self) -> "Assignment":
        return changed(self, gpus=())

    def all_ports(self) -> set[int]:
        return {
            first + offset
            for name, first in self.ports.items()
            for offset in range(self.port_counts.get(name, 1))
        }

    def clash(self, other: "Assignment") -> str:
        """Names a GPU or port that both need for themselves, or returns ""."""
        if not (self.shared and other.shared):
            theirs = {gpu.uuid for gpu in other.gpus}
            for gpu in self.gpus:
                if gpu.uuid in theirs:
                    return f"GPU {gpu.uuid if gpu.index is None else gpu.index}"
        ports = self.all_ports() & other.all_ports()
        return f"port {min(ports)}" if ports else ""

    def excludes(self, other: "Assignment") -> bool:
        """Says whether one plan can't hold both. On-demand slots take turns on their GPUs."""
        if self.on_demand and other.on_demand:
            return not self.all_ports().isdisjoint(other.all_ports())
        return bool(self.clash(other))
