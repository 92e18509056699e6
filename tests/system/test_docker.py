"""A slot in a container, under the stock unit, put there by the role."""

import json

import pytest

from tests.support.waiting import until
from tests.system.test_role import ANOTHER_HOST, Fleet
from tests.system.test_unit import kill_both, kill_keeper

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

DOCKER = {"live-restore": True, "bridge": "none", "iptables": False, "ip-forward": False}
# Nothing but a shell: Python and Triton are mounted.
IMAGE = """
mkdir -p /root/image/usr /root/image/tmp
chmod 1777 /root/image/tmp
cp -a /bin /lib /lib64 /sbin /root/image/
mkdir /root/image/etc
cp -a /etc/passwd /etc/hosts /root/image/etc/
tar -C /root/image -c . | docker import - localhost/lab
"""
NFT_OF_AN_OLD_KERNEL = """#!/bin/sh
rules=$(cat)
case $rules in *cgroupv2*) exit 1 ;; esac
echo "$rules" | /usr/sbin/nft "$@"
"""


def containers(box):
    return box.run("docker", "ps", "--all", "--quiet").split()


@pytest.fixture(scope="module")
def fleet(box):
    box.write("/etc/docker/daemon.json", json.dumps({**DOCKER, "storage-driver": "vfs"}))
    box.run("systemctl", "start", "docker")
    box.run("sh", "-ec", IMAGE)
    fleet = Fleet(box)
    mounts = ["/usr:ro", "/opt/triton:ro", "/srv/demo:ro"]
    env = box.triton["env"] | {"PATH": "/opt/triton/bin:/usr/bin"}
    slot = box.triton | {"container": {"image": "localhost/lab", "mounts": mounts}, "env": env}
    fleet.variables["trtllmd_slots"] = {"t": slot}
    return fleet


def test_a_container_is_served_adopted_and_never_left_behind(box, fleet):
    refused = fleet.play()
    assert refused.returncode and "Add this user to the group docker" in refused.stdout

    played = fleet.play(trtllmd_engine_group="docker")
    assert played.returncode == 0, played.stdout[-6000:]
    pids = box.serving("t")
    assert box.run("ps", "-o", "user=", "-p", pids[1]) == "trtllmd"
    box.run("systemctl", "restart", "docker")
    box.run("trtllmctl", "upgrade")
    kill_keeper(box)
    assert box.serving("t") == pids

    first = containers(box)
    kill_both(box)
    until(lambda: not box.exists(f"/proc/{pids[0]}"), "the end of the server")
    box.status()
    assert box.serving("t") != pids and not set(first) & set(containers(box))
    box.run("systemctl", "stop", "trtllmd")
    assert (containers(box), box.processes()) == ([], [])


def test_the_firewall_covers_a_container_of_another_user_and_no_more_of_that_user(box, fleet):
    slot = fleet.variables["trtllmd_slots"]["t"]
    as_root = slot | {"container": slot["container"] | {"user": "root"}, "address": "0.0.0.0"}
    fleet.converge(trtllmd_engine_group="docker", slots={"t": as_root})
    box.run("sh", "-ec", ANOTHER_HOST)
    box.run("systemd-run", "python3", "-m", "http.server", "--directory=/usr/games", "25000")
    until(lambda: fleet.is_reachable(25000), "root's own service")
    assert not fleet.is_reachable(fleet.internal_port())

    box.run("trtllmctl", "restart", "t")
    internal = fleet.internal_port()
    until(lambda: not fleet.is_reachable(internal), "the rule for the new container")
    assert fleet.is_reachable(box.slot("t")["ports"]["http"])
    assert fleet.ports_check()["status"] == "ok"

    box.write("/usr/local/sbin/nft", NFT_OF_AN_OLD_KERNEL)
    box.run("chmod", "+x", "/usr/local/sbin/nft")
    box.run("sh", "-ec", "nft flush ruleset; systemctl reload trtllmd-firewall")
    assert fleet.is_reachable(internal)
    assert "can't cover containers" in fleet.ports_check()["detail"]
