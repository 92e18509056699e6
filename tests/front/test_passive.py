"""Requests that only ask about a server."""

import json
from dataclasses import replace

import pytest

from tests.front.rig import ask, read
from tests.support.waiting import PATIENCE
from trtllmd.front.routes import Answer, StandIn

pytestmark = pytest.mark.slow
ASLEEP = "the model is asleep, and this request does not wake it"
MODEL_READY = "/inference.GRPCInferenceService/ModelReady"
LIST = json.dumps({"data": [{"id": 'naïve "$HOME" 100%; reload'}]})
STAND_IN = StandIn(
    can_serve=True,
    answers=(
        Answer("/own/check", b""),
        Answer("/a b;reload", b""),
        Answer("/v1/models", LIST.encode(), needs_key=True),
        Answer(MODEL_READY, b"\x08\x01", message=b"\n\x01m"),
    ),
    keys=("first", "second key"),
)


def models(rig, route, key=None):
    return read(rig.send(route.port, "/v1/models?x=1", key and {"Authorization": f"Bearer {key}"}))


def test_a_sleepers_front_answers_what_it_knows_and_lets_none_of_them_wait(rig):
    route = rig.route(grpc=True, stand_in=STAND_IN)
    rig.start(route)
    assert ask(route.port, "/own/check")[:2] == (200, "")
    assert models(rig, route, "first")[:2] == models(rig, route, "second key")[:2] == (200, LIST)
    for wrong in (None, "third"):
        assert models(rig, route, wrong).error == (401, "the API key is missing or wrong")
    for path in ("/metrics", "/prefix/health", "/v1/models/other"):
        assert ask(route.port, path).error == (503, ASLEEP)

    is_ready = rig.channel(route.grpc_port).unary_unary(MODEL_READY)
    assert [is_ready(b"\n\x01m", PATIENCE) for _ in range(20)] == [b"\x08\x01"] * 20
    other = is_ready.future(b"\n\x01x", PATIENCE)
    assert (other.code().name, other.details()) == ("UNAVAILABLE", ASLEEP)
    rig.wait_for(waits=0, work=0, refused=4)
    assert "in:chat" not in rig.worker().tracked

    rig.send(route.port, "/v1/completions")
    rig.wait_for(waiting=1, working=1)


def test_the_answers_follow_the_route_without_a_reload(rig):
    route = rig.route(reason="it has failed")
    rig.start(route)
    workers, held = rig.workers(), rig.send(route.port, "/health")
    rig.wait_for(waiting=1)  # The front of a slot that is always on holds it.
    held.close()
    rig.apply(replace(route, stand_in=STAND_IN))
    assert models(rig, route, "first").status == 200
    rig.apply(replace(route, stand_in=replace(STAND_IN, keys=("third",))))
    assert [models(rig, route, key).status for key in ("first", "third")] == [401, 200]
    rig.apply(replace(route, stand_in=replace(STAND_IN, can_serve=False)))
    assert ask(route.port, "/own/check").error == (503, "it has failed")
    assert rig.workers() == workers


def test_a_server_that_is_up_answers_them_and_they_are_no_work(rig, a, key):
    stand_in = StandIn(True, (Answer(f"/gate/{key}", b""),))
    route = rig.route(a, stand_in=stand_in)
    rig.start(route)
    kept = rig.connect(route.port)
    for _ in range(2):  # The second time, the connection is with a worker that was replaced.
        kept.request("GET", "/v1/models")
        assert read(kept).text == "a.1"
        rig.apply(route, rig.route(name="other"))
    rig.send(route.port, f"/gate/{key}")
    rig.wait_for(in_flight={"a.1": 1}, working=0, work=0)
    rig.stream(route.port, key)
    rig.wait_for(in_flight={"a.1": 2}, working=1, work=1)
    a.open(key)
    rig.wait_for(working=0, work=1)
