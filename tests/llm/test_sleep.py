"""Real servers sleep by their own calls, and answer as before once they have woken."""

import json
import os
import signal
from contextlib import closing

import pytest

from tests.front.rig import connect, read
from tests.llm.client import KEY, SLOW, Stream
from tests.llm.test_real_servers import engine
from tests.real_gpu.smi import query
from tests.support.programs import program
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(3600)
ON_A_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("sglang_gpu", "vllm_gpu")]
SERVERS = [pytest.param("sglang", marks=pytest.mark.extra), *ON_A_GPU]


class Front:
    def __init__(self, node):
        self.node, self.port = node, node.ports.take()

    def start(self, slot, **settings):
        self.node.defaults = {"restart": {"stable_after": 0}, "stop_timeout": "5m"}
        self.node.start(
            {"a": slot | {"gpus": 1, "front": {"port": self.port, "hold": SLOW}} | settings},
            node={"haproxy": program("haproxy")},
        )

    def post(self, path, body):
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        with closing(connect(self.port)) as connection:
            connection.timeout = SLOW
            connection.request("POST", path, json.dumps(body), headers)
            return read(connection)

    def answer(self):
        """Returns the likeliest tokens and their odds, which any harm to the weights changes."""
        body = {"prompt": "w7 w8 w9", "max_tokens": 4, "temperature": 0, "logprobs": 1}
        reply = self.post("/v1/completions", body)
        assert reply.status == 200, reply
        odds = json.loads(reply.text)["choices"][0]["logprobs"]
        return odds["tokens"], [round(one, 2) for one in odds["token_logprobs"]]


@pytest.fixture
def front(node):
    return Front(node)


@pytest.fixture
def server(request):
    return request.getfixturevalue(request.param)


def command(node, verb):
    done = node.ctl(verb, "a", timeout=SLOW)
    assert (done.returncode, "warning" in done.stdout) == (0, False), done


def gibibytes_on_card():
    return int(query("gpu", "memory.used")[0][0]) / 1024


@pytest.mark.parametrize("server", SERVERS, indirect=True)
def test_a_server_sleeps_after_its_stream_and_wakes_under_the_next_daemon(node, front, server):
    front.start(server, on_demand={"sleep": "server", "min_awake": 0})
    command(node, "wake")
    expected, pid = front.answer(), node.slot("a")["pid"]
    assert front.post("/release_memory_occupation", {}).status == 403

    stream = Stream({"ports": {"http": front.port}}, 200).begun()
    command(node, "sleep")
    assert stream.is_whole()
    assert node.slot("a")["state"] == "sleeping"
    if not node.settings["virtual_gpus"]:
        assert gibibytes_on_card() < 4
    assert front.answer() == expected

    command(node, "sleep")
    os.kill(daemon := node.daemon_pid, signal.SIGKILL)
    node.wait_daemon(other_than_pid=daemon)
    assert front.answer() == expected
    slot = node.slot("a")
    assert (slot["pid"], slot["launch"], slot["warnings"]) == (pid, 1, [])


@pytest.mark.parametrize("server", ON_A_GPU, indirect=True)
def test_a_checkpoint_empties_the_card(node, front, server):
    front.start(server, on_demand={"sleep": "checkpoint", "min_awake": 0})
    command(node, "wake")
    expected = front.answer()
    command(node, "sleep")
    assert gibibytes_on_card() < 0.1
    assert (front.answer(), node.slot("a")["launch"]) == (expected, 1)


@pytest.mark.parametrize("server", SERVERS, indirect=True)
def test_a_standby_takes_over_from_a_killed_engine(node, front, server):
    front.start(server, standby=True)
    command(node, "start")
    expected = front.answer()
    command(node, "standby")
    slot = node.slot("a")
    os.kill(engine(slot), signal.SIGKILL)
    until(lambda: node.slot("a")["launch"] != slot["launch"], "the takeover", SLOW)
    assert (front.answer(), node.slot("a")["launch"]) == (expected, slot["standby"]["launch"])
