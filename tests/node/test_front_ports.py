"""A front belongs to its port, whichever slot is behind it."""

import pytest

from tests.support.scenes import (
    begin,
    behind,
    by_hand,
    ever_behind,
    numbers,
    on_demand,
    run,
    running,
    served,
    web,
)
from trtllmd.api.views import DaemonFacts, Views


def never_refuses(sim):
    """The route must also keep its name, under which HAProxy holds requests."""
    return all(table["old"].holds and table["old"].port == 9000 for _, table in sim.proxy.tables)


@pytest.mark.parametrize("replicas", [None, 2])
@pytest.mark.parametrize("gpus", [2, 8])
@pytest.mark.parametrize("dies_at", [None, 10, 31])
def test_a_renamed_slot_keeps_its_front_and_its_history(sim, replicas, gpus, dies_at):
    run(sim, web("--v=1", name="old", replicas=replicas), virtual_gpus=gpus)
    sim.begin_reload(web("--v=2", name="new", replicas=replicas))
    if dies_at:
        sim.sleep(dies_at)
        sim.respawn()
    sim.sleep(100)
    assert all(ever_behind(sim)) and behind(sim) == ["2"] * (replicas or 1)
    assert {name[:3] for name in sim.states()} == {"new"} and never_refuses(sim)
    assert len(numbers(sim, "new")) == 2
    sim.respawn()
    assert sim.rollback("new").error is None
    assert behind(sim) == ["1"] * (replicas or 1) and never_refuses(sim)


@pytest.mark.parametrize("gpus", [1, 8])
def test_a_rename_to_a_bad_version_goes_back(sim, gpus):
    run(sim, web("--v=1", name="old"), virtual_gpus=gpus)
    report = sim.reload(web("--v=2", "--exit=1", name="new"))
    error, shown = report.error, Views(sim.node, DaemonFacts(1, 0)).results(report.results)
    assert shown["results"][0]["log"] == str(sim.folder / "log/new/current.log")
    assert error.count("new did not come up") == 1 and ("never stopped" in error) == (gpus > 1)
    assert ever_behind(sim) == ([["1"]] if gpus > 1 else [["1"], [], ["1"]])
    assert (sim.states(), len(numbers(sim, "old"))) == ({"old": "ready"}, 1)
    assert sim.shown("old")["launch"] == (1 if gpus > 1 else 2) and never_refuses(sim)


def test_a_failed_rename_advises_a_rollout_of_the_name_that_is_on_disk(sim):
    run(sim, web("--v=1", name="old"))
    sim.reload(web("--v=2", "--exit=1", name="new"))
    first, notes = sim.shown("old")["drift"], sim.reload().proposal.notes
    advice = (first, sim.shown("old")["drift"], *notes)
    assert len(notes) == 2 and all("`trtllmctl rollout new`" in one for one in advice)


@pytest.mark.parametrize("gpus", [2, 3, 8])
def test_a_failed_rename_with_no_shared_front_tells_its_cause_once(sim, gpus):
    run(sim, web("--v=1", name="old", replicas=2), virtual_gpus=gpus)
    error = sim.reload(web("--v=2", "--exit=1", name="new", replicas=2, front=9001)).error
    assert (error.count("did not come up"), error.count("The last good version")) == (1, 1)


def test_a_sleeper_that_is_removed_is_reported_as_stopped(sim):
    begin(sim, on_demand("ab"), 2)
    results = sim.reload(on_demand("a")).results
    assert [(one.name, one.state) for one in results] == [("b", "stopped")]


def test_a_renamed_on_demand_slot_wakes_before_the_old_one_goes(sim):
    begin(sim, on_demand("a", "--v=1"), 2)
    served(sim, "a")
    del sim.proxy.tables[:-1]
    assert sim.reload(on_demand("b", "--v=2", "--exit=1", front=9000)).error
    assert sim.reload(on_demand("b", "--v=2", front=9000)).error is None
    assert all(ever_behind(sim)) and behind(sim) == ["2"] and list(sim.states()) == ["b"]


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("sleep", ["stop", "checkpoint"])
@pytest.mark.parametrize(("name", "replicas"), [("b", None), ("a", 2)])
def test_a_sleeper_whose_name_and_version_change_at_once_goes_back(
    sim, gpus, sleep, name, replicas
):
    def renamed(*flags):
        return on_demand(name, *flags, sleep=sleep, front=9000, replicas=replicas)

    begin(sim, on_demand("a", "--v=1", sleep=sleep), gpus)
    served(sim, "a")
    by_hand(sim, "a", False)
    assert "did not come up" in sim.reload(renamed("--v=2", "--exit=1")).error
    served(sim, "a")
    assert (behind(sim), list(sim.states())) == (["1"], ["a"])
    by_hand(sim, "a", False)
    assert sim.reload(renamed("--v=3")).error is None
    assert behind(sim)[0] == "3" and "a" not in sim.states()


def test_a_rename_to_a_broken_sleeper_goes_back_though_the_old_slot_was_restarting(sim):
    run(sim, web("--v=1", name="old"))
    sim.group("old").exit(1)
    sim.sleep(5)
    assert "did not come up" in sim.reload(on_demand("a", "--v=2", "--exit=1")).error
    assert (sim.states(), running(sim, "old")) == ({"old": "ready"}, ["1"])


def test_a_second_rename_to_a_broken_sleeper_goes_back_though_the_old_slot_is_gone(sim):
    run(sim, web("--v=1", name="old"), virtual_gpus=1)
    sim.begin_reload(web("--v=2", name="new"))
    sim.sleep(10)
    assert "did not come up" in sim.reload(on_demand("a", "--v=3", "--exit=1")).error
    assert (sim.states(), running(sim, "old")) == ({"old": "ready"}, ["1"])


