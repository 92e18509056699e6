"""A gateway process that is stopped is resumed, and one that hangs is replaced."""

import asyncio
import os
import signal
import socket
from types import SimpleNamespace

import pytest

from tests.gateway import upstream
from trtllmd.common.folder_calls import FolderCalls
from trtllmd.common.tasks import first
from trtllmd.node.fronts import gateway_probe


def test_a_stopped_gateway_is_resumed_and_its_probe_leaves_no_trace(node, gateway):
    gateway.start({"a": upstream.slot()})
    pid = node.status()["daemon"]["gateway"]["pid"]
    os.kill(pid, signal.SIGSTOP)
    assert gateway.chat("a")
    assert node.status()["daemon"]["gateway"]["pid"] == pid
    assert len(gateway.logged(1)) == 1 and node.log("_gateway") == ""


@pytest.mark.parametrize(("state", "hangs"), [("deaf", True), ("well", False), ("gone", False)])
def test_only_a_socket_that_ignores_its_clients_is_taken_for_hung(
    tmp_path, monkeypatch, state, hangs
):
    async def watch():
        async def hang_up():
            for _ in range(20):
                (await asyncio.get_running_loop().sock_accept(listener))[0].close()

        group = SimpleNamespace(child=None)
        probing = gateway_probe.until_hung(group, path, FolderCalls(str(tmp_path)))
        waits = {"deaf": [], "well": [hang_up], "gone": [lambda: asyncio.sleep(0.2)]}[state]
        return await first(probing, *(wait() for wait in waits)) == 0

    monkeypatch.setattr(gateway_probe, "_INTERVAL", 0)
    monkeypatch.setattr(gateway_probe, "_TIMEOUT", 0.01 if hangs else 60)
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "gateway.http"
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listener:
        if state != "gone":
            listener.bind(path.name)
            listener.listen()
        assert asyncio.run(watch()) == hangs
