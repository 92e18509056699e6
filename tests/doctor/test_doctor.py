import argparse
import json
import os
import resource
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.allocation.nodes import settings
from tests.support.fake_nvml import LIBRARY_NOT_FOUND, FakeNvml
from trtllmd.cli.commands import doctor
from trtllmd.common.errors import ConfigError
from trtllmd.doctor import host_checks, internal_ports

pytestmark = pytest.mark.slow
# Listens on a port, has a file called libcuda mapped, and stays until its input closes.
OCCUPANT = """
import mmap, socket, sys
listener = socket.create_server(("127.0.0.1", 0))
file = open(sys.argv[1])
library = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
print(listener.getsockname()[1], flush=True)
sys.stdin.read()
"""


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    fake = FakeNvml(tmp_path / "nvml", "nvswitch")
    for name, value in fake.env.items():
        monkeypatch.setenv(name, value)
    return fake


@pytest.fixture
def examine(tmp_path, capsys):
    """Runs the command on a config with one slot. Returns the exit code and the checks."""

    def run(slot="gpus = 2", node="", port=None, name="a"):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = port or spare.getsockname()[1]
        path = tmp_path / "trtllmd.toml"
        path.write_text(
            f'[node]\nruntime_dir = "run"\nstate_dir = "state"\nlog_dir = "log"\n{node}\n'
            f'[slots.{name}]\nruntime = "command"\ncommand = "true"\nports.http = {port}\n{slot}\n'
        )
        code = doctor.run(argparse.Namespace(config=str(path), json=True))
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == (code == 0)
        return code, {check.pop("name"): check for check in report["checks"]}

    return run


@contextmanager
def occupant(folder, **env):
    (folder / "libcuda.so.1").write_text("x")
    with subprocess.Popen(
        [sys.executable, "-c", OCCUPANT, folder / "libcuda.so.1"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **env},
    ) as process:
        yield process.pid, int(process.stdout.readline())


def test_a_sound_node_passes_and_nothing_is_written(nvml, examine, tmp_path):
    code, checks = examine()
    assert code == 0
    assert checks["driver"]["detail"] == "580.65.06; NVML sees 8 GPUs"
    assert checks["fabric"]["status"] == checks["gpu-strangers"]["status"] == "ok"
    assert all(check["remedy"] for check in checks.values() if check["status"] == "warn")
    assert sorted(os.listdir(tmp_path)) == ["nvml", "trtllmd.toml"]
    assert nvml.holders() == []


def test_without_a_config_the_node_is_still_checked(nvml, tmp_path, monkeypatch, capsys):
    nvml.set(init_error=LIBRARY_NOT_FOUND)
    monkeypatch.setattr(doctor, "DEFAULT_CONFIG", str(tmp_path / "absent.toml"))
    assert doctor.run(argparse.Namespace(config=doctor.DEFAULT_CONFIG, json=False)) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("skip  config ")
    assert any(line.startswith("fail  driver          no NVIDIA driver is") for line in lines)
    assert max(map(len, lines)) <= 80


def test_a_config_that_was_named_must_exist(tmp_path):
    with pytest.raises(ConfigError):
        doctor.run(argparse.Namespace(config=str(tmp_path / "typo.toml"), json=False))


def test_a_bad_slot_fails_one_check_and_virtual_gpus_need_no_driver(examine):
    code, checks = examine("gpus = 9", node="virtual_gpus = 2")
    assert (code, checks["config"]["status"], checks["driver"]["status"]) == (1, "fail", "skip")
    assert "needs 9 GPUs" in checks["config"]["detail"]


def test_a_lost_card_and_an_unready_fabric_fail(nvml, examine):
    nvml.lose(7)
    nvml.set(2, fabric="pending")
    code, checks = examine()
    assert code == 1
    assert checks["driver"]["detail"] == "GPU 7: it has fallen off the bus"
    assert checks["fabric"]["detail"] == "Fabric Manager has not yet registered GPU 2"


def test_a_slot_that_will_open_internal_ports_is_named_unless_the_rule_is_loaded(
    examine, tmp_path, monkeypatch
):
    monkeypatch.setattr(internal_ports, "_UNIT_FOLDER", str(tmp_path / "unit"))
    monkeypatch.setattr(internal_ports, "find_executable", lambda *_: None)

    def finding(slot):
        # The doctor knows a slot's processes by its name, and other tests run an "a" meanwhile.
        return examine(slot, name="never-run")[1]["open-ports"]

    assert finding("gpus = 0")["status"] == "skip"
    found = finding("gpus = 0\nranks = 2")
    assert (found["status"], "mpirun or PyTorch in never-run" in found["detail"]) == ("warn", True)
    (tmp_path / "unit").mkdir()
    assert finding("gpus = 0\nranks = 2")["status"] == "ok"
    (tmp_path / "unit" / "containers-uncovered").touch()
    assert "can't cover containers" in finding("gpus = 0\nranks = 2")["detail"]


