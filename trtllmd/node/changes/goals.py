"""Stores a goal as it begins, turns back and ends, with the drift and history that follow."""

from collections.abc import Collection, Iterable, Sequence

from trtllmd.common.record import changed
from trtllmd.decide import goals, held_out
from trtllmd.decide.proposal import Draft, Proposal
from trtllmd.decide.steps import Setback
from trtllmd.decide.ties import ways_in
from trtllmd.decide.world import World
from trtllmd.node.changes.outcomes import Outcomes
from trtllmd.node.changes.versions import Author, Versions
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.slots import Slots
from trtllmd.plan.diff import is_same_version
from trtllmd.slot.copy import Role
from trtllmd.state.eventlog import EventLog
from trtllmd.state.records import Goal


class Goals:
    def __init__(
        self,
        plan: PlanInForce,
        slots: Slots,
        versions: Versions,
        outcomes: Outcomes,
        events: EventLog,
    ) -> None:
        self._plan, self._slots, self._versions = plan, slots, versions
        self._outcomes, self._events = outcomes, events

    def want(self, world: World, draft: Draft, proposal: Proposal, author: Author) -> list[str]:
        """Writes a goal for each replica set that the proposal changes, and returns their names."""
        plan, written = self._plan, []
        command = max((goal.command for goal in plan.goals.values()), default=0) + 1
        lifted = [
            held
            for held in (world.held_out if draft.on_disk else ())
            if held.is_rollback and held not in proposal.held_out
            if not held_out.is_in(held, draft.blueprints, world.context.node_id)
        ]
        for name, target in goals.targets_of(world, proposal).items():
            old, forced = plan.goals.get(name), [slot for slot in target if slot in proposal.forced]
            if old and not forced and not goals.differing(old.aim, target):
                for moved in filter(None, target.values()):
                    plan.set_aim(moved)
                continue
            for slot in filter(None, map(self._slots.get, target)):
                self._versions.note(slot)  # It may have passed a probe since it was last noted.
            goal = goals.new_goal(world, name, target, self._versions.has_served)
            if old and goals.is_met(world, old):
                self.finish([name], None)
                goal = changed(goal, good=goal.good | old.target)
            drift = {slot: plan.drift[slot] for slot in target if slot in plan.drift}
            goal = changed(goal, forced=tuple({*goal.forced, *forced}), command=command)
            inherited = old.lifted if old and not goals.is_met(world, old) else ()
            goal = changed(goal, how=author.how, uid=author.uid, lifted=(*inherited, *lifted))
            self._replace(name, goal if draft.on_disk else changed(goal, earlier_drift=drift))
            written.append(name)
        return written

    def _replace(self, name: str, goal: Goal) -> None:
        plan, old = self._plan, self._plan.goals.get(name)
        dropped = goals.differing(old.target, goal.target, versions_only=True) if old else []
        if old and (dropped or old.stage != "forward"):
            self._outcomes.interrupt([name], f"a later {goal.how} ended the change of {name}.")
        for other in {plan.set_of[slot] for slot in goal.target if slot in plan.set_of} - {name}:
            plan.set_goal(other, goals.without(plan.goals[other], goal.target))
        plan.set_goal(name, goal)
        for slot in dropped if old and old.stage == "forward" else ():
            self._outcomes.note_effect(slot, "its earlier change has ended")
        for copy in self._slots.copies():
            aim = goal.target.get(copy.name)
            if aim and copy.role is Role.NEW and is_same_version(copy.blueprint, aim):
                copy.replace(aim.in_place_of(copy.blueprint), "its config changed")

    def abort(self, world: World, names: Sequence[str], cause: str) -> None:
        """Turns these sets' goals round for an operator."""
        self.go_back(world, names, cause, holds=True, by_operator=True)

    def go_back(
        self,
        world: World,
        names: Collection[str],
        cause: str,
        *,
        holds: bool,
        by_operator: bool = False,
    ) -> None:
        """Turns these sets' goals round. With `holds`, their version on disk is also held out."""
        plan, node_id = self._plan, world.context.node_id
        is_rollback = by_operator and held_out.is_of_version_alone(
            {name: world.goals[name] for name in names}, node_id
        )
        if names := [name for name in names if plan.goals[name].stage != "back"]:
            self._events.add("daemon", f"rolling back: {cause}", warning=True)
        self.hold_again(names)
        on_disk = [name for name in names if plan.goals[name].earlier_drift is None]
        reason = f"rolled back, as {cause}"
        if is_rollback and on_disk:
            kept = filter(None, plan.goals[on_disk[0]].good.values())
            held = held_out.rolled_back(on_disk[0], world.wanted.values(), kept, reason, node_id)
        else:
            failed = {name: plan.goals[name] for name in on_disk}
            held = held_out.failed(failed, world.wanted.values(), reason, node_id)
        if holds and on_disk:
            plan.hold_out([*plan.held_out, changed(held, by_operator=by_operator)])
        in_file = [name for name in on_disk if any(plan.goals[name].target.values())]
        for name in names:
            goal = plan.goals[name]
            if goal.earlier_drift is None:
                why = held_out.drift_of(held, name, in_file) if holds else held.reason
                for slot in goals.differing(goal.good, goal.target):
                    advice = held_out.env_file_advice(goal.good[slot], goal.target[slot])
                    plan.add_drift({slot: why + advice})
            else:
                plan.clear_drift(goal.target)
                plan.add_drift(goal.earlier_drift)
            plan.set_goal(name, goals.turned_back(world, goal, cause))

    def hold_again(self, names: Iterable[str]) -> None:
        """Brings back the rollbacks that the failed commands of these sets had ended."""
        for held in (one for name in names for one in self._plan.goals[name].lifted):
            if held not in self._plan.held_out:
                self._plan.hold_out([held, *self._plan.held_out])

    def finish(self, names: Collection[str], setback: Setback | None) -> None:
        ended = {name: self._plan.goals[name] for name in names}
        self._outcomes.finish(names, setback)
        for name, goal in ended.items():
            self._plan.set_goal(name, goals.untested(goal) if goal.stage == "forward" else None)
            is_removed = goal.stage == "forward" and not any(goal.target.values())
            for heir, taker in ended.items() if is_removed else ():
                if ways_in(goal.good) & ways_in(taker.target):
                    self._versions.rename(name, heir)
        for goal in ended.values():
            for slot in filter(None, map(self._slots.get, goal.target)):
                self._versions.note(slot, Author(goal.how, goal.uid))
                if goal.stage == "forward" and slot.name in goal.on_trial:
                    slot.history.end_outage()
        self._versions.keep_only(self._plan.set_names())
