"""Nothing of a group outlives it, and nothing else is touched."""

import json
import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import server
from tests.support.exclusive import guarded, overlaps
from tests.support.waiting import alive, until
from trtllmd.host import cgroup, procfs

TRICKS = ["--ignore-term", *(f"--child={kind}" for kind in server.CHILDREN)]


def tricky(node, **settings):
    return guarded(server.slot(*TRICKS, "--shm={shm_prefix}region", **settings), node.folder)


def tree(node):
    return [process.pid for process in node.processes("a")] + node.ask("a", "/info").json[
        "children"
    ]


def record_of(node):
    return node.runtime_dir / "launches" / "a.launch.json"


@pytest.fixture
def stranger():
    processes = []

    def start(**options):
        processes.append(subprocess.Popen(["sleep", "600"], **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def own_cgroup(make_node):
    parent = cgroup.own_cgroup()
    if parent is None or not os.access(parent, os.W_OK):
        pytest.skip("can't make a cgroup here")
    folder = Path(parent, f"trtllmd-test-{os.getpid()}")
    folder.mkdir()
    yield folder
    cgroup.kill(str(folder))
    until(lambda: cgroup.remove(str(folder)) or not folder.exists(), "an empty cgroup")


@pytest.mark.parametrize("unprivileged", [False, True], ids=["as-we-are", "unprivileged"])
@pytest.mark.parametrize("victim", ["pid", "shim_pid"])
def test_whatever_a_group_did_it_is_gone_before_its_successor_starts(node, victim, unprivileged):
    old = node.run({"a": tricky(node, stop_timeout="200ms")}, unprivileged=unprivileged)["a"]
    assert old["containment"] == "subreaper"
    pids = tree(node)
    os.kill(pids[-1], signal.SIGSTOP)
    os.kill(old[victim], signal.SIGKILL)
    new = node.wait_state("a", "ready", other_than_pid=old["pid"])
    assert [pid for pid in pids if alive(pid)] == []
    assert overlaps(node.folder) == ""
    assert (new["last_failure"]["id"] == "shim-lost") == (victim == "shim_pid")


def test_the_death_of_a_rank_mpirun_or_the_shim_leaves_nothing(node, mpi):
    node.run({"a": tricky(node, ranks=2, stop_timeout="200ms")})
    for choose in (lambda s: s["rank_pids"][1], lambda s: s["pid"], lambda s: s["shim_pid"]):
        old, pids = node.slot("a"), tree(node)
        os.kill(choose(old), signal.SIGKILL)
        node.wait_state("a", "ready", other_than_pid=old["pid"])
        assert [pid for pid in pids if alive(pid)] == []
    assert overlaps(node.folder) == ""


def test_a_stop_ends_a_group_and_shim_that_are_stopped_by_signals(node):
    old = node.run({"a": tricky(node, stop_timeout="200ms")})["a"]
    pids = [old["shim_pid"], *tree(node)]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    assert node.ctl("stop", "a").returncode == 0
    assert [pid for pid in pids if alive(pid)] == []
    assert node.shm_files() == []
    assert node.slot("a")["last_failure"] is None


def test_a_delegated_cgroup_holds_the_group_and_is_left_as_it_was(node, own_cgroup):
    slots = {"a": tricky(node, stop_timeout="200ms")}
    old = node.run(slots, preexec=lambda: (own_cgroup / "cgroup.procs").write_text("0"))["a"]
    assert (node.status()["daemon"]["containment"], old["containment"]) == ("cgroup", "cgroup")
    pids = tree(node)
    assert {old["pid"], *pids[-5:]} == cgroup.members(str(own_cgroup / "trtllmd.slot.a"))
    resource.prlimit(pids[-1], procfs.MARKER_LIMIT, (7, 7))  # now only the cgroup knows it

    daemon = node.daemon_pid
    os.kill(daemon, signal.SIGKILL)
    assert node.wait_daemon(daemon)["daemon"]["containment"] == "cgroup"
    os.kill(old["shim_pid"], signal.SIGKILL)
    node.wait_state("a", "ready", other_than_pid=old["pid"])
    assert [pid for pid in pids if alive(pid)] == []
    assert node.stop() == 0
    assert [path for path in own_cgroup.iterdir() if path.is_dir()] == []


def test_a_cgroup_that_others_are_in_is_not_ours(node, own_cgroup, stranger):
    def join():
        (own_cgroup / "cgroup.procs").write_text("0")

    stranger(preexec_fn=join)
    assert node.run({"a": server.slot()}, preexec=join)["a"]["containment"] == "subreaper"
    assert [path for path in own_cgroup.iterdir() if path.is_dir()] == []
    assert node.stop() == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="needs two users")
def test_a_process_that_cannot_be_killed_holds_the_slot_and_is_named(node, stranger):
    old = node.run({"a": server.slot()}, unprivileged=True)["a"]
    mark = json.loads(record_of(node).read_text())["group"]["token"], resource.RLIM_INFINITY
    # As if the server had started it through sudo.
    stubborn = stranger(preexec_fn=lambda: resource.setrlimit(procfs.MARKER_LIMIT, mark))
    os.kill(old["shim_pid"], signal.SIGKILL)
    assert f"pid {stubborn.pid} (sleep" in node.wait_state("a", "waiting")["reason"]
    assert node.slot("a")["launch"] == 1
    stubborn.kill()
    node.wait_state("a", "ready", other_than_pid=old["pid"])


def test_a_reused_pid_is_never_signalled(node, stranger):
    old = node.run({"a": server.slot()})["a"]
    node.kill_both()
    os.kill(old["pid"], signal.SIGKILL)
    until(lambda: not node.processes(), "the shim's exit")
    heir = stranger(env={"TRTLLMD_SLOT": "a"}, start_new_session=True)
    record = json.loads(record_of(node).read_text())
    start = record["group"]["shim_start"]
    record["group"]["shim_pid"], record["ranks"] = heir.pid, {"0": [heir.pid, start]}
    record_of(node).write_text(json.dumps(record))
    Path(record["group"]["status_file"]).write_text(f"pid {heir.pid}\nstart {start}\n")

    node.start()
    node.wait_slot("a", lambda slot: slot["state"] == "ready" and slot["launch"] == 2)
    assert node.stop() == 0
    assert heir.poll() is None


def test_only_the_slots_own_files_are_swept(node):
    precious = node.folder / "precious"
    precious.mkdir()
    (precious / "file").touch()
    slots = node.run({name: server.slot("--shm={shm_prefix}region") for name in ("a", "a_r0")})
    prefix, tmp = slots["a"]["shm_prefix"], Path(node.ask("a", "/info").json["env"]["TMPDIR"])
    (tmp / "link").symlink_to(precious)
    Path("/dev/shm", f"{prefix}link").symlink_to(precious)
    assert node.ctl("stop", "a").returncode == 0
    assert not tmp.exists()
    assert [name for name in node.shm_files() if name.startswith(prefix)] == []
    assert f"{slots['a_r0']['shm_prefix']}region" in node.shm_files()
    assert (precious / "file").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs two users")
def test_another_users_file_stays_even_under_our_prefix(node):
    theirs = Path("/dev/shm", node.run({"a": server.slot()})["a"]["shm_prefix"] + "theirs")
    theirs.touch()
    os.chown(theirs, 65534, 65534)
    assert node.ctl("stop", "a").returncode == 0
    theirs.unlink()  # raises if it was swept
    assert node.shm_files() == []
