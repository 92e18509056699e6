"""A second copy that sleeps on a slot's own GPUs, in virtual time."""

import signal

import pytest

from tests.support.memory_llm import LlmGroup, llm
from tests.support.scenes import HANGS, PROBED, behind, by_hand, on_demand, run, timed, web
from trtllmd.gpu.inventory import GpuFault
from trtllmd.node.errors import Refused
from trtllmd.node.gpus.users import GpuUsers

GIB = 2**30
LOAD, QUIET = 30, 30
pytestmark = pytest.mark.usefixtures("driver")


def guarded(version=1, *flags, **settings):
    return web(f"--v={version}", *flags, standby=True, **settings)


def standby(sim, name="web"):
    shown = sim.shown(name)["standby"]
    return shown["state"], shown["reason"]


def until_standby(sim, name="web", state="ready"):
    def is_there():
        is_settled = state != "ready" or sim.state(name) == "ready"
        return is_settled and standby(sim, name)[0] == state

    return sim.until(is_there)


def until_loading(sim, name="web"):
    sim.until(lambda: sim.shown(name)["standby"]["pid"] and standby(sim, name)[0] == "loading")
    sim.sleep(1)


def begin(sim, slots=None, gpus=1):
    sim.patience = 5000
    run(sim, slots or guarded(), virtual_gpus=gpus)


def group_of(sim, pid):
    return next(group for group in sim.backend.groups if group.child.pid == pid)


def server(sim, name="web"):
    return group_of(sim, sim.shown(name)["pid"])


def sleeper(sim, name="web"):
    return group_of(sim, sim.shown(name)["standby"]["pid"])


def served(sim, name):
    """Sends a request, and returns how long it waited, to a tenth of a second."""
    began = sim.now
    sim.proxy.request(name)
    while not sim.proxy.routes[name].servers and sim.now - began < 100:
        sim.sleep(0.1)
    return sim.now - began


def crash(sim, name="web"):
    """Returns how long the front was without a server."""
    server(sim, name).exit(-signal.SIGKILL)
    sim.sleep(0.01)
    return served(sim, name)


def build(sim, name="web"):
    return sim.begin(sim.node.standbys.build(sim.node.slots.find([name]), 0, wait=True))