def test_a_crash_on_the_way_back_from_a_rename_leaves_the_front_to_the_old_slot(sim):
    run(sim, web("--v=1", name="old"), virtual_gpus=2)
    sim.write(web("--v=2", "--exit=1", name="new", replicas=2))
    sim.reboot()
    sim.until(lambda: running(sim, "old"))
    sim.group("old").exit(1)
    sim.sleep(100)
    assert (sim.states(), behind(sim)) == ({"old": "ready"}, ["1"])


@pytest.mark.parametrize("edit", [{"name": "old", "replicas": 1}, {"name": "new"}])
def test_requests_wait_while_the_fronts_next_slot_is_still_to_be_added(sim, edit):
    run(sim, web("--v=1", name="old", gpus=[0]) | web(name="b", front=9001, gpus=[1]))
    sim.group("old").exit(1)
    sim.sleep(5)
    added = web(name="c", front=9002, gpus=[0], ports={"http": 8500})
    assert sim.reload(added | web("--v=2", gpus=[1], **edit)).error is None
    assert never_refuses(sim)


def test_a_sleeper_that_is_only_renamed_sleeps_on(sim):
    begin(sim, on_demand("a", "--v=1"), 1)
    served(sim, "a")
    by_hand(sim, "a", False)
    assert sim.reload(on_demand("b", "--v=1", front=9000)).error is None
    assert (sim.states(), len(sim.backend.groups)) == ({"b": "sleeping"}, 1)


def blue_and_green(port_of, *flags):
    blue = web("--v=1", name="old", front=9000 if port_of == "old" else None)
    return blue | web("--v=2", *flags, name="new", front=9000 if port_of == "new" else None)


def test_a_port_passes_to_a_ready_slot_at_once(sim):
    run(sim, blue_and_green("old"))
    assert sim.reload(blue_and_green("new")).error is None
    assert (ever_behind(sim), len(sim.backend.groups)) == ([["1"], ["2"]], 2)
    assert never_refuses(sim) and sim.shown("new")["front"]["port"] == 9000


def test_a_port_passes_to_a_slot_that_restarts_only_once_that_has_proved_itself(sim):
    run(sim, blue_and_green("old"))
    assert sim.reload(blue_and_green("new", "--exit=1")).error
    assert ever_behind(sim) == [["1"]]
    assert sim.reload(blue_and_green("new", "--better")).error is None
    assert ever_behind(sim) == [["1"], ["2"]] and running(sim, "old") == ["1"]


def test_a_port_does_not_pass_from_a_serving_slot_to_a_stopped_one(sim):
    run(sim, blue_and_green("old"))
    sim.act("stop", "new")
    assert "new did not come up: it was stopped" in sim.reload(blue_and_green("new")).error
    assert ever_behind(sim) == [["1"]]


def test_two_sets_that_swap_ports_never_answer_on_each_others(sim):
    def both(one, other, *flags):
        return web("--v=1", *flags, name="old", front=one) | web("--v=2", name="new", front=other)

    run(sim, both(9000, 9001))
    assert sim.reload(both(9001, 9000, "--better")).error is None
    assert (ever_behind(sim), ever_behind(sim, 9001)) == ([["1"], ["2"]], [["2"], ["1"]])


@pytest.mark.parametrize("sleeps", [False, True], ids=["always on", "on demand"])
@pytest.mark.parametrize("edit", [(), ("--also",)], ids=["same version", "new version"])
def test_a_port_does_not_stay_with_a_slot_that_never_could_start(sim, sleeps, edit):
    def slots(old, new, *flags):
        broken = web("--v=2", "--exit=1", *flags, name="new", front=new, on_demand=sleeps)
        return web("--v=1", name="old", front=old) | broken

    sim.start(slots(9000, 9001))
    sim.sleep(35)
    sim.proxy.tables[:] = sim.proxy.tables[-1:]
    error = sim.reload(slots(None, 9000, *edit)).error
    assert "new did not come up" in error
    assert (ever_behind(sim), sim.shown("old")["front"]["port"]) == ([["1"]], 9000)
    assert edit or "fails too" not in error


@pytest.mark.parametrize("sleeps", [False, True], ids=["always on", "on demand"])
@pytest.mark.parametrize("is_added", [False, True], ids=["never served", "added"])
@pytest.mark.parametrize(("flaws", "holder"), [((), "new"), (("--exit=1",), "old")])
def test_at_a_boot_a_port_passes_only_to_a_slot_that_works(sim, sleeps, is_added, flaws, holder):
    def slots(old, new, *flags):
        heir = web("--v=2", *flags, name="new", front=new, on_demand=sleeps)
        return web("--v=1", name="old", front=old) | (heir if new else {})

    sim.start(slots(9000, None if is_added else 9001, "--exit=1"))
    sim.sleep(35)
    sim.write(slots(None, 9000, *flaws))
    for _ in range(2):
        sim.reboot()
        sim.sleep(40)
        assert sim.shown(holder)["front"]["port"] == 9000
        assert sim.state(holder) in ("ready", "sleeping")
        assert (running(sim, "old"), sim.node.plan.goals) == (["1"], {})


def test_at_a_boot_a_port_leaves_a_slot_that_has_broken_since_it_served(sim):
    run(sim, web("--v=1", name="old"))
    sim.backend.obstacles["old"] = "its weights are gone"
    sim.write(blue_and_green("new", "--load=60"))
    sim.reboot()
    sim.sleep(200)
    assert (behind(sim), sim.node.plan.goals) == (["2"], {})
