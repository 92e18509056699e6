"""A real Triton group outlives its supervisor, and leaves nothing when any part of it dies."""

import os
import shutil
import signal

import pytest

from tests.support.load import Load
from tests.support.triton import check
from tests.support.waiting import alive


def test_an_unprivileged_node_never_loses_its_server_or_leaks_a_part_of_it(node, triton):
    slot = node.run({"a": triton.slot()}, unprivileged=True)["a"]
    with Load(lambda: check(slot)):
        daemon = node.daemon_pid
        os.kill(daemon, signal.SIGKILL)
        node.wait_daemon(daemon)
        assert node.ctl("upgrade").returncode == 0
        node.kill_both()
        adopted = node.run(unprivileged=True)["a"]
    kept = ("pid", "rank_pids", "mpi_namespace", "restarts")
    assert [adopted[key] for key in kept] == [slot[key] for key in kept]

    for victim in ("pid", "shim_pid"):
        pids, files = [process.pid for process in node.processes("a")], set(node.shm_files())
        regions = {name for name in files if name.startswith(slot["shm_prefix"])}
        os.kill(slot[victim], signal.SIGKILL)
        slot = node.wait_state("a", "ready", other_than_pid=slot["pid"])
        check(slot)
        assert [pid for pid in pids if alive(pid)] == []
        assert regions and not regions & set(node.shm_files())


@pytest.mark.parametrize("mpi", [5], indirect=True)
def test_a_flipped_link_is_rolled_out_on_request_and_not_by_a_crash(node, triton):
    settings, link = triton.slot(), node.folder / "current"
    first, second = settings["model_repository"], str(node.folder / "v2")
    shutil.copytree(first, second)
    link.symlink_to(first)
    slot = node.run({"a": {**settings, "model_repository": link}})["a"]
    link.unlink()
    link.symlink_to(second)
    os.kill(slot["rank_pids"][0], signal.SIGKILL)
    assert node.wait_state("a", "ready", other_than_pid=slot["pid"])["model_path"] == str(first)
    assert node.ctl("rollout", "a").returncode == 0
    assert node.slot("a")["model_path"] == second
    check(node.slot("a"))
