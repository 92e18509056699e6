"""A real node, with its real config and state files, on in-memory groups and a virtual clock.

Tests get one from the `sim` fixture. An hour of its life takes milliseconds.

sim.run({"a": slot("--load=600")})
sim.group("a").exit(1)
sim.until(lambda: sim.state("a") == "ready")
"""

import asyncio
import contextlib
import os
import shutil
import time

from tests.support.memory import MemoryBackend, MemoryProber, MemoryProxy
from trtllmd.api.views import DaemonFacts, Views
from trtllmd.common.toml import config_text
from trtllmd.daemon import startup
from trtllmd.host import procfs
from trtllmd.node.node import Node

_PATIENCE = 4 * 3600.0


def slot(*flags, health=None, **settings):
    """`MemoryGroup` lists the flags."""
    health = {"path": "/health", **(health or {})}
    return {"runtime": "command", "command": ["true", *flags], "health": health, **settings}


class Simulation:
    def __init__(self, folder, loop):
        self.folder, self.loop = folder, loop
        self.path = folder / "trtllmd.toml"
        folders = {f"{name}_dir": folder / name for name in ("runtime", "state", "log")}
        self.settings = {**folders, "virtual_gpus": 8}
        self.settings["haproxy"] = folder / "haproxy"  # it is only asked for its version
        self.settings["haproxy"].write_text("#!/bin/sh\necho HAProxy version 3.0 +LUA\n")
        self.settings["haproxy"].chmod(0o755)
        self.slots = {}
        self.gateway_port = None
        self.backend = MemoryBackend(procfs.boot_id())
        self.proxy = MemoryProxy()
        self.node = None
        self.errors = []
        self.patience = _PATIENCE
        self.disk_seconds = 0  # how long each write of the daemon's state takes
        self._clients = []

    # The daemon

    def write(self, slots=None, **node):
        self.slots = self.slots if slots is None else slots
        self.settings |= node
        gateway = f"\n[gateway]\nport = {self.gateway_port}\n" if self.gateway_port else ""
        self.path.write_text(config_text(self.settings, {}, self.slots) + gateway)

    def start(self, slots=None, **node):
        self.write(slots, **node)
        for folder in ("runtime/launches", "state/slots", "state/versions"):
            os.makedirs(self.folder / folder, exist_ok=True)
        self._begin(None)

    def run(self, slots=None, **node):
        self.start(slots, **node)
        self.until_ready()

    def respawn(self, after=0):
        """The daemon is killed, and `after` seconds later another takes over."""
        self.wait(self._die())
        self.sleep(after)
        self._begin(str(self.settings["runtime_dir"]))

    def reboot(self, is_clean=True):
        """The service stops, or else the power is cut, and it starts again from the file."""
        if is_clean:
            self.loop.call_soon(lambda: self.node.stop(force=False))
            self.wait(self.node.stopped())
            self.wait(self.node.close())
        else:
            self.wait(self._die())
            for group in self.backend.groups:
                group.exit(-9)
            shutil.rmtree(self.settings["runtime_dir"])
        self.start()

    async def _die(self):
        """What it has not written by now is lost."""

        async def no_flush():
            pass

        while self._clients:
            self._clients.pop().cancel()
        self.node.flush = no_flush
        for store in (self.node.running, self.node.durable):
            store.folder.call = lambda *_: asyncio.Future()
        await self.node.close()

    def _slow_down(self, store):
        call = store.folder.call

        async def slow_call(*arguments):
            await asyncio.sleep(self.disk_seconds)
            return await call(*arguments)

        store.folder.call = slow_call

    def _begin(self, resume_in):
        async def begin():
            start, prober = startup.choose(str(self.path), resume_in), MemoryProber(self.backend)
            self.node = Node(
                start.in_force, start.found, str(self.path), self.backend, prober, self.proxy
            )
            for store in (self.node.running, self.node.durable) if self.disk_seconds else ():
                self._slow_down(store)
            self.node.begin(start.from_file)

        self.wait(begin())

    def close(self):
        if self.node:
            self.wait(self.node.close())
        left = asyncio.all_tasks(self.loop)
        for task in left:
            task.cancel()
        self.sleep(0)

    # Commands. Each waits for its result; the `begin_` forms give a task.

    def act(self, verb, *names, wait=True):
        return self.wait(self.begin_act(verb, *names, wait=wait))

    def begin_act(self, verb, *names, wait=True):
        slots = self.node.slots.find(names)
        return self.begin(self.node.commands.act(verb, slots, 0, wait=wait))

    def reload(self, slots=None, only=None, **node):
        return self.wait(self.begin_reload(slots, only, **node))

    def begin_reload(self, slots=None, only=None, **node):
        self.write(slots, **node)
        return self.begin(self.node.reloader.reload(0, only=only, wait=True))

    def rollback(self, name, to=None):
        return self.wait(self.begin_rollback(name, to))

    def begin_rollback(self, name, to=None):
        return self.begin(self.node.reloader.rollback(name, to, 0))

    def begin_abort(self, name):
        return self.begin(self.node.reloader.abort(name, 0))

    def dry_run(self, slots):
        self.write(slots)
        return self.wait(self.node.reloader.reload(0, dry_run=True))

    def begin(self, command):
        """Runs the command as a client of the present daemon, and returns its task."""
        self._clients.append(self.loop.create_task(command))
        return self._clients[-1]

    def cordon(self, index, drain=False):
        return self.wait(self.begin_cordon(index, drain))[1]

    def begin_cordon(self, index, drain=False):
        gpu = self.node.gpus.find(str(index))
        return self.begin(self.node.commands.cordon(gpu, "", 0, drain=drain))

    # Time

    @property
    def now(self):
        return self.loop.time()

    def wait(self, awaitable):
        return self.loop.run_until_complete(asyncio.wait_for(awaitable, self.patience))

    def sleep(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def until(self, condition):
        """Returns how many seconds that took."""

        async def poll():
            while not condition():
                await self.node.slots.changed.wait(1)

        began = time.monotonic()
        self.wait(poll())
        return time.monotonic() - began

    def until_state(self, name, state):
        return self.until(lambda: self.state(name) == state)

    def until_ready(self):
        self.until(lambda: all(s.phase.state == "ready" for s in self.node.slots if s.wanted))

    # Looking

    @contextlib.contextmanager
    def expecting_errors(self):
        yield
        assert self.errors
        self.errors.clear()

    def shown(self, name):
        """The slot's entry in `status`."""
        return Views(self.node, DaemonFacts(1, 0)).slot(self.node.slots[name])

    def daemon(self):
        """The daemon's part of `status`."""
        return Views(self.node, DaemonFacts(1, 0)).status([])["daemon"]

    def advice(self, name):
        """What `explain` says to do next."""
        views = Views(self.node, DaemonFacts(1, 0))
        return self.wait(views.explain([self.node.slots[name]]))["advice"]

    def state(self, name):
        return self.node.slots[name].phase.state

    def states(self):
        return {slot.name: slot.phase.state for slot in self.node.slots}

    def gpus(self, name):
        return [gpu["index"] for gpu in self.shown(name)["gpus"]]

    def groups(self, name):
        """Every group that the slot has had."""
        return [
            g for g in self.backend.groups if g.spec.resources and g.spec.resources.slot == name
        ]

    def group(self, name):
        return self.groups(name)[-1]

    def events(self, name=None):
        return [e.message for e in self.node.events.entries if name in (None, e.slot)]
