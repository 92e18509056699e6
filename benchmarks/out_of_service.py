"""What clients of an 8B model see of a crash, an update and a wake, on one real GPU."""

import http.client
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path

from benchmarks import peers
from benchmarks.results import Row, at_most, medians, timed, versus
from tests.support.daemon import exchange
from tests.support.programs import program
from tests.support.waiting import until
from trtllmd.gpu import checkpoint

_SERVER = [sys.executable, str(Path(__file__).with_name("llm_server.py"))]
_SLOWEST_START = 300
_WAKES = 3
_RARELY = {"interval": "1h"}  # a probe during the bare driver calls would find the server frozen
_HEALTH = {"path": "/health", **_RARELY, "inference": {"path": "/generate", **_RARELY}}


def _seconds(value):
    return f"{value:.1f} s"


def _tokens(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_SLOWEST_START)
    try:
        reply = exchange(connection, "GET", "/generate")
    except (OSError, http.client.HTTPException):
        return None
    return reply.json if reply.status == 200 else None


def _await_answer(port):
    return until(lambda: _tokens(port), "an answer", _SLOWEST_START)


def _clients_view(port, disturb):
    """With a new request every 0.5 s: the longest time with no answer, and how many failed."""
    answers, failures, done, clients = [time.perf_counter()], [], threading.Event(), []

    def ask():
        (answers if _tokens(port) else failures).append(time.perf_counter())

    def keep_asking():
        while not done.wait(0.5):
            clients.append(threading.Thread(target=ask))
            clients[-1].start()

    asker = threading.Thread(target=keep_asking)
    disturb_later = threading.Timer(1.4, disturb)  # between two requests
    for thread in (asker, disturb_later):
        thread.start()
    disturb_later.join()
    over = time.perf_counter()
    until(lambda: answers[-1] > over + 0.5, "an answer", _SLOWEST_START)
    done.set()
    for thread in (asker, *clients):
        thread.join()
    gaps = (later - earlier for earlier, later in pairwise(answers))
    return max(gaps), len(failures)


def _under_supervisord(model, port):
    began = time.perf_counter()
    with peers.supervisord([[*_SERVER, model, port]], {"CUDA_VISIBLE_DEVICES": "0"}) as peer:
        tokens, control = _await_answer(port), peer.status[:-1]
        cold = time.perf_counter() - began

        victim = int(subprocess.check_output([*control, "pid", "p0"]))
        crash = _clients_view(port, lambda: os.kill(victim, signal.SIGKILL))
        update = _clients_view(port, lambda: peers.succeeds([*control, "restart", "p0"]))
        return tokens, cold, crash, update


def _under_trtllmd(node, model, tokens):
    fronts = {name: node.ports.take() for name in "ab"}
    slots = {
        name: {
            "runtime": "command",
            "command": [*_SERVER, model, "{http_port}"],
            "gpus": [0],
            "front": port,
            "on_demand": {"sleep": "checkpoint", "min_awake": 0},
            "health": _HEALTH,
        }
        for name, port in fronts.items()
    }
    node.start(slots, node={"virtual_gpus": None, "haproxy": program("haproxy")})
    assert _await_answer(fronts["a"]) == tokens
    victim = node.slot("a")["pid"]
    crash = _clients_view(fronts["a"], lambda: os.kill(victim, signal.SIGKILL))
    node.write(slots | {"a": slots["a"] | {"env": {"VERSION": 2}}})
    update = _clients_view(fronts["a"], lambda: node.ctl("reload", timeout=_SLOWEST_START))

    def answer(name):
        assert _tokens(fronts[name]) == tokens

    def wake():
        node.ctl("sleep", "a", timeout=_SLOWEST_START)
        return timed(lambda: answer("a"))

    def bare_wake():  # of the same process: the driver's speed differs from one to the next
        slot = node.slot("a")
        pids = checkpoint.take([slot["pid"]], 2**34)
        port = slot["ports"]["http"]
        return timed(lambda: (checkpoint.restore(pids, 2**34), _await_answer(port)))

    answer("b")
    swap = timed(lambda: answer("a"))
    wakes = medians(_WAKES, wake, bare_wake)
    assert node.slot("a")["on_demand"]["wakes"]["checkpoint"] == _WAKES + 1, node.slot("a")
    return crash, update, *wakes, swap


def llm():
    with tempfile.TemporaryDirectory(prefix="bench-") as model, peers.trtllmd() as node:
        subprocess.run([*_SERVER, model], check=True, stderr=subprocess.DEVNULL)
        tokens, cold, *theirs = _under_supervisord(model, node.ports.take())
        *ours, wake, bare_wake, swap = _under_trtllmd(node, model, tokens)
    for what, (gap, failed), (peer_gap, peer_failed) in zip(
        ("crash", "update"), ours, theirs, strict=True
    ):
        yield versus(f"{what}: time with no answer", gap, "supervisord", peer_gap, show=_seconds)
        yield Row(
            f"{what}: failed requests",
            str(failed),
            f"supervisord {peer_failed}",
            "",
            "0",
            not failed,
        )
    yield versus("wake: request → answer", wake, "a cold start", cold, 0.3, _seconds)
    yield at_most(
        f"the same, less the bare driver calls of {bare_wake:.1f} s", wake - bare_wake, 0.5
    )
    yield versus(
        "a wake for which another model must first go to sleep",
        swap,
        "a cold start",
        cold,
        show=_seconds,
    )
