"""Failures that pass, pauses, bugs of ours, and a thousand slots; on a virtual clock."""

from itertools import pairwise

import pytest

from tests.support.memory_llm import LlmGroup, llm
from tests.support.simulation import slot
from trtllmd.node.gate import Gate
from trtllmd.slot.copy import Copy
from trtllmd.slot.health.http import _Body

BAD_ENGINE = "--say=Failed to deserialize cuda engine"


def test_a_failed_slot_tries_again_and_heals_by_itself(sim):
    sim.start({"a": slot("--exit=1")})
    sim.until_state("a", "failed")
    assert sim.node.slots["a"].next_try == pytest.approx(sim.now + 20, abs=1)
    sim.sleep(5)
    sim.respawn()
    assert sim.until(lambda: len(sim.groups("a")) == 6) == pytest.approx(15, abs=2)
    sim.until_state("a", "failed")  # after one try, not five

    new_group = sim.backend.new_group
    sim.backend.new_group = lambda *args: (group := new_group(*args), group.flags.clear())[0]
    assert sim.until_state("a", "ready") == pytest.approx(40, abs=2)
    assert (sim.shown("a")["restarts"], sim.shown("a")["next_try"]) == (6, None)


@pytest.mark.parametrize(
    "settings",
    [
        slot("--exit=1", BAD_ENGINE),
        slot("--exit=1", restart="never"),
        slot("--exit=1", restart={"retry_after": False}),
    ],
)
def test_some_failed_slots_stay_so(sim, settings):
    sim.start({"a": settings})
    sim.until_state("a", "failed")
    launches = len(sim.groups("a"))
    sim.sleep(3600)
    assert (len(sim.groups("a")), sim.shown("a")["next_try"]) == (launches, None)


def test_a_pause_counts_against_no_timeout(sim):
    sim.start(
        {
            "loads": slot("--load=130", start_timeout="40s"),
            "drains": slot("--stop=130", stop_timeout="40s"),
        }
    )
    sim.until_state("drains", "ready")
    stop = sim.begin_act("stop", "drains")
    sim.sleep(5)
    sim.loop.pause(100)
    assert sim.wait(stop)[0].warning is None
    sim.until_state("loads", "ready")
    assert len(sim.groups("loads")) == 1


def test_a_pause_cuts_no_request(sim):
    sim.backend.new_group = LlmGroup
    sim.run({"a": llm("vllm", "--page=vllm", stop_timeout="40s")})
    request, stop = sim.group("a").submit(20), sim.begin_act("stop", "a")
    sim.sleep(5)
    sim.loop.pause(100)
    assert (sim.wait(stop)[0].warning, request.done.is_set()) == (None, True)


def test_a_pause_in_the_wait_for_a_front_cuts_no_request_that_came_past_it(sim):
    sim.backend.new_group = LlmGroup
    sim.run({"a": llm("vllm", "--page=vllm", stop_timeout="40s", front=9000)})
    sim.sleep(5)
    sim.proxy.in_flight["a.1"] = 1
    request, stop = sim.group("a").submit(20), sim.begin_act("stop", "a")
    sim.sleep(5)
    sim.loop.pause(100)
    sim.proxy.in_flight.clear()
    assert (sim.wait(stop)[0].warning, request.done.is_set()) == (None, True)


def test_a_request_to_probe_is_not_dropped_while_a_probe_runs(sim):
    sim.backend.new_group = LlmGroup
    rarely = {"interval": "1h", "inference": {"path": "/infer", "interval": "1h"}}
    sim.run({"a": slot(health=rarely)})
    sim.sleep(0.1)  # its first probe takes 0.5 s
    sim.node.slots["a"].health.probe_now()
    sim.sleep(5)
    assert sim.group("a").asked.count("/infer") == 2


def test_a_slot_that_cannot_launch_lets_the_queue_pass(sim, monkeypatch):
    start = sim.backend.start

    async def failing(spec, remember):
        if spec.resources.slot == "first":
            raise OSError("no such luck")
        return await start(spec, remember)

    monkeypatch.setattr(sim.backend, "start", failing)
    sim.start(
        {"first": slot(), "second": slot("--load=10"), "third": slot()}, max_parallel_starts=1
    )
    assert sim.until_state("third", "ready") < 15


def count_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or method(*args))
    return calls


@pytest.mark.parametrize("count", [10, 80])
def test_the_work_of_a_queue_is_linear(sim, monkeypatch, count):
    decisions = count_calls(monkeypatch, Gate, "rule")
    rarely = {"interval": "1d"}
    sim.run({"s": slot("--load=1", gpus=0, replicas=count, health=rarely)}, max_parallel_starts=2)
    assert len(decisions) < 6 * count
    began = [group.began for name in sim.states() for group in sim.groups(name)]
    assert sum(a > b + 0.5 for a, b in pairwise(began)) == 0


def test_slots_that_wait_for_the_host_look_ever_more_rarely(sim, monkeypatch):
    sim.backend.obstacles["a"] = "the port is held"
    sim.start({"a": slot()})
    sim.sleep(300)
    looks = count_calls(monkeypatch, Gate, "inspect")
    sim.sleep(100)
    assert len(looks) <= 10
    sim.backend.obstacles.clear()
    began = sim.now
    assert sim.act("start", "a")[0].ok and sim.now - began < 1


def test_a_bug_in_a_job_that_is_not_safe_to_repeat_asks_for_a_new_daemon(sim, monkeypatch):
    sim.run({"a": slot(), "b": slot()})
    with monkeypatch.context() as buggy, sim.expecting_errors():
        buggy.setattr(Copy, "_diagnose", None)
        sim.group("a").exit(1)
        sim.wait(sim.node.errors.needs_new_daemon.wait())
    sim.respawn()
    sim.until_ready()
    assert (sim.node.errors.count, len(sim.groups("a")), len(sim.groups("b"))) == (1, 2, 1)
    assert any("internal error (TypeError" in message for message in sim.events())


def test_a_bug_in_a_probe_is_counted_and_tried_again_ever_more_rarely(sim, monkeypatch):
    sim.run({"a": slot()})
    with monkeypatch.context() as buggy, sim.expecting_errors():
        buggy.setattr(sim.group("a"), "answer", None)
        sim.sleep(3600)
    assert 5 < sim.node.errors.count < 20 and not sim.node.errors.needs_new_daemon.is_set()
    assert len(sim.groups("a")) == 1


@pytest.mark.parametrize("piece", [7, 4096])
def test_little_is_kept_of_a_large_reply(piece):
    page = b"other 1\n" * 50_000 + b'ours{a="b"} 2\nours_too 3\nours 4'
    series, plain = _Body("", ["ours"]), _Body("ours 4", [])
    for at in range(0, len(page), piece):
        series.add(page[at : at + piece])
        plain.add(page[at : at + piece])
    assert series.text().split("\n") == ["", 'ours{a="b"} 2', "ours 4"]
    assert "ours 4" in plain.text() and len(plain.text()) < 300_000
