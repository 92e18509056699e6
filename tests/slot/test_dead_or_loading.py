"""A load that has lost a worker is over, and one that has lost only a helper is not."""

import signal

import pytest

from tests.support.memory_llm import LlmGroup, llm


@pytest.fixture
def loading(sim):
    sim.backend.new_group = LlmGroup
    sim.start({"a": llm("sglang", "--load=600")})
    sim.sleep(5)
    return sim.group("a")


@pytest.mark.parametrize("name", ["sglang::schedul", "VLLM::Worker_TP"])
@pytest.mark.parametrize(
    ("status", "how"), [(signal.SIGKILL, "died of SIGKILL"), (3 << 8, "exited with 3")]
)
def test_a_worker_that_dies_ends_the_load(sim, loading, name, status, how):
    _, second = loading.fork(name), loading.fork(name)
    sim.sleep(5)
    loading.end(second, status)
    assert sim.until(lambda: sim.shown("a")["last_failure"]) <= 30
    failure = sim.shown("a")["last_failure"]
    assert (failure["id"], failure["phase"]) == ("worker-died", "load")
    assert failure["cause"].startswith(f"a worker {how} during the load")


def test_a_worker_that_finished_hides_no_other_that_died(sim, loading):
    finished, crashed = loading.fork("sglang::schedul"), loading.fork("sglang::schedul")
    loading.end(finished, 0)
    sim.sleep(5)
    loading.end(crashed, signal.SIGSEGV)
    assert sim.until(lambda: sim.shown("a")["last_failure"]) <= 30


@pytest.mark.parametrize("case", ["helper", "fork", "finished", "replaced"])
def test_other_ends_leave_the_load_alone(sim, loading, case):
    worker = loading.fork("VLLM::EngineCor")
    others = {"helper": loading.fork("python3", worker), "fork": loading.fork(worker.name, worker)}
    sim.sleep(5)
    loading.end(others.get(case, worker), 0 if case == "finished" else signal.SIGKILL)
    if case == "replaced":
        sim.sleep(5)
        loading.fork(worker.name)
    sim.until_ready()
    assert len(sim.groups("a")) == 1
