"""Chaos with real Triton, fronts and sleepers, while good and bad clients keep asking."""

import contextlib
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from tests.chaos.clients import (
    GRPC_PREFACE,
    HOST,
    Client,
    Kill,
    Nuisance,
    ask_slowly,
    now,
    part_of,
    post,
    whole,
)
from tests.chaos.plain import CHECK_EVERY, SEED, Chaos, set_of
from tests.daemon.test_front import get
from tests.front.rig import haproxy_program
from tests.support import server
from tests.support.exclusive import guarded, overlaps
from tests.support.load import Load
from tests.support.triton import check_grpc, check_http
from tests.support.waiting import patience_of, until
from trtllmd.config.settings import FrontSettings
from trtllmd.demo.triton import INFER_PATH, request_body
from trtllmd.demo.weights import SIZE, product
from trtllmd.front.config import MASTER
from trtllmd.groups.local import LAUNCH_VARIABLE

PROBED = {"inference": server.INFERENCE}


class LoadedChaos(Chaos):
    sleepers = ("nap", "doze")
    pinned_gpus = (0, 1)  # The slots on these have nowhere else to go.

    def __init__(self, node, triton, seed="load", **settings):
        """`settings` go to one replica set and one sleeper."""
        super().__init__(node, f"{SEED}/{seed}", **settings)
        node.settings["virtual_gpus"] = 10
        self.fronts = {name: node.ports.take() for name in ("tp", "web", "solo", *self.sleepers)}
        self.versions = dict.fromkeys(self.fronts, 0)
        self.kills = []
        self.settled = []  # These are the always-on slots, as `settle` last saw them.
        self.grpc_port, self.guest_port = node.ports.take(), node.ports.take()
        self.real = self.real_slots(triton)

    def real_slots(self, triton):
        return {"tp": triton.slot(front={"port": self.fronts["tp"], "grpc_port": self.grpc_port})}

    def real_clients(self):
        """Returns, by front, the calls that must all succeed."""
        slot = {"ports": {"http": self.fronts["tp"], "grpc": self.grpc_port}}

        def slow():
            reply = ask_slowly(self.fronts["tp"], post(INFER_PATH, request_body(range(SIZE))))
            assert reply["outputs"][0]["data"] == product(range(SIZE))

        return {"tp": [lambda: check_http(slot), lambda: check_grpc(slot), slow]}

    def real_nuisances(self):
        """Returns the ways of each bad client."""
        grpc = pytest.importorskip("tritonclient.grpc")
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]

        @contextlib.contextmanager
        def unfinished_call(_):
            """Only a stream is cancelled, as Triton 2.51 can crash if any other call is.

            That is triton-inference-server/server#8034, and needs no supervisor.
            """
            address = f"{HOST}:{self.grpc_port}"
            with grpc.InferenceServerClient(address, channel_args=options) as client:
                client.start_stream(lambda result, error: None)
                yield
                client.stop_stream(cancel_requests=True)

        requests = (post(INFER_PATH, request_body(range(SIZE)), size) for size in (0, 2_000_000))
        return [
            [part_of(self.fronts["tp"], request) for request in requests],
            [unfinished_call, part_of(self.grpc_port, GRPC_PREFACE)],
        ]

    def slots(self):
        def slot(name, **settings):
            flag, front = f"--version={self.versions[name]}", self.fronts[name]
            settings |= self.settings if name in ("web", "nap") else {}
            return server.slot(flag, front=front, health=PROBED, **settings)

        slots = {name: slot(name, gpus=[0], on_demand={"min_awake": 1}) for name in self.sleepers}
        slots = {name: guarded(settings, self.node.folder) for name, settings in slots.items()}
        for name, real in self.real.items():
            slots[name] = real | {"env": real["env"] | {"VERSION": self.versions[name]}}
        slots["web"] = slot("web", replicas=self.sizes["web"])
        slots["solo"] = slot("solo", gpus=[1])  # it is always replaced in place
        slots["bystander"] = server.slot()
        if self.extra:
            slots["bystander"]["front"] = self.guest_port
        return slots

    def clients(self):
        def infer(port):
            assert whole(get(port)).json["answer"] == "forty-two"

        calls = {name: [partial(infer, port)] for name, port in self.fronts.items()}
        calls |= self.real_clients()
        return [Client(name, call, self.kills) for name in calls for call in calls[name]]

    def nuisances(self):
        ports = (port for name, port in self.fronts.items() if name not in self.real)
        others = [part_of(port, post("/infer", {})) for port in ports]
        return [Nuisance(self.random.random(), *ways) for ways in (others, *self.real_nuisances())]

    def strike(self):
        fault = self.random.choice(self.faults())
        print(now(), fault.__name__)
        fault()
        self.rest()

    def faults(self):
        faults = [self.kill_process] * 3 + [self.command] * 3 + [self.reload] * 3
        faults += [self.kill_daemon] * 2 + [self.kill_supervisor, self.remove_folder]
        faults += [self.pause, self.starve, self.lose_gpu, self.roll_back, self.upgrade]
        return [*faults, self.abandon_a_hung_change, *[self.add_or_remove_a_front] * 3]

    def kill(self, slot, pid):
        self.name(set_of(slot))
        if pid:
            doomed = [pid, slot["pid"], *slot["rank_pids"]]
            self.kills.append(Kill({set_of(slot)}, doomed))
        super().kill(slot, pid)

    def remove_folder(self):
        super().remove_folder(self.node.log_dir, self.node.state_dir, self.node.runtime_dir)

    def await_fronts(self):
        """HAProxy exits if its folder goes in the middle of its reload, as the manual says."""

        def master_answers():
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as master:
                master.connect(str(self.node.runtime_dir / "launches/front" / MASTER))
                master.sendall(b"show proc; quit\n")
                return master.recv(1)

        self.node.api("POST", "/v1/reload", {"wait": False})  # Its answer waits for the fronts.
        until(master_answers, "the end of HAProxy's reload")

    def pause(self):
        """Triton's Python backend gives up on a stub that is silent for a second in a request."""
        super().pause(spared=self.node.processes("tp"))

    def lose_gpu(self):
        """Its slots move off it, as after a fault, and it is then put back."""
        gpus = self.victim()["gpus"]
        if gpus and gpus[0]["index"] not in self.pinned_gpus:
            for slot in self.settled:
                if gpus[0] in slot["gpus"]:
                    self.name(slot["name"])
            for verb in ("cordon", "uncordon"):
                body = {"gpu": gpus[0]["uuid"], "drain": True}
                assert self.node.api("POST", f"/v1/{verb}", body).status == 200

    def roll_back(self):
        reply = self.node.api("POST", "/v1/rollback", {"name": set_of(self.victim())})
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

    def add_or_remove_a_front(self):
        self.extra = not self.extra
        self.node.write(self.slots())
        os.kill(self.node.keeper.pid, signal.SIGHUP)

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

    def check(self):
        """Asserts what must hold at every moment."""
        assert (overlaps(self.node.folder), self.lost()) == ("", [])

    def settle(self):
        def converged():
            with contextlib.suppress(OSError):
                changes = self.node.api("POST", "/v1/reload", {}).json["changes"]
                return {change["kind"] for change in changes} == {"untouched"}

        def steady(status):
            slots = [slot for slot in status["slots"] if slot["name"] not in self.sleepers]
            if self.asks_again(status | {"slots": slots}):
                converged()
                return False
            return all(s["state"] == "ready" and not s["other_copy"] for s in slots) and slots

        until(converged, "the config on disk to be in force")
        self.settled = slots = self.node.wait(steady, "every always-on slot to be ready")
        self.check()
        gpus = [gpu["index"] for slot in slots if not slot["gpu_memory"] for gpu in slot["gpus"]]
        assert len({0, *gpus}) == len(gpus) + 1
        self.healthy = {slot["name"]: slot["pid"] for slot in slots}
        until(lambda: not self.orphans(), lambda: f"the end of {self.orphans()}")

    def orphans(self):
        """Returns the processes that are not of a slot's server or standby, or of the gateway."""
        status = self.node.status()
        known = {slot["shim_pid"] for slot in status["slots"]}
        others = (status["daemon"]["gateway"], *(slot["standby"] for slot in status["slots"]))
        known |= {one["pid"] for one in others if one}
        marks = set()
        for process in self.node.processes():
            with contextlib.suppress(psutil.Error):
                marks.add((process.pid, process.environ().get(LAUNCH_VARIABLE, "/_front/")))
        present = {mark for pid, mark in marks if pid in known}
        return [
            (pid, mark) for pid, mark in marks if mark not in present and "/_front/" not in mark
        ]


