"""A folder that is full, read-only, removed or hung costs no server and no restart."""

import contextlib
import json
import os
import shutil
import signal
import socket

import pytest

from tests.daemon.test_front import get, haproxy_pid, listening
from tests.support import mounts as mounting
from tests.support import server
from tests.support.exclusive import guarded, overlaps
from tests.support.operator import explain, next_failure
from tests.support.waiting import alive, until

mounts = mounting.mounts
OOM = "RuntimeError: CUDA out of memory"


def sicken(mounts, how, folder):
    if how == "removed":
        until(
            lambda: shutil.rmtree(folder, ignore_errors=True) or not folder.exists(), "its removal"
        )
        return contextlib.nullcontext()
    return getattr(mounts, how)(folder)


def answering_pid(node, slot, other_than=None):
    """Asked of the server itself, as the daemon's socket may be out of reach."""

    def ask():
        with contextlib.suppress(OSError):
            pid = node.ask(slot, "/info").json["pid"]
            return pid != other_than and pid

    return until(ask, f"an answer of {slot['name']}")


def warnings(status):
    return " ".join(
        sum((slot["warnings"] for slot in status["slots"]), status["daemon"]["warnings"])
    )


@pytest.mark.parametrize("how", ["full", "read_only", "removed", "hung"])
@pytest.mark.parametrize("key", ["runtime_dir", "state_dir", "log_dir"])
def test_supervision_goes_on_and_so_does_the_next_daemon(node, mounts, key, how):
    folder = getattr(node, key)
    if how == "full":
        mounts.small(folder)
    slots = {name: guarded(server.slot("--tick=0.01"), node.folder) for name in ("a", "b", "off")}
    node.write(slots)
    keeper = node.spawn(prefix=mounts.prefix)
    if (how, key) == ("full", "runtime_dir"):
        node.socket = f"/proc/{keeper.pid}/root{node.socket}"
    before, daemon = node.wait_ready(), node.daemon_pid
    assert node.ctl("stop", "off").returncode == 0

    metric = f'trtllmd_folder_usable{{folder="{key}"}}'
    assert f"{metric} 1" in node.api("GET", "/metrics").text
    with sicken(mounts, how, folder):
        if how != "removed":
            node.wait(lambda status: str(folder) in warnings(status), "a warning with the path")
            until(lambda: f"{metric} 0" in node.api("GET", "/metrics").text, "the metric")
        os.kill(before["b"]["pid"], signal.SIGKILL)
        second = answering_pid(node, before["b"], other_than=before["b"]["pid"])
        if how == "removed":
            until((node.runtime_dir / "launches/node.json").exists, "the records")
        os.kill(daemon, signal.SIGKILL)
        os.kill(second, signal.SIGKILL)
        third = answering_pid(node, before["b"], other_than=second)

    node.wait(lambda status: str(folder) not in warnings(status), "the end of the warnings")
    after = node.wait_ready()
    assert [slot["pid"] for slot in after.values()] == [before["a"]["pid"], third, None]
    assert (after["off"]["state"], overlaps(node.folder)) == ("stopped", "")
    assert json.loads(mounts.run("cat", node.state_dir / "node.json"))["stopped"] == ["off"]
    assert node.stop() == 0 and not alive(before["a"]["pid"])


@pytest.mark.parametrize("how", ["full", "read_only", "hung"])
def test_a_stop_and_a_cordon_outlast_an_upgrade_on_a_sick_state_folder(node, mounts, how):
    mounts.small(node.state_dir)
    node.run({"a": server.slot(), "b": server.slot()}, prefix=mounts.prefix)
    with sicken(mounts, how, node.state_dir):
        for command in (("stop", "a"), ("cordon", "7")):
            done = node.ctl(*command)
            assert done.returncode == 0 and "would undo this" in " ".join(done.stdout.split())
        assert node.ctl("upgrade").returncode == 0
        assert node.slot("a")["state"] == "stopped"
    node.wait(lambda status: not status["daemon"]["warnings"], "the end of the warnings")
    stored = json.loads(mounts.run("cat", node.state_dir / "node.json"))
    assert (stored["stopped"], list(stored["cordons"])) == (["a"], ["GPU-virtual-7"])


