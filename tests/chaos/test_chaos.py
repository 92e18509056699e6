"""Random kills, reloads and commands. `make chaos` runs 1,000; TRTLLMD_CHAOS_SEED picks them."""

import contextlib
import http.client
import os
import random
import signal
import time

import psutil

from tests.support import server
from tests.support.exclusive import guarded, overlaps
from tests.support.waiting import until

FAULTS = int(os.environ.get("TRTLLMD_CHAOS_FAULTS", "30"))
SEED = int(os.environ.get("TRTLLMD_CHAOS_SEED", "1"))
TRICKS = ("--child=double-fork", "--child=clean-env", "--child=hidden", "--shm={shm_prefix}x")
CHECK_EVERY = 50


class Chaos:
    def __init__(self, node, seed):
        self.node, self.random = node, random.Random(seed)
        self.versions = {"pair": 0, "web": 0, "solo": 0}
        self.sizes = {"pair": 2, "web": 1, "solo": 1}
        self.extra = False

    def slots(self):
        def slot(name, **settings):
            flags = (f"--version={self.versions.get(name, 0)}", *TRICKS)
            return guarded(server.slot(*flags, **settings), self.node.folder)

        slots = {
            "bystander": slot("bystander", gpus=1),
            "pair": slot("pair", ranks=2, gpus=self.sizes["pair"]),
            "web": slot("web", replicas=2, gpus=self.sizes["web"]),
            "solo": slot("solo", gpus=self.sizes["solo"]),
        }
        return slots | ({"extra": slot("extra", ranks=2, gpus=1)} if self.extra else {})

    def strike(self):
        faults = [self.kill_process] * 6 + [self.command] * 3 + [self.reload] * 2
        self.random.choice([*faults, self.kill_daemon, self.kill_daemon, self.kill_supervisor])()
        time.sleep(self.random.choice([0, 0, 0.01, 0.05, 0.2, 0.4]))  # varies where the next lands

    def victim(self):
        slots = self.node.wait_daemon()["slots"]
        return self.random.choice([slot for slot in slots if slot["name"] != "bystander"])

    def kill_process(self):
        slot = self.victim()
        pid = self.random.choice([slot["pid"], slot["shim_pid"], *slot["rank_pids"]])
        for process in self.node.processes():  # only ever one of this node's
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.pid == pid:
                    process.kill()

    def kill_daemon(self):
        pid = self.node.wait_daemon()["daemon"]["pid"]
        os.kill(pid, signal.SIGKILL)
        self.node.wait_daemon(other_than_pid=pid)

    def kill_supervisor(self):
        pid = self.node.wait_daemon()["daemon"]["pid"]
        self.node.stop(signal.SIGKILL)
        os.kill(pid, signal.SIGKILL)
        self.node.spawn()
        self.node.wait_daemon(other_than_pid=pid)

    def command(self):
        verb = self.random.choice(["start", "start", "stop", "restart"])
        reply = self.node.api(
            "POST", f"/v1/{verb}", {"slots": [self.victim()["name"]], "wait": False}
        )
        assert reply.status in (200, 404), reply

    def reload(self):
        name = self.random.choice(list(self.versions))
        self.versions[name] += self.random.randint(0, 1)
        self.sizes[name] = self.random.randint(1, 2)
        self.extra = self.random.random() < 0.5
        self.node.write(self.slots())
        os.kill(self.node.keeper.pid, signal.SIGHUP)

    def settle(self):
        """Left alone, the node must reach the config on disk, with nothing else running."""
        node = self.node

        def converged():
            with contextlib.suppress(OSError, http.client.HTTPException):
                node.api("POST", "/v1/start", {"all": True, "wait": False})
                reply = node.api("POST", "/v1/reload", {})
                assert reply.status == 200, reply
                return {change["kind"] for change in reply.json["changes"]} == {"untouched"}

        until(converged, "the config on disk to be in force")
        names = {"bystander", "pair", "web-1", "web-2", "solo"} | (
            {"extra"} if self.extra else set()
        )

        def exact(status):
            slots = status["slots"]
            if {slot["name"] for slot in slots if slot["state"] == "ready"} != names:
                return False
            # A shim; an mpirun or not; each rank with its three children. And keeper and daemon.
            expected = 2 + sum(2 + 4 * len(s["rank_pids"]) if s["rank_pids"] else 5 for s in slots)
            return len(node.processes()) == expected and {slot["name"]: slot for slot in slots}

        slots = node.wait(exact, "every slot ready, and no orphan")
        for name, slot in slots.items():
            version = self.versions.get(name.partition("-")[0], 0)
            assert node.ask(slot, "/info").json["version"] == str(version)
        gpus = [gpu["uuid"] for slot in slots.values() for gpu in slot["gpus"]]
        ports = [port for slot in slots.values() for port in slot["ports"].values()]
        assert (len(set(gpus)), len(set(ports))) == (len(gpus), len(ports))
        return slots


def test_no_fault_yields_two_groups_an_orphan_or_a_lost_bystander(node, mpi):
    chaos = Chaos(node, f"{SEED}/{mpi}")
    patient = {"restart": {"max_failures": 1000}, "health": {"timeout": "30s"}}
    bystander = node.run(chaos.slots(), node={"virtual_gpus": 10}, defaults=patient)["bystander"]
    count = FAULTS // 2  # on each Open MPI
    for fault in range(1, count + 1):
        chaos.strike()
        assert overlaps(node.folder) == "", f"after fault {fault}"
        if fault % CHECK_EVERY == 0 or fault == count:
            assert chaos.settle()["bystander"]["pid"] == bystander["pid"]
    assert node.stop() == 0
    assert (overlaps(node.folder), node.shm_files()) == ("", [])
