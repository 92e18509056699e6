"""Changes behind a real HAProxy, as clients and `trtllmctl` see them."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.test_front import get, version
from tests.support import server
from tests.support.load import Load
from tests.support.waiting import PATIENCE, alive, until

PROBED = {"inference": server.INFERENCE}


def run(node, slots, **settings):
    node.start(slots, node=settings)
    node.wait(lambda status: status["daemon"]["haproxy_pid"], "HAProxy")
    assert node.ctl("wait", "--all").returncode == 0
    return node.by_name()


def said(done):
    return " ".join(done.stdout.split())


def test_an_abort_ends_a_hung_change_while_another_slot_changes(node, port):
    def slots(a, b):
        return {"a": server.slot(*a, front=port), "b": server.slot(*b)}

    old, gate = run(node, slots([], []))["a"], node.gate()
    hung = ["--version=2", f"--gate={gate}"]
    with ThreadPoolExecutor() as pool, Load(lambda: version(port)):
        reload = pool.submit(node.reload, slots(hung, []))
        gate.wait_for_arrival()
        other = node.reload(slots(hung, ["--version=2"]))
        assert other.returncode == 0 and "change of a is still under way" in said(other)
        assert node.ctl("rollout", "a", "--abort", "--force").returncode == 2
        abort = node.ctl("rollout", "a", "--abort")
        assert (abort.returncode, said(abort)) == (0, "a: its change has ended, and was undone")
        assert reload.result().returncode == 1
    assert (node.slot("a")["pid"], node.slot("a")["other_copies"]) == (old["pid"], [])


@pytest.mark.parametrize("edit", ["version", "name", "removal", "no front"])
def test_an_answer_outlasts_stop_timeout(node, port, edit):
    def slot(*flags, front=port):
        return server.slot(*flags, front=front, stop_timeout="1s", health=PROBED)

    old, gate = run(node, {"a": slot()})["a"], node.gate()
    edits = {
        "version": {"a": slot("--version=2")},
        "name": {"b": slot()},
        "removal": {},
        "no front": {"a": slot(front=None)},
    }
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(get, port, f"/slow?gate={gate}")
        gate.wait_for_arrival()
        done = node.reload(edits[edit])
        assert done.returncode == 0 and ("still finishing" in said(done)) == (edit != "no front")
        gate.open()
        assert answer.result().status == 200
    until(lambda: edit == "no front" or not alive(old["pid"]), "the old server's end")


def test_a_port_passes_between_slots_with_no_failed_request(node, port):
    def slot(number, *flags, front=None):
        return server.slot(f"--version={number}", *flags, front=front, health=PROBED)

    run(node, {"a": slot(1, front=port), "green": slot(3)})
    with Load(lambda: version(port)):
        assert node.reload({"b": slot(2, front=port), "green": slot(3)}).returncode == 0
        assert version(port) == "2"
        assert node.reload({"c": slot(4, "--exit=1", front=port), "green": slot(3)}).returncode == 1
        assert node.reload({"b": slot(2), "green": slot(3, front=port)}).returncode == 0
        assert version(port) == "3"
    assert 'trtllmd_front_up{group="green"} 1.0' in node.api("GET", "/metrics").text


def test_a_stalled_upload_keeps_no_model_from_serving(node, port):
    other = node.ports.take()
    usual = {"on_demand": {"min_awake": "100ms"}, "stop_timeout": "1s"}
    slots = {"a": server.slot(front=port, **usual), "b": server.slot(front=other, **usual)}
    run(node, slots, virtual_gpus=1)
    version(port)
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as stalled:
        stalled.sendall(b"POST /infer HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\n{")
        busy = 'trtllmd_front_in_flight{group="a"} 1.0'
        until(lambda: busy in node.api("GET", "/metrics").text, "the upload to reach the server")
        assert version(other) == "1"
    assert any("stayed silent" in event["message"] for event in node.events())