def test_a_crash_has_its_cause_though_that_went_with_the_earlier_part_of_its_log(node):
    slot = node.run({"a": server.slot(restart="never")})["a"]
    node.ask(slot, "/control/print", line=OOM)
    until(lambda: OOM in node.log("a"), "the line")
    shutil.rmtree(node.log_dir / "a")

    def has_a_new_log():
        node.ask(slot, "/control/print", line="closing")
        return (node.log_dir / "a/current.log").exists()

    until(has_a_new_log, "a new log")
    node.ask(slot, "/control/exit", code=1, line="closed")
    assert next_failure(node, "a")["id"] == "gpu-memory"


@pytest.mark.parametrize("how", ["full", "removed", "hung"])
def test_a_crash_has_its_cause_though_its_log_is_lost(node, mounts, how):
    if how == "full":
        mounts.small(node.log_dir)
    slot = node.run({"a": server.slot(restart="never")}, prefix=mounts.prefix)["a"]
    with sicken(mounts, how, node.log_dir):
        node.ask(slot, "/control/flood", lines=100)
        node.ask(slot, "/control/exit", code=1, line=OOM)
        failure = next_failure(node, "a")
        assert failure["id"] == "gpu-memory"
        assert "was lost" in explain(node, "a") or "was removed" in explain(node, "a")


def test_a_log_that_takes_no_write_blocks_no_server_and_tells_of_its_gap(node):
    (node.log_dir / "a").mkdir(parents=True)
    gate = node.gate()
    node.start(
        {"a": server.slot(f"--gate={gate}")}, node={"log_max_size": "4KiB", "log_keep": 10**5}
    )
    gate.wait_for_arrival()
    os.mkfifo(stuck := node.log_dir / "a/000001-001.log")  # opening it waits for a reader
    gate.open()
    slot = node.wait_state("a", "ready")
    assert node.ask(slot, "/control/flood", lines=30_000).status == 200
    node.wait(lambda status: "does not answer" in warnings(status), "a warning")

    reader = os.open(stuck, os.O_RDONLY | os.O_NONBLOCK)
    stuck.unlink()
    until(lambda: "flood 000030000" in node.log("a"), "the last of what was held back")
    os.close(reader)
    assert "bytes of this log could not be written" in node.log("a")


def test_a_hung_model_folder_holds_up_only_its_own_slot(node, mounts):
    (model := node.folder / "model").mkdir()
    sick = {"model_repository": model, "executable": "true", "mpi": False}
    relative = {"runtime": "vllm", "model": "model/chat", "executable": "true"}
    with mounts.hung(model):
        node.start(
            {"sick": sick, "relative": relative, "a": server.slot()},
            node={"max_parallel_starts": 3},
            prefix=mounts.prefix,
        )
        slot = node.wait_state("a", "ready")
        for name in ("sick", "relative"):
            assert str(model) in node.wait_state(name, "waiting")["reason"]
        assert node.ctl("restart", "a").returncode == 0 and not alive(slot["pid"])
        assert node.stop() == 0


def test_a_hung_env_file_holds_up_only_its_own_slot_which_starts_once_it_answers(node, mounts):
    (keys := node.folder / "keys").mkdir()
    (keys / "env").write_text("WORD=open-sesame")
    sick = server.slot("--say=open-sesame", env_file=keys / "env")
    with mounts.hung(keys):
        node.start({"sick": sick, "a": server.slot()}, prefix=mounts.prefix)
        node.wait_state("a", "ready")
        assert str(keys / "env") in node.wait_state("sick", "waiting")["reason"]
        assert "keys/env does not answer" in node.output()
    assert node.ask(node.wait_state("sick", "ready"), "/info").json["env"]["WORD"] == "open-sesame"
    assert "<redacted>" in node.ctl("logs", "sick").stdout
    changes = json.loads(node.ctl("reload", "--dry-run", "--json").stdout)["changes"]
    assert {change["kind"] for change in changes} == {"untouched"}


