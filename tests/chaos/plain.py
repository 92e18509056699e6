"""Random kills, commands, host faults and edits, on a node that has no clients."""

import contextlib
import http.client
import os
import random
import re
import shutil
import signal
import socket
import time

import psutil

from tests.support import server
from tests.support.exclusive import guarded, overlaps
from tests.support.limits import no_descriptors
from tests.support.waiting import alive, until
from trtllmd.common.toml import config_text

FAULTS = int(os.environ.get("TRTLLMD_CHAOS_FAULTS", "15"))  # in each test
SEED = int(os.environ.get("TRTLLMD_CHAOS_SEED", "1"))
TRICKS = ("--child=double-fork", "--child=clean-env", "--child=hidden", "--shm={shm_prefix}x")
CHECK_EVERY = 25
BYSTANDERS = ("bystander", "included")


def set_of(slot):
    return slot["name"].partition("-")[0]


class Chaos:
    def __init__(self, node, seed, **settings):
        """`settings` go to every slot that faults may strike."""
        self.settings = settings
        self.node, self.random = node, random.Random(seed)
        self.versions = {"pair": 0, "web": 0, "solo": 0}
        self.sizes = {"pair": 2, "web": 1, "solo": 1}
        self.extra = False
        self.healthy = {}  # the pid of each server that no fault or command has named since
        self.include = node.folder / "conf.d/included.toml"

    def slots(self):
        def slot(name, **settings):
            flags = (f"--version={self.versions.get(name, 0)}", *TRICKS)
            settings |= {} if name in BYSTANDERS else self.settings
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
        faults += [self.kill_daemon, self.kill_daemon, self.kill_supervisor]
        faults += [self.remove_folder, self.pause, self.starve, self.careless_edit, self.bad_probe]
        self.random.choice(faults)()
        self.rest()

    def rest(self):
        time.sleep(self.random.choice([0, 0, 0.01, 0.05, 0.2, 0.4]))  # varies where the next lands

    def victim(self):
        slots = self.node.wait_daemon()["slots"]
        slot = self.random.choice([slot for slot in slots if slot["name"] not in BYSTANDERS])
        self.name(set_of(slot))  # a rollout under way may go back for it
        return slot

    def name(self, prefix):
        self.healthy = {n: pid for n, pid in self.healthy.items() if not n.startswith(prefix)}

    def lost(self):
        return [name for name, pid in self.healthy.items() if not alive(pid)]

    def write_include(self):
        self.include.parent.mkdir(exist_ok=True)
        text = config_text(
            {},
            {},
            {
                "included": guarded(
                    server.slot("--version=0", *TRICKS, ranks=2, gpus=1, workdir="/"),
                    self.node.folder,
                )
            },
        )
        self.include.write_text(text[text.index("[slots") :])

    def remove_folder(self, *among):
        node = self.node
        among = among or (node.log_dir, node.log_dir, node.state_dir, node.runtime_dir)
        folder = self.random.choice(among)
        node.wait_daemon()
        if folder == node.runtime_dir:
            self.await_fronts()
        # With its records gone and the daemon dead, nothing could help. So they are awaited.
        records = []
        if folder == node.runtime_dir:
            records = [folder / "launches/in-force.json"]
        elif folder == node.state_dir:
            versions = [one for one in folder.glob("versions/*.json") if one.stem != "extra"]
            records = [folder / "node.json", *versions]
        # It goes at once, or a record that is written meanwhile would pass for all the others.
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(node.folder / f"gone-{time.time()}"), ignore_errors=True)
        until(lambda: all(one.exists() for one in records), "the folder to be made again")

    def await_fronts(self):
        """This node has none."""

    def pause(self, spared=()):
        processes = [one for one in self.processes() if one not in spared]
        for number in (signal.SIGSTOP, signal.SIGCONT):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            time.sleep(self.random.choice([0.1, 2.5]) if number == signal.SIGSTOP else 0)

    def starve(self):
        with no_descriptors(self.node.wait_daemon()["daemon"]["pid"]):
            time.sleep(0.3)

    def careless_edit(self):
        """Each must be refused."""
        node, slots = self.node, self.slots()
        mishap = self.random.choice(["emptied", "gone", "port", "address"])
        # An earlier reload may still be reading, and would take an empty folder for a removal.
        away = self.include.parent.with_name("away")
        with socket.create_server(("127.0.0.1", port := node.ports.pool[-1])):
            if mishap == "emptied":
                self.include.write_text("")
            elif mishap == "gone":
                self.include.parent.rename(away)
            else:
                edit = {"ports": {"http": port}} if mishap == "port" else {"address": "192.0.2.7"}
                node.write({**slots, "bystander": {**slots["bystander"], **edit}})
            node.wait_daemon()
            assert node.api("POST", "/v1/reload", {"wait": False}).status == 400
            if mishap == "gone":
                away.rename(self.include.parent)
            self.write_include()
            node.write(slots)
            node.api("POST", "/v1/reload", {"wait": False})  # after any that read the bad one

    def bad_probe(self):
        slots = self.slots()
        never = {"path": "/slow?gate=/nonexistent/gate", "timeout": "50ms", "interval": "50ms"}
        slots["bystander"]["health"] |= {"inference": never}
        self.node.write(slots)
        os.kill(self.node.keeper.pid, signal.SIGHUP)

    def kill_process(self):
        slot = self.victim()
        self.kill(slot, self.random.choice([slot["pid"], slot["shim_pid"], *slot["rank_pids"]]))

    def kill(self, slot, pid):
        for process in self.processes():  # only ever one of this node's
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.pid == pid:
                    process.kill()

    def kill_daemon(self):
        pid = self.node.wait_daemon()["daemon"]["pid"]
        os.kill(pid, signal.SIGKILL)
        self.node.wait_daemon(other_than_pid=pid)

    def kill_supervisor(self):
        self.node.kill_both()
        self.node.spawn()
        self.node.wait_daemon()

    def command(self):
        verb = self.random.choice(["start", "start", "stop", "restart"])
        reply = self.node.api(
            "POST", f"/v1/{verb}", {"slots": [self.victim()["name"]], "wait": False}
        )
        assert reply.status in (200, 404), reply

    def reload(self):
        name = self.random.choice(list(self.versions))
        for named in (name, "extra"):
            self.name(named)
        self.versions[name] += self.random.randint(0, 1)
        self.sizes[name] = self.random.randint(1, 2)
        self.extra = self.random.random() < 0.5
        self.node.write(self.slots())
        os.kill(self.node.keeper.pid, signal.SIGHUP)

    def count(self, slots):
        return len(self.processes())

    def processes(self):
        return self.node.processes()

    def asks_again(self, status):
        """Rolls out a version that a fault has sent back, since a reload leaves that one out.

        A slot that the same change had added is gone, and only a warning of the node names it.
        """
        drifted = [set_of(slot) for slot in status["slots"] if slot["drift"]]
        drifted += re.findall(r"run `trtllmctl rollout (\w+)`", str(status["daemon"]["warnings"]))
        for name in drifted:
            with contextlib.suppress(OSError, http.client.HTTPException):
                self.node.api("POST", "/v1/rollout", {"name": name})
        return bool(drifted)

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
        names = {*BYSTANDERS, "pair", "web-1", "web-2", "solo"} | (
            {"extra"} if self.extra else set()
        )

        def exact(status):
            slots = status["slots"]
            if self.asks_again(status):
                converged()
                return False
            if {slot["name"] for slot in slots if slot["state"] == "ready"} != names:
                return False
            # A shim; an mpirun or not; each rank with its three children. And keeper and daemon.
            expected = 2 + sum(2 + 4 * len(s["rank_pids"]) if s["rank_pids"] else 5 for s in slots)
            return self.count(slots) == expected and {slot["name"]: slot for slot in slots}

        slots = node.wait(exact, "every slot ready, and no orphan")
        for slot in slots.values():
            version = self.versions.get(set_of(slot), 0)
            assert node.ask(slot, "/info").json["version"] == str(version)
        gpus = [gpu["uuid"] for slot in slots.values() for gpu in slot["gpus"]]
        ports = [port for slot in slots.values() for port in slot["ports"].values()]
        assert (len(set(gpus)), len(set(ports))) == (len(gpus), len(ports))
        self.healthy = {name: slot["pid"] for name, slot in slots.items()}


def endure(chaos, count):
    node, patient = chaos.node, {"restart": {"max_failures": 1000}, "health": {"timeout": "30s"}}
    chaos.write_include()
    settings = {"virtual_gpus": 11, "include": ["conf.d/*.toml"]}
    node.run(chaos.slots(), node=settings, defaults=patient)
    chaos.settle()
    for fault in range(1, count + 1):
        chaos.strike()
        assert overlaps(node.folder) == "", f"after fault {fault}"
        assert chaos.lost() == [], f"after fault {fault}"
        if fault % CHECK_EVERY == 0 or fault == count:
            unnamed = chaos.healthy
            chaos.settle()
            assert unnamed.items() <= chaos.healthy.items()
    assert node.stop() == 0
    assert (overlaps(node.folder), node.shm_files()) == ("", [])
