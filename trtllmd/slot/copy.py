"""Runs one copy of a slot's server: it feeds the state machine, and performs its actions."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from functools import partial
from typing import Protocol

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.shortage import SHORTAGES
from trtllmd.common.task_group import Tasks
from trtllmd.diagnose import failures
from trtllmd.diagnose.failures import Failure
from trtllmd.diagnose.signatures import RetryRule
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import compare
from trtllmd.plan.probe_terms import may_fail_start
from trtllmd.slot import machine, proof
from trtllmd.slot.drain import Withdraw, drain
from trtllmd.slot.health.checker import HealthChecker
from trtllmd.slot.history import SlotHistory
from trtllmd.slot.launch import Launch
from trtllmd.slot.launcher import Launcher
from trtllmd.slot.machine import Action, Input, Lifecycle, Phase, Retry, Transition
from trtllmd.slot.postmortem import Postmortem, ended_at
from trtllmd.slot.timers import PhaseTimer, ProofTimer

# The next launch waits this long for the front to drop the last one, as both have the same port.
# That is time enough to replace an HAProxy that takes no orders.
_WITHDRAW_TIMEOUT = 60.0

_Notify = Callable[[], None]
NewChecker = Callable[
    [Launch, Callable[[Input], None], Callable[[Failure], None], _Notify, _Notify], HealthChecker
]


class Role(Enum):
    ACTIVE = auto()  # It is the one in the plan, and the only one that its front sends requests to.
    NEW = auto()  # It runs the slot's next version, and takes over if it proves itself.
    MOVING = auto()  # It runs the present version on other GPUs, and takes over in the same way.
    OLD = auto()  # It has been replaced, and finishes its requests.
    STANDBY = auto()  # It runs the present version on the same GPUs, asleep. It has one launch.


class Owner(Protocol):
    """Lists what a copy needs of its slot."""

    history: SlotHistory

    @property
    def last_launch(self) -> int: ...

    @property
    def last_failure(self) -> Failure | None: ...

    @property
    def standby(self) -> "Copy | None": ...

    def on_sleep_failed(self, why: str) -> None:
        """Hears why the active copy could not stand aside."""

    def on_transition(self, copy: "Copy", before: Lifecycle, failure: Failure | None) -> None: ...

    def announce(self) -> None:
        """Tells all who watch the slot that something about it has changed."""

    def on_cleared(self, launch: Launch, reason: str) -> None: ...


class Admission(Protocol):
    """Lists what a copy must ask the node."""

    async def admit(self, copy: "Copy") -> Blueprint:
        """Waits until the copy may launch, and returns what to launch.

        Nothing is awaited between the last check and the return, so the answer still holds.
        """

    async def is_blocked(self, copy: "Copy") -> bool: ...

    def observe(self, copy: "Copy") -> None:
        """Hears that the copy's lifecycle, or what it holds, has changed."""


class Sleeper(Protocol):
    """Takes groups off their GPUs, and keeps their processes."""

    async def make_room(self, name: str, assignment: Assignment) -> bool:
        """Stops the sleepers that leave too little of these GPUs. Returns False if none did."""

    async def clear_cards(self, launch: Launch) -> bool:
        """Stops all the sleepers on its GPUs. Returns False if there were none."""

    async def suspend(self, launch: Launch, health: HealthChecker) -> str | None:
        """Puts the group to sleep. Returns why that failed, or None."""

    async def resume(
        self, launch: Launch, health: HealthChecker, explain: Callable[[str], None]
    ) -> str | None:
        """Wakes the group. Returns why that failed, or None. `explain` hears what it waits for."""


