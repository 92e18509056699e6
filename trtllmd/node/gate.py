"""Decides whether a launch can succeed. Failing here costs seconds; after a load, minutes.

It changes no slot: `admission` acts on its decisions.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

from trtllmd.allocation.claims import Claim, Claims, Kind, promised
from trtllmd.common.errors import ConfigError, Problem
from trtllmd.common.record import changed
from trtllmd.common.tasks import in_thread
from trtllmd.config.env_file import read_env_file
from trtllmd.groups.base import Backend
from trtllmd.node.card_queue import CardQueue
from trtllmd.node.gpus.users import GpuUsers
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.pulls import Pulls
from trtllmd.node.slots import Slots
from trtllmd.node.start_queue import StartQueue
from trtllmd.plan.blueprint import Blueprint, Survey
from trtllmd.plan.build import replan, resurvey
from trtllmd.plan.unloadable import why_unloadable
from trtllmd.slot.copy import Copy, Role
from trtllmd.slot.machine import CHANGES_MEMORY, Blocked, Phase, WaitsFor
from trtllmd.state.live_config import LiveConfig

CHECK_TIMEOUT = 60.0  # In a change, the disk and the host have so long to answer.
_INVENTORY_MAX_AGE = 15.0


@dataclass(frozen=True)
class Inspection:
    """What the disk and the host showed for one blueprint."""

    blueprint: Blueprint
    survey: Survey
    obstacle: str | None
    saw_host: bool  # It is False if the inspection ended before it came to the host.
    env_file_values: dict[str, str] | None = None  # These are from a file that was unread so far.


class Go:
    """Launch now."""


class Inspect:
    """Ask again, with a fresh inspection."""


@dataclass(frozen=True)
class Move:
    """Put this blueprint in force, and ask again."""

    blueprint: Blueprint


Ruling = Go | Inspect | Move | Blocked


class Gate:
    def __init__(
        self,
        plan: PlanInForce,
        slots: Slots,
        claims: Claims,
        queue: StartQueue,
        cards: CardQueue,
        gpus: GpuWatch,
        gpu_users: GpuUsers,
        backend: Backend,
        pulls: Pulls,
        config: LiveConfig,
    ) -> None:
        self._plan, self._slots, self._claims, self._queue = plan, slots, claims, queue
        self._cards = cards
        self._gpus, self._gpu_users, self._backend = gpus, gpu_users, backend
        self._pulls, self._config = pulls, config

    def rule(self, copy: Copy, seen: Inspection | None) -> Ruling:
        """Decides the copy's next step. It never awaits, so two slots never get the same GPUs."""
        blueprint = copy.blueprint
        if conflict := self.conflict(copy):
            return conflict
        if seen is None or seen.blueprint is not blueprint:
            return Inspect()
        if (values := seen.env_file_values) is not None:
            settings = changed(blueprint.settings, env_file_values=values, env_file_is_unread=False)
            return Move(changed(blueprint, settings=settings))
        misplaced = self._gpus.trouble(blueprint.assignment)
        if misplaced or seen.survey != blueprint.survey:
            placed: Blueprint | str = misplaced or changed(blueprint, survey=seen.survey)
            if copy.role is Role.ACTIVE:  # A further copy stays where it was put.
                placed = self._place_again(changed(blueprint, survey=seen.survey))
            if isinstance(placed, str):
                return Blocked(placed)
            if placed != blueprint:
                return Move(placed)
        if copy.role is Role.ACTIVE and (better := self._better_place(blueprint)):
            return Move(better)
        if reason := blueprint.assignment.unplaced or seen.obstacle or misplaced:
            return Blocked(reason)
        if blueprint.needs_pull:
            return self._pulls.obstacle(blueprint)
        if copy.awaits_clean_ports and (port := self._backend.lingering_port(blueprint)):
            reason = f"this server can't bind port {port} until its closed connections have expired"
            return Blocked(reason, WaitsFor.TIME)
        return Go() if seen.saw_host else Inspect()

    def holder_in_the_way(self, copy: Copy) -> Copy | None:
        active = self._slots[copy.name].active if copy.borrows_gpus else None
        # A borrower waits for its own slot's copy, as free room on a shared card may be another's.
        if active and active.held and active.held.gpus:
            return active
        held = self._claims.in_the_way(copy.blueprint.assignment, lambda one: one.kind is Kind.HELD)
        copies = (self._slots[one.slot].copy_in(one.lane) for one in held)
        # Of several, this is the one that is likely to leave first.
        return min(
            copies, key=lambda one: (one.phase not in CHANGES_MEMORY, one.keeps_gpus), default=None
        )

    def conflict(self, copy: Copy) -> Blocked | None:
        """Returns why another copy must go first, if one must."""
        if (holder := self.holder_in_the_way(copy)) is None:
            return self._cards.obstacle(copy) or self._queue.obstacle(copy)
        thing = copy.blueprint.assignment.clash(holder.current.assignment) or "its GPU memory"
        makes_room = not holder.keeps_gpus or (copy.borrows_gpus and holder.name == copy.name)
        waits_for = (
            WaitsFor.TIME if makes_room and holder.phase is not Phase.STUCK else WaitsFor.HOST
        )
        if holder.phase in (Phase.DRAINING, Phase.KILLING, Phase.SUSPENDING):
            waits_for = WaitsFor.TURN
        return Blocked(f"{holder.name} has not yet released {thing}", waits_for)

    async def survey(self, blueprint: Blueprint) -> tuple[Survey, str | None]:
        """Looks at the disk again, which a dead mount can hang. Also returns what is wrong."""
        survey, problems = await in_thread(resurvey, blueprint, self._config.node, os.environ)
        # Files that can't be read say nothing of the model's size.
        return survey if survey.complete else blueprint.survey, _first_refusal(problems)

    async def inspect(self, copy: Copy) -> Inspection:
        blueprint, assignment = copy.blueprint, copy.blueprint.assignment
        if (path := blueprint.settings.env_file) and blueprint.settings.env_file_is_unread:
            try:
                values = await in_thread(read_env_file, path)
            except ConfigError as error:
                return Inspection(blueprint, blueprint.survey, str(error).rstrip("."), False)
            return Inspection(blueprint, blueprint.survey, None, False, values)
        survey, refusal = await self.survey(blueprint)
        # `uncordon` reads the inventory itself, so a copy that waits for that need not.
        is_cordoned = any(gpu.card in self._gpus.cordons for gpu in assignment.gpus)
        if self._gpus.trouble(assignment) and not (is_cordoned and copy.phase is Phase.WAITING):
            await self._gpus.refresh(older_than=_INVENTORY_MAX_AGE)
        if refusal or survey != blueprint.survey or self._gpus.trouble(assignment):
            return Inspection(blueprint, survey, refusal, saw_host=False)
        return Inspection(blueprint, survey, await self.obstacle(copy), saw_host=True)

    async def obstacle(self, copy: Copy) -> str | None:
        """Returns what the host lacks for the copy's next launch, or who is on its GPUs."""
        blueprint, settle = copy.blueprint, copy.phase is not Phase.WAITING
        return (
            self._gpus.trouble(blueprint.assignment)
            or await self._backend.preflight(blueprint)
            or await self._gpu_users.obstacle(blueprint.assignment, settle=settle)
        )

    async def future_obstacle(self, blueprint: Blueprint, *, may_move: bool = False) -> str | None:
        """Returns the obstacle that a launch would meet once those in its way were gone.

        If it `may_move`, a stranger on its GPUs is none as long as others are free.
        """
        assignment = blueprint.assignment
        freed = [
            launch
            for launch in self._slots.launches()
            if launch.name == blueprint.name or assignment.clash(launch.assignment)
        ]
        if lacks := await self._backend.preflight(blueprint, [launch.spec for launch in freed]):
            return lacks
        in_use = await self._gpu_users.future_obstacle(assignment, freed)
        return None if in_use and may_move and self._better_place(blueprint) else in_use

    def lack_of_gpus(self, blueprint: Blueprint) -> str:
        """Returns why a launch could use neither its own GPUs nor any others, or nothing."""
        if not self._gpus.trouble(blueprint.assignment):
            return ""
        placed = self._place_again(blueprint)
        return placed if isinstance(placed, str) else placed.assignment.unplaced

    async def restart_obstacle(self, blueprint: Blueprint) -> str | None:
        """Returns why a running slot could not launch again, for lack of files, GPUs or ports."""
        return (
            self.lack_of_gpus(blueprint)
            or await self.lack_of_files(blueprint)
            or await self.future_obstacle(blueprint, may_move=True)
        )

    async def lack_of_files(self, blueprint: Blueprint) -> str | None:
        """Returns why a launch would fail on any GPU, for its model, program or image."""
        survey, refusal = await self.survey(blueprint)
        if not refusal and (pin := survey.facts.hub) and not pin.is_whole:
            way_out = f"`hf download {pin.wanted.repo} --revision {pin.commit}` fetches it"
            return f"its commit is no longer in {pin.wanted.cache}; {way_out}"
        return refusal or await self.model_obstacle(blueprint)

    async def model_obstacle(self, blueprint: Blueprint) -> str | None:
        slot = self._slots.get(blueprint.name)
        running = slot.launch.record.blueprint if slot and slot.launch else None
        return await in_thread(why_unloadable, blueprint, running, self._config.node)

    async def port_obstacle(self, address: str, port: int) -> str | None:
        """Says why nothing can listen there, or returns None. Port 0 asks only about the host."""
        return await in_thread(self._backend.port_obstacle, address, port)

    def _better_place(self, old: Blueprint) -> Blueprint | None:
        """Finds free GPUs for a slot whose own have a stranger on them, or are a pinned sleeper's.

        A sleeper that is only suspended there can wake elsewhere, so it drives no slot off its own
        GPUs, though `decide.spare` keeps a further copy away from it. An on-demand slot needs none
        of this, as it chooses its GPUs each time that it wakes.
        """
        place = old.assignment
        if place.on_demand or old.settings.has_pinned_gpus:
            return None
        sleepers = (self._slots[name].blueprint for name in self._slots.on_demand)
        pinned = (one.assignment for one in sleepers if one.settings.has_pinned_gpus)
        shunned = self._gpu_users.occupied | self._claims.needed_by(pinned, old.name, place)
        if place.gpu_ids & shunned:
            in_use = self._claims.too_full(place, lambda claim: claim.slot != old.name)
            new = self._place_again(old, shunned.union(in_use))
        elif place.shared:  # It joins the others if a slot lacks room.
            new = self._place_again(old)
        else:
            return None
        if isinstance(new, str) or new.assignment.unplaced:
            return None
        moved_to = new.assignment.gpu_ids - place.gpu_ids
        return new if moved_to and not moved_to & shunned else None

    def _place_again(self, old: Blueprint, taken: Iterable[str] = ()) -> Blueprint | str:
        """Returns a new assignment for this slot and no other, or why it can't have one."""
        name, blueprints = old.name, self._plan.blueprints | {old.name: old}
        previous = {other: one.assignment for other, one in blueprints.items()}
        context = self._plan.context(relocate={name})
        cordoned = dict.fromkeys(taken, "in use") | {**context.cordoned}
        context = replace(context, previous=previous, cordoned=cordoned)
        plan = replan(blueprints, self._config.node, context)
        new = plan.blueprints.get(name)
        refusal = _first_refusal(problem for problem in plan.problems if problem.slot == name)
        if new is None or (refusal and not new.assignment.unplaced):
            return refusal or "it can't be placed; run `trtllmd check`"

        def is_promise(claim: Claim) -> bool:
            """Says whether a change under way keeps this claim from the slot.

            A new copy does give way to a slot that has no server, and its change goes back.
            """
            slot = self._slots.get(claim.slot)
            gives_way = slot and any(copy.role is Role.NEW for copy in slot.copies)
            is_firm = claim.kind in (Kind.TARGET, Kind.WAY_BACK, Kind.BESIDE) and not gives_way
            return is_firm and claim.slot != name and not old.assignment.clash(claim.assignment)

        def counts(claim: Claim) -> bool:
            return is_promise(claim) or (claim.kind is Kind.PLANNED and claim.slot != name)

        if promises := [
            *filter(is_promise, self._claims.in_the_way(promised(new.assignment), counts))
        ]:
            return f"the spare GPUs are promised to {promises[0].slot} by a change under way"
        return new


def _first_refusal(problems: Iterable[Problem]) -> str | None:
    for problem in problems:
        if problem.refuses:
            return (str(problem) if problem.file else problem.message).rstrip(".")
    return None
