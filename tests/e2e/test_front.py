"""Under steady load on real Triton with one replica, no change fails a request."""

import re

import pytest

from tests.daemon.test_front import listening
from tests.support.load import Load
from tests.support.programs import program
from tests.support.triton import check_grpc, check_http


@pytest.mark.parametrize(("mpi", "gpus"), [(5, 8), (4, 2)], indirect=["mpi"])
def test_no_change_fails_a_request(node, triton, gpus):
    ports = {"http": node.ports.take(), "grpc": node.ports.take()}
    front = {"port": ports["http"], "grpc_port": ports["grpc"]}
    settings = {"haproxy": program("haproxy"), "virtual_gpus": gpus}
    first, second = triton.slot(front=front), triton.slot(front=front)
    node.run({"tp": first}, node=settings, defaults={"health": {"timeout": "30s"}})
    assert node.ctl("start", "tp").returncode == 0

    def waits():
        return re.search(r"front_waits_total\S+ (\S+)", node.api("GET", "/metrics").text)[1]

    check_http({"ports": ports})
    before = waits()
    with Load(lambda: check_http({"ports": ports})), Load(lambda: check_grpc({"ports": ports})):
        node.write({"tp": second})
        assert node.ctl("rollout", "tp").returncode == 0
        node.write({"tp": triton.slot(front=front, fail_rank=1)})
        assert node.ctl("rollout", "tp").returncode == 1
        assert node.ctl("rollback", "tp").returncode == 0
        assert node.slot("tp")["model_path"] == first["model_repository"]
        assert node.ctl("upgrade").returncode == 0
        if gpus > 2:
            assert node.reload({"tp": first | {"replicas": 2}}).returncode == 0
    assert (waits() == before) == (gpus > 2)


@pytest.mark.parametrize("mpi", [5], indirect=True)
def test_two_tritons_take_turns_on_the_same_gpus(node, triton):
    fronts = {name: {"http": node.ports.take(), "grpc": node.ports.take()} for name in "ab"}
    slots = {
        name: triton.slot(
            front={"port": at["http"], "grpc_port": at["grpc"]}, on_demand={"min_awake": 0}
        )
        for name, at in fronts.items()
    }
    node.start(slots, node={"haproxy": program("haproxy"), "virtual_gpus": 2})
    assert node.ctl("wait", "--all").returncode == 0
    listening(fronts["a"]["http"], "/v2/health/ready")
    for protocol, port in fronts["a"].items():
        library = pytest.importorskip(f"tritonclient.{protocol}")
        with library.InferenceServerClient(f"127.0.0.1:{port}") as client:
            assert client.is_server_live() and client.is_server_ready()
            index = client.get_model_repository_index()
            names = (
                [m["name"] for m in index] if protocol == "http" else [m.name for m in index.models]
            )
            assert names == ["sharded"] and client.is_model_ready("sharded")
    assert node.slot("a")["state"] == "sleeping"
    for name, check in (("a", check_http), ("b", check_grpc), ("a", check_grpc)):
        check({"ports": fronts[name]})
        assert [slot["name"] for slot in node.status()["slots"] if slot["gpus"]] == [name]

    node.ctl("stop", "a")
    library = pytest.importorskip("tritonclient.utils")
    for check in (check_http, check_grpc):
        with pytest.raises(library.InferenceServerException, match="the model is stopped"):
            check({"ports": fronts["a"]})
