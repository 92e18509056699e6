"""A week on one node, with real vLLM and Triton. Each test goes on from the one before."""

import pytest

from tests.llm.client import SLOW
from tests.llm.conftest import cache, download, installed, tools, vllm_tp1
from tests.support.programs import program
from tests.support.waiting import until
from tests.system.test_docker import containers
from tests.system.week import Week, share

__all__ = ["cache", "download", "installed", "tools", "vllm_tp1"]
pytestmark = [pytest.mark.extra, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def shared(tmp_path_factory, vllm_tp1):
    return share(tmp_path_factory.mktemp("week"), vllm_tp1, program("prometheus"))


@pytest.fixture(scope="module")
def box_options(shared):
    return shared[1]


@pytest.fixture(scope="module")
def week(box, shared, vllm_tp1):
    return Week(box, shared[0], vllm_tp1)


def gpus(slot):
    return [gpu["index"] for gpu in slot["gpus"]]


def test_monday_upgrades_from_the_release(week):
    box, fleet = week.box, week.fleet
    week.slots["old"] = box.triton | {"ports": {"http": 8100}}
    box.run("cp", "-r", "/released", "/root/released")
    wheel, playbook = box.build_wheel("/root/released", "/root/released/dist"), fleet.playbook
    fleet.playbook = "/released/ansible/site.yml"
    fleet.converge(trtllmd_wheel=wheel, trtllmd_pip_args=["--find-links=/released/wheels"])
    week.add_client("old")
    before, daemon, fleet.playbook = week.pids(), box.status()["daemon"]["pid"], playbook
    fleet.converge()
    assert box.status()["daemon"]["pid"] != daemon and week.pids() == before
    week.ctl("status")
    assert week.failed_requests() == {}


def test_tuesday_adds_containers_fronts_and_a_sleeper(week):
    week.slots["tp"] = week.triton | {"front": 9000}
    week.slots["chat"] = week.vllm | {"front": 9001}
    week.slots["rare"] = week.vllm | {"front": 9002, "on_demand": {"idle": "20s", "min_awake": 1}}
    before = week.pids()
    week.fleet.variables["trtllmd_engine_group"] = "docker"
    refused = week.fleet.play()
    assert refused.returncode and "gets it only by a restart" in refused.stdout
    assert (week.pids(), week.failed_requests()) == (before, {})
    week.box.run("systemctl", "restart", "trtllmd")
    assert week.ctl("wait", "--all").returncode == 0
    week.failed_requests()  # those of the restart
    before = week.pids()["old"]
    week.fleet.converge()
    assert week.pids()["old"] == before and week.box.slot("rare")["state"] == "sleeping"
    week.add_client("tp")
    week.add_client("chat")
    assert week.ask("rare") == "ok"
    week.ctl("status")
    week.wait("rare", lambda slot: slot["state"] == "sleeping")
    until(lambda: week.scraped() == {None, "old", "tp", "chat"}, week.scraped, SLOW)
    assert (week.failed_requests(), week.alerts()) == ({}, set())
    assert len(containers(week.box)) == 3  # Two serve, and an idle one keeps the sleeper's image.


def test_wednesday_updates_fails_and_rolls_back(week):
    week.build_vllm_image("2")
    chat, before = week.slots["chat"], week.pids()
    chat["container"] = chat["container"] | {"image": "localhost/vllm:2"}
    week.fleet.converge()
    updated = week.pids()
    assert [name for name in before if before[name] != updated[name]] == ["chat"]

    bad = week.fleet.play(slots={"chat": chat | {"args": [*chat["args"], "--no-such-flag"]}})
    assert bad.returncode and "unrecognized arguments: --no-such-flag" in bad.stdout
    assert week.pids() == updated and week.ctl("status").returncode == 0

    assert week.ctl("rollback", "chat").returncode == 0
    assert week.box.slot("chat")["container"]["image"] == "localhost/vllm:1"
    week.ctl("history", "chat")
    until(lambda: week.alerts() == {"TrtllmdConfigDrift"}, week.alerts)
    chat["container"] = week.vllm["container"]
    rolled_back = week.pids()
    week.fleet.converge()
    assert week.pids() == rolled_back and not week.box.slot("chat")["drift"]
    assert week.failed_requests() == {}


def test_thursday_loses_a_gpu(week):
    before, lost = week.pids(), gpus(week.box.slot("tp"))[0]
    week.nvml.lose(lost)
    week.wait("tp", lambda slot: slot["state"] == "ready" and lost not in gpus(slot))
    assert "the card is lost" in week.ctl("explain", "tp").stdout
    assert "cordoned" in week.ctl("gpus").stdout
    until(lambda: "TrtllmdGpuUnhealthy" in week.alerts(), week.alerts)
    assert week.pids() | {"tp": before["tp"]} == before
    failed = week.failed_requests()
    assert len(failed.pop("tp", [])) <= 1 and failed == {}
    week.nvml.set(lost, lost=False)
    assert week.ctl("uncordon", str(lost)).returncode == 0
    until(lambda: week.alerts() == set(), week.alerts)


def test_friday_fills_the_disk(week):
    box, before = week.box, week.pids()
    box.attempt("cp", "/dev/zero", "/srv/disk/ballast")
    until(lambda: "TrtllmdFolderUnusable" in week.alerts(), week.alerts)
    box.run("kill", "-9", box.slot("tp")["rank_pids"][1])
    slot = week.wait("tp", lambda slot: slot["state"] == "ready" and slot["pid"] != before["tp"])
    assert slot["last_failure"]["cause"] == "rank 1 was killed by SIGKILL"
    assert week.ask("rare") == "ok"
    assert "No space left on device" in week.ctl("status").stdout
    box.run("rm", "/srv/disk/ballast")
    until(lambda: box.status()["daemon"]["warnings"] == [], "the warnings to clear")
    assert [week.pids()[name] for name in ("old", "chat")] == [before["old"], before["chat"]]
    failed = week.failed_requests()
    assert len(failed.pop("tp", [])) <= 1 and failed == {}


def test_saturday_restarts_docker_and_loses_the_daemon(week):
    box = week.box
    week.wait("rare", lambda slot: slot["state"] == "sleeping")
    before, daemon = week.pids(), box.status()["daemon"]["pid"]
    box.run("systemctl", "restart", "docker")
    box.run("kill", "-9", daemon)
    box.status(other_than_pid=daemon)
    until(lambda: "TrtllmdRespawning" in week.alerts(), week.alerts)
    assert (week.pids(), week.failed_requests()) == (before, {})


def test_sunday_restarts_the_service_and_then_removes_it(week):
    box = week.box
    box.run("systemctl", "stop", "client-*")
    places = [(slot["gpus"], slot["ports"]) for slot in box.status()["slots"]]
    box.run("systemctl", "restart", "trtllmd")
    assert week.ctl("wait", "--all").returncode == 0
    assert [(slot["gpus"], slot["ports"]) for slot in box.status()["slots"]] == places
    assert [week.ask(name) for name in week.clients] == ["ok"] * 3
    assert "Traceback" not in box.journal()
    week.fleet.converge(trtllmd_state="absent")
    assert containers(box) == [] and box.run("ls", "/dev/shm") == ""
    assert box.attempt("pgrep", "-f", "tritonserver|vllm|haproxy").stdout == ""
