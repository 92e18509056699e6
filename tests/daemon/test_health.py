"""Health means answers, and a healthy server is never stopped."""

import os
import signal
import sys
import time

import pytest

from tests.support import server
from tests.support.operator import assert_undisturbed, let_probe, next_failure
from tests.support.waiting import until

RARELY = {"interval": "1h"}
IMPATIENT = {**server.INFERENCE, "timeout": "1s"}


def test_failed_liveness_probes_in_a_row_restart_that_slot_alone(node):
    old = node.run({"a": server.slot(health={"failures": 4}), "b": server.slot()})
    node.ask("a", "/control/health", mode="fail")
    failure = next_failure(node, "a")
    assert (failure["cause"], failure["phase"]) == ("4 liveness probes in a row failed", "serving")
    assert failure["evidence"][0] == '/health answered 500: {"error": "told to fail"}'
    assert node.wait_state("a", "ready", other_than_pid=old["a"]["pid"])["restarts"] == 1
    assert_undisturbed(node, old["b"])


def test_a_slot_is_unhealthy_until_a_probe_passes_again(node):
    slot = node.run({"a": server.slot(health={"failures": 1000})})["a"]
    node.ask("a", "/control/health", mode="fail")
    assert "/health answered 500" in node.wait_state("a", "unhealthy")["reason"]
    node.ask("a", "/control/health", mode="ok")
    node.wait_state("a", "ready")
    assert_undisturbed(node, slot)


def test_a_start_on_the_wrong_health_route_says_so(node):
    node.start({"a": server.slot(health={"path": "/helth"})})
    hint = "/helth answers 404; is health.path right?"
    assert node.wait_slot("a", lambda slot: slot["reason"] == hint, hint)["state"] == "starting"


def test_a_hang_an_error_or_a_wrong_answer_behind_a_200_is_restarted(node):
    said = {"hang": "gave no answer in 1s", "fail": "answered 500", "wrong": "without the expected"}
    health = {"inference": IMPATIENT, "progress": server.PROGRESS, "timeout": "2s"}
    old = node.run({mode: server.slot(health=health) for mode in said})
    for mode in said:
        node.ask(mode, "/control/infer", mode=mode)
    for mode, text in said.items():
        failure = next_failure(node, mode)
        assert "3 inference probes in a row failed" in failure["cause"]
        assert text in failure["evidence"][0]
        node.wait_state(mode, "ready", other_than_pid=old[mode]["pid"])


def test_busy_is_not_hung(node):
    health = {"inference": IMPATIENT, "progress": server.PROGRESS, "failures": 2}
    slot = node.run({"a": server.slot(health=health)})["a"]
    node.ask(slot, "/control/infer", mode="busy")
    let_probe(node, slot, "/infer", 4)
    assert_undisturbed(node, slot)
    node.ask(slot, "/control/infer", mode="hang")
    assert next_failure(node, "a")["cause"].endswith("with no progress")


def test_a_probe_that_the_server_rejects_is_reported_and_restarts_nothing(node):
    slot = node.run({"a": server.slot("--infer=reject", health={"inference": server.INFERENCE})})[
        "a"
    ]
    let_probe(node, slot, "/infer", 5)
    shown = node.ctl("status")
    assert shown.returncode == 0
    assert "bad probe, which restarts nothing: /infer answered 400" in shown.stdout
    node.ask(slot, "/control/infer", mode="ok")
    node.wait_slot("a", lambda now: not now["warnings"], "the end of the warning")
    assert_undisturbed(node, slot)


def test_a_probe_that_a_reload_brought_counts_only_once_it_has_passed(node):
    def expecting(text):
        return {"a": server.slot(health={"inference": {**server.INFERENCE, "expect": text}})}

    slot = node.run(expecting("forty-two"))["a"]
    let_probe(node, slot, "/infer", 2)
    assert node.reload(expecting("fourty")).returncode == 0
    let_probe(node, slot, "/infer", 5)
    daemon = node.daemon_pid
    os.kill(daemon, signal.SIGKILL)
    node.wait_daemon(other_than_pid=daemon)
    let_probe(node, slot, "/infer", 5)
    assert "without the expected text" in node.slot("a")["warnings"][0]
    assert_undisturbed(node, slot)

    node.reload(expecting("forty"))
    let_probe(node, slot, "/infer", 3)
    node.ask(slot, "/control/infer", mode="wrong")
    assert next_failure(node, "a")["cause"] == "3 inference probes in a row failed"


def test_a_suspended_daemon_does_not_take_its_own_absence_for_a_hang(node):
    gate = node.gate()
    gate.open()
    inference = {"path": f"/slow?gate={gate}", "interval": "200ms", "timeout": "3s"}
    slot = node.run({"a": server.slot(health={"inference": inference, "failures": 1})})["a"]
    daemon = node.daemon_pid
    gate.close()
    gate.wait_for_arrival()
    os.kill(daemon, signal.SIGSTOP)
    try:
        time.sleep(3.2)  # the suspension itself: longer than the probe's timeout
    finally:
        os.kill(daemon, signal.SIGCONT)
    node.status()
    gate.open()
    let_probe(node, slot, "/slow", 2)
    assert_undisturbed(node, slot)


