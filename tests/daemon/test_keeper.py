"""Servers outlive the daemon."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

import psutil
import pytest

import trtllmd
from tests.support import server
from tests.support.exclusive import guarded, overlaps
from tests.support.load import Load
from tests.support.waiting import PATIENCE, alive, until


def kill_daemon(node, number=signal.SIGKILL):
    pid = node.daemon_pid
    os.kill(pid, number)
    return node.wait_daemon(other_than_pid=pid)


def pids(node):
    return {name: (slot["state"], slot["pid"]) for name, slot in node.by_name().items()}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
@pytest.mark.parametrize("unprivileged", [False, True], ids=["as-we-are", "unprivileged"])
def test_a_new_daemon_adopts_every_group_with_no_request_or_line_lost(node, number, unprivileged):
    slots = {"a": server.slot("--tick=0.005"), "b": server.slot()}
    a = node.run(slots, args=["--hang-timeout=3"], unprivileged=unprivileged)["a"]
    before = pids(node)
    with Load(lambda: node.ask(a, "/infer").json["answer"]):
        assert kill_daemon(node, number)["daemon"]["respawns"] == 1
    assert pids(node) == before
    numbers = [int(number) for number in re.findall(r"line (\d+)\n", node.log("a"))]
    assert numbers == list(range(1, len(numbers) + 1))
    os.kill(a["pid"], signal.SIGKILL)  # and it is supervised again
    assert node.wait_state("a", "ready", other_than_pid=a["pid"])["restarts"] == 1


def test_the_next_run_adopts_and_reports_the_true_exit_of_what_died_meanwhile(node):
    slots = node.run({"a": server.slot(), "b": server.slot("--shm={shm_prefix}x")})
    node.kill_both()
    node.ask(slots["b"], "/control/exit", code=42)
    until(lambda: not alive(slots["b"]["shim_pid"]), "the shim's exit")
    node.start()
    b = node.wait_state("b", "ready", other_than_pid=slots["b"]["pid"])
    assert (b["restarts"], b["last_failure"]["exit_code"]) == (1, 42)
    assert node.slot("a")["pid"] == slots["a"]["pid"]


def test_the_next_run_applies_what_was_edited_meanwhile(node):
    old = node.run({name: server.slot() for name in "abc"})
    node.kill_both()
    node.start({"a": server.slot(), "b": server.slot("--version=2")})
    node.wait_state("b", "ready", other_than_pid=old["b"]["pid"])
    node.wait(lambda status: len(status["slots"]) == 2, "the removal of c")
    assert node.ask("b", "/info").json["version"] == "2"
    assert (node.slot("a")["pid"], alive(old["c"]["pid"])) == (old["a"]["pid"], False)


@pytest.mark.parametrize("edit", ["[slots\n", "", None], ids=["broken", "emptied", "deleted"])
def test_a_respawned_daemon_carries_on_with_the_config_in_force(node, edit):
    old = node.run({"a": server.slot("--version=7")})["a"]
    node.config.unlink() if edit is None else node.config.write_text(edit)
    kill_daemon(node)
    assert pids(node) == {"a": ("ready", old["pid"])}
    assert node.ctl("restart", "a").returncode == 0
    assert node.ask("a", "/info").json["version"] == "7"


def test_a_respawned_daemon_keeps_every_slots_standing(node):
    gate = node.gate()
    slots = {
        "failed": server.slot("--exit=1", restart={"max_failures": 1}),
        "stopped": server.slot(),
        "started": server.slot(autostart=False),
        "loading": server.slot(f"--gate={gate}"),
    }
    node.start(slots)
    assert node.ctl("stop", "stopped").returncode == node.ctl("start", "started").returncode == 0
    node.wait_state("failed", "failed")
    gate.wait_for_arrival()
    before = pids(node)
    kill_daemon(node)
    assert (pids(node), node.slot("failed")["launch"]) == (before, 1)
    gate.open()
    assert node.wait_state("loading", "ready")["pid"] == before["loading"][1]


def test_a_crash_at_any_instant_of_a_launch_never_yields_two_groups(node):
    trigger = node.folder / "crash-at"
    env = {"PYTHONPATH": str(Path(server.__file__).parent / "crash_at"), "CRASH_AT": str(trigger)}
    node.run({"a": guarded(server.slot(), node.folder)}, env=env)
    launches = set()
    for call in range(13):
        daemon, before = node.daemon_pid, node.slot("a")
        trigger.write_text(str(call))
        node.ctl("restart", "a", "--no-wait")
        node.wait_daemon(other_than_pid=daemon)
        after = node.wait_state("a", "ready", other_than_pid=before["pid"])
        until(lambda: len(node.processes("a")) == 1, "exactly one group")
        adopted = [
            e for e in node.events("a") if e["message"] == f"adopted launch {after['launch']}"
        ]
        launches.add("adopted" if adopted else "anew")
    assert launches == {"anew", "adopted"}, "the crashes must span the launch"
    assert (overlaps(node.folder), node.slot("a")["last_failure"]) == ("", None)


def kill_keeper(node):
    """Returns the status that the heir's daemon gives."""
    old = node.status()["daemon"]
    os.kill(old["keeper_pid"], signal.SIGKILL)
    node.keeper.wait(PATIENCE)

    def succeeded():
        with suppress(OSError, HTTPException):
            daemon = node.status()["daemon"]
            return daemon["keeper_pid"] == old["pid"] and daemon

    return until(succeeded, "a new keeper")


