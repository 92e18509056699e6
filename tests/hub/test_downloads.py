"""A download under a real daemon: its progress, its end, and what it leaves."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import server
from tests.support.hub import CHECKPOINT
from tests.support.programs import program
from tests.support.waiting import PATIENCE, alive, until
from trtllmd.hub.client import Order
from trtllmd.hub.facts import Wanted


@pytest.fixture
def stalled(node, hub):
    """Gives a slot whose weights stop halfway, until `hub.flows` is set."""
    hub.push("org/name", CHECKPOINT | {"model.safetensors": b"0" * 2**20})
    hub.flows.clear()
    slot = {"runtime": "vllm", "model": "org/name", "executable": "false"}
    return slot | {"env": hub.env(node.folder / "hf"), "start_timeout": "1s"}


def half_written(node):
    return [*node.folder.glob("hf/hub/*/blobs/*.incomplete")]


def await_stall(node, hub):
    until(lambda: "model.safetensors" in hub.fetched and half_written(node), "the weights")
    [helper] = (one for one in node.processes() if "trtllmd.hub.helper" in " ".join(one.cmdline()))
    return helper.pid


def test_the_old_server_serves_meanwhile_and_an_abort_ends_the_download(node, hub, stalled):
    old = node.run({"a": server.slot()})["a"]
    with ThreadPoolExecutor() as pool:
        reload = pool.submit(node.reload, {"a": stalled})
        helper = await_stall(node, hub)
        [progress] = node.status()["daemon"]["pulls"]
        assert progress.startswith("pulling org/name (") and "of 1" in progress
        assert node.ctl("rollout", "a", "--abort").returncode == 0
        assert reload.result().returncode == 1
    until(lambda: not alive(helper), "the helper's end")
    assert (node.slot("a")["pid"], half_written(node)) == (old["pid"], [])


MISSES_AN_INTERRUPT = """
import contextlib, sys, threading
from trtllmd.hub import helper

def stall(order):
    with contextlib.suppress(KeyboardInterrupt):
        print(flush=True)
        threading.Event().wait()
    threading.Event().wait()

helper._carry_out = stall
sys.exit(helper.main())
"""


def test_a_helper_that_misses_an_interrupt_still_ends_by_itself():
    order = Order(wanted=Wanted(repo="org/name", revision="main", cache="/nonexistent"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", MISSES_AN_INTERRUPT], **pipes) as helper:
        try:
            print(order.model_dump_json(), file=helper.stdin, flush=True)
            assert helper.stdout.readline() == "\n"
            helper.stdin.close()
            assert helper.wait(PATIENCE) == 1
        finally:
            helper.kill()


def test_a_sleeper_pulls_at_the_start_with_no_gpu_and_through_a_crash(node, hub, stalled):
    sleeper = stalled | {"front": node.ports.take(), "on_demand": True}
    node.start({"a": sleeper}, node={"haproxy": program("haproxy")})
    helper, daemon = await_stall(node, hub), node.daemon_pid
    assert node.ctl("wake", "a", "--no-wait").returncode == 0
    assert node.slot("a")["state"] == "sleeping"
    os.kill(daemon, signal.SIGKILL)
    until(lambda: not alive(helper), "the helper's end")
    node.wait_daemon(other_than_pid=daemon)
    hub.flows.set()
    until(lambda: [*node.folder.glob("hf/hub/*/refs/main")], "the whole model")
    assert half_written(node) == []


def test_pull_and_check_say_what_the_hub_says(node, hub, stalled):
    hub.flows.set()
    node.run({"a": server.slot()})
    assert "Nothing to pull" in node.ctl("pull").stdout
    node.write({"a": stalled, "b": stalled | {"model": "org/nmae"}})
    checked = node.trtllmd("check")
    said = " ".join(checked.stderr.split())
    assert checked.returncode == 2 and "no model org/nmae" in said and "is pulled first" in said
    assert not (node.folder / "hf").exists()
    pulled = node.ctl("pull")
    assert pulled.returncode == 1 and "b: the hub has no model org/nmae" in pulled.stdout
    assert (
        f"a: this host has org/name at commit {hub.refs['org/name', 'main'][:12]}" in pulled.stdout
    )
    assert node.ctl("pull", "a").returncode == 0 and node.ctl("pull", "c").returncode == 4
