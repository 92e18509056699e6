"""Asks the servers behind the gateway what they call their models, and remembers the answers."""

import asyncio
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import first
from trtllmd.node.fronts.routes import server_name
from trtllmd.node.slots import Slots
from trtllmd.plan.model_names import default_names, served_names
from trtllmd.slot.health.checker import HealthChecker
from trtllmd.slot.launch import Launch
from trtllmd.slot.machine import SERVING
from trtllmd.slot.slot import Slot
from trtllmd.slot.stand_in import list_path, remembered_list

_FIRST_LIST_TIMEOUT, _LIST_TIMEOUT = 1.0, 60.0
_SOON, _RARELY = 0.5, 30.0
_NAMES_TIMEOUT = 10.0  # A request in the gateway waits longer than this to hear of its server.


class _Listing(NamedTuple):
    server: str
    names: list[str]
    model: list[str]  # These are the names that its config gave.


class Listings:
    def __init__(self, slots: Slots, tasks: Tasks, on_change: Callable[[], None]) -> None:
        self._slots, self._tasks, self._on_change = slots, tasks, on_change
        self._asked = WeakSet[HealthChecker]()
        self._by_slot: dict[str, _Listing] = {}
        self.awaited: set[str] = set()  # These servers are expected to list their models soon.

    def of_launch(self, launch: Launch) -> list[str]:
        """Returns the names that this server has listed, or else those that its config implies."""
        last = self._by_slot.get(launch.name)
        listed = last.names if last and last.server == server_name(launch) else []
        return listed or served_names(launch.record.blueprint, launch.spec)

    def of_model(self, slot: Slot) -> list[str]:
        """Returns the server's own names for the slot's model, also while that server is away."""
        last, listed = self._by_slot.get(slot.name), []
        if last and last.model == default_names(slot.current):
            listed = last.names
        elif slot.blueprint.settings.may_sleep and (remembered := remembered_list(slot)):
            listed = _ids(remembered.body)
        return [*listed, *served_names(slot.current, slot.spec)]

    def latest(self, slot: Slot) -> list[str]:
        """Returns the names that the slot's server listed last, whatever its model was then."""
        last = self._by_slot.get(slot.name)
        return last.names if last else []

    async def ask_new(self, servers: Mapping[Launch, HealthChecker]) -> None:
        """Asks each of these servers once. One that is slow to answer is awaited only briefly."""
        self._by_slot = {name: one for name, one in self._by_slot.items() if self._slots.get(name)}
        new = [(launch, health) for launch, health in servers.items() if health not in self._asked]
        self._asked.update(servers.values())
        if new:
            asking = [self._tasks.spawn(partial(self._ask_new, *server)) for server in new]
            await asyncio.wait(asking, timeout=_FIRST_LIST_TIMEOUT)

    def ask_again(self) -> None:
        """Asks the servers anew, as one may have loaded an adapter since."""
        for slot in self._slots:
            if slot.launch and slot.health and slot.health in self._asked and slot.phase in SERVING:
                self._tasks.spawn(partial(self._ask_again, slot.launch, slot.health))

    def forget(self) -> None:
        self._by_slot.clear()
        self._asked.clear()

    async def _ask_new(self, launch: Launch, health: HealthChecker) -> None:
        self.awaited.add(server_name(launch))
        try:
            asking = self._ask_until_answered(launch, health, _SOON)
            is_late = await first(asking, timeout=_NAMES_TIMEOUT) is None
        finally:
            self.awaited.discard(server_name(launch))
        self._on_change()
        if is_late:
            await self._ask_until_answered(launch, health, _RARELY)
            self._on_change()

    async def _ask_until_answered(
        self, launch: Launch, health: HealthChecker, pause: float
    ) -> None:
        """Asks until the server answers or is gone. The daemon itself may be short of sockets."""
        while self._is_followed(launch, health):
            reply = await health.client.ask(list_path(launch.spec), _LIST_TIMEOUT)
            if reply.status is not None:
                self._note(launch, reply.text)
                return
            await asyncio.sleep(pause)

    async def _ask_again(self, launch: Launch, health: HealthChecker) -> None:
        reply = await health.client.ask(list_path(launch.spec), _LIST_TIMEOUT)
        if reply.ok and self._is_followed(launch, health):
            self._note(launch, reply.text)
            self._on_change()

    def _is_followed(self, launch: Launch, health: HealthChecker) -> bool:
        slot = self._slots.get(launch.name)
        return slot is not None and slot.health is health and health in self._asked

    def _note(self, launch: Launch, answer: str) -> None:
        model = default_names(launch.record.blueprint)
        self._by_slot[launch.name] = _Listing(server_name(launch), _ids(answer), model)


def _ids(listing: str) -> list[str]:
    """Returns the names in a server's list of models. A client's JSON could not hold others."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        names = [model["id"] for model in json.loads(listing)["data"]]
        return [name for name in names if isinstance(name, str) and name and name.isprintable()]
    return []
