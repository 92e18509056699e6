"""Chaos on a virtual clock: random changes and deaths, most of them in the middle of another."""

import contextlib
import itertools
import os
import random
import signal

import pytest

from tests.support.scenes import HANGS, PROBED, timed
from tests.support.simulation import slot
from trtllmd.allocation.claims import Kind
from trtllmd.common.errors import ConfigError
from trtllmd.node.errors import NotFound, Refused
from trtllmd.node.fronts.routes import is_routable
from trtllmd.slot.copy import Role

SEEDS = int(os.environ.get("TRTLLMD_SIMULATED_SEEDS", 8))
FAULTS, CHECK_EVERY = 60, 12
ALWAYS_ON, SLEEPERS = ("one", "web", "solo", "plain"), ("nap", "doze", "roam")
NAMES = (*ALWAYS_ON, *SLEEPERS)
REFUSALS = (Refused, NotFound, ConfigError)
FLAWS = ("--exit=1", HANGS)
START_TIMEOUT = 400
# How long a command may take after the last fault, unless the version that it waits for hangs.
COMMAND_LIMIT = 200
# Claims of two slots, or of two copies, never overlap if their kinds are in one of these.
EXCLUSIVE = ({Kind.HELD}, {Kind.PLANNED}, {Kind.TARGET}, {Kind.BESIDE})


