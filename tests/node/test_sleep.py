"""On-demand slots, on a virtual clock. tests/daemon/test_sleep.py has the driver's side."""

import pytest

from tests.support.scenes import begin, by_hand, on_demand, served, web
from tests.support.simulation import slot
from trtllmd.common.errors import ConfigError
from trtllmd.node.errors import Refused

GIB = 2**30


def awake(sim):
    return "".join(name for name, state in sim.states().items() if state != "sleeping")


def test_it_holds_nothing_until_it_is_asked_and_sleeps_when_clients_stop(sim):
    begin(sim, on_demand("a"), 1)
    assert (sim.state("a"), sim.gpus("a"), sim.backend.groups) == ("sleeping", [], [])
    assert sim.wait(sim.node.commands.wait(list(sim.node.slots), None))[0].ok
    assert 3 <= served(sim, "a") < 4.5
    sim.sleep(30)
    served(sim, "a")
    assert 40 <= sim.until_state("a", "sleeping") < 43  # its probes went on all the while
    assert sim.shown("a")["on_demand"]["wakes"] == {"cold": 1, "checkpoint": 0}
    assert (sim.shown("a")["restarts"], sim.backend.servers()) == (0, [])


@pytest.mark.parametrize(
    ("slots", "error"),
    [
        (on_demand("a", gpus=3) | {"on": slot(gpus=2)}, "needs 3 GPUs and there are only 2 left"),
        (on_demand("a", gpus=[0]) | {"on": slot(gpus=[0])}, "GPU 0 already belongs to on"),
        (on_demand("a", gpus=2, sleep="checkpoint"), "can't checkpoint a slot with 2 GPUs"),
        ({"a": slot(on_demand=True)}, "only a slot that has a front"),
    ],
)
def test_what_could_never_wake_is_refused(sim, slots, error):
    with pytest.raises(ConfigError, match=error):
        begin(sim, slots, 4)


def test_a_count_leaves_the_gpus_that_on_demand_slots_name(sim):
    begin(sim, on_demand("ab", gpus=[0]) | {"on": slot()}, 2)
    assert sim.gpus("on") == [1]


def test_the_longest_idle_makes_room_and_never_an_always_on_slot(sim):
    begin(sim, on_demand("abc") | {"on": slot()}, 3)
    for name in "aba":
        served(sim, name)
        sim.sleep(11)
    served(sim, "c")
    assert (awake(sim), len(sim.groups("on"))) == ("acon", 1)
    assert sim.shown("b")["reason"] == "it made room for c"
    assert {change.kind for change in sim.reload().proposal.changes} == {"untouched"}


def test_an_idle_slot_makes_room_before_its_turn_is_over(sim):
    begin(sim, on_demand("ab", on_demand=True), 1)
    served(sim, "a")
    assert 10 <= served(sim, "b") < 16
    sim.sleep(12)
    assert served(sim, "a") < 5


def test_a_client_that_pauses_between_requests_keeps_the_slots_turn(sim):
    begin(sim, on_demand("ab", on_demand=True), 1)
    served(sim, "a")
    sim.proxy.request("b")
    for _ in range(7):
        sim.sleep(8)
        assert (awake(sim), served(sim, "a") < 1.5) == ("a", True)
    assert sim.until(lambda: sim.proxy.routes["b"].servers) < 9


@pytest.mark.parametrize("idle", [3, 30])
def test_an_idle_time_under_min_awake_is_kept(sim, idle):
    begin(sim, on_demand("a", on_demand={"idle": idle}), 1)
    served(sim, "a")
    assert idle - 1 <= sim.until_state("a", "sleeping") < idle + 3


def test_busy_slots_take_turns_and_no_request_is_cut(sim):
    begin(sim, on_demand("ab", stop_timeout="2s"), 1)
    served(sim, "a")
    sim.proxy.in_flight["a.1"] = 1
    sim.proxy.request("b")
    sim.sleep(5)
    assert sim.shown("b")["reason"] == "a request waits for a to have had its turn"
    sim.sleep(25)
    assert sim.shown("b")["reason"] == "a request waits for a to make room"
    assert (sim.proxy.routes["a"].servers, sim.group("a").signals) == ((), [])
    sim.proxy.request("a")
    sim.proxy.in_flight.clear()
    assert sim.until(lambda: sim.proxy.routes["b"].servers) < 5
    assert 13 <= sim.until(lambda: sim.proxy.routes["a"].servers) < 16


