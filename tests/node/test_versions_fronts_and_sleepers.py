"""Fronts, sleepers, versions and cordons in each other's way, on a virtual clock."""

import pytest

from tests.support.memory import MemoryGroup
from tests.support.scenes import (
    begin,
    behind,
    by_hand,
    ever_behind,
    numbers,
    on_demand,
    run,
    served,
    web,
)
from tests.support.simulation import slot
from trtllmd.cli.commands.check import review
from trtllmd.common.errors import ConfigError
from trtllmd.node.errors import Refused


def change(sim, slots):
    assert sim.reload(slots).error is None
    sim.sleep(5)


class TestGoingBack:
    def test_a_working_replica_is_not_stopped_for_an_old_version_that_has_just_failed(self, sim):
        run(sim, web("--v=1", replicas=2))

        def new_group(spec, pid, boot):
            group = MemoryGroup(spec, pid, boot)
            if group.flags["v"] == "1" or spec.resources.slot == "web-2":
                group.flags["exit"] = "1"
            return group

        sim.backend.new_group = new_group
        assert "was left on it" in sim.reload(web("--v=2", replicas=2)).error
        assert sorted(behind(sim)) == ["1", "2"]

    def test_a_version_that_rejected_its_probe_is_none_to_go_back_to(self, sim):
        run(sim, web("--v=1", gpus=[3]))
        assert sim.reload(web("--v=2", "--infer=400", gpus=[3])).error
        assert len(numbers(sim)) == 1

    def test_a_change_that_the_next_daemon_finished_is_one(self, sim):
        run(sim, web("--v=1"))
        sim.begin_reload(web("--v=2"))
        sim.sleep(10)
        sim.respawn(after=1)
        sim.until(lambda: not sim.node.plan.goals)
        change(sim, web("--v=3"))
        sim.rollback("web")
        assert behind(sim) == ["2"]

    def test_two_keys_after_the_same_flag_both_come_back(self, sim):
        keys = ("--api-key", "first-key", "--api-key", "second-key")
        run(sim, web("--v=1", *keys))
        change(sim, web("--v=2", *keys))
        sim.rollback("web")
        assert set(sim.group("web").spec.argv) >= {"--v=1", *keys}

    def test_a_flipped_link_in_the_arguments_must_be_put_back(self, sim):
        link = sim.folder / "current"

        def point(name):
            (sim.folder / name).mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(name)

        point("old")
        run(sim, web("--v=0", f"--model={link}"))
        change(sim, web("--v=1", f"--model={link}"))
        point("new")
        sim.reload(only="web")
        with pytest.raises(Refused, match=r"current led to .*old"):
            sim.rollback("web")
        point("old")
        assert sim.rollback("web").error is None
        assert behind(sim) == ["1"]
        assert sim.node.slots["web"].current.survey.links == {str(link): str(sim.folder / "old")}

    def test_an_edit_of_the_env_file_is_not_mistaken_for_the_change_before_it(self, sim):
        (sim.folder / "env").write_text("A=1\n")
        run(sim, web("--v=0", env_file="env"))
        change(sim, web("--v=1", env_file="env"))
        (sim.folder / "env").write_text("A=2\n")
        change(sim, web("--v=1", env_file="env"))
        with pytest.raises(Refused, match="other values in its env_file"):
            sim.rollback("web")

    def test_drift_outlasts_a_drain_and_ends_at_the_version_in_the_file(self, sim):
        run(sim, web("--v=1"))
        change(sim, web("--v=2"))
        sim.rollback("web")
        sim.cordon(sim.gpus("web")[0], drain=True)
        assert sim.shown("web")["drift"]
        sim.rollback("web")
        assert (behind(sim), sim.shown("web")["drift"]) == (["2"], None)

    def test_no_secret_that_is_known_from_elsewhere_is_stored(self, sim, monkeypatch):
        monkeypatch.setenv("HF_TOKEN", "hush-of-the-daemon")
        user = slot("--hf=hush-of-the-daemon", "--upstream=hush-of-b")
        sim.run({"a": user, "b": slot(env={"API_KEY": "hush-of-b"})})
        sim.sleep(5)
        stored = [path.read_text() for path in (sim.folder / "state/versions").iterdir()]
        assert ["hush" in text for text in stored] == [False, False]


