"""Standbys behind a real HAProxy. The driver is a stand-in, and so are the servers but Triton."""

import http.client
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import fake_cuda, gpu_node, server, sleeping_server
from tests.support.daemon import exchange
from tests.support.load import Load
from tests.support.operator import watching
from tests.support.programs import program
from tests.support.slow_death import slow_death
from tests.support.triton import check_grpc, check_http
from tests.support.waiting import PATIENCE, alive, until

nvml, stranger = gpu_node.nvml, gpu_node.stranger


@pytest.fixture
def faults(node):
    (folder := node.folder / "faults").mkdir()
    node.env["FAULTS"] = str(folder)
    internal = [node.ports.take() for _ in range(4)]
    node.settings |= {"haproxy": program("haproxy"), "internal_ports": "{0}-{3}".format(*internal)}
    return folder


@pytest.fixture
def guarded(node, nvml, faults):
    def make(runtime="vllm", **settings):
        usual = {"gpus": [0], "front": node.ports.take(), "standby": True}
        return sleeping_server.slot(node.folder, runtime, **usual | settings)

    return make


def ask(slot, method="POST", path="/v1/completions", **body):
    connection = http.client.HTTPConnection("127.0.0.1", slot["front"], timeout=PATIENCE)
    return exchange(connection, method, path, body if method == "POST" else None)


def pid_behind(slot):
    reply = ask(slot)
    assert reply.status == 200, reply
    return reply.json["pid"]


def build(node):
    """Returns the slot as `status` shows it."""
    assert node.ctl("standby", "a").stdout == "a: ready\n"
    slot = node.slot("a")
    assert (slot["state"], slot["standby"]["state"]) == ("ready", "ready")
    return slot


def is_ready_by_metric(node):
    lines = node.api("GET", "/metrics").text.splitlines()
    [line] = (line for line in lines if line.startswith('trtllmd_slot_standby_ready{slot="a"}'))
    return line.endswith(" 1.0")


@pytest.mark.parametrize(
    ("runtime", "release", "gpus", "is_swapped"),
    [("vllm", "0.36", [0], True), ("vllm", "0.33", [0], False), ("sglang", "", [0, 1], False)],
)
def test_it_is_built_under_load_outlasts_the_daemon_and_takes_over(
    node, guarded, runtime, release, gpus, is_swapped
):
    first = node.run({"a": (a := guarded(runtime, gpus=gpus, env={"RELEASE": release}))})["a"]
    assert "  standby missing: " in node.ctl("status").stdout and not is_ready_by_metric(node)
    with Load(lambda: pid_behind(a)):
        slot = build(node)
        assert node.ctl("upgrade").returncode == 0
        os.kill(daemon := node.daemon_pid, signal.SIGKILL)
        node.wait_daemon(other_than_pid=daemon)
    assert (slot["standby"]["pid"] if is_swapped else slot["pid"]) == first["pid"]
    assert "  standby ready\n" in node.ctl("status").stdout and is_ready_by_metric(node)
    assert [card["slots"] for card in gpu_node.cards(node)[:1]] == [["a"]]

    os.kill(slot["pid"], signal.SIGKILL)
    after = node.wait_state("a", "ready", other_than_pid=slot["pid"])
    assert pid_behind(a) == after["pid"] == slot["standby"]["pid"]
    assert (after["restarts"], after["last_failure"]["signal"]) == (1, 9)
    assert "its standby takes over" in " ".join(node.ctl("explain", "a").stdout.split())
    last = build(node)
    assert node.ctl("stop", "a").returncode == 0
    assert not any(map(alive, (last["pid"], last["standby"]["pid"])))


@pytest.mark.parametrize("release", ["0.36", "0.33"])
def test_one_whose_record_is_lost_is_stopped_and_built_again(node, guarded, release):
    node.run({"a": (a := guarded(env={"RELEASE": release}))})
    slot, daemon = build(node), node.daemon_pid
    assert node.ctl("start", "a").returncode == 0  # It answers once the node's state is stored.
    os.kill(daemon, signal.SIGSTOP)
    shutil.rmtree(node.runtime_dir)
    os.kill(daemon, signal.SIGKILL)
    until(lambda: not alive(slot["standby"]["pid"]), "the standby to end")
    node.wait_state("a", "ready")
    assert pid_behind(a) == slot["pid"]
    build(node)


