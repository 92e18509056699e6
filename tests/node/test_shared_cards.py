"""Slots that share a card by memory: their turns, their wakes and their changes."""

import asyncio
import random

import pytest

from tests.support.memory_llm import LlmGroup, llm
from tests.support.scenes import (
    HANGS,
    PROBED,
    begin,
    by_hand,
    ever_behind,
    on_demand,
    run,
    served,
    web,
)
from tests.support.simulation import slot
from trtllmd.common.errors import ConfigError
from trtllmd.slot.machine import CHANGES_MEMORY, Phase

GIB = 2**30


def sized(size, *flags, **settings):
    return slot("--load=30", *flags, gpu_memory=f"{size}GiB", health=PROBED, **settings)


def napping(sizes, **settings):
    return {
        name: on_demand(name, gpu_memory=f"{size}GiB" if size else None, **settings)[name]
        for name, size in sizes.items()
    }


def awake(sim):
    return "".join(name for name, state in sim.states().items() if state == "ready")


@pytest.fixture(autouse=True)
def watched(sim):
    """No card has more on it than it holds, and no load ends well that had company on its card."""
    spoilt, faults, begin_node = set(), [], sim._begin

    def look(_):
        copies = [copy for copy in sim.node.slots.copies() if copy.launch and copy.held.gpus]
        for copy in copies:
            mates = [c for c in copies if c is not copy and c.held.gpu_ids & copy.held.gpu_ids]
            for gpu in copy.held.gpu_ids:
                here = (one.held for one in (copy, *mates) if gpu in one.held.gpu_ids)
                if sum(one.memory or 80 * GIB for one in here) > 80 * GIB:
                    faults.append(f"{gpu} is over its memory")
            if copy.phase is Phase.LOADING:
                if any(one.phase in (Phase.LOADING, *CHANGES_MEMORY) for one in mates):
                    spoilt.add(copy.launch)
            elif copy.phase is Phase.READY and copy.launch in spoilt:
                faults.append(f"{copy.name} had company while it loaded")

    def begin_and_watch(resume_in):
        begin_node(resume_in)
        sim.node.slots.watch(look)

    sim._begin = begin_and_watch
    yield
    assert faults == []


