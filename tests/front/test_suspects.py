"""Servers that give a front's clients errors. These run on a virtual clock."""

import asyncio
import signal

import pytest

from tests.support.memory_llm import LlmGroup, llm
from tests.support.scenes import run, web

ALL = ["web-1", "web-2", "web-3"]
SELDOM = {"interval": "1h", "inference": {"path": "/infer", "interval": "1h"}}


def routed(sim):
    sim.sleep(0.3)
    return sorted(one.name.partition(".")[0] for one in sim.proxy.routes["web"].servers)


def report(sim, name, times=1):
    async def errors():
        for _ in range(times):
            sim.proxy.report_error(f"{name}.1")

    sim.wait(errors())


def test_a_replica_is_probed_at_its_first_error_and_is_out_until_it_passes(sim):
    run(sim, web("--v=1", replicas=3, health=SELDOM | {"failures": 100}))
    sim.group("web-2").flags["infer"] = "500"
    assert routed(sim) == ALL
    report(sim, "web-2")
    assert (routed(sim), sim.state("web-2")) == (["web-1", "web-3"], "unhealthy")
    sim.group("web-2").flags["infer"] = "200"
    sim.sleep(2)
    assert routed(sim) == ALL


@pytest.mark.parametrize("replicas", [1, 3])
def test_requests_that_fail_everywhere_take_no_replica_out(sim, replicas):
    run(sim, web("--v=1", replicas=replicas))
    for _ in range(30):
        for name in ALL[:replicas]:
            report(sim, name, times=3)
        assert routed(sim) == ALL[:replicas]
    assert {len(table["web"].servers) for _, table in sim.proxy.tables} == {replicas}
    assert len(sim.backend.groups) == replicas


def test_a_replica_that_passes_its_probes_is_out_only_while_it_alone_has_many_errors(sim):
    run(sim, web("--v=1", replicas=3))
    report(sim, "web-1", times=3)
    assert routed(sim) == ALL
    report(sim, "web-1", times=2)
    assert routed(sim) == ["web-2", "web-3"]
    sim.sleep(5)
    assert routed(sim) == ALL

    report(sim, "web-1", times=5)
    assert routed(sim) == ["web-2", "web-3"]
    report(sim, "web-2")
    assert routed(sim) == ALL


def test_a_probe_that_waits_in_a_queue_takes_no_replica_out(sim):
    async def slowly(path, body, headers):
        await asyncio.sleep(8)
        return 200, "{}"

    run(sim, web("--v=1", replicas=3, health=SELDOM))
    sim.group("web-1").answer = slowly
    report(sim, "web-1")
    assert all(routed(sim) == ALL for _ in range(40))


@pytest.mark.parametrize(("health", "left"), [(200, ["web"]), (500, [])])
def test_the_only_server_is_out_only_if_its_engine_is_dead(sim, health, left):
    async def broken(path, body, headers):
        return 500 if path == "/infer" else health, "{}"

    run(sim, web("--v=1", health=SELDOM | {"interval": "1m", "failures": 100}))
    sim.until(lambda: sim.node.slots["web"].health.liveness.tally.has_passed)
    sim.group("web").answer = broken
    report(sim, "web")
    assert (routed(sim), sim.proxy.routes["web"].holds) == (left, True)


@pytest.fixture
def vllm(sim):
    """Gives the only server behind a front, and its engine's process."""
    sim.backend.new_group = LlmGroup
    sim.start({"web": llm("vllm", "--page=vllm", "--load=5", front=9000)})
    sim.until(lambda: sim.groups("web"))
    engine = sim.group("web").fork("VLLM::EngineCor")
    sim.until_ready()
    sim.sleep(30)
    assert routed(sim) == ["web"]
    return sim.group("web"), engine


def test_no_request_need_fail_to_show_that_an_engine_has_ended(sim, vllm):
    server, engine = vllm
    server.dead_engine = True
    server.end(engine, signal.SIGKILL)
    sim.sleep(0.01)
    assert not sim.proxy.routes["web"].servers
    assert sim.proxy.routes["web"].holds and server.running
    assert sim.shown("web")["reason"].startswith("a worker died of SIGKILL")


