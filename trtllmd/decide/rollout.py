"""Takes a group of tied goals to their aim, forward or back.

The rules:
- A step that stops no server is taken at once.
- A step that stops one is taken only while every slot on trial has passed. Removals come last.
- Behind a front, the new copy starts beside the old one if a place is spare, or soon will be.
- Failing that, the old copy of a slot that keeps a standby sleeps until the new one has passed.
- A slot that holds a place that another is to get changes in the same step. One that passes on a
  model or an address changes later than its heir.
- One setback sends the whole group back. A setback on the way back leaves all as it is.
"""

from collections.abc import Collection, Iterable

from trtllmd.allocation.claims import Claim, ClaimFilter, Kind, promised
from trtllmd.common.graph import reachable
from trtllmd.decide import spare
from trtllmd.decide.standby import can_lend_gpus
from trtllmd.decide.steps import (
    CallOff,
    Decision,
    Excuse,
    Finish,
    GoBack,
    Prepare,
    Promote,
    Replace,
    Retarget,
    Setback,
    StartBeside,
    Step,
)
from trtllmd.decide.ties import leaving_pins, only_in, pins
from trtllmd.decide.trials import Trials
from trtllmd.decide.world import CopyView, Work, World
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import needs_proof, renamed_as
from trtllmd.slot.copy import Role
from trtllmd.slot.machine import RUNNING, Phase
from trtllmd.state.records import Batch, Goal


