"""No answer is cut unless its GPUs are needed, and no client keeps a model from serving."""

import pytest

from tests.support.memory_llm import LlmGroup, llm
from tests.support.scenes import (
    PORTS,
    begin,
    behind,
    ever_behind,
    on_demand,
    run,
    running,
    served,
    timed,
    web,
)
from tests.support.simulation import slot

CHANGES = {
    "a new version": web("--v=2"),
    "a rename": web("--v=2", name="new"),
    "its removal": {},
    "fewer replicas": web("--v=1", replicas=1),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("new_daemon", [False, True])
def test_an_answer_finishes_however_long_it_takes(sim, change, new_daemon):
    run(sim, web("--v=1"))
    old = sim.group("web")
    sim.proxy.stall("web.1")
    report, seconds = timed(sim, sim.begin_reload(CHANGES[change]))
    [warning] = (one.warning for one in report.results if one.name == "web")
    assert (report.error, seconds < 95, "still finishing requests" in warning) == (None, True, True)
    if new_daemon:
        sim.respawn()
    sim.sleep(600)
    assert (old.running, old.signals, sim.proxy.in_flight) == (True, [], {"web.1": 1})
    shown = sim.shown("web")
    if shown["other_copy"]:
        assert shown["other_copy"]["reason"] == "it stops once it has finished 1 request"
    else:
        assert "stops once its requests have ended" in shown["warnings"][0]
    sim.proxy.in_flight.clear()
    assert sim.until(lambda: not old.running) < 3
    assert old.status().returncode == 0


def test_haproxy_outlasts_its_last_front_until_that_ones_requests_have_ended(sim):
    run(sim, web("--v=1"))
    sim.proxy.in_flight["web.1"] = 1
    sim.reload(web("--v=1", front=None))
    sim.sleep(600)
    assert (sim.proxy.routes, bool(sim.proxy.pid)) == ({}, True)
    sim.proxy.in_flight.clear()
    assert sim.until(lambda: not sim.proxy.pid) < 3


def test_a_second_change_need_not_wait_for_the_first_ones_old_copy(sim):
    run(sim, web("--v=1"))
    sim.proxy.in_flight["web.1"] = 1
    sim.reload(web("--v=2"))
    assert sim.reload(web("--v=3")).error is None
    assert (ever_behind(sim), running(sim, "web")) == ([["1"], ["2"], ["3"]], ["1", "3"])
    assert [copy["role"] for copy in sim.shown("web")["other_copies"]] == ["old"]


def test_an_old_copy_that_crashes_is_not_started_again(sim):
    run(sim, web("--v=1"))
    sim.proxy.in_flight["web.1"] = 1
    sim.reload(web("--v=2"))
    sim.sleep(700)
    sim.groups("web")[0].exit(1)
    sim.sleep(60)
    assert (len(sim.groups("web")), sim.shown("web")["other_copy"]) == (2, None)


def test_a_rollout_waits_for_an_answer_on_its_one_spare_but_not_for_a_silent_client(sim):
    run(sim, web("--v=1", replicas=2), virtual_gpus=3)
    sim.proxy.in_flight["web-1.1"] = 1
    sim.proxy.stall("web-1.1")
    reload = sim.begin_reload(web("--v=2", replicas=2))
    sim.sleep(300)
    assert (sim.proxy.in_flight, sim.groups("web-1")[0].signals) == ({"web-1.1": 1}, [])
    assert any("closed 1 connection" in event for event in sim.events("web-1"))
    sim.proxy.in_flight.clear()
    assert sim.wait(reload).error is None and min(map(len, ever_behind(sim))) == 2


@pytest.mark.parametrize(("gpus", "is_cut"), [(2, True), (3, False)])
def test_a_new_slot_takes_an_old_copys_gpu_only_if_there_is_no_other(sim, gpus, is_cut):
    run(sim, web("--v=1"), virtual_gpus=gpus)
    sim.proxy.in_flight["web.1"] = 1
    sim.reload(web("--v=2"))
    report, seconds = timed(sim, sim.begin_reload(web("--v=2") | {"new": slot()}))
    assert ([one.ok for one in report.results], seconds < 65) == ([True], True)
    assert running(sim, "web") == (["2"] if is_cut else ["1", "2"])


@pytest.mark.parametrize("move", ["a drain", "a drain with no front", "a new slot"])
@pytest.mark.parametrize("busy", "ab")
def test_an_idle_slot_makes_room_before_a_busy_one(sim, move, busy):
    main = web("--v=1", front=None if "no front" in move else 9005)
    slots = on_demand("ab", on_demand={"idle": "1h"}) | main
    begin(sim, slots, 3)
    sim.until_state("web", "ready")
    for name in "ab":
        served(sim, name)
    sim.proxy.in_flight[f"{busy}.1"] = 1
    sim.sleep(5)
    if move == "a new slot":
        assert sim.reload(slots | {"new": slot()}).error is None
    else:
        assert [one.ok for one in sim.cordon(sim.gpus("web")[0], drain=True)] == [True]
    sim.sleep(5)
    assert [name for name in "ab" if sim.state(name) == "ready"] == [busy]
    assert sim.group(busy).signals == []


def test_a_drained_server_serves_on_while_a_busy_slot_makes_room(sim):
    begin(sim, on_demand("a", front=9005) | web("--v=1"), 2)
    sim.patience = 400
    sim.until(lambda: behind(sim))
    served(sim, "a")
    del sim.proxy.tables[:-1]
    sim.proxy.in_flight["a.1"] = 1
    drain = sim.begin_cordon(sim.gpus("web")[0], drain=True)
    sim.sleep(200)
    assert sim.group("a").signals == []
    sim.proxy.in_flight.clear()
    assert [one.ok for one in sim.wait(drain)[1]] == [True] and all(ever_behind(sim))


def test_a_slot_with_no_server_does_not_wait_for_an_endless_answer(sim):
    begin(sim, on_demand("a", stop_timeout="10s") | {"on": slot()}, 2)
    served(sim, "a")
    sim.proxy.in_flight["a.1"] = 1
    (_, results), seconds = timed(sim, sim.begin_cordon(sim.gpus("on")[0], drain=True))
    assert ([one.state for one in results], seconds < 25) == (["ready"], True)


def test_a_silent_client_is_closed_only_while_another_slot_waits(sim):
    begin(sim, on_demand("ab", stop_timeout="5s"), 1)
    served(sim, "a")
    sim.proxy.stall("a.1", is_upload=False)
    sim.sleep(100)
    assert sim.proxy.in_flight == {"a.1": 1}
    assert served(sim, "b") < 7


def test_an_answer_that_is_not_streamed_is_not_taken_for_a_silent_client(sim):
    sim.backend.new_group = LlmGroup
    begin(
        sim,
        {
            name: llm(
                "vllm", "--page=vllm", "--batch=2", front=PORTS[name], on_demand={"min_awake": 1}
            )
            for name in "ab"
        },
        1,
    )
    served(sim, "a")
    answer = sim.group("a").submit(90)
    sim.proxy.stall("a.1", is_upload=False)
    sim.proxy.request("b")
    sim.until(lambda: not sim.proxy.in_flight["a.1"] or answer.done.is_set())
    assert (answer.done.is_set(), sim.proxy.in_flight) == (True, {"a.1": 1})
    assert sim.until(lambda: sim.proxy.routes["b"].servers) < 30


@pytest.mark.parametrize(("hold", "longest"), [(300, [10, 20, 40]), (10, [5, 5, 5])])
def test_a_slot_that_cannot_empty_opens_again_for_its_own_requests(sim, hold, longest):
    slots = on_demand("a", front={"port": 9000, "hold": hold}) | on_demand("b")
    begin(sim, slots, 1)
    served(sim, "a")
    sim.proxy.in_flight["a.1"] = 1
    sim.proxy.request("b")
    for limit in longest:
        sim.until(lambda: not sim.proxy.routes["a"].servers)
        sim.proxy.request("a")
        assert limit <= sim.until(lambda: not sim.proxy.waiting.get("a")) <= limit + 1.5
    sim.proxy.in_flight.clear()
    assert sim.until(lambda: sim.proxy.routes["b"].servers) < 6 and len(sim.groups("a")) == 1


@pytest.mark.parametrize("flaw", ["--exit=1", "--load=9999"])
def test_a_slot_that_no_one_waits_for_any_more_gives_up_its_turn(sim, flaw):
    begin(sim, on_demand("a", flaw) | on_demand("b"), 1)
    sim.proxy.request("a")
    sim.sleep(1)
    sim.proxy.waiting.clear()
    assert served(sim, "b") < 16


def test_a_load_that_no_one_waits_for_goes_on_while_no_other_slot_asks(sim):
    begin(sim, on_demand("a", "--load=60"), 1)
    sim.proxy.request("a")
    sim.sleep(1)
    sim.proxy.waiting.clear()
    assert sim.until_state("a", "ready") < 61


def test_a_slot_that_keeps_failing_lets_others_have_a_turn(sim):
    broken = on_demand("a", "--exit=1", restart={"max_failures": 100})
    begin(sim, broken | on_demand("b"), 1)
    sim.proxy.request("a")
    sim.sleep(1)
    assert served(sim, "b") < 12 and len(sim.groups("a")) == 2


@pytest.mark.parametrize(
    ("before", "after", "said", "happened"),
    [
        ({}, {}, "starts before the old one stops, on GPU 1; clients notice nothing", "before"),
        ({"gpus": [0]}, {"gpus": [0]}, "longer than stop_timeout (1m) is cut", "in place"),
        ({"front": None}, {"front": None}, "no front, so its clients are refused", "in place"),
    ],
)
def test_the_dry_run_says_what_the_report_then_confirms(sim, before, after, said, happened):
    run(sim, web("--v=1", **before))
    assert said in sim.dry_run(web("--v=2", **after)).effects["web"]
    assert happened in sim.reload().effects["web"]
    assert "to restart (command)" in sim.events("web")


@pytest.mark.parametrize(("gpus", "said"), [(1, "is cut"), (2, "once its requests have ended")])
def test_the_dry_run_of_a_rename_says_whether_answers_are_cut(sim, gpus, said):
    run(sim, web("--v=1"), virtual_gpus=gpus)
    effects = sim.dry_run(web("--v=1", name="new")).effects
    assert said in effects["web"] and ("notice nothing" in effects["new"]) == (gpus > 1)


def test_a_stalled_upload_keeps_a_sleeper_from_its_gpu_for_ten_seconds(sim):
    begin(sim, on_demand("ab"), 1)
    served(sim, "a")
    sim.sleep(15)
    sim.proxy.stall("a.1")
    assert 10 < served(sim, "b") < 20