class TestFronts:
    @pytest.mark.parametrize("front", [9100, None])
    @pytest.mark.parametrize("gpus", [1, [0]], ids=["beside", "in place"])
    def test_a_bad_version_never_takes_the_front_off_its_port(self, sim, front, gpus):
        run(sim, web("--v=1", gpus=gpus))
        sim.proxy.tables.clear()
        pid = sim.proxy.pid
        sim.reload(web("--v=2", "--exit=1", front=front, gpus=gpus))
        sim.sleep(3)
        assert {table["web"].port for _, table in sim.proxy.tables} <= {9000}
        assert front is None or sim.proxy.pid == pid

    def test_a_good_version_moves_it_at_once(self, sim):
        run(sim, web("--v=1"))
        sim.reload(web("--v=2", front=9100))
        sim.sleep(0.1)
        assert sim.proxy.routes["web"].port == 9100

    def test_two_fronts_that_swap_ports_never_have_the_same(self, sim):
        def both(version, one, other):
            return web(version, front=one) | {"api": web(version, front=other)["web"]}

        run(sim, both("--v=1", 9000, 9001))
        change(sim, both("--v=2", 9001, 9000))
        assert all(table["web"].port != table["api"].port for _, table in sim.proxy.tables)

    def test_a_drain_also_clears_the_gpu_of_a_new_copy(self, sim):
        run(sim, web("--v=1"))
        reload = sim.begin_reload(web("--v=2"))
        sim.sleep(10)
        sim.cordon(1, drain=True)
        assert sim.wait(reload).error is None
        assert sim.gpus("web") != [1]
        assert all(ever_behind(sim))

    def test_an_old_copy_that_will_not_die_holds_up_no_later_change(self, sim):
        run(sim, web("--v=1"))
        old = sim.group("web")
        old.unkillable = True
        change(sim, web("--v=2"))
        change(sim, web("--v=3"))
        old.unkillable = False

    def test_a_forced_rollout_starts_a_failed_replica(self, sim):
        run(sim, web("--v=1", replicas=2, restart={"max_failures": 1}))
        sim.group("web-2").exit(1)
        sim.sleep(3)
        assert sim.wait(sim.node.reloader.reload(0, only="web", force=True)).error is None
        assert sim.state("web-2") == "ready"