def test_the_daemon_takes_the_place_of_a_killed_keeper(node):
    a = node.run({"a": server.slot()})["a"]
    with Load(lambda: node.ask(a, "/infer").json["answer"]):
        kill_keeper(node)
        daemon = kill_keeper(node)
    assert (daemon["respawns"], pids(node)) == (2, {"a": ("ready", a["pid"])})
    assert node.ctl("upgrade").returncode == 0
    os.kill(daemon["keeper_pid"], signal.SIGTERM)
    until(lambda: not node.processes(), "a clean stop")


def test_no_second_run_takes_the_node_from_the_keepers_heir(node, installed):
    heir, gate = node.daemon_pid, node.folder / "gate"
    os.mkfifo(gate)
    with (installed / "process" / "keeper.py").open("a") as code:
        code.write(f"\nif os.getpid() == {heir}:\n    open({str(gate)!r}).read()\n")
    node.stop(signal.SIGKILL)
    with gate.open("w"):  # The heir has ended its daemon, and not yet started another.
        assert f"another trtllmd (pid {heir})" in node.trtllmd("run").stderr
    os.kill(heir, signal.SIGTERM)
    until(lambda: not node.processes(), "a clean stop")


def test_a_stop_goes_on_when_the_keeper_is_killed(node):
    a = node.run({"a": server.slot("--ignore-term", stop_timeout="60s")})["a"]
    node.keeper.terminate()
    node.wait(lambda status: status["daemon"]["stopping"], "the shutdown")
    kill_keeper(node)
    assert node.status()["daemon"]["stopping"] and alive(a["pid"])
    os.kill(a["pid"], signal.SIGKILL)
    until(lambda: not node.processes(), "a clean stop")


@pytest.fixture
def installed(node):
    """A copy of the package that the node runs, and that a test may change."""
    package = node.folder / "site" / "trtllmd"
    shutil.copytree(Path(trtllmd.__file__).parent, package)
    node.run({"a": server.slot()}, env={"PYTHONPATH": str(package.parent)})
    return package


def test_upgrade_moves_to_the_new_code_and_keeps_the_servers(node, installed):
    a, keeper = node.slot("a"), node.keeper_pid
    (installed / "__init__.py").write_text('__version__ = "99.0"\n')
    with Load(lambda: node.ask(a, "/infer").json["answer"]):
        assert node.ctl("upgrade").returncode == 0
    daemon = node.status()["daemon"]
    assert (daemon["version"], daemon["keeper_pid"], daemon["respawns"]) == ("99.0", keeper, 0)
    assert "trtllmd.process.keeper" in " ".join(psutil.Process(keeper).cmdline())
    assert pids(node) == {"a": ("ready", a["pid"])}
    assert node.stop() == 0


@pytest.mark.parametrize(
    ("file", "line", "said"),
    [
        ("site/trtllmd/process/keeper.py", "import gone", "No module named 'gone'"),
        ("site/trtllmd/gateway/server.py", "import gone", "No module named 'gone'"),
        ("site/trtllmd/hardware/nvml.py", "import gone", "No module named 'gone'"),
        ("site/trtllmd/hub/helper.py", "import gone", "No module named 'gone'"),
        ("site/trtllmd/api/routes.py", "def (", "SyntaxError"),
        ("site/trtllmd/state/records.py", "FORMAT = 0", "a newer trtllmd wrote this file"),
        ("trtllmd.toml", "[slots.b]\ngpsu = 1", "slots.b"),
    ],
)
def test_upgrade_refuses_what_would_not_start(node, installed, file, line, said):
    daemon = node.daemon_pid
    with (node.folder / file).open("a") as text:
        text.write(f"\n{line}\n")
    refused = node.ctl("upgrade")
    assert (refused.returncode, node.daemon_pid) == (1, daemon)
    assert said in " ".join(refused.stderr.split())