class Mischief:
    def __init__(self, sim, seed, guarded):
        """`guarded` names those that have a standby."""
        self.sim, self.random, self.guarded = sim, random.Random(seed), guarded
        self.versions = dict.fromkeys(NAMES, 0)
        self.flaws, self.stopped = {}, set()
        self.commands = []  # of the present daemon, each with the slots that it changes
        self.replicas, self.stop_seconds = 2, self.random.choice([1, 20, 20])
        self.target = "one"  # most faults strike one slot, so that they meet
        self.overlaps = []

    def slots(self):
        def one(name, **settings):
            flags = [f"--v={self.versions[name]}", "--load=2", f"--stop={self.stop_seconds}"]
            flags += filter(None, [self.flaws.get(name)])
            if name != "plain":
                settings["front"] = 9000 + NAMES.index(name)
            settings["standby"] = name in self.guarded
            restart = {"max_failures": 1000, "backoff_max": 8}
            return slot(
                *flags, health=PROBED, restart=restart, start_timeout=START_TIMEOUT, **settings
            )

        return {
            "one": one("one"),
            "web": one("web", replicas=self.replicas),
            "solo": one("solo", gpus=[1]),  # it is always replaced in place
            "plain": one("plain"),
            **{name: one(name, gpus=[0], on_demand={"min_awake": 1}) for name in ("nap", "doze")},
            "roam": one("roam", on_demand={"min_awake": 1, "idle": 3}),
            "bystander": slot(gpus=[2]),
        }

    # Faults

    def strike(self):
        faults = [self.change, self.kill, self.respawn] * 3 + [self.command] * 2
        faults += [self.roll_back, self.abort, self.request, self.stream, self.lose_gpu]
        faults += [self.build_standby] * 5 + [self.interrupt] if self.guarded else []
        fault, name = self.random.choice(faults), self.random.choice([self.target] * 10 + [*NAMES])
        print(f"{self.sim.now:.2f} {fault.__name__} {name}")
        fault(name)
        self.sim.sleep(self.random.choice([0.01, 0.15, 0.5, 1, 2.2, 2.2, 4]))

    def change(self, name):
        self.versions[name] += 1
        self.flaws.pop(name, None)
        if self.random.random() < 0.3:
            self.flaws[name] = self.random.choice(FLAWS if name in ALWAYS_ON else FLAWS[:1])
        self.replicas = self.random.randint(1, 2) if name == "web" else self.replicas
        only = self.random.choice([None, name])
        self.in_background(self.sim.begin_reload(self.slots(), only), [only] if only else NAMES)

    def kill(self, name):
        servers = self.sim.backend.servers()
        if groups := [one for one in servers if one.spec.resources.slot.startswith(name)]:
            self.random.choice(groups).exit(-signal.SIGKILL)

    def respawn(self, _):
        self.commands.clear()
        self.sim.respawn(after=self.random.choice([0, 1, 5]))
        self.watch_claims()

    def command(self, name):
        verb = self.random.choice(["stop", "start", "restart", "restart"])
        if name != "web":  # a replica that is added later starts
            with contextlib.suppress(Refused):  # Its card may be cordoned, with no other free.
                self.sim.act(verb, name, wait=False)
            self.sim.wait(self.sim.node.flush())  # as the API does before it answers
            self.stopped = self.stopped | {name} if verb == "stop" else self.stopped - {name}

    def roll_back(self, name):
        self.in_background(self.sim.begin_rollback(name), [name])

    def abort(self, name):
        self.in_background(self.sim.begin_abort(name), [name])

    def request(self, name):
        self.sim.proxy.request(name if name in SLEEPERS else self.random.choice(SLEEPERS))

    def build_standby(self, name):
        name = name if name in self.guarded else self.random.choice(self.guarded)
        building = self.sim.node.standbys.build(self.sim.node.slots.find([name]), 0, wait=True)
        self.in_background(self.sim.begin(building), [name])

    def interrupt(self, _):
        self.sim.proxy.request(self.random.choice(self.guarded))

    def stream(self, name):
        in_flight, route = self.sim.proxy.in_flight, self.sim.proxy.routes.get(name)
        for server in route.servers if route else ():
            in_flight[server.name] = 1
            self.sim.loop.call_later(self.random.choice([3, 70]), in_flight.pop, server.name, 0)

    def lose_gpu(self, name):
        """Only the slots that are not pinned have somewhere else to go."""
        self.mend_gpus()
        slot = self.sim.node.slots.find([name])[0]
        if name in ("one", "web", "plain") and (gpus := self.sim.gpus(slot.name)):
            self.in_background(self.sim.begin_cordon(gpus[0], drain=True), [name])

    def mend_gpus(self):
        node = self.sim.node
        for uuid in list(node.gpus.cordons):
            self.sim.wait(node.commands.uncordon(node.gpus.find(uuid), 0))

    def in_background(self, task, names):
        async def answer():
            try:
                return await task
            except REFUSALS:
                return None

        self.commands.append((self.sim.loop.create_task(answer()), names))

    # Checks

    def watch_claims(self):
        """Between two turns of the event loop, when no round of steps is half taken."""
        node = self.sim.node

        def check():
            for kinds in EXCLUSIVE:
                claims = [claim for claim in node.claims if claim.kind in kinds]
                for one, other in itertools.combinations(claims, 2):
                    if thing := one.assignment.clash(other.assignment):
                        self.overlaps.append((one.kind, one.slot, other.slot, thing))

        node.slots.watch(lambda _: self.sim.loop.call_soon(check))

    def check_fronts(self):
        """None refuses a request that a slot could answer later, or has a server that stops."""
        routes = self.sim.proxy.routes
        assert [n for n in routes if not routes[n].holds and n not in self.stopped] == []
        behind = {server.name for route in routes.values() for server in route.servers}
        for group in self.sim.backend.servers():
            name = f"{group.spec.resources.slot}.{group.spec.launch}"
            assert not group.signals or name not in behind
        assert self.overlaps == []
        for one in self.sim.node.slots:
            if one.standby and not one.leaving:
                assert one.standby.current.settings.command == one.blueprint.settings.command

    def hung(self):
        """Returns the sets that are loading a version which hangs."""
        groups = (g for g in self.sim.backend.servers() if HANGS in g.spec.argv)
        return {group.spec.resources.slot.partition("-")[0] for group in groups}

    def check_commands(self):
        """Each ends in time, and only a hung version of its own slots may hold one up."""
        sim, waited = self.sim, 0
        while late := [names for task, names in self.commands if not task.done()]:
            sim.sleep(5)
            waited += 5
            if waited > COMMAND_LIMIT:
                assert all(self.hung().intersection(names) for names in late)
                break
        for _ in range(COMMAND_LIMIT):
            if not (
                changing := {n for n, goal in sim.node.plan.goals.items() if goal.is_under_way}
            ):
                break
            for name in changing & self.hung():
                sim.begin_abort(name)
            sim.sleep(2)
        sim.sleep(5)  # A drain also waits for the load that an abort has begun.
        assert (changing, [names for task, names in self.commands if not task.done()]) == (
            set(),
            [],
        )

    def serving(self, name):
        servers = (g for g in self.sim.backend.servers() if g.spec.resources.slot.startswith(name))
        return [int(one.flags["v"]) for one in servers if one.listening and not one.is_suspended]

    def wake(self, name):
        self.sim.proxy.request(name)
        self.sim.until(lambda: self.sim.proxy.routes[name].servers)

    def await_standbys(self):
        """With no request, each comes by itself, however often its attempts have failed."""
        slots, patience, self.sim.patience = self.sim.node.slots, self.sim.patience, 4000
        guarded = [one for one in slots if one.wanted and one.blueprint.settings.standby]
        self.sim.until(lambda: all(s.has_ready_standby and is_routable(s.active) for s in guarded))
        self.sim.patience = patience

    def await_rest(self):
        self.sim.until(lambda: set(self.sim.states().values()) <= {"ready", "sleeping", "stopped"})

    def check(self):
        """With no help, each slot comes to a version that works, and then to the one asked for."""
        sim = self.sim
        self.check_commands()
        sim.sleep(100)
        if self.hung():  # A slot took this version untested, while it was stopped.
            sim.sleep(START_TIMEOUT)
        self.await_standbys()
        for one in sim.node.slots:
            is_stopped = one.blueprint.set_name in self.stopped
            others = [copy for copy in one.copies[1:] if copy.role is not Role.STANDBY]
            assert (one.name, one.wanted, others) == (one.name, not is_stopped, [])
            if one.blueprint.set_name in ALWAYS_ON and not is_stopped:
                assert (one.name, one.phase.state) == (one.name, "ready")
        for name in sorted(set(SLEEPERS) - self.stopped):
            self.wake(name)
        self.flaws = {}
        assert sim.reload(self.slots()).error is None
        for name in sorted({name for held in sim.node.plan.held_out for name in held.digests}):
            assert sim.reload(only=name).error is None
        for name in sorted(set(SLEEPERS) - self.stopped):
            self.wake(name)
            assert (name, self.serving(name)) == (name, [self.versions[name]])
        self.await_rest()
        self.await_standbys()
        self.await_rest()  # A sleeper may have become idle meanwhile.
        for name in set(ALWAYS_ON) - self.stopped:
            count = self.replicas if name == "web" else 1
            assert (name, self.serving(name)) == (name, [self.versions[name]] * count)
        serving = sorted(group.spec.resources.slot for group in sim.backend.servers())
        ready = [name for name, state in sim.states().items() if state == "ready"]
        assert serving == sorted(ready + [name for name in ready if sim.node.slots[name].standby])
        assert len(sim.groups("bystander")) == 1
        sim.wait(sim.node.flush())
        self.target = self.random.choice(["one", "web", *NAMES])
        if self.random.random() < 0.6:
            self.check_beside_a_hung_change()

    def check_beside_a_hung_change(self):
        """The change that hangs goes on into the next faults."""
        hung, other = self.random.sample(ALWAYS_ON, 2)
        for name in (hung, other):
            self.versions[name] += 1
        self.flaws[hung] = HANGS
        self.in_background(self.sim.begin_reload(self.slots(), hung), [hung])
        self.sim.sleep(2)
        report, seconds = timed(self.sim, self.sim.begin_reload(only=other))
        assert (other, report.error, seconds < COMMAND_LIMIT) == (other, None, True)


@pytest.mark.slow
@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize(
    ("seed", "has_standbys"),
    [*((seed, False) for seed in range(SEEDS)), *((seed, True) for seed in range(SEEDS // 2))],
)
def test_each_slot_comes_to_what_was_asked_of_it(sim, seed, has_standbys):
    mischief = Mischief(sim, seed, ("one", "web", "solo") if has_standbys else ())
    sim.backend.free_memory = lambda: 2**40
    sim.disk_seconds = mischief.random.choice([0.02, 0.1, 0.3])
    sim.start(mischief.slots(), virtual_gpus=mischief.random.choice([8, 9, 10]))
    sim.patience = 300
    mischief.watch_claims()
    mischief.check()
    try:
        for fault in range(1, FAULTS + 1):
            mischief.strike()
            mischief.check_fronts()
            if fault % CHECK_EVERY == 0:
                mischief.check()
    finally:  # pytest shows this only for a test that failed
        print(*(f"{one.slot}: {one.message}" for one in sim.node.events.entries), sep="\n")
        print(*(f"{one.name} is {one.lifecycle.reason or one.phase}" for one in sim.node.slots))
