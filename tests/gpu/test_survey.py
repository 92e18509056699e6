"""Reading an inventory, through the real binding and a real monitor process."""

import subprocess
import sys

import pytest

from tests.allocation.nodes import load
from tests.support.fake_nvml import DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND, VERSION_MISMATCH
from trtllmd.gpu.inventory import Link
from trtllmd.gpu.monitor_client import read_inventory

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["nvswitch", "pcie-pairs", "mig"])
def test_what_nvml_knows_becomes_the_inventory(node_with, name):
    node_with(name)
    found, expected = read_inventory(None), load(name)
    assert found.gpus == expected.gpus
    assert (found.source, found.driver, found.error) == ("nvml", "580.65.06", "")
    assert found.nvswitch == expected.nvswitch


def test_a_card_that_refuses_nearly_every_call_is_still_listed(nvml):
    refused = """PciInfo_v3 MemoryInfo MemoryInfo_v2 MemoryAffinity CpuAffinity MigMode Name
        GpuFabricInfo NvLinkState P2PStatus TopologyCommonAncestor"""
    nvml.set(unsupported=[f"nvmlDeviceGet{name}" for name in refused.split()])
    gpu = read_inventory(None).gpus[1]
    assert (gpu.uuid, gpu.error, gpu.memory_bytes, gpu.pci) == (nvml.uuids[1], "", None, "")
    assert gpu.peers[nvml.uuids[0]] == Link(nvlink=False, pcie=None, p2p=None)


@pytest.mark.parametrize("name", ["nvswitch", "pcie-pairs"])
@pytest.mark.parametrize("call", ["nvmlDeviceGetP2PStatus", "nvmlDeviceGetNvLinkState"])
def test_nvlink_is_found_by_either_call(node_with, name, call):
    nvml = node_with(name)
    nvml.set(unsupported=[call])
    peers = read_inventory(None).gpus[2].peers
    linked = [nvml.uuids.index(uuid) for uuid, link in peers.items() if link.nvlink]
    assert linked == ([3] if name == "pcie-pairs" else [0, 1, 3, 4, 5, 6, 7])


def test_fabric_states_are_told_apart(node_with):
    nvml = node_with("nvswitch")
    nvml.set(1, fabric="pending")
    nvml.set(2, fabric="failed")
    assert [gpu.fabric for gpu in read_inventory(None).gpus[:3]] == ["ready", "pending", "failed"]


def test_bad_cards_do_not_hide_the_others(nvml):
    nvml.lose(1)
    nvml.hang(gpu=5)
    gpus = read_inventory(None, deadline=8).gpus
    errors = {gpu.index: gpu.error for gpu in gpus if gpu.error}
    assert errors == {1: "it has fallen off the bus", 5: "NVML hangs on it"}
    assert [gpu.uuid for gpu in gpus[6:]] == nvml.uuids[6:]


@pytest.mark.parametrize(
    ("code", "words", "may_appear"),
    [
        (LIBRARY_NOT_FOUND, "no NVIDIA driver is installed", False),
        (DRIVER_NOT_LOADED, "not loaded", True),
        (VERSION_MISMATCH, "needs a reboot", True),
    ],
)
def test_only_an_installed_driver_is_worth_waiting_for(nvml, code, words, may_appear):
    nvml.set(init_error=code)
    inventory = read_inventory(None)
    assert words in inventory.error
    assert inventory.may_appear == may_appear


def test_a_hang_ends_at_the_deadline_and_leaves_no_process(nvml):
    nvml.hang()
    inventory = read_inventory(None, deadline=1)
    assert (inventory.error, inventory.may_appear) == ("NVML did not answer within 1s", True)
    assert nvml.holders() == []


@pytest.mark.parametrize(
    ("module", "unwanted"), [("hardware.monitor", "pydantic"), ("gpu.monitor_client", "pynvml")]
)
def test_the_daemon_and_the_monitor_do_not_load_each_others_libraries(module, unwanted):
    code = f"import sys, trtllmd.{module}; sys.exit({unwanted!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
