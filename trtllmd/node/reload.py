"""Puts the config on disk in force, one reload at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from trtllmd.common.errors import ConfigError, Problem
from trtllmd.common.task_group import Tasks
from trtllmd.config.settings import NodeSettings
from trtllmd.groups.base import Backend
from trtllmd.node.errors import NotFound, Refused
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.images import Images
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.proposal import Proposal
from trtllmd.node.rollout import Rollout
from trtllmd.node.room import Room
from trtllmd.node.slots import Slots
from trtllmd.node.trials import Trials
from trtllmd.node.versions import Author, Versions
from trtllmd.plan.blueprint import Blueprint
from trtllmd.slot.machine import SERVING
from trtllmd.slot.slot import Slot
from trtllmd.slot.waits import Result, until_down, until_up
from trtllmd.state.eventlog import EventLog
from trtllmd.state.live_config import LiveConfig
from trtllmd.state.records import Journal
from trtllmd.state.warnings import Warnings

RELOAD_TOPIC = "reload"


@dataclass(frozen=True)
class ReloadReport:
    proposal: Proposal
    results: list[Result] = field(default_factory=list)
    error: str | None = None
    effects: dict[str, str] = field(default_factory=dict)  # of a dry run, by slot


@dataclass(frozen=True)
class Order:
    """A change that someone has asked for."""

    propose: Callable[[], Awaitable[Proposal]]
    author: Author
    one_at_a_time: bool = False  # and it leaves [node] as it is


class Reloader:
    def __init__(
        self,
        plan: PlanInForce,
        slots: Slots,
        config: LiveConfig,
        gpus: GpuWatch,
        images: Images,
        room: Room,
        versions: Versions,
        backend: Backend,
        events: EventLog,
        warnings: Warnings,
        tasks: Tasks,
        wake: Callable[[Slot], Awaitable[Result]],
    ) -> None:
        self._wake = wake
        self._plan, self._slots, self._config = plan, slots, config
        self._gpus, self._events, self._warnings, self._tasks = gpus, events, warnings, tasks
        self._images, self._room, self._versions, self._backend = images, room, versions, backend
        self._trials = Trials(plan, slots, events, tasks)
        self.was_refused = False  # the config on disk, when it was last read
        self._lock = asyncio.Lock()
        self._rollout: asyncio.Task[None] | None = None
        self._listeners: list[Callable[[NodeSettings], None]] = []

    def subscribe(self, listener: Callable[[NodeSettings], None]) -> None:
        """It gets each new [node] before anything changes, and may raise ConfigError."""
        self._listeners.append(listener)

    def note_refusal(self, warning: str) -> None:
        self.was_refused = True
        self._warnings.add(warning, RELOAD_TOPIC)

    async def require_changeable(self) -> None:
        """With no record of the change, the next daemon would undo it."""
        is_stored = self._slots.closing or await self._plan.is_stored()
        if self._slots.closing:
            raise Refused("the daemon is stopping.")
        if not is_stored:
            folder = self._config.node.runtime_dir
            raise Refused(f"{folder} can't be written, so nothing changed. Free some space there.")

    async def dry_run(self, order: Order) -> ReloadReport:
        proposal, effects = await order.propose(), {}
        for change in proposal.changes:
            new = proposal.batch.get(change.slot) if change.kind in ("added", "restarted") else None
            if new and (effect := await self._room.foretell(new, proposal.batch)):
                effects[change.slot] = effect
        return ReloadReport(proposal, effects=effects)

    async def carry_out(self, order: Order, *, wait: bool) -> ReloadReport:
        """It goes on to its end whatever becomes of the caller. After an error nothing changed."""
        answer: asyncio.Future[ReloadReport] = asyncio.get_running_loop().create_future()

        def report(outcome: ReloadReport) -> None:
            if not answer.done():
                answer.set_result(outcome)

        async def job() -> None:
            try:
                report(await self._reload(order, None if wait else report))
            except (ConfigError, Refused, NotFound) as error:
                if isinstance(error, ConfigError) and order.author.how != "rollback":
                    why = "the config on disk was refused, and nothing changed"
                    self.note_refusal(f"{why}: {error.problems[0]}")
                elif isinstance(error, Refused):  # a SIGHUP has no caller to tell
                    self._events.add("daemon", f"{order.author.how}: {error}", warning=True)
                if not answer.done():
                    answer.set_exception(error)

        self._tasks.spawn(job)
        return await answer

    async def resume(self) -> None:
        """Finish what the last daemon began."""
        async with self._lock:
            self._trials.resume()
            if self._plan.journal and not self._slots.closing:
                await self._roll()
                self._note_versions(self._plan.blueprints)

    def abandon(self) -> None:
        if self._rollout:
            self._rollout.cancel()

    async def _reload(
        self, order: Order, on_accepted: Callable[[ReloadReport], None] | None
    ) -> ReloadReport:
        async with self._lock:
            proposal = await self._propose(order)
            if proposal.to_pull:
                await self._pull(proposal)
                proposal = await self._propose(order)
            self._accept(proposal, order)
            if on_accepted:
                on_accepted(ReloadReport(proposal))
            rollout = await self._roll()
            if self._slots.closing:
                raise Refused("the daemon began to stop before the change was complete.")
            if proposal.config:
                self._slots.arrange(proposal.config.slots)
                self._plan.note_origins(proposal.config)
            self._plan.commit()
            self._note_versions(proposal.batch)
            decided = {*rollout.results, *rollout.skipped, *rollout.trials}
            waits = [
                until_down(slot) if change.kind == "removed" else until_up(slot)
                for change in proposal.changes
                if change.kind in ("added", "removed", "restarted")
                and change.slot not in decided
                and (slot := self._slots.get(change.slot))
                and (slot.wanted or change.kind == "removed")
            ]
        others, outcomes = await asyncio.gather(
            asyncio.gather(*waits), asyncio.gather(*map(asyncio.shield, rollout.trials.values()))
        )
        places = {change.slot: at for at, change in enumerate(proposal.changes)}
        others = sorted([*others, *(one.result for one in outcomes)], key=lambda r: places[r.name])
        errors = filter(None, [rollout.error, *(outcome.error for outcome in outcomes)])
        return ReloadReport(
            proposal, [*rollout.results.values(), *others], " ".join(errors) or None
        )

    async def _propose(self, order: Order) -> Proposal:
        with self._plan.frozen():
            proposal = await order.propose()
            await self.require_changeable()
        return proposal

    async def _pull(self, proposal: Proposal) -> None:
        """Before any server stops."""
        if (errors := await self._images.pull(proposal.to_pull)) and proposal.config:
            problems = (Problem(f"{e}.", key="container.image", slot=n) for n, e in errors.items())
            raise ConfigError(dict.fromkeys(map(proposal.config.locate, problems)))

    def _note_versions(self, names: Iterable[str]) -> None:
        self._versions.keep_only(self._plan.set_names())
        for name in names:
            if (slot := self._slots.get(name)) and slot.phase in SERVING:
                self._versions.note_ready(slot)

    def _accept(self, proposal: Proposal, order: Order) -> None:
        if proposal.config and not order.one_at_a_time:
            for listener in self._listeners:
                listener(proposal.config.node)
            self._config.replace(proposal.config.node, proposal.signatures)
            self._gpus.configure(proposal.inventory)
            self._slots.arrange(self._plan.blueprints)  # max_parallel_starts may be another
        if proposal.config:
            self.was_refused = False
            self._warnings.clear(RELOAD_TOPIC)
            self._plan.clear_drift(self._plan.drift)
            self._plan.add_drift(
                dict.fromkeys(proposal.left_out, "run `trtllmctl reload` to apply it")
            )
        rolling = self._rolling(proposal, order)
        self._plan.set_journal(
            Journal(
                pending=proposal.batch,
                rolling=rolling,
                forced=proposal.forced,
                drift=proposal.drift,
            )
        )
        self._plan.commit()
        self._versions.note_author({n.set_name for n in proposal.batch.values() if n}, order.author)
        for change in proposal.changes:
            if change.kind != "untouched":
                keys = f" ({', '.join(change.keys)})" if change.keys else ""
                self._events.add("daemon", change.kind + keys, slot=change.slot)

    def _rolling(self, proposal: Proposal, order: Order) -> tuple[str, ...]:
        """The slots that must change one at a time."""
        kinds = {change.slot: change.kind for change in proposal.changes}
        sets: dict[str, dict[str, Blueprint]] = {}
        for name, new in proposal.batch.items():
            if kinds.get(name) in ("restarted", "added", "removed"):
                one = new or self._plan.blueprints[name]
                sets.setdefault(one.set_name, {})[name] = one
        # A set of which nothing serves has nothing to protect, and no good version to go back to.
        serving = {slot.blueprint.set_name for slot in self._slots if slot.phase in SERVING}
        rolling = set(proposal.forced)
        for members in (members for name, members in sets.items() if name in serving):
            staying = [one.settings for name, one in members.items() if kinds[name] != "removed"]
            found = {kinds[name] for name in members}
            if any(one.front for one in staying) and ("restarted" in found or len(found) > 1):
                rolling |= members.keys()
            elif "restarted" in found and (order.one_at_a_time or staying[0].replica_set):
                rolling |= {one.name for one in staying}
        return tuple(name for name in proposal.batch if name in rolling)

    async def _roll(self) -> Rollout:
        rollout = Rollout(
            self._plan,
            self._slots,
            self._trials,
            self._room,
            self._backend,
            self._events,
            self._wake,
        )
        self._rollout = self._tasks.spawn(rollout.run)
        await asyncio.wait([self._rollout])
        return rollout