class Rollout:
    def __init__(
        self, goals: dict[str, Goal], world: World, trials: Trials, decision: Decision
    ) -> None:
        self._goals, self._world, self._trials, self._decision = goals, world, trials, decision
        self._goal_of = {slot: goal for goal in goals.values() for slot in goal.target}
        self._aim: Batch = {slot: goal.aim[slot] for slot, goal in self._goal_of.items()}
        self._on_trial = [
            slot
            for slot, goal in self._goal_of.items()
            if slot in goal.on_trial or world.candidate(slot)
        ]
        self._left = dict.fromkeys(filter(self._is_left, self._aim))
        self._pins = pins({slot: world.in_force.get(slot) for slot in self._left})

    def steps(self) -> list[Step]:
        if steps := self._after_setbacks() or self._for_candidates():
            return steps
        unfetched = [slot for slot in self._left if self._needs_pull(slot)]
        if (fetches := self._prepare(unfetched, Work.FETCH)) is not None:
            return fetches
        if any(map(self._is_about_to_serve, self._left)):
            return []
        if steps := self._off_strangers() or self._harmless():
            return steps
        if any(self._trials.is_pending(slot, self._goal_of[slot]) for slot in self._on_trial):
            return []
        if self._left:
            return self._next_replacement()
        return [Finish(tuple(self._goals))] if self._old_copies_had_time() else []

    def _is_left(self, slot: str) -> bool:
        """Says whether the slot has yet to be given its aim."""
        active, aim = self._world.active(slot), self._aim[slot]
        if active is None or aim is None:
            return active is not None or aim is not None
        return not active.fits_aim or active.blueprint != aim

    def _is_about_to_serve(self, slot: str) -> bool:
        """Says whether the slot sleeps only for its standby. It is changed once it serves again."""
        active = self._world.active(slot)
        return bool(active and active.stands_aside) and not self._world.candidate(slot)

    # Setbacks

    def _after_setbacks(self) -> list[Step]:
        if stopped := next(
            filter(None, map(self._trials.stopped_early, self._goals.values())), None
        ):
            return [self._give_up(stopped)]
        for slot in self._on_trial:
            if setback := self._trials.setback(slot, self._goal_of[slot]):
                if self._goal_of[slot].stage == "back" or self._has_way_back(slot):
                    return [self._give_up(setback)]
                active = self._world.active(slot)
                if not (active and active.proof.rejects_probe):
                    return [Excuse(setback)]
        return []

    def _give_up(self, setback: Setback) -> Step:
        if self._goal_of[setback.slot].stage == "back":
            return Finish(tuple(self._goals), setback)
        return GoBack(tuple(self._goals), setback)

    def _has_way_back(self, slot: str) -> bool:
        """Says whether going back would restore anything that has served."""
        own = self._goal_of[slot]
        changing = (name for name in (*own.on_trial, *self._left) if own.good.get(name))
        if self._world.candidate(slot) or (own.has_served and any(changing)):
            return True
        return any(
            goal.has_served and (None in goal.target.values() or only_in(goal.good, goal.target))
            for goal in self._goals.values()
        )

    # Copies that start beside the active one

    def _for_candidates(self) -> list[Step]:
        """Promotes a new copy that has passed, or calls off one that can't use its place."""
        for slot in self._left:
            if (copy := self._world.candidate(slot)) is None:
                continue
            gpus = copy.current.assignment.gpus
            has_lost_gpu = copy.phase not in RUNNING and any(map(self._world.pool.trouble, gpus))
            if has_lost_gpu or self._world.is_draining(copy):
                return [CallOff(slot, copy.lane, "its GPU can't be used", try_elsewhere=True)]
            if self._trials.is_blocked(copy):
                return [CallOff(slot, copy.lane, copy.lifecycle.reason, try_elsewhere=False)]
            if copy.is_serving and not copy.proof.is_pending:
                return [Promote(slot, copy.lane)]
        return []

    def _start_beside(self, slots: Iterable[str]) -> list[Step] | None:
        """Starts the new version of one of these slots on spare GPUs.

        Returns an empty list if a place will soon be spare, and None if none will.
        """
        world, aims = self._world, [aim for slot in slots if (aim := self._aim[slot])]
        if not (aims := [aim for aim in aims if self._is_worth_a_spare(aim)]):
            return None
        # Going back, each replica finds its old place free once the one after it has left.
        aim = next((a for a in aims if spare.is_free(world, a, self._blocks(a.name))), aims[0])
        if isinstance(placed := self._place(aim, self._blocks(aim.name)), Blueprint):
            return [StartBeside(placed, Role.NEW) if world.active(aim.name) else Retarget(placed)]
        passing = self._passing_copies()
        if passing and aim.name not in world.no_spare:
            blocks, moving = self._blocks(aim.name), {c.slot for c in passing if c.fits_aim}
            lanes = {(copy.slot, copy.lane) for copy in passing}

            def stays(claim: Claim) -> bool:
                if claim.kind in (Kind.TARGET, Kind.WAY_BACK):
                    is_passing = claim.kind is Kind.WAY_BACK or claim.slot in moving
                    return blocks(claim) and not is_passing
                return (claim.slot, claim.lane) not in lanes

            if isinstance(spare.place(world, aim, 0, stays, stays), Blueprint):
                self._decision.awaited |= {(c.slot, c.lane) for c in passing if c.role is Role.OLD}
                return []
        return None

    def _is_worth_a_spare(self, aim: Blueprint) -> bool:
        """Says whether a front would lose a server if this version were put in place directly."""
        if aim.name in self._world.no_spare:
            return False
        if active := self._world.active(aim.name):
            return active.is_serving and not active.fits_aim and bool(aim.settings.front)
        holders = filter(None, map(self._world.active, self._holders(aim.name)))
        return any(copy.is_serving and copy.current.settings.front for copy in holders)

    def _place(self, aim: Blueprint, blocks: ClaimFilter) -> Blueprint | str:
        # A slot that is added on demand needs only ports until it wakes.
        if aim.settings.on_demand and not self._world.active(aim.name):
            lane = aim.assignment.lane
            return spare.place(self._world, aim, lane, blocks, lambda one: one.kind is Kind.PLANNED)
        return spare.place_beside(self._world, aim, blocks)

    def _blocks(self, slot: str) -> ClaimFilter:
        """Returns a filter for the claims that keep the slot's new version from a place.

        The ways back of this group's slots do not, as each step frees as much as it takes.
        """

        def blocks(claim: Claim) -> bool:
            if claim.kind is Kind.WAY_BACK:
                return claim.slot not in self._aim
            return not (claim.kind is Kind.TARGET and claim.slot == slot)

        return blocks

    def _passing_copies(self) -> list[CopyView]:
        """Returns the copies, of this command's slots, that will leave a place free by themselves.

        Another command's are not waited for, since its new version may hang.
        """
        commands = {goal.command for goal in self._goals.values()}
        return [
            copy
            for goal in self._world.under_way.values()
            if goal.command in commands
            for slot in goal.target
            for copy in self._world.slots.get(slot, ())
            if copy.role in (Role.NEW, Role.OLD) and copy.phase not in (Phase.STUCK, Phase.STOPPED)
            if not copy.borrows_gpus
        ]

    # Replacements in place

    def _off_strangers(self) -> list[Step]:
        """Moves an aim whose place a slot outside the group has been given, or else gives up."""
        for slot in self._left:
            strangers = [name for name in self._holders(slot) if name not in self._left]
            if (aim := self._aim[slot]) and strangers:

                def blocks(claim: Claim, slot: str = slot) -> bool:
                    return claim.slot != slot and claim.kind in (Kind.PLANNED, Kind.TARGET)

                placed = spare.place(self._world, aim, aim.assignment.lane, blocks, blocks)
                if isinstance(placed, Blueprint):
                    return [Retarget(placed)]
                return [self._give_up(Setback(slot, f"{strangers[0]} has its GPUs or ports now"))]
        return []

    def _harmless(self) -> list[Step]:
        """Returns one step that changes all the slots whose change stops no server."""
        slots: dict[str, None] = {}
        for slot in self._left:
            # A slot that a failed change has added must not outlast a setback on the way back.
            is_due = self._aim[slot] or self._goal_of[slot].stage == "back"
            if slot not in slots and is_due and not self._takes_way_back(slot):
                step = self._with_holders(slot)
                if not (self._servers_in(step) or any(map(self._world.candidate, step))):
                    slots |= dict.fromkeys(step)
        return [self._replace(slots)] if slots else []

    def _next_replacement(self) -> list[Step]:
        """Takes the next slot to its aim: beside its server if possible, or else in place of it."""
        steps = [self._with_holders(slot) for slot in self._left if self._aim[slot]]
        steps.sort(key=self._cost)
        step = steps[0] if steps else list(self._left)
        if self._servers_in(step):
            if not self._balancers_caught_up():
                return []
            if (beside := self._start_beside(one[0] for one in steps)) is not None:
                return beside
            launches = [slot for slot in step if self._aim[slot] and not self._fits(slot)]
            if (checks := self._prepare(launches, Work.CHECK)) is not None:
                return checks
            if len(step) == 1 and (placed := self._on_borrowed_gpus(step[0])):
                return [StartBeside(placed, Role.NEW, borrows_gpus=True)]
        return [self._replace(step)]

    def _cost(self, step: list[str]) -> tuple[bool, int, bool]:
        return self._takes_way_back(step[0]), self._servers_in(step), self._gives_way_in(step[0])

    def _gives_way_in(self, slot: str) -> bool:
        """Says whether the slot has a model or an address that another one has yet to be given."""
        present = self._world.in_force
        given = only_in({slot: present.get(slot)}, {slot: self._aim[slot]})
        return any(
            given & only_in({other: self._aim[other]}, {other: present.get(other)})
            for other in (self._left if given else ())
        )

    def _on_borrowed_gpus(self, slot: str) -> Blueprint | None:
        world, aim, active = self._world, self._aim[slot], self._world.active(slot)
        if aim and active and self._is_worth_a_spare(aim) and can_lend_gpus(world, active, aim):
            placed = spare.place_on_own_gpus(world, aim)
            return placed if isinstance(placed, Blueprint) else None
        return None

    def _replace(self, slots: Collection[str]) -> Replace:
        """Returns the step that replaces these slots in place.

        If a set takes over the front of another, one of its slots is put on trial. It must serve
        before the other set's last server stops.
        """
        heirs = []
        for goal in self._goals.values():
            new = [slot for slot in goal.target if slot in slots and self._inherits_front(slot)]
            if new and goal.stage == "forward" and not goal.on_trial:
                heirs.append(max(new, key=self._readiness))
        return Replace(tuple(slots), tuple(heirs))

    def _inherits_front(self, slot: str) -> bool:
        goal = self._goal_of[slot]
        gained = only_in({slot: goal.target[slot]}, {slot: goal.good[slot]})
        return any(
            self._is_worth_keeping(name, slot)
            for name, giver in (self._goal_of.items() if gained else ())
            if gained & only_in({name: giver.good[name]}, {name: giver.target[name]})
        )

    def _is_worth_keeping(self, giver: str, heir: str) -> bool:
        """Says whether the giver serves, or has served with another version than its heir has.

        The heir then can't be left untested, as the way back is lost with the giver's name.
        """
        goal, active = self._goal_of[giver], self._world.active(giver)
        if any(copy.is_serving for copy in self._world.slots.get(giver, ())[:1]):
            return True
        old, new = goal.good[giver], self._aim[heir]
        if not (old and new and goal.has_served) or (active and active.is_stopped):
            return False
        return needs_proof(old, renamed_as(old, new))

    def _readiness(self, slot: str) -> tuple[bool, bool]:
        active = self._world.active(slot)
        return (active.is_serving, active.lifecycle.wanted) if active else (False, True)

    def _holders(self, slot: str) -> list[str]:
        """Returns the other slots whose place in the plan overlaps this one's aim."""
        aim = self._aim[slot]
        pinned = leaving_pins(aim, self._pins, self._aim) if aim else []
        return [*self._claimants(slot, Kind.PLANNED), *pinned]

    def _takes_way_back(self, slot: str) -> bool:
        """Says whether the slot's aim takes a place that another set needs if it has to go back."""
        own = self._goal_of[slot]
        givers = self._claimants(slot, Kind.WAY_BACK)
        return any(self._aim.get(name) and name not in own.target for name in givers)

    def _claimants(self, slot: str, kind: Kind) -> list[str]:
        """Returns the other slots whose claims of this kind are in the way of the slot's aim."""
        if (aim := self._aim[slot]) is None:
            return []
        place = promised(aim.assignment)

        def in_the_way(but: Collection[str]) -> list[str]:
            claims = self._world.claims.in_the_way(
                place, lambda one: one.kind is kind and one.slot != slot and one.slot not in but
            )
            return [claim.slot for claim in claims]

        # On a shared card, those that stay as they are may leave room enough.
        everyone = in_the_way(())
        return everyone if in_the_way(self._left) else [n for n in everyone if n in self._left]

    def _with_holders(self, slot: str) -> list[str]:
        """Returns the slot and all that must change with it, as they hold the places needed."""
        return reachable(slot, self._holders)

    def _fits(self, slot: str) -> bool:
        active = self._world.active(slot)
        return active is not None and active.fits_aim

    def _servers_in(self, step: Iterable[str]) -> int:
        """Returns how many serving copies the step would stop."""
        copies = filter(None, map(self._world.active, step))
        return sum(copy.is_serving and not copy.fits_aim for copy in copies)

    # What takes time

    def _needs_pull(self, slot: str) -> bool:
        aim, is_forward = self._aim[slot], self._goal_of[slot].stage == "forward"
        return bool(aim and aim.needs_pull and is_forward and not self._fits(slot))

    def _prepare(self, slots: list[str], work: Work) -> list[Step] | None:
        """Returns the steps that begin this work for the slots, or that give up if it has failed.

        Returns an empty list while the work goes on, and None once all of it has succeeded.
        """
        facts = {slot: self._world.facts.get((slot, work)) for slot in slots}
        for slot, fact in facts.items():
            if fact and fact.error:
                return [self._give_up(Setback(slot, fact.error, is_refusal=work is Work.FETCH))]
        if all(fact and fact.is_done for fact in facts.values()):
            return None
        return [Prepare(slot, work) for slot, fact in facts.items() if fact is None]

    def _balancers_caught_up(self) -> bool:
        """Says whether each replaced replica has served for drain_delay, for a balancer to see."""
        copies = filter(None, map(self._world.active, self._on_trial))
        seen = [c.lifecycle.since + c.current.settings.drain_delay for c in copies if c.is_serving]
        return self._decision.has_passed(max(seen, default=0), self._world.now)

    def _old_copies_had_time(self) -> bool:
        """Says whether each old copy has ended, or has had stop_timeout to finish its requests.

        An old copy may go on after that, but the change no longer waits for it.
        """
        return all(
            copy.is_serving
            and self._decision.has_passed(
                copy.role_since + copy.current.settings.stop_timeout, self._world.now
            )
            for slot in self._aim
            for copy in self._world.slots.get(slot, ())
            if copy.role in (Role.NEW, Role.OLD)
            and copy.has_group
            and copy.phase is not Phase.STUCK
        )
