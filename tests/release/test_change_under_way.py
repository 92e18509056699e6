"""The working tree finishes a change that the release began, or goes back if its version is bad."""

from http.client import HTTPException

import pytest

from tests.release.clients import ctl, infer, wait_for_front
from tests.support import server
from tests.support.load import Load
from tests.support.operator import watching
from tests.support.programs import program

PROBED = {"inference": server.INFERENCE}

pytestmark = pytest.mark.parametrize("is_good", [True, False], ids=["good", "bad"])


def old_version(**settings):
    return server.slot(health=PROBED, **settings)


def new_version(node, **settings):
    """Each of its servers waits at the gate of its name, and then exits if NAME.bad exists."""
    own = node.folder / "{name}"
    flags = ("--version=2", f"--gate={own}", "--exit=1", f"--exit-if={own}.bad")
    return server.slot(*flags, health=PROBED, **settings)


def upgrade_while_loading(node, install, name, is_good):
    """Upgrades while the new version of this slot loads, and then lets that load end."""
    gate = node.gate(name)
    gate.wait_for_arrival()
    before = servers(node)
    install.working_tree()
    ctl(node, "upgrade")
    assert servers(node) == before
    if not is_good:
        (node.folder / f"{name}.bad").touch()
    gate.open()


def servers(node):
    """Returns the pids of all copies."""
    slots = node.status()["slots"]
    return {copy["pid"] for slot in slots for copy in (slot, slot["other_copy"]) if copy}


def wait_for_outcome(node, is_good):
    """Waits until each slot has one copy, which serves the version that must win."""

    def serves(slot):
        try:
            return slot["state"] == "ready" and node.ask(slot, "/info").json["version"]
        except (OSError, HTTPException):  # The server has stopped since the status was taken.
            return None

    def is_settled(status):
        wanted = "2" if is_good else "1"
        return all(not s["other_copy"] and serves(s) == wanted for s in status["slots"])

    node.wait(is_settled, "the end of the change")
    # A slot that went back says that it differs from the config on disk.
    node.wait(lambda status: all(bool(s["drift"]) != is_good for s in status["slots"]), "drift")
    assert [*node.state_dir.rglob("*.damaged-*"), *node.runtime_dir.rglob("*.damaged-*")] == []
    return node.by_name()


def test_a_new_copy_beside_the_old(node, install, is_good):
    port = node.ports.take()
    old = node.run({"a": old_version(front=port)}, node={"haproxy": program("haproxy")})["a"]
    ctl(node, "start", "a")
    wait_for_front(port)
    node.write({"a": new_version(node, front=port)})
    with Load(lambda: infer(port)), watching(node, "rollout", "a"):
        new = node.wait_slot("a", lambda s: s["other_copy"] and s["other_copy"]["pid"], "a copy")
        upgrade_while_loading(node, install, "a", is_good)
        wait_for_outcome(node, is_good)
    assert infer(port)["pid"] == (new["other_copy"] if is_good else old)["pid"]


def test_a_replica_set_that_changes_in_place(node, install, is_good):
    old = node.run({"web": old_version(replicas=3)})
    ctl(node, "start", "web")
    node.write({"web": new_version(node, replicas=3)})
    node.gate("web-1").open()
    node.gate("web-3").open()
    with watching(node, "rollout", "web"):
        node.gate("web-2").wait_for_arrival()
        node.wait_slot("web-2", lambda slot: slot["pid"], "a pid")
        halfway = node.by_name()
        assert node.ask("web-1", "/info").json["version"] == "2"
        upgrade_while_loading(node, install, "web-2", is_good)
        after = wait_for_outcome(node, is_good)
    assert halfway["web-3"]["pid"] == old["web-3"]["pid"]
    kept = [name for name in after if after[name]["pid"] == halfway[name]["pid"]]
    assert kept == (["web-1", "web-2"] if is_good else ["web-3"])


def test_the_reload_of_a_single_slot(node, install, is_good):
    old = node.run({"a": old_version()})["a"]
    ctl(node, "start", "a")
    node.write({"a": new_version(node)})
    with watching(node, "reload"):
        loading = node.wait_slot("a", lambda slot: slot["pid"] not in (None, old["pid"]), "a pid")
        upgrade_while_loading(node, install, "a", is_good)
        after = wait_for_outcome(node, is_good)["a"]
    assert (after["pid"] == loading["pid"]) == is_good