def test_it_does_not_wait_for_a_server_that_outlives_its_engine(node, guarded, faults):
    (faults / "unseen").touch()
    node.run({"a": (a := guarded())}, defaults={"health": {"interval": "1h", "failures": 100}})
    slot = build(node)
    [engine] = psutil.Process(slot["pid"]).children()
    engine.kill()
    after = node.wait_state("a", "ready", other_than_pid=slot["pid"])
    assert pid_behind(a) == slot["standby"]["pid"] and not alive(slot["pid"])
    assert after["last_failure"]["id"] == "worker-died"


@pytest.mark.parametrize("release", ["0.36", "0.33"])
def test_the_log_that_is_shown_is_that_of_the_copy_that_serves(node, guarded, release):
    node.run({"a": (a := guarded(env={"RELEASE": release}))})
    said, current = [], node.log_dir / "a/current.log"

    def say(word):
        said.append(line := f"say {word}")
        assert ask(a, prompt=line).status == 200
        screen.expect(f"{line}\n")
        until(lambda: current.exists() and line in current.read_text(), "current.log")

    with watching(node, "logs", "a", "-f") as screen:
        say("first")
        for number in range(2):
            slot = build(node)
            say(f"built {number}")
            os.kill(slot["pid"], signal.SIGKILL)
            node.wait_state("a", "ready", other_than_pid=slot["pid"])
            assert f"say built {number}" in node.ctl("logs", "a", "--previous").stdout
            say(f"woken {number}")
    assert [line for line in screen.text.splitlines() if line in said] == said


def test_only_work_ends_the_load_of_a_standby(node, guarded, faults):
    a = guarded(gpus=1, replicas=2)
    (faults / "hold.sleep").touch()
    node.start({"a": a})
    until((faults / "held").exists, "one replica to stand aside")
    (faults / "hold.load").touch()
    (faults / "hold.sleep").unlink()
    status = node.wait(lambda now: any(one["standby"]["pid"] for one in now["slots"]) and now, "it")
    slot, other = sorted(status["slots"], key=lambda one: one["standby"]["pid"] is None)
    assert node.ctl("stop", other["name"]).returncode == 0
    assert node.api("GET", "/v1/slots/a/ready").status == 200
    assert [ask(a, "GET", path).status for path in ("/health", "/metrics")] == [200, 200]
    assert json.loads(ask(a, "GET", "/v1/models").text)["data"]
    assert node.slot(slot["name"])["standby"]["pid"] == slot["standby"]["pid"]

    assert ask(a, "GET", "/version").status == 404  # Only the server can say that.
    assert not alive(slot["standby"]["pid"]) and pid_behind(a) == slot["pid"]
    assert node.slot(slot["name"])["standby"]["reason"].startswith("a request needed the server")


def test_a_server_whose_sleep_fails_serves_on(node, guarded, faults):
    pid = node.run({"a": (a := guarded())})["a"]["pid"]
    for fault, why in {"fail.sleep": "/sleep answered 500", "leak": "it still has"}.items():
        (faults / fault).touch()
        refusal = node.ctl("standby", "a")
        assert refusal.returncode == 1 and why in " ".join(refusal.stdout.split())
        assert pid_behind(a) == pid
        (faults / fault).unlink()
    build(node)


def test_a_server_that_stands_aside_wakes_on_a_card_that_was_cordoned_since(node, guarded, faults):
    pid = node.run({"a": (a := guarded())})["a"]["pid"]
    (faults / "hold.load").touch()
    node.ctl("standby", "a", "--no-wait")
    node.wait(lambda now: now["slots"][0]["standby"]["pid"], "the standby's load")
    assert node.ctl("cordon", "0").returncode == 0
    assert pid_behind(a) == pid


