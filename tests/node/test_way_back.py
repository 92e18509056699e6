"""Every command judges a new version alike, and a bad one goes back to the last that was good."""

import asyncio

import pytest

from tests.support.scenes import (
    HANGS,
    begin,
    by_hand,
    numbers,
    on_demand,
    run,
    running,
    served,
    web,
)
from tests.support.simulation import Simulation, slot
from trtllmd.decide.rollout import Rollout
from trtllmd.gpu.inventory import GpuFault
from trtllmd.slot.machine import Phase

either_command = pytest.mark.parametrize("only", [None, "web"], ids=["reload", "rollout"])
with_and_without_front = pytest.mark.parametrize("front", [None, 9000])


def xid_79(sim, assignment):
    fault = GpuFault(uuid=assignment.gpus[0].uuid, kind="xid", xid=79)
    sim.loop.call_soon(sim.node.gpus._on_fault, fault)
    sim.sleep(0)


@either_command
@with_and_without_front
@pytest.mark.parametrize("flaw", ["--infer=400", "--infer=500", "--exit=0", "--load=9999"])
def test_a_bad_version_fails_under_either_command(sim, only, front, flaw):
    run(sim, web("--v=1", front=front))
    report = sim.reload(web("--v=2", flaw, front=front), only)
    assert "The last good version" in report.error
    assert ([one.ok for one in report.results], running(sim, "web")) == ([False], ["1"])


@either_command
@with_and_without_front
def test_a_fault_of_its_gpu_is_not_held_against_a_version(sim, only, front):
    run(sim, web("--v=1", front=front))
    reload = sim.begin_reload(web("--v=2", front=front), only)
    sim.sleep(10)
    xid_79(sim, sim.group("web").spec.resources.assignment)
    assert (sim.wait(reload).error, running(sim, "web")) == (None, ["2"])


def test_a_change_that_gives_way_after_a_gpu_fault_blames_neither_version(sim):
    run(sim, web("--v=1"), virtual_gpus=2)
    old = sim.group("web").spec.resources.assignment
    reload = sim.begin_reload(web("--v=2"))
    sim.sleep(10)
    xid_79(sim, old)
    error = sim.wait(reload).error
    assert "its old server lost its GPU" in error and error.endswith("last good version is back.")
    assert (sim.state("web"), running(sim, "web")) == ("ready", ["1"])


def crash_until(sim, state):
    while sim.state("web") != state:
        sim.group("web").exit(1)
        sim.sleep(0.1)


def block(sim):
    sim.backend.obstacles["web"] = "port 8000 is held"
    crash_until(sim, "waiting")
    sim.backend.obstacles.clear()


STATES = {
    "restarting": lambda sim: (sim.sleep(700), sim.group("web").exit(1), sim.sleep(5)),
    "in backoff": lambda sim: crash_until(sim, "backoff"),
    "failed": lambda sim: crash_until(sim, "failed"),
    "waiting": block,
    "stopping": lambda sim: sim.act("restart", "web", wait=False),
}


@with_and_without_front
@pytest.mark.parametrize("state", STATES)
def test_a_bad_edit_goes_back_whatever_the_slot_was_doing(sim, front, state):
    run(sim, web("--v=1", front=front))
    STATES[state](sim)
    assert (
        "The last good version is back" in sim.reload(web("--v=2", "--exit=1", front=front)).error
    )
    assert (sim.state("web"), running(sim, "web")) == ("ready", ["1"])


def test_a_second_bad_edit_on_the_way_back_goes_back_too(sim):
    run(sim, web("--v=1", front=None))
    first = sim.begin_reload(web("--v=2", "--exit=1", front=None))
    sim.until(lambda: len(sim.groups("web")) == 3)
    assert "good version is back" in sim.reload(web("--v=3", "--exit=1", front=None)).error
    assert "fails too" not in sim.wait(first).error and running(sim, "web") == ["1"]


def reload_for_a_second(sim, slots):
    sim.write(slots)
    sim.wait(sim.node.reloader.reload(0, wait=False))
    sim.sleep(1)


