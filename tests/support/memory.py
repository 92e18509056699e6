"""Groups and servers that exist only in memory. `simulation` runs a node on them."""

import asyncio
import itertools
import math
import signal
import time
from collections import Counter
from dataclasses import replace

from trtllmd.common.tasks import first
from trtllmd.front.error_reports import NO_SERVER
from trtllmd.front.routes import Counts, FrontError
from trtllmd.groups.base import GroupId, GroupStatus, Member, ProcessId, Snapshot
from trtllmd.logs.writer import LogWriter
from trtllmd.slot.health.http import Prober, Reply, expiry


def group_id(spec, pid, boot_id):
    return GroupId(
        boot_id=boot_id, shim_pid=pid - 1, shim_start=1, token=pid, status_file=spec.status_file
    )


class MemoryGroup:
    """One process that serves HTTP. Its command line may hold:

    --load=SECONDS   --exit=CODE (in place of listening)   --say=LINE
    --stop=SECONDS (from SIGTERM to its exit)   --infer=STATUS   --lag=SECONDS (of each answer)
    """

    def __init__(self, spec, pid, boot_id):
        self.spec = spec
        self.flags = dict(w[2:].partition("=")[::2] for w in spec.argv if w.startswith("--"))
        self.child = ProcessId(pid, 1)
        self.id = group_id(spec, pid, boot_id)
        self.listening = False
        self.signals = []  # (time, number)
        self.unkillable = self.is_suspended = False
        self.began = time.monotonic()
        self._status = GroupStatus(self.child)
        self._dead, self._kill_asked = asyncio.Event(), asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._later("load", self._loaded)

    # What a test does to it

    def say(self, line):
        LogWriter(self.spec.log_dir, self.spec.launch, 2**20, 5).write(f"{line}\n".encode())

    def exit(self, code):
        if self.running:
            self._status = replace(self._status, returncode=code, ended=time.monotonic())
            self.listening = False
            self._dead.set()

    async def answer(self, path, body, headers):
        if "lag" in self.flags:
            await asyncio.sleep(float(self.flags["lag"]))
        if path == "/typo":
            return 404, ""
        return int(self.flags.get("infer", 200)) if path == "/infer" else 200, "{}"

    def _later(self, flag, then):
        self._loop.call_later(float(self.flags.get(flag, 0)), then)

    def _loaded(self):
        if "say" in self.flags:
            self.say(self.flags["say"])
        if "exit" in self.flags:
            self.exit(int(self.flags["exit"]))
        self.listening = self.running

    # `Group`

    @property
    def running(self):
        return not self._dead.is_set()

    def status(self):
        return self._status

    def was_oom_killed(self):
        return False

    def last_words(self):
        return b""

    async def started(self):
        return True

    def kill(self):
        self._kill_asked.set()

    async def ended(self):
        await first(self._dead.wait(), self._kill_asked.wait())

    async def cleared(self, on_stuck):
        while self.unkillable:
            on_stuck(f"pid {self.child.pid} (server, state D) of its last launch can't be killed")
            await asyncio.sleep(1)
        self.exit(-signal.SIGKILL)

    def release(self):
        assert not self.running

    async def members(self, *, env=False):
        return [Member(self.child, self.id.shim_pid, "server", "S")] if self.running else []

    def owns(self, pid):
        return pid == self.child.pid

    def is_running(self, process):
        return self.running

    def zombie_status(self, process):
        return None

    def handles(self, process, signum):
        return True

    def signal(self, process, signum):
        self.signals.append((time.monotonic(), signum))
        if signum == signal.SIGTERM and not self.unkillable:
            self._later("stop", lambda: self.exit(0))

    async def exited(self, process):
        await self._dead.wait()

    async def dying(self, process):
        await self.exited(process)

    async def snapshot(self, ranks):
        return Snapshot([f"pid {self.child.pid} (server): sleeping"], None)

    async def note_unpacked(self, stubs, tmp_dir, since):
        pass

    async def listener(self, port):
        return self.child if self.listening else None

    async def stranger_on(self, port):
        return None

    async def connections(self, ports):
        return 0


