"""Fronts come and go, and so do daemons and HAProxy's own processes."""

import asyncio
import itertools
import os
import resource
import signal
import socket
import stat
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256

import psutil
import pytest

from tests.front.rig import HOST, ask, ask_on, read
from tests.support import nobody
from tests.support.load import Load
from tests.support.programs import program
from tests.support.waiting import PATIENCE, alive, until
from trtllmd.front import haproxy, master
from trtllmd.front.routes import FrontError

pytestmark = pytest.mark.slow


def refuses(port, host=HOST):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) != 0


def files(rig):
    return {path.name: path.stat().st_ino for path in rig.folder.iterdir()}


def test_a_reload_breaks_no_stream_and_no_idle_connection(rig, a, b, key):
    route, other = rig.route(a, grpc=True), rig.route(b, name="other")
    rig.start(route)
    kept, channel = rig.connect(route.port), rig.channel(route.grpc_port)
    assert ask_on(kept).text == "a.1"
    stream = rig.stream(route.port, key)
    events = channel.unary_stream("/t/Events")(key.encode(), PATIENCE)
    assert next(events) == b"first"

    rig.apply(route, other)
    assert ask(other.port).text == "b.1"
    rig.apply(replace(route, servers=(b.server,)))
    assert refuses(other.port)
    # The first worker has this connection, and has never heard of b.
    assert ask_on(kept).text == "b.1"
    assert channel.unary_unary("/t/Name")(b"", PATIENCE) == b"b.1"
    rig.wait_for(in_flight={"a.1": 2, "b.1": 0}, requests=5)

    a.open(key)
    assert (stream.read(), list(events)) == (b"data: last\n", [b"last"])
    channel.close()
    rig.close_connections()
    rig.wait_for_one_worker(replace(route, servers=(b.server,)))
    rig.new_daemon()
    rig.wait_for(in_flight={"b.1": 0}, requests=5, errors=0)


def test_held_requests_outlast_reloads_unless_their_front_is_removed(rig, a):
    route, other = rig.route(grpc=True), rig.route(name="other")
    rig.start(route, other)
    body = bytes(2_000_000)
    held, orphan = rig.later(ask, route.port, "/digest", body), rig.send(other.port)
    call_channel = rig.channel(route.grpc_port)
    call = call_channel.unary_unary("/t/Name").future(b"", PATIENCE)
    rig.wait_for(waiting=2)
    rig.wait_for("other", waiting=1)

    rig.apply(route)
    assert read(orphan).error == (503, "this front was removed")
    rig.apply(route, other)
    rig.wait_for(waiting=2, waits=2)
    rig.apply(replace(route, servers=(a.server,)), other)
    assert (held.result().text, call.result()) == (sha256(body).hexdigest(), b"a.1")
    rig.close_connections()
    call_channel.close()
    rig.wait_for_one_worker(replace(route, servers=(a.server,)), other)
    rig.wait_for(waiting=0, waits=2, requests=2)


def test_uploads_and_calls_that_begin_to_wait_among_reloads_are_all_answered(rig, a, patient):
    route, other, body = rig.route(grpc=True), rig.route(name="other"), bytes(2_000_000)
    rig.start(route)
    name = rig.channel(route.grpc_port).unary_unary("/t/Name")
    uploads, calls = [], []
    with Load(lambda: calls.append(name.future(b"", PATIENCE)) if len(calls) < 500 else None):
        for others in [(other,), ()] * 2:
            uploads += (rig.later(ask, route.port, "/digest", iter([body])) for _ in range(4))
            rig.apply(route, *others)
    rig.wait_for(waiting=len(uploads) + len(calls))
    rig.apply(replace(route, servers=(a.server,)))
    assert {upload.result().text for upload in uploads} == {sha256(body).hexdigest()}
    assert {call.result() for call in calls} == {b"a.1"}
    everyone = len(uploads) + len(calls)
    rig.wait_for(in_flight={"a.1": 0}, requests=everyone, waits=everyone, errors=0)


def test_a_connection_to_an_old_worker_waits_for_a_server_that_comes_later(rig, a, b):
    route, other = rig.route(a), rig.route(name="other")
    rig.start(route)
    kept = rig.connect(route.port)
    assert ask_on(kept).text == "a.1"
    rig.apply(replace(route, servers=()), other)
    held = rig.later(ask_on, kept)
    rig.wait_for(waiting=1)
    rig.apply(replace(route, servers=(b.server,)))
    assert (held.result().text, held.result().headers["Connection"]) == ("b.1", "close")
    rig.wait_for_one_worker(replace(route, servers=(b.server,)))


