"""On-demand slots behind a real HAProxy. The driver is a fake, with the real one's faults."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.test_front import get, listening
from tests.support import fake_cuda, gpu_node, server
from tests.support.exclusive import guarded, overlaps
from tests.support.fake_cuda import CHECKPOINTED, on_cuda
from tests.support.load import Load
from tests.support.programs import program
from tests.support.waiting import alive, until

nvml, stranger = gpu_node.nvml, gpu_node.stranger


@pytest.fixture
def guest(node):
    """Makes the settings of an on-demand slot on the node's one GPU."""
    node.settings |= {"haproxy": program("haproxy"), "virtual_gpus": 1}

    def make(*flags, sleep="stop", **settings):
        on_demand = {"min_awake": "500ms", "sleep": sleep}
        usual = {"front": node.ports.take(), "on_demand": on_demand}
        return server.slot(*flags, health={"inference": server.INFERENCE}, **usual | settings)

    return make


@pytest.fixture
def cuda(node):
    return fake_cuda.plug_in(node)


def pid_behind(slot):
    reply = get(slot["front"])
    assert reply.status == 200, reply
    return reply.json["pid"]


def test_two_busy_slots_take_turns_on_one_gpu_and_fail_no_request(node, guest):
    slots = {name: guarded(guest(), node.folder) for name in "ab"}
    node.start(slots)
    assert node.ctl("wait", "--all").stdout == "a: sleeping\nb: sleeping\n"
    assert node.ctl("status").returncode == 0 and node.processes("a") == []
    with Load(lambda: pid_behind(slots["a"])), Load(lambda: pid_behind(slots["b"])):
        node.wait(
            lambda s: all(one["on_demand"]["wakes"]["cold"] > 1 for one in s["slots"]), "turns"
        )
        os.kill(node.daemon_pid, signal.SIGKILL)
        launches = [one["launch"] for one in node.wait_daemon()["slots"]]
        node.wait(
            lambda s: all(o["launch"] > n for o, n in zip(s["slots"], launches, strict=True)),
            "more",
        )
    assert overlaps(node.folder) == "" and [s["restarts"] for s in node.status()["slots"]] == [0, 0]
    assert 'trtllmd_slot_wake_seconds{slot="' in node.api("GET", "/metrics").text


def test_a_metric_says_that_a_sleeper_has_no_gpu_to_wake_on(node, guest):
    node.start({"a": guest()})
    assert node.ctl("wait", "a").stdout == "a: sleeping\n"
    for command, value in (("cordon", 1), ("uncordon", 0)):
        assert node.ctl(command, "0").returncode == 0
        assert f'trtllmd_slot_cannot_wake{{slot="a"}} {value}' in node.api("GET", "/metrics").text


def test_health_checks_neither_wake_a_slot_nor_keep_it_awake(node, guest):
    slot = guest(on_demand={"idle": "1s", "min_awake": 0})
    node.start({"a": slot})
    assert node.ctl("wait", "a").stdout == "a: sleeping\n"

    def check():
        assert get(slot["front"], "/health").status == 200

    until(lambda: node.status()["daemon"]["haproxy_pid"], "HAProxy")
    assert listening(slot["front"], "/v1/models").status == 503
    with Load(check):
        ready = node.api("GET", "/v1/slots/a/ready")
        assert (ready.status, ready.json) == (200, {"state": "sleeping"})
        pid = pid_behind(slot)
        node.wait_state("a", "sleeping")
        check()
    assert not alive(pid) and node.slot("a")["on_demand"]["wakes"]["cold"] == 1
    node.ctl("stop", "a")
    assert get(slot["front"], "/health").status == 503
    assert node.api("GET", "/v1/slots/a/ready").status == 503


def test_a_checkpoint_keeps_the_process_through_an_upgrade(node, guest, cuda):
    slot = on_cuda(guest(sleep="checkpoint"))
    node.start({"a": slot})
    assert node.ctl("wake", "a").stdout == "a: ready\n"
    pid = pid_behind(slot)
    assert node.ctl("sleep", "a").stdout == "a: sleeping\n"
    assert node.ctl("upgrade").returncode == 0
    assert ((cuda / str(pid)).read_text(), node.slot("a")["gpus"]) == (CHECKPOINTED, [])
    assert pid_behind(slot) == pid and (cuda / str(pid)).read_text() == "0"
    until(lambda: "woke from its checkpoint" in node.ctl("events").stdout, "the event")
    assert "ok    checkpoint" in node.trtllmd("doctor").stdout
    node.ctl("sleep", "a")
    assert node.stop() == 0 and not alive(pid)


