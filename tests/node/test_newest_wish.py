"""A later command ends a change under way, and no change holds up another slot."""

import asyncio
import threading

import pytest

from tests.support.scenes import (
    HANGS,
    begin,
    behind,
    ever_behind,
    numbers,
    on_demand,
    run,
    running,
    served,
    timed,
    web,
)
from tests.support.simulation import slot
from tests.support.virtual_time import use_threads
from trtllmd.node.errors import Refused
from trtllmd.plan import build


def api(*flags, **settings):
    return web(*flags, name="api", front=9001, **settings)


def hang_preflight(sim, name):
    preflight = sim.backend.preflight

    async def hanging(blueprint, freed=()):
        if blueprint.name.startswith(name):
            await asyncio.Future()
        return await preflight(blueprint, freed)

    sim.backend.preflight = hanging


REMEDIES = {
    "a mended file": lambda sim, slots: sim.begin_reload(slots),
    "a mended file and a rollout": lambda sim, slots: sim.begin_reload(slots, only="web"),
    "a rollback": lambda sim, _: sim.begin_rollback("web"),
    "an abort": lambda sim, _: sim.begin_abort("web"),
}


@pytest.mark.parametrize("remedy", REMEDIES)
@pytest.mark.parametrize("replicas", [None, 2])
@pytest.mark.parametrize("new_daemon", [False, True])
def test_a_hung_new_copy_is_ended_at_once_and_the_old_server_kept(
    sim, remedy, replicas, new_daemon
):
    good = web("--v=1", replicas=replicas)
    run(sim, good)
    old = sim.backend.servers()
    hung = sim.begin_reload(web("--v=2", HANGS, replicas=replicas))
    sim.sleep(10)
    if new_daemon:
        sim.respawn()
    report, seconds = timed(sim, REMEDIES[remedy](sim, good))
    assert (report.error, seconds < 2, sim.backend.servers()) == (None, True, old)
    assert [group.signals for group in old] == [[]] * len(old)
    assert new_daemon or "ended the change of web" in sim.wait(hung).error
    is_drift = [bool(sim.shown(name)["drift"]) for name in sim.states()]
    assert is_drift == ["mended" not in remedy] * len(old)
    assert len(numbers(sim)) == 1


@pytest.mark.parametrize("remedy", REMEDIES)
def test_a_hung_replacement_in_place_is_ended_at_once(sim, remedy):
    good = web("--v=1", front=None)
    run(sim, good)
    sim.begin_reload(web("--v=2", HANGS, front=None))
    sim.sleep(10)
    report, seconds = timed(sim, REMEDIES[remedy](sim, good))
    assert (report.error, seconds < 35, running(sim, "web")) == (None, True, ["1"])


@pytest.mark.parametrize("remedy", REMEDIES)
def test_an_old_server_that_still_finishes_requests_gets_its_place_back(sim, remedy):
    run(sim, web("--v=1"))
    old, sim.proxy.in_flight["web.1"] = sim.group("web"), 1
    sim.begin_reload(web("--v=2"))
    sim.until(lambda: behind(sim) == ["2"])
    assert sim.wait(REMEDIES[remedy](sim, web("--v=1"))).error is None
    assert (ever_behind(sim), sim.backend.servers()) == ([["1"], ["2"], ["1"]], [old])


def test_a_version_that_has_proved_itself_is_the_way_back_while_its_old_copy_ends(sim):
    run(sim, web("--v=1"))
    sim.proxy.in_flight["web.1"] = 1
    second = sim.begin_reload(web("--v=2"))
    sim.until(lambda: behind(sim) == ["2"])
    assert sim.reload(web("--v=3", "--exit=1")).error and sim.wait(second).error is None
    assert (ever_behind(sim), len(numbers(sim))) == ([["1"], ["2"]], 2)


def test_a_third_version_takes_the_place_of_a_hung_one(sim):
    run(sim, web("--v=1"), virtual_gpus=2)
    sim.begin_reload(web("--v=2", HANGS))
    sim.sleep(10)
    assert sim.reload(web("--v=3")).error is None
    assert ever_behind(sim) == [["1"], ["3"]]


