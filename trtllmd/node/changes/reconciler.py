"""Asks `decide` whenever something has changed, and takes its steps. It never awaits."""

import asyncio
import math
import time
from dataclasses import replace

from trtllmd.common.record import changed
from trtllmd.decide import steps
from trtllmd.decide.decide import decide
from trtllmd.decide.goals import only_edits_checks, sits_out
from trtllmd.decide.steps import Decision, Setback, Step
from trtllmd.decide.world import World
from trtllmd.node.changes.goals import Goals
from trtllmd.node.changes.outcomes import Outcomes
from trtllmd.node.changes.preparations import Preparations
from trtllmd.node.changes.snapshot import Snapshots
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.sleep.traffic import Traffic
from trtllmd.node.slots import Slots
from trtllmd.plan.build import replan
from trtllmd.slot import machine
from trtllmd.slot.copy import Role
from trtllmd.slot.machine import PREPARING
from trtllmd.state.internal_errors import InternalErrors
from trtllmd.state.records import Goal

# A round takes at least one step, and a slot needs only a few before it has to wait.
_ROUNDS_PER_SLOT = 20
# On a very large node, decisions get at most a third of the daemon's time.
_REST_PER_SECOND_SPENT, _LONG_DECISION = 2.0, 0.02


class Reconciler:
    def __init__(
        self,
        plan: PlanInForce,
        slots: Slots,
        gpus: GpuWatch,
        snapshots: Snapshots,
        goals: Goals,
        outcomes: Outcomes,
        preparations: Preparations,
        traffic: Traffic,
        errors: InternalErrors,
    ) -> None:
        self._plan, self._slots, self._gpus, self._snapshots = plan, slots, gpus, snapshots
        self._goals, self._outcomes, self._preparations = goals, outcomes, preparations
        self._traffic, self._errors = traffic, errors
        self._no_spare: set[str] = set()
        self.failed_drains: dict[str, Setback] = {}  # By card, this ended its last failed drain.
        self._soon: asyncio.Handle | None = None
        self._timer: asyncio.Handle | None = None
        self._rests_until, self._is_closed = 0.0, False

    def world(self) -> World:
        self._preparations.drop_stale()
        self._no_spare = set(filter(self._is_changing, self._no_spare))
        return self._snapshots.take(self._preparations.facts, self._no_spare)

    def run_soon(self, *_: object) -> None:
        if self._soon is None and not self._is_closed:
            loop, rest = asyncio.get_running_loop(), self._rests_until - time.monotonic()
            self._soon = loop.call_later(rest, self.run) if rest > 0 else loop.call_soon(self.run)

    def run(self) -> None:
        self._cancel_timers()
        if self._is_closed or self._slots.closing or self._is_at_rest():
            return
        began = time.monotonic()
        try:
            decision = self._take_all_steps()
        except Exception as error:
            self._after_bug(error)
            return
        self._cancel_timers()  # The last decision has already seen what the steps changed.
        self._traffic.follow(decision)
        now = time.monotonic()
        if now - began > _LONG_DECISION:
            self._rests_until = now + (now - began) * _REST_PER_SECOND_SPENT
        if decision.due < math.inf:
            self._timer = asyncio.get_running_loop().call_later(
                max(decision.due - now, 0.001), self.run_soon
            )

    def close(self) -> None:
        self._is_closed = True
        self._cancel_timers()

    def _cancel_timers(self) -> None:
        for handle in filter(None, (self._soon, self._timer)):
            handle.cancel()
        self._soon = self._timer = None

    def _is_at_rest(self) -> bool:
        """Says whether the node has no change, on-demand slot, standby or drain to decide about."""
        is_changing = self._plan.goals or self._gpus.draining
        return not (is_changing or self._slots.with_standby or self._traffic.is_needed)

    def _is_changing(self, slot: str) -> bool:
        """Says whether the slot has a goal, or a card that it must leave."""
        copies = (copy for card in self._gpus.draining for copy in self._slots.on_card(card))
        return slot in self._plan.set_of or any(copy.name == slot for copy in copies)

    def _take_all_steps(self) -> Decision:
        for rounds in range(
            _ROUNDS_PER_SLOT * (len(self._plan.wanted()) + len(self._plan.set_of) + 1)
        ):
            self._traffic.observe()
            world = self.world()
            decision = decide(world)
            for step in decision.steps:
                self._take(step, world)
            if not decision.steps:
                if rounds:
                    self._slots.settle()
                    self._plan.commit()
                return decision
        raise RuntimeError(f"these steps change nothing: {decision.steps[:3]}")

    def _after_bug(self, error: Exception) -> None:
        """Fails the commands that watch, and turns the goals round, lest the bug repeat."""
        plan = self._plan
        cause = "of an internal error; the daemon's log has the details for a bug report"
        self._outcomes.interrupt(list(plan.goals), f"the change was given up because {cause}.")
        self._errors.report(error, fatal=not plan.goals)
        forward = [name for name, goal in plan.goals.items() if goal.stage == "forward"]
        for name in plan.goals.keys() - forward:
            plan.set_goal(name, None)
        self._goals.go_back(self.world(), forward, "the daemon met an internal error", holds=False)
        plan.commit()
        if not self._errors.needs_new_daemon.is_set():
            self.run_soon()

    def _take(self, step: Step, world: World) -> None:
        slots, plan = self._slots, self._plan
        match step:
            case steps.Prepare(slot, work):
                self._preparations.begin(slot, work, self.run_soon)
            case steps.Retarget(blueprint):
                plan.set_aim(blueprint)
            case steps.StartBeside(blueprint, role, borrows_gpus):
                if role is Role.NEW:
                    plan.set_aim(blueprint)
                    self._put_on_trial(blueprint.name)
                slots[blueprint.name].add_copy(blueprint, role, borrows_gpus=borrows_gpus)
            case steps.Replace(names, heirs):
                for name in names:
                    self._replace(name, name in heirs, world)
            case steps.Promote():
                self._promote(step, world)
            case steps.Retire(slot, lane, reason):
                slots[slot].copy_in(lane).feed(machine.StopAsked(reason))
            case steps.CallOff():
                self._call_off(step, world)
            case steps.Restart(slot, reason):
                self._no_spare.discard(slot)
                slots[slot].restart(reason)
            case steps.GiveUpDrain(setback):
                self._give_up_drain(setback)
            case steps.Forget(slot):
                slots.forget(slot)
            case steps.Sleep():
                self._traffic.put_to_sleep(step)
            case steps.Wake(blueprint, is_test):
                slots.move(slots[blueprint.name].active, blueprint)
                self._traffic.wake(slots[blueprint.name], is_test=is_test)
            case steps.Suspend(slot, lane, reason, begins_attempt):
                if begins_attempt:
                    slots[slot].attempts.note_begun()
                slots[slot].copy_in(lane).feed(machine.SuspendAsked(reason))
            case steps.Resume(slot):
                slots[slot].active.feed(machine.WakeAsked("it is waking"))
            case steps.GiveUpStandby(slot, reason):
                slots[slot].give_up_standby(reason)
            case steps.GoBack(sets, setback):
                self._outcomes.note_setback(setback)
                cause = _cause(setback, world.goals[world.set_of[setback.slot]])
                self._goals.go_back(world, sets, cause, holds=setback.blames_version)
            case steps.Excuse(setback):
                if slots[setback.slot].lifecycle.needs_operator:
                    setback = replace(
                        setback, reason=f"{setback.reason}; it starts by itself once that clears"
                    )
                self._outcomes.note_setback(setback)
                name = plan.set_of[setback.slot]
                self._goals.hold_again([name])
                on_trial = tuple(slot for slot in plan.goals[name].on_trial if slot != setback.slot)
                plan.set_goal(name, changed(plan.goals[name], on_trial=on_trial))
            case steps.Finish(sets, setback):
                self._no_spare.difference_update(*(plan.goals[name].target for name in sets))
                self._goals.finish(sets, setback)

    def _replace(self, name: str, is_heir: bool, world: World) -> None:
        """Puts one slot's aim in force in place, and puts the slot on trial if it restarts."""
        plan, slot, goal = self._plan, self._slots.get(name), self._plan.goal_of(name)
        assert goal
        active, aim = world.active(name), goal.aim[name]
        reason = "its change is being undone" if goal.stage == "back" else "its config changed"
        if slot and aim:
            aim = aim.in_lane(slot.active.lane, world.node, world.context.node_id)
            plan.set_aim(aim)
        self._slots.put(name, aim, reason)
        if aim is None:
            return
        slot, restarts = self._slots[name], not (active and active.fits_aim)
        if name in goal.forced and slot.wanted and slot.phase not in PREPARING:
            slot.restart("a rollout reached it")
        if restarts and goal.stage == "back" and slot.lifecycle.finished:
            slot.start(reason)  # Only the new version exited with 0, so the old one must run.
        if is_heir or (restarts and slot.lifecycle.is_awake and not sits_out(world, goal, name)):
            self._put_on_trial(name)
        if restarts:
            self._note_replaced(
                name, "it was replaced in place" if active and active.is_serving else ""
            )

    def _promote(self, step: steps.Promote, world: World) -> None:
        name, lane, slot = step.slot, step.lane, self._slots[step.slot]
        copy, old = slot.copy_in(lane), slot.blueprint
        if copy.role in (Role.MOVING, Role.STANDBY):
            new = old.in_place_of(copy.blueprint)
            self._plan.follow_move(old, new)
            self._no_spare.discard(name)
        else:
            aim = self._plan.aim_of(name)
            assert aim
            new = aim.in_lane(lane, world.node, world.context.node_id)
            self._plan.set_aim(new)
            self._put_on_trial(name)
            how = "the new server started before the old one stopped"
            self._note_replaced(name, "it was replaced in place" if copy.borrows_gpus else how)
        slot.promote(copy, keeps_old=step.keeps_old)
        self._slots.put(name, new, "its config changed")

    def _call_off(self, step: steps.CallOff, world: World) -> None:
        slot = self._slots[step.slot]
        copy = slot.copy_in(step.lane)
        if not step.try_elsewhere:
            self._no_spare.add(step.slot)
        if copy.role is not Role.MOVING:  # The aim must not stay in a place that is of no use.
            previous = {**world.context.previous, step.slot: slot.blueprint.assignment}
            context = replace(world.context, previous=previous, relocate={step.slot})
            if aim := replan(self._plan.wanted(), world.node, context).blueprints.get(step.slot):
                self._plan.set_aim(aim)
        copy.feed(machine.StopAsked(step.reason))

    def _give_up_drain(self, setback: Setback) -> None:
        cards = {gpu.card for gpu in self._slots[setback.slot].current.assignment.gpus}
        for card in cards & self._gpus.draining:
            self._gpus.set_cordon(card, changed(self._gpus.cordons[card], drains=False))
            self.failed_drains[card] = setback
        self._slots.note_change(None)

    def _put_on_trial(self, slot: str) -> None:
        name = self._plan.set_of[slot]
        goal = self._plan.goals[name]
        if slot not in goal.on_trial:
            self._plan.set_goal(name, changed(goal, on_trial=(*goal.on_trial, slot)))

    def _note_replaced(self, slot: str, effect: str) -> None:
        name = self._plan.set_of[slot]
        goal = self._plan.goals[name]
        self._no_spare.discard(slot)
        if slot in goal.forced:
            forced = tuple(other for other in goal.forced if other != slot)
            self._plan.set_goal(name, changed(goal, forced=forced))
        if effect and goal.stage == "forward":
            self._outcomes.note_effect(slot, effect)


def _cause(setback: Setback, goal: Goal) -> str:
    if not (setback.failure and setback.failure.phase == "serving"):
        what = "did not come up"
    elif goal.stage == "untested" and only_edits_checks(goal):
        what = "failed before its edited probe or start_timeout was proved"
    else:
        what = "failed on the new version"
    return f"{setback.slot} {what}: {setback.reason}"
