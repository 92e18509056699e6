"""What a crash costs a slot that has a standby, on a real GPU."""

import contextlib
import functools
import http.client
import os
import statistics
import time
from typing import NamedTuple

import psutil

from benchmarks import peers
from benchmarks.results import Row, at_most, timed, versus
from benchmarks.vllm_rig import (
    BAD_ARGS,
    SLOWEST_START,
    bare_server,
    cache_size,
    engine_among,
    family_of,
    in_seconds,
    keep_log,
    on_card,
    post,
    tokens_from,
    vllm_argv,
    vllm_node,
    vllm_slot,
    wait_for,
    wait_for_empty_card,
)
from tests.real_gpu.smi import first_card
from tests.real_gpu.triton import triton_on
from tests.support.ports import PortBlock
from tests.support.programs import program
from trtllmd.common.folders import SHM_DIR
from trtllmd.common.units import format_size
from trtllmd.demo.triton import INFER_PATH, request_body
from trtllmd.demo.weights import SIZE, product

_ROUNDS, _CRASHES = 3, 10
_BEFORE_RETRY = 0.05


class _Crash(NamedTuple):
    seconds: float  # These pass from the kill to the next answer.
    last_failure: float  # The last request that failed was sent so long after the kill.


def _crash(victim, ask, expected):
    """Kills a process, and asks until there is an answer."""
    victim.kill()
    began, last_failure = time.perf_counter(), 0.0
    time.sleep(_BEFORE_RETRY)  # A signal takes a moment, in which the victim could still answer.
    while (sent := time.perf_counter() - began) < SLOWEST_START:
        try:
            assert ask() == expected
            return _Crash(time.perf_counter() - began, last_failure)
        except (OSError, http.client.HTTPException):
            last_failure = sent
            time.sleep(_BEFORE_RETRY)
    raise TimeoutError


def _median(crashes):
    return statistics.median(crash.seconds for crash in crashes)


def _under_supervisord():
    """Returns the seconds of a restart, the tokens of an answer, and the size of the KV cache."""
    with contextlib.ExitStack() as stack:
        stack.callback((ports := PortBlock()).release)
        ask = functools.partial(tokens_from, port := ports.take())
        peer = stack.enter_context(peers.supervisord([vllm_argv(port)]))
        tokens, family = wait_for(ask), psutil.Process(peer.pid).children
        engines = (engine_among(family(recursive=True)) for _ in range(_ROUNDS))
        restart = _median([_crash(engine, ask, tokens) for engine in engines])
        keep_log("supervisord.log", log := (peer.folder / "p0.log").read_text())
    wait_for_empty_card()
    return restart, tokens, cache_size(log)


def _bare_server(port):
    return bare_server(port, "--enable-sleep-mode", env={"VLLM_SERVER_DEV_MODE": "1"})


def _bare_takeover():
    """A script that knows of the crash kills all of one server, awaits its memory, and wakes."""
    ports, times = PortBlock(), []
    with contextlib.ExitStack() as stack:
        stack.callback(ports.release)
        stack.enter_context(_bare_server(sleeper := ports.take()))
        for _ in range(_ROUNDS):
            post(sleeper, "/sleep?level=1")
            asleep = on_card()
            with _bare_server(ports.take()) as server:
                time.sleep(1.5)
                began = time.perf_counter()
                os.killpg(server.pid, 9)
                wait_for(lambda asleep=asleep: on_card() < asleep + 2**30, pause=0.01)
                post(sleeper, "/wake_up")
                tokens_from(sleeper)
                times.append(time.perf_counter() - began)
    wait_for_empty_card()
    return statistics.median(times)


def _build(node):
    built = node.ctl("standby", "a", timeout=SLOWEST_START)
    assert built.returncode == 0, built
    time.sleep(1.5)


def _in_host(node):
    return sum(process.memory_info().rss for process in node.processes())


def _interrupted(node, ask):
    """Returns how long a request waits that comes while a standby loads its weights."""
    wait_for(lambda: node.slot("a")["standby"]["pid"] and on_card() > 10 * 2**30, pause=0.2)
    return timed(ask)