def test_a_reload_closes_a_grpc_connection_with_no_call_but_not_a_silent_stream(rig, a, key):
    route = rig.route(a, grpc=True)
    rig.start(route)
    events = rig.channel(route.grpc_port).unary_stream("/t/Events")(key.encode(), PATIENCE)
    assert next(events) == b"first"
    with socket.create_connection((HOST, route.grpc_port), PATIENCE) as client:
        empty_settings = b"\0\0\0\4\0\0\0\0\0"
        client.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + empty_settings)
        assert client.recv(4096)
        rig.apply(route, rig.route(name="other"))
        client.sendall(empty_settings)  # An idle connection is told to go away only once it stirs.
        assert client.recv(4096)
        with suppress(ConnectionError):
            client.sendall(b"\0\0\0\4\1\0\0\0\0")  # It acknowledges HAProxy's settings.
            while client.recv(4096):
                pass
    a.open(key)
    assert list(events) == [b"last"]


def test_reloads_do_not_prolong_a_hold(rig):
    route, other = rig.route(hold=0.7), rig.route(name="other")
    rig.start(route)
    held, turns = rig.later(ask, route.port), itertools.cycle([(route, other), (route,)])
    until(lambda: rig.apply(*next(turns)) or held.done(), "the refusal")
    assert held.result().error == (503, "it is loading")


def test_no_request_fails_under_steady_changes(rig, a, b):
    route, other = rig.route(a, grpc=True), rig.route(b, name="other")
    rig.start(route)
    kept, name = rig.connect(route.port), rig.channel(route.grpc_port).unary_unary("/t/Name")

    def request():
        assert ask_on(kept, body=b"x").status == ask(route.port).status == 200
        assert name(b"", PATIENCE) in (b"a.1", b"b.1")

    requests = []
    with Load(request):
        for servers in [(b.server,), (), (a.server, b.server), (a.server,)]:
            for others in [(), (other,)]:
                rig.apply(replace(route, servers=servers), *others)
                requests.append(rig.counts().requests)
    assert (requests, rig.counts().errors) == (sorted(requests), 0)


def test_applying_the_same_routes_touches_nothing_even_for_a_new_daemon(rig, a):
    route = rig.route(a, grpc=True)
    rig.start(route)
    before = rig.workers(), files(rig)
    rig.new_daemon()
    rig.apply(route)
    assert (rig.workers(), files(rig)) == before
    assert {stat.S_IMODE(path.stat().st_mode) for path in rig.folder.iterdir()} == {0o600}


def test_a_change_that_was_cut_short_anywhere_is_finished_or_undone(rig, a, b, monkeypatch):
    route = rig.route(a)
    old, new = [route], [replace(route, servers=(b.server,)), rig.route(a, name="other")]
    rig.start(*old)
    ask_master, left = master.Master.ask, -1

    async def mortal(self, line):
        nonlocal left
        for command in line.split("; ") if "show" not in line else []:
            if (left := left - 1) == -1:
                raise asyncio.CancelledError
            await ask_master(self, command)
        if left == 0:
            left = -1
            raise asyncio.CancelledError
        return await ask_master(self, line) if "show" in line else ""

    monkeypatch.setattr(master.Master, "ask", mortal)
    for steps, goal in itertools.product(range(1, 7), [new, old]):
        left = steps
        with suppress(asyncio.CancelledError):
            rig.apply(*new)
        left = -1
        rig.new_daemon()
        rig.apply(*goal)
        for one in goal:
            assert {ask(one.port).text for _ in range(3)} == {one.servers[0].name}
        assert refuses(new[1].port) == (goal is old)
        rig.apply(*old)


