"""What the kernel says about CPUs and NVIDIA hardware. None of it touches the driver."""

import glob
import os
from typing import TypedDict

from trtllmd.common.files import read_or_empty
from trtllmd.common.units import parse_ranges

# The error of a card that NVML reports as lost.
LOST = "it has fallen off the bus"
# What a survey says of a card that it was told not to open.
LEFT_ALONE = "left alone while it is cordoned"
# The error of a card that the daemon's user or cgroup is kept from.
FORBIDDEN = "this user may not open it"

_PCI = "/sys/bus/pci/devices"


class Cpus(TypedDict):
    cpus: tuple[int, ...]
    siblings: tuple[tuple[int, ...], ...]


def cpus() -> Cpus:
    """Returns the CPUs that this process may use, and which of them share a core."""
    allowed = sorted(os.sched_getaffinity(0))
    lists = {
        read_or_empty(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list")
        for n in allowed
    }
    cores = sorted(tuple(parse_ranges(text)) for text in lists if text)
    return {"cpus": tuple(allowed), "siblings": tuple(core for core in cores if len(core) > 1)}


def numa_node(pci: str) -> int | None:
    text = read_or_empty(f"{_PCI}/{pci}/numa_node")
    return int(text) if text.isdigit() else None  # -1: the firmware does not say


def near_cpus(pci: str) -> list[int]:
    text = read_or_empty(f"{_PCI}/{pci}/local_cpulist")
    return parse_ranges(text) if text else []


def has_nvswitch() -> bool:
    return bool(glob.glob("/proc/driver/nvidia-nvswitch/devices/*"))