def test_a_bad_version_costs_a_wake_and_no_request(node, guarded, faults):
    node.run({"a": (a := guarded())})
    before = build(node)
    (faults / "hold.load").touch()
    with Load(lambda: pid_behind(a)), ThreadPoolExecutor() as pool:
        bad = a | {"args": ["--kv-cache-memory-bytes", "1000000"]}
        reloading = pool.submit(node.reload, {"a": bad})
        node.wait_state("a", "sleeping")
        assert node.api("GET", "/v1/slots/a/ready").status == 503
        (faults / "hold.load").unlink()
        assert "was never stopped" in " ".join(reloading.result().stdout.split())
        after = node.slot("a")
        assert (after["pid"], after["standby"]) == (before["pid"], before["standby"])
        assert node.reload({"a": a | {"args": ["--seed=2"]}}).returncode == 0
    assert not any(map(alive, (before["pid"], before["standby"]["pid"])))
    assert "--seed=2" in psutil.Process(build(node)["standby"]["pid"]).cmdline()


def test_with_no_checkpoints_in_the_driver_the_server_serves_on(node, faults):
    a = server.slot(front=node.ports.take(), standby=True, health={"inference": server.INFERENCE})
    pid = node.run({"a": a})["a"]["pid"]
    refusal = node.ctl("standby", "a")
    assert refusal.returncode == 1 and "no checkpoint can be taken" in refusal.stdout
    assert node.wait_state("a", "ready")["pid"] == pid
    assert "warn  checkpoint" in node.trtllmd("doctor").stdout


@pytest.mark.parametrize("mpi", [5], indirect=True)
def test_real_triton_with_two_ranks(node, triton, faults):
    driver, ports = fake_cuda.plug_in(node), {"http": node.ports.take(), "grpc": node.ports.take()}
    front = {"port": ports["http"], "grpc_port": ports["grpc"]}
    a = triton.slot(gpus=1, ranks=2, front=front, standby=True)
    node.run({"a": fake_cuda.on_cuda(a, "rank_wrapper")})
    for rank in (1, 0):
        slot = build(node)
        ranks = psutil.Process(slot["standby"]["pid"]).children()
        states = [(driver / str(one.pid)).read_text() for one in ranks]
        assert states == [fake_cuda.CHECKPOINTED] * 2
        os.kill(slot["rank_pids"][rank], signal.SIGKILL)
        after = node.wait_state("a", "ready", other_than_pid=slot["pid"])
        assert (after["pid"], after["last_failure"]["rank"]) == (slot["standby"]["pid"], rank)
        check_http({"ports": ports})
        check_grpc({"ports": ports})


@pytest.mark.parametrize("standby", [False, True])
def test_a_request_waits_while_a_killed_engine_is_still_ending(node, guarded, standby):
    node.env["OUTLIVES_ENGINE"] = "1"
    node.run({"a": (slot := guarded(standby=standby))})
    if standby:
        build(node)
    old = psutil.Process(pid_behind(slot))
    [engine] = old.children()

    def is_held():
        answer = pool.submit(pid_behind, slot)
        until(lambda: answer.done() or node.slot("a")["front"]["waiting"], "the request to arrive")
        return not answer.done() and answer

    with ThreadPoolExecutor() as pool:
        with slow_death(engine):
            held = until(is_held, "a request to be held")
        assert held.result() != old.pid


@pytest.mark.parametrize("is_known", [True, False])
def test_a_stranger_on_the_card_costs_the_standby_and_not_the_server(
    node, nvml, guarded, stranger, is_known
):
    node.run({"a": (a := guarded(args=["--gpu-memory-utilization", "0.8"]))})
    pid, other = pid_behind(a), stranger(0)
    if is_known:
        gpu_node.wait_card(node, 0, lambda card: card["strangers"], "the stranger")
    refused = node.ctl("standby", "a", check=False)
    why = "a process of no slot is on GPU 0" if is_known else "GPU 0"
    assert refused.returncode == 1 and why in " ".join(refused.stdout.split())
    assert (pid_behind(a), other.poll()) == (pid, None)
    nvml.run_on(0, None)
    gpu_node.wait_card(node, 0, lambda card: not card["strangers"], "the stranger's end")
    build(node)


def test_a_standby_takes_over_beside_a_stranger_that_leaves_it_room(node, nvml, guarded, stranger):
    node.run({"a": (a := guarded(args=["--gpu-memory-utilization", "0.8"]))})
    slot = build(node)
    stranger(0)
    os.kill(slot["pid"], signal.SIGKILL)
    assert (
        node.wait_state("a", "ready", other_than_pid=slot["pid"])["pid"] == slot["standby"]["pid"]
    )
    assert ask(a).status == 200