def _bad_change(node, front):
    """Returns how long after the new version's end a request is answered that has waited."""
    launch = node.slot("a")["launch"]
    node.write({"a": vllm_slot(front=front, standby=True, args=list(BAD_ARGS))})
    assert node.ctl("reload", "--no-wait").returncode == 0
    wait_for(lambda: node.slot("a")["state"] == "sleeping")
    tokens_from(front)
    answered, slot = time.time(), node.slot("a")
    assert (slot["launch"], slot["last_failure"]["phase"]) == (launch, "load"), slot
    return answered - slot["last_failure"]["time"]


def vllm_crashes():
    (restart, tokens, alone), bare = _under_supervisord(), _bare_takeover()
    crashes, uses, caches = {"engine": [], "API server": []}, [], []
    with vllm_node("a", standby=True) as (node, fronts):
        ask = functools.partial(tokens_from, fronts["a"])
        wait_for(ask)
        for number in range(_CRASHES):
            _build(node)
            counts = len(node.processes()), len(os.listdir(SHM_DIR))
            uses.append((on_card(), _in_host(node), *counts))
            caches.append(cache_size(node.log("a")))
            family, heir = family_of(node, "a"), node.slot("a")["standby"]["launch"]
            victim = "API server" if number % 2 else "engine"
            process = family[0] if number % 2 else engine_among(family)
            crashes[victim].append(_crash(process, ask, tokens))
            slot = node.slot("a")
            assert (slot["launch"], slot["restarts"]) == (heir, number + 1), slot
            keep_log("crashes.log", f"{victim} {crashes[victim][-1]} {uses[-1]} {caches[-1]}\n")
    for victim, found in crashes.items():
        what = f"its {victim} is killed → answer"
        yield versus(what, _median(found), "supervisord", restart, 0.06, in_seconds)
        yield at_most(f"the same, less the bare {in_seconds(bare)}", _median(found) - bare, 0.7)
    last_failure = max(crash.last_failure for found in crashes.values() for crash in found)
    yield Row("the last request that failed was sent after the kill by", in_seconds(last_failure))
    loss = 1 - min(caches) / alone
    yield at_most(f"KV cache, less than the {alone:,} tokens alone", loss, 0.03, "{:.1%}".format)
    # The first takeover gives the sleeper the buffers that it keeps from then on.
    growth = (last - first for first, last in zip(uses[1], uses[-1], strict=True))
    card, host, processes, files = growth
    yield at_most(f"growth in {_CRASHES} crashes: on the card", max(card, 0), 2**27, format_size)
    yield at_most(f"in the host, of {format_size(uses[1][1])}", max(host, 0), 2**29, format_size)
    yield at_most("processes", processes, 0, str)
    yield at_most(f"files in {SHM_DIR}", files, 0, str)


def vllm_aside():
    """Measures how long the serving copy takes to come back, when it has slept for another."""
    with vllm_node("a", standby=True) as (node, fronts):
        wait_for(ask := functools.partial(tokens_from, fronts["a"]))
        yield Row("a request that ends a standby's load", in_seconds(_interrupted(node, ask)))
        yield Row("a bad version's end → answer", in_seconds(_bad_change(node, fronts["a"])))


def triton():
    """Its model reads no weights, so this shows what a takeover costs, and not what it saves."""
    x, times = range(1, SIZE + 1), {}
    for has_standby in (True, False):
        with peers.trtllmd() as node:
            slot = triton_on(node, first_card(), ranks=2, front=node.ports.take())
            settings = {"virtual_gpus": None, "haproxy": program("haproxy")}
            node.run({"a": slot | {"standby": has_standby}}, node=settings)

            def ask(port=slot["front"]):
                return post(port, INFER_PATH, request_body(x)).json["outputs"][0]["data"]

            crashes = []
            for _ in range(_ROUNDS):
                wait_for(ask)
                if has_standby:
                    _build(node)
                    held = node.slot("a")["standby"]["held_bytes"]
                leader = psutil.Process(wait_for(lambda node=node: node.slot("a")["rank_pids"])[0])
                crashes.append(_crash(leader, ask, product(x)))
            times[has_standby] = _median(crashes)
    what = f"two-rank Triton of {format_size(held)}: rank 0 is killed → answer"
    yield versus(what, times[True], "with no standby", times[False], show=in_seconds)