def test_a_port_that_is_held_leaves_the_other_fronts_serving(rig, a, b):
    route, other = rig.route(a), rig.route(b, name="other")
    rig.start(route)
    with socket.create_server((HOST, other.port), reuse_port=True):
        cause = f"the front of other can't listen on {HOST}:{other.port}: it is held by pid "
        with pytest.raises(FrontError, match=f"^{cause}{os.getpid()} ") as raised:
            rig.apply(replace(route, servers=(b.server,)), other)
        assert list(raised.value.causes) == ["other"]
        assert ask(route.port).text == "b.1"

        rig.stop()
        rig.haproxy.write([route, other])
        rig.launch()
        with pytest.raises(FrontError, match=cause):
            rig.apply(route, other)
        assert (ask(route.port).text, len(rig.workers())) == ("a.1", 1)
    rig.apply(route, other)
    assert ask(other.port).text == "b.1"


def test_fronts_can_swap_ports_and_move_to_another_address(rig, a, b):
    one, two = rig.route(a), rig.route(b, name="two")
    rig.start(one, two)
    one, two = replace(one, port=two.port), replace(two, port=one.port)
    rig.apply(one, two)
    assert (ask(one.port).text, ask(two.port).text) == ("a.1", "b.1")
    # The same address in other words: HAProxy's own listener is in its way, as for 0.0.0.0.
    rig.apply(replace(one, address=f"::ffff:{HOST}"), two)
    assert ask(one.port).text == "a.1"
    rig.apply(replace(one, address="127.0.0.2"), two)
    assert (refuses(one.port), ask(one.port, host="127.0.0.2").text) == (True, "a.1")
    with pytest.raises(FrontError, match="the front of chat has it"):
        rig.apply(one, replace(two, port=one.port))


def test_haproxy_runs_with_no_route_at_all(rig, a):
    route = rig.route(a)
    rig.start()
    rig.apply(route)
    assert ask(route.port).text == "a.1"
    rig.apply()
    assert refuses(route.port)
    rig.wait_for_one_worker()
    assert rig.run(rig.haproxy.counts()) == {}
    sockets = sorted(path.stem.rpartition(".")[2] for path in rig.folder.glob("*.sock"))
    assert sockets == ["answers", "listeners", "master"]


def test_a_config_that_haproxy_refuses_leaves_the_last_one_serving(rig, a, b, monkeypatch):
    route = rig.route(a)
    rig.start(route)
    with monkeypatch.context() as patch:
        patch.setitem(haproxy._SCRIPTS, "room.lua", "not Lua")
        with pytest.raises(FrontError, match="refused its new config"):
            rig.apply(replace(route, servers=(b.server,)))
    assert ask(route.port).text == "b.1"
    rig.apply(route, other := rig.route(b, name="other"))
    assert (ask(route.port).text, ask(other.port).text) == ("a.1", "b.1")


@pytest.mark.parametrize("victim", ["master", "worker"])
def test_when_a_process_is_killed_all_end_and_the_files_bring_back_the_last_routes(
    rig, a, b, key, victim
):
    route, other = rig.route(a), rig.route(name="other")
    rig.start(route)
    rig.stream(route.port, key)  # keeps an old worker
    rig.apply(route, other)
    rig.apply(replace(route, servers=(b.server,)), replace(other, holds=False, reason="stopped"))
    pids = [rig.process.pid, *rig.workers()]

    os.kill(rig.process.pid if victim == "master" else rig.current(), signal.SIGKILL)
    until(lambda: not any(map(alive, pids)), "all of HAProxy to end")
    with pytest.raises(FrontError, match="HAProxy is not running"):
        rig.counts()
    rig.stop()
    rig.launch()
    until(lambda: not refuses(route.port) and not refuses(other.port), "HAProxy")
    assert (ask(route.port).text, ask(other.port).error) == ("b.1", (503, "stopped"))


def test_a_worker_that_was_ended_politely_is_replaced(rig, a, key):
    route, other = rig.route(a), rig.route(name="other")
    rig.start(route)
    rig.stream(route.port, key)  # keeps an old worker, and so the master
    rig.apply(route, other)
    os.kill(rig.current(), signal.SIGTERM)
    until(lambda: rig.current() is None, "the worker to end")
    with pytest.raises(FrontError, match="HAProxy has no worker"):
        rig.counts()
    rig.apply(route, other)
    assert ask(route.port).text == "a.1"


def test_questions_to_a_worker_that_is_gone_leave_the_master_no_session(rig):
    rig.start(rig.route())
    process, cli = psutil.Process(rig.process.pid), rig.master()
    before = process.num_fds()
    for _ in range(200):
        assert "Can't find" in rig.run(cli.ask_worker(2**22 + 1, "show stat", "show info"))
    until(lambda: process.num_fds() <= before, "the sessions to end")


