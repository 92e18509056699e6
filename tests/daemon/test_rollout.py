"""A replica set changes one replica at a time, and goes back if the new version is bad."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import server
from tests.support.exclusive import guarded, overlaps
from tests.support.waiting import PATIENCE, until

TELLS_BUSY = {
    "inference": {**server.INFERENCE, "timeout": "200ms"},
    "progress": server.PROGRESS,
    "failures": 100,
}


def replicas(*flags, count=3, **settings):
    return server.slot(*flags, replicas=count, **settings)


def versions(node):
    return [node.ask(slot, "/info").json["version"] for slot in node.wait_ready().values()]


def most_down_at_once(node, since):
    down, most = set(), 0
    for event in node.events()[since:]:
        if event["state"]:
            (down.discard if event["state"] == "ready" else down.add)(event["slot"])
            most = max(most, len(down))
    return most


@pytest.mark.parametrize("command", [["rollout", "web"], ["reload"]])
def test_replicas_change_one_at_a_time(node, command):
    node.run({"web": replicas()})
    since = len(node.events())
    node.write({"web": replicas("--version=2")})
    assert node.ctl(*command).returncode == 0
    assert (versions(node), most_down_at_once(node, since)) == (["2"] * 3, 1)


def test_a_rollout_leaves_other_edits_for_later_and_says_so(node):
    old = node.run({"web": replicas(count=2), "other": server.slot()})
    node.write({"web": replicas("--version=2", count=2), "other": server.slot("--version=2")})
    assert node.ctl("rollout", "web").returncode == 0
    assert versions(node) == ["2", "2", "1"]
    assert node.slot("other")["pid"] == old["other"]["pid"]
    assert [bool(slot["drift"]) for slot in node.by_name().values()] == [False, False, True]
    unknown = node.ctl("rollout", "webb")
    assert (unknown.returncode, "Did you mean web?" in unknown.stderr) == (4, True)


def test_a_rollout_validates_before_it_stops_anything(node):
    old = node.run({"web": replicas(count=2)})
    node.write({"web": replicas(count=2, gpus=5)})
    assert node.ctl("rollout", "web").returncode == 2
    assert [slot["pid"] for slot in node.by_name().values()] == [s["pid"] for s in old.values()]


@pytest.mark.parametrize("fault", ["--exit=1", "--infer=wrong", "--infer=reject"])
def test_a_bad_version_is_taken_back_at_its_first_replica(node, fault):
    probed = {"inference": server.INFERENCE}
    old = node.run({"web": replicas(health=probed)})
    node.write({"web": replicas("--version=2", fault, health=probed)})
    failed = node.ctl("rollout", "web", "--json")
    assert failed.returncode == 1
    assert "The last good version is back" in json.loads(failed.stdout)["error"]
    new = node.by_name()
    assert versions(node) == ["1"] * 3
    assert [new[name]["pid"] == old[name]["pid"] for name in old] == [False, True, True]
    assert all("differs from the running one" in slot["drift"] for slot in new.values())
    assert node.reload({"web": replicas(health=probed)}).returncode == 0
    assert [slot["drift"] for slot in node.by_name().values()] == [None] * 3


def test_replicas_that_had_changed_go_back_too(node):
    node.run({"web": replicas()})
    since = len(node.events())
    (node.folder / "web-3").touch()
    slots = {"web": replicas("--version=2", "--exit=1", f"--exit-if={node.folder}/{{name}}")}
    assert node.reload(slots).returncode == 1
    assert (versions(node), most_down_at_once(node, since)) == (["1"] * 3, 1)


def test_a_version_with_no_health_route_must_stay_up_a_while(node):
    def slots(command):
        return {"web": {"runtime": "command", "command": command, "replicas": 2}}

    old = node.run(slots("sleep 600"))
    assert node.reload(slots("sleep 0.1")).returncode == 1
    assert node.slot("web-2")["pid"] == old["web-2"]["pid"]


def test_gpus_that_a_rollout_frees_are_given_away_only_if_it_succeeds(node):
    def slots(*flags):
        web = replicas("--version=2", *flags, count=2, gpus=2)
        return {"web": guarded(web, node.folder), "new": guarded(server.slot(gpus=4), node.folder)}

    node.run({"web": guarded(replicas(count=2, gpus=4), node.folder)})
    assert node.reload(slots("--exit=1")).returncode == 1
    assert versions(node) == ["1", "1"]
    assert "new: the config on disk differs" in node.status()["daemon"]["warnings"][0]
    assert node.reload(slots()).returncode == 0
    assert (versions(node), overlaps(node.folder)) == (["2", "2", "1"], "")


@pytest.mark.parametrize(("flags", "end"), [([], "2"), (["--exit=1"], "1")], ids=["good", "bad"])
def test_the_next_daemon_finishes_a_rollout(node, flags, end):
    gate = node.gate()
    node.run({"web": replicas()})
    node.write({"web": replicas("--version=2", f"--gate={gate}", *flags)})
    with ThreadPoolExecutor() as pool:
        rollout = pool.submit(node.ctl, "rollout", "web")
        gate.wait_for_arrival()
        daemon = node.daemon_pid
        os.kill(daemon, signal.SIGKILL)
        assert rollout.result().returncode == 5
    assert node.wait_daemon(daemon)["daemon"]["warnings"] == ["a rollout of web is under way"]
    gate.open()
    node.wait(lambda status: not status["daemon"]["warnings"], "the end of the rollout")
    assert versions(node) == [end] * 3


def test_what_the_first_replica_frees_is_kept_until_the_last_has_changed(node):
    node.run({"web": replicas(count=2, gpus=4)})
    (node.folder / "web-2").touch()
    web = replicas("--exit=1", f"--exit-if={node.folder}/{{name}}", count=2, gpus=2)
    assert node.reload({"web": web, "new": server.slot(gpus=2)}).returncode == 1
    assert [len(slot["gpus"]) for slot in node.wait_ready().values()] == [4, 4]


def test_a_replica_that_is_busy_at_first_can_pass_later(node):
    node.run({"web": replicas(count=1)})
    node.write({"web": replicas("--version=2", "--infer=busy", count=1, health=TELLS_BUSY)})
    with ThreadPoolExecutor() as pool:
        rollout = pool.submit(node.ctl, "rollout", "web")
        web = node.wait_slot("web-1", lambda slot: slot["launch"] == 2 and slot["state"] == "ready")
        until(lambda: node.ask(web, "/info").json["asked"].get("/infer", 0) > 2, "three probes")
        node.ask(web, "/control/infer", mode="ok")
        assert rollout.result().returncode == 0


def test_a_replica_that_never_passes_is_taken_back_at_start_timeout(node):
    node.run({"web": replicas(count=1)})
    slots = {"web": replicas("--infer=busy", count=1, health=TELLS_BUSY, start_timeout="2s")}
    node.write(slots)
    failed = node.ctl("rollout", "web", "--json")
    assert failed.returncode == 1
    assert "start_timeout" in json.loads(failed.stdout)["error"]


def test_a_daemon_that_takes_over_a_shutdown_does_not_go_on_with_a_rollout(node):
    load, request = node.gate(), node.gate("request")
    old = node.run({"web": replicas(count=2, stop_timeout="60s")})
    with ThreadPoolExecutor() as pool:
        pool.submit(node.ask, old["web-2"], "/slow", gate=request)
        request.wait_for_arrival()
        slots = {"web": replicas(f"--gate={load}", count=2, stop_timeout="60s")}
        node.write(slots)
        node.api("POST", "/v1/reload", {"wait": False})
        load.wait_for_arrival()
        daemon = node.daemon_pid
        node.keeper.terminate()
        node.wait_state("web-1", "stopped")
        os.kill(daemon, signal.SIGKILL)
        node.wait_daemon(daemon)
        wanted = [slot["wanted"] for slot in node.by_name().values()]
        request.open()
    assert wanted == [False, False]
    assert node.keeper.wait(PATIENCE) == 0


def test_a_version_that_exits_with_0_is_no_good_version(node):
    old = node.run({"web": replicas(count=2)}, defaults={"restart": {"policy": "on-failure"}})
    assert node.reload({"web": replicas("--version=2", "--exit=0", count=2)}).returncode == 1
    assert (versions(node), node.slot("web-2")["pid"]) == (["1", "1"], old["web-2"]["pid"])


def test_a_replica_that_passes_and_then_crashes_ends_the_rollout(node):
    old = node.run({"web": replicas()})
    first, second = node.gate("web-1"), node.gate("web-2")
    first.open()
    node.write({"web": replicas("--version=2", f"--gate={node.folder}/{{name}}")})
    with ThreadPoolExecutor() as pool:
        rollout = pool.submit(node.ctl, "rollout", "web")
        second.wait_for_arrival()
        node.ask("web-1", "/control/exit", code=3)
        node.wait_slot("web-1", lambda slot: slot["last_failure"])
        second.open()
        assert rollout.result().returncode == 1
    assert (versions(node), node.slot("web-3")["pid"]) == (["1"] * 3, old["web-3"]["pid"])
