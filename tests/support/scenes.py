"""Slots and questions that many tests on the `sim` fixture share."""

from tests.support.simulation import slot

PROBED = {"inference": {"path": "/infer"}}
PORTS = {name: 9000 + at for at, name in enumerate("abcd")}
HANGS = "--load=99999"


def web(*flags, name="web", **settings):
    """A slot behind a front, which loads for 30 s."""
    usual = {"front": 9000, "health": PROBED}
    return {name: slot("--load=30", "--stop=2", *flags, **usual | settings)}


def on_demand(names, *flags, sleep="stop", **settings):
    """A slot for each letter, which loads for 3 s."""
    usual = {"health": PROBED, "on_demand": {"idle": "40s", "min_awake": "10s", "sleep": sleep}}
    return {n: slot("--load=3", *flags, **{"front": PORTS[n]} | usual | settings) for n in names}


def run(sim, slots, **node):
    sim.run(slots, **node)
    sim.sleep(5)
    sim.proxy.tables[:] = sim.proxy.tables[-1:]


def begin(sim, slots, gpus):
    """For a node whose slots may be asleep."""
    sim.patience = 100
    sim.start(slots, virtual_gpus=gpus)
    sim.sleep(1)


def behind(sim, table=None, port=9000):
    """Returns the versions that the front on this port sends requests to."""
    groups = {f"{g.spec.resources.slot}.{g.spec.launch}": g for g in sim.backend.groups}
    [route] = (route for route in (table or sim.proxy.routes).values() if route.port == port)
    return sorted(groups[server.name].flags["v"] for server in route.servers)


def ever_behind(sim, port=9000):
    sim.sleep(5)
    tables = [behind(sim, table, port) for _, table in sim.proxy.tables]
    return [now for before, now in zip([None, *tables], tables, strict=False) if now != before]


def running(sim, name):
    """Returns the version of each of the slot's live servers."""
    return [group.flags["v"] for group in sim.groups(name) if group.running]


def numbers(sim, name="web"):
    sim.sleep(5)
    return [(one.number, one.how, one.keys) for one in sim.node.versions.of(name)]


def served(sim, name):
    """Sends a request, and returns how long it waited."""
    sim.proxy.request(name)
    return sim.until(lambda: sim.proxy.routes[name].servers)


def by_hand(sim, name, is_awake):
    slots = sim.node.slots.find([name])
    return sim.wait(sim.node.sleep_commands.act(slots, 0, awake=is_awake, wait=True))[0]


def timed(sim, command):
    """Returns the command's answer, and how long it took."""
    began = sim.now
    return sim.wait(command), sim.now - began
