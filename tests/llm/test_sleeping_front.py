"""What a sleeper's front says, beside what the real server says."""

import json
from contextlib import closing

import pytest

from tests.daemon.test_front import listening
from tests.front.rig import connect, read
from tests.llm.client import KEY, Stream
from tests.support.programs import program


@pytest.mark.llama
@pytest.mark.timeout(3600)
def test_the_front_says_what_llama_cpp_would_and_only_work_wakes_it(node, llama):
    def get(path, key=KEY):
        with closing(connect(port)) as connection:
            connection.request("GET", path, headers={"Authorization": f"Bearer {key}"})
            return read(connection)

    def said():
        names = [model["id"] for model in json.loads(get("/v1/models").text)["data"]]
        return names, get("/health", "wrong")[:2], get("/v1/health")[:2], get("/metrics").status

    port = node.ports.take()
    node.start(
        {"a": llama | {"front": port, "on_demand": True}}, node={"haproxy": program("haproxy")}
    )
    node.wait_state("a", "sleeping")
    listening(port, "/health")
    asleep = said()
    assert get("/v1/models", "wrong").status == 401
    assert node.slot("a")["state"] == "sleeping"
    assert Stream({"ports": {"http": port}}, 4).is_whole()
    assert said() == asleep
