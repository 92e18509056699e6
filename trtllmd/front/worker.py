"""What a worker says of itself, and the commands that bring it in line with the routes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from trtllmd.front import config, passive
from trtllmd.front.config import MAP, QUEUE, Shape
from trtllmd.front.endpoints import GRPC, HTTP, Endpoint
from trtllmd.front.master import Master, Unsettled

# `show info` comes last, so an answer that has its fields is whole.
_QUESTIONS = (
    "show stat",
    "show stat -1 2 -1",  # This reads the backends a second time.
    f"show map {MAP}",
    "show table rooms",
    "show table work",
    "show rooms",
    "show info",
)
_TABLE = re.compile(r"^# (pxname,.*\n(?:.+\n)*)", re.MULTILINE)
_COLUMNS = 49  # These end with req_tot. All 200 would cost a busy daemon too much time.
_ENTRY = re.compile(r"^0x[0-9a-f]+ (\S+) (\S+)$", re.MULTILINE)
_TRACKED = re.compile(r"^0x[0-9a-f]+: key=(\S+) .*conn_cur=(\d+)", re.MULTILINE)
_WORK = re.compile(r"^0x[0-9a-f]+: key=work:(\S+) .*conn_cnt=(\d+) .*conn_cur=(\d+)", re.MULTILINE)
_AGAIN = re.compile(r"^0x[0-9a-f]+: key=again:(\S+) .*conn_cnt=(\d+) ", re.MULTILINE)
_QUEUE = re.compile(r"^room (\S+) (\d+) (\d+) (\d+)$", re.MULTILINE)
_BROKEN = re.compile(r"^broken (\S+) (\d+)$", re.MULTILINE)
_CLIENT = re.compile(r"^client (\S+) (\S+)$", re.MULTILINE)
_FIELD = re.compile(
    r'^(born|Version|Stopping|CurrConns|description):? "?([^\s"]+)"?$', re.MULTILINE
)
_REMOVED = config.terms(0, 0, 1, "this front was removed")

Row = Mapping[str, str]


@dataclass(frozen=True)
class Worker:
    pid: int
    identity: str  # Unlike its pid, this never comes again.
    version: tuple[int, ...]
    shape: Shape
    stopping: bool  # It was replaced, or someone has sent it SIGUSR1.
    # It has stopped in earnest, as one of the last release does when it is replaced. So it takes no
    # command for a server, and ends by itself.
    is_stopped: bool
    connections: int
    requests: int  # These are in progress, in any backend.
    entries: dict[str, str]
    fronts: dict[str, Row]  # by backend
    # There are two readings, as other threads may count meanwhile.
    backends: dict[str, tuple[Row, Row]]
    servers: dict[str, Row]  # by BACKEND/SERVER, without the queues
    tracked: dict[str, int]
    queues: dict[str, tuple[int, ...]]  # by route: refused, waits, milliseconds
    broken: dict[str, int]  # By route, a server has left so many gRPC calls with no answer.
    clients: dict[str, str]  # By route, this is whose request has waited longest.
    # By route, these are the requests that are not passive: so far, and now. A worker that the last
    # release started does not tell them apart, and has None.
    work: dict[str, tuple[int, int]] | None
    repeats: dict[str, int]  # By route, so often the gateway has sent a request once more.

    @property
    def open_fronts(self) -> list[str]:
        return [row["pxname"] for row in self.fronts.values() if row["status"] != "STOP"]

    @property
    def has_only_idle_grpc(self) -> bool:
        grpc = (row for backend, row in self.fronts.items() if backend.startswith(f"{GRPC}:"))
        return not self.requests and self.connections == sum(int(row["scur"]) for row in grpc)


async def read_worker(master: Master, pid: int) -> Worker:
    # The tables are most of the answer, so the other patterns are spared a search through them.
    parts = _TABLE.split(await master.ask_worker(pid, *_QUESTIONS))
    text, tables = "".join(parts[::2]), list(map(_rows, parts[1::2]))
    fields = dict(_FIELD.findall(text))
    if len(fields) < 5 or len(tables) < 2:
        raise Unsettled("a worker of HAProxy does not answer")
    fronts: dict[str, Row] = {}
    backends: dict[str, tuple[Row, Row]] = {}
    again = {row["pxname"]: row for row in tables[1]}
    servers: dict[str, Row] = {}
    for row in tables[0]:
        proxy, name = row["pxname"], row["svname"]
        kind, _, rest = proxy.partition(":")
        if kind == "front":
            fronts[rest] = row
        elif kind in (HTTP, GRPC) and name == "BACKEND":
            backends[proxy] = row, again[proxy]
        elif kind in (HTTP, GRPC) and name != QUEUE:
            servers[f"{proxy}/{name}"] = row
    rooms = (row for row in tables[0] if row["pxname"].startswith("room:"))
    work = {route: (int(so_far), int(now)) for route, so_far, now in _WORK.findall(text)}
    return Worker(
        pid=pid,
        identity=f"{pid}@{fields['born']}",
        version=tuple(map(int, re.findall(r"\d+", fields["Version"])[:2])),
        shape=Shape.parse(fields["description"]),
        stopping=fields["Stopping"] != "0",
        is_stopped=any(row["status"] == "STOP" for row in rooms),
        connections=int(fields["CurrConns"]),
        requests=sum(int(row["scur"]) for row in tables[0] if row["svname"] == "BACKEND"),
        entries=dict(_ENTRY.findall(text)),
        fronts=fronts,
        backends=backends,
        servers=servers,
        tracked=_tracked(text),
        queues={route: tuple(map(int, rest)) for route, *rest in _QUEUE.findall(text)},
        broken={route: int(count) for route, count in _BROKEN.findall(text)},
        clients=dict(_CLIENT.findall(text)),
        work=work if "# table: work" in text else None,
        repeats={route: int(count) for route, count in _AGAIN.findall(text)},
    )


def _rows(table: str) -> list[Row]:
    """Reads the first columns of `show stat`. Their order is fixed, and none is ever quoted."""
    names, *rows = (line.split(",", _COLUMNS)[:_COLUMNS] for line in table.splitlines())
    return [dict(zip(names, row, strict=False)) for row in rows]


async def may_have_waiting(master: Master, pid: int) -> bool:
    text = await master.ask_worker(pid, "show table rooms")
    tracked = _tracked(text)
    routes = {key.partition(":")[2] for key in tracked}
    return "# table: rooms" not in text or any(waiting(tracked, route) for route in routes)


def waiting(tracked: Mapping[str, int], route: str) -> int:
    return max(0, tracked.get(f"in:{route}", 0) - tracked.get(f"out:{route}", 0))


def busy_servers(worker: Worker) -> dict[str, str]:
    """Returns the launch's name for each BACKEND/SERVER that has a request in flight."""
    busy = (server for server, row in worker.servers.items() if int(row["scur"] or 0))
    return {server: worker.entries.get(server, server) for server in busy}


