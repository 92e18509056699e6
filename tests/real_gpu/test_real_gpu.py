"""The daemon on a real driver and card, with NVIDIA's real tritonserver."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.real_gpu.smi import pids_on, query
from tests.support import server
from tests.support.daemon import exchange
from tests.support.programs import program
from tests.support.waiting import PATIENCE, until
from trtllmd.demo.triton import INFER_PATH, request_body
from trtllmd.demo.weights import SIZE, product
from trtllmd.gpu.monitor_client import read_inventory

pytestmark = pytest.mark.gpu
X = range(1, SIZE + 1)


def infer(slot, **parameters):
    connection = http.client.HTTPConnection("127.0.0.1", slot["ports"]["http"], timeout=PATIENCE)
    return exchange(connection, "POST", INFER_PATH, {**request_body(X), "parameters": parameters})


def check(slot):
    assert infer(slot).json["outputs"][0]["data"] == product(X)


def seen(node, card):
    gpus = json.loads(node.ctl("gpus", "--json").stdout)["gpus"]
    return next(gpu for gpu in gpus if gpu["uuid"] == card["uuid"])


def stubs(node, name):
    return {p.pid for p in node.processes(name) if p.name().startswith("triton_python")}


def holders(node, card):
    """The processes of the node that have the card's device file open."""
    details = query("gpu", "uuid", "pci.bus_id")
    address = next(bus for uuid, bus in details if uuid == card["uuid"])[4:].lower()
    information = Path(f"/proc/driver/nvidia/gpus/{address}/information").read_text()
    device = "/dev/nvidia" + re.search(r"Device Minor:\s*(\d+)", information)[1]
    found = set()
    for process in node.processes():
        for descriptor in Path(f"/proc/{process.pid}/fd").glob("*"):
            with contextlib.suppress(OSError):
                if os.readlink(descriptor) == device:
                    found.add(process.pid)
    return found


def test_the_inventory_agrees_with_nvidia_smi(node):
    node.write({})
    inventory = json.loads(node.trtllmd("inventory", "--json").stdout)
    ours = [
        [str(g["index"]), g["uuid"], g["name"], f"0000{g['pci'].upper()}", inventory["driver"]]
        for g in inventory["gpus"]
    ]
    assert ours == query("gpu", "index", "uuid", "name", "pci.bus_id", "driver_version")
    memory = [int(mebibytes) for (mebibytes,) in query("gpu", "memory.total")]
    assert [g["memory_bytes"] / 2**20 for g in inventory["gpus"]] == pytest.approx(memory, abs=1)


def test_doctor_finds_the_driver_and_names_a_stranger(node, gpu_slot, stranger):
    node.write({"a": gpu_slot()})
    report = node.trtllmd("doctor")
    assert report.returncode == 0, report.stdout
    assert query("gpu", "driver_version")[0][0] in report.stdout
    other = stranger()
    assert f"pid {other.pid}" in " ".join(node.trtllmd("doctor").stdout.split())


def test_a_triton_slot_computes_on_the_card_and_is_seen_there(node, card, gpu_slot):
    slot = node.run({"a": gpu_slot(share=0.1, gpus=1)})["a"]
    check(slot)
    assert slot["gpus"] == [{"index": 0, "uuid": card["uuid"]}]
    assert stubs(node, "a") & pids_on(card)
    gpu = seen(node, card)
    assert (gpu["slots"], gpu["health"], gpu["strangers"]) == (["a"], "ok", [])
    assert 0.1 < gpu["memory_used"] / gpu["memory_total"] < 0.3
    assert 0 < gpu["temperature"] < 100
    assert 0 <= gpu["utilization"] <= 100
    assert node.slot("a")["warnings"] == []
    assert psutil.Process(slot["pid"]).cpu_affinity() == slot["cpus"]


def test_two_ranks_share_the_card(node, card, gpu_slot):
    check(node.run({"a": gpu_slot(ranks=2)})["a"])
    assert len(stubs(node, "a") & pids_on(card)) == 2
    assert seen(node, card)["strangers"] == []


def test_two_slots_share_the_card(node, card, gpu_slot):
    slots = node.run({"a": gpu_slot(share_gpus=True), "b": gpu_slot(share_gpus=True)})
    assert node.ctl("restart", "b").returncode == 0
    check(slots["a"])
    check(node.slot("b"))
    assert node.slot("a")["pid"] == slots["a"]["pid"]


def test_after_a_kill_the_memory_is_free_before_the_relaunch(node, card, gpu_slot):
    record = node.folder / "used"
    smi = f"nvidia-smi -i {card['uuid']} --query-gpu=memory.used --format=csv,noheader,nounits"
    wrapper = ["sh", "-c", f'{smi} >> {record}; exec "$@"', "sh"]
    slot = node.run({"a": gpu_slot(share=0.35, ranks=2, wrapper=wrapper)})["a"]
    for victim in ("rank", "pid", "shim_pid"):
        os.kill({**slot, "rank": slot["rank_pids"][1]}[victim], signal.SIGKILL)
        slot = node.wait_state("a", "ready", other_than_pid=slot["pid"])
        check(slot)
    used = [int(mebibytes) for mebibytes in record.read_text().split()]
    assert len(used) == 4
    assert max(used) < 100
    assert not [event for event in node.events("a") if event["state"] == "waiting"]


