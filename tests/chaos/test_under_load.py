"""Chaos with real Triton, fronts and sleepers, while a client keeps asking each front."""

import contextlib
import os
import signal
from datetime import datetime, timezone

import psutil
import pytest

from tests.chaos.test_chaos import CHECK_EVERY, FAULTS, SEED, Chaos
from tests.daemon.test_front import version
from tests.support import server
from tests.support.exclusive import guarded, overlaps
from tests.support.load import Load
from tests.support.programs import program
from tests.support.triton import check_http
from tests.support.waiting import until
from trtllmd.groups.local import LAUNCH_VARIABLE

SLEEPERS = ("nap", "doze")
PROBED = {"inference": server.INFERENCE}


class LoadedChaos(Chaos):
    def __init__(self, node, triton, seed="load", **settings):
        """`settings` go to one replica set and one sleeper."""
        super().__init__(node, f"{SEED}/{seed}", **settings)
        self.fronts = {name: node.ports.take() for name in ("tp", "web", "solo", *SLEEPERS)}
        self.versions = dict.fromkeys(self.fronts, 0)
        self.kills = dict.fromkeys(self.fronts, 0)  # each may cost its one client a request
        self.triton = triton.slot(front=self.fronts["tp"])

    def slots(self):
        def slot(name, **settings):
            flag, front = f"--version={self.versions[name]}", self.fronts[name]
            settings |= self.settings if name in ("web", "nap") else {}
            return server.slot(flag, front=front, health=PROBED, **settings)

        slots = {name: slot(name, gpus=[0], on_demand={"min_awake": 1}) for name in SLEEPERS}
        slots = {name: guarded(settings, self.node.folder) for name, settings in slots.items()}
        slots["tp"] = self.triton | {"env": self.triton["env"] | {"VERSION": self.versions["tp"]}}
        slots["web"] = slot("web", replicas=self.sizes["web"])
        slots["solo"] = slot("solo", gpus=[1])  # it is always replaced in place
        slots["bystander"] = server.slot()
        return slots

    def ask(self, name):
        port = self.fronts[name]
        try:
            return check_http({"ports": {"http": port}}) if name == "tp" else version(port)
        except Exception as error:  # to find it in the daemon's log
            raise AssertionError(f"{name} at {datetime.now(timezone.utc):%T.%f}: {error}") from None

    def strike(self):
        faults = [self.kill_process] * 3 + [self.command] * 3 + [self.reload] * 3
        faults += [self.kill_daemon] * 2 + [self.kill_supervisor, self.remove_folder]
        faults += [self.pause, self.starve, self.lose_gpu, self.roll_back, self.upgrade]
        faults += [self.abandon_a_hung_change]
        self.random.choice(faults)()
        self.rest()

    def victim(self):
        slot = super().victim()
        self.last_victim = slot["name"].partition("-")[0]
        return slot

    def kill_process(self):
        super().kill_process()
        self.kills[self.last_victim] += 1

    def remove_folder(self):
        super().remove_folder(self.node.log_dir, self.node.state_dir)

    def pause(self):
        """Triton's Python backend gives up on a stub that is silent for a second in a request."""
        super().pause(spared=self.node.processes("tp"))

    def lose_gpu(self):
        """Its slot moves off it, as after a fault, and it is then put back."""
        if gpus := self.victim()["gpus"]:
            for name in ("tp", "web", *SLEEPERS):  # a new copy of any may be there by now
                self.name(name)
            if gpus[0]["index"] > 1:  # the slots on 0 and 1 have nowhere else to go
                for verb in ("cordon", "uncordon"):
                    body = {"gpu": gpus[0]["uuid"], "drain": True}
                    assert self.node.api("POST", f"/v1/{verb}", body).status == 200

    def roll_back(self):
        self.victim()
        reply = self.node.api("POST", "/v1/rollback", {"name": self.last_victim})
        assert reply.status in (200, 409), reply

    def abandon_a_hung_change(self):
        """The file is mended afterwards, so that nothing stays held out."""
        slots, gate = self.slots(), self.node.folder / "never-opened"
        self.name("web")
        slots["web"] = slots["web"] | {"command": [*slots["web"]["command"], f"--gate={gate}"]}
        self.node.write(slots)
        self.node.api("POST", "/v1/reload", {"wait": False})
        self.rest()
        reply = self.node.api("POST", "/v1/rollout", {"name": "web", "abort": True})
        assert reply.status in (200, 409), reply
        self.node.write(self.slots())

    def upgrade(self):
        pid = self.node.wait_daemon()["daemon"]["pid"]
        assert self.node.api("POST", "/v1/upgrade", {}).status == 200
        self.node.wait_daemon(other_than_pid=pid)

    def command(self):
        self.node.api("POST", "/v1/restart", {"slots": [self.victim()["name"]], "wait": False})

    def reload(self):
        name = self.random.choice(list(self.versions))
        self.name(name)
        self.versions[name] += 1
        if name == "web":
            self.sizes[name] = self.random.randint(1, 2)
        self.node.write(self.slots())
        os.kill(self.node.keeper.pid, signal.SIGHUP)

    def settle(self):
        def converged():
            with contextlib.suppress(OSError):
                changes = self.node.api("POST", "/v1/reload", {}).json["changes"]
                return {change["kind"] for change in changes} == {"untouched"}

        def steady(status):
            slots = [slot for slot in status["slots"] if slot["name"] not in SLEEPERS]
            if self.asks_again(slots):
                converged()
                return False
            return all(s["state"] == "ready" and not s["other_copy"] for s in slots) and slots

        until(converged, "the config on disk to be in force")
        slots = self.node.wait(steady, "every always-on slot to be ready")
        gpus = [gpu["index"] for slot in slots for gpu in slot["gpus"]]
        assert len({0, *gpus}) == len(gpus) + 1
        self.healthy = {slot["name"]: slot["pid"] for slot in slots}
        until(lambda: not self.orphans(), lambda: f"the end of {self.orphans()}")

    def orphans(self):
        """The processes of any slot that is gone, or that are not of a slot's present shim."""
        shims = {slot["shim_pid"] for slot in self.node.status()["slots"]}
        marks = set()
        for process in self.node.processes():
            with contextlib.suppress(psutil.Error):
                marks.add((process.pid, process.environ().get(LAUNCH_VARIABLE, "/_front/")))
        present = {mark for pid, mark in marks if pid in shims}
        return [
            (pid, mark) for pid, mark in marks if mark not in present and "/_front/" not in mark
        ]


def endure_under_load(chaos, count):
    node, patient = chaos.node, {"restart": {"max_failures": 1000}, "health": {"timeout": "30s"}}
    settings = {"virtual_gpus": 10, "haproxy": program("haproxy")}
    node.start(chaos.slots(), node=settings, defaults=patient)
    chaos.settle()
    with contextlib.ExitStack() as stack:
        loads = {n: stack.enter_context(Load(lambda n=n: chaos.ask(n), 0.1)) for n in chaos.fronts}
        for fault in range(1, count + 1):
            chaos.strike()
            assert (overlaps(node.folder), chaos.lost()) == ("", []), f"after fault {fault}"
            if fault % CHECK_EVERY == 0 or fault == count:
                chaos.settle()
                for name, load in loads.items():
                    load.excuse(chaos.kills[name])
                chaos.kills = dict.fromkeys(chaos.kills, 0)
    assert node.stop() == 0 and node.shm_files() == []


@pytest.mark.parametrize("mpi", [5], indirect=True)
def test_only_a_killed_server_fails_a_request(node, triton):
    endure_under_load(LoadedChaos(node, triton), FAULTS)
