"""What clients of real vLLM see of a crash, a good update and a bad one, with no spare GPU."""

import contextlib
import functools
import http.client
import shlex
import statistics
import tempfile
import threading
import time
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import peers
from benchmarks.results import Row, versus
from benchmarks.vllm_rig import (
    BAD_ARGS,
    SLOWEST_START,
    engine_among,
    family_of,
    in_seconds,
    keep_log,
    tokens_from,
    vllm_argv,
    vllm_node,
    vllm_slot,
    wait_for,
    wait_for_empty_card,
)
from tests.support.ports import PortBlock

_ROUNDS, _ASK_EVERY = 3, 0.5


class _Outage(NamedTuple):
    seconds: float  # This is the longest time with no answer.
    failures: int


def _clients_view(port, disturb):
    """Sends requests at a steady rate, each on its own connection, while `disturb` runs."""
    answers, failures, done, clients = [time.perf_counter()], [], threading.Event(), []

    def ask():
        try:
            tokens_from(port)
            answers.append(time.perf_counter())
        except (OSError, http.client.HTTPException) as error:
            failures.append(error)

    def keep_asking():
        while not done.wait(_ASK_EVERY):
            clients.append(threading.Thread(target=ask))
            clients[-1].start()

    (asker := threading.Thread(target=keep_asking)).start()
    try:
        # This is between two requests, and 0.2 s before the next.
        time.sleep(2.6 * _ASK_EVERY)
        disturb()
        over = time.perf_counter()
        wait_for(lambda: answers[-1] > over + _ASK_EVERY)
    finally:
        done.set()
        asker.join()
        for client in clients:
            client.join()
    outage = _Outage(max(later - earlier for earlier, later in pairwise(answers)), len(failures))
    keep_log("outages.log", f"{disturb.__qualname__} {outage} {set(map(repr, failures))}\n")
    return outage


def _outages(port, *disturbances):
    """Returns, for each, the median time with no answer and the most requests that failed."""
    wait_for(functools.partial(tokens_from, port))
    rounds = [[_clients_view(port, one) for one in disturbances] for _ in range(_ROUNDS)]
    return [
        _Outage(statistics.median(one.seconds for one in seen), max(one.failures for one in seen))
        for seen in zip(*rounds, strict=True)
    ]


def _under_supervisord():
    """Its operator is as quick as can be: the bad flags are gone again before the next start."""
    with contextlib.ExitStack() as stack:
        stack.callback((ports := PortBlock()).release)
        once = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")), "args")
        vllm = shlex.join(vllm_argv(port := ports.take()))
        script = f'args=$(cat "$0"); rm -f "$0"; exec {vllm} $args'
        peer = stack.enter_context(peers.supervisord([["sh", "-c", script, once]]))

        def crash():
            engine_among(psutil.Process(peer.pid).children(recursive=True)).kill()

        def update():
            assert peers.succeeds([*peer.status[:-1], "restart", "p0"])

        def bad_update():
            once.write_text(" ".join(BAD_ARGS))
            update()

        outages = _outages(port, crash, update, bad_update)
    wait_for_empty_card()
    return outages


def _under_trtllmd():
    with vllm_node("a") as (node, fronts):
        versions = count(1)

        def crash():
            engine_among(family_of(node, "a")).kill()

        def update(args=()):
            slot = vllm_slot(front=fronts["a"], args=list(args))
            slot["env"]["VERSION"] = next(versions)
            node.write({"a": slot})
            reloaded = node.ctl("reload", check=False, timeout=2 * SLOWEST_START)
            assert reloaded.returncode == (1 if args else 0), reloaded

        def bad_update():
            update(BAD_ARGS)

        return _outages(fronts["a"], crash, update, bad_update)


def changes():
    events = "its engine is killed", "a good update", "a bad update"
    for event, ours, theirs in zip(events, _under_trtllmd(), _under_supervisord(), strict=True):
        what = f"{event}: time with no answer"
        yield versus(what, ours.seconds, "supervisord", theirs.seconds, show=in_seconds)
        yield Row(
            f"{event}: failed requests",
            str(ours.failures),
            f"supervisord {theirs.failures}",
            target="0",
            met=not ours.failures,
        )
