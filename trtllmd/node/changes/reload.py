"""`reload`, `rollout` and `rollback`. Each only writes goals, and then watches them."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from trtllmd.common.errors import ConfigError
from trtllmd.common.task_group import Tasks
from trtllmd.config.settings import NodeSettings
from trtllmd.decide import lost_clients
from trtllmd.decide.effects import effects_of
from trtllmd.decide.proposal import Draft, OnDisk, Proposal, propose, way_back
from trtllmd.decide.ties import tied_goals
from trtllmd.node.changes.drafts import Drafts
from trtllmd.node.changes.goals import Goals
from trtllmd.node.changes.outcomes import Outcomes, ReloadReport
from trtllmd.node.changes.reconciler import Reconciler
from trtllmd.node.changes.versions import Author
from trtllmd.node.errors import NotFound, Refused
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.slots import Slots
from trtllmd.state.eventlog import EventLog
from trtllmd.state.live_config import LiveConfig
from trtllmd.state.warnings import Warnings

RELOAD_TOPIC = "reload"
_VERBS = {"added": "add", "removed": "remove", "restarted": "restart", "updated": "update"}
Read = Callable[[], Awaitable[Draft]]


class _Wish(NamedTuple):
    time: int
    is_whole_file: bool = False


class Reloader:
    def __init__(
        self,
        plan: PlanInForce,
        slots: Slots,
        config: LiveConfig,
        gpus: GpuWatch,
        drafts: Drafts,
        goals: Goals,
        outcomes: Outcomes,
        reconciler: Reconciler,
        events: EventLog,
        warnings: Warnings,
        tasks: Tasks,
    ) -> None:
        self._plan, self._slots, self._config, self._gpus = plan, slots, config, gpus
        self._drafts, self._goals, self._outcomes = drafts, goals, outcomes
        self._reconciler, self._events, self._warnings = reconciler, events, warnings
        self._tasks = tasks
        self._until_reload: list[str] = []  # The next reload of the whole file ends these warnings.
        self._has_unapplied = False
        self._listeners: list[Callable[[NodeSettings], None]] = []
        # Commands read the disk side by side. These keep a slow one from undoing a later one.
        self._clock, self._last_reload = itertools.count(1), 0
        self._last_wish: dict[str, _Wish] = {}  # by replica set

    def subscribe(self, listener: Callable[[NodeSettings], None]) -> None:
        """Adds a listener that gets each new [node], before anything changes."""
        self._listeners.append(listener)

    @property
    def was_refused(self) -> bool:
        """Says whether the config on disk, or a part of its [node], could not be applied."""
        return self._plan.was_refused or self._has_unapplied

    def note_unapplied(self, warning: str) -> None:
        """Warns of a part of [node] that this daemon could not open, until a reload has done so.

        This is not stored, as the next daemon tries for itself.
        """
        self._has_unapplied = True
        self.warn_until_reload(warning)

    def warn_until_reload(self, warning: str) -> None:
        self._until_reload.append(warning)
        self._warnings.add(warning)

    async def require_changeable(self) -> None:
        """Raises Refused if the daemon is stopping, or the plan can't be stored.

        With no record of a change, the next daemon would undo it.
        """
        is_stored = self._slots.closing or await self._plan.is_stored()
        if self._slots.closing:
            raise Refused("the daemon is stopping.")
        if not is_stored:
            folder = self._config.node.runtime_dir
            raise Refused(f"{folder} can't be written, so nothing changed. Free some space there.")

    async def reload(
        self,
        uid: int | None,
        *,
        only: str | None = None,
        force: bool = False,
        wait: bool = True,
        dry_run: bool = False,
    ) -> ReloadReport:
        """Applies the config on disk. With `only`, it rolls out just that replica set."""
        read = partial(self._drafts.of_file, only, force=force)
        command = f"rollout {only}{' --force' if force else ''}" if only else "reload"
        author = Author("rollout" if only else "reload", uid)
        work = partial(self._apply, read, author, wait=wait)
        return await (self._dry_run(read) if dry_run else self._run(command, author, work))

    async def rollback(
        self, name: str, number: int | None, uid: int | None, *, dry_run: bool = False
    ) -> ReloadReport:
        """Rolls a set to a stored version, by default the newest that it does not run.

        With no `number`, a change that has yet to prove itself is aborted instead.
        """
        read, author = partial(self._drafts.of_version, name, number), Author("rollback", uid)
        if number is None and (name in self._plan.goals or name in self._plan.set_of):
            return await self._abort(f"rollback {name}", name, author, dry_run)
        if dry_run:
            return await self._dry_run(read)
        work = partial(self._apply, read, author, wait=True)
        return await self._note_unsaved(await self._run(f"rollback {name}", author, work))

    async def abort(self, name: str, uid: int | None, *, dry_run: bool = False) -> ReloadReport:
        return await self._abort(f"rollout {name} --abort", name, Author("rollout", uid), dry_run)

    async def _abort(self, command: str, name: str, author: Author, dry_run: bool) -> ReloadReport:
        """Ends the set's change, and that of any set that is tied to it."""

        async def work() -> ReloadReport:
            if not dry_run:
                await self.require_changeable()
            world, own = self._reconciler.world(), self._plan.set_of.get(name, name)
            if own not in world.goals:
                self._slots.find([name])
                raise Refused(f"no change of {name} is under way. `rollback` undoes the last one.")
            sets = next((list(group) for group in tied_goals(world) if own in group), [own])
            if dry_run:
                return ReloadReport(way_back(world, sets))
            self._last_wish |= dict.fromkeys(sets, _Wish(next(self._clock)))
            self._goals.abort(world, sets, f"an operator ended the change of {name}")
            return await self._watch(way_back(world, sets), None, sets)

        if dry_run:
            return await work()
        return await self._note_unsaved(await self._run(command, author, work))

    async def _note_unsaved(self, report: ReloadReport) -> ReloadReport:
        """Warns if a reboot would bring back the version that an operator has just undone."""
        if not (warning := await self._plan.unsaved()):
            return report
        notes = (*report.proposal.notes, f"{warning}.")
        return replace(report, proposal=replace(report.proposal, notes=notes))

    async def _dry_run(self, read: Read) -> ReloadReport:
        draft = await read()
        proposal = propose(world := self._reconciler.world(), draft)
        return ReloadReport(proposal, effects=effects_of(world, proposal))

    async def _run(
        self, command: str, author: Author, work: Callable[[], Awaitable[ReloadReport]]
    ) -> ReloadReport:
        """Runs a command's work in a task of its own, which goes on if the caller leaves."""
        if self._slots.closing:
            raise Refused("the daemon is stopping.")
        self._events.add("command", command, uid=author.uid)
        answer: asyncio.Future[ReloadReport] = asyncio.get_running_loop().create_future()

        async def job() -> None:
            try:
                report = await work()
                if not answer.done():
                    answer.set_result(report)
            except Exception as error:
                if isinstance(error, ConfigError) and author.how != "rollback":
                    why = "the config on disk was refused, and nothing changed"
                    self._plan.set_warning(f"{why}: {error.problems[0]}", was_refused=True)
                    self._warnings.add(self._plan.warning, RELOAD_TOPIC)
                    if not self._slots.closing:  # A shutdown discards the stored plan.
                        self._plan.commit()
                elif isinstance(error, Refused):  # A SIGHUP has no caller to tell.
                    self._events.add("daemon", f"{author.how}: {error}", warning=True)
                if not answer.done():
                    answer.set_exception(error)
                elif not isinstance(error, ConfigError | Refused | NotFound):
                    raise

        self._tasks.spawn(job)
        return await answer

    async def _apply(self, read: Read, author: Author, *, wait: bool) -> ReloadReport:
        asked = next(self._clock)
        while True:
            began, draft = next(self._clock), await read()
            await self.require_changeable()
            if self._last_reload < began or not draft.on_disk:  # Or else the file may be newer.
                break
        plan, world = self._plan, self._reconciler.world()
        # A later reload wants what this draft of the file does, so both wait for that change.
        newer = {
            name
            for name, wish in self._last_wish.items()
            if wish.time > asked and not (wish.is_whole_file and draft.on_disk)
        }
        proposal = propose(world, draft, leave=newer)
        if draft.on_disk:
            self._take_file(draft.on_disk, whole=draft.only is None)
            self._last_reload = self._last_reload if draft.only else began
        written = self._goals.want(world, draft, proposal, author)
        self._last_wish |= dict.fromkeys(written, _Wish(asked, author.how == "reload"))
        left = {
            slot for slot, one in (world.in_force | world.wanted).items() if one.set_name in newer
        }
        plan.clear_drift((plan.drift if draft.on_disk else draft.blueprints).keys() - left)
        plan.add_drift(proposal.drift)
        plan.hold_out(proposal.held_out)
        for change in proposal.changes:
            if change.kind != "untouched" and plan.set_of.get(change.slot) in written:
                keys = f" ({', '.join(change.keys)})" if change.keys else ""
                self._events.add("daemon", f"to {_VERBS[change.kind]}{keys}", slot=change.slot)
        # Only a command that asks for nothing new waits for what an earlier one has asked for.
        earlier = sorted(proposal.sets.intersection(world.under_way).difference(written))
        if written and earlier:
            changes = [c for c in proposal.changes if plan.set_of.get(c.slot) not in earlier]
            notes = (f"An earlier change of {name} is still under way." for name in earlier)
            proposal = replace(proposal, changes=changes, notes=(*proposal.notes, *notes))
        report = await self._watch(proposal, draft.on_disk, (written or earlier) if wait else ())
        if report.error and proposal.lost_names:  # A change that went back has ended no name.
            lost = tuple(lost_clients.by_names(world.wanted, plan.wanted()))
            return replace(report, proposal=replace(report.proposal, lost_names=lost))
        return report

    def _take_file(self, on_disk: OnDisk, *, whole: bool) -> None:
        if whole:
            for listener in self._listeners:
                listener(on_disk.config.node)
            self._config.replace(on_disk.config.node, on_disk.signatures)
            self._gpus.configure(on_disk.inventory)
            self._has_unapplied = False
            while self._until_reload:
                self._warnings.clear(self._until_reload.pop())
        self._plan.set_warning("")
        self._warnings.clear(RELOAD_TOPIC)
        self._plan.note_origins(on_disk.config)
        self._slots.arrange(on_disk.config.slots)

    async def _watch(
        self, proposal: Proposal, on_disk: OnDisk | None, sets: Collection[str]
    ) -> ReloadReport:
        watched = self._outcomes.watch(sets)
        self._plan.commit()
        self._reconciler.run()
        return await self._outcomes.report(proposal, on_disk.config if on_disk else None, watched)
