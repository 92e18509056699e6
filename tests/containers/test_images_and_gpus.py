"""Which image runs, and what it is given."""

import json
import os
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.containers.conftest import only
from tests.containers.engines import IMAGE
from tests.containers.registry import registry
from tests.support import server
from tests.support.programs import program
from tests.support.waiting import PATIENCE, alive, until

pytestmark = pytest.mark.containers
INVENTORY = Path(__file__).parents[1] / "data/inventories/pcie-pairs.json"
UUIDS = [gpu["uuid"] for gpu in json.loads(INVENTORY.read_text())["gpus"]]


def variable(node, name):
    return node.ask("a", "/info").json["env"].get(name)


def inside(slot, path):
    return Path(f"/proc/{slot['pid']}/root{path}")


@only("docker", "podman")
def test_a_crash_brings_back_the_same_image_and_a_rollout_the_new_one(node, engine, boxed):
    first = engine.derive("localhost/moving", "ENV V=1")
    old = node.run({"a": boxed(container="localhost/moving")})["a"]
    second = engine.derive("localhost/moving", "ENV V=2")
    os.kill(old["pid"], signal.SIGKILL)
    again = node.wait_state("a", "ready", other_than_pid=old["pid"])
    assert (again["container"]["image_id"], variable(node, "V")) == (first, "1")
    node.wait_slot("a", lambda slot: "stands for another image" in (slot["drift"] or ""))
    assert "a: to restart (container.image)" in node.ctl("reload", "--dry-run").stdout
    assert node.ctl("rollout", "a").returncode == 0
    assert (node.slot("a")["container"]["image_id"], variable(node, "V")) == (second, "2")


@only("docker", "podman")
def test_an_image_is_pulled_while_the_old_server_serves(node, engine, boxed):
    old = node.run({"a": boxed()})["a"]
    with registry() as source, ThreadPoolExecutor() as pool:
        engine.trust(source.host)
        refused = node.reload({"a": boxed(container=f"{source.host}/absent")})
        assert refused.returncode == 2 and "can't be pulled" in refused.stderr
        assert "manifest unknown" in refused.stderr

        image = f"{source.host}/new:1"
        never = node.reload({"a": boxed(container={"image": image, "pull": "never"})})
        assert never.returncode == 2 and "Pull, load or build it" in never.stderr
        dry = node.reload({"a": boxed(container=image)}, "--dry-run")
        assert "is pulled first" in " ".join(dry.stdout.split()) and not source.asked.is_set()

        reload = pool.submit(node.ctl, "reload")
        assert source.asked.wait(PATIENCE)
        assert node.status()["daemon"]["pulls"][0].startswith(f"pulling {image}")
        assert alive(old["pid"]) and node.slot("a")["state"] == "ready"
        source.open.set()
        assert (reload.result().returncode, variable(node, "FROM")) == (0, source.host)


@only("docker")
def test_a_cold_start_pulls_and_holds_up_no_other_slot(node, boxed):
    with registry() as source:
        node.start({"a": boxed(container=f"{source.host}/cold"), "b": boxed()})
        node.wait_state("b", "ready")
        assert (
            source.asked.wait(PATIENCE) and "pulling" in node.wait_state("a", "waiting")["reason"]
        )
        source.open.set()
        assert node.wait_state("a", "ready")["restarts"] == 0


@only("docker", "podman")
def test_the_model_is_read_only_and_a_server_as_entry_point_is_run_once(node, engine, boxed):
    """A snapshot of the hub's cache, in a folder whose name could be taken for options."""
    hub = node.folder.with_name(f'{node.folder.name} ,ro="x"')
    (hub / "blobs").mkdir(parents=True)
    (hub / "snapshot").mkdir()
    (hub / "blobs/abc").write_text("{}")
    (hub / "snapshot/config.json").symlink_to("../blobs/abc")
    script = node.folder / "vllm"
    command = " ".join(server.slot()["command"][:4])
    script.write_text(f'#!/bin/sh\necho "got $1 $2"\nexec {command} --port "$6"\n')
    script.chmod(0o755)
    engine.derive("localhost/vllm", f'ENTRYPOINT ["{script}", "serve"]')
    settings = {"runtime": "vllm", "model": hub / "snapshot", "health": {"inference": False}}
    try:
        slot = node.run({"a": {**settings, "container": "localhost/vllm"}})["a"]
        assert f"got serve {hub}/snapshot\n" in node.log("a")
        assert inside(slot, hub / "blobs/abc").read_text() == "{}"
        with pytest.raises(OSError, match="Read-only"):
            inside(slot, hub / "snapshot/new").touch()
    finally:
        shutil.rmtree(hub)


@only("docker")
def test_check_knows_a_missing_model_or_mount_from_one_in_the_image(node, boxed):
    def check(**settings):
        node.write({"a": {"runtime": "vllm", "container": IMAGE, **settings}})
        done = node.trtllmd("check")
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    assert check(model="/nonexistent/model")[0] == 2
    assert check(model="/var/lib/dpkg")[0] == 0  # the sandbox hides the host's
    code, said = check(model="a/b", container={"image": IMAGE, "mounts": ["/nonexistent:/x"]})
    assert code == 2 and "container.mounts: /nonexistent does not exist" in said
    code, said = check(model="a/b", args=["--chat-template", "/run/etc-upper"])
    assert code == 0 and "does not have the host's /run/etc-upper" in said


@pytest.fixture
def real_gpus(node):
    node.settings |= {"virtual_gpus": None, "inventory": INVENTORY}
    yield
    shutil.rmtree("/var/run/cdi", ignore_errors=True)


