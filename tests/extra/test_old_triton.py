"""Triton 2.42 numbers its shared memory from 1, so groups with one prefix take each other's."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.support.triton import check

pytestmark = [pytest.mark.extra, pytest.mark.timeout(1800)]
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
ROUNDS = 5


@pytest.fixture
def old_slot(triton, installed):
    if sys.version_info >= (3, 12):
        pytest.skip("Triton 2.42's wheel has no Python backend for Python 3.12 or later")
    venv = installed("triton-2.42", "--no-deps", "nvidia-pytriton==0.5.1")
    packages = venv / f"lib/python{PYTHON}/site-packages"
    server = packages / "pytriton/tritonserver"

    def make():
        slot = triton.slot(executable=server / "bin/tritonserver")
        backend = Path(slot["model_repository"]).with_name("backends") / "python"
        shutil.rmtree(backend)
        backend.mkdir()
        files = {file.name: file for file in (server / "backends/python").iterdir()}
        files |= {file.name: file for file in (server / "python_backend_stubs" / PYTHON).iterdir()}
        for name, file in files.items():
            (backend / name).symlink_to(file)
        libraries = [str(packages / "nvidia_pytriton.libs"), slot["env"]["LD_LIBRARY_PATH"]]
        slot["env"]["LD_LIBRARY_PATH"] = os.pathsep.join(libraries)
        return slot

    return make


def test_four_groups_that_start_at_once_all_answer_every_time(node, old_slot):
    node.start({f"slot-{n}": old_slot() for n in (1, 2, 3, 4)})
    for round in range(1, ROUNDS + 1):
        slots = node.wait_ready()
        for slot in slots.values():
            check(slot)
            assert node.ask(slot, "/v2").json["version"] == "2.42.0"
            assert (len(slot["rank_pids"]), slot["last_failure"]) == (2, None)
        regions = [name for name in node.shm_files() if re.search(r"_r[01]_[0-9]+$", name)]
        assert len(regions) == 8
        if round < ROUNDS:
            assert node.ctl("stop", "--all").returncode == 0
            assert node.ctl("start", "--all").returncode == 0

    os.kill(slots["slot-2"]["rank_pids"][1], signal.SIGKILL)
    check(node.wait_state("slot-2", "ready", other_than_pid=slots["slot-2"]["pid"]))
    assert [slot["restarts"] for slot in node.by_name().values()] == [0, 1, 0, 0]
    assert node.stop() == 0
    assert (node.processes(), node.shm_files()) == ([], [])
