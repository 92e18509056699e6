"""Real Triton, with a model whose Python environment is a tarball."""

import os
import secrets
import shutil
import signal
import tarfile
from pathlib import Path

import pytest

from tests.support.triton import MODEL, check_http
from tests.support.waiting import until
from trtllmd.common.folders import SHM_DIR
from trtllmd.runtimes.triton import stubs

pytestmark = pytest.mark.parametrize("mpi", [5], indirect=True)


def make_env(folder):
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/activate").touch()
    return folder


def with_env(slot, path):
    with Path(slot["model_repository"], MODEL, "config.pbtxt").open("a") as config:
        config.write(
            f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{path}" }} }}'
        )
    return slot


def envs_of(node, name):
    found = [one for one in node.processes(name) if one.name().startswith(stubs.NAME)]
    return {Path(one.environ()["LD_LIBRARY_PATH"].partition(":")[0]).parents[1] for one in found}


def notes_of(node):
    return [note for name in node.shm_files() for note in Path(SHM_DIR, name).glob(".unpacked-*")]


@pytest.mark.parametrize("phase", ["loading", "serving"])
def test_what_a_killed_triton_has_unpacked_goes_with_it(node, triton, phase):
    with tarfile.open(tarball := node.folder / "env.tar.gz", "w:gz") as packed:
        packed.add(make_env(node.folder / "env"), ".")
    gate = node.gate()
    slot = triton.slot(load_gate=gate if phase == "loading" else None, restart="never")
    node.start({"a": with_env(slot, tarball), "b": with_env(triton.slot(), tarball)})
    other = node.wait_state("b", "ready")
    shown = node.wait_slot("a", lambda slot: len(slot["rank_pids"]) == 2)
    until(lambda: len(notes_of(node)) == 4, "a note for each rank")
    envs = envs_of(node, "a")
    assert [env.is_dir() for env in envs] == [True, True]
    node.kill_both()
    for pid in shown["rank_pids"]:
        os.kill(pid, signal.SIGKILL)
    node.spawn()
    until(lambda: not any(env.exists() for env in envs), "its environments to go")
    assert [env.is_dir() for env in envs_of(node, "b")] == [True, True]
    check_http(other)


def test_a_folder_that_another_triton_has_unpacked_stays(node, triton):
    theirs = Path(f"/tmp/python_env_{secrets.token_hex(3)}")
    env = make_env(theirs / "0")
    try:
        node.run({"a": with_env(triton.slot(), env)})
        assert envs_of(node, "a") == {theirs}
        assert node.stop() == 0 and env.is_dir()
    finally:
        shutil.rmtree(theirs)
