"""Fail before the load, not after."""

import json
import os
import shutil
import socket

import pytest

from tests.support import server, sleeping_server
from tests.support.operator import next_failure

ONE_TRY = {"restart": {"max_failures": 1}}


def assert_never_failed(slot):
    assert (slot["launch"], slot["restarts"], slot["last_failure"]) == (1, 0, None)


def test_a_held_port_means_waiting_and_the_holder_is_named_and_left_alone(node):
    port = node.ports.take()
    with socket.create_server(("127.0.0.1", port)):
        node.start({"a": server.slot(ports={"http": port}, **ONE_TRY)})
        slot = node.wait_state("a", "waiting")
        assert slot["reason"].startswith(f"port {port} is held by pid {os.getpid()} (")
        assert "python" in slot["reason"] and slot["pid"] is None
        doctor = node.trtllmd("doctor")
        assert doctor.returncode == 1 and f"pid {os.getpid()}" in " ".join(doctor.stdout.split())
    assert_never_failed(node.wait_state("a", "ready"))


def test_a_missing_executable_or_folder_means_waiting_until_it_is_back(node):
    program, workdir = node.folder / "serve", node.folder / "work"
    program.write_text("#!/bin/sh\nexec sleep 3600\n")
    program.chmod(0o755)
    workdir.mkdir()
    resting = {"runtime": "command", "autostart": False, **ONE_TRY}
    node.run(
        {
            "a": {**resting, "command": [str(program)]},
            "b": {**resting, "command": "sleep 3600", "workdir": workdir},
        }
    )
    for path in (program, workdir):
        path.rename(path.with_suffix(".away"))
    node.ctl("start", "--all", "--no-wait")
    for name, path in (("a", program), ("b", workdir)):
        assert str(path) in node.wait_state(name, "waiting")["reason"]
        path.with_suffix(".away").rename(path)
        assert_never_failed(node.wait_state(name, "ready"))


def test_too_little_shared_memory_means_waiting(node):
    model = node.folder / "models" / "m"
    (model / "1").mkdir(parents=True)
    (model / "1" / "model.py").touch()
    # Each instance takes 1 MiB.
    groups = ["{ kind: KIND_CPU, count: 1024 }"] * (
        shutil.disk_usage("/dev/shm").total // 2**30 + 1
    )
    (model / "config.pbtxt").write_text(f'backend: "python" instance_group [{",".join(groups)}]')
    node.start({"a": {"model_repository": model.parent, "executable": "false"}})
    slot = node.wait_state("a", "waiting")
    assert slot["reason"].startswith("/dev/shm has ") and slot["launch"] == 0


def test_the_checks_run_before_a_restart_too_and_use_up_no_failure(node):
    port, gate = node.ports.take(), node.gate()
    # A TIME_WAIT from before is not to blame.
    with (
        socket.create_server(("127.0.0.1", port)) as old,
        socket.create_connection(old.getsockname()),
    ):
        old.accept()[0].close()
    node.start({"a": server.slot(f"--gate={gate}", ports={"http": port}, **ONE_TRY)})
    gate.wait_for_arrival()
    with socket.create_server(("127.0.0.1", port)):  # taken in the middle of the load
        gate.open()
        assert next_failure(node, "a")["id"] == "port-held"
        assert f"held by pid {os.getpid()}" in node.wait_state("a", "waiting")["reason"]
    assert node.wait_state("a", "ready")["launch"] == 2


def test_slots_load_in_config_order_at_most_so_many_at_once(node):
    gates = {name: node.gate(name) for name in "cab"}
    slots = {name: server.slot(f"--gate={gate}") for name, gate in gates.items()}
    node.start(slots, node={"max_parallel_starts": 1})
    while gates:
        gate = gates.pop(next(iter(gates)))
        gate.wait_for_arrival()
        for name in gates:
            slot = node.wait_state(name, "waiting")
            assert "max_parallel_starts is 1" in slot["reason"] and slot["pid"] is None
        gate.open()
    node.wait_ready()


def test_a_load_shows_its_time_so_far_against_the_last_one(node):
    gate = node.gate()
    node.start({"a": server.slot(f"--gate={gate}")})
    gate.wait_for_arrival()
    assert " so far)" in node.ctl("status").stdout
    gate.open()
    last = node.wait_state("a", "ready")["last_load_seconds"]
    gate.close()
    node.ctl("restart", "a", "--no-wait")
    gate.wait_for_arrival()
    assert " so far, last load " in node.ctl("status").stdout
    assert node.slot("a")["last_load_seconds"] == last > 0


def test_the_doctor_does_not_take_a_running_daemons_servers_for_strangers(node):
    slot = node.run({"a": server.slot()})["a"]
    checks = {
        one["name"]: one for one in json.loads(node.trtllmd("doctor", "--json").stdout)["checks"]
    }
    assert [checks[name]["status"] for name in ("config", "folders", "port-strangers")] == [
        "ok"
    ] * 3
    assert node.slot("a")["pid"] == slot["pid"]


@pytest.mark.parametrize("closed", ["", "model", "model/config.json", "model/model.safetensors"])
def test_no_server_is_stopped_for_a_model_that_its_user_may_not_read(node, closed):
    (folder := node.folder / "new").mkdir()
    old = sleeping_server.slot(node.folder, gpus=[0])
    new = old | {"model": sleeping_server.slot(folder)["model"]}
    (folder / "model/training_args.bin").touch(0)  # No server loads this.
    pid = node.run({"a": old}, unprivileged=True)["a"]["pid"]

    (folder / closed).chmod(0)
    refused = node.reload({"a": new})
    added = node.reload({"a": old, "b": new | {"gpus": [1]}}, "--dry-run")
    (folder / closed).chmod(0o755)
    lack = f"the daemon's user may not read {folder / (closed or 'model')}"
    assert refused.returncode == 2 and f"{lack}, so a would be stopped" in refused.stderr
    assert added.returncode == 0 and f"warning: {lack}" in " ".join(added.stdout.split())
    assert node.slot("a")["pid"] == pid
    assert node.reload({"a": new}).returncode == 0 and node.slot("a")["pid"] != pid


def test_a_problem_that_replicas_share_is_told_once(node):
    node.run({"a": server.slot()})
    refused = node.reload({"a": server.slot(replicas=12, gpu_memory="50GiB")})
    assert refused.returncode == 2 and refused.stderr.count("does not fit") == 1
