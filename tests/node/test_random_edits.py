"""Random edits of a model's name, size and kind, with reboots. Its front never loses its server."""

import os
import random

import pytest

from tests.support.scenes import PROBED, behind
from tests.support.simulation import slot
from trtllmd.common.errors import ConfigError
from trtllmd.node.errors import NotFound, Refused

SEEDS = int(os.environ.get("TRTLLMD_SIMULATED_SEEDS", 6))
STEPS, CHECK_EVERY = 18, 3
PORTS = (9000, 9001)
SLEEPY = {"min_awake": 1, "idle": 20}
CHOICES = {
    "name": ["a", "b", "c"],
    "replicas": [None, 2],
    "kind": [
        {},
        {"standby": True},
        {"gpu_memory": "30GiB"},
        {"on_demand": SLEEPY},
        {"on_demand": SLEEPY, "gpu_memory": "30GiB"},
        {"on_demand": SLEEPY | {"sleep": "checkpoint"}},
    ],
}


class Operator:
    def __init__(self, sim, seed):
        self.sim, self.random = sim, random.Random(seed)
        self.models = {port: {key: one[0] for key, one in CHOICES.items()} for port in PORTS}
        self.versions = dict.fromkeys(PORTS, "0")

    def name(self, port):
        return f"{self.models[port]['name']}{port}"

    def slots(self):
        def one(port):
            version = self.versions[port]
            flags = ["--load=4", f"--v={version}", *(["--exit=1"] if "bad" in version else [])]
            replicas, kind = self.models[port]["replicas"], self.models[port]["kind"]
            flags += ["--small"] if "gpu_memory" in kind else []  # vLLM too is told its share.
            return slot(*flags, front=port, health=PROBED, replicas=replicas, **kind)

        return {self.name(port): one(port) for port in PORTS}

    def step(self, number):
        port = self.random.choice([*PORTS, PORTS[0]])
        if self.random.random() < 0.7:
            self.edit(port, number)
        steps = [self.reload, self.reboot] * 3 + [self.respawn, self.roll_back, self.request]
        step = self.random.choice(steps)
        print(f"{self.sim.now:.1f} {step.__name__} {port}", self.versions[port], self.models[port])
        step(port)
        self.sim.sleep(self.random.choice([0.01, 1, 3, 6, 30]))

    def edit(self, port, number):
        for key, choices in CHOICES.items():
            if self.random.random() < 0.4:
                self.models[port][key] = self.random.choice(choices)
        self.versions[port] = self.random.choice([self.versions[port], f"{number}", f"bad{number}"])
        self.sim.write(self.slots())

    def reload(self, _):
        self.in_background(self.sim.begin_reload())

    def reboot(self, _):
        self.sim.reboot()

    def respawn(self, _):
        self.sim.respawn()

    def roll_back(self, port):
        self.in_background(self.sim.begin_rollback(self.name(port)))

    def request(self, port):
        self.sim.proxy.request(self.route(port).name)

    def route(self, port):
        [route] = (one for one in self.sim.proxy.routes.values() if one.port == port)
        return route

    def in_background(self, task):
        def check(_):
            error = None if task.cancelled() else task.exception()
            assert error is None or isinstance(error, Refused | NotFound | ConfigError)

        task.add_done_callback(check)

    def answers(self, port):
        """Returns the versions that a request to this front reaches in the end."""
        self.sim.sleep(1)
        self.request(port)
        self.sim.until(lambda: self.route(port).servers)
        return set(behind(self.sim, port=port))

    def check(self):
        self.sim.sleep(150)
        assert [name for name, goal in self.sim.node.plan.goals.items() if goal.is_under_way] == []
        for port in PORTS:
            assert not any("bad" in version for version in self.answers(port))

    def mend(self):
        self.versions = dict.fromkeys(PORTS, "last")
        assert self.sim.reload(self.slots()).error is None
        assert [self.answers(port) for port in PORTS] == [{"last"}] * len(PORTS)
        assert {one.blueprint.set_name for one in self.sim.node.slots} == self.slots().keys()


@pytest.mark.slow
@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_edit_costs_a_front_its_server(sim, seed):
    operator = Operator(sim, seed)
    sim.patience, sim.backend.free_memory = 300, lambda: 2**40
    sim.run(operator.slots(), virtual_gpus=operator.random.choice([4, 5, 8]))
    sim.sleep(5)
    for number in range(1, STEPS + 1):
        operator.step(number)
        if number % CHECK_EVERY == 0:
            operator.check()
    operator.mend()
