"""Chaos on a virtual clock: random changes and deaths, most of them in the middle of another."""

import contextlib
import os
import random
import signal

import pytest

from tests.node.test_fronts import PROBED
from tests.support.simulation import slot
from trtllmd.common.errors import ConfigError
from trtllmd.node.errors import NotFound, Refused

SEEDS = int(os.environ.get("TRTLLMD_SIMULATED_SEEDS", 6))
FAULTS, CHECK_EVERY = 60, 12
ALWAYS_ON, SLEEPERS = ("one", "web", "solo", "plain"), ("nap", "doze")
NAMES = (*ALWAYS_ON, *SLEEPERS)
REFUSALS = (Refused, NotFound, ConfigError)


class Mischief:
    def __init__(self, sim, seed):
        self.sim, self.random = sim, random.Random(seed)
        self.versions = dict.fromkeys(NAMES, 0)
        self.bad, self.stopped = set(), set()
        self.commands = []  # of the present daemon
        self.replicas, self.stop_seconds = 2, self.random.choice([1, 20, 20])
        self.target = "one"  # most faults strike one slot, so that they meet

    def slots(self):
        def one(name, **settings):
            flags = [f"--v={self.versions[name]}", "--load=2", f"--stop={self.stop_seconds}"]
            flags += ["--exit=1"] * (name in self.bad)
            front = {} if name == "plain" else {"front": 9000 + NAMES.index(name)}
            return slot(*flags, health=PROBED, restart={"max_failures": 1000}, **front, **settings)

        return {
            "one": one("one"),
            "web": one("web", replicas=self.replicas),
            "solo": one("solo", gpus=[1]),  # it is always replaced in place
            "plain": one("plain"),
            **{name: one(name, gpus=[0], on_demand={"min_awake": 1}) for name in SLEEPERS},
            "bystander": slot(gpus=[2]),
        }

    def strike(self):
        faults = [self.change, self.kill, self.respawn] * 3
        faults += [self.command, self.command, self.roll_back, self.request, self.lose_gpu]
        fault, name = self.random.choice(faults), self.random.choice([self.target] * 20 + [*NAMES])
        print(f"{self.sim.now:.2f} {fault.__name__} {name}")
        with contextlib.suppress(*REFUSALS):
            fault(name)
        self.sim.sleep(self.random.choice([0.01, 0.5, 1, 2.2, 2.2, 4]))

    def check_fronts(self):
        """None refuses a request that a slot could answer later, or has a server that stops."""
        routes = self.sim.proxy.routes
        assert [
            name for name in routes if not routes[name].holds and name not in self.stopped
        ] == []
        behind = {server.name for route in routes.values() for server in route.servers}
        for group in self.sim.backend.servers():
            assert (
                not group.signals
                or f"{group.spec.resources.slot}.{group.spec.launch}" not in behind
            )

    def change(self, name):
        self.versions[name] += 1
        is_bad = name in ("one", "web", "solo") and self.random.random() < 0.2
        self.bad = {name} if is_bad and name not in self.stopped else set()
        self.replicas = self.random.randint(1, 2) if name == "web" else self.replicas
        self.in_background(self.sim.begin_reload(self.slots()))

    def kill(self, name):
        servers = self.sim.backend.servers()
        if groups := [one for one in servers if one.spec.resources.slot.startswith(name)]:
            self.random.choice(groups).exit(-signal.SIGKILL)

    def respawn(self, _):
        self.commands.clear()
        self.sim.respawn(after=self.random.choice([0, 1, 5]))

    def command(self, name):
        verb = self.random.choice(["stop", "start", "restart", "restart"])
        if name != "web":  # a replica that is added later starts
            self.sim.act(verb, name, wait=False)
            self.stopped = self.stopped | {name} if verb == "stop" else self.stopped - {name}

    def roll_back(self, name):
        self.in_background(self.sim.begin_rollback(name))

    def request(self, _):
        self.sim.proxy.request(self.random.choice(SLEEPERS))

    def lose_gpu(self, name):
        """Only the slots that are not pinned have somewhere else to go."""
        self.mend_gpus()
        slot = self.sim.node.slots.find([name])[0]
        if name in ("one", "web", "plain") and (gpus := self.sim.gpus(slot.name)):
            self.in_background(self.sim.begin_cordon(gpus[0], drain=True))

    def mend_gpus(self):
        node = self.sim.node
        for uuid in list(node.gpus.cordons):
            self.sim.wait(node.commands.uncordon(node.gpus.find(uuid), 0))

    def in_background(self, task):
        async def answer():
            with contextlib.suppress(*REFUSALS):
                await task

        self.commands.append(self.sim.loop.create_task(answer()))

    def check(self):
        """With no help, each slot comes to what its operator last asked for."""
        sim = self.sim
        sim.until(lambda: all(task.done() for task in self.commands) and not sim.node.plan.journal)
        sim.sleep(30)
        for one in sim.node.slots:
            is_stopped = one.blueprint.set_name in self.stopped
            assert (one.name, one.wanted, one.other) == (one.name, not is_stopped, None)
        self.bad = set()
        assert sim.reload(self.slots()).error is None
        for name in set(SLEEPERS) - self.stopped:
            sim.proxy.request(name)
            sim.until(lambda name=name: sim.proxy.routes[name].servers)
        sim.until(lambda: set(sim.states().values()) <= {"ready", "sleeping", "stopped"})
        serving = sorted(group.spec.resources.slot for group in sim.backend.servers())
        assert serving == sorted(name for name, state in sim.states().items() if state == "ready")
        assert len(sim.groups("bystander")) == 1
        self.target = self.random.choice(["one", "web", *NAMES])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
def test_each_slot_comes_to_what_was_asked_of_it(sim, seed):
    mischief = Mischief(sim, seed)
    sim.start(mischief.slots(), virtual_gpus=9)
    sim.patience = 600
    mischief.check()
    try:
        for fault in range(1, FAULTS + 1):
            mischief.strike()
            mischief.check_fronts()
            if fault % CHECK_EVERY == 0:
                mischief.check()
    finally:  # pytest shows this only for a test that failed
        print(*(f"{one.slot}: {one.message}" for one in sim.node.events.entries), sep="\n")
