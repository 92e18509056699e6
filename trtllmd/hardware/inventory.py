"""What a node has, and what its GPUs are doing."""

from typing import Literal

from trtllmd.common.record import Record


class Gpu(Record):
    index: int
    uuid: str
    name: str = ""
    pci: str = ""
    memory_bytes: int | None = None


class Inventory(Record):
    format: Literal[1] = 1
    source: Literal["nvml", "file", "virtual", "none"]
    gpus: tuple[Gpu, ...] = ()
    # Why NVML gave no answer. `may_appear`: a driver is installed, so waiting can help.
    error: str = ""
    may_appear: bool = False


class GpuProcess(Record):
    pid: int  # perhaps of another pid namespace: never signal it
    memory_bytes: int | None = None


class GpuUsage(Record):
    uuid: str
    memory_used: int | None = None
    memory_total: int | None = None
    utilization: int | None = None
    temperature: int | None = None
    processes: tuple[GpuProcess, ...] = ()


class GpuFault(Record):
    uuid: str
    kind: Literal["xid", "ecc", "lost"]
    xid: int | None = None
    recovery: str = ""  # what the driver recommends
