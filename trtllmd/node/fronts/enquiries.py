"""Asks the servers behind fronts what their config can't tell."""

import asyncio
import json
import re
from collections.abc import Callable
from functools import partial
from weakref import WeakSet

from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import until_beat
from trtllmd.node.fronts.routes import is_routable
from trtllmd.slot.health.checker import HealthChecker
from trtllmd.slot.health.http import Reply
from trtllmd.slot.launch import Launch
from trtllmd.slot.slot import Slot
from trtllmd.slot.stand_in import list_path, remembered_list, version_digest
from trtllmd.state.records import ModelList
from trtllmd.state.warnings import Warnings

_INTERVAL, _TIMEOUT = 1.0, 10.0
_MAX_LIST = 12_000


class Enquiries:
    def __init__(self, tasks: Tasks, warnings: Warnings, on_change: Callable[[], None]) -> None:
        self._tasks, self._warnings, self._on_change = tasks, warnings, on_change
        self._watched, self._listed = WeakSet[HealthChecker](), WeakSet[HealthChecker]()
        self._asleep: dict[HealthChecker, Slot] = {}

    @property
    def asleep(self) -> set[str]:
        """Names the slots whose servers someone else has put to sleep."""
        return {slot.name for health, slot in self._asleep.items() if slot.health is health}

    def follow(self, slot: Slot) -> None:
        health, launch, settings = slot.health, slot.launch, slot.blueprint.settings
        if not (health and launch and settings.front and is_routable(slot.active)):
            return
        if launch.spec.probes.signs_of_sleep and health not in self._watched:
            self._watched.add(health)
            self._tasks.spawn(partial(self._watch_sleep, slot, launch, health))
        if settings.may_sleep and settings.runtime != "triton" and health not in self._listed:
            self._listed.add(health)
            # A server that has run for long may list adapters that the next will not have.
            if not (launch.adopted and remembered_list(slot)):
                self._tasks.spawn(partial(self._learn_list, slot, launch, health))

    async def _watch_sleep(self, slot: Slot, launch: Launch, health: HealthChecker) -> None:
        path, sign = launch.spec.probes.signs_of_sleep[-1]
        try:
            while slot.health is health:
                if is_routable(slot.active):
                    reply = await health.client.ask(path, _TIMEOUT)
                    if reply.status == 404:  # It takes no such orders.
                        return
                    if reply.ok:
                        self._note(slot, health, is_asleep=bool(re.search(sign, reply.text)))
                await asyncio.sleep(until_beat(_INTERVAL))
        finally:
            self._note(slot, health, is_asleep=False)

    def _note(self, slot: Slot, health: HealthChecker, *, is_asleep: bool) -> None:
        if is_asleep == (health in self._asleep):
            return
        topic = f"asleep/{slot.name}"
        if is_asleep:
            self._asleep[health] = slot
            text = f"a client has put {slot.name} to sleep, so its front sends it nothing"
            self._warnings.add(f"{text}; wake it at its own port", topic)
        else:
            del self._asleep[health]
            self._warnings.clear(topic)
        self._on_change()

    async def _learn_list(self, slot: Slot, launch: Launch, health: HealthChecker) -> None:
        path = list_path(launch.spec)
        reply = await health.client.ask(path, _TIMEOUT, as_stranger=True)
        if needs_key := reply.status in (401, 403):
            reply = await health.client.ask(path, _TIMEOUT)
        if reply.status is not None and slot.health is health:
            version = version_digest(launch.record.blueprint)
            found = ModelList(version=version, body=reply.text, needs_key=needs_key)
            slot.history.listed(found if _is_list(reply) else None)
            self._on_change()


def _is_list(reply: Reply) -> bool:
    try:
        is_whole = reply.status == 200 and not reply.timed_out and len(reply.text) <= _MAX_LIST
        return is_whole and isinstance(json.loads(reply.text), dict)
    except (ValueError, RecursionError):
        return False
