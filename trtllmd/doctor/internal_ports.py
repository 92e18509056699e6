"""Can other hosts reach the ports on which the parts of a server talk to each other?"""

import ipaddress
import os
import subprocess
from collections.abc import Collection
from contextlib import suppress

import psutil

from trtllmd.common.text import shorten
from trtllmd.common.units import format_ranges
from trtllmd.config.settings import NodeSettings
from trtllmd.doctor.finding import Finding
from trtllmd.host.executables import find_executable
from trtllmd.host.ownership import by_variable, is_ours
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.client_ports import client_ports
from trtllmd.runtimes.assemble.environment import SLOT_VARIABLE

_UNIT_FOLDER = "/run/trtllmd-firewall"  # It exists while that unit is active.
_RUN_ON_PYTORCH = ("vllm", "sglang", "trtllm-serve")
_REMEDY = (
    "Unless your own firewall closes them, run the Ansible role, or install trtllmd-firewall as "
    "docs/security.md says."
)


def examine(node: NodeSettings, slots: Collection[Blueprint]) -> Finding:
    listening = _listening({slot.name for slot in slots}) - client_ports(node, slots)
    prone = [s for s in slots if s.runtime().ranks or s.settings.runtime in _RUN_ON_PYTORCH]
    if not (listening or prone):
        return Finding("skip", "no slot listens on more than its own ports")
    if not _is_rule_loaded():
        detail = f"mpirun or PyTorch in {prone[0].name} listens on every address" if prone else ""
        if listening:
            detail = f"servers listen on {shorten(format_ranges(listening), 60)}"
        return Finding("warn", f"{detail}, and no rule of ours shuts out other hosts", _REMEDY)
    if os.path.exists(f"{_UNIT_FOLDER}/containers-uncovered"):
        detail = "the firewall can't cover containers that run as other users on this host"
        return Finding("warn", detail, "Remove container.user, or use Linux 5.13 with cgroup v2.")
    return Finding("ok", "trtllmd-firewall closes the ports of mpirun and PyTorch")


def _listening(slots: Collection[str]) -> set[int]:
    """Returns the ports on which the slots' processes take connections from other hosts."""
    mark = by_variable(SLOT_VARIABLE, slots.__contains__)
    return {
        one.laddr.port
        for one in psutil.net_connections("tcp")
        if one.status == psutil.CONN_LISTEN and one.laddr and one.pid
        if not ipaddress.ip_address(one.laddr.ip.removeprefix("::ffff:")).is_loopback
        if is_ours(one.pid, mark)
    }


def _is_rule_loaded() -> bool:
    """Returns whether our firewall rule is on. Root asks the kernel; others go by the unit."""
    nft = find_executable("nft", f"{os.environ.get('PATH', '')}:/usr/sbin")
    if nft and os.geteuid() == 0:
        with suppress(OSError, subprocess.TimeoutExpired):
            asked = [nft, "list", "table", "inet", "trtllmd_internal"]
            return subprocess.run(asked, capture_output=True, timeout=10).returncode == 0
    return os.path.isdir(_UNIT_FOLDER)
