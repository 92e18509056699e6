"""The promises, for real servers with an API key, on default health settings."""

import io
import json
import os
import re
import signal
import tarfile
import time
from pathlib import Path

import psutil
import pytest

from tests.llm.client import KEY, SLOW, Stream
from tests.support.load import Load
from tests.support.programs import program
from tests.support.waiting import alive, until
from trtllmd.slot.health.silence import STANDSTILL

pytestmark = pytest.mark.timeout(3600)


def serving(node, other_than_pid=None):
    def ready():
        slot = node.slot("a")
        assert slot["state"] not in ("failed", "stopped"), slot
        return slot["state"] == "ready" and slot["pid"] != other_than_pid

    until(ready, "the load", SLOW)
    assert node.ctl("start", "a", timeout=SLOW).returncode == 0  # waits for the first probe
    slot = node.slot("a")
    assert slot["warnings"] == []
    return slot


def family(slot):
    """Not by their environment: a process that renames itself overwrites that."""
    return psutil.Process(slot["shim_pid"]).children(recursive=True)


def engine(slot):
    """What generates: llama.cpp itself, a scheduler, vLLM's last worker, or else its engine."""
    if slot["runtime"] == "llama-cpp":
        return slot["pid"]
    named = {process.cmdline()[0]: process.pid for process in family(slot)}
    parts = sorted(name for name in named if name.startswith(("VLLM::", "sglang::scheduler")))
    assert len(parts) >= max(len(slot["gpus"]), 1), named
    return named[parts[-1]]


def files_in_shm(processes=None):
    """Returns the name and inode of each file, or of those that these processes map or name."""
    files = {(entry.name, entry.inode()) for entry in os.scandir("/dev/shm")}
    if processes is None:
        return files
    maps = "".join(Path(f"/proc/{one.pid}/maps").read_text() for one in processes)
    mapped = set(map(int, re.findall(r"(\d+) +/dev/shm/", maps)))
    named = {f"__KMP_REGISTERED_LIB_{one.pid}_{os.getuid()}" for one in processes}
    return {(name, inode) for name, inode in files if inode in mapped or name in named}


def during_a_stream(node, slot, *command, **request):
    is_on_cpu = node.settings["virtual_gpus"]
    stream = Stream(slot, 200 if is_on_cpu else 1500, **request).begun()
    assert stream.chunks < stream.wanted / 2
    done = node.ctl(*command, timeout=SLOW)
    assert (done.returncode, "warning" in done.stdout, alive(slot["pid"])) == (0, False, False)
    assert stream.is_whole()