def test_an_edit_that_needs_no_restart_keeps_the_new_copy_loading(sim):
    run(sim, web("--v=1"))
    first = sim.begin_reload(web("--v=2", start_timeout="20s"))
    sim.sleep(10)
    assert (sim.reload(web("--v=2", start_timeout="60s")).error, sim.wait(first).error) == (
        None,
        None,
    )
    assert (len(sim.groups("web")), running(sim, "web")) == (2, ["2"])


def test_a_reload_that_asks_for_nothing_new_tells_how_the_change_ends(sim):
    run(sim, web("--v=1"))
    sim.begin_reload(web("--v=2", "--exit=1"))
    sim.sleep(10)
    assert "web did not come up" in sim.reload().error
    assert len(sim.groups("web")) == 2


def test_there_must_be_a_change_to_abort(sim):
    run(sim, web("--v=1"))
    with pytest.raises(Refused, match="no change of web is under way"):
        sim.wait(sim.begin_abort("web"))


def test_an_abort_takes_back_the_slots_that_swap_gpus_with_it(sim):
    run(sim, web("--v=1", gpus=[0]) | api("--v=1", gpus=[1]))
    sim.begin_reload(web("--v=2", HANGS, gpus=[1]) | api("--v=2", gpus=[0]))
    sim.sleep(60)
    assert sim.wait(sim.begin_abort("web")).error is None
    assert (sim.gpus("web"), running(sim, "web"), running(sim, "api")) == ([0], ["1"], ["1"])


@pytest.mark.parametrize("front", [None, 9000])
@pytest.mark.parametrize("replicas", [None, 2])
@pytest.mark.parametrize("starts_at_once", [False, True])
def test_a_stop_promotes_no_unproven_version(sim, front, replicas, starts_at_once):
    run(sim, web("--v=1", replicas=replicas, front=front))
    name = next(iter(sim.states()))
    reload = sim.begin_reload(web("--v=2", replicas=replicas, front=front))
    sim.sleep(10)
    sim.act("stop", name, wait=not starts_at_once)
    sim.act("start", name)
    assert "stopped before it had proved itself" in sim.wait(reload).error
    assert [running(sim, name) for name in sim.states()] == [["1"]] * (replicas or 1)


def test_a_stop_ends_a_change_that_has_launched_nothing_yet(sim):
    run(sim, web("--v=1") | api("--v=1"), virtual_gpus=3)
    sim.begin_reload(web("--v=2", HANGS) | api("--v=2"))
    sim.sleep(10)
    sim.act("stop", "api")
    sim.act("start", "api")
    assert (running(sim, "api"), list(sim.node.plan.goals)) == (["1"], ["web"])


def test_a_reload_that_read_the_file_slowly_does_not_undo_a_later_rollback(sim):
    run(sim, web("--v=1") | api("--v=1"))
    sim.reload(web("--v=2") | api("--v=1"))
    preflight = sim.backend.preflight

    async def slow(blueprint, freed=()):
        await asyncio.sleep(4 if blueprint.name == "api" else 0)
        return await preflight(blueprint, freed)

    sim.backend.preflight = slow
    reload = sim.begin_reload(web("--v=2") | api("--v=2"))
    sim.sleep(1)
    assert (sim.rollback("web").error, sim.wait(reload).error) == (None, None)
    assert (running(sim, "web"), running(sim, "api")) == (["1"], ["2"])
    assert "rolled back" in sim.shown("web")["drift"]


OTHERS = {
    "reload": lambda sim: sim.begin_reload(sim.slots | api("--v=3")),
    "rollout": lambda sim: sim.begin_reload(sim.slots | api("--v=3"), only="api"),
    "rollback": lambda sim: sim.begin_rollback("api"),
    "drain": lambda sim: sim.begin_cordon(sim.gpus("api")[0], drain=True),
    "a new slot": lambda sim: sim.begin_reload(sim.slots | web("--v=1", name="new", front=9002)),
}