def test_strangers_are_named(nvml, examine, tmp_path):
    with occupant(tmp_path, TRTLLMD_SLOT="of-another-daemon") as (pid, port):
        nvml.run_on(1, pid)
        code, checks = examine(port=port)
    assert code == 1
    assert checks["gpu-strangers"]["detail"].startswith(f"GPU 1 is used by pid {pid} (")
    assert checks["port-strangers"]["detail"].startswith(f"port {port} of a is held by pid {pid} ")


def test_a_slots_own_group_and_users_of_other_gpus_are_no_strangers(nvml, examine, tmp_path):
    with occupant(tmp_path, TRTLLMD_SLOT="a") as (pid, port):
        nvml.run_on(0, pid)
        nvml.run_on(5, os.getpid())
        _, checks = examine(port=port)
    assert checks["gpu-strangers"]["status"] == checks["port-strangers"]["status"] == "ok"


def test_a_pid_from_another_namespace_is_not_blamed_on_the_local_process(nvml, examine):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        nvml.run_on(0, bystander.pid)
        code, checks = examine()
    assert (code, checks["gpu-strangers"]["status"]) == (0, "warn")
    assert "cat" not in checks["gpu-strangers"]["detail"]


@pytest.mark.parametrize(
    ("version", "status", "words"),
    [
        ("mpirun (Open MPI) 4.1.4", "ok", "Open MPI 4"),
        ("mpirun (Open MPI) 3.1.0", "warn", "Open MPI 3"),
        ("HYDRA build details:", "fail", "MPICH"),
        ("something else", "warn", "does not name Open MPI"),
        (None, "fail", "was not found"),
    ],
)
def test_the_kind_and_version_of_mpirun(tmp_path, version, status, words):
    if version:
        (tmp_path / "mpirun").write_text(f"#!/bin/sh\necho '{version}'\n")
        (tmp_path / "mpirun").chmod(0o755)
    finding = host_checks.open_mpi("mpirun", (), {"PATH": str(tmp_path)})
    assert finding.status == status
    assert words in finding.detail


def test_a_low_memlock_limit_is_a_warning():
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, limits[1]))
    try:
        finding = host_checks.memlock()
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)
    assert (finding.status, finding.detail[:5]) == ("warn", "4 KiB")


def test_shared_memory_must_exist_and_hold_the_slots(tmp_path):
    assert host_checks.shared_memory(0, str(tmp_path / "absent")).status == "fail"
    assert "the slots need 1024 TiB" in host_checks.shared_memory(2**50, str(tmp_path)).detail


def test_memory_max_needs_the_memory_controller(tmp_path, monkeypatch):
    monkeypatch.setattr(host_checks, "own_cgroup", lambda: str(tmp_path))
    (tmp_path / "cgroup.controllers").write_text("cpu pids\n")
    assert host_checks.cgroup(limits_memory=False).status == "ok"
    assert "memory_max can't be enforced" in host_checks.cgroup(limits_memory=True).detail


@pytest.mark.parametrize(
    ("uid", "files", "status"),
    [
        (1000, {"etc/systemd/logind.conf": "#RemoveIPC=no"}, "warn"),
        (998, {}, "ok"),
        (1000, {"etc/systemd/logind.conf": "RemoveIPC = No"}, "ok"),
        (
            1000,
            {
                "etc/systemd/logind.conf": "RemoveIPC=no",
                "usr/lib/systemd/logind.conf.d/a.conf": "RemoveIPC=yes",
            },
            "warn",
        ),
        (
            1000,
            {
                "etc/systemd/logind.conf.d/a.conf": "RemoveIPC=no",
                "usr/lib/systemd/logind.conf.d/a.conf": "RemoveIPC=yes",
            },
            "ok",
        ),
    ],
)
def test_remove_ipc_is_read_as_logind_reads_it(tmp_path, uid, files, status):
    (tmp_path / "run/systemd/system").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"[Login]\n{text}\n")
    assert host_checks.remove_ipc(uid, tmp_path).status == status


@pytest.mark.parametrize(
    ("pool", "pins", "reserved", "status"),
    [
        ((8000, 8999), [], "", "ok"),
        ((32000, 32768), [], "", "warn"),
        ((8000, 8999), [40000], "", "warn"),
        ((8000, 8999), [40000], "100,35000-45000", "ok"),
    ],
)
def test_ports_are_compared_with_the_ephemeral_range(tmp_path, pool, pins, reserved, status):
    (tmp_path / "ip_local_port_range").write_text("32768\t60999\n")
    (tmp_path / "ip_local_reserved_ports").write_text(f"{reserved}\n")
    assert host_checks.port_range(pool, pins, tmp_path).status == status


def test_folders_may_be_missing_but_not_blocked_or_open_to_all(tmp_path):
    def check(log_dir):
        paths = {"runtime_dir": tmp_path / "a/b", "state_dir": tmp_path, "log_dir": log_dir}
        node = settings().model_copy(update={key: str(path) for key, path in paths.items()})
        return host_checks.folders(node)

    (tmp_path / "file").touch()
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    assert check(tmp_path / "log").status == "ok"
    assert check(tmp_path / "file/log")[:2] == ("fail", f"{tmp_path}/file is not a folder")
    assert check(tmp_path / "open").status == "warn"