def test_failing_now_and_then_shows_as_flapping_with_the_rate(node):
    slot = node.run({"a": server.slot(health={"interval": "50ms"})})["a"]
    node.ask(slot, "/control/health", mode="fail", every=4)
    flapping = node.wait_slot("a", lambda now: now["flapping"], "flapping")["flapping"]
    assert flapping["rate"] == flapping["failed"] / flapping["of"] <= 1 / 3
    assert "probes failed (" in node.ctl("status").stdout.partition("flapping: ")[2]
    assert_undisturbed(node, slot)


def test_a_fatal_line_in_the_log_only_brings_a_probe_forward(node):
    health = {"inference": {**server.INFERENCE, **RARELY}, "failures": 1}
    slots = node.run(
        {"a": server.slot(health=health), "unprobed": server.slot(health={"path": None})}
    )
    until(lambda: node.ask("a", "/info").json["asked"].get("/infer"), "the first inference probe")
    until(lambda: "listens" in node.log("unprobed"), "the other server")
    for name in slots:
        for line in ("MPI_ABORT was invoked on rank 0", "CUDA out of memory"):
            node.ask(name, "/control/print", line=f"prompt: {line}")
    let_probe(node, slots["a"], "/health", 3)
    assert node.ask("a", "/info").json["asked"]["/infer"] == 1
    for name in slots:
        node.ask(name, "/control/print", line="prompt: what is an illegal memory access?")
    until(lambda: node.ask("a", "/info").json["asked"]["/infer"] == 2, "an early probe")
    let_probe(node, slots["a"], "/health", 3)
    for slot in slots.values():
        assert_undisturbed(node, slot)


@pytest.mark.parametrize("mpi", [5], indirect=True)
def test_a_rank_that_leaves_quietly_is_noticed_though_mpirun_goes_on(node, mpi):
    gate = node.gate()
    wait = f"[ $OMPI_COMM_WORLD_RANK = 0 ] || {{ until rm {gate}; do sleep .05; done; exit 0; }}"
    command = ["sh", "-c", f"{wait} 2>/dev/null; exec sleep 3600"]
    node.run({"a": {"runtime": "command", "command": command, "ranks": 2}})
    gate.open()
    failure = next_failure(node, "a")
    assert (failure["cause"], failure["rank"]) == ("rank 1 exited while the others ran on", 1)


@pytest.mark.parametrize("mpi", [5], indirect=True)
def test_a_rank_that_dies_in_its_load_is_noticed_though_its_child_holds_mpirun_up(node, mpi):
    gate = node.gate()
    node.start({"a": server.slot("--child=clean-env", f"--gate={gate}", ranks=2)})
    until(lambda: node.log("a").count("loads") == 2, "both ranks to load")
    os.kill(node.wait_slot("a", lambda slot: len(slot["rank_pids"]) == 2)["rank_pids"][0], 9)
    failure = next_failure(node, "a")
    assert (failure["id"], failure["rank"], failure["phase"]) == ("rank-gone", 0, "load")


@pytest.mark.parametrize("mpi", [5], indirect=True)
def test_a_dead_rank_is_the_cause_of_the_probes_that_fail_while_mpirun_is_held_up(node, mpi):
    node.run({"a": server.slot("--child=clean-env", ranks=2, health={"failures": 2})})
    os.kill(node.wait_slot("a", lambda slot: len(slot["rank_pids"]) == 2)["rank_pids"][0], 9)
    failure = next_failure(node, "a")
    assert (failure["id"], failure["rank"], failure["phase"]) == ("rank-gone", 0, "serving")


# A child and a grandchild named like the stub. Each exits on request and is never collected.
STUBS = """
import os, sys, time
def named_child(gate, then=lambda: None):
    if os.fork() == 0:
        open("/proc/self/comm", "w").write("triton_python_b")
        then()
        open(gate + ".arrived", "w").close()
        while not os.path.exists(gate):
            time.sleep(0.02)
        os._exit(1)
named_child(sys.argv[1], lambda: named_child(sys.argv[2]))
while not all(os.path.exists(gate + ".arrived") for gate in sys.argv[1:3]):
    time.sleep(0.02)
os.execv(sys.argv[3], sys.argv[3:])
"""


def test_a_dead_stub_counts_but_not_a_child_that_the_model_forked(node):
    stub, child = node.gate("stub"), node.gate("child")
    settings = server.slot()
    settings["command"][:0] = [sys.executable, "-c", STUBS, str(stub), str(child)]
    slot = node.run({"a": settings})["a"]
    let_probe(node, slot, "/health", 2)
    child.open()
    let_probe(node, slot, "/health", 15)  # longer than a stub has to be collected
    assert node.slot("a")["state"] == "ready"
    stub.open()
    assert next_failure(node, "a")["cause"] == "the Python stub of the server died"
