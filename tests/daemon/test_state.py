"""What the daemon stores: it outlasts a restart, survives damage, and opens in later releases."""

import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import server
from tests.support.exclusive import guarded, overlaps
from trtllmd.common.errors import ConfigError
from trtllmd.daemon.startup import check_takeover
from trtllmd.state import records
from trtllmd.state.eventlog import read_events
from trtllmd.state.paths import Paths

# Written by format 1, in the middle of a rollout. Never edit these: add a folder for a new format.
FORMAT_1 = Path(__file__).parents[1] / "data" / "state-1"
NEWER = json.dumps({"format": records.FORMAT + 1}) + "\n"


def test_a_daemon_starts_on_the_state_of_format_1(node):
    shutil.copytree(FORMAT_1 / "state", node.state_dir)
    events = list(read_events(FORMAT_1 / "state/events.jsonl"))
    assert len(events) == len((FORMAT_1 / "state/events.jsonl").read_text().splitlines()) - 1
    slots = node.run({"web": server.slot(replicas=2), "parked": server.slot()})
    assert [slot["gpus"][0]["index"] for slot in slots.values()] == [3, 4, 2]
    assert (slots["web-1"]["restarts"], slots["web-1"]["last_failure"]["signal"]) == (1, 9)
    assert slots["parked"]["state"] == "stopped"
    assert node.api("GET", "/v1/gpus").json["gpus"][7]["reason"] == "a noisy fan"
    assert node.events()[0]["message"] == events[0].message
    assert node.status()["daemon"]["warnings"] == []


def test_a_restart_keeps_an_operators_stop_and_the_history_and_retries_what_failed(node):
    broken = node.folder / "broken"
    broken.touch()
    flaky = server.slot("--exit=5", f"--exit-if={broken}", restart={"max_failures": 1})
    node.start({"flaky": flaky, "parked": server.slot()})
    node.ctl("stop", "parked")
    node.wait_state("flaky", "failed")
    assert node.stop() == 0
    broken.unlink()
    shutil.rmtree(node.runtime_dir)  # as a reboot does
    slots = node.run()
    assert [slot["state"] for slot in slots.values()] == ["ready", "stopped"]
    assert (slots["flaky"]["launch"], slots["flaky"]["last_failure"]["exit_code"]) == (2, 5)


def test_records_of_an_earlier_boot_are_not_believed(node):
    old = node.run({"a": server.slot()})["a"]
    saved = shutil.copytree(node.runtime_dir / "launches", node.folder / "saved")
    assert node.stop() == 0
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    for file in saved.iterdir():
        (node.runtime_dir / "launches" / file.name).write_text(file.read_text().replace(boot, "x"))
    new = node.run({"a": server.slot("--version=2")})["a"]
    assert (new["last_failure"], new["launch"]) == (None, old["launch"] + 1)
    assert node.ask("a", "/info").json["version"] == "2"


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("state/node.json", ""),
        ("state/slots/a.json", '{"format": 1, "launches": "many"}'),
        ("run/launches/a.launch.json", '{"format": 1, "gro'),
        ("run/launches/in-force.json", "[]"),
    ],
)
def test_a_damaged_file_is_set_aside_and_costs_no_server(node, file, content):
    old = node.run({"a": guarded(server.slot(), node.folder)})["a"]
    daemon, path = node.daemon_pid, node.folder / file
    os.kill(daemon, signal.SIGSTOP)
    path.write_text(content)
    os.kill(daemon, signal.SIGKILL)
    warnings = node.wait_daemon(daemon)["daemon"]["warnings"]
    assert any(f"{path} was damaged" in warning for warning in warnings)
    assert [kept.read_text() for kept in path.parent.glob(f"{path.name}.damaged-*")] == [content]
    assert node.wait_state("a", "ready")["pid"] == old["pid"]
    assert node.ctl("restart", "a").returncode == 0
    assert overlaps(node.folder) == ""


@pytest.mark.parametrize("file", ["node.json", "slots/a.json", "events.jsonl"])
def test_newer_state_is_refused_and_left_alone(node, file):
    node.write({"a": server.slot()})
    path = node.state_dir / file
    path.parent.mkdir(parents=True)
    path.write_text(NEWER)
    refused = node.trtllmd("run")
    assert refused.returncode == 2
    assert f"{path}: a newer trtllmd wrote this file" in refused.stderr
    assert path.read_text() == NEWER


@contextmanager
def full_disk(node):
    """Every write of the daemon's fails."""
    daemon = node.daemon_pid
    limits = resource.prlimit(daemon, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon, resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(daemon, resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_refuses_a_reload_and_what_it_missed_is_stored_later(node):
    a = node.run({"a": server.slot(), "b": server.slot()})["a"]
    with full_disk(node):
        refused = node.reload({"a": server.slot("--version=2"), "b": server.slot()})
        assert (refused.returncode, node.slot("a")["pid"]) == (1, a["pid"])
        assert "Free some space" in refused.stderr
        assert node.api("POST", "/v1/upgrade").status == 409
        assert node.ctl("stop", "b").returncode == 0
    node.wait(lambda status: not status["daemon"]["warnings"], "the end of the warnings")
    assert json.loads((node.state_dir / "node.json").read_text())["stopped"] == ["b"]
    assert not (node.runtime_dir / "launches" / "b.launch.json").exists()


def test_a_server_is_adopted_even_if_the_runtime_folder_was_removed(node):
    old, daemon = node.run({"a": server.slot()})["a"], node.daemon_pid
    os.kill(daemon, signal.SIGSTOP)
    shutil.rmtree(node.runtime_dir)
    shutil.rmtree(node.state_dir / "slots")
    os.kill(daemon, signal.SIGKILL)
    new = node.wait_state("a", "ready")
    assert (new["pid"], new["launch"]) == (old["pid"], 1)
    assert "listens on port" in node.api("GET", "/v1/slots/a/logs").text


def test_a_password_in_a_models_address_is_not_stored_for_the_group_to_read(node):
    remote = {"model_repository": "s3://me:hunter2secret@store/models", "autostart": False}
    node.start({"a": remote})
    assert node.stop() == 0
    assert "hunter2secret" not in (node.state_dir / "node.json").read_text()


def test_an_upgrade_minds_a_damaged_record_but_not_one_that_has_just_gone(node, monkeypatch):
    node.run({"a": server.slot()})
    monkeypatch.setattr(Paths, "launched", lambda _: ["a", "b"])
    check_takeover(str(node.config), str(node.runtime_dir))
    (node.runtime_dir / "launches/b.launch.json").write_text("{")
    with pytest.raises(ConfigError, match=r"b\.launch\.json: this state can't be read"):
        check_takeover(str(node.config), str(node.runtime_dir))