@pytest.mark.parametrize("edit", [Simulation.write, reload_for_a_second])
@pytest.mark.parametrize("settings", [{}, {"front": None}, {"replicas": 2}, {"on_demand": True}])
def test_a_boot_goes_back_from_a_version_that_has_never_served(sim, edit, settings):
    sim.start(web("--v=1", **settings))
    sim.sleep(100)
    if "on_demand" in settings:
        served(sim, "web")
        sim.sleep(10)
    edit(sim, web("--v=2", "--exit=1", gpus=2, **settings))
    sim.reboot()
    sim.sleep(200)
    for one in sim.node.slots:
        assert "--v=1" in one.blueprint.settings.command and len(one.blueprint.assignment.gpus) == 1
        assert sim.state(one.name) in ("ready", "sleeping")
        assert "held out" in sim.shown(one.name)["drift"]


def reload_to_the_end(sim, slots):
    assert sim.reload(slots).error


def serve_as_old(sim, settings, gpus):
    sim.start(web("--v=1", name="old", **settings), virtual_gpus=gpus)
    sim.sleep(100)
    if "on_demand" in settings:
        served(sim, "old")
        sim.sleep(10)


RENAMES = [({}, 1), ({}, 8), ({"front": None}, 1), ({"replicas": 2}, 2), ({"on_demand": True}, 1)]


@pytest.mark.parametrize("edit", [Simulation.write, reload_for_a_second, reload_to_the_end])
@pytest.mark.parametrize(("settings", "gpus"), RENAMES)
def test_a_boot_goes_back_from_a_rename_to_a_broken_version(sim, edit, settings, gpus):
    serve_as_old(sim, settings, gpus)
    names = list(sim.states())
    edit(sim, web("--v=2", "--exit=1", name="new", **settings))
    for _ in range(2):
        tries = len(sim.backend.groups)
        sim.reboot()
        sim.sleep(200)
        assert list(sim.states()) == names and set(sim.states().values()) <= {"ready", "sleeping"}
        assert "`trtllmctl rollout new`" in sim.shown(names[0])["drift"]
    assert "2" not in {group.flags["v"] for group in sim.backend.groups[tries:]}
    assert sim.reload(web("--v=3", name="new", **settings)).error is None
    assert {name[:3] for name in sim.states()} == {"new"}


@pytest.mark.parametrize(("settings", "gpus"), RENAMES)
def test_a_boot_keeps_a_rename_that_works_and_never_starts_the_old_name(sim, settings, gpus):
    serve_as_old(sim, settings, gpus)
    sim.write(web("--v=2", name="new", **settings))
    tries = len(sim.backend.groups)
    sim.reboot()
    sim.sleep(200)
    assert {group.flags["v"] for group in sim.backend.groups[tries:]} == {"2"}
    assert ({name[:3] for name in sim.states()}, sim.node.plan.goals) == ({"new"}, {})
    assert len(numbers(sim, "new")) == (1 if "front" in settings else 2)


@pytest.mark.parametrize("edit", [{"replicas": 2}, {"name": "new"}])
def test_a_boot_starts_the_old_slot_if_one_of_another_name_lacks_a_file(sim, edit):
    run(sim, web("--v=1"))
    sim.write(web("--v=2", workdir="/none", **edit))
    sim.reboot()
    sim.sleep(200)
    assert (sim.states(), running(sim, "web")) == ({"web": "ready"}, ["1"])
    assert sim.node.reloader.was_refused


def test_a_sleeper_whose_test_is_held_up_waits_and_does_not_go_round_in_circles(sim):
    serve_as_old(sim, {"on_demand": {"idle": "20s"}}, 1)
    sim.sleep(100)
    sim.backend.obstacles["old"] = "port 8000 is held by pid 1 (nc)"
    told = len(sim.events())
    sim.reload(web("--v=2", name="old", on_demand={"idle": "20s"}))
    sim.sleep(100)
    assert sim.state("old") == "waiting" and len(sim.events()) < told + 10
    sim.backend.obstacles.clear()
    sim.sleep(100)
    assert (sim.state("old"), len(numbers(sim, "old"))) == ("sleeping", 2)


def test_a_boot_brings_back_the_whole_set_that_a_failed_change_went_back_to(sim):
    run(sim, web("--v=1", gpus=2))
    assert sim.reload(web("--v=2", "--exit=1", replicas=8)).error
    sim.reboot()
    sim.sleep(200)
    assert (sim.states(), running(sim, "web")) == ({"web": "ready"}, ["1"])


