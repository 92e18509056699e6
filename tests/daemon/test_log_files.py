"""Nothing that a server prints, and no state of the disk, harms it."""

import json
import os
import signal
import subprocess

import pytest

from tests.support import server
from tests.support.programs import program
from tests.support.waiting import alive, until
from trtllmd.logs.writer import log_parts


def test_logs_rotate_with_no_daemon_running(node):
    slot = node.run({"a": server.slot()}, node={"log_max_size": "100KiB", "log_keep": 2})["a"]
    node.kill_both()
    node.ask(slot, "/control/flood", lines=10_000)
    current = node.log_dir / "a" / "current.log"
    until(lambda: current.exists() and b"flood 000010000" in current.read_bytes(), "the last line")
    parts = list((node.log_dir / "a").glob("0*.log"))
    assert (len(parts), max(part.stat().st_size for part in parts)) == (3, 102400)
    numbers = [int(line.split()[1]) for line in node.log("a").splitlines()]
    assert numbers == list(range(numbers[0], 10_001))
    assert node.run()["a"]["pid"] == slot["pid"]


def test_a_flood_and_binary_output_are_kept_whole(node):
    node.run({"a": server.slot("--binary", "--flood=200000")})
    assert node.ctl("stop", "a").returncode == 0
    log = (node.log_dir / "a" / "current.log").read_bytes()
    assert bytes(range(256)) in log
    assert log.count(b"\nflood ") == 200_000


def test_a_full_disk_stops_no_server_and_no_restart(node):
    unshare = ["unshare", "--mount"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("can't make a mount namespace here")
    disk = node.folder / "disk"
    disk.mkdir()
    small = [*unshare, "sh", "-c", f'mount -t tmpfs -o size=256k small {disk} && exec "$@"', "sh"]
    folders = {"log_dir": disk / "log", "state_dir": disk / "state"}
    old = node.run({"a": server.slot(), "b": server.slot()}, node=folders, prefix=small)
    assert node.ask("a", "/control/flood", lines=50_000).status == 200

    os.kill(old["b"]["pid"], signal.SIGKILL)
    node.wait_state("b", "ready", other_than_pid=old["b"]["pid"])
    assert "No space left" in " ".join(node.status()["daemon"]["warnings"])
    daemon = node.daemon_pid
    os.kill(daemon, signal.SIGKILL)
    node.wait_daemon(daemon)
    assert node.ctl("restart", "b").returncode == 0
    assert alive(old["a"]["pid"])
    assert node.stop() == 0


@pytest.mark.parametrize("is_adopted", [False, True])
def test_failed_copies_leave_the_serving_log_alone_and_all_are_forwarded(node, is_adopted):
    def forwarded():
        entries = (json.loads(line) for line in node.output().splitlines() if '"output"' in line)
        return [(one["launch"], one["event"]) for one in entries if one["event"].startswith("hi ")]

    node.settings["haproxy"], port = program("haproxy"), node.ports.take()
    good, logs = {"a": server.slot("--say=hi 1", front=port)}, node.log_dir / "a"
    node.run(good, node={"log_keep": 1, "log_to": "stdout"})
    if is_adopted:
        assert node.ctl("upgrade").returncode == 0
    for number in (2, 3, 4):
        bad = server.slot(f"--say=hi {number}", "--exit=1", front=port)
        assert node.reload({"a": bad}).returncode == 1
    assert node.reload(good).returncode == 0
    node.ask("a", "/control/print", line="hi again")

    wanted = [(1, "hi 1"), (1, "hi again"), (2, "hi 2"), (3, "hi 3"), (4, "hi 4")]
    until(lambda: sorted(forwarded()) == wanted, lambda: f"all lines in {forwarded()}")
    assert log_parts(str(logs)) == [(1, 0), (3, 0), (4, 0)]
    assert os.readlink(logs / "current.log") == "000001-000.log"
    assert "hi 1" in node.ctl("logs", "a").stdout

    assert node.ctl("restart", "a").returncode == 0
    assert log_parts(str(logs)) == [(1, 0), (4, 0), (5, 0)]
    assert node.ctl("restart", "a").returncode == 0
    assert log_parts(str(logs)) == [(5, 0), (6, 0)]
