"""`pull`: fetches what the config on disk needs, ahead of a reload. It changes no slot."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.task_group import Tasks
from trtllmd.common.tasks import in_thread
from trtllmd.config.load import Config
from trtllmd.config.settings import SlotSettings
from trtllmd.hub.cache import cached_commit
from trtllmd.node.changes.drafts import Drafts, in_time, slots_named
from trtllmd.node.pulls import Pulls
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.hub_source import hub_source
from trtllmd.plan.read_disk import take_survey
from trtllmd.state.eventlog import EventLog

_IMAGE_KEYS = ("container", "container.image")


@dataclass(frozen=True)
class Pulled:
    name: str  # It is that of a replica set, or of a slot that is in none.
    image: str | None
    model: str | None
    revision: str | None
    error: str | None


class Prefetch:
    def __init__(self, drafts: Drafts, pulls: Pulls, events: EventLog, tasks: Tasks) -> None:
        self._drafts, self._pulls, self._events, self._tasks = drafts, pulls, events, tasks

    async def pull(self, names: Sequence[str], uid: int | None) -> list[Pulled]:
        """Pulls for the named slots, or for all. The pulls go on if the caller leaves."""
        config = await in_time(self._drafts.read_config())
        named = [slot for name in names for slot in slots_named(config, name)]
        slots = (config.slots[name] for name in named or config.slots)
        sets = {slot.set_name: slot for slot in slots}
        self._events.add("command", " ".join(["pull", *names]), uid=uid)
        answers = await asyncio.gather(
            *(self._pull(name, slot, config) for name, slot in sets.items())
        )
        return [one for one in answers if one.image or one.model]

    async def _pull(self, name: str, slot: SlotSettings, config: Config) -> Pulled:
        survey, problems = await in_time(
            in_thread(take_survey, slot, config.node, os.environ, None, follow_links=True)
        )
        blueprint = Blueprint(settings=slot, survey=survey, assignment=Assignment())
        source = hub_source(blueprint.runtime(), os.environ)
        lacks = (p.message for p in problems if p.refuses and p.key in _IMAGE_KEYS)
        outcome: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

        async def pull() -> None:
            outcome.set_result(await self._pulls.pull(blueprint, newest=True))

        self._tasks.spawn(pull)
        error = await asyncio.shield(outcome) or next(lacks, None)
        commit = await in_thread(cached_commit, source.wanted) if source and not error else None
        image = slot.container.image if slot.container else None
        return Pulled(name, image, slot.model if source else None, commit or None, error)