def test_a_frozen_haproxy_costs_one_deadline(rig, a, monkeypatch):
    route = rig.route(a)
    rig.start(route)
    [worker] = rig.workers()
    os.kill(worker, signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch, pytest.raises(FrontError, match="gave no answer"):
            patch.setattr(master, "TIMEOUT", 0.2)
            rig.apply(route)
    finally:
        os.kill(worker, signal.SIGCONT)
    rig.apply(route)


def test_servers_change_even_if_the_files_can_not_be_written(rig, a, b):
    route = rig.route(a)
    rig.start(route)
    (rig.folder / "haproxy.cfg").unlink()
    (rig.folder / "haproxy.cfg").mkdir()
    rig.apply(route := replace(route, servers=(b.server,)))
    assert ask(route.port).text == "b.1"
    with pytest.raises(FrontError, match="can't keep HAProxy's files in"):
        rig.apply(route, rig.route(a, name="added"))
    assert ask(route.port).text == "b.1"


def test_an_ordinary_user_with_1024_files_holds_many_requests_in_little_memory(rig, a):
    route, many = rig.route(), 500  # three descriptors each
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    rig.haproxy.write([route])
    nobody.give(rig.top)
    rig.launch([program("prlimit"), f"--nofile=1024:{hard}", *nobody.prefix()])
    until(lambda: not refuses(route.port), "HAProxy")
    held = [rig.send(route.port) for _ in range(many)]
    rig.wait_for(waiting=many)
    [worker] = map(psutil.Process, rig.workers())
    assert worker.uids().effective != 0
    assert worker.memory_info().rss < 100 << 20
    rig.apply(replace(route, servers=(a.server,)))
    assert {read(connection).text for connection in held} == {"a.1"}


def start_with_few_files(rig, monkeypatch, *routes):
    """Starts an HAProxy that has 1,024 files, and so 256 connections for clients."""
    with monkeypatch.context() as patch:
        patch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
        rig.new_daemon()
    rig.start(*routes, prefix=[program("prlimit"), "--nofile=1024"])


def test_a_room_does_not_shrink_with_the_number_of_fronts(rig, a, monkeypatch):
    route, *others = (rig.route(name=f"front-{number}") for number in range(10))
    start_with_few_files(rig, monkeypatch, route, *others)
    held = [rig.send(route.port) for _ in range(100)]
    rig.wait_for(route.name, waiting=100)
    rig.apply(replace(route, servers=(a.server,)), *others)
    assert {read(connection).text for connection in held} == {"a.1"}


def test_one_of_80_fronts_holds_1000_requests(rig, a, request, patient):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 8192:
        pytest.skip("too few open files are allowed here")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 8192), hard))
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard)))
    route, *others = (rig.route(name=f"front-{number}") for number in range(80))
    rig.start(route, *others[1:])
    held = [rig.send(route.port) for _ in range(1000)]
    rig.wait_for(route.name, waiting=1000)
    assert ask(route.port).error == (503, "too many requests are waiting: it is loading")
    rig.apply(route, *others)
    rig.apply(replace(route, servers=(a.server,)), *others)
    assert {read(connection).text for connection in held} == {"a.1"}


def test_idle_connections_and_waiting_calls_leave_room_for_other_fronts(rig, a, monkeypatch):
    flooded = [rig.route(a, name=name) for name in ("one", "two")]
    asleep, route = rig.route(name="asleep", grpc=True), rig.route(a)
    start_with_few_files(rig, monkeypatch, *flooded, asleep, route)
    for one in flooded:
        for _ in range(300):
            with suppress(ConnectionError):
                rig.connect(one.port).connect()
    name = rig.channel(asleep.grpc_port).unary_unary("/t/Name")
    calls = [name.future(b"", PATIENCE) for _ in range(100)]
    until(lambda: (seen := rig.counts("asleep")).waiting + seen.refused == len(calls), "the calls")
    assert ask(route.port).text == "a.1"
    with pytest.raises(ConnectionError):
        ask(flooded[0].port)
    rig.close_connections()
    until(lambda: int(rig.worker().fronts["http:one"]["scur"]) == 0, "the connections to close")
    assert ask(flooded[0].port).text == "a.1"