def _tracked(text: str) -> dict[str, int]:
    return {key: int(count) for key, count in _TRACKED.findall(text)}


def route_of(name: str) -> str:
    """Returns the route of a backend's name, or of BACKEND/SERVER."""
    return name.partition("/")[0].partition(":")[2]


def corrections(
    worker: Worker, endpoints: Sequence[Endpoint], entries: Mapping[str, str]
) -> Iterator[str]:
    """Yields the commands that bring the worker in line with these endpoints and entries.

    Servers come in before others go out, so that no request waits or is refused in between. A
    server is enabled last, so that a series that was cut short is taken up again.
    """

    def enter(key: str, value: str) -> Iterator[str]:
        if worker.entries.get(key) != value:
            yield f"{'set' if key in worker.entries else 'add'} map {MAP} {key} {value}"

    wanted = set()
    for endpoint in (endpoint for endpoint in endpoints if endpoint.backend in worker.backends):
        for address, name in endpoint.servers.items():
            wanted.add(server := f"{endpoint.backend}/{address.label}")
            row = worker.servers.get(server)
            yield from enter(server, name)
            yield from enter(address.label, name)  # The request log looks this up.
            if row is None:
                yield f"add server {server} {config.server_arguments(endpoint, address)}"
            if row is None or _is_out(row):
                yield f"enable health {server}"
                yield f"enable server {server}"
    for route in sorted({route_of(backend) for backend in worker.backends}):
        yield from enter(route, entries.get(route, _REMOVED))
    # Entries are deleted first, so that a revoked API key never gets a new answer.
    for key in filter(passive.is_entry, worker.entries):
        if key not in entries:
            yield f"del map {MAP} {key}"
    for key in filter(passive.is_entry, entries):
        yield from enter(key, entries[key])
    for server, row in worker.servers.items():
        if server not in wanted and not _is_out(row):
            yield f"disable server {server}"


def _is_out(server: Row) -> bool:
    return server["status"].startswith("MAINT")