class TestTurns:
    def test_loads_on_one_card_follow_each_other_and_hold_up_no_other_card(self, sim):
        slots = {name: sized(20) for name in "abc"} | {"whole": slot("--load=30")}
        sim.start(slots, virtual_gpus=2, max_parallel_starts=2)
        assert sim.until_state("whole", "ready") < 35
        assert "waiting for its turn on GPU 1" in sim.shown("c")["reason"]
        sim.until_ready()
        assert 90 <= sim.now - 1000 < 100

    def test_a_crashed_slot_does_not_wait_for_a_load_that_hangs(self, sim):
        run(sim, {"a": sized(20)}, virtual_gpus=1)
        sim.begin_reload(sim.slots | {"b": sized(20, "--load=99999"), "c": sized(20)})
        sim.sleep(10)
        sim.group("a").exit(1)
        sim.sleep(1)
        assert sim.until_state("a", "ready") < 35
        assert sim.node.slots["b"].lifecycle.failures == 0

    def test_a_load_gives_way_to_wakes_but_only_so_often(self, sim):
        begin(sim, {"slow": sized(20, "--load=200")} | napping(dict.fromkeys("abcd", 10)), 1)
        sim.patience = 400
        waits = [served(sim, name) for name in "abcd"]
        assert max(waits[:3]) < 6 and 190 < waits[3] < 210 and sim.state("slow") == "ready"

    def test_an_idle_slot_does_not_fall_asleep_under_a_load(self, sim):
        begin(sim, napping({"a": 10}), 1)
        served(sim, "a")
        sim.patience = 400
        assert sim.reload(sim.slots | {"slow": sized(20, "--load=200")}).error is None
        assert len(sim.groups("slow")) == 1 and sim.until_state("a", "sleeping") < 5

    def test_a_server_is_told_what_is_free_at_its_launch(self, sim):
        sim.backend.new_group = LlmGroup
        sim.run({name: llm("llama-cpp", gpu_memory="30GiB") for name in "ab"}, virtual_gpus=1)
        argvs = (sim.group(name).spec.argv for name in "ab")
        left = sorted(int(argv[argv.index("--fit-target") + 1]) // 1024 for argv in argvs)
        assert left == [20, 50]
        assert {change.kind for change in sim.reload().proposal.changes} == {"untouched"}


class TestWakes:
    def test_one_displaces_only_the_longest_idle_and_leaves_the_always_on(self, sim):
        begin(sim, {"on": sized(20, "--load=0")} | napping(dict.fromkeys("abcd", 20)), 1)
        for name in "abc":
            served(sim, name)
        sim.sleep(11)
        served(sim, "d")
        assert awake(sim) == "onbcd"

    def test_a_stopped_slots_gpu_is_borrowed_until_it_is_started(self, sim):
        begin(sim, {"on": slot()} | on_demand("ab"), 2)
        sim.act("stop", "on")
        for name in "ab":
            assert served(sim, name) < 5
        assert awake(sim) == "ab" and sim.gpus("b") == sim.gpus("on")
        assert {change.kind for change in sim.reload().proposal.changes} == {"untouched"}
        assert sim.act("start", "on")[0].ok and awake(sim) == "ona"
        served(sim, "b")
        assert awake(sim) == "onb"

    def test_an_always_on_slot_that_is_added_displaces_no_more_than_it_must(self, sim):
        begin(sim, napping({"a": 30, "b": 30}), 1)
        for name in "ab":
            served(sim, name)
            sim.sleep(2)
        assert sim.reload(sim.slots | {"on": sized(40, "--load=1")}).error is None
        assert awake(sim) == "bon"


class TestChanges:
    def test_a_new_version_starts_beside_the_old_one_on_its_own_card(self, sim):
        run(sim, web("--v=1", gpu_memory="30GiB") | {"b": sized(10)}, virtual_gpus=2)
        assert sim.reload(web("--v=2", gpu_memory="30GiB") | {"b": sized(10)}).error is None
        assert (ever_behind(sim), sim.gpus("web"), len(sim.groups("b"))) == ([["1"], ["2"]], [0], 1)

    def test_it_does_not_move_to_the_card_that_a_sleeper_needs(self, sim):
        others = {"c": sized(20, "--load=0")} | on_demand("b")
        begin(sim, web("--v=1", gpu_memory="50GiB") | others, 2)
        sim.until_state("web", "ready")
        assert sim.reload(web("--v=2", gpu_memory="50GiB") | others).error is None
        assert sim.gpus("web") == sim.gpus("c") and served(sim, "b") < 5

    @pytest.mark.parametrize("is_pinned", [True, False], ids=["pinned", "suspended"])
    def test_a_bad_version_stops_no_server_on_a_card_that_has_room_beside_a_sleeper(
        self, sim, faults, is_pinned
    ):
        kept = llm(
            "vllm", "--load=5", front=9001, gpu_memory="40GiB", on_demand={"sleep": "server"}
        )
        others = napping({"b": 40}, gpus=[0]) if is_pinned else {"b": kept}
        begin(sim, web("--v=1", gpu_memory="20GiB") | others, 1)
        sim.until_state("web", "ready")
        served(sim, "b")
        by_hand(sim, "b", False)
        [old] = sim.groups("web")
        bad = web("--v=2", HANGS, gpu_memory="20GiB", start_timeout="50s")
        assert "never stopped" in sim.reload(bad | others).error
        assert old.running and sim.groups("b")[-1].running is not is_pinned
        assert served(sim, "b") < 5

    def test_it_does_not_move_to_a_card_where_a_sleeper_would_no_longer_fit(self, sim):
        others = napping({"b": 40}, gpus=[1])
        begin(sim, web("--v=1", gpu_memory="50GiB") | others, 2)
        sim.until_state("web", "ready")
        assert sim.reload(web("--v=2", gpu_memory="50GiB") | others).error is None
        assert sim.gpus("web") == [0] and served(sim, "b") < 5

    def test_two_slots_trade_memory_and_a_third_is_left_alone(self, sim):
        run(sim, {"a": sized(20), "b": sized(50), "c": sized(10)}, virtual_gpus=1)
        traded = {"a": sized(50, "--v=2"), "b": sized(20, "--v=2"), "c": sized(10)}
        assert sim.reload(traded).error is None
        assert (awake(sim), len(sim.groups("c"))) == ("abc", 1)

    def test_one_that_outgrows_its_card_moves_alone_or_is_refused(self, sim):
        run(sim, {"a": sized(20), "b": sized(50)}, virtual_gpus=1)
        with pytest.raises(ConfigError, match=r"slots\.a.*does not fit"):
            sim.reload({"a": sized(40), "b": sized(50)})
        assert sim.reload(virtual_gpus=2).error is None
        assert (sim.gpus("a"), sim.gpus("b"), len(sim.groups("b"))) == ([1], [0], 1)


def test_a_drained_sharer_evicts_a_slot_that_can_move_before_it_takes_a_pinned_ones_room(sim):
    always = {"own": sized(16, gpus=[0]), "moves": sized(30, front=9100)}
    begin(sim, always | napping({"a": 36}, gpus=[0]) | napping({"b": None}), 3)
    sim.until_state("moves", "ready")
    served(sim, "b")
    sim.cordon(*sim.gpus("moves"), drain=True)
    assert sim.gpus("moves") != [0] and served(sim, "a") < 30


@pytest.mark.parametrize("then", ["restart", "reboot"])
def test_sharers_that_start_anew_leave_a_card_to_a_slot_that_has_lost_its_own(sim, then):
    run(sim, {"a": sized(30), "big": sized(45), "b": sized(30), "chat": slot()}, virtual_gpus=3)
    assert sim.reload({"a": sized(30), "b": sized(30), "chat": slot()}).error is None
    sim.cordon(*sim.gpus("chat"), drain=True)
    assert sim.gpus("a") != sim.gpus("b") and sim.state("chat") == "waiting"
    sim.reboot() if then == "reboot" else sim.act("restart", "b")
    sim.until_ready()
    assert sim.gpus("a") == sim.gpus("b")


def test_a_drain_into_a_pinned_sleepers_room_refuses_no_reload_that_takes_no_more(sim):
    def slots(own=16, a=36, **more):
        always = {"own": sized(own, gpus=[0]), "moves": sized(30, front=9100)}
        return always | napping({"a": a}, gpus=[0]) | more

    begin(sim, slots(), 2)
    sim.until_state("moves", "ready")
    sim.cordon(1, drain=True)
    sim.until_state("moves", "ready")
    assert sim.gpus("moves") == [0]
    report = sim.reload(slots(other=slot(gpus=0)))
    assert report.error is None and sim.state("other") == "ready"
    assert any("moves has moved to its GPU 0" in note for note in report.proposal.notes)
    for grown in (slots(own=17), slots(a=37)):
        with pytest.raises(ConfigError):
            sim.reload(grown)
    sim.reload(slots())
    sim.reboot()
    sim.until_state("moves", "ready")


@pytest.mark.parametrize("edited_after", [0.5, 4])
def test_a_sleeper_that_grows_in_its_turn_waits_for_another_and_blocks_none(sim, edited_after):
    def slots(size):
        grown = on_demand("b", f"--v={size}", gpu_memory=f"{size}GiB")
        return {"own": sized(16)} | napping({"a": 36}) | grown

    begin(sim, slots(24), 1)
    sim.until_state("own", "ready")
    served(sim, "a")
    sim.proxy.request("b")
    sim.sleep(edited_after)
    sim.begin_reload(slots(36))
    sim.sleep(1)
    assert [served(sim, name) < 30 for name in "bab"] == [True] * 3


@pytest.mark.parametrize("seed", range(3))
def test_every_request_is_served_through_crashes_stops_and_changes(sim, seed):
    dice = random.Random(seed)
    sleepers = napping({name: dice.choice([10, 25, 40, None]) for name in "abcd"})

    def config(number):
        usual = {"restart": {"max_failures": 99}, "gpu_memory": "25GiB", "front": 9100}
        own = web("--load=5", f"--v={number}", **usual)
        return own | {"on": sized(15, "--load=5", restart=usual["restart"])} | sleepers

    begin(sim, config(0), 2)
    sim.patience = 600
    for number in range(1, 25):
        match dice.choice(["ask", "ask", "ask", "crash", "toggle", "change", "respawn"]):
            case "ask":
                assert served(sim, dice.choice("abcd")) < 60
            case "crash" if servers := sim.backend.servers():
                dice.choice(servers).exit(1)
            case "toggle":
                sim.begin_act("stop" if sim.node.slots["on"].wanted else "start", "on")
            case "change":
                sim.begin_reload(config(number))
            case "respawn":
                sim.respawn()
        sim.sleep(dice.choice([0.1, 2, 15]))
    sim.until(lambda: not sim.node.plan.goals and sim.state("web") == "ready")


@pytest.mark.parametrize(("gpus", "size"), [(1, 20), (1, 30), (2, 20), (2, 50)])
@pytest.mark.parametrize("sleepers", [{}, {"b": 25}, {"b": 50}])
def test_the_dry_run_of_a_rename_says_where_the_new_server_starts(sim, gpus, size, sleepers):
    def slots(name):
        return web(name=name, gpu_memory=f"{size}GiB") | napping(sleepers)

    begin(sim, slots("old"), gpus)
    sim.sleep(40)
    for name in sleepers:
        served(sim, name)
    sim.sleep(90)
    said = sim.dry_run(slots("new")).effects["new"]
    change, old = sim.begin_reload(), sim.group("old")
    sim.until(lambda: sim.groups("new"))
    is_beside = old.running
    assert sim.wait(change).error is None
    assert (f"on GPU {sim.gpus('new')[0]}; clients notice nothing" in said) == is_beside, said


@pytest.mark.parametrize("size", [6, 26])
@pytest.mark.parametrize("how", ["a drain", "a change"])
def test_slots_that_leave_a_card_together_stay_together(sim, size, how):
    def slots(version):
        ports = {"x": 9100, "y": 9101, "z": 9102}
        return {name: sized(size, f"--v={version}", front=port) for name, port in ports.items()}

    run(sim, slots(1), virtual_gpus=4)
    if how == "a drain":
        sim.wait(sim.begin_cordon(0, drain=True))
    else:
        assert sim.reload(slots(2)).error is None
    assert len({gpu for name in "xyz" for gpu in sim.gpus(name)}) <= (1 if how == "a drain" else 2)


def test_slots_that_begin_to_share_make_room_for_another_in_one_reload(sim):
    run(sim, {name: slot(health=PROBED) for name in "xy"}, virtual_gpus=2)
    assert sim.reload({name: sized(20) for name in "xy"} | {"z": slot()}).error is None
    assert sim.gpus("x") == sim.gpus("y") != sim.gpus("z") and awake(sim) == "xyz"


@pytest.mark.parametrize("mend", ["restart", "reboot"])
def test_sharers_that_a_crash_has_spread_refuse_no_reload_and_are_packed_at_a_start(sim, mend):
    slots = {name: sized(6) for name in "xy"} | on_demand("a", gpus=2)
    begin(sim, slots, 3)
    sim.sleep(70)
    sim.wait(sim.begin_cordon(0, drain=False))
    sim.group("x").exit(1)
    sim.sleep(40)
    sim.wait(sim.node.commands.uncordon(sim.node.gpus.find("0"), 0))
    assert sim.gpus("x") != sim.gpus("y")
    assert "can't wake, as the slots that share cards are spread" in sim.shown("a")["warnings"][0]
    launches = len(sim.backend.groups)
    assert (sim.reload().error, len(sim.backend.groups)) == (None, launches)
    with pytest.raises(ConfigError):
        sim.reload(slots | {"more": slot()})
    sim.write(slots)
    sim.act("restart", "x") if mend == "restart" else sim.reboot()
    sim.sleep(70)
    assert (sim.gpus("x"), sim.shown("a")["warnings"]) == (sim.gpus("y"), [])
    assert served(sim, "a") < 10


def test_a_request_that_reorders_the_line_for_a_card_stalls_no_load(sim):
    """Each of the two then waits behind the other, and neither has any news to tell."""
    sleeper = on_demand("a", "--stop=2", gpu_memory="20GiB")
    begin(sim, {"on": sized(20, autostart=False)} | sleeper, 1)
    served(sim, "a")
    sim.sleep(2)
    preflight = sim.backend.preflight

    async def slow(blueprint, freed=()):
        await asyncio.sleep(3 if blueprint.name == "on" else 0)
        return await preflight(blueprint, freed)

    sim.backend.preflight = slow
    sim.act("restart", "a", wait=False)
    sim.sleep(1)
    sim.act("start", "on", wait=False)
    sim.until(lambda: "after on" in (sim.shown("a")["reason"] or ""))
    assert "after a" in sim.shown("on")["reason"]
    assert served(sim, "a") < 10
    sim.until_state("on", "ready")


@pytest.mark.parametrize("gpus", [2, 3])
@pytest.mark.parametrize("broken", "ab")
@pytest.mark.parametrize("front", [False, True])
def test_a_failed_change_of_two_sharers_says_one_thing_of_the_way_back(sim, gpus, broken, front):
    def both(*sizes, flawed=""):
        return {
            name: sized(
                size, *["--exit=1"] * (name == flawed), gpus=[at], front=port if front else None
            )
            for name, port, (at, size) in zip("ab", (9000, 9001), sizes, strict=True)
        }

    run(sim, both((0, 30), (0, 30)), virtual_gpus=gpus)
    error = sim.reload(both((0, 70), (1, 30), flawed=broken)).error
    assert error.count("The last good version") == 1
