"""Rollouts, on in-memory groups and a virtual clock."""

import pytest

from tests.support.simulation import slot

NAMES = ("web-1", "web-2", "web-3")
PROBED = {"inference": {"path": "/infer"}}


def web(*flags, **settings):
    return {"web": slot("--load=4", "--stop=2", *flags, replicas=3, health=PROBED, **settings)}


def versions(sim):
    return [sim.group(name).flags["v"] for name in NAMES]


def watch_ready(sim):
    """How many replicas were ready, at each event from now on."""
    counts = []
    sim.node.events.subscribe(lambda _: counts.append([*sim.states().values()].count("ready")))
    return counts


def test_replicas_change_one_at_a_time(sim):
    sim.run(web("--v=1"))
    ready = watch_ready(sim)
    assert sim.reload(web("--v=2")).error is None
    assert (versions(sim), min(ready)) == (["2"] * 3, 2)


@pytest.mark.parametrize("flaw", ["--exit=1", "--exit=0", "--infer=400"])
def test_a_bad_version_costs_one_replica_and_is_rolled_back(sim, flaw):
    sim.run(web("--v=1"))
    ready = watch_ready(sim)
    assert "The last good version is back" in sim.reload(web("--v=2", flaw)).error
    assert (versions(sim), min(ready), ready[-1]) == (["1"] * 3, 2, 3)
    assert [len(sim.groups(name)) for name in NAMES] == [3, 1, 1]
    assert all(sim.shown(name)["drift"] for name in NAMES)


def test_a_replica_that_passes_and_then_crashes_undoes_the_rollout(sim):
    sim.run(web("--v=1"))
    reload = sim.begin_reload(web("--v=2"))
    sim.until_state("web-2", "stopping")
    sim.group("web-1").exit(1)
    assert "web-1 failed on the new version" in sim.wait(reload).error
    assert (versions(sim), len(sim.groups("web-3"))) == (["1"] * 3, 1)


def test_the_balancer_sees_one_replica_return_before_the_next_leaves(sim):
    sim.run(web("--v=1", drain_delay="10s"))
    sim.begin_reload(web("--v=2", drain_delay="10s"))
    sim.until_state("web-1", "starting")
    sim.until_state("web-1", "ready")
    assert sim.until_state("web-2", "stopping") == pytest.approx(10)


@pytest.mark.parametrize("moment", range(1, 18, 2))
@pytest.mark.parametrize(
    ("flags", "version"), [((), "2"), (("--exit=1",), "1")], ids=["good", "bad"]
)
def test_the_next_daemon_finishes_a_rollout_from_any_moment(sim, moment, flags, version):
    sim.run(web("--v=1"))
    sim.begin_reload(web("--v=2", *flags))
    sim.sleep(moment)
    sim.respawn()
    ready = watch_ready(sim)
    sim.until(lambda: sim.node.plan.goals == {})
    sim.until_ready()
    assert versions(sim) == [version] * 3
    assert min(ready, default=2) >= 2


def test_a_rollout_of_one_set_leaves_other_edits_as_drift(sim):
    sim.run({**web("--v=1"), "other": slot()})
    sim.reload({**web("--v=2"), "other": slot("--v=2")}, only="web")
    assert (versions(sim), len(sim.groups("other"))) == (["2"] * 3, 1)
    assert "trtllmctl reload" in sim.shown("other")["drift"]
