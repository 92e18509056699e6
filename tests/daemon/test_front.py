"""The daemon and its real HAProxy."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support import server
from tests.support.daemon import exchange
from tests.support.load import Load
from tests.support.waiting import PATIENCE, alive, until


def get(port, path="/infer"):
    return exchange(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE), "GET", path)


def version(port):
    reply = get(port)
    assert reply.status == 200, reply
    return reply.json["version"]


def listening(port, path="/infer"):
    def answers():
        with contextlib.suppress(OSError):
            return get(port, path)

    return until(answers, "the front")


def haproxy_pid(node):
    return node.wait(lambda status: status["daemon"]["haproxy_pid"], "HAProxy")


def test_requests_wait_are_shown_and_get_the_slots_state(node, port):
    gate = node.gate()
    node.start({"a": server.slot(f"--gate={gate}", front=port)})
    haproxy_pid(node)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(listening, port)
        node.wait_slot("a", lambda slot: slot["front"]["waiting"] == 1)
        assert f"front of a: 127.0.0.1:{port}; 1 request waiting" in node.ctl("status").stdout
        gate.open()
        assert held.result().status == 200
    metrics = node.api("GET", "/metrics").text
    for series in ("requests_total", "waits_total", "up"):
        assert f'trtllmd_front_{series}{{group="a"}} 1.0' in metrics
    node.ctl("stop", "a")
    until(lambda: "the model is stopped" in get(port).text, "the reason")


def test_it_outlasts_the_daemon_comes_back_if_killed_and_ends_with_a_shutdown(node, port):
    node.run({"a": server.slot(front=port)}, unprivileged=True)
    first = haproxy_pid(node)
    listening(port)
    with Load(lambda: version(port)):
        os.kill(daemon := node.daemon_pid, signal.SIGKILL)
        node.wait_daemon(other_than_pid=daemon)
        assert node.ctl("upgrade").returncode == 0
        assert node.ctl("restart", "a").returncode == 0
    assert haproxy_pid(node) == first

    for victim in (lambda p: p, lambda p: p.children()[0], lambda p: p.parent()):
        master = psutil.Process(haproxy_pid(node))
        victim(master).kill()
        until(lambda pid=master.pid: not alive(pid), "its end")
        assert listening(port).status == 200
    assert sum("HAProxy" in event["message"] for event in node.events()) == 3
    last = haproxy_pid(node)
    assert node.stop() == 0 and not alive(last)


def test_a_replica_that_fails_a_request_is_probed_at_once_and_gets_no_more(node, port):
    seldom = {
        "interval": "1h",
        "failures": 1000,
        "inference": server.INFERENCE | {"interval": "1h"},
    }
    slots = node.run({"a": server.slot(front=port, replicas=2, health=seldom)})
    listening(port)
    pids = {slot["pid"] for slot in slots.values()}
    until(lambda: {get(port).json["pid"] for _ in range(4)} == pids, "both replicas")
    get(slots["a-1"]["ports"]["http"], "/control/infer?mode=fail")
    until(lambda: get(port).status == 500, "an error")
    node.wait_state("a-1", "unhealthy")
    node.ctl("start", "a-2")  # A command returns once the front is in step.
    assert {get(port).json["pid"] for _ in range(10)} == {slots["a-2"]["pid"]}


def test_another_front_comes_and_goes_beside_a_request(node, port):
    slots, other, gate = (
        {"a": server.slot(front=port), "b": server.slot()},
        node.ports.take(),
        node.gate(),
    )
    before = node.run(slots)
    listening(port)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(get, port, f"/slow?gate={gate}")
        gate.wait_for_arrival()
        node.reload(slots | {"b": server.slot(front=other)})
        assert version(other) == "1"
        node.reload(slots)
        stop = pool.submit(node.ctl, "stop", "a")
        node.wait_state("a", "stopping")
        assert "draining" not in node.log("a")
        gate.open()
        assert (slow.result().status, stop.result().stdout) == (200, "a: stopped\n")
    assert node.slot("b")["pid"] == before["b"]["pid"]
    master = haproxy_pid(node)
    node.reload({"a": server.slot(), "b": server.slot()})
    until(lambda: not alive(master), "HAProxy's end")


def test_both_copies_are_shown_and_each_has_its_log(node, port):
    node.run({"a": server.slot(front=port)}, node={"log_to": ["stdout"]})
    gate = node.gate()
    node.write({"a": server.slot("--version=2", f"--gate={gate}", front=port)})
    dry = " ".join(node.ctl("rollout", "a", "--dry-run").stdout.split())
    assert "starts before the old one stops, on GPU 1; clients notice nothing" in dry
    node.ctl("reload", "--no-wait")
    gate.wait_for_arrival()
    assert "new copy (GPUs 1, port" in node.ctl("status").stdout
    get(port, "/control/print?line=from+the+old")
    until(lambda: "from the old" in node.ctl("logs", "a").stdout, "the old copy's log")
    until(lambda: "from the old" in node.output(), "its forwarding")
    gate.open()
    until(lambda: "version 2 listens" in node.output(), "the new copy's forwarding")

    def history():
        return json.loads(node.ctl("history", "a", "--json").stdout)["versions"]

    until(lambda: len(history()) == 2, "the new version")
    assert version(port) == "2"
    assert "2 (running)" in node.ctl("history", "a").stdout
    assert node.stop() == 0
    node.run()
    assert [(one["number"], one["uid"]) for one in history()] == [(2, os.getuid()), (1, None)]
    assert node.ctl("rollback", "a").returncode == 0 and version(port) == "1"


def test_a_removed_runtime_folder_costs_the_front_nothing_for_good(node, port):
    node.run({"a": server.slot(front=port)})
    listening(port)
    node.runtime_dir.rename(node.folder / "gone")
    shutil.rmtree(node.folder / "gone", ignore_errors=True)
    until((node.runtime_dir / "launches/node.json").exists, "the records")
    assert version(port) == "1"
    node.wait_daemon()
    assert node.reload({"a": server.slot("--version=2", front=port)}).returncode == 0
    assert listening(port).json["version"] == "2"


def test_an_upgrade_is_answered_though_haproxy_is_slow(node, port):
    node.start({"a": server.slot(front=port)})
    pid, daemon = listening(port).json["pid"], node.status()["daemon"]
    os.kill(daemon["haproxy_pid"], signal.SIGSTOP)
    try:
        assert node.api("POST", "/v1/upgrade", {}).status == 200
    finally:
        os.kill(daemon["haproxy_pid"], signal.SIGCONT)
    node.wait_daemon(other_than_pid=daemon["pid"])
    assert get(port).json["pid"] == pid


def test_a_stalled_upload_does_not_hold_up_a_restart_that_others_wait_for(node, port):
    node.run({"a": server.slot(front=port, stop_timeout="1h")})
    old, gate = listening(port).json["pid"], node.gate()
    with ThreadPoolExecutor() as pool, socket.create_connection(("127.0.0.1", port)) as upload:
        upload.sendall(b"POST /infer HTTP/1.1\r\nHost: a\r\nContent-Length: 100\r\n\r\nhalf")
        slow = pool.submit(get, port, f"/slow?gate={gate}")
        gate.wait_for_arrival()
        restart = pool.submit(node.ctl, "restart", "a")
        node.wait_state("a", "stopping")
        node.ctl("cordon", "7")  # A command returns once the front is in step.
        held = pool.submit(get, port)
        upload.settimeout(PATIENCE)
        with contextlib.suppress(ConnectionResetError):
            assert b" 200 " not in upload.recv(4096)
        gate.open()
        assert slow.result().json["pid"] == old != held.result().json["pid"]
        said = restart.result()
    assert "1 upload that had stalled" in " ".join((said.stdout + said.stderr).split())


def test_a_command_that_is_done_is_answered_though_the_daemon_leaves(node, port):
    node.start({"a": server.slot(front=port)})
    listening(port)
    daemon = node.status()["daemon"]
    os.kill(daemon["haproxy_pid"], signal.SIGSTOP)  # the answer waits for the front
    try:
        with ThreadPoolExecutor() as pool:
            cordon = pool.submit(node.api, "POST", "/v1/cordon", {"gpu": "7"})
            until(lambda: any("cordon" in e["message"] for e in node.events()), "the cordon")
            assert node.api("POST", "/v1/upgrade", {}).status == 200
            assert cordon.result().status == 200
    finally:
        os.kill(daemon["haproxy_pid"], signal.SIGCONT)
    node.wait_daemon(other_than_pid=daemon["pid"])
    assert node.api("GET", "/v1/gpus").json["gpus"][7]["health"] == "cordoned"


def test_check_and_doctor_say_how_to_get_haproxy(node):
    node.write(
        {"a": server.slot(front=node.ports.take())}, node={"haproxy": "/nonexistent/haproxy"}
    )
    check, doctor = node.trtllmd("check"), node.trtllmd("doctor")
    assert (check.returncode, doctor.returncode) == (2, 1)
    assert all("apt install haproxy" in " ".join(t.split()) for t in (check.stderr, doctor.stdout))
    node.write({"a": server.slot()})
    assert node.trtllmd("check").returncode == 0
