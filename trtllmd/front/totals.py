"""Adds up the workers' counts. A worker's own end with it, so the last that were seen are kept."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence

from trtllmd.front.routes import Counts
from trtllmd.front.worker import Row, Worker, route_of, waiting

_ENDED = "ended"
_STATUSES = "1xx", "2xx", "3xx", "4xx", "5xx", "other"
Totals = dict[str, Counter[str]]  # by route
ByWorker = dict[str, Totals]  # by worker, with all that have ended as one


def parse(text: str) -> ByWorker:
    """Reads the stored totals. Damage gives none, which loses only those of ended workers."""
    try:
        return {
            worker: {
                route: Counter({key: int(count) for key, count in counts.items()})
                for route, counts in totals.items()
            }
            for worker, totals in json.loads(text).items()
        }
    except (ValueError, TypeError, AttributeError):
        return {}


def updated(by_worker: ByWorker, workers: Sequence[Worker]) -> ByWorker:
    living = {one.identity: _totals(one, by_worker.get(one.identity, {})) for one in workers}
    ended = _sum([totals for worker, totals in by_worker.items() if worker not in living])
    return {_ENDED: ended, **living}


def counts(by_worker: ByWorker, workers: Sequence[Worker]) -> dict[str, Counts]:
    """Returns each route's counts, and a removed route's while an old worker still has it."""
    in_flight: Totals = {route_of(name): Counter() for one in workers for name in one.backends}
    for worker in workers:
        for server, row in worker.servers.items():
            busy, route = _number(row, "scur"), route_of(server)
            if busy or not (worker.stopping or row["status"].startswith("MAINT")):
                in_flight[route][worker.entries.get(server, server)] += busy
    totals = _sum(list(by_worker.values()))
    return {
        route: Counts(
            waiting=sum(waiting(worker.tracked, route) for worker in workers),
            in_flight=dict(servers),
            working=sum(_working(worker, route) for worker in workers),
            work=totals[route]["work"],
            requests=totals[route]["requests"],
            errors=totals[route]["errors"] + totals[route]["dropped"],
            refused=totals[route]["refused"],
            waits=totals[route]["waits"],
            wait_seconds=totals[route]["wait_ms"] / 1000,
            client=next(
                (one.clients.get(route) for one in workers[::-1] if waiting(one.tracked, route)),
                None,
            ),
        )
        for route, servers in in_flight.items()
    }


def _working(worker: Worker, route: str) -> int:
    if worker.work is not None:
        return worker.work.get(route, (0, 0))[1]
    return sum(_number(row, "scur") for at, row in worker.servers.items() if route_of(at) == route)


def _totals(worker: Worker, before: Totals) -> Totals:
    totals: Totals = defaultdict(Counter)
    for backend, row in worker.fronts.items():
        totals[route_of(backend)].update(requests=_number(row, "req_tot"))
        if worker.work is None:
            totals[route_of(backend)].update(work=_number(row, "req_tot"))
    for route, repeats in worker.repeats.items():
        totals[route]["requests"] -= repeats
    for route, (so_far, _) in (worker.work or {}).items():
        totals[route].update(work=so_far)
    for server, row in worker.servers.items():
        errors = sum(_number(row, key) for key in ("hrsp_5xx", "eresp", "econ"))
        totals[route_of(server)].update(errors=errors)
    for route, (refused, waits, wait_ms) in worker.queues.items():
        totals[route].update(refused=refused, waits=waits, wait_ms=wait_ms)
    if worker.version < (2, 8):  # Later releases count these in eresp.
        for route, broken in worker.broken.items():
            totals[route].update(errors=broken)
        for backend, readings in worker.backends.items():
            totals[route_of(backend)].update(dropped=min(map(_dropped, readings)))
    # A reading of the requests, or of those dropped, can be too low for a moment.
    return {route: counted | before.get(route, Counter()) for route, counted in totals.items()}


def _dropped(backend: Row) -> int:
    """Counts the requests that a server died on before it answered a kept-alive client.

    HAProxy just hangs up on that client (abort_keep_alive in http_ana.c), so such a request is the
    only kind that ends with no status.
    """
    answered = sum(_number(backend, f"hrsp_{kind}") for kind in _STATUSES)
    return max(0, _number(backend, "stot") - _number(backend, "scur") - answered)


def _sum(parts: Sequence[Totals]) -> Totals:
    whole: Totals = defaultdict(Counter)
    for part in parts:
        for route, counted in part.items():
            whole[route].update(counted)
    return whole


def _number(row: Row, key: str) -> int:
    return int(row[key] or 0)
