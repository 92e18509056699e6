"""A default probe meets no released memory and evicts no prompt, and still sees a hang."""

import pytest

from tests.slot.test_busy_or_hung import assert_left_alone, until_replaced
from tests.support.memory_llm import llm

SLEEPY = ("--page=vllm", "--enable-sleep-mode")
DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}


def probes(server):
    return server.asked.count("/v1/completions")


def test_sleep_mode_does_not_hide_a_frozen_engine(sim, serve):
    serve(llm("vllm", *SLEEPY)).engine_frozen = True
    assert until_replaced(sim) <= 60


@pytest.mark.parametrize("state", ["is_asleep", "is_prepared"])
def test_an_engine_that_has_released_its_memory_is_not_probed_until_it_wakes(sim, serve, state):
    server = serve(llm("vllm", *SLEEPY, "--dev-mode", env=DEV_MODE))
    setattr(server, state, True)
    before = probes(server)
    sim.sleep(600)
    assert probes(server) == before
    setattr(server, state, False)
    sim.sleep(11)
    assert probes(server) > before
    assert_left_alone(sim)


def test_a_sleep_that_overtakes_a_probe_restarts_nothing(sim, serve):
    server = serve(llm("vllm", *SLEEPY, "--dev-mode", env=DEV_MODE))
    server.submit(30)
    sim.sleep(15)
    assert len(server.requests) == 2
    server.is_asleep = True
    sim.sleep(600)
    assert (sim.state("a"), len(sim.groups("a"))) == ("ready", 1)


def test_an_engine_that_takes_orders_has_minutes_to_move_its_weights(sim, serve):
    serve(llm("vllm", *SLEEPY, "--dev-mode", env=DEV_MODE)).engine_frozen = True
    assert 200 < until_replaced(sim) <= 300


def test_an_old_vllm_that_clients_can_put_to_sleep_serves_unprobed(sim, serve):
    server = serve(llm("vllm", *SLEEPY, "--dev-mode", "--version=0.11.0", env=DEV_MODE))
    sim.sleep(60)
    assert (probes(server), sim.node.slots["a"].active.proof.has_passed) == (0, True)


def test_sglang_is_not_probed_if_clients_can_release_its_memory(sim, serve):
    server = serve(llm("sglang", "--enable-memory-saver"))
    sim.sleep(60)
    assert set(server.asked) == {"/health", "/metrics"}


@pytest.mark.parametrize("seconds", [1, 100])
def test_llama_cpp_keeps_a_clients_prompt(sim, serve, seconds):
    server = serve(llm("llama-cpp", "--page=llama"))
    before = probes(server)
    server.submit(seconds)
    sim.sleep(300)
    sim.respawn()
    sim.sleep(300)
    assert (probes(server), sim.state("a"), len(sim.groups("a"))) == (before, "ready", 1)


def test_llama_cpp_is_probed_again_once_its_log_shows_a_fault(sim, serve):
    server = serve(llm("llama-cpp", "--page=llama"))
    sim.wait(server.submit(5).done.wait())
    server.flaw = "errors"
    server.say("CUDA error: an illegal memory access was encountered")
    assert sim.until(lambda: len(sim.groups("a")) > 1) <= 60


def test_the_operators_own_probe_is_sent_as_it_is_written(sim, serve):
    server = serve(llm("llama-cpp", "--page=llama", health={"inference": {"path": "/infer"}}))
    server.submit(1)
    sim.sleep(100)
    assert server.asked.count("/infer") >= 10
