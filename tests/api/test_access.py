"""Who may use the socket, and how much."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.support import server
from tests.support.waiting import PATIENCE

ASK = """
import os, socket, sys
path, request, uid, *groups = sys.argv[1:]
client = socket.socket(socket.AF_UNIX)
os.setgroups([int(group) for group in groups]); os.setgid(int(uid)); os.setuid(int(uid))
client.connect(path)
client.sendall(f"{request} HTTP/1.0\\r\\n\\r\\n".encode())
print(client.recv(100).split()[1].decode())
"""


def connect(node):
    client = socket.socket(socket.AF_UNIX)
    client.connect(str(node.socket))
    client.settimeout(PATIENCE)
    return client


@pytest.mark.skipif(os.geteuid() != 0, reason="needs several users")
def test_only_root_the_service_user_and_its_group_may_command(node):
    def ask(request, uid, *groups):
        argv = [sys.executable, "-c", ASK, node.socket, request, str(uid), *map(str, groups)]
        return int(subprocess.run(argv, capture_output=True, check=True).stdout)

    node.run({"a": server.slot()}, unprivileged=True)
    owner = node.socket.stat()
    for path in (node.folder, node.runtime_dir, node.socket):
        path.chmod(0o777)  # someone has been careless
    allowed = [(0,), (owner.st_uid,), (4321, owner.st_gid)]
    assert [ask("POST /v1/reload", *who) for who in allowed] == [200] * 3
    assert [e["uid"] for e in node.events() if e["kind"] == "command"] == [0, owner.st_uid, 4321]
    for request in ("POST /v1/reload", "GET /v1/status", "GET /v1/slots/a/logs", "GET /v1/bundle"):
        assert ask(request, 4321, 4322) == 403
    assert ask("GET /v1/slots/a/ready", 4321) == 200


def test_bad_requests_get_an_error_and_change_nothing(node):
    pid = node.run({"a": server.slot()})["a"]["pid"]
    bad = [
        ("POST", "/v1/stop", b"{", 400),
        ("POST", "/v1/stop", {}, 400),
        ("POST", "/v1/stop", {"slots": "a"}, 400),
        ("POST", "/v1/stop", {"slots": ["a", "b"]}, 404),
        ("POST", "/v1/stop", b"[" * 100_000, 400),
        ("POST", "/v1/stop", {"slots": ["a" * 140_000]}, 413),
        ("GET", "/v1/stop", None, 405),
        ("GET", "/v1/slots/..%2F..%2Fetc/logs", None, 404),
        ("GET", "/v1/slots/a/logs?lines=-1", None, 400),
    ]
    for method, path, body, status in bad:
        reply = node.api(method, path, body)
        assert (reply.status, bool(reply.json["error"])) == (status, True), path
    with connect(node) as client:
        client.sendall(b"\x00\xff garbage\r\n\r\n")
        assert b" 400 " in client.recv(100)
    assert node.slot("a")["pid"] == pid


def test_slow_and_numerous_clients_lock_no_one_out(node):
    old = node.run({"a": server.slot()})["a"]
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(node)) for _ in range(400)]
        for client in clients[-100:]:
            client.sendall(b"POST /v1/stop HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
        os.kill(old["pid"], signal.SIGKILL)
        node.wait_state("a", "ready", other_than_pid=old["pid"])
        assert clients[0].recv(1) == b""
        assert len(os.listdir(f"/proc/{node.daemon_pid}/fd")) < 200


def test_followers_leave_room_for_commands(node):
    node.run({"a": server.slot()})
    with contextlib.ExitStack() as stack:
        answers = []
        for _ in range(130):
            client = stack.enter_context(connect(node))
            client.sendall(b"GET /v1/events?follow=1 HTTP/1.0\r\n\r\n")
            answers.append(int(client.recv(100).split()[1]))
        assert answers == [200] * 96 + [409] * 34
        assert node.ctl("restart", "a").returncode == 0