def test_a_boot_finds_a_way_back_other_gpus_if_its_own_are_pinned_now(sim):
    run(sim, web("--v=1"))
    sim.write(web("--v=2", "--exit=1", gpus=2) | web(name="other", front=9001, gpus=[0]))
    sim.reboot()
    sim.sleep(200)
    assert (running(sim, "web"), sim.gpus("other")) == (["1"], [0])


@pytest.mark.parametrize(
    ("good", "edit"),
    [
        ({"gpus": [1]}, {"replicas": 2}),
        ({"gpus": 2}, {"replicas": 8}),
        ({"gpus": 2}, {"on_demand": {"sleep": "checkpoint"}}),
    ],
)
@pytest.mark.parametrize("is_broken", [False, True])
def test_a_boot_keeps_a_way_back_that_does_not_suit_the_new_file(
    sim, driver, good, edit, is_broken
):
    run(sim, web("--v=1", **good))
    sim.write(web("--v=2", *["--exit=1"] * is_broken, **edit))
    for _ in range(2):
        sim.reboot()
        sim.sleep(200)
        assert set(sim.states().values()) <= {"ready", "sleeping"} and not sim.node.plan.goals
        assert sim.backend.groups[-1].flags["v"] == ("1" if is_broken else "2")


@pytest.mark.parametrize("name", ["a", "new"])
@pytest.mark.parametrize("edit", [{"replicas": 2}, {"gpus": [2]}])
def test_two_ways_back_at_a_boot_get_different_gpus(sim, name, edit):
    run(sim, web("--v=1", name="a") | web("--v=1", name="b", front=9001), virtual_gpus=4)
    first = web("--v=2", "--exit=1", name=name, gpus=[3])
    sim.write(first | web("--v=2", "--exit=1", name="b", front=9001, **edit))
    sim.reboot()
    sim.sleep(200)
    assert set(sim.states().values()) == {"ready"} and "a" in sim.states()
    assert {group.flags["v"] for group in sim.backend.servers()} == {"1"}


def test_a_rename_at_a_boot_costs_no_other_set_its_way_back(sim):
    run(sim, web("--v=1") | web(name="old", front=9001))
    sim.write(web("--v=2", "--exit=1", replicas=2) | web(name="new", front=9001))
    sim.reboot()
    sim.sleep(200)
    assert sim.states() == dict.fromkeys(["web-1", "web-2", "new"], "ready")


@pytest.mark.parametrize("settings", [{"autostart": False}, {"on_demand": True, "front": 9001}])
def test_a_boot_starts_no_replacement_that_is_not_to_run_yet(sim, settings):
    run(sim, web("--v=1", name="old"), virtual_gpus=1)
    sim.write(web("--v=2", name="new", **settings))
    sim.reboot()
    sim.sleep(200)
    assert (list(sim.states()), sim.groups("new"), sim.node.plan.goals) == (["new"], [], {})


def test_a_boot_brings_back_no_removed_slot_for_a_broken_one_that_took_nothing_of_it(sim):
    run(sim, web("--v=1", name="old", gpus=[0]))
    sim.write(web("--v=2", "--exit=1", name="new", gpus=[1], front=9001, ports={"http": 8500}))
    sim.reboot()
    sim.sleep(200)
    assert list(sim.states()) == ["new"]


def test_a_boot_keeps_a_new_version_that_works(sim):
    run(sim, web("--v=1"))
    sim.write(web("--v=2"))
    sim.reboot()
    sim.sleep(100)
    assert (running(sim, "web"), sim.node.plan.goals) == (["2"], {})
    assert [(number, how) for number, how, _ in numbers(sim)] == [(2, "start"), (1, "start")]


def test_a_bad_edit_goes_back_past_a_bad_version_that_a_boot_started(sim):
    run(sim, web("--v=1"))
    sim.write(web("--v=2", HANGS))
    sim.reboot()
    sim.sleep(10)
    assert "good version is back" in sim.reload(web("--v=3", "--exit=1")).error
    assert running(sim, "web") == ["1"]


def test_a_slot_that_never_served_stays_on_what_the_file_says(sim):
    sim.start(web("--v=1", "--exit=1"))
    sim.sleep(100)
    report = sim.reload(web("--v=2", "--exit=2"))
    assert (report.error, [one.ok for one in report.results]) == (None, [False])
    assert sim.shown("web")["drift"] is None


