"""Busy is never killed and hung always is, on default settings and a virtual clock."""

import pytest

from tests.support.memory_llm import LlmGroup, TwoEngines, llm
from tests.support.simulation import slot

PROBED = {"inference": {"path": "/infer"}}
WITH_TOKEN_COUNTER = {
    "vllm": llm("vllm", "--page=vllm"),
    "llama-cpp": llm("llama-cpp", "--page=llama"),
    "vllm as a command": slot("--page=vllm", health=PROBED),
    "named": slot("--page=own", health={**PROBED, "progress": {"counters": ["my_tokens_total"]}}),
    "with a key": llm("vllm", "--page=vllm", "--api-key=sesame-1234"),
}
WITH_NONE = {
    "trtllm-serve": llm("trtllm-serve"),
    "old sglang": llm("sglang", "--page=old-sglang"),
    "vllm without stats": llm("vllm"),
    "command": slot(health=PROBED),
    "NaN": slot("--page=own", health={**PROBED, "progress": {"counters": ["not_a_number_total"]}}),
}


def until_replaced(sim):
    seconds = sim.until(lambda: len(sim.groups("a")) > 1)
    assert sim.shown("a")["last_failure"]["id"] == "hung"
    return seconds


def assert_left_alone(sim):
    assert sim.events("a") == ["starting: it is loading", "ready"]


@pytest.mark.parametrize("kind", WITH_TOKEN_COUNTER)
@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("moment", [0, 4.4, 8.6])
def test_with_a_token_counter_a_frozen_engine_is_restarted_within_60_s(
    sim, serve, kind, busy, moment
):
    server = serve(WITH_TOKEN_COUNTER[kind])
    if busy:
        server.submit(3600)
    sim.sleep(20 + moment)
    server.engine_frozen = True
    assert 35 < until_replaced(sim) <= 60
    assert sim.shown("a")["last_failure"]["cause"].endswith("with no progress")


@pytest.mark.parametrize("kind", WITH_NONE)
@pytest.mark.parametrize("moment", [0, 19])
def test_with_none_it_is_restarted_within_5_minutes(sim, serve, kind, moment):
    server = serve(WITH_NONE[kind])
    sim.sleep(moment)
    server.engine_frozen = True
    assert 200 < until_replaced(sim) <= 300


@pytest.mark.parametrize(
    "settings", [llm("llama-cpp", "--page=llama"), llm("trtllm-serve"), slot()]
)
def test_a_stopped_process_is_in_no_queue(sim, serve, settings):
    serve(settings).stopped = True
    assert until_replaced(sim) <= 60


@pytest.mark.parametrize("kind", [*WITH_TOKEN_COUNTER, *WITH_NONE])
def test_a_queue_of_3_minutes_restarts_nothing(sim, serve, kind):
    server = serve((WITH_TOKEN_COUNTER | WITH_NONE)[kind])
    sim.sleep(3)
    sim.wait(server.submit(185).done.wait())
    sim.sleep(60)
    assert_left_alone(sim)


def test_while_tokens_come_a_queue_may_be_of_any_length(sim, serve):
    server = serve(llm("vllm", "--page=vllm"))
    sim.wait(server.submit(900).done.wait())
    assert_left_alone(sim)
    assert server.asked.count("/v1/completions") == 2  # the first, and one that waited


def test_a_server_with_no_thread_left_for_its_health_and_metrics_is_busy(sim, serve):
    server = serve(llm("llama-cpp", "--page=llama"))
    server.threads_taken = True
    sim.wait(server.submit(185).done.wait())
    sim.sleep(60)
    assert_left_alone(sim)


def test_a_first_compile_of_30_s_restarts_nothing(sim, serve):
    server = serve(llm("vllm", "--page=vllm"))
    sim.sleep(7.9)  # just before a probe
    server.submit(1, prefill=30)
    sim.sleep(120)
    assert (sim.state("a"), len(sim.groups("a"))) == ("ready", 1)


@pytest.mark.parametrize("kind", ["vllm", "llama-cpp"])
def test_a_compiler_at_work_is_a_sign_of_life(sim, serve, kind):
    server = serve(WITH_TOKEN_COUNTER[kind])
    request = server.submit(1, prefill=600)
    server.fork("cudafe++", parent=server.fork("nvcc"), spins=True)
    sim.wait(request.done.wait())
    sim.sleep(60)
    assert_left_alone(sim)


@pytest.mark.parametrize(("name", "spins"), [("VLLM::EngineCor", True), ("ninja", False)])
def test_an_engine_that_spins_or_a_compiler_that_rests_is_none(sim, serve, name, spins):
    server = serve(llm("vllm", "--page=vllm"))
    server.fork(name, spins=spins)
    server.engine_frozen = True
    assert until_replaced(sim) <= 60