class TestSleepers:
    def test_one_that_cannot_launch_gives_up_its_turn(self, sim):
        begin(sim, on_demand("ab"), 1)
        sim.backend.obstacles["a"] = "port 8000 is held by pid 7"
        sim.proxy.request("a")
        sim.sleep(5)
        assert served(sim, "b") < 15

    def test_one_makes_room_for_a_slot_that_is_always_on(self, sim):
        begin(sim, on_demand("a", on_demand={"idle": "1h"}) | {"on": slot()}, 2)
        served(sim, "a")
        sim.cordon(sim.gpus("on")[0], drain=True)
        sim.until(lambda: sim.states() == {"a": "sleeping", "on": "ready"})

    def test_one_whose_gpu_was_taken_so_says_by_whom(self, sim):
        begin(sim, on_demand("a", gpus=[1]) | {"on": slot()}, 2)
        sim.cordon(0, drain=True)
        woken = by_hand(sim, "a", True)
        assert not woken.ok
        assert "a usable GPU, as on has moved to its own" in woken.reason

    @pytest.mark.parametrize("size", [None, "50GiB"])
    def test_one_whose_gpu_was_taken_warns_and_gets_it_back_at_a_restart(self, sim, size):
        slots = on_demand("a", gpus=[1], gpu_memory=size) | {"on": slot(gpu_memory=size)}
        begin(sim, slots, 2)
        assert sim.shown("a")["warnings"] == []
        sim.cordon(0, drain=True)
        assert "can't wake, as on has moved to its GPU" in sim.shown("a")["warnings"][0]
        assert sim.reload(slots | {"new": slot(gpus=0)}).error is None
        sim.wait(sim.node.commands.uncordon(sim.node.gpus.find("0"), 0))
        sim.act("restart", "on")
        assert (sim.gpus("on"), sim.shown("a")["warnings"]) == ([0], [])
        assert by_hand(sim, "a", True).ok

    def test_a_cordon_takes_ones_gpu_only_if_no_other_is_free(self, sim):
        begin(sim, on_demand("a", gpus=[0]) | {"on": slot(), "stuck": slot(gpus=[3])}, 4)
        sim.cordon(3, drain=True)
        sim.cordon(1, drain=True)
        assert (sim.gpus("on"), by_hand(sim, "a", True).ok) == ([2], True)

    def test_one_whose_gpu_was_taken_so_holds_up_no_reload_and_no_boot(self, sim):
        slots = on_demand("a", gpus=[1]) | {"on": slot()}
        begin(sim, slots, 2)
        sim.cordon(0, drain=True)
        assert sim.reload(slots | {"new": slot(gpus=0)}).error is None
        assert "on has moved to its GPU 1" in str(review(str(sim.path)).problems[0])
        assert review(str(sim.path)).ok
        with pytest.raises(ConfigError, match="GPU 1 already belongs to on"):
            sim.reload(slots | {"on": slot(gpus=[1])})
        sim.wait(sim.node.commands.uncordon(sim.node.gpus.find("0"), 0))
        assert sim.reload(slots | {"on": slot(gpus=[0])}).error is None
        assert by_hand(sim, "a", True).ok

    def test_a_second_copy_may_have_the_gpu_of_one_which_then_wakes_elsewhere(self, sim):
        begin(sim, on_demand("a") | web("--v=1", front=9005), 2)
        sim.until(lambda: sim.proxy.routes["web"].servers)
        del sim.proxy.tables[:-1]
        change(sim, on_demand("a") | web("--v=2", front=9005))
        assert all(ever_behind(sim, 9005))
        served(sim, "a")
        assert sorted(sim.gpus("a") + sim.gpus("web")) == [0, 1]

    def test_none_wakes_on_the_gpu_of_a_new_copy_that_waits_to_start(self, sim):
        def slots(version):
            busy = on_demand("a", version, on_demand={"idle": "400s"})
            return on_demand("b") | busy | {"on": slot("--load=20", gpus=0)}

        sim.settings["max_parallel_starts"] = 1
        begin(sim, slots("--v=1"), 2)
        served(sim, "a")
        sim.act("restart", "on", wait=False)
        sim.sleep(2)
        reload = sim.begin_reload(slots("--v=2"))
        sim.sleep(2)
        sim.proxy.request("b")
        assert sim.wait(reload).error is None

    def test_a_bad_version_does_not_pass_by_being_idle(self, sim):
        brief = {"idle": "5s", "min_awake": "1s"}
        begin(sim, on_demand("a", on_demand=brief), 1)
        served(sim, "a")
        assert sim.reload(on_demand("a", "--load=20", "--infer=500", on_demand=brief)).error

    def test_nor_by_an_operators_sleep(self, sim):
        begin(sim, on_demand("a"), 1)
        served(sim, "a")
        reload = sim.begin_reload(on_demand("a", "--exit=1"))
        sim.sleep(1)
        by_hand(sim, "a", False)
        assert sim.wait(reload).error

    @pytest.mark.parametrize("gpus", [1, 4])
    def test_nor_by_coming_with_more_replicas(self, sim, gpus):
        begin(sim, on_demand("a"), gpus)
        served(sim, "a")
        first = sim.group("a")
        assert sim.reload(on_demand("a", "--exit=1", replicas=2)).error
        served(sim, "a")
        assert gpus == 1 or sim.backend.servers() == [first]

    def test_a_lost_checkpoint_uses_up_no_failure(self, sim, driver):
        begin(sim, on_demand("a", sleep="checkpoint", restart={"max_failures": 1}), 1)
        served(sim, "a")
        by_hand(sim, "a", False)
        sim.group("a").exit(-9)
        sim.sleep(3)
        assert sim.state("a") == "sleeping"
        assert sim.node.slots["a"].history.stored.outage.down_since is None


@pytest.mark.parametrize(("gpus", "card"), [(2, 2), ([1, 2], 2), (2, 1)])
def test_status_says_why_a_sleeper_cannot_wake_though_no_request_waits(sim, gpus, card):
    begin(sim, {"on": slot(gpus=[0])} | on_demand("a", gpus=gpus) | on_demand("b"), 3)
    sim.wait(sim.begin_cordon(card, drain=False))
    [warning] = sim.shown("a")["warnings"]
    assert warning.startswith(f"it can't wake, as GPU {card} (GPU-virtual-{card}) is cordoned")
    assert sim.shown("b")["warnings"] == []
    assert sim.advice("a").startswith("Mend") and sim.advice("b").startswith("A request wakes it")
    sim.act("stop", "on")
    assert bool(sim.shown("a")["warnings"]) == (gpus != 2)


def test_a_sleeper_whose_loads_fail_says_so_until_one_has_passed(sim):
    begin(sim, on_demand("a", "--exit=1", restart={"max_failures": 1}), 1)
    assert not by_hand(sim, "a", True).ok
    sim.until_state("a", "sleeping")
    assert sim.shown("a")["warnings"][0].startswith("its last start failed: ")
    sim.reload(on_demand("a"))
    assert by_hand(sim, "a", True).ok and by_hand(sim, "a", False).ok
    assert sim.shown("a")["warnings"] == []


