"""Reloads, on in-memory groups and a virtual clock."""

import threading

import pytest

from tests.support.simulation import slot
from tests.support.virtual_time import use_threads
from trtllmd.common.errors import ConfigError
from trtllmd.node.changes import drafts
from trtllmd.node.errors import Refused


def kinds(report):
    return {change.slot: change.kind for change in report.proposal.changes}


def test_each_slot_gets_the_least_that_its_change_needs(sim):
    sim.run({name: slot() for name in ("same", "tuned", "edited", "gone")})
    new = {"same": slot(), "tuned": slot(stop_timeout="5s"), "edited": slot("--v=2"), "new": slot()}
    assert kinds(sim.reload(new)) == {
        "same": "untouched",
        "tuned": "updated",
        "edited": "restarted",
        "new": "added",
        "gone": "removed",
    }
    sim.sleep(0)
    assert sim.states() == dict.fromkeys(new, "ready")
    assert [len(sim.groups(name)) for name in new] == [1, 1, 2, 1]


def test_a_new_timeout_holds_for_a_load_under_way(sim):
    sim.start({"a": slot("--load=100", start_timeout="20s")})
    sim.sleep(10)
    sim.reload({"a": slot("--load=100", start_timeout="200s")})
    sim.until_ready()
    assert len(sim.groups("a")) == 1


def test_a_refused_config_changes_nothing_and_is_warned_of_until_a_good_one(sim):
    sim.run({"a": slot()})
    with pytest.raises(ConfigError):
        sim.reload({"a": slot("--v=2"), "b": slot(gpus=8)})
    assert (sim.states(), sim.group("a").signals) == ({"a": "ready"}, [])
    for _ in range(2):
        assert sim.node.reloader.was_refused and "was refused" in sim.node.status.warnings()[0]
        sim.sleep(1)
        sim.respawn()
    sim.reload({"a": slot()})
    for _ in range(2):
        assert (sim.node.reloader.was_refused, sim.node.status.warnings()) == (False, [])
        sim.sleep(1)
        sim.respawn()


def test_two_slots_can_swap_their_gpus(sim):
    sim.run({"a": slot("--stop=5", gpus=[0]), "b": slot("--stop=30", gpus=[1])})
    report = sim.reload({"a": slot("--stop=5", gpus=[1]), "b": slot("--stop=30", gpus=[0])})
    assert [result.ok for result in report.results] == [True, True]
    assert (sim.gpus("a"), sim.gpus("b")) == ([1], [0])


def test_a_slot_that_is_added_again_while_it_drains_comes_back(sim):
    sim.run({"a": slot("--stop=30")})
    sim.begin_reload({})
    sim.sleep(5)
    sim.reload({"a": slot("--stop=30")})
    assert (sim.states(), len(sim.groups("a"))) == ({"a": "ready"}, 2)


def test_an_edit_starts_no_slot_that_an_operator_stopped(sim):
    sim.run({"a": slot()})
    sim.act("stop", "a")
    sim.reload({"a": slot("--v=2")})
    assert (sim.state("a"), len(sim.groups("a"))) == ("stopped", 1)
    sim.act("start", "a")
    assert sim.group("a").flags["v"] == "2"


def test_a_reload_gives_up_on_a_dead_mount(sim, monkeypatch):
    sim.run({"a": slot()})
    mount = threading.Event()
    use_threads(monkeypatch)
    monkeypatch.setattr(drafts, "load_config", lambda _: sim.loop.hang_until(mount))
    try:
        for _ in range(2):
            with pytest.raises(Refused, match="is a mount hung"):
                sim.reload()
    finally:
        mount.set()