def test_the_keeper_speaks_sd_notify_and_the_servers_do_not(node):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(node.folder / "notify"))
        systemd.settimeout(PATIENCE)

        def hear(line):
            for _ in range(1000):
                if line in systemd.recv(4096).decode().splitlines():
                    return
            pytest.fail(f"never heard {line}")

        node.write({"a": server.slot()})
        node.spawn(env={"NOTIFY_SOCKET": str(node.folder / "notify"), "WATCHDOG_USEC": "2000000"})
        for line in ("READY=1", "STATUS=1 ready", "WATCHDOG=1"):
            hear(line)
        assert "NOTIFY_SOCKET" not in node.ask("a", "/info").json["env"]
        node.keeper.send_signal(signal.SIGHUP)
        hear("RELOADING=1")
        hear("READY=1")
        node.keeper.terminate()
        hear("STOPPING=1")


def test_the_keeper_works_as_pid_1(node):
    unshare = ["unshare", "--pid", "--fork", "--mount-proc"]
    unshare += [] if os.geteuid() == 0 else ["--map-root-user"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("can't make a pid namespace here")
    old = node.run({"a": server.slot("--child=hidden")}, prefix=unshare)["a"]
    assert node.keeper_pid == 1
    (keeper,) = psutil.Process(node.keeper.pid).children()
    (daemon,) = keeper.children()
    inner = node.daemon_pid
    daemon.kill()
    node.wait_daemon(other_than_pid=inner)
    assert node.slot("a")["pid"] == old["pid"]
    next(child for child in keeper.children() if child.name() == "trtllmd-shim").kill()
    node.wait_state("a", "ready", other_than_pid=old["pid"])
    until(lambda: len(keeper.children()) == 1, "the orphans to be reaped")
    keeper.terminate()
    assert node.keeper.wait(PATIENCE) == 0


def test_the_daemons_log_is_json_off_a_terminal(node):
    node.run({"a": server.slot()})
    kill_daemon(node)
    assert node.stop() == 0
    entries = [json.loads(line) for line in node.output().splitlines()]
    assert {"slot": "a", "state": "ready"}.items() <= entries[2].items()
    assert any(entry["kind"] == "keeper" and "signal 9" in entry["event"] for entry in entries)


def test_no_thread_of_the_daemon_blocks_signals_as_its_helpers_would_inherit_that(node):
    node.run({"a": server.slot()})
    masks = []
    for status in Path(f"/proc/{node.daemon_pid}/task").glob("*/status"):
        with suppress(OSError):  # The thread may have ended.
            masks.append(int(re.search(r"SigBlk:\s*(\w+)", status.read_text())[1], 16))
    assert len(masks) > 1 and not any(mask & 1 << signal.SIGINT - 1 for mask in masks)


def test_a_signal_to_a_daemon_that_is_still_starting_is_obeyed(node):
    node.run({"a": server.slot()})
    old, keeper = node.daemon_pid, psutil.Process(node.keeper.pid)
    os.kill(old, signal.SIGKILL)

    def new_daemon():
        with suppress(psutil.Error):
            return [one for one in keeper.children() if "trtllmd.cli.daemon" in str(one.cmdline())]

    until(lambda: not alive(old) and new_daemon(), "the next daemon")[0].terminate()
    assert node.keeper.wait(PATIENCE) == 0 and node.processes("a") == []


def test_a_stop_in_the_midst_of_an_upgrade_stops_the_servers(node):
    node.run({"a": server.slot()})
    daemon = node.daemon_pid
    node.keeper.send_signal(signal.SIGSTOP)
    assert node.api("POST", "/v1/upgrade").status == 200
    until(lambda: not alive(daemon), "the old daemon's exit")
    node.keeper.terminate()
    assert node.stop(signal.SIGCONT) == 0
    assert node.processes("a") == []


def test_an_operators_stop_outlasts_a_shutdown_that_was_cut_short(node):
    a = node.run({"a": server.slot("--ignore-term", stop_timeout="60s")})["a"]
    node.api("POST", "/v1/stop", {"slots": ["a"], "wait": False})
    node.keeper.terminate()
    node.wait(lambda status: status["daemon"]["stopping"], "the shutdown")
    node.kill_both()
    os.kill(a["pid"], signal.SIGKILL)
    assert not node.start()["slots"][0]["wanted"]