def test_a_pause_is_not_counted_against_a_sleeper_that_must_give_back_its_gpu(sim):
    begin(sim, {"owner": slot(gpus=1)} | on_demand("ab", stop_timeout="20s"), 2)
    sim.act("stop", "owner")
    for name in "ab":
        served(sim, name)
        sim.proxy.in_flight[f"{name}.1"] = 1
    sim.begin_act("start", "owner")
    sim.sleep(5)
    sim.loop.pause(1000)
    assert 13 < sim.until(lambda: {sim.state("a"), sim.state("b")} != {"ready"}) <= 15


def test_a_slot_whose_rival_has_given_up_serves_on(sim):
    begin(sim, on_demand("ab"), 1)
    served(sim, "a")
    sim.proxy.in_flight["a.1"] = 1
    sim.proxy.request("b")
    sim.until(lambda: not sim.proxy.routes["a"].servers)
    sim.proxy.waiting.clear()
    assert served(sim, "a") < 1.5 and len(sim.groups("a")) == 1


def test_by_hand_and_with_the_other_commands(sim):
    begin(sim, on_demand("ab") | {"on": slot()}, 2)
    assert (by_hand(sim, "a", True).state, by_hand(sim, "b", True).state) == ("ready", "ready")
    assert (by_hand(sim, "b", False).state, awake(sim)) == ("sleeping", "on")
    with pytest.raises(Refused, match="not on demand"):
        by_hand(sim, "on", False)
    sim.act("stop", "a")
    with pytest.raises(Refused, match="trtllmctl start a"):
        by_hand(sim, "a", True)
    assert [(one.ok, one.state) for one in sim.act("start", "a")] == [(True, "sleeping")]


def test_a_slot_that_fails_gives_its_gpu_back(sim):
    begin(
        sim,
        on_demand("a", "--exit=1", restart={"max_failures": 2, "retry_after": 20}) | on_demand("b"),
        1,
    )
    sim.proxy.request("a")
    sim.sleep(1)
    assert served(sim, "b") < 15 and not sim.proxy.routes["a"].holds
    sim.until_state("a", "sleeping")


def test_a_reload_turns_it_on_and_off_and_spares_one_that_is_awake(sim):
    begin(sim, on_demand("a", on_demand=None), 2)
    sim.until_ready()
    assert sim.reload(on_demand("a") | {"on": slot()}).error is None
    assert (len(sim.groups("a")), sim.gpus("on")) == (1, [1])
    sim.until_state("a", "sleeping")
    sim.reload(on_demand("a", "--v=2") | {"on": slot()})
    sim.until(lambda: not sim.node.plan.goals and sim.state("a") == "sleeping")
    sim.reload(on_demand("a", "--v=2", on_demand=False) | {"on": slot()})
    sim.until_state("a", "ready")
    assert sim.group("a").flags["v"] == "2"


def test_a_rollout_of_one_that_is_awake_uses_a_sleepers_gpu(sim):
    begin(sim, on_demand("abc"), 2)
    served(sim, "a")
    served(sim, "b")
    by_hand(sim, "b", False)
    sim.proxy.tables[:] = sim.proxy.tables[-1:]
    assert sim.reload(on_demand("abc", "--v=2")).error is None
    assert all(table["a"].servers for _, table in sim.proxy.tables)
    sim.until(lambda: not sim.node.plan.goals and awake(sim) == "a")


def test_a_drained_gpu_sends_a_slot_to_take_its_turn_elsewhere(sim):
    begin(sim, on_demand("ab"), 2)
    served(sim, "a")
    served(sim, "b")
    [gpu] = sim.gpus("a")
    sim.cordon(gpu, drain=True)
    sim.until(lambda: awake(sim) == "a" and sim.state("a") == "ready")
    assert sim.gpus("a") == [1 - gpu]


def test_replicas_wake_together_only_where_gpus_are_free(sim):
    begin(sim, on_demand("a", replicas=3) | on_demand("b"), 3)
    served(sim, "b")
    served(sim, "a")
    sim.sleep(15)
    assert awake(sim) == "a-1a-2b"