def write_cdi(folder, names):
    devices = []
    for name in names:
        os.mknod(path := folder / f"gpu-{name}", stat.S_IFCHR | 0o666, os.makedev(1, 5))
        devices.append({"name": name, "containerEdits": {"deviceNodes": [{"path": str(path)}]}})
    Path("/var/run/cdi").mkdir(exist_ok=True)
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
    Path("/var/run/cdi/fake.json").write_text(json.dumps(spec))


@only("podman")
def test_podman_gets_its_gpus_by_cdi_and_never_silently_none(node, boxed, real_gpus):
    node.defaults["container"]["mounts"].pop()  # or it would have every device
    node.write({"a": boxed(gpus=[3, 1])})
    refused = node.trtllmd("check")
    assert refused.returncode == 2 and "no CDI spec names GPU" in refused.stderr
    assert "fail  cdi" in node.trtllmd("doctor").stdout

    write_cdi(node.folder, [UUIDS[0], UUIDS[1], "2", "3"])
    slot = node.run()["a"]
    given = sorted(path.name for path in inside(slot, node.folder).glob("gpu-*"))
    assert given == ["gpu-3", f"gpu-{UUIDS[1]}"]
    order = ["1" if gpu["index"] == 3 else "0" for gpu in slot["gpus"]]
    assert variable(node, "CUDA_VISIBLE_DEVICES") == ",".join(order)
    assert "ok    cdi" in node.trtllmd("doctor").stdout


@only("docker")
def test_docker_without_cdi_gets_gpus_with_a_warning(node, engine, boxed):
    node.settings |= {"virtual_gpus": None, "inventory": INVENTORY}
    node.run({"a": boxed(gpus=[1, 3])})
    saw = (engine.folder / "hook-saw").read_text().split()[-1]
    assert saw == f"NVIDIA_VISIBLE_DEVICES={UUIDS[1]},{UUIDS[3]}"
    assert "passed with --gpus" in " ".join(node.trtllmd("check").stderr.split())
    assert "warn  cdi" in node.trtllmd("doctor").stdout
    assert "--gpus=" in node.trtllmd("plan").stdout
    said = " ".join(node.reload({"a": boxed(gpus=[1, 3]), "b": boxed(gpus=[0])}).stdout.split())
    assert said.count("passed with --gpus") == 1 and "The same goes for b." in said


def test_no_prune_takes_a_sleepers_image_after_its_tag_has_moved(node, engine, boxed):
    first = engine.derive("localhost/napping", "ENV V=1")
    sleeper = boxed(container="localhost/napping", front=node.ports.take(), on_demand=True)
    node.start({"a": sleeper}, node={"haproxy": program("haproxy")})
    until(lambda: engine("ps", "--quiet").strip(), "the idle container")
    engine.derive("localhost/napping", "ENV V=2")
    engine("system", "prune", "--force")
    assert node.ctl("wake", "a").returncode == 0
    assert (node.slot("a")["container"]["image_id"], variable(node, "V")) == (first, "1")
    assert node.reload({"b": server.slot(container=False)}).returncode == 0
    until(lambda: not engine.containers(), "the idle container's end")


@only("docker")
@pytest.mark.parametrize("trouble", ["engine down", "tag removed"])
def test_a_rollback_of_an_image_outlasts_a_reload_that_cannot_see_it(node, engine, boxed, trouble):
    tag = f"localhost/{trouble.replace(' ', '-')}"
    first = engine.derive(tag, "ENV V=1")
    node.run({"a": boxed(container=tag)})
    second = engine.derive(tag, "ENV V=2")
    assert node.ctl("reload").returncode == node.ctl("rollback", "a").returncode == 0
    if trouble == "engine down":
        with engine.stopped():
            assert node.ctl("reload").returncode == 0
    else:
        engine("tag", tag, f"{tag}:aside")
        engine("rmi", tag)
        assert node.ctl("reload").returncode == 0
        engine("tag", second, tag)
    assert "held out" in node.ctl("reload").stdout
    assert node.slot("a")["container"]["image_id"] == first


@only("docker")
@pytest.mark.parametrize("pull", ["missing", "never"])
def test_a_rollback_outlasts_a_prune_of_the_image_that_it_undid(node, engine, boxed, pull):
    def slot(tag):
        return boxed(container={"image": f"localhost/undone-{pull}:{tag}", "pull": pull})

    first = engine.derive(f"localhost/undone-{pull}:1", "ENV V=1")
    engine.derive(bad := f"localhost/undone-{pull}:2", "ENV V=2")
    node.run({"a": slot(1)})
    assert node.reload({"a": slot(2)}).returncode == node.ctl("rollback", "a").returncode == 0
    engine("rmi", bad)
    reloaded = node.ctl("reload")
    assert reloaded.returncode == 0 and "held out" in reloaded.stdout
    assert "pulled first" not in reloaded.stdout
    node.stop()
    node.start()
    assert node.wait_state("a", "ready")["container"]["image_id"] == first
    assert node.reload({"b": slot(2)}).returncode == 0
    assert node.slot("b")["container"]["image_id"] == first

    mended = engine.derive(bad, "ENV V=3")
    assert node.ctl("reload").returncode == 0
    assert node.slot("b")["container"]["image_id"] == mended
    assert f"{bad} ({mended[:19]})" in node.ctl("history", "b").stdout


@only("docker", "podman")
def test_a_boot_keeps_the_last_image_if_its_tag_is_gone(node, engine, boxed):
    first = engine.derive("localhost/pruned", "ENV V=1")
    node.run({"a": boxed(container="localhost/pruned")})
    engine.derive("localhost/pruned", "ENV V=2")
    engine("rmi", "--no-prune", "localhost/pruned")
    node.stop()
    node.start()
    assert node.wait_state("a", "ready")["container"]["image_id"] == first