class MemoryBackend:
    """It keeps its own account of who holds what, and notes every overlap."""

    containment, limits_memory = "subreaper", False

    def __init__(self, boot_id, new_group=MemoryGroup):
        self.boot_id, self.new_group = boot_id, new_group
        self.groups = []
        self.obstacles = {}  # by slot
        self.start_seconds = 0  # a container takes some
        self.time_wait_until = self.oom_count = 0
        self.overlaps = []
        self.reads = []  # what was read ahead, and how many servers ran then
        self._pids = itertools.count(100, 2)

    def servers(self):
        return [group for group in self.groups if group.running and group.spec.resources]

    async def preflight(self, blueprint, freed=()):
        return self.obstacles.get(blueprint.name)

    def lingering_port(self, blueprint):
        return (
            blueprint.assignment.ports["http"] if time.monotonic() < self.time_wait_until else None
        )

    async def start(self, spec, remember):
        await asyncio.sleep(self.start_seconds)
        pid = next(self._pids)
        await remember(group_id(spec, pid, self.boot_id))
        group = self.new_group(spec, pid, self.boot_id)
        for other in self.servers() if spec.resources else ():
            if other.is_suspended:
                continue
            if thing := spec.resources.assignment.clash(other.spec.resources.assignment):
                self.overlaps.append(f"{spec.label} and {other.spec.label} both have {thing}")
            if spec.resources.assignment.tmp_dir == other.spec.resources.assignment.tmp_dir:
                self.overlaps.append(f"{spec.label} and {other.spec.label} have the same names")
        self.groups.append(group)
        return group

    def adopt(self, identity):
        return next((group for group in self.groups if group.id == identity), None)

    def find_running(self, status_files):
        return {}

    def sweep(self, assignment, called_off):
        return []

    def port_obstacle(self, address, port):
        return self.obstacles.get(port)

    def mount_points(self):
        return set()

    def read_ahead(self, paths, called_off):
        self.reads.append((paths, len(self.servers())))
        return 0

    def remove_containers(self, engine, node_id):
        return []

    def memory(self):
        return self.free_memory(), 100 * 2**30

    def free_memory(self):
        return 90 * 2**30

    def resident(self, pids):
        return 2**30

    def oom_kills(self):
        return self.oom_count

    def process_name(self, pid):
        return None

    def uses_a_gpu(self, pid):
        return False


class MemoryProber(Prober):
    def __init__(self, backend):
        self._backend = backend

    async def close(self):
        pass

    async def ask(self, target, path, timeout, body=None, expect="", series=()):
        began = time.monotonic()
        for group in self._backend.servers():
            if group.listening and target.port in group.spec.resources.assignment.all_ports():
                answer = asyncio.ensure_future(group.answer(path, body, target.headers))
                ended = await first(answer, expiry(timeout)) == 0
                seconds = time.monotonic() - began
                return Reply(seconds, *answer.result()) if ended else Reply(seconds, timed_out=True)
        return Reply(0, text="connection refused")


class MemoryProxy:
    """It outlasts the daemon, and keeps every table that it was given."""

    def __init__(self):
        self.pid = None
        self.tables = []  # (time, routes by name)
        self.in_flight = {}  # by server
        self.silent = {}  # by server: since when, and how many of those in flight
        self.answering = set()  # the servers whose silent request has been sent whole
        self.deaf_until = 0
        self.seconds_to_serve = 0
        self._route_of = {}  # by server, also once the route is gone
        self.waiting, self.requests = {}, Counter()  # by route

    @property
    def routes(self):
        return self.tables[-1][1] if self.pid else {}

    def begin(self, on_end, on_error):
        self.report_error = on_error

    def _hear(self):
        if time.monotonic() < self.deaf_until:
            raise FrontError("can't reach HAProxy")

    async def serve(self, routes):
        self._hear()
        if self.seconds_to_serve:
            await asyncio.sleep(self.seconds_to_serve)
        self.pid = 1 if routes else self.pid
        self._route_of |= {server.name: route.name for route in routes for server in route.servers}
        self.tables.append((time.monotonic(), {route.name: route for route in routes}))

    async def counts(self):
        self._hear()
        busy = {
            self._route_of.get(one, one.partition(".")[0]) for one, n in self.in_flight.items() if n
        }
        return {name: self._counts(name) for name in {*self.routes, *busy}} if self.pid else {}

    async def close_silent(self, server, seconds, only_uploads=False):
        self._hear()
        since, count = self.silent.get(server, (math.inf, 0))
        if time.monotonic() - since < seconds or (only_uploads and server in self.answering):
            return 0
        del self.silent[server]
        self.in_flight[server] -= count
        return count

    def stall(self, server, is_upload=True):
        """A client's request gets to this server, and then moves no byte."""
        if not is_upload:
            self.answering.add(server)
        self.silent[server] = time.monotonic(), 1
        self.in_flight[server] = self.in_flight.get(server, 0) + 1

    async def may_have_waiting(self):
        return any(self.waiting.values())

    def _counts(self, name):
        """Those that wait are answered as soon as there is a server."""
        route = self.routes.get(name)
        if route is None or route.servers or not route.holds:
            self.waiting.pop(name, None)
        own = {server.name: 0 for server in (route.servers if route else ())}
        for server, count in self.in_flight.items():
            if count and self._route_of.get(server, server.partition(".")[0]) == name:
                own[server] = count
        waiting, requests = self.waiting.get(name, 0), self.requests[name]
        return Counts(waiting, own, waiting + sum(own.values()), work=requests, requests=requests)

    def request(self, name):
        self.requests[name] += 1
        self.waiting[name] = self.waiting.get(name, 0) + 1
        self.report_error(NO_SERVER)

    async def stop(self, timeout):
        self.pid = None
