"""Every process test trusts the harness to see a leak, so show that it does."""

import signal
import subprocess

from tests.support import server
from tests.support.leaks import Marker
from tests.support.ports import PortBlock
from tests.support.waiting import alive, until


def test_children_are_found_and_killed_however_they_hide(tmp_path):
    marker, pid_file = Marker(), tmp_path / "pids"
    flags = [f"--child={kind}" for kind in server.CHILDREN]
    command = server.slot(*flags, "--pid-file", pid_file, "--exit=0", "--port=0")["command"]
    command.remove("--port={http_port}")
    try:
        subprocess.run(command, preexec_fn=marker.apply, stdout=subprocess.DEVNULL, check=True)
        children = set(map(int, pid_file.read_text().split()))
        assert len(children) == len(server.CHILDREN)
        assert {process.pid for process in marker.processes()} == children
        assert Marker().processes() == []
    finally:
        marker.kill_all()
    assert not any(map(alive, children))


def test_a_zombie_is_dead():
    with subprocess.Popen(["sleep", "60"]) as child:
        assert alive(child.pid)
        child.send_signal(signal.SIGKILL)
        until(lambda: not alive(child.pid), "the unreaped child to count as dead")


def test_port_blocks_do_not_overlap():
    blocks = [PortBlock() for _ in range(8)]
    ports = [port for block in blocks for port in (*block.pool, block.take())]
    for block in blocks:
        block.release()
    assert len(set(ports)) == len(ports)
