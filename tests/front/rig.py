"""A real HAProxy with servers behind it and clients before it, driven from plain test code."""

import http.client
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import uvloop

from tests.support.ports import PortBlock
from tests.support.programs import program
from tests.support.waiting import PATIENCE, alive, until
from trtllmd.common.folder_calls import FolderCalls
from trtllmd.front.haproxy import Haproxy
from trtllmd.front.master import Master
from trtllmd.front.routes import Route, Server
from trtllmd.front.worker import read_worker

HOST = "127.0.0.1"
USUAL_HEADERS = {"host", "accept-encoding", "x-forwarded-for"}


class Answer(NamedTuple):
    status: int
    text: str
    headers: http.client.HTTPMessage

    @property
    def error(self):
        """Returns the status and the message of an error in OpenAI's shape."""
        assert self.headers["Content-Type"] == "application/json"
        return self.status, json.loads(self.text)["error"]["message"]


def connect(port, host=HOST):
    return http.client.HTTPConnection(host, port, timeout=PATIENCE)


def read(connection):
    reply = connection.getresponse()
    return Answer(reply.status, reply.read().decode(), reply.headers)


def ask_on(connection, path="/", body=None):
    connection.request("GET" if body is None else "POST", path, body)
    return read(connection)


def ask(port, path="/", body=None, host=HOST):
    with closing(connect(port, host)) as connection:
        return ask_on(connection, path, body)


class Upstream:
    def __init__(self, server):
        self.server = server
        ports = [str(port) for port in (server.port, server.grpc_port) if port]
        script = Path(__file__).with_name("upstream.py")
        self._process = subprocess.Popen(
            [sys.executable, script, server.name, server.host, *ports],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout.readline() == b"listening\n"

    def open(self, key):
        ask(self.server.port, f"/open/{key}", host=self.server.host)

    def seen(self):
        return json.loads(ask(self.server.port, "/seen", host=self.server.host).text)

    def kill(self):
        with self._process:
            self._process.kill()


def haproxy_program():
    """HAPROXY in the environment names another build to test."""
    return os.environ.get("HAPROXY") or program("haproxy")


class Rig:
    def __init__(self):
        self.executable = haproxy_program()
        self._stack = ExitStack()
        self.top = Path(tempfile.mkdtemp(prefix="front-"))
        self._stack.callback(shutil.rmtree, self.top)
        # Too long for a socket's path, and with all that a config would have to quote.
        self.folder = self.top / f"it's a #$HOME, {'long' * 30}"
        self.log = self.top / "log"
        self.output = None  # With this descriptor, HAProxy writes there instead.
        self._threads = self._stack.enter_context(ThreadPoolExecutor(64))
        self._connections = self._stack.enter_context(ExitStack())
        self._ports = PortBlock()
        self._stack.callback(self._ports.release)
        self._free = iter(self._ports.pool)
        self._loop = self._stack.enter_context(closing(uvloop.new_event_loop()))
        self.haproxy, self.process = Haproxy(self.folder), None

    def close(self):
        """Gives HAProxy's log."""
        self.stop()
        log = self.log.read_text() if self.log.exists() else ""
        self._stack.close()
        return log

    def port(self):
        return next(self._free)

    def route(self, *upstreams, name="chat", grpc=False, **fields):
        fields = {
            "address": HOST,
            "port": self.port(),
            "grpc_port": self.port() if grpc else None,
            "hold": PATIENCE,
            "holds": True,
            "reason": "it is loading",
            "retry_after": 7,
        } | fields
        return Route(name, servers=tuple(one.server for one in upstreams), **fields)

    def upstream(self, name, *, grpc=False, host=HOST, at=None):
        """`at` is a Server whose ports it takes."""
        ports = (at.port, at.grpc_port) if at else (self.port(), self.port() if grpc else None)
        upstream = Upstream(Server(name, host, *ports))
        self._stack.callback(upstream.kill)
        return upstream

    def start(self, *routes, prefix=()):
        self.haproxy.write(routes)
        self.launch(prefix)
        self.apply(*routes)

    def launch(self, prefix=()):
        with self.log.open("a") as log:
            argv = [*prefix, *self.haproxy.argv(self.executable)]
            env, output = self.haproxy.environment(os.environ), self.output or log
            self.process = subprocess.Popen(
                argv, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    def stop(self):
        if self.process:
            workers = self.workers()
            self.process.kill()
            self.process.wait()
            until(lambda: not any(map(alive, workers)), "the workers to follow their master")
            self.process = None

    def workers(self):
        with suppress(psutil.NoSuchProcess):
            return [child.pid for child in psutil.Process(self.process.pid).children()]
        return []

    def master(self):
        return Master(self.folder, FolderCalls(str(self.folder)))

    def current(self):
        return self.run(self.master().processes()).current

    def worker(self):
        """What the current one says of itself."""
        return self.run(read_worker(self.master(), self.current()))

    def new_daemon(self):
        self.haproxy = Haproxy(self.folder)

    def run(self, coroutine):
        return self._loop.run_until_complete(coroutine)

    def apply(self, *routes):
        self.run(self.haproxy.apply(routes))

    def counts(self, name="chat"):
        return self.run(self.haproxy.counts())[name]

    def close_silent(self, server, seconds=0, only_uploads=False):
        """With no seconds, it closes what has not moved since the last call."""
        return self.run(self.haproxy.close_silent(server, seconds, only_uploads))

    def wait_for(self, name="chat", **wanted):
        def there():
            counts = self.counts(name)
            return all(getattr(counts, key) == value for key, value in wanted.items())

        until(there, lambda: f"{wanted} in {self.counts(name)}")

    def wait_for_one_worker(self, *routes):
        """The daemon applies its routes again from time to time, and that ends idle old workers."""
        until(lambda: self.apply(*routes) or len(self.workers()) == 1, "the old workers to end")

    def later(self, call, *args, **kwargs):
        return self._threads.submit(call, *args, **kwargs)

    def connect(self, port):
        return self._connections.enter_context(closing(connect(port)))

    def close_connections(self):
        self._connections.close()

    def send(self, port, path="/", headers=None):
        """A request whose answer is still to be read."""
        connection = self.connect(port)
        connection.request("GET", path, headers=headers or {})
        return connection

    def stream(self, port, key):
        """One that has begun."""
        reply = self.send(port, f"/events/{key}").getresponse()
        assert reply.readline() == b"data: first\n"
        return reply

    def channel(self, port):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        channel = pytest.importorskip("grpc").insecure_channel(f"{HOST}:{port}", options)
        return self._stack.enter_context(channel)
