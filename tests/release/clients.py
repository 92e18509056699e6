"""What the release tests ask of a node, as its clients and its operator would."""

import http.client
import os
import signal
import socket

from tests.support.daemon import exchange
from tests.support.waiting import PATIENCE, until


def wait_for_front(port):
    def is_open():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    until(is_open, f"a front on port {port}")


def infer(port):
    """Returns the small server's answer through a front, which holds its version and its pid."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    reply = exchange(connection, "GET", "/infer")
    assert reply.status == 200, reply
    return reply.json


def ctl(node, *args):
    """Runs a command that must succeed, and returns what it printed."""
    done = node.ctl(*args)
    assert done.returncode == 0, done
    return done.stdout


def kill_daemon(node):
    daemon = node.daemon_pid
    os.kill(daemon, signal.SIGKILL)
    node.wait_daemon(other_than_pid=daemon)