def keep_busy(sim, seconds, every=10):
    for _ in range(seconds // every):
        assert served(sim, "web") < 2
        sim.sleep(every)


@pytest.fixture
def ready(sim):
    begin(sim)
    until_standby(sim)


# Building


def test_a_slot_serves_first_and_gets_its_standby_after_a_quiet_spell(sim):
    begin(sim)
    first = server(sim)
    keep_busy(sim, 300)
    assert standby(sim) == ("missing", "it loads after 30s with no request")
    assert len(sim.groups("web")) == 1
    assert until_standby(sim) == pytest.approx(QUIET - 10 + LOAD, abs=3)
    assert server(sim) is first and not first.is_suspended and sleeper(sim).is_suspended
    shown = sim.shown("web")
    assert (shown["restarts"], shown["other_copies"]) == (0, [])
    assert shown["standby"]["held_bytes"] == 30 * GIB


def test_a_request_ends_the_attempt_and_attempts_back_off(sim):
    begin(sim)
    first, gaps = server(sim), []
    for _ in range(5):
        began = sim.now
        until_loading(sim)
        gaps.append(sim.now - began)
        assert served(sim, "web") < 1
        assert sim.backend.servers() == [first]
    assert gaps[1:] == pytest.approx([31, 31, 91, 211], abs=3)
    state, reason = standby(sim)
    assert state == "missing" and reason.startswith("a request needed the server; the next attempt")
    until_standby(sim)


def test_replicas_build_theirs_in_turn_under_load(sim):
    sim.backend.free_memory = lambda: 1000 * GIB
    sim.start(guarded(replicas=2), virtual_gpus=2)
    sim.proxy.in_flight["web-1.1"] = 1
    sim.until(lambda: sim.proxy.routes.get("web") and sim.proxy.routes["web"].servers)
    del sim.proxy.tables[:-1]
    sim.loop.call_later(100, sim.proxy.in_flight.clear)
    sim.sleep(90)
    assert not any(group.is_suspended for group in sim.groups("web-1"))
    keep_busy(sim, 100)
    assert [standby(sim, name)[0] for name in ("web-1", "web-2")] == ["ready", "ready"]
    assert all(table["web"].servers for _, table in sim.proxy.tables)


def test_an_endless_stream_keeps_no_replica_from_its_clients_or_its_standby(sim):
    sim.start(guarded(replicas=2), virtual_gpus=2)
    sim.proxy.in_flight["web-1.1"] = 1
    sim.sleep(700)
    assert behind(sim) == ["1", "1"] and standby(sim, "web-2")[0] == "ready"
    [result], seconds = timed(sim, build(sim, "web-1"))
    assert seconds < 65 and result.reason.endswith("its requests within stop_timeout")


def test_a_replica_that_stands_aside_comes_back_when_the_other_dies(sim):
    sim.start(guarded(replicas=2), virtual_gpus=2)
    until_loading(sim, "web-1")
    server(sim, "web-2").exit(1)
    sim.sleep(0.1)
    assert served(sim, "web") < 1


def test_an_operator_has_it_built_while_requests_wait(sim):
    begin(sim)
    building = build(sim)
    sim.sleep(2)
    assert served(sim, "web") == pytest.approx(LOAD - 2, abs=2)
    [result] = sim.wait(building)
    assert (result.ok, result.state, standby(sim)[0]) == (True, "ready", "ready")
    assert timed(sim, build(sim))[1] == 0


def test_the_command_waits_for_the_first_probe_of_a_slot_that_is_just_ready(sim, sizes):
    sim.start(vllm())
    sim.until_state("web", "ready")
    assert sim.node.slots["web"].active.proof.is_pending
    assert sim.wait(build(sim))[0].ok


def test_not_even_an_operators_build_lets_a_request_expire(sim):
    begin(sim, guarded(front={"port": 9000, "hold": "20s"}))
    building = build(sim)
    sim.sleep(2)
    assert served(sim, "web") < 17
    [result] = sim.wait(building)
    assert not result.ok and result.reason.endswith("waited for 15s; raise front.hold")


def test_the_command_says_why_it_cannot_build_one(sim):
    begin(sim, guarded() | web(name="plain", front=9001), gpus=2)
    with pytest.raises(Refused, match="plain is to have no standby"):
        sim.wait(build(sim, "plain"))
    sim.cordon(sim.gpus("web")[0])
    [result] = sim.wait(build(sim))
    assert not result.ok and "cordoned" in result.reason
    sim.act("stop", "web")
    with pytest.raises(Refused, match="web is stopped"):
        sim.wait(build(sim))


def test_the_command_does_not_wait_for_a_change_in_place(sim):
    begin(sim)
    sim.begin_reload(guarded(2, HANGS))
    sim.sleep(10)
    with pytest.raises(Refused, match="web is being changed"):
        sim.wait(build(sim))


def test_the_command_does_not_wait_for_a_standby_that_cannot_be_killed(sim, ready):
    stuck = sleeper(sim)
    stuck.unkillable = True
    stuck.exit(1)
    sim.sleep(2)
    [result] = sim.wait(build(sim))
    assert not result.ok and result.reason.endswith("can't be killed")


def test_a_server_that_cannot_sleep_serves_on(sim, driver):
    driver.add("take")
    begin(sim)
    sim.sleep(3600)
    assert len(sim.groups("web")) == 1 and behind(sim) == ["1"]
    assert standby(sim)[1].startswith("no checkpoint can be taken: no take; the next attempt")
    assert sum("could not stand aside" in event for event in sim.events()) < 10


def test_attempts_that_cost_the_server_back_off_across_its_restarts(sim, driver):
    driver.add("restore")
    begin(sim)
    sim.sleep(3600)
    assert len(sim.groups("web")) < 12 and behind(sim) == ["1"]
    assert standby(sim)[1].startswith("the last server ended while it was asleep; the next")
    driver.clear()
    sim.act("restart", "web")
    assert until_standby(sim) < QUIET + LOAD + 5


def test_a_standby_that_fails_its_load_costs_the_slot_nothing(sim):
    begin(sim)
    until_loading(sim)
    sleeper(sim).exit(1)
    sim.sleep(0.01)  # A request at the same instant could end the attempt first.
    assert served(sim, "web") < 1
    assert standby(sim)[1].startswith("the last one failed: ")
    assert sim.shown("web")["restarts"] == 0 and server(sim) is sim.groups("web")[0]


def test_a_standby_keeps_no_slot_from_its_turn_to_load(sim):
    sim.settings["max_parallel_starts"] = 1
    begin(sim, web(name="plain", front=9001) | guarded(), gpus=2)
    until_loading(sim)
    assert crash(sim, "plain") < LOAD + 3


# Taking over


def test_ten_crashes_in_a_row_each_cost_only_a_wake(sim, ready):
    for number in range(1, 11):
        heir = sleeper(sim)
        assert crash(sim) < 1 and server(sim) is heir
        shown = sim.shown("web")
        assert shown["restarts"] == number and shown["last_failure"]["signal"] == 9
        assert shown["last_failure"]["action"] == "its standby takes over"
        until_standby(sim)
    assert len(sim.backend.servers()) == 2


def test_a_hung_server_is_ended_before_its_standby_wakes(sim, ready):
    hung, heir = server(sim), sleeper(sim)
    hung.flags["infer"], hung.unkillable = 500, True
    sim.until_state("web", "waiting")
    assert heir.is_suspended
    hung.unkillable = False
    assert sim.until_state("web", "ready") < 2 and server(sim) is heir


def test_a_wake_that_fails_ends_in_a_cold_start(sim, ready, driver):
    driver.add("restore")
    assert crash(sim) == pytest.approx(LOAD, abs=2)
    assert len(sim.backend.servers()) == 1 and sim.shown("web")["restarts"] == 1


def test_a_standby_that_still_loads_takes_over_from_a_server_that_died_asleep(sim):
    begin(sim)
    until_loading(sim)
    sim.sleep(20)
    assert crash(sim) < LOAD - 15 and len(sim.groups("web")) == 2


# How long it lasts


def test_one_that_dies_asleep_is_replaced(sim, ready):
    first = server(sim)
    sleeper(sim).exit(-signal.SIGKILL)
    until_standby(sim, state="missing")
    until_standby(sim)
    assert server(sim) is first and sim.shown("web")["restarts"] == 0


@pytest.mark.parametrize("verb", ["stop", "restart"])
def test_it_goes_with_a_stop_or_a_restart(sim, ready, verb):
    before = sim.backend.servers()
    assert sim.act(verb, "web")[0].ok
    assert not any(group.running for group in before)


def test_it_goes_with_a_server_that_has_finished(sim):
    begin(sim, guarded(restart="on-failure"))
    until_standby(sim)
    server(sim).exit(0)
    sim.sleep(1)
    assert (sim.state("web"), sim.backend.servers()) == ("stopped", [])


def test_it_goes_with_its_slot(sim, ready):
    assert sim.reload(web(name="other", front=9001)).error is None
    assert not any(group.running for group in sim.groups("web"))


def test_it_is_turned_on_and_off_without_a_restart(sim):
    begin(sim, web("--v=1"))
    assert sim.shown("web")["standby"] is None
    assert [change.kind for change in sim.reload(guarded()).proposal.changes] == ["updated"]
    until_loading(sim)
    sim.reload(web("--v=1"))
    assert served(sim, "web") < 1 and sim.backend.servers() == sim.groups("web")[:1]


def test_it_takes_the_settings_that_need_no_restart(sim, ready):
    heir = sleeper(sim)
    sim.reload(guarded(stop_timeout="7s"))
    crash(sim)
    assert server(sim) is heir and sim.node.slots["web"].current.settings.stop_timeout == 7


def test_it_leaves_a_cordoned_card_and_follows_its_slot(sim):
    begin(sim, gpus=2)
    until_standby(sim)
    first, [card] = server(sim), sim.gpus("web")
    sim.cordon(card)
    sim.sleep(100)
    assert sim.backend.servers() == [first] and "cordoned" in standby(sim)[1]
    sim.cordon(card, drain=True)
    until_standby(sim)
    assert {g.spec.resources.assignment.gpus[0].index for g in sim.backend.servers()} == {1 - card}


def test_a_drain_during_a_build_moves_the_server_without_a_gap(sim):
    begin(sim, gpus=2)
    until_loading(sim)
    draining = sim.begin_cordon(sim.gpus("web")[0], drain=True)
    assert served(sim, "web") < 1
    del sim.proxy.tables[:-1]
    sim.wait(draining)
    assert all(table["web"].servers for _, table in sim.proxy.tables)


@pytest.mark.parametrize("until", [until_standby, until_loading])
def test_nothing_wakes_on_a_card_with_a_fault(sim, until):
    begin(sim, gpus=2)
    until(sim)
    before, [gpu] = sim.backend.servers(), sim.shown("web")["gpus"]
    sim.loop.call_soon(sim.node.gpus._on_fault, GpuFault(kind="xid", uuid=gpu["uuid"], xid=79))
    sim.sleep(1)
    assert not any(group.running for group in before)
    assert served(sim, "web") < LOAD + 2 and sim.gpus("web") != [gpu["index"]]
    [failure] = sim.node.slots["web"].history.stored.failures
    assert "XID 79" in failure.cause and "serves on" not in failure.action


def test_it_gives_way_before_other_sleepers_when_the_host_is_short(sim):
    sim.start(guarded() | on_demand("b", sleep="checkpoint"), virtual_gpus=2)
    until_standby(sim)
    served(sim, "b")
    by_hand(sim, "b", False)
    heir, free = sleeper(sim), sim.backend.free_memory
    sim.backend.free_memory = lambda: free() - 28 * GIB
    sim.sleep(3600)
    assert not heir.running and sim.group("b").running and behind(sim) == ["1"]
    assert "too little memory" in standby(sim)[1] and len(sim.groups("web")) == 2


@pytest.mark.parametrize("crashes", [0, 1])
def test_it_outlasts_the_daemon(sim, ready, crashes):
    for _ in range(crashes):
        crash(sim)
        until_standby(sim)
    heir = sleeper(sim)
    sim.respawn()
    sim.sleep(100)
    assert standby(sim)[0] == "ready"
    server(sim).exit(1)
    sim.respawn(after=5)
    sim.sleep(0.1)
    assert served(sim, "web") < 1 and server(sim) is heir


@pytest.mark.parametrize("delay", [0, 0.05, 0.15, 0.3, 15, 30.2, 30.5])
def test_a_daemon_that_dies_during_a_build_costs_no_server(sim, delay):
    sim.disk_seconds = 0.1
    begin(sim)
    first = server(sim)
    until_standby(sim, state="loading")
    sim.sleep(delay)
    sim.respawn()
    assert served(sim, "web") < 2 and server(sim) is first
    until_standby(sim)
    assert len(sim.backend.servers()) == 2


def test_with_its_standby_ready_the_fronts_are_not_polled(sim, ready, monkeypatch):
    sim.sleep(5)
    monkeypatch.setattr(sim.proxy, "counts", lambda: pytest.fail("it was polled"))
    sim.sleep(100)


# Changes


def test_a_good_change_in_place_leaves_only_the_new_version(sim, ready):
    assert "the old server sleeps until" in sim.dry_run(guarded(2)).effects["web"]
    old, changing = server(sim), sim.begin_reload(guarded(2))
    sim.sleep(10)
    assert old.is_suspended and standby(sim)[0] == "ready"
    assert sim.wait(changing).error is None
    assert [group.flags["v"] for group in sim.backend.servers()] == ["2"] == behind(sim)
    until_standby(sim)
    assert sleeper(sim).flags["v"] == "2"


@pytest.mark.parametrize(("flaw", "to_find"), [("--exit=1", 0), ("--infer=500", 15)])
@pytest.mark.parametrize("until", [until_standby, until_loading])
def test_a_bad_change_costs_its_own_load_and_a_wake(sim, until, flaw, to_find):
    begin(sim)
    until(sim)
    old, had_standby = server(sim), standby(sim)[0] == "ready"
    report, seconds = timed(sim, sim.begin_reload(guarded(2, flaw)))
    assert "The last good version was never stopped" in report.error
    assert seconds < LOAD + to_find + 4 and server(sim) is old and served(sim, "web") < 1
    assert (standby(sim)[0] == "ready") == had_standby


def test_a_change_that_hangs_can_be_aborted_by_the_next_daemon(sim, ready):
    old = server(sim)
    sim.begin_reload(guarded(2, HANGS))
    sim.sleep(10)
    sim.respawn()
    sim.sleep(10)
    assert len(sim.backend.servers()) == 3 and old.is_suspended
    assert timed(sim, sim.begin_abort("web"))[1] < 3
    assert server(sim) is old and standby(sim)[0] == "ready"


def test_the_standby_is_the_way_back_if_the_old_server_dies_asleep(sim, ready):
    heir, changing = sleeper(sim), sim.begin_reload(guarded(2, "--exit=1"))
    sim.sleep(10)
    server(sim).exit(1)
    report, seconds = timed(sim, changing)
    assert report.error and seconds < LOAD - 5 and server(sim) is heir


def test_with_no_standby_the_new_version_goes_on_if_the_old_server_dies_asleep(sim):
    begin(sim)
    changing = sim.begin_reload(guarded(2))
    sim.sleep(10)
    server(sim).exit(1)
    report, seconds = timed(sim, changing)
    assert report.error is None and seconds < LOAD - 5


@pytest.mark.parametrize("hindrance", ["take", "stream"])
def test_a_server_that_cannot_stand_aside_is_replaced_like_any_other(sim, ready, driver, hindrance):
    driver.add(hindrance)
    sim.proxy.in_flight["web.1"] = int(hindrance == "stream")
    assert sim.reload(guarded(2)).error is None
    assert [group.flags["v"] for group in sim.backend.servers()] == ["2"]


def test_a_pause_does_not_cost_the_old_version_its_place_beside_the_new(sim, ready):
    old = server(sim)
    sim.proxy.in_flight["web.1"] = 1
    changing = sim.begin_reload(guarded(2))
    sim.sleep(5)
    sim.loop.pause(1000)
    sim.sleep(2)
    sim.proxy.in_flight.clear()
    sim.sleep(LOAD / 2)
    assert old.running and old.is_suspended
    assert sim.wait(changing).error is None


def test_wait_and_start_do_not_take_a_change_in_place_for_a_slot_that_is_up(sim, ready):
    sim.begin_reload(guarded(2))
    sim.sleep(10)
    starting, slots = sim.begin_act("start", "web"), sim.node.slots.find(["web"])
    assert not sim.wait(sim.node.commands.wait(slots, 5))[0].ok and not starting.done()
    [waited], [started] = sim.wait(sim.node.commands.wait(slots, None)), sim.wait(starting)
    assert waited.ok and started.ok and behind(sim) == ["2"]


def test_a_forced_rollout_leaves_no_standby_from_before(sim, ready):
    before = sim.backend.servers()
    forcing = sim.begin(sim.node.reloader.reload(0, only="web", force=True, wait=True))
    assert sim.wait(forcing).error is None
    assert not any(group.running for group in before)


def test_with_a_spare_gpu_the_new_version_starts_beside_and_the_old_standby_goes(sim):
    begin(sim, gpus=2)
    until_loading(sim)
    changing = sim.begin_reload(guarded(2))
    assert served(sim, "web") < 1
    del sim.proxy.tables[:-1]
    assert sim.wait(changing).error is None
    assert all(table["web"].servers for _, table in sim.proxy.tables)
    assert [group.flags["v"] for group in sim.backend.servers()] == ["2"]


# Servers that sleep by themselves


def vllm(*flags, name="web", **settings):
    usual = {"front": 9000, "standby": True}
    return {name: llm("vllm", "--load=30", "--page=vllm", *flags, **usual | settings)}


@pytest.fixture
def sizes(sim, faults, monkeypatch):
    """The driver tells what each server has, and the host has room for all."""

    def use_of(_, launch):
        return dict.fromkeys(launch.assignment.gpu_ids, launch.group.size)

    monkeypatch.setattr(GpuUsers, "use_of", use_of)
    sim.backend.free_memory = lambda: 1000 * GIB
    return faults


def test_a_server_that_fills_its_card_leaves_the_serving_to_the_newer_copy(sim, sizes):
    begin(sim, vllm("--fills"))
    first = server(sim)
    assert "--gpu-memory-utilization" not in first.spec.argv
    until_standby(sim)
    assert sleeper(sim) is first and (first.awake, server(sim).awake) == (80 * GIB, 78 * GIB)
    assert sim.shown("web")["restarts"] == 0
    sim.respawn()
    sim.sleep(5)
    assert crash(sim) < 2 and server(sim) is first


def test_a_newer_copy_that_has_begun_to_serve_outlasts_a_daemon_that_never_stored_that(sim, sizes):
    sim.disk_seconds = 0.2
    begin(sim, vllm("--fills"))
    first = server(sim)
    until_loading(sim)
    newer, promote = sleeper(sim), sim.node.slots["web"].promote

    def promote_unrecorded(*arguments, **options):
        sim.node.running.save = sim.node.durable.save = lambda *_, **__: None
        promote(*arguments, **options)

    sim.node.slots["web"].promote = promote_unrecorded
    sim.until(lambda: server(sim) is newer)
    sim.sleep(1)
    sim.proxy.request("web")
    sim.respawn()
    sim.sleep(5)
    assert (server(sim), sleeper(sim)) == (newer, first)


@pytest.mark.parametrize("fault", ["errs", "hangs"])
def test_a_server_that_fails_its_own_sleep_serves_on(sim, sizes, fault):
    sizes["/sleep"] = fault
    begin(sim, vllm())
    first = server(sim)
    until_standby(sim)
    assert server(sim) is first and len(sim.groups("web")) == 2


def test_a_request_does_not_wait_for_the_sleeps_of_other_slots(sim, sizes):
    slots = {f"s{n}": vllm(front=9000 + n)["web"] for n in range(6)}
    begin(sim, slots, gpus=6)
    sim.until(lambda: standby(sim, "s5")[0] == "loading")
    assert served(sim, "s5") < 2
    sim.until(lambda: all(standby(sim, name)[0] == "ready" for name in slots))


def test_a_standby_is_not_loaded_from_files_that_have_changed(sim, sizes, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("one")
    begin(sim, vllm("--chat-template", str(template)))
    template.write_text("another")
    sim.sleep(100)
    assert len(sim.groups("web")) == 1 and served(sim, "web") < 2
    assert standby(sim)[1].startswith("its files have changed")


def test_a_dead_engine_is_not_left_to_end_its_server(sim, sizes):
    begin(sim, vllm())
    first = server(sim)
    engine, helper = first.fork("VLLM::EngineCor"), first.fork("helper")
    until_standby(sim)
    first.end(helper, signal.SIGKILL)
    sim.sleep(10)
    assert server(sim) is first
    first.dead_engine = True
    first.end(engine, signal.SIGKILL)
    assert sim.until(lambda: not first.running) < 0.1 and served(sim, "web") < 2
    assert sim.shown("web")["last_failure"]["cause"].startswith("a worker died of SIGKILL")


def test_a_standby_whose_engine_dies_is_replaced(sim, sizes):
    begin(sim, vllm())
    until_loading(sim)
    heir = sleeper(sim)
    engine = heir.fork("VLLM::EngineCor")
    until_standby(sim)
    heir.dead_engine = True
    heir.end(engine, signal.SIGKILL)
    sim.sleep(1)
    assert not heir.running and standby(sim)[1].startswith("the last one failed: a worker died")


def test_on_a_shared_card_there_are_only_as_many_standbys_as_fit(sim, sizes):
    begin(sim, vllm(gpu_memory="39GiB") | vllm(name="other", front=9001, gpu_memory="38GiB"))
    sim.sleep(3600)
    (lacking, reason), (other, _) = sorted(standby(sim, name) for name in ("web", "other"))
    assert (lacking, other) == ("missing", "ready") and reason.endswith("lower gpu_memory")
    assert len(sim.backend.groups) == 3


def test_two_standbys_that_are_asked_for_on_one_card_are_built_in_turn(sim, sizes):
    slots = vllm(gpu_memory="40GiB") | vllm(name="other", front=9001, gpu_memory="20GiB")
    sim.run(slots, virtual_gpus=1)
    results = sim.wait(sim.node.standbys.build(list(sim.node.slots), 0, wait=True))
    assert [one.ok for one in results] == [True, True] and len(sim.backend.groups) == 4


def test_a_standby_gives_way_to_a_request_for_a_neighbour(sim, sizes):
    guest = llm("vllm", "--load=5", front=9001, on_demand=True, gpu_memory="40GiB")
    sim.start(vllm(gpu_memory="40GiB") | {"guest": guest}, virtual_gpus=1)
    for until in (until_loading, until_standby):
        until(sim)
        first = server(sim)
        assert served(sim, "guest") < 10
        sim.sleep(5)
        assert (server(sim), sim.state("web"), standby(sim)[0]) == (first, "ready", "missing")


def test_a_standby_that_is_traded_for_sleep_is_named_as_the_cause_of_the_restart(sim):
    sim.backend.new_group = LlmGroup
    sim.run({"a": llm("vllm", front=9000, standby=True)})
    report = sim.dry_run({"a": llm("vllm", front=9000, on_demand={"sleep": "server"})})
    [change] = report.proposal.changes
    assert (change.kind, change.keys) == ("restarted", ("on_demand", "standby"))


def test_a_takeover_does_not_cut_short_the_way_back_from_an_edited_probe(sim):
    begin(sim, guarded(1, "--lag=2"))
    until_standby(sim)
    assert sim.reload(guarded(1, "--lag=2", health=PROBED | {"timeout": "1s"})).error is None
    assert crash(sim) < 5
    sim.sleep(10)
    assert "web failed before its edited probe or start_timeout" in sim.shown("web")["drift"]
    assert not sim.node.slots["web"].blueprint.settings.health.timeout_is_set
    launches = len(sim.groups("web"))
    sim.reboot()
    sim.until_ready()
    assert len(sim.groups("web")) == launches + 1