@pytest.fixture
def broken(sim, monkeypatch):
    """A sleeper that once served, and has now failed to load. `broken.clear()` mends it."""
    fault, loaded = {"exit": 1}, MemoryGroup._loaded
    begin(sim, on_demand("a", restart={"max_failures": 1}), 1)
    assert by_hand(sim, "a", True).ok and by_hand(sim, "a", False).ok

    def load(group):
        group.flags |= fault
        loaded(group)

    monkeypatch.setattr(MemoryGroup, "_loaded", load)
    assert not by_hand(sim, "a", True).ok and sim.state("a") == "failed"
    return fault


def is_shown_as_broken(sim):
    sim.until_state("a", "sleeping")
    [waited] = sim.wait(sim.node.commands.wait(list(sim.node.slots), None))
    is_warned_of = "its last start failed: " in str(sim.shown("a")["warnings"])
    assert is_warned_of == bool(sim.node.status.obstacle_to_wake(sim.node.slots["a"]))
    assert is_warned_of != waited.ok
    return is_warned_of


@pytest.mark.parametrize("verb", ["start", "restart"])
@pytest.mark.parametrize("since", ["nothing", "reboot", "stop"])
def test_a_start_of_a_failed_sleeper_tries_it_and_gives_the_result(sim, broken, verb, since):
    if since == "reboot":
        sim.reboot()
    elif since == "stop":
        sim.act("stop", "a")
    [result] = sim.act(verb, "a")
    assert (result.ok, len(sim.groups("a"))) == (False, 3) and result.failure.launch == 3
    broken.clear()
    [result] = sim.act(verb, "a")
    assert (result.ok, result.state) == (True, "ready")
    assert not is_shown_as_broken(sim)
    assert (sim.act(verb, "a")[0].state, len(sim.groups("a"))) == ("sleeping", 4)


def test_a_failed_load_is_shown_through_reboots_and_loads_that_are_cut_short(sim, broken):
    sim.reboot()
    assert is_shown_as_broken(sim)
    sim.act("start", "a", wait=False)
    sim.until(lambda: len(sim.groups("a")) == 3)
    sim.reboot()
    assert is_shown_as_broken(sim)


def test_a_failed_load_is_not_held_against_a_new_version(sim, broken):
    sim.until_state("a", "sleeping")
    sim.cordon(0)  # So it can't wake for a test.
    sim.reload(on_demand("a", "--v=2"))
    assert sim.wait(sim.node.commands.wait(list(sim.node.slots), None))[0].ok


def test_a_boot_with_a_new_version_ends_the_warning(sim, broken):
    sim.slots = on_demand("a", "--v=2")
    sim.reboot()
    assert sim.node.slots["a"].failed_wake is None


@pytest.mark.parametrize("reboots", [False, True])
def test_status_says_that_a_sleepers_model_is_missing(sim, reboots):
    def warnings():
        sim.wait(sim.node.status.refresh())
        return sim.shown("a")["warnings"]

    (model := sim.folder / "model").mkdir()
    (model / "config.json").write_text("{}")
    (model / "model.safetensors").touch()
    vllm = {"runtime": "vllm", "executable": "true", "model": str(model)}
    begin(sim, {"a": vllm | {"front": 9000, "on_demand": True}}, 1)
    assert warnings() == []
    away = model.rename(sim.folder / "away")
    if reboots:
        sim.reboot()
    assert warnings() == [f"it can't wake, as {model} is missing"]
    away.rename(model)
    assert warnings() == []


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("sleep", ["stop", "checkpoint"])
@pytest.mark.parametrize("taker", ["added", "moved"])
@pytest.mark.parametrize("fails", [None, "a", "on"])
def test_an_awake_slot_passes_its_pinned_gpu_on_without_a_gap(sim, sleep, taker, fails):
    def slots(version, own, other):
        flaws = {name: ["--exit=1"] if name == fails and version == 2 else [] for name in both}
        found = on_demand("a", f"--v={version}", *flaws["a"], sleep=sleep, gpus=[own])
        found["a"]["on_demand"] = {"idle": "1h", "sleep": sleep}
        return found | ({} if other is None else {"on": slot(*flaws["on"], gpus=[other])})

    both = "a", "on"
    begin(sim, slots(1, 1, 0 if taker == "moved" else None), 3)
    served(sim, "a")
    sim.sleep(10)
    del sim.proxy.tables[:-1]
    report = sim.reload(slots(2, 2, 1))
    assert (report.error is None) == (fails is None or (fails, taker) == ("on", "added"))
    assert all(ever_behind(sim)) and sim.state("a") == "ready"
    assert sim.gpus("a") == ([1] if report.error else [2])
    assert fails or (sim.state("on"), sim.gpus("on")) == ("ready", [1])