@pytest.mark.parametrize("command", OTHERS)
def test_a_hung_change_delays_no_command_for_another_slot(sim, command):
    run(sim, web("--v=1") | api("--v=1"))
    sim.reload(web("--v=1") | api("--v=2"))
    hung = sim.begin_reload(web("--v=2", HANGS) | api("--v=2"))
    sim.sleep(10)
    _, seconds = timed(sim, OTHERS[command](sim))
    assert 30 < seconds < 35 and all(ever_behind(sim, 9001))
    assert (hung.done(), running(sim, "web")) == (False, ["1", "2"])


def test_a_hung_change_does_not_keep_its_own_old_server_on_a_drained_gpu(sim):
    run(sim, web("--v=1"))
    sim.begin_reload(web("--v=2", HANGS))
    sim.sleep(10)
    (_, results), seconds = timed(sim, sim.begin_cordon(0, drain=True))
    assert ([one.ok for one in results], seconds < 35, sim.gpus("web")) == ([True], True, [2])
    assert sim.wait(sim.begin_abort("web")).error is None
    assert (ever_behind(sim), sim.gpus("web"), len(sim.groups("web"))) == ([["1"]], [2], 3)


def test_a_slot_that_loses_its_gpu_gets_the_spare_that_a_hung_change_has(sim):
    run(sim, web("--v=1") | {"other": slot()}, virtual_gpus=3)
    hung = sim.begin_reload(sim.slots | web("--v=2", HANGS))
    sim.sleep(10)
    (_, results), seconds = timed(sim, sim.begin_cordon(sim.gpus("other")[0], drain=True))
    assert ([one.state for one in results], seconds < 5) == (["ready"], True)
    assert "other needed its GPU" in sim.wait(hung).error and ever_behind(sim) == [["1"]]


def test_a_request_gets_back_the_gpu_that_a_hung_change_has_borrowed(sim):
    sleeper = on_demand("a", front={"port": 9005, "hold": "60s"})
    begin(sim, sleeper | web("--v=1"), 2)
    sim.until(lambda: behind(sim))
    hung = sim.begin_reload(sleeper | web("--v=2", HANGS))
    sim.sleep(10)
    assert served(sim, "a") < 40
    assert "a needed its GPU" in sim.wait(hung).error and len(sim.groups("web")) == 2


def test_two_sets_that_one_reload_changes_share_one_spare_gpu(sim):
    run(sim, web("--v=1") | api("--v=1"), virtual_gpus=3)
    assert sim.reload(web("--v=2") | api("--v=2")).error is None
    assert ever_behind(sim) == ever_behind(sim, 9001) == [["1"], ["2"]]


@pytest.mark.parametrize("moment", ["while it is planned", "between two replicas"])
def test_a_hung_mount_delays_no_wake_and_costs_no_server(sim, moment):
    def slots(version):
        return on_demand("a", gpus=[7], front=9005) | web(version, replicas=2)

    begin(sim, slots("--v=1"), 8)
    sim.patience = 400
    sim.sleep(40)
    reload = sim.begin_reload(slots("--v=2"))
    if moment == "between two replicas":
        sim.sleep(10)
    hang_preflight(sim, "web")
    sim.sleep(40)
    assert served(sim, "a") < 4.5
    try:
        assert "is a mount hung?" in sim.wait(reload).error
    except Refused as refusal:
        assert "is a mount hung?" in str(refusal)
    assert len(behind(sim)) == 2 and len(sim.groups("web-2")) == 1