@pytest.mark.parametrize(("flags", "kept"), [((), "2"), (("--exit=1",), "1")])
def test_an_edit_of_a_stopped_slot_is_judged_at_its_next_start(sim, flags, kept):
    run(sim, web("--v=1"))
    sim.act("stop", "web")
    report = sim.reload(web("--v=2", *flags, front=9100))
    assert [change.kind for change in report.proposal.changes] == ["updated"]
    assert "it is stopped, so the new version is untested" in report.effects["web"]
    sim.respawn()
    assert "untested" in sim.shown("web")["warnings"][0]
    assert sim.act("start", "web")[0].ok == (not flags)
    sim.sleep(60)
    assert (running(sim, "web"), sim.shown("web")["warnings"]) == ([kept], [])
    assert (sim.proxy.routes["web"].port, bool(sim.shown("web")["drift"])) == (9100, bool(flags))


@pytest.mark.parametrize("flaw", ["--exit=1", "--say=Failed to deserialize cuda engine"])
def test_the_request_that_wakes_a_bad_edit_is_served_by_the_last_good_version(sim, flaw):
    begin(sim, on_demand("ab", "--v=1"), 1)
    served(sim, "a")
    served(sim, "b")
    sim.sleep(10)
    edited = on_demand("b", "--v=1") | on_demand("a", "--v=2", "--exit=1", flaw)
    assert "untested" in sim.reload(edited).effects["a"]
    del sim.proxy.tables[:-1]
    assert served(sim, "a") < 10 and running(sim, "a") == ["1"]
    assert all(table["a"].holds for _, table in sim.proxy.tables)


@pytest.mark.parametrize("rests_by", ["sleep", "stop"])
def test_a_version_is_a_way_back_though_it_rested_before_its_change_ended(sim, rests_by):
    begin(sim, on_demand("a", "--v=1", "--stop=5"), 2)
    served(sim, "a")
    old = sim.group("a")
    reload = sim.begin_reload(on_demand("a", "--v=2"))
    sim.until(lambda: sim.node.slots["a"].launch.group is not old)
    if rests_by == "sleep":
        by_hand(sim, "a", False)
    else:
        sim.act("stop", "a", wait=False)
    sim.until(lambda: running(sim, "a") == ["1"])
    assert sim.wait(reload).error is None
    assert numbers(sim, "a")[0] == (2, "reload", ("command",))
    sim.reload(on_demand("a", "--v=3", "--infer=500"))
    sim.act("start", "a", wait=False)
    served(sim, "a")
    assert running(sim, "a") == ["2"]


def test_a_way_back_whose_gpu_was_given_away_leads_to_another(sim):
    run(sim, web("--v=1"), virtual_gpus=3)
    sim.act("stop", "web")
    bad = web("--v=2", "--exit=1", gpus=[2])
    sim.reload(bad)
    sim.reload(bad | {"new": slot(gpus=[0])})
    sim.act("start", "web")
    sim.sleep(60)
    assert (running(sim, "web"), len(sim.groups("new")), sim.gpus("web")) == (["1"], 1, [1])


def test_a_replica_that_is_only_added_and_fails_takes_no_other_with_it(sim):
    run(sim, web("--v=1", replicas=1))
    sim.backend.obstacles["web-2"] = "port 8001 is held"
    report = sim.reload(web("--v=1", replicas=3))
    assert (report.error, [one.ok for one in report.results]) == (None, [False, True])
    assert list(sim.states().values()) == ["ready", "waiting", "ready"]


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_slow_disk_turns_back_no_good_version(sim, gpus):
    async def preflight(blueprint, freed=()):
        await asyncio.sleep(40)

    run(sim, web("--v=1"), virtual_gpus=gpus)
    sim.backend.preflight = preflight
    report = sim.reload(web("--v=2"))
    assert (report.error, running(sim, "web")) == (None, ["2"])
    assert ("in place" in report.effects["web"]) == (gpus == 1)


def test_a_spare_place_that_turns_out_to_be_held_is_not_blamed_on_the_version(sim):
    async def preflight(blueprint, freed=()):
        return "GPU 1 is in use by pid 7" if blueprint.assignment.gpus[0].index else None

    run(sim, web("--v=1"))
    sim.backend.preflight = preflight
    report = sim.reload(web("--v=2"))
    assert (report.error, report.effects) == (None, {"web": "it was replaced in place"})
    assert (sim.gpus("web"), running(sim, "web")) == ([0], ["2"])


