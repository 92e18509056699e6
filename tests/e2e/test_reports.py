"""The four reports that the project starts from: tensorrtllm_backend 455, 564, 319 and 509."""

import os
import signal

import psutil
import pytest

from tests.support.operator import assert_undisturbed, explain
from tests.support.triton import check, check_grpc, check_http
from tests.support.waiting import until

one_mpi = pytest.mark.parametrize("mpi", [5], indirect=True, ids="ompi{}".format)
NO_DRAIN = {"stop_timeout": "100ms"}


def listening(pid):
    return {c.laddr.port for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"}


@one_mpi
def test_a_second_rank_that_returns_from_load_does_not_take_the_grpc_port(node, triton):
    slot = node.run({"t": triton.slot(workers="return", **NO_DRAIN)})["t"]
    until(lambda: node.log("t").count("| cache_enabled") >= 2, "both ranks' start-up to end")
    check(slot)
    assert [listening(pid) for pid in slot["rank_pids"]] == [set(slot["ports"].values()), set()]
    assert "already in use" not in node.log("t")
    assert_undisturbed(node, slot)


def test_an_abort_at_load_names_the_rank_shows_its_last_lines_and_stops_looping(node, triton):
    last_words = "Signal 11 while loading the weights"
    settings = triton.slot(gpus=3, fail_rank=2, fail_line=last_words, restart={"max_failures": 2})
    node.start({"t": settings})
    slot = node.wait_state("t", "failed")
    assert (slot["reason"], slot["launch"]) == ("rank 2 called MPI_Abort", 2)
    screen = explain(node, "t")
    assert "while loading, rank 2" in screen and f"| [rank 2] {last_words}" in screen
    assert "gave up after 2 failures" in screen and "PMIX ERROR" not in screen
    assert "`trtllmctl logs t --rank 2`" in screen
    assert last_words in node.ctl("logs", "t", "--rank", 2).stdout
    assert node.processes("t") == []


@one_mpi
def test_a_refused_batch_restarts_nothing_and_the_operator_is_told(node, triton):
    settings = triton.slot(refuse_batches=True, health={"failures": 1}, **NO_DRAIN)
    slot = node.run({"t": settings})["t"]
    for ask in (check_http, check_grpc):
        with pytest.raises(Exception, match="Expected batch dimension to be 1"):
            ask(slot, batch=2)

    def noticed():
        return sum(one["count"] for one in node.api("GET", "/v1/slots/t/explain").json["notices"])

    until(lambda: noticed() >= 2, "the notice")
    screen = explain(node, "t")
    assert screen.startswith("t: ready") and "several prompts in one request" in screen
    assert "(2 times" in screen and "Send one prompt a request" in screen
    check(slot)
    assert_undisturbed(node, slot)


@one_mpi
def test_a_third_server_shares_nothing_and_shows_as_flapping_if_it_falters(node, triton):
    """The reported resets were never reproduced. Brief freezes of rank 0 stand in for them."""
    slots = {name: triton.slot(**NO_DRAIN) for name in "abc"}
    slots["c"]["health"] |= {"timeout": "500ms", "failures": 1000}
    slots = node.run(slots)
    for slot in slots.values():
        check(slot)
    leaders = [psutil.Process(slot["rank_pids"][0]) for slot in slots.values()]
    for variable in ("CUDA_VISIBLE_DEVICES", "TMPDIR", "PMIX_NAMESPACE", "NCCL_RAS_ADDR"):
        assert len({leader.environ().get(variable) for leader in leaders}) == 3, variable
    assert len({slot["shm_prefix"] for slot in slots.values()}) == 3
    assert len({port for leader in leaders for port in listening(leader.pid)}) == 9
    assert all(set(leader.cpu_affinity()) == os.sched_getaffinity(0) for leader in leaders)

    node.slots["c"]["health"]["inference"] = False
    node.reload()
    for _ in range(3):
        leaders[2].send_signal(signal.SIGSTOP)
        node.wait_state("c", "unhealthy")
        leaders[2].send_signal(signal.SIGCONT)
        node.wait_state("c", "ready")
    assert [name for name, slot in node.by_name().items() if slot["flapping"]] == ["c"]
    assert "  flapping: " in node.ctl("status").stdout
    for slot in slots.values():
        assert_undisturbed(node, slot)