def _at_once(action, loads):
    """One after the other, each sleeper's client would wait for turns of its own."""
    with ThreadPoolExecutor(len(loads)) as pool:
        list(pool.map(action, loads))


# Faults in a row make slots take turns, so a request may wait for as long as a front holds it.
@patience_of(FrontSettings.model_fields["hold"].default)
def endure_under_load(chaos, count):
    node, patient = chaos.node, {"restart": {"max_failures": 1000}, "health": {"timeout": "30s"}}
    node.start(chaos.slots(), node={"haproxy": haproxy_program()}, defaults=patient)
    chaos.settle()
    clients = chaos.clients()
    loads = [Load(client, client.pause) for client in clients]
    with contextlib.ExitStack() as stack:
        _at_once(stack.enter_context, loads)
        nuisances = [stack.enter_context(one) for one in chaos.nuisances()]
        for fault in range(1, count + 1):
            chaos.strike()
            chaos.check()
            if fault % CHECK_EVERY == 0 or fault == count:
                _at_once(Load.await_more, loads)  # No slot may need the help that `settle` gives.
                chaos.settle()
            errors = [str(error) for load in loads for error in load.errors]
            assert not errors, "\n".join(errors)
        _at_once(Load.stop, loads)
    good, bad = sum(load.count for load in loads), sum(one.count for one in nuisances)
    cut = sum(client.cut for client in clients)
    print(f"{count} faults; {good} requests, {cut} cut by a kill; {bad} more were left unfinished")
    assert node.stop() == 0 and node.shm_files() == []
