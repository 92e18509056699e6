"""Answers questions from the request log. It reads only when asked, so requests cost it nothing."""

import asyncio
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from trtllmd.common.folder_calls import Hung
from trtllmd.common.task_group import Tasks
from trtllmd.diagnose.failures import UNANSWERED, WORKER_DIED, Failure
from trtllmd.front import gateway
from trtllmd.front.request_log import Request
from trtllmd.front.request_reader import Wanted, position_at, read_back, read_on
from trtllmd.logs.reader import Position
from trtllmd.node.fronts.fronts import Fronts
from trtllmd.node.fronts.process import LOG_NAME
from trtllmd.node.slots import Slots
from trtllmd.state.paths import Paths

BUCKETS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600
_COUNT_TIMEOUT, _SEARCH_TIMEOUT = 1.0, 5.0
# A server can outlive its engine by seconds, and takes minutes to be found hung.
_BEFORE_EXIT, _BEFORE_KILL = 10.0, 300.0
_SLOW_CLIENT = 60.0  # A request's line is written only once its client has read what it was sent.
_AT_ONCE = 0.25
_MAX_HELD = 1000

Ending = tuple[str, int | None, int | None]  # These are the outcome, the status and gRPC's status.


@dataclass
class Tally:
    """Counts one route's requests."""

    endings: Counter[Ending] = field(default_factory=Counter)
    # These two cover the work that servers answered. The first is by index into BUCKETS.
    durations: Counter[int] = field(default_factory=Counter)
    seconds: float = 0.0

    def add(self, request: Request) -> None:
        self.endings[request.outcome, request.status, request.grpc_status] += 1
        if request.outcome == "answered" and not request.passive:
            self.durations[bisect_left(BUCKETS, request.duration)] += 1
            self.seconds += request.duration


class RequestLog:
    def __init__(
        self, paths: Paths, slots: Slots, fronts: Fronts, redact: Callable[[str], str], tasks: Tasks
    ) -> None:
        self.folder = paths.logs(LOG_NAME)
        self._slots, self._fronts, self._redact, self._tasks = slots, fronts, redact, tasks
        self.tallies: dict[str, Tally] = defaultdict(Tally)  # These begin with this daemon.
        self.usage: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)  # by key and set
        self._to_count = Wanted(since=time.time())
        self._counted: Position | None = None
        self._counting: asyncio.Task[None] | None = None

    @property
    def is_written(self) -> bool:
        return self._fronts.proxy.pid is not None

    def groups(self) -> dict[str, str]:
        """Returns each route's replica set. While it passes to another, that is the first."""
        groups = {route: name for name, route in reversed(self._fronts.route_of_set.items())}
        return groups | {route: route for route in self._fronts.routes.keys() & {gateway.ROUTE}}

    def wanted(self, name: str | None, since: float) -> Wanted:
        """Returns the filter for a slot's or a set's requests, or raises NotFound.

        A set's requests include its front's own answers.
        """
        if name is None:
            return Wanted(since)
        if name == gateway.ROUTE:
            return Wanted(since, frozenset(), name)
        slots = self._slots.find([name])
        names = frozenset(slot.name for slot in slots)
        if all(slot.blueprint.set_name != name for slot in slots):
            return Wanted(since, names)
        others = frozenset(slot.name for slot in self._slots) - names
        return Wanted(since, names, self._fronts.route_of_set.get(name, name), others)

    def as_json(self, requests: list[Request]) -> list[dict[str, object]]:
        groups, shown = self.groups(), []
        for request in requests:
            fields = request._asdict()
            fields["group"] = groups.get(route := fields.pop("route"), route)
            fields["path"] = request.path and self._redact(request.path)
            fields["model"] = request.model and self._redact(request.model)
            shown.append(fields)
        return shown

    async def count(self) -> None:
        """Brings the tallies up to date. After a flood, they catch up in the background."""
        if self._fronts.routes and not self.folder.is_hung:
            if self._counting is None or self._counting.done():
                self._counting = self._tasks.spawn(self._count)
            await asyncio.wait([self._counting], timeout=_COUNT_TIMEOUT)

    async def held(self, slot: str, failure: Failure) -> list[Request]:
        """Returns the requests that the failed launch had at its end, newest first."""
        with suppress(Hung):
            search = partial(find_held, self.folder.path, slot, failure)
            return await self.folder.call(search, _SEARCH_TIMEOUT)
        return []

    async def _count(self) -> None:
        path, wanted = self.folder.path, self._to_count
        with suppress(Hung):
            start = self._counted or await self.folder.call(
                partial(position_at, path, wanted.since)
            )
            while True:
                found, self._counted = await self.folder.call(partial(read_on, path, start, wanted))
                groups = self.groups()
                for request, _ in found:
                    self.tallies[request.route].add(request)
                    if request.model:
                        group = groups.get(request.route, request.route)
                        self.usage[request.key or "", group].update(
                            requests=1,
                            input_tokens=request.input_tokens or 0,
                            output_tokens=request.output_tokens or 0,
                        )
                if self._counted == start:
                    return
                start = self._counted


def find_held(folder: str, slot: str, failure: Failure) -> list[Request]:
    """Returns what the launch failed to answer after its last good answer. This blocks."""
    was_hung = failure.id in UNANSWERED
    since = failure.time - (_BEFORE_KILL if was_hung else _BEFORE_EXIT)
    end = position_at(folder, failure.time + _SLOW_CLIENT)
    failed: list[Request] = []
    last_good: list[Request] = []
    for request, _ in read_back(folder, end, Wanted(since, frozenset([slot]))):
        if last_good and request.ended < last_good[0].ended - _AT_ONCE:
            break
        if request.launch != failure.launch:
            continue
        if request.is_servers_error or (was_hung and request.outcome == "left"):
            failed.append(request)
        elif request.outcome == "answered" and not request.passive and request.ended < failure.time:
            last_good.append(request)
    held = [request for request in failed if request.outcome != "answered"]
    errors = [request for request in failed if request.outcome == "answered"]
    # What came after the first error met a server that was already dead.
    died = min((request.ended for request in errors), default=0.0)
    has_ended_all = failure.exit_code is not None and not held
    held += (request for request in errors if request.time <= died)
    if errors or has_ended_all or failure.id == WORKER_DIED:
        held += last_good  # When its engine dies, vLLM ends each stream as if it were whole.
    return sorted(held, key=lambda request: -request.time)[:_MAX_HELD]
