"""Who may launch when, on in-memory groups and a virtual clock."""

import threading

import pytest

from tests.support.simulation import slot
from tests.support.virtual_time import use_threads
from trtllmd.node import gate
from trtllmd.node.gate import Go, Inspect, Move
from trtllmd.slot.machine import Blocked, WaitsFor


def launch_times(sim, began):
    return {g.spec.resources.slot: round(g.began - began) for g in sim.backend.groups}


@pytest.mark.parametrize("start_seconds", [0, 3])
def test_slots_load_in_config_order_and_no_more_at_once_than_allowed(sim, start_seconds):
    sim.backend.start_seconds, began = start_seconds, sim.now
    sim.run({name: slot("--load=10") for name in "dcba"}, max_parallel_starts=2)
    first, second = start_seconds, 10 + 2 * start_seconds
    assert launch_times(sim, began) == {"d": first, "c": first, "b": second, "a": second}


def test_a_slot_that_waits_for_the_host_keeps_no_place_in_the_queue(sim):
    sim.backend.obstacles["a"] = "port 8000 is held"
    sim.start({name: slot("--load=10") for name in "abc"}, max_parallel_starts=1)
    assert sim.until_state("c", "ready") < 21
    sim.sleep(1)
    assert (sim.shown("a")["state"], sim.shown("a")["reason"]) == ("waiting", "port 8000 is held")
    del sim.backend.obstacles["a"]
    assert sim.until_state("a", "ready") < 11
    assert sim.shown("a")["last_failure"] is None


def test_a_start_outwaits_its_turn_but_reports_an_obstacle(sim):
    sim.backend.obstacles["c"] = "port 8000 is held"
    sim.start({name: slot("--load=30", autostart=False) for name in "abc"}, max_parallel_starts=1)
    results = sim.act("start", "a", "b", "c")
    assert [result.ok for result in results] == [True, True, False]
    assert results[2].reason == "port 8000 is held; it starts by itself once that clears"


def test_a_gpu_that_the_plan_gives_away_is_held_until_its_group_is_gone(sim):
    sim.run({"old": slot("--stop=40", gpus=[0])})
    reload = sim.begin_reload({"new": slot(gpus=[0])})
    sim.sleep(20)
    assert sim.shown("new")["reason"] == "old has not yet released GPU 0"
    assert all(result.ok for result in sim.wait(reload).results)
    assert sim.group("new").began >= sim.group("old").status().ended


def test_two_slots_that_leave_their_cards_at_once_do_not_both_take_the_spare(sim):
    sim.run({"a": slot(), "b": slot()}, virtual_gpus=3)
    sim.cordon(0)
    sim.cordon(1)
    sim.act("restart", "a", "b")
    assert sorted(sim.states().values()) == ["ready", "waiting"]
    assert [sim.gpus(name) for name in "ab" if sim.state(name) == "ready"] == [[2]]


def test_a_dead_mount_is_reported_and_holds_up_no_other_slot(sim, monkeypatch):
    mount, resurvey = threading.Event(), gate.resurvey

    def hanging(blueprint, *more):
        if blueprint.name == "a":
            sim.loop.hang_until(mount)
        return resurvey(blueprint, *more)

    monkeypatch.setattr(gate, "resurvey", hanging)
    use_threads(monkeypatch)
    try:
        sim.start({"a": slot(), "b": slot()}, max_parallel_starts=1)
        sim.until_state("b", "ready")
        assert "is a mount or driver hung?" in sim.shown("a")["reason"]
    finally:
        mount.set()


def test_the_gate_decides_and_changes_nothing(sim):
    sim.run({"a": slot(), "b": slot(autostart=False)})
    node = sim.node
    a, b = (node.slots[name].active for name in "ab")

    def decide(copy):
        before = copy.blueprint, copy.lifecycle, dict(node.plan.blueprints)
        decision = node.gate.rule(copy, sim.wait(node.gate.inspect(copy)))
        assert before == (copy.blueprint, copy.lifecycle, node.plan.blueprints)
        return decision

    assert isinstance(node.gate.rule(b, None), Inspect)
    assert isinstance(decide(b), Go)
    assert decide(a) == Blocked("a has not yet released GPU 0", WaitsFor.HOST)
    sim.cordon(1)
    moved = decide(b)
    assert isinstance(moved, Move) and moved.blueprint.assignment.visible_devices == "2"