@pytest.mark.parametrize("moment", [0, 10, 40])
def test_an_internal_error_is_no_success_and_no_daemon_meets_it_again(sim, monkeypatch, moment):
    run(sim, web("--v=1", replicas=2))
    reload = sim.begin_reload(web("--v=2", replicas=2))
    sim.sleep(moment)
    with monkeypatch.context() as buggy, sim.expecting_errors():
        buggy.setattr(Rollout, "steps", None)
        assert "internal error" in sim.wait(reload).error
        sim.respawn()
        sim.sleep(60)
    assert (sim.node.plan.goals, sim.node.errors.count) == ({}, 2)
    assert [len(running(sim, name)) for name in sim.states()] == [1, 1]
    assert all(sim.shown(name)["drift"] for name in sim.states())


def test_a_sleeper_whose_last_gpu_a_change_took_is_not_reported_as_restarted(sim):
    slots = on_demand("a", front=9005) | web("--v=2")
    begin(sim, slots | web("--v=1"), 2)
    sim.until_state("web", "ready")
    sim.reload(slots)
    assert [change.kind for change in sim.reload().proposal.changes] == ["untouched"] * 2
    assert not any("restart" in event for event in sim.events("a")) and not sim.node.plan.goals


@pytest.mark.parametrize("phase", [Phase.SUSPENDING, Phase.WAKING])
def test_a_gpu_fault_ends_a_server_that_is_going_to_sleep_or_waking(sim, driver, phase):
    begin(sim, on_demand("a", sleep="checkpoint"), 2)
    faults = []

    def strike(one):
        if one and one.phase is phase and not faults:
            gpu = one.launch.assignment.gpus[0].uuid
            faults.append(
                sim.loop.call_soon(sim.node.gpus._on_fault, GpuFault(uuid=gpu, kind="lost"))
            )

    sim.node.slots.watch(strike)
    served(sim, "a")
    by_hand(sim, "a", False)
    served(sim, "a")
    assert [group.running for group in sim.groups("a")] == [False, True]
    assert (sim.shown("a")["last_failure"]["id"], sim.gpus("a")) == ("gpu-fault", [1])


@with_and_without_front
def test_a_crash_after_a_new_version_is_not_tied_to_a_failure_before_it(sim, front):
    run(sim, web("--v=1", front=front))
    sim.group("web").exit(3)
    sim.sleep(40)
    sim.reload(web("--v=2", front=front))
    sim.group("web").exit(4)
    sim.sleep(1)
    outage = sim.node.slots["web"].history.stored.outage
    assert (outage.first.exit_code, outage.failures) == (4, 1)


def near_the_end_of_a_rollout(sim):
    run(sim, web("--v=1", replicas=2), virtual_gpus=2)
    reload = sim.begin_reload(web("--v=2", replicas=2))
    sim.until(lambda: running(sim, "web-2") == ["2"])
    sim.sleep(29)
    return reload


def test_a_replica_that_has_lost_its_gpu_does_not_end_the_way_back_of_the_others(sim):
    reload = near_the_end_of_a_rollout(sim)
    sim.begin_cordon(0, drain=True)
    assert sim.wait(reload).error
    sim.wait(sim.node.commands.uncordon(sim.node.gpus.find("0"), 0))
    sim.until_ready()
    assert running(sim, "web-1") + running(sim, "web-2") == ["1", "1"]


def test_status_says_that_a_way_back_which_failed_has_left_two_versions(sim):
    reload = near_the_end_of_a_rollout(sim)
    sim.act("restart", "web-1", wait=False)
    sim.backend.obstacles["web-1"] = "port 8000 is held"
    assert sim.wait(reload).error
    sim.backend.obstacles.clear()
    sim.until_ready()
    assert running(sim, "web-1") + running(sim, "web-2") == ["1", "2"]
    [warning] = sim.node.status.warnings()
    assert warning.startswith("the replicas of web run different versions; `trtllmctl rollout web`")
    assert (sim.reload(only="web").error, sim.node.status.warnings()) == (None, [])