def test_a_removed_state_folder_gets_back_the_versions_that_an_earlier_daemon_stored(node):
    node.run({"a": server.slot()})
    until((file := node.state_dir / "versions/a.json").exists, "its version")
    stored = json.loads(file.read_text())
    assert node.ctl("upgrade").returncode == 0
    node.state_dir.rename(node.folder / "gone")
    until(file.exists, "its version to be stored again")
    assert json.loads(file.read_text()) == stored
    node.wait(lambda status: not status["daemon"]["warnings"], "the end of the warnings")


def test_files_that_a_cleaner_removes_are_stored_again(node):
    node.run({"a": server.slot()})
    files = [node.runtime_dir / "launches" / name for name in ("a.launch.json", "in-force.json")]
    files += [node.state_dir / name for name in ("node.json", "versions/a.json", "fallback.json")]
    until(lambda: all(file.exists() for file in files), "its files")
    for file in files:
        file.unlink()
    until(lambda: all(file.exists() for file in files), "them to be stored again")
    pid = node.slot("a")["pid"]
    assert node.ctl("upgrade").returncode == 0
    assert (node.slot("a")["pid"], node.status()["daemon"]["warnings"]) == (pid, [])


def start_on_a_small_runtime_dir(node, mounts, slots):
    mounts.small(node.runtime_dir)
    node.write(slots)
    node.socket = f"/proc/{node.spawn(prefix=mounts.prefix).pid}/root{node.socket}"
    node.wait_daemon()


@pytest.mark.parametrize("how", ["full", "read_only"])
def test_requests_wake_a_slot_and_it_sleeps_again_on_a_sick_runtime_dir(node, mounts, port, how):
    slot = server.slot(front=port, on_demand={"idle": "500ms", "min_awake": 0})
    start_on_a_small_runtime_dir(node, mounts, {"a": slot})
    first = listening(port).json["pid"]
    with sicken(mounts, how, node.runtime_dir):
        until(lambda: not alive(first), "its sleep")
        second = get(port).json["pid"]
        until(lambda: not alive(second), "its next sleep")


def test_haproxy_is_replaced_on_a_full_runtime_dir(node, mounts, port):
    start_on_a_small_runtime_dir(node, mounts, {"a": server.slot(front=port)})
    pid, master = listening(port).json["pid"], haproxy_pid(node)
    with mounts.full(node.runtime_dir):
        os.kill(master, signal.SIGKILL)
        node.wait(lambda status: status["daemon"]["haproxy_pid"] not in (None, master), "another")
        assert listening(port).json["pid"] == pid


def test_a_removed_socket_comes_back(node):
    node.run({"a": server.slot()})
    node.socket.unlink()
    node.wait_daemon()
    with socket.socket(socket.AF_UNIX) as client:
        assert client.connect_ex(str(node.socket)) == 0


def test_a_rollback_that_a_reboot_would_undo_says_so(node, mounts):
    node.write({"a": server.slot(env={"VERSION": "1"})})
    node.spawn(prefix=mounts.prefix)
    node.wait_ready()
    assert node.reload({"a": server.slot(env={"VERSION": "2"})}).returncode == 0
    assert "reboot" not in node.ctl("rollback", "a").stdout
    assert node.ctl("rollout", "a").returncode == 0
    with mounts.read_only(node.state_dir):
        done = node.ctl("rollback", "a")
    assert done.returncode == 0
    assert "a reboot would undo this" in " ".join(done.stdout.split())