def test_a_compile_may_take_as_long_as_a_load(sim, serve):
    server = serve(llm("vllm", "--page=vllm", start_timeout="10m"))
    server.fork("ptxas", spins=True)
    server.engine_frozen = True
    assert 600 < until_replaced(sim) <= 660


@pytest.mark.parametrize("engine", ["0", "1"])
def test_one_frozen_engine_among_data_parallel_ones_is_seen(sim, engine):
    sim.backend.new_group = TwoEngines
    sim.run({"a": llm("vllm", "-dp", "2")})
    sim.sleep(300)
    assert_left_alone(sim)
    sim.group("a").frozen = engine
    assert until_replaced(sim) <= 60
    assert f"of engine {engine} gave no answer" in sim.shown("a")["last_failure"]["evidence"][0]


def test_a_servers_own_probe_that_gives_up_in_a_compile_restarts_nothing(sim, serve):
    server = serve(llm("vllm", "--page=vllm", "--routes=/health_generate", "--gives-up"))
    request = server.submit(1, prefill=300)
    compiler = server.fork("cicc", spins=True)
    sim.wait(request.done.wait())
    server.end(compiler, 0)
    sim.sleep(60)
    assert_left_alone(sim)
    server.engine_frozen = True
    assert until_replaced(sim) <= 60


def test_one_lost_probe_restarts_nothing(sim, serve):
    serve(llm("vllm", "--page=vllm")).loses_next_request = True
    sim.sleep(120)
    assert (sim.state("a"), len(sim.groups("a"))) == ("ready", 1)


def test_a_timeout_that_the_config_sets_keeps_its_meaning(sim, serve):
    """Even if it is the number that used to be the default."""
    server = serve(llm("trtllm-serve", health={"inference": {"timeout": "30s"}}))
    server.submit(185)
    assert 90 <= until_replaced(sim) <= 135
    assert "3 inference probes in a row failed" in sim.shown("a")["last_failure"]["cause"]


def test_a_config_that_allows_many_failures_is_no_less_patient_than_it_was(sim, serve):
    serve(llm("vllm", "--page=vllm", health={"failures": 10})).engine_frozen = True
    assert until_replaced(sim) >= 300


def test_setting_a_timeout_restarts_nothing_and_is_named(sim, serve):
    serve(llm("vllm"))
    [change] = sim.reload({"a": llm("vllm", health={"timeout": "5s"})}).proposal.changes
    assert (change.kind, change.keys) == ("updated", ("health.timeout",))


@pytest.mark.parametrize(
    ("runtime", "route"),
    [
        ("trtllm-serve", "/v1/completions"),
        ("llama-cpp", "/v1/rerank"),
        ("sglang", "/health_generate"),
        *(
            ("vllm", route)
            for route in (
                "/v1/embeddings",
                "/v1/rerank",
                "/classify",
                "/pooling",
                "/health_generate",
            )
        ),
    ],
)
def test_a_default_probe_that_the_server_lacks_gives_way_to_the_next(sim, serve, runtime, route):
    server = serve(llm(runtime, f"--routes={route}"))
    assert sim.shown("a")["warnings"] == []
    server.engine_frozen = True
    until_replaced(sim)
    assert sim.shown("a")["last_failure"]["evidence"][0].startswith(f"{route} gave no answer")


@pytest.mark.parametrize("verb", ["start", "restart"])
@pytest.mark.parametrize(
    "settings", [llm("vllm", "--dies-of-a-request"), slot("--dies-of-a-request", health=PROBED)]
)
def test_a_server_that_dies_of_its_first_request_did_not_start(sim, verb, settings):
    sim.backend.new_group = LlmGroup
    sim.start({"a": {**settings, "autostart": False}})
    [result] = sim.act(verb, "a")
    assert (result.ok, result.failure.launch) == (False, 1)


def test_status_shows_the_load(sim, serve):
    server = serve(llm("vllm", "--page=vllm", "--batch=3"))
    for _ in range(5):
        server.submit(600)
    sim.sleep(30)
    # One of the queued is our probe.
    assert sim.shown("a")["load"] == {"running": 3, "queued": 3, "tokens_per_second": 6.0}
    server.requests.clear()
    sim.act("stop", "a")
    assert sim.shown("a")["load"] is None


def test_a_server_with_no_metrics_is_soon_not_asked_for_them(sim, serve):
    server = serve(slot())
    sim.sleep(600)
    assert (server.asked.count("/metrics"), sim.shown("a")["load"]) == (3, None)