class Copy:
    """A copy has at most one group of processes at a time."""

    def __init__(
        self,
        blueprint: Blueprint,
        owner: Owner,
        role: Role,
        *,
        admission: Admission,
        launcher: Launcher,
        postmortem: Postmortem,
        new_checker: NewChecker,
        withdraw: Withdraw,
        sleeper: Sleeper,
        must_infer: Callable[[Blueprint], bool],
        tasks: Tasks,
    ) -> None:
        self._owner, self._admission, self._launcher = owner, admission, launcher
        self._postmortem, self._new_checker, self._tasks = postmortem, new_checker, tasks
        self._withdraw, self._sleeper, self._must_infer = withdraw, sleeper, must_infer
        self.name = blueprint.name
        self.blueprint = blueprint  # The next launch is made from this.
        self.lifecycle = Lifecycle(since=time.monotonic())
        self.role, self.role_since = role, self.lifecycle.since
        self.borrows_gpus = False  # It is a further copy that needs the active one to be asleep.
        self.proof = proof.PENDING
        self.failure: Failure | None = None  # This is the last failure of its own launches.
        self.has_served = False
        self.launch: Launch | None = None
        self.health: HealthChecker | None = None
        # Its server could not bind a port that had only closed connections on it.
        self.awaits_clean_ports = False
        self._starting: Assignment | None = None
        # This outlives a launch, so that a crash does not make an edited probe count as proven.
        self._proven_probes: dict[str, str] = {}
        self._action: asyncio.Task[None] | None = None
        self._phase_timer, self._proof_timer = PhaseTimer(self.feed), ProofTimer(self._judge)

    @property
    def phase(self) -> Phase:
        return self.lifecycle.phase

    @property
    def lane(self) -> int:
        """Returns the copy's lane, which never changes."""
        return self.blueprint.assignment.lane

    @property
    def current(self) -> Blueprint:
        """Returns the blueprint that runs now, or else the one that will."""
        return self.launch.record.blueprint if self.launch else self.blueprint

    @property
    def held(self) -> Assignment | None:
        """Returns the GPUs and ports that it has, from its admission until its group is gone."""
        if self.launch and self._is_off_its_gpu:
            return self.launch.assignment.without_gpus()
        return self.launch.assignment if self.launch else self._starting

    @property
    def left(self) -> dict[str, int]:
        """Returns the bytes that it still has on each of the GPUs that it has given up."""
        return self.launch.left if self.launch and self._is_off_its_gpu else {}

    @property
    def _is_off_its_gpu(self) -> bool:
        return bool(self.launch and self.launch.is_asleep) and self.phase is not Phase.WAKING

    @property
    def is_loading(self) -> bool:
        """Says whether it loads, or has been admitted and is about to."""
        is_admitted = self.phase in machine.PREPARING and self.held is not None
        return is_admitted or self.phase is Phase.LOADING

    @property
    def keeps_gpus(self) -> bool:
        """Says whether it is the active copy of an always-on slot, and so makes room for none."""
        return self.role is Role.ACTIVE and self.blueprint.settings.on_demand is None

    @property
    def stands_aside(self) -> bool:
        """Says whether it sleeps, or is on its way there or back, for another copy of its slot."""
        is_always_on = self.role is Role.ACTIVE and self.current.settings.on_demand is None
        return is_always_on and self.phase in machine.CHECKPOINTED

    def take_role(self, role: Role) -> None:
        self.role, self.role_since = role, time.monotonic()
        self.borrows_gpus = role is Role.STANDBY
        self._admission.observe(self)

    def begin(self, step: Transition, adopted: Launch | None, borrows_gpus: bool = False) -> None:
        self.lifecycle, action = step
        self.borrows_gpus = borrows_gpus
        if adopted:
            self._attach(adopted)
        self._perform(action)
        self._phase_timer.follow(self.lifecycle, self.blueprint.settings)
        self._admission.observe(self)
        if adopted and self.phase in machine.ALIVE:
            self.replace(self.blueprint, "its config changed")
        self._judge(proof.after_step(self.proof, step[0], self.lifecycle, None, self.blueprint))

    def replace(self, blueprint: Blueprint, reason: str) -> None:
        """Takes a new blueprint, and restarts a group that would now be launched otherwise."""
        old, self.blueprint = self.blueprint, blueprint
        if (kind := compare(old, blueprint).kind) == "restarted":
            self._proven_probes = {}
        if self.held is None and old.assignment.cache_dir != blueprint.assignment.cache_dir:
            self._launcher.disk.remove_cache(self.name, old.assignment)
        if self.lifecycle.dormant and self.lifecycle.wanted and not blueprint.settings.on_demand:
            self.feed(machine.RestartAsked(reason))
        elif self.launch and self.phase in machine.ALIVE:
            if compare(self.launch.record.blueprint, blueprint).kind == "restarted":
                self.feed(machine.RestartAsked(reason))
            else:
                self.launch.update_settings(blueprint)
                if old.settings.health != blueprint.settings.health:
                    self.feed(machine.ProbesChanged())
        elif self.lifecycle.wanted and kind != "untouched":
            self.feed(machine.RestartAsked(reason))
        self._admission.observe(self)
        self._phase_timer.follow(self.lifecycle, self.blueprint.settings)
        # What an earlier launch has shown says nothing of a probe or timeout that it never met.
        is_down = self.phase not in machine.ALIVE
        is_stale = is_down and may_fail_start(old.settings, blueprint.settings)
        self._judge(proof.PENDING if kind == "restarted" or is_stale else self.proof)

    def move(self, blueprint: Blueprint) -> None:
        """Gives a copy that waits to launch other GPUs, or a model whose files have changed."""
        self.blueprint = blueprint
        self._admission.observe(self)

    def remove_cache(self) -> None:
        """Removes the compile cache for good. The copy must have no group."""
        self._launcher.disk.remove_cache(self.name, self.blueprint.assignment)

    def fail(self, failure: Failure) -> None:
        """Ends a running group that is beyond recovery."""
        if self.launch and self.phase in machine.ALIVE:
            self.launch.note_failure(failure)
            self.feed(machine.Broke(failure.cause))

    def feed(self, given: Input, failure: Failure | None = None) -> None:
        """Moves the lifecycle, which nothing else does. It never awaits, so inputs are serial."""
        before = self.lifecycle
        after, action = machine.step(before, given, self.blueprint.settings, time.monotonic())
        if after == before and action is None:
            return
        self.lifecycle = after
        if action:  # Any action cancels a launch that is under way.
            self._starting = None
        if self.launch:
            self._record_ending(self.launch, before, action)
            is_overdue = isinstance(given, machine.TimedOut) and self.launch.group.running
            if action is Action.KILL and is_overdue:
                self.launch.note_stop_warning(f"{after.reason}, and was killed")
        self.failure = failure or self.failure
        is_tried_anew = isinstance(given, machine.StartAsked | machine.RestartAsked)
        so_far = proof.PENDING if is_tried_anew else self.proof
        self._judge(proof.after_step(so_far, before, after, failure, self.blueprint))
        self._admission.observe(self)
        self._owner.on_transition(self, before, failure)
        self._perform(action)
        self._phase_timer.follow(self.lifecycle, self.blueprint.settings)

    def _judge(self, found: proof.Proof | None = None) -> None:
        """Sets the proof, which nothing else does. `found` is what a transition has made of it."""
        found, launch = found or self.proof, self.launch
        if launch and self.health:
            found = proof.while_serving(
                found,
                self.lifecycle,
                launch,
                self.health.inference,
                is_unfit=not launch.has_inferred and self._must_infer(self.current),
                is_time_up=self._proof_timer.is_up,
            )
        is_due = found.is_pending and self.phase in machine.SERVING
        self._proof_timer.allow(proof.time_allowed(launch) if launch and is_due else None)
        self.has_served |= self.phase in machine.SERVING
        if found != self.proof:
            self.proof = found
            if launch and found.has_passed:
                self._launcher.cold_tries.note_proven(launch)
            self._owner.announce()

    def _record_ending(self, launch: Launch, before: Lifecycle, action: Action | None) -> None:
        """Stores why the group ends, so that the next daemon would end it in the same way."""
        after = self.lifecycle
        if action is Action.KILL_WITH_EVIDENCE and launch.record.condemned is None:
            seconds = self.blueprint.settings.start_timeout
            launch.note_failure(failures.start_timed_out(seconds, before.reason))
        elif after.phase is Phase.DRAINING or (after.asked and before.phase in machine.ALIVE):
            launch.note_stop(after.asked, began=after.since + after.delay + after.paused)

    def cancel_timers(self) -> None:
        """Cancels the timers when the daemon leaves. The next daemon sets its own."""
        self._proof_timer.allow(None)
        self._phase_timer.cancel()

    def _perform(self, action: Action | None) -> None:
        if action is None:
            return
        if self._action:
            self._action.cancel()
        jobs: dict[Action, Callable[[Launch, HealthChecker], Awaitable[None]]] = {
            Action.AWAIT_READY: self._await_ready,
            Action.WATCH: lambda _, health: health.watch(),
            Action.DRAIN: partial(drain, self._withdraw),
            Action.KILL_WITH_EVIDENCE: self._kill_with_evidence,
            Action.SUSPEND: self._suspend,
            Action.RESUME: self._resume,
        }
        if self.blueprint.settings.standby:  # An on-demand sleeper's trouble shows at its wake.
            jobs[Action.WATCH_ASLEEP] = lambda _, health: health.watch_asleep()
        launch, health = self.launch, self.health
        if action is Action.LAUNCH:
            self._action = self._tasks.spawn(self._launch)
        elif launch and action is Action.KILL:
            launch.group.kill()
        elif launch and health and action in jobs:
            self._action = self._tasks.spawn(
                lambda: jobs[action](launch, health),
                repeatable=action in (Action.AWAIT_READY, Action.WATCH),
            )

    async def _launch(self) -> None:
        while (launch := await self._try_to_launch()) is None:
            await asyncio.sleep(1)
        launch.note_proven_probes(self._proven_probes)
        self._attach(launch)
        self._owner.history.launched(launch.record.number)
        self.feed(machine.Launched("it is loading"))

    async def _try_to_launch(self) -> Launch | None:
        blueprint = await self._admission.admit(self)
        self._starting = self.blueprint.assignment
        self._admission.observe(self)
        try:
            # If sleepers had to go, it is admitted anew, as its GPUs' free memory has changed.
            if await self._sleeper.make_room(self.name, self._starting):
                self.feed(machine.Blocked("sleepers are leaving its GPUs", machine.WaitsFor.TIME))
            else:
                self.launch = await self._launcher.start(blueprint, self._owner.last_launch)
        except OSError as error:
            reason = f"it can't be launched until this is mended: {error}"
            self.feed(machine.SHORT if error.errno in SHORTAGES else machine.Blocked(reason))
        finally:
            if self._starting:
                self._starting = None
                self._admission.observe(self)
        return self.launch

    def _attach(self, launch: Launch) -> None:
        self.launch, self.awaits_clean_ports = launch, False
        self._proof_timer.note_launch()
        health = self.health = self._new_checker(
            launch, self.feed, self.fail, self._judge, self._owner.announce
        )
        self._tasks.spawn(lambda: self._follow(launch, health))

    async def _await_ready(self, launch: Launch, health: HealthChecker) -> None:
        if await health.await_ready():
            now = time.monotonic()
            launch.note_ready(now)
            self._owner.history.loaded(now - launch.record.started)
            self.feed(machine.Answered())

    async def _suspend(self, launch: Launch, health: HealthChecker) -> None:
        reason = self.lifecycle.reason
        if (why := await self._sleeper.suspend(launch, health)) is None:
            self.feed(machine.Suspended(reason))
        elif self.stands_aside:
            self._owner.on_sleep_failed(why)
            self.feed(machine.SleepFailed(f"it serves on, as {why}"))
        else:
            self.feed(machine.RestartAsked(why if self.role is Role.STANDBY else reason))

    async def _resume(self, launch: Launch, health: HealthChecker) -> None:
        if self.stands_aside:
            self._tasks.spawn(lambda: self._launcher.link_log(launch))
        why = await self._sleeper.resume(launch, health, lambda s: self.feed(machine.Blocked(s)))
        self.feed(machine.RestartAsked(f"it starts cold, as {why}") if why else machine.Answered())

    async def _kill_with_evidence(self, launch: Launch, _: HealthChecker) -> None:
        try:
            await self._postmortem.keep_evidence(launch)
            await launch.stored()
        finally:
            launch.group.kill()

    async def _follow(self, launch: Launch, health: HealthChecker) -> None:
        """Waits until the launch's whole group is gone, finds out why, and clears up after it."""
        await launch.group.ended()
        self.feed(machine.Exited("its process has ended; clearing up after it"))
        await launch.group.cleared(lambda why: self.feed(machine.Lingered(why)))
        status = launch.group.status()
        failure, cleared = None, machine.Cleared()
        if launch.adopted and not (status.child or status.error or launch.record.ready):
            cleared = machine.Cleared("its launch was cut short", Retry.FREE)
        elif launch.record.stop_reason is None:
            failure, cleared = await self._diagnose(launch, health)
        else:
            await self._postmortem.review_stop(launch)
        await self._withdraw(launch, _WITHDRAW_TIMEOUT)
        is_first = bool(failure) and self._owner.history.next_failure_is_first
        await self._launcher.tidy(launch, keep_log=is_first)
        if launch.assignment.cache_dir not in ("", self.blueprint.assignment.cache_dir):
            self._launcher.disk.remove_cache(self.name, launch.assignment)
        if warning := launch.record.stop_warning:
            self._owner.history.warn(warning)
        proven = launch.record.proven_probes
        is_new = proven and compare(launch.record.blueprint, self.blueprint).kind == "restarted"
        self._proven_probes = {} if is_new else proven
        # A standby does not restart: the next may load only when the slot can spare its GPUs.
        if self.role is Role.STANDBY:
            self.feed(machine.StopAsked(self.lifecycle.asked or cleared.reason))
        self.launch = self.health = None
        self.feed(cleared, failure)
        self._launcher.forget(launch)
        self._owner.on_cleared(launch, cleared.reason)

    async def _diagnose(
        self, launch: Launch, health: HealthChecker
    ) -> tuple[Failure | None, machine.Cleared]:
        """Returns the failure that ended a launch, if it was one, and what is to follow."""
        failure, rule, clean = await self._postmortem.examine(launch, health.suspect_from)
        lacked_memory = rule == "if-holder" and launch.record.ready is None
        if (
            lacked_memory
            and self.role is not Role.STANDBY
            and await self._sleeper.clear_cards(launch)
        ):
            reason = "it loads again, as it needs what sleepers had left on its GPU"
            if self.lifecycle.asked is None:  # This is no restart in the sense of restart.policy.
                self.feed(machine.RestartAsked(reason))
            return None, machine.Cleared(reason)
        retry = await self._retry(launch, failure, rule)
        # A free retry would mean that another process has the port, which explains the failure.
        is_unexplained = failure.id == failures.PORT_HELD and retry is not Retry.FREE
        if is_unexplained and launch.port_lingered and launch.record.ready is None:
            self.awaits_clean_ports = True
            return None, machine.Cleared("it binds its port without SO_REUSEADDR", Retry.FREE)
        ready, troubled = launch.record.ready, health.trouble_since or ended_at(launch)
        cleared = machine.Cleared(
            reason=failure.cause,
            retry=retry,
            clean=clean,
            well_for=0.0 if ready is None else max(troubled - ready, 1e-9),
            jitter=random.random(),
        )
        finished = clean and self.blueprint.settings.restart.policy != "always"
        return None if finished else failure, cleared

    async def _retry(self, launch: Launch, failure: Failure, rule: RetryRule) -> Retry:
        """Returns whether a failure is tried again. signatures.toml explains each `rule`."""
        if self.role is Role.ACTIVE and self._owner.standby and failure.id != failures.GPU_FAULT:
            return Retry.FREE  # The standby takes over, so there is no load to back off from.
        if rule in ("when-clear", "if-holder") and await self._admission.is_blocked(self):
            return Retry.FREE
        if await self._launcher.cold_tries.note_failure(launch, failure):
            return Retry.BOUNDED
        previous = self._owner.last_failure
        repeated = bool(self.lifecycle.failures and previous and previous.id == failure.id)
        had_gpus_alone = not (launch.shared_a_gpu or launch.assignment.shared)
        hopeless = {"never": True, "once": repeated, "if-holder": had_gpus_alone}
        return Retry.NEVER if hopeless.get(rule) else Retry.BOUNDED