def test_a_stream_survives_a_rollout_and_a_stop(node, llm):
    node.start({"a": llm})
    slot = serving(node)
    stranger = Stream(slot, 1, key="wrong")
    assert (stranger.is_whole(), stranger.status) == (False, 401)
    # A forked engine inherits its parent's socket.
    listeners = {
        connection.laddr
        for process in family(slot)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert [port for _, port in listeners if port in node.ports.pool] == [slot["ports"]["http"]]
    # PyTorch's one rendezvous socket takes every address, whatever it is told.
    assert sum(address != "127.0.0.1" for address, _ in listeners) <= 1, listeners

    node.write({"a": {**llm, "env": {**llm["env"], "VERSION": 2}}})
    during_a_stream(node, slot, "rollout", "a")
    during_a_stream(node, node.slot("a"), "stop", "a")

    with tarfile.open(fileobj=io.BytesIO(node.api("GET", "/v1/bundle").body)) as bundle:
        shown = [bundle.extractfile(member).read().decode() for member in bundle]
    assert KEY not in "".join([*shown, node.output(), node.trtllmd("plan", "--json").stdout])


def test_a_saturated_server_is_left_alone_and_a_dead_or_frozen_engine_is_not(node, llm):
    node.start({"a": llm})
    slot = serving(node)

    began = time.monotonic()
    assert Stream(slot, 50).is_whole()
    tokens = 50 * 2 * STANDSTILL[1] / (time.monotonic() - began)  # a queue of twice that limit
    streams = [Stream(slot, 100) for _ in range(int(tokens / 100) + 3)]

    def is_saturated(now):
        """Between two requests, vLLM reports a queue with none running."""
        return now["load"] and now["load"]["queued"] > 1 and now["load"]["running"]

    assert node.wait_slot("a", is_saturated, "a queue")["load"]["running"] == 1
    node.wait_slot("a", lambda now: (now["load"] or {}).get("tokens_per_second") or 0, "tokens")
    assert "TOK/S" in node.ctl("status").stdout
    assert all(stream.is_whole() for stream in streams)
    states = [event["state"] for event in node.events("a") if event["state"]]
    assert states == ["starting", "ready"]

    causes = []
    for number in (signal.SIGKILL, signal.SIGSTOP):
        processes, old = family(slot), slot["pid"]
        files = files_in_shm(processes)
        os.kill(engine(slot), number)
        slot = serving(node, other_than_pid=old)
        assert files & files_in_shm() == set()
        assert Stream(slot, 5).is_whole()
        assert [one for one in processes if one.is_running()] == []  # by now a pid may be reused
        causes.append(slot["last_failure"]["id"])
    expected = {
        "llama-cpp": [["rank-killed", "hung"]],
        # On a busy host its probes fail before it exits and says why.
        "vllm": [["engine-died", "hung"], ["worker-died", "hung"]],
        "sglang": [["engine-died", "hung"]],
    }
    assert causes in expected[llm["runtime"]]


@pytest.mark.extra
def test_a_model_that_generates_nothing_is_probed_and_restarted_when_frozen(node, vllm_pooling):
    node.start({"a": vllm_pooling})
    slot = serving(node)
    route = "rerank" if "marco" in str(vllm_pooling["model"]) else "embeddings"
    assert f'"POST /v1/{route} HTTP/1.1" 200' in node.log("a")
    os.kill(engine(slot), signal.SIGSTOP)
    assert serving(node, other_than_pid=slot["pid"])["last_failure"]["id"] == "hung"


@pytest.mark.llama
def test_a_command_slot_drains_too_and_says_what_it_had_to_cut(node, llama):
    place = ["--host", "{address}", "--port", "{http_port}", "--metrics", "--api-key", KEY]
    command = [llama["executable"], "--model", llama["model"], *place, *llama["args"]]
    settings = {"runtime": "command", "command": command, "health": {"path": "/health"}}
    during_a_stream(node, node.run({"a": {**settings, "stop_timeout": "5m"}})["a"], "stop", "a")

    assert node.reload({"a": {**settings, "stop_timeout": "1s"}}).returncode == 0
    assert node.ctl("start", "a").returncode == 0
    stream = Stream(node.slot("a"), 1000).begun()
    [result] = json.loads(node.ctl("stop", "a", "--json").stdout)["results"]
    assert not stream.is_whole() and result["warning"].startswith("the stop cut 1 request")


@pytest.mark.llama
@pytest.mark.parametrize("gpus", [3, 1])
def test_behind_a_front_no_change_cuts_a_stream(node, llama, gpus):
    def version(number, *args, **more):
        env = {**llama.get("env", {}), "VERSION": number}
        return {
            "a": llama
            | {"front": port, "gpus": 1, "env": env, "args": [*llama["args"], *args]}
            | more
        }

    def stream():
        assert Stream({"ports": {"http": port}}, 30).is_whole()

    def waits():
        return re.search(r"front_waits_total\S+ (\S+)", node.api("GET", "/metrics").text)[1]

    def command(*words):
        return node.ctl(*words, timeout=SLOW).returncode

    def reload(slots):
        node.write(slots)
        return command("reload")

    port = node.ports.take()
    node.write(defaults={"stop_timeout": "5m"})  # a busy host takes its time over a stream
    node.start(version(1), node={"haproxy": program("haproxy"), "virtual_gpus": gpus})
    serving(node)
    stream()
    before = waits()
    with Load(stream, patience=SLOW):
        assert reload(version(2)) == 0
        assert reload(version(3, "--no-such-flag")) == 1
        assert command("rollback", "a") == 0
        assert command("upgrade") == 0
        assert gpus == 1 or reload(version(1, replicas=2)) == 0
    assert (waits() == before) == (gpus > 1)


@pytest.mark.llama
def test_a_router_loads_no_model_for_a_probe_and_drains_at_a_stop(node, llama, tmp_path):
    (tmp_path / "smol.gguf").symlink_to(llama["model"])
    router = llama | {"model": tmp_path, "args": [*llama["args"], "--models-max", "1"]}
    node.start({"a": router}, defaults={"stop_timeout": "5m"})
    slot = serving(node)
    assert [process.pid for process in family(slot)] == [slot["pid"]]
    during_a_stream(node, slot, "stop", "a", model="smol")
