"""What a new version must show, and when a sleeper's is tested."""

import pytest

from tests.support.memory_llm import LlmGroup, llm
from tests.support.scenes import begin, behind, by_hand, ever_behind, on_demand, running, served


def version(number, *flags, **settings):
    return {"a": llm("vllm", f"--v={number}", "--load=3", *flags, front=9000, **settings)}


@pytest.fixture
def serve(sim):
    def run(slots, gpus=2):
        sim.backend.new_group = LlmGroup
        sim.run(slots, virtual_gpus=gpus)
        sim.sleep(5)

    return run


class TestTheProbe:
    @pytest.mark.parametrize("gpus", [1, 2])
    def test_a_version_that_refuses_every_probe_replaces_none_that_passed(self, sim, serve, gpus):
        serve(version(1), gpus)
        error = sim.reload(version(2, "--routes=/other")).error
        assert "this one passes none: /v1/completions answered 404" in error
        assert ["2"] not in ever_behind(sim) and behind(sim) == ["1"]

    @pytest.mark.parametrize("probe", [{}, {"path": "/v1/completions"}], ids=["guessed", "given"])
    @pytest.mark.parametrize("mishap", ["none", "respawn", "crash"])
    def test_nor_does_it_serve_while_it_waits_to_be_undone(self, sim, serve, probe, mishap):
        def slots(*flags):
            return version(*flags, "--load=30", replicas=2, health={"inference": probe})

        serve(slots(1))
        sim.act("stop", "a-1", "a-2")  # A set that is not serving changes all at once.
        sim.act("start", "a-1", "a-2", wait=False)
        sim.begin_reload(slots(2, "--routes=/other"))
        sim.until(lambda: sim.node.plan.goals.get("a") and sim.node.plan.goals["a"].stage == "back")
        sim.sleep(2)
        if mishap == "respawn":
            sim.respawn()
        elif mishap == "crash":
            next(one for one in sim.backend.servers() if one.flags["v"] == "2").exit(1)
        sim.until(lambda: behind(sim) == ["1", "1"])
        assert not any("2" in versions for versions in ever_behind(sim))

    def test_it_may_pass_one_of_another_kind(self, sim, serve):
        serve(version(1))
        assert sim.reload(version(2, "--routes=/v1/embeddings")).error is None

    def test_an_operator_may_turn_it_off(self, sim, serve):
        serve(version(1))
        assert sim.reload(version(2, "--routes=/x", health={"inference": False})).error is None

    def test_a_model_that_never_passed_one_can_be_changed_and_gone_back_to(self, sim, serve):
        serve(version(1, "--routes=/other"))
        assert sim.reload(version(2, "--routes=/other")).error is None
        assert sim.reload(version(3)).error is None
        assert sim.rollback("a").error is None and behind(sim) == ["2"]


def test_a_sleeper_with_no_gpu_waits_for_none_to_be_tested(sim):
    begin(sim, on_demand("a", "--v=1", gpus=0), 1)
    report = sim.reload(on_demand("a", "--v=2", gpus=0))
    assert report.effects["a"].endswith("untested until it has woken")


class TestASleeper:
    @pytest.fixture
    def asleep(self, sim):
        """`a` has served and sleeps, and `b` has the one GPU."""
        begin(sim, on_demand("ab", "--v=1"), 1)
        served(sim, "a")
        by_hand(sim, "a", False)
        served(sim, "b")

        def edit(*flags):
            report = sim.reload(on_demand("ab", "--v=1") | on_demand("a", "--v=2", *flags))
            assert "untested until a GPU is free" in report.effects["a"]

        return edit

    def test_it_is_tested_once_a_gpu_is_free_and_sleeps_again(self, sim, asleep):
        asleep()
        sim.sleep(30)
        assert (sim.states(), len(sim.groups("a"))) == ({"a": "sleeping", "b": "ready"}, 1)
        sim.until(lambda: not sim.node.plan.goals)
        assert sim.until_state("a", "sleeping") < 2
        assert sim.group("a").flags["v"] == "2" and not sim.shown("a")["warnings"]
        sim.sleep(90)
        assert len(sim.groups("a")) == 2

    def test_a_bad_one_has_gone_back_before_its_first_client_comes(self, sim, asleep):
        asleep("--exit=1")
        sim.until(lambda: not sim.node.plan.goals)
        sim.until_state("a", "sleeping")
        assert "held out" in sim.shown("a")["drift"]
        assert served(sim, "a") < 5 and running(sim, "a") == ["1"]

    def test_a_test_gives_way_to_any_request_and_is_tried_again(self, sim, asleep):
        asleep("--load=60")
        sim.until_state("a", "starting")
        assert served(sim, "b") < 5 and sim.node.plan.goals
        sim.patience = 200
        sim.until(lambda: not sim.node.plan.goals)
        assert sim.shown("a")["drift"] is None

    def test_a_request_that_comes_during_the_test_keeps_it_awake(self, sim, asleep):
        asleep()
        sim.until_state("a", "starting")
        served(sim, "a")
        sim.sleep(20)
        assert running(sim, "a") == ["2"]