def test_a_checkpoint_is_never_restored_on_a_gpu_that_a_reload_gave_away(sim, driver):
    sleeper = on_demand("a", sleep="checkpoint")
    begin(sim, sleeper, 2)
    served(sim, "a")
    [home] = sim.gpus("a")
    by_hand(sim, "a", False)
    sim.cordon(1 - home)
    assert sim.reload(sleeper | web(front=9005)).error is None
    sim.wait(sim.node.commands.uncordon(sim.node.gpus.find(str(1 - home)), 0))
    served(sim, "a")
    assert [gpu.index for gpu in sim.group("a").spec.resources.assignment.gpus] == [1 - home]
    assert sim.gpus("web") == [home]


def test_checkpoints_take_turns_with_the_same_processes(sim, driver):
    begin(sim, on_demand("ab", sleep="checkpoint"), 1)
    waits = []
    for name in "abab":
        waits.append(served(sim, name))
        sim.sleep(11)
    assert max(waits[2:]) < 2.5 < min(waits[:2]) and len(sim.backend.groups) == 2
    shown = sim.shown("a")
    assert (shown["state"], shown["on_demand"]["held_bytes"]) == ("sleeping", 30 * GIB)
    assert shown["on_demand"]["wakes"] == {"cold": 1, "checkpoint": 1}
    assert sim.act("stop", "a")[0].ok and not sim.group("a").running


@pytest.mark.parametrize("fault", ["take", "restore", "probe", "killed"])
def test_a_checkpoint_that_fails_costs_a_cold_start_and_is_told_once(sim, driver, fault):
    begin(sim, on_demand("a", sleep="checkpoint"), 1)
    driver.add(fault)
    for _ in range(3):
        assert served(sim, "a") < 8
        by_hand(sim, "a", False)
        sim.group("a").flags["infer"] = 500 if fault == "probe" else 200
        if fault == "killed":
            sim.group("a").exit(-9)
    assert len(sim.groups("a")) == 3
    assert sum(text.endswith("it starts cold") for text in sim.events("a")) == (fault != "killed")


def test_the_oldest_sleeper_goes_before_the_host_runs_short(sim, driver):
    begin(
        sim,
        on_demand("abc", sleep="checkpoint") | on_demand("d", sleep="checkpoint", memory_max="8G"),
        4,
    )
    for name in "dabc":
        served(sim, name)
        by_hand(sim, name, False)
    assert [sim.group(name).running for name in "abcd"] == [False, True, True, False]
    assert "memory_max" in sim.shown("d")["warnings"][0]
    sim.backend.free_memory = lambda: (1 if sim.group("b").running else 20) * GIB
    sim.sleep(10)
    assert [sim.group(name).running for name in "bc"] == [False, True] and awake(sim) == ""


@pytest.mark.parametrize(
    ("sleep", "phase"),
    [("stop", phase) for phase in ("CHECKING", "LOADING", "DRAINING")]
    + [("checkpoint", phase) for phase in ("SUSPENDING", "SUSPENDED", "WAKING")],
)
def test_a_daemon_may_die_at_any_step(sim, driver, sleep, phase):
    begin(sim, on_demand("ab", "--stop=1", sleep=sleep), 1)
    deaths = []

    def watch(_):
        if not deaths and any(one.phase.name == phase for one in sim.node.slots):
            deaths.append(sim.loop.call_soon(sim.loop.stop))

    sim.node.slots.watch(watch)
    for name in "abab":
        try:
            served(sim, name)
        except RuntimeError:
            sim.respawn(after=1)
            served(sim, name)
    assert deaths and awake(sim) == "b"
    assert [sim.shown(name)["restarts"] for name in "ab"] == [0, 0]
    assert len(sim.backend.groups) == (2 if sleep == "checkpoint" else 4)


@pytest.mark.parametrize("was_awake", [False, True])
def test_a_wake_by_hand_begins_the_idle_time_anew(sim, was_awake):
    begin(sim, on_demand("a"), 1)
    sim.sleep(100)
    if was_awake:
        served(sim, "a")
        sim.sleep(30)
    assert by_hand(sim, "a", True).state == "ready"
    assert 39 <= sim.until_state("a", "sleeping") < 43
