"""Real balancers, configured by `trtllmctl endpoints`."""

import collections
import http.client
import os
import signal
import threading
import time
from contextlib import closing, contextmanager, suppress

import pytest

from tests.support import server
from tests.support.daemon import exchange
from tests.support.programs import run_program, running
from tests.support.triton import INFERENCE
from tests.support.waiting import PATIENCE, until

REPLICAS = {"m-1", "m-2", "m-3"}
CLIENTS, MOST_REQUESTS_EACH = 4, 8000
# Without retries, every request that HAProxy sends to a wrong place fails.
FRONT = """
defaults
    mode http
    retries 0
    timeout connect 60s
    timeout client 60s
    timeout server 60s
frontend front
    bind 127.0.0.1:{port}
    http-response set-header Replica %[srv_name]
    default_backend m
"""


def connect(port):
    return http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)


@contextmanager
def haproxy(node):
    port, config = node.ports.take(), node.folder / "haproxy.cfg"
    config.write_text(FRONT.format(port=port) + node.ctl("endpoints", "--format=haproxy").stdout)

    def listening():
        with suppress(ConnectionError):
            return exchange(connect(port), "GET", "/")

    with running("haproxy", "-db", "-f", config):
        until(listening, "HAProxy")
        yield port


class Load:
    """Keep-alive clients that never retry, and check every answer."""

    def __init__(self, port, probe):
        self._port, self._probe, self._done = port, probe, threading.Event()
        self._threads = [threading.Thread(target=self._client) for _ in range(CLIENTS)]
        self.served, self.failed = [], []

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()
        print(collections.Counter(self.served))

    def _client(self):
        with closing(connect(self._port)) as connection:
            for _ in range(MOST_REQUESTS_EACH):
                if self._done.wait(0.02):
                    return
                try:
                    connection.request("POST", self._probe["path"], self._probe["body"].encode())
                    reply = connection.getresponse()
                    assert self._probe["expect"] in (text := reply.read().decode()), text
                    self.served.append(reply.headers["Replica"])
                except (OSError, http.client.HTTPException, AssertionError) as error:
                    self.failed.append(f"{time.time():.2f}: {error!r}")
                    connection.close()

    def wait_for(self, replicas):
        """Until a fresh run of answers has come from just these."""
        start = len(self.served) + 30
        until(lambda: set(self.served[start:][-30:]) == replicas, f"answers from {replicas}")


@pytest.mark.timeout(300)
@pytest.mark.parametrize("mpi", [5], indirect=True)
def test_no_request_fails_through_a_good_and_a_bad_rollout(node, triton):
    def version(**settings):
        return {"m": triton.slot(replicas=3, drain_delay="3s", **settings)}

    def models():
        return {slot["model_path"] for slot in node.status()["slots"]}

    patient = {"health": {"timeout": "30s"}, "stop_timeout": "60s"}
    node.run(version(), node={"metrics": node.ports.take()}, defaults=patient)
    with haproxy(node) as port, Load(port, INFERENCE) as load:
        load.wait_for(REPLICAS)

        node.write(good := version())
        assert node.ctl("rollout", "m", timeout=150).returncode == 0
        assert models() == {good["m"]["model_repository"]}
        load.wait_for(REPLICAS)

        node.write(version(fail_rank=1))
        assert node.ctl("rollout", "m", timeout=150).returncode == 1
        assert models() == {good["m"]["model_repository"]}
        load.wait_for(REPLICAS)
    assert load.failed == []


def test_a_rollout_lets_the_balancer_take_one_replica_back_before_the_next_leaves(node):
    def version(number):
        return {"m": server.slot(f"--version={number}", replicas=2, drain_delay="2s")}

    node.run(version(1), node={"metrics": node.ports.take()})
    with haproxy(node) as port, Load(port, server.INFERENCE) as load:
        for number in (2, 3):
            assert node.reload(version(number)).returncode == 0
            load.wait_for({"m-1", "m-2"})
    assert load.failed == []


def test_haproxy_takes_in_a_replica_that_starts_later_and_rides_out_a_lost_daemon(node):
    node.run({"m": server.slot(replicas=3)}, node={"metrics": node.ports.take()})
    node.ctl("stop", "m-3")
    with haproxy(node) as port, Load(port, server.INFERENCE) as load:
        load.wait_for(REPLICAS - {"m-3"})
        load.failed.clear()  # HAProxy takes a server for up until its first check
        node.ctl("start", "m-3")
        load.wait_for(REPLICAS)

        keeper, daemon = node.keeper_pid, node.daemon_pid
        os.kill(keeper, signal.SIGSTOP)
        os.kill(daemon, signal.SIGKILL)
        enough = len(load.served) + 600  # 3 s at the least, or six failed checks
        until(lambda: len(load.served) > enough or load.failed, "answers without a daemon")
        os.kill(keeper, signal.SIGCONT)
        node.wait_daemon(other_than_pid=daemon)
        load.wait_for(REPLICAS)
    assert load.failed == []


@pytest.mark.parametrize("listener", [None, "127.0.0.1", "[::1]"])
def test_both_balancers_accept_their_format(node, listener):
    slots = {"m": server.slot(replicas=2), "v1.5_x": server.slot(address="::1")}
    metrics = listener and f"{listener}:{node.ports.take()}"
    node.start(slots, node={"metrics": metrics}, defaults={"autostart": False})
    node.ctl("start", "m-1")
    config = node.folder / "balancer.conf"

    config.write_text(FRONT.format(port=1) + node.ctl("endpoints", "--format=haproxy").stdout)
    run_program("haproxy", "-c", "-dW", "-f", config)

    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    own_files = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    upstreams = node.ctl("endpoints", "--format=nginx").stdout
    front = f"listen 127.0.0.1:{node.ports.take()}; location / {{ proxy_pass http://v1.5_x; }}"
    http_block = f"access_log off; {own_files}\n{upstreams}server {{ {front} }}"
    config.write_text(f"pid nginx.pid; events {{}} http {{ {http_block} }}")
    run_program("nginx", "-t", "-e", "stderr", "-p", node.folder, "-c", config)