@pytest.mark.parametrize("seconds_to_die", [0, 5])
def test_requests_wait_from_the_moment_that_an_engine_begins_to_die(sim, vllm, seconds_to_die):
    server, engine = vllm
    server.doom(engine)
    sim.sleep(0.01)
    assert (sim.proxy.routes["web"].holds, sim.state("web")) == (True, "ready")
    assert not sim.proxy.routes["web"].servers
    sim.proxy.tables.clear()
    sim.sleep(seconds_to_die)
    server.end(engine, signal.SIGKILL)
    sim.sleep(0.5)  # The server takes a moment to notice.
    server.dead_engine = True
    sim.sleep(3)
    assert not any(table["web"].servers for _, table in sim.proxy.tables)
    assert sim.shown("web")["reason"].startswith("a worker died of SIGKILL")


def test_deaths_are_watched_only_once_a_slot_has_a_front(sim, monkeypatch):
    watched, dying = [], LlmGroup.dying

    async def noted(group, process):
        watched.append(process)
        await dying(group, process)

    monkeypatch.setattr(LlmGroup, "dying", noted)
    sim.backend.new_group = LlmGroup
    sim.run({"web": llm("vllm", "--page=vllm")})
    server = sim.group("web")
    engine = server.fork("VLLM::EngineCor")
    sim.sleep(100)
    assert watched == []
    sim.reload({"web": llm("vllm", "--page=vllm", front=9000)})
    sim.sleep(1)
    assert routed(sim) == ["web"] and sim.groups("web") == [server]
    server.doom(engine)
    sim.sleep(0.01)
    assert routed(sim) == []


@pytest.mark.parametrize("seconds_down", [0, 1])
def test_a_server_that_gets_over_the_end_of_an_engine_serves_on(sim, vllm, seconds_down):
    server, engine = vllm
    server.dead_engine = seconds_down > 0
    server.end(engine, signal.SIGKILL)
    sim.sleep(seconds_down)
    server.dead_engine = False
    sim.sleep(1)
    assert (routed(sim), sim.state("web")) == (["web"], "ready")
    sim.sleep(60)
    assert sim.groups("web") == [server] and server.running


def test_a_503_of_the_health_route_counts_at_once_beside_a_failed_probe(sim, vllm):
    server, _ = vllm
    server.dead_engine, server.flaw = True, "errors"
    report(sim, "web")
    assert sim.until(lambda: not sim.proxy.routes["web"].servers) < 2


def test_a_crashed_server_is_out_of_a_slow_front_before_the_next_one_starts(sim):
    async def slowly(routes):
        await asyncio.sleep(1)
        await serve(routes)

    run(sim, web("--v=1"))
    serve, sim.proxy.serve = sim.proxy.serve, slowly
    sim.group("web").exit(1)
    sim.until(lambda: len(sim.groups("web")) == 2)
    sim.sleep(5)
    withdrawn = next(when for when, table in sim.proxy.tables if not table["web"].servers)
    assert withdrawn <= sim.group("web").began


def test_a_replica_that_a_client_has_put_to_sleep_gets_nothing_until_it_wakes(sim):
    sim.backend.new_group = LlmGroup
    settings = {"front": 9000, "replicas": 2, "env": {"VLLM_SERVER_DEV_MODE": "1"}}
    run(sim, {"web": llm("vllm", "--page=vllm", "--enable-sleep-mode", "--dev-mode", **settings)})
    for asleep, expected in [(["web-1"], ["web-2"]), (ALL[:2], []), ([], ALL[:2])]:
        for name in ALL[:2]:
            sim.group(name).is_asleep = name in asleep
        sim.sleep(1)
        assert (routed(sim), sim.proxy.routes["web"].holds) == (expected, True)
        assert len(sim.node.warnings.messages) == len(asleep)
    assert len(sim.backend.groups) == 2


def test_a_server_that_takes_no_orders_to_sleep_is_asked_only_once(sim):
    sim.backend.new_group = LlmGroup
    run(sim, {"web": llm("vllm", "--enable-sleep-mode", front=9000, health={"inference": False})})
    sim.sleep(60)
    assert sim.group("web").asked.count("/is_sleeping") == 1