def test_a_stranger_makes_the_slot_wait(node, card, gpu_slot, stranger):
    other = stranger()
    node.start({"a": gpu_slot()})
    assert f"in use by pid {other.pid} (python" in node.wait_state("a", "waiting")["reason"]
    assert f"pid {other.pid}" in seen(node, card)["strangers"][0]
    assert other.poll() is None
    other.stdin.close()
    check(node.wait_state("a", "ready"))


def test_a_model_too_big_for_the_card_is_loaded_once(node, gpu_slot):
    node.start({"a": gpu_slot(share=1.5)})
    slot = node.wait_state("a", "failed")
    assert (slot["last_failure"]["id"], slot["launch"]) == ("gpu-memory", 1)


def test_a_real_xid_43_reaches_explain(node, card, gpu_slot):
    slot = node.run({"a": gpu_slot(health={"inference": {"interval": "1h"}})})["a"]
    check(slot)
    assert infer(slot, fault=True).status != 200
    # Nothing but the XID brings the next inference probe forward.
    check(node.wait_state("a", "ready", other_than_pid=slot["pid"]))
    line = f"XID 43 on {card['uuid']} (an application's fault)"
    assert line in node.slot("a")["last_failure"]["evidence"]
    assert "XID 43" in node.ctl("explain", "a").stdout
    assert seen(node, card)["health"] == "ok"


def test_a_cordoned_card_is_not_held_open(node, card):
    node.run({"a": server.slot(gpus=[card["uuid"]])})
    until(lambda: holders(node, card), "the monitor to open the card")
    assert node.ctl("cordon", card["uuid"], "--drain").returncode == 0
    assert "is cordoned" in node.wait_state("a", "waiting")["reason"]
    until(lambda: not holders(node, card), "the card to be let go")
    node.stop()
    node.start()
    node.wait_state("a", "waiting")
    until(lambda: not holders(node, card), "the card to be let go")
    assert node.ctl("uncordon", "0").returncode == 0
    node.wait_state("a", "ready")
    until(lambda: seen(node, card)["temperature"], "the card to be watched again")


def test_a_watcher_of_the_other_cards_lets_go_of_a_cordoned_one(card):
    """With one card the daemon runs no watcher at all, so this starts one by hand."""
    gpu = read_inventory(None).gpus[0]
    code = (
        "import glob, os; from trtllmd.hardware.follow import Watch; "
        "Watch({}, 5, print, ['xid']); "
        "print(*map(os.path.realpath, glob.glob('/proc/self/fd/*')))"
    )
    watching, cordoned = (
        subprocess.check_output([sys.executable, "-c", code.format(cards)], text=True).split()
        for cards in ([gpu.model_dump()], [])
    )
    assert f"/dev/nvidia{gpu.minor}" in watching
    assert f"/dev/nvidia{gpu.minor}" not in cordoned
    assert "/dev/nvidiactl" in cordoned


def test_waiting_for_events_does_not_hold_up_the_usage(node, card, stranger):
    node.run({"a": server.slot(gpus=[card["uuid"]])})
    before = seen(node, card)["memory_used"]
    stranger()
    # `gpus` gives NVML a second; one wait for events lasts thirty.
    assert seen(node, card)["memory_used"] > before + 2**30
    assert node.status()["daemon"]["warnings"] == []


def test_memory_max_holds(node, gpu_slot, own_cgroup):
    slots = {"a": gpu_slot(memory_max="2GiB"), "b": server.slot(gpus=0)}
    before = node.run(slots, preexec=own_cgroup)
    assert (before["a"]["containment"], before["a"]["warnings"]) == ("cgroup", [])
    assert infer(before["a"], hoard_mib=200).status == 200
    with contextlib.suppress(OSError, http.client.HTTPException):
        assert infer(before["a"], hoard_mib=4096).status != 200
    slot = node.wait_state("a", "ready", other_than_pid=before["a"]["pid"])
    assert "went over memory_max" in slot["last_failure"]["cause"]
    check(slot)
    assert node.slot("b")["pid"] == before["b"]["pid"]


def test_a_two_rank_triton_sleeps_in_host_memory_and_wakes_as_it_was(node, card, gpu_slot):
    fronts = {name: {"ports": {"http": node.ports.take()}} for name in "ab"}
    on_demand = {"sleep": "checkpoint", "min_awake": 0}
    slots = {
        name: gpu_slot(share, ranks=2, front=fronts[name]["ports"]["http"], on_demand=on_demand)
        for name, share in (("a", 0.02), ("b", 0.04))
    }
    node.start(slots, node={"haproxy": program("haproxy")})
    assert node.ctl("wait", "--all").returncode == 0
    pids = {}
    for name in "abab":
        check(fronts[name])
        now = node.by_name()
        assert pids.setdefault(name, now[name]["rank_pids"]) == now[name]["rank_pids"], now
        assert [slot["warnings"] for slot in now.values()] == [[], []]
    assert node.ctl("sleep", "b").returncode == 0 and not pids_on(card["uuid"])
    assert all(
        slot["on_demand"]["held_bytes"] > card["memory"] * 0.04 for slot in node.status()["slots"]
    )
    assert "ok    checkpoint" in node.trtllmd("doctor").stdout
