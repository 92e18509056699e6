"""Clean-up takes only what is the daemon's own, and survives whatever a server leaves."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import mounts as mounting
from tests.support import server
from trtllmd.common.files import remove_tree

mounts = mounting.mounts


def folders(node):
    env = node.ask("a", "/info").json["env"]
    return {name: Path(env[name]) for name in ("TMPDIR", "SHM", "CACHE")}


SLOT = server.slot(env={"SHM": "{tmp_dir}", "CACHE": "{cache_dir}"})


@pytest.mark.parametrize("where", ["TMPDIR", "SHM", "CACHE"])
def test_clean_up_enters_no_mount_and_the_slot_starts_again(node, mounts, where):
    (store := node.folder / "store").mkdir()
    (store / "weights").write_bytes(b"x" * 8192)
    node.run({"a": SLOT}, node={"cache_max_size": 0}, prefix=mounts.prefix)
    (point := folders(node)[where] / "deep/models").mkdir(parents=True)
    (scrap := point.with_name("scrap")).write_text("x")
    mounts.run("mount", "--bind", store, point)

    assert node.ctl("restart", "a").returncode == 0
    assert ((store / "weights").exists(), scrap.exists()) == (True, False)
    assert node.reload({}).returncode == 0
    node.wait(lambda _: any(str(point) in e["message"] for e in node.events()), "word of the mount")
    assert (store / "weights").exists()
    mounts.run("umount", point)
    shutil.rmtree(point.parents[1])


def test_a_dead_mount_in_tmpdir_wedges_neither_a_restart_nor_a_shutdown(node, mounts):
    node.run({"a": SLOT}, prefix=mounts.prefix)
    (point := folders(node)["TMPDIR"] / "share").mkdir()
    with mounts.hung(point):
        assert node.ctl("restart", "a").returncode == 0
        assert node.stop() == 0


def test_what_is_mounted_in_a_cache_does_not_count_towards_its_size(node, mounts):
    (store := node.folder / "store").mkdir()
    (store / "weights").write_bytes(b"x" * 2**20)
    node.run({"a": SLOT}, node={"cache_max_size": "150KiB"}, prefix=mounts.prefix)
    (point := folders(node)["CACHE"] / "tool/my models").mkdir(parents=True)
    (kernel := point.with_name("kernel")).write_text("x")
    mounts.run("mount", "--bind", store, point)
    assert node.ctl("restart", "a").returncode == 0
    assert kernel.exists()
    mounts.run("umount", point)


def test_no_depth_mode_or_link_is_too_much_for_a_removal(tmp_path):
    (precious := tmp_path / "precious").mkdir()
    (precious / "file").touch()
    (tmp_path / "top").mkdir()
    here = os.open(tmp_path / "top", os.O_RDONLY)
    for _ in range(3000):  # deeper than a path can name, or Python can recurse
        os.mkdir("down", dir_fd=here)
        os.symlink(precious, "link", dir_fd=here)
        os.mkfifo(b"pipe\xff", dir_fd=here)
        below = os.open("down", os.O_RDONLY, dir_fd=here)
        os.fchmod(here, 0)
        os.close(here)
        here = below
    os.close(here)
    assert remove_tree(str(tmp_path / "top")) == []
    assert [path.name for path in tmp_path.rglob("*")] == ["precious", "file"]


def test_a_first_run_has_the_names_of_its_plan_and_another_container_has_others(node):
    if os.geteuid() != 0:
        pytest.skip("it needs root")
    node.write({"a": server.slot()})
    plan = [node.scripts / "trtllmd", "plan", "--json", "-c", node.config]

    def planned(*prefix):
        shown = subprocess.check_output([*prefix, *plan], env=node.env)
        return json.loads(shown)["slots"][0]["shm_prefix"]

    here, elsewhere = planned(), planned("unshare", "--pid", "--fork", "--mount-proc")
    assert node.run()["a"]["shm_prefix"] == here != elsewhere


def test_two_nodes_with_the_same_names_part_ways(node, make_node, mounts):
    """Like two containers with the same folders and salt, and the host's /dev/shm."""
    leaving = server.slot("--shm={shm_prefix}live")
    first, twin = node.run({"a": leaving})["a"], make_node()
    for key in ("runtime_dir", "state_dir", "log_dir"):
        getattr(twin, key).mkdir()
        twin.settings[key] = getattr(node, key)
        mounts.run("mount", "--bind", getattr(twin, key), getattr(node, key))
    shutil.copy(node.state_dir / "node.json", twin.state_dir)
    mine = node.shm_files()

    second = twin.run({"a": leaving}, prefix=mounts.prefix)["a"]
    assert second["shm_prefix"] != first["shm_prefix"]
    assert twin.stop() == 0
    assert node.shm_files() == mine


def test_a_refused_run_as_root_shuts_nobody_out(node):
    if os.geteuid() != 0:
        pytest.skip("it needs root")
    node.run({"a": server.slot()}, unprivileged=True)
    assert node.stop() == 0
    shutil.rmtree(node.runtime_dir)  # as a reboot does

    assert node.trtllmd("run").returncode == 2
    assert not node.runtime_dir.exists()
    assert node.run(unprivileged=True)["a"]["state"] == "ready"
