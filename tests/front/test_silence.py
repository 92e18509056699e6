"""Requests on which nothing moves are closed on demand, and no others."""

import queue
import socket
from contextlib import ExitStack, suppress
from dataclasses import replace
from hashlib import sha256

import pytest

from tests.front.rig import HOST, read
from tests.support.waiting import PATIENCE, until
from trtllmd.front.routes import FrontError
from trtllmd.front.silence import Silence, Stream

UPLOAD = b"POST /digest HTTP/1.1\r\nHost: a\r\nContent-Length: 100\r\n\r\nhalf"
FLOOD = b"GET /flood HTTP/1.1\r\nHost: a\r\n\r\n"
WEBSOCKET = (
    b"GET /socket HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
)


def send(port, data):
    client = socket.create_connection((HOST, port), PATIENCE)
    client.sendall(data)
    return client


def take_out(rig, route, *others, reload):
    """With a reload, its requests stay behind in an old worker."""
    rig.apply(replace(route, servers=others), *([rig.route(name="other")] if reload else []))


def test_silence_counts_from_the_last_reading_that_differed():
    silence, still = Silence(), Stream(1, "0x1", 1, ("5",))
    slow, moved = Stream(1, "0x2", 2, ("5",)), Stream(1, "0x2", 2, ("6",))
    assert silence.overdue("a.1", [still, slow], 3, now=100) == []
    assert silence.overdue("b.1", [], 3, now=101) == []
    assert silence.overdue("a.1", [still, moved], 3, now=102) == []
    assert silence.overdue("a.1", [still, moved], 3, now=103) == [still]
    assert silence.overdue("a.1", [moved], 3, now=104) == []
    assert silence.overdue("a.1", [moved], 3, now=105) == [moved]


def test_a_pause_of_the_machine_is_no_silence():
    silence, still = Silence(), Stream(1, "0x1", 1, ("5",))
    readings = [100, 101, *range(700, 710)]
    overdue = [now for now in readings if silence.overdue("a.1", [still], 10, now)]
    assert overdue == [707, 708, 709]


@pytest.mark.slow
@pytest.mark.parametrize("reload", [False, True])
@pytest.mark.parametrize("sent", [UPLOAD, FLOOD, WEBSOCKET], ids=["upload", "unread", "websocket"])
def test_a_silent_client_is_closed_and_one_of_another_server_is_not(rig, a, b, key, sent, reload):
    route = rig.route(a)
    rig.start(route)
    with send(route.port, sent) as client:
        rig.wait_for(in_flight={"a.1": 1})
        take_out(rig, route, b.server, reload=reload)
        other = rig.stream(route.port, key)
        assert [rig.close_silent("a.1", 3600) for _ in range(3)] == [0, 0, 0]
        assert until(lambda: rig.close_silent("a.1"), "the buffers to fill") == 1
        rig.wait_for(in_flight={"b.1": 1})
        with suppress(ConnectionResetError):
            while client.recv(2**20):
                continue
    assert rig.close_silent("a.1") == 0
    b.open(key)
    assert other.read() == b"data: last\n"


@pytest.mark.slow
@pytest.mark.parametrize("reload", [False, True])
def test_an_upload_a_download_and_a_websocket_that_move_are_left(rig, a, reload):
    route = rig.route(a)
    rig.start(route)
    upload, download = rig.connect(route.port), rig.send(route.port, "/flood").getresponse()
    upload.request("POST", "/digest", headers={"Content-Length": "4"})
    with send(route.port, WEBSOCKET) as websocket, websocket.makefile("rb") as echoes:
        while echoes.readline().strip():
            continue
        rig.wait_for(in_flight={"a.1": 3})
        take_out(rig, route, reload=reload)
        for _ in range(3):
            upload.send(b"x")
            download.read(2**25)  # more than all the buffers on its way hold
            websocket.sendall(b"\x81\x81\0\0\0\0x")
            assert echoes.read(3) == b"\x81\x01x"
            assert rig.close_silent("a.1") == 0
    upload.send(b"x")
    assert read(upload).text == sha256(b"xxxx").hexdigest()


@pytest.mark.slow
@pytest.mark.parametrize("reload", [False, True])
def test_of_two_grpc_calls_on_one_connection_only_the_silent_one_is_closed(rig, a, key, reload):
    route, requests = rig.route(a, grpc=True), queue.SimpleQueue()
    rig.start(route)
    channel = rig.channel(route.grpc_port)
    silent = channel.unary_stream("/t/Events")(key.encode(), PATIENCE)
    assert next(silent) == b"first"
    echoes = channel.stream_stream("/t/Echo")(iter(requests.get, None), PATIENCE)
    rig.wait_for(in_flight={"a.1": 2})
    take_out(rig, route, reload=reload)
    closed = []
    for _ in range(3):
        requests.put(b"x")
        assert next(echoes) == b"x"
        closed.append(rig.close_silent("a.1"))
    requests.put(None)
    assert (closed, list(echoes)) == ([0, 1, 0], [])
    assert silent.code().name not in ("OK", "DEADLINE_EXCEEDED")
    rig.wait_for(in_flight={})


@pytest.mark.slow
@pytest.mark.parametrize("waited", [False, True])
def test_only_a_request_that_waits_for_its_own_body_is_a_stalled_upload(rig, a, key, waited):
    route, requests = rig.route(a, grpc=True), queue.SimpleQueue()
    rig.start(replace(route, servers=()) if waited else route)
    head = f"POST /%s/{key} HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\nbody".encode()
    chunked = b"POST /digest HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n"
    others = head % (b"gate", 2**32), head % (b"gate", 4), head % (b"events", 100), WEBSOCKET
    with ExitStack() as clients:
        unread, *_ = [clients.enter_context(send(route.port, one)) for one in others]
        uploads = [clients.enter_context(send(route.port, one)) for one in (UPLOAD, chunked)]
        call = rig.channel(route.grpc_port).stream_stream("/t/Echo")(iter(requests.get, None))
        clients.callback(requests.put, None)
        if waited:
            rig.wait_for(waiting=7)
            rig.apply(route)
        rig.wait_for(in_flight={"a.1": 7})
        unread.settimeout(0.5)
        with suppress(TimeoutError):  # The server does not read it.
            while True:
                unread.sendall(bytes(2**20))
        assert sum(rig.close_silent("a.1", only_uploads=True) for _ in range(3)) == 2
        for upload in uploads:
            with suppress(ConnectionResetError):
                assert b" 200 " not in upload.recv(4096)
        rig.wait_for(in_flight={"a.1": 5})
        assert not call.done()


@pytest.mark.slow
def test_many_silent_clients_are_closed_at_once(rig, a, key):
    route = rig.route(a)
    rig.start(route)
    for _ in range(100):
        rig.stream(route.port, key)
    take_out(rig, route, reload=False)
    assert [rig.close_silent("a.1") for _ in range(2)] == [0, 100]
    rig.wait_for(in_flight={})


def test_with_no_haproxy_it_fails_as_the_counts_do(rig):
    with pytest.raises(FrontError, match="HAProxy is not running"):
        rig.close_silent("a.1")