@pytest.mark.parametrize("only", [None, "api"])
def test_a_hung_mount_delays_no_edit_of_another_slot(sim, monkeypatch, only):
    run(sim, web("--v=1") | api("--v=1"))
    mount, take_survey, waits = threading.Event(), build.take_survey, []

    def hanging(settings, *more, **named):
        if settings.name == "web":
            sim.loop.hang_until(mount)
        return take_survey(settings, *more, **named)

    use_threads(monkeypatch)
    monkeypatch.setattr(build, "take_survey", hanging)
    monkeypatch.setattr(build, "_SLOW_SURVEY", 0.01)
    result = build.Call.result
    monkeypatch.setattr(
        build.Call, "result", lambda call, limit: waits.append(limit) or result(call, limit)
    )
    try:
        assert sim.reload(web("--v=1") | api("--v=2"), only).error is None
    finally:
        mount.set()
    assert (waits[0], running(sim, "api"), running(sim, "web")) == (0.01, ["2"], ["1"])


@pytest.mark.parametrize("flaws", [(), ("--exit=1",)])
def test_a_reload_that_a_later_one_overtakes_still_awaits_its_edit(sim, flaws):
    run(sim, web("--v=1"))
    preflight, delays = sim.backend.preflight, [4]

    async def slow_once(blueprint, freed=()):
        await asyncio.sleep(delays.pop() if delays else 0)
        return await preflight(blueprint, freed)

    sim.backend.preflight = slow_once
    earlier = sim.begin_reload(web("--v=2", *flaws))
    sim.sleep(1)
    sim.begin_reload()
    report = sim.wait(earlier)
    assert [change.kind for change in report.proposal.changes] == ["restarted"]
    assert (bool(report.error), running(sim, "web")) == (bool(flaws), ["1" if flaws else "2"])


@pytest.mark.parametrize("apply", ["reload", "boot"])
@pytest.mark.parametrize(("before", "after"), [(None, 2), (2, 3), (2, None)])
def test_a_set_that_is_stopped_stays_so_with_other_replicas(sim, apply, before, after):
    run(sim, web(replicas=before))
    sim.act("stop", "web")
    if apply == "reload":
        assert sim.reload(web(replicas=after)).error is None
    sim.write(web(replicas=after))
    for _ in range(2):
        sim.sleep(60)
        assert set(sim.states().values()) == {"stopped"}
        sim.reboot()
    assert len(sim.states()) == (after or 1)
    sim.act("start", "web")
    assert set(sim.states().values()) == {"ready"}


@pytest.mark.parametrize("apply", ["reload", "boot"])
@pytest.mark.parametrize("replicas", [None, 2])
@pytest.mark.parametrize("more", [{}, {"front": None}, {"on_demand": {}}], ids=str)
def test_a_set_that_is_stopped_stays_so_under_a_new_name(sim, apply, replicas, more):
    run(sim, web(replicas=replicas))
    assert sim.reload(web(replicas=replicas, **more)).error is None
    sim.act("stop", "web")
    renamed = web(name="chat", replicas=replicas, **more)
    if apply == "reload":
        assert sim.reload(renamed).error is None
    sim.write(renamed)
    for _ in range(2):
        sim.sleep(60)
        assert set(sim.states().values()) == {"stopped"}
        sim.reboot()
    sim.sleep(60)
    assert {name[:4] for name in sim.states()} == {"chat"}
    sim.act("start", "chat")
    assert set(sim.states().values()) <= {"ready", "sleeping"}


@pytest.mark.parametrize("stays", [False, True], ids=["another version", "a twin"])
def test_a_slot_that_is_no_mere_rename_of_a_stopped_one_starts(sim, stays):
    run(sim, web(front=None))
    sim.act("stop", "web")
    twins = web(front=None) | web(name="chat", front=None)
    assert sim.reload(twins if stays else web("--v=2", name="chat", front=None)).error is None
    assert sim.state("chat") == "ready"


def test_a_new_replica_starts_if_only_a_part_of_its_set_is_stopped(sim):
    run(sim, web(replicas=2) | web(name="other-1", front=9001))
    sim.act("stop", "web-1", "other-1")
    others = web(name="other-1", front=9001) | web(name="other", front=9002)
    assert sim.reload(web(replicas=3) | others).error is None
    assert (sim.state("web-3"), sim.state("other")) == ("ready", "ready")