def test_a_wake_sends_one_probe_ahead_of_the_request(node, guest, cuda):
    slot = on_cuda(guest(sleep="checkpoint"))
    slot["health"] |= {"interval": "50ms", "inference": server.INFERENCE | {"interval": "1h"}}
    node.start({"a": slot})
    listening(slot["front"])

    def asked():
        return get(slot["front"], "/info").json["asked"]

    before = asked()
    assert node.ctl("sleep", "a").returncode == 0
    woken = asked()
    until(lambda: asked().get("/health", 0) > woken.get("/health", 0) + 1, "the watch to go on")
    assert asked()["/infer"] == before["/infer"] + 1


@pytest.mark.parametrize("call", ["Lock", "Checkpoint", "Restore", "Unlock"])
def test_the_daemon_may_die_inside_any_call(node, guest, cuda, call):
    slot = on_cuda(guest(sleep="checkpoint"))
    node.start({"a": slot})
    listening(slot["front"])
    (cuda / f"hold.{call}").touch()
    node.ctl("sleep", "a", "--no-wait")
    until(lambda: (cuda / "held").exists() or node.slot("a")["state"] == "sleeping", "the sleep")
    with ThreadPoolExecutor() as pool:
        request = pool.submit(pid_behind, slot)
        until((cuda / "held").exists, "the call")
        os.kill(daemon := node.daemon_pid, signal.SIGKILL)
        (cuda / f"hold.{call}").unlink()
        assert request.result() == node.wait_daemon(other_than_pid=daemon)["slots"][0]["pid"]
    assert (node.slot("a")["launch"], node.slot("a")["restarts"]) == (1, 0)


def test_a_death_during_a_wake_is_a_cold_start_and_no_failure(node, guest, cuda):
    slot = on_cuda(guest(sleep="checkpoint", restart="never"))
    node.start({"a": slot})
    pid = listening(slot["front"]).json["pid"]
    assert node.ctl("sleep", "a").returncode == 0
    (cuda / "hold.Restore").touch()
    with ThreadPoolExecutor() as pool:
        request = pool.submit(pid_behind, slot)
        until((cuda / "held").exists, "the restore")
        os.kill(pid, signal.SIGKILL)
        assert request.result() != pid
    (cuda / "hold.Restore").unlink()
    assert (node.slot("a")["restarts"], node.slot("a")["last_failure"]) == (0, None)
    assert sum("it starts cold, as it died" in event["message"] for event in node.events()) == 1


@pytest.mark.parametrize("fault", ["full", "no CUDA", "no driver"])
def test_what_the_driver_refuses_loses_no_request(node, guest, cuda, fault):
    slot = guest(sleep="checkpoint") if fault == "no CUDA" else on_cuda(guest(sleep="checkpoint"))
    (cuda / "full").touch()
    if fault == "no driver":
        (cuda / "libcuda.so.1").write_text("")
    node.start({"a": slot})
    pids = [listening(slot["front"]).json["pid"]]
    for _ in range(2):
        assert node.ctl("sleep", "a").returncode == 0
        pids.append(pid_behind(slot))
    why = {
        "full": "error 2 (out of memory)",
        "no CUDA": "uses CUDA",
        "no driver": "no NVIDIA driver",
    }
    assert len(set(pids)) == 3 and why[fault] in node.slot("a")["warnings"][0]
    assert sum(event["message"].endswith("it starts cold") for event in node.events()) == 1


def test_no_restore_is_tried_until_the_card_has_room(node, guest, cuda, nvml, stranger):
    slot = on_cuda(guest(sleep="checkpoint", gpus=[0]))
    node.start({"a": slot}, node={"virtual_gpus": None})
    pid = listening(slot["front"]).json["pid"]
    nvml.run_on(0, pid, memory=2**28)
    node.ctl("sleep", "a")
    assert "Sleepers hold 256 MiB" in node.ctl("status").stdout
    stranger(0)
    (cuda / "full").touch()
    (cuda / "no-persistence").touch()
    with ThreadPoolExecutor() as pool:
        request = pool.submit(pid_behind, slot)
        node.wait_slot("a", lambda now: "GPU 0 is in use by pid" in now["reason"])
        (cuda / "full").unlink()
        nvml.run_on(0, None)
        assert request.result() == pid
