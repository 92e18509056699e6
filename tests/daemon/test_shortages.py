"""Only evidence ends a group; and stopping one takes nothing that may have run out."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support import server
from tests.support.limits import no_descriptors
from tests.support.operator import assert_undisturbed, let_probe
from tests.support.waiting import alive, until

SLEEP = {"runtime": "command", "command": ["sleep", "3600"], "gpus": 0}


def test_a_daemon_with_few_descriptors_adopts_many_groups_and_kills_none(node):
    before = node.run({"s": {**SLEEP, "replicas": 30}}, node={"ports": "20000-20999"})
    node.kill_both()
    node.run(prefix=["prlimit", "--nofile=64:64"])
    os.kill(before["s-1"]["pid"], signal.SIGKILL)
    node.wait_state("s-1", "ready", other_than_pid=before["s-1"]["pid"])
    after = node.by_name()
    assert [name for name in before if after[name]["pid"] != before[name]["pid"]] == ["s-1"]


def test_with_no_descriptor_it_takes_nobody_for_dead(node):
    slots = node.run({"a": server.slot(health={"failures": 1}), "b": server.slot()})
    with no_descriptors(node.daemon_pid):
        node.ask(slots["b"], "/control/exit", code=3)
        until(lambda: "Too many open files" in node.output(), "the daemon to notice")
    assert node.wait_state("b", "ready", slots["b"]["pid"])["last_failure"]["exit_code"] == 3
    let_probe(node, slots["a"], "/health", 2)
    assert_undisturbed(node, slots["a"])


def test_what_a_server_left_during_a_shortage_is_removed_after_it(node):
    slot = node.run({"a": server.slot("--shm={shm_prefix}x", restart="never")})["a"]
    with no_descriptors(node.daemon_pid):
        node.ask(slot, "/control/exit", code=3)
        until(lambda: '"state": "failed"' in node.output(), "the daemon to give it up")
        assert node.shm_files()
    until(lambda: not node.shm_files(), "its files to go")


def test_with_no_descriptor_it_still_drains_and_kills(node):
    stubborn = server.slot("--ignore-term", "--child=hidden", stop_timeout="1s")
    node.run({"a": server.slot(), "stubborn": stubborn})
    groups, daemon = node.processes("a") + node.processes("stubborn"), node.daemon_pid
    with no_descriptors(daemon):
        node.keeper.terminate()
        until(lambda: not any(alive(process.pid) for process in groups), "the end of the groups")
    assert node.keeper.wait() == 0 and "drained" in node.log("a")
    for name in node.shm_files():  # it could not look for them
        subprocess.run(["rm", "-r", f"/dev/shm/{name}"], check=True)


HOG = """import os, signal, sys, threading, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
while not os.path.exists(sys.argv[1]): time.sleep(0.01)
while True:
    try: threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()
    except RuntimeError: open(sys.argv[1] + ".arrived", "w").close(); time.sleep(0.001)
"""


def test_a_server_that_has_used_up_the_users_threads_can_be_stopped(node):
    if os.geteuid() != 0:
        pytest.skip("it needs a user of its own")
    gate, user = node.gate(), 50000 + os.getpid() % 10000
    command = ["env", sys.executable, "-c", HOG, gate.path]  # only a capability reaches our venv
    hog = {**SLEEP, "command": command, "stop_timeout": "1s"}
    os.chown(node.folder, user, user)
    caps = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    prefix = ["prlimit", "--nproc=60", "setpriv", f"--reuid={user}", f"--regid={user}"]
    slots = node.run({"hog": hog, "a": SLEEP}, prefix=[*prefix, "--clear-groups", *caps])
    gate.open()
    gate.wait_for_arrival()
    assert node.ctl("reload").returncode == 0
    assert node.ctl("stop", "hog").returncode == 0 and not alive(slots["hog"]["pid"])
    assert_undisturbed(node, slots["a"])


def rss(pid):
    return psutil.Process(pid).memory_info().rss / 2**20


@contextlib.contextmanager
def unread(node, count, request):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(count)]
        for client in clients:
            client.connect(str(node.socket))
            client.sendall(request)
        yield clients


def test_no_number_of_waiting_clients_locks_out_status_or_stop(node):
    node.start({"slow": server.slot(f"--gate={node.gate()}")})
    body = b'{"slots": ["slow"]}'
    wait = b"POST /v1/wait HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    with (
        unread(node, 100, b"GET /v1/events?follow=1 HTTP/1.0\r\n\r\n"),
        unread(node, 300, wait),
        unread(node, 200, b"GET /v1/status HTTP/1.0\r\n\r\n"),
    ):
        assert node.ctl("status").returncode == 3
        assert node.ctl("stop", "slow").returncode == 0


def test_a_stalled_reader_of_a_binary_log_costs_little_memory(node):
    flood = "import os, time; os.write(1, b'\\xff' * 2**24 + b'\\nend\\n'); time.sleep(3600)"
    node.run({"a": {**SLEEP, "command": [sys.executable, "-c", flood]}})
    until(lambda: node.log("a").endswith("end\n"), "the log")
    before = rss(node.daemon_pid)
    with unread(node, 8, b"GET /v1/slots/a/logs?lines=100000 HTTP/1.0\r\n\r\n") as clients:
        for client in clients:
            until(lambda client=client: len(client.recv(9999, socket.MSG_PEEK)) > 999, "lines")
        assert rss(node.daemon_pid) - before < 8 * 3
