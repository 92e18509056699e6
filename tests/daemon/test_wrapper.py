"""Servers inside bubblewrap, which passes on no signal and may give them pids of their own."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import server
from tests.support.modes import bubblewrap
from tests.support.waiting import alive, until


@pytest.fixture(params=[(), ("--unshare-pid",)], ids=["same-pids", "own-pids"])
def wrapper(request):
    return bubblewrap(*request.param)


def test_a_stop_lets_the_request_in_flight_finish(node, wrapper):
    slot = node.run({"a": server.slot("--child=hidden", wrapper=wrapper)})["a"]
    assert psutil.Process(slot["pid"]).name() == "bwrap"

    gate = node.gate()
    with ThreadPoolExecutor() as pool:
        request = pool.submit(node.ask, slot, "/slow", gate=gate)
        gate.wait_for_arrival()
        node.ctl("stop", "a", "--no-wait")
        until(lambda: "draining" in node.log("a"), "the drain")
        gate.open()
        assert request.result().json["answer"] == "forty-two"

    node.wait_state("a", "stopped")
    assert "drained" in node.log("a")
    assert node.processes("a") == []


def test_a_killed_wrapper_leaves_no_server_behind(node, wrapper):
    slot = node.run({"a": server.slot("--child=hidden", wrapper=wrapper)})["a"]
    processes = psutil.Process(slot["pid"]).parent().children(recursive=True)
    assert len(processes) >= 3

    os.kill(slot["pid"], signal.SIGKILL)

    again = node.wait_state("a", "ready", other_than_pid=slot["pid"])
    assert [process for process in processes if alive(process.pid)] == []
    node.ask(again, "/control/exit", code=7)
    failure = node.wait_state("a", "ready", other_than_pid=again["pid"])["last_failure"]
    assert failure["exit_code"] == 7


def test_a_program_that_is_only_inside_the_wrapper_is_a_note_and_runs(node):
    inside = node.folder / "image"
    inside.mkdir()
    wrapper = bubblewrap("--tmpfs", inside, "--symlink", "/usr/bin/env", inside / "run")
    settings = server.slot(wrapper=wrapper)
    settings["command"].insert(0, inside / "run")
    node.write({"a": settings})

    checked = node.trtllmd("check")
    assert (checked.returncode, "may exist inside the wrapper" in checked.stderr) == (0, True)
    assert node.ask(node.run()["a"], "/infer").json["answer"] == "forty-two"
