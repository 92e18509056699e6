"""Puts on-demand slots to sleep and wakes them, as `take_turns` says.

A slot that must make room is first closed to new requests, and sleeps once it has none. It opens
again if its own requests have waited too long for that.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from trtllmd.allocation.claims import Claim, Kind, memory_of
from trtllmd.allocation.topology import best_set
from trtllmd.allocation.turns import Card, Cause, Contender, Turns, Wait, take_turns
from trtllmd.common.record import changed
from trtllmd.decide.goals import only_edits_checks
from trtllmd.decide.steps import Decision, Restart, Retire, Sleep, Step, Wake
from trtllmd.decide.world import CopyView, World
from trtllmd.plan.build import replan
from trtllmd.slot.copy import Role
from trtllmd.slot.machine import ASLEEP, CHANGES_MEMORY, PREPARING, RUNNING, Phase

_CAN_SLEEP = (*RUNNING, *PREPARING, Phase.BACKOFF)
# A client may be between two requests, or about to try again after it has given up on a load.
_LONGEST_PAUSE = 10.0


class Schedule:
    def __init__(self, world: World, waiters: dict[tuple[str, int], str]) -> None:
        """`waiters` maps copies, by slot and lane, to the always-on slots that they hold up."""
        self._world, self._waiters = world, waiters
        on_demand = (copy for copy in world.actives() if copy.blueprint.settings.on_demand)
        self._slots = {copy.slot: copy for copy in on_demand if copy.slot in world.demands}
        tried = (s for g in world.goals.values() if g.stage == "forward" for s in g.on_trial)
        # These must stay awake until they have passed, or their change would end with no proof.
        self._on_trial = {
            slot
            for slot in tried
            if slot in self._slots
            and not (self._slots[slot].fits_aim and self._slots[slot].proof.has_passed)
        }
        # These wake for a test. A new probe or timeout is not worth a load, and awaits a request.
        self._untested = {
            slot
            for goal in world.goals.values()
            if not (goal.is_under_way or only_edits_checks(goal))
            for slot in goal.target
        }
        self._others = dict(self._other_copies()) if self._slots else {}
        self._turns = self._take_turns() if self._slots else Turns()

    def obstacles(self) -> dict[str, str]:
        """Returns why a slot on trial can't have a GPU, or must give one up to a request."""
        found, world = {}, self._world
        for name, wait in self._turns.waits.items():
            if wait.cause is Cause.NO_GPU and name in self._on_trial:
                found[name] = f"it can't wake without {wait}"
            if wait.cause is Cause.STAYING and world.now >= self._halfway(name):
                for other in wait.others:
                    copy = self._others.get(other) or self._slots[other]
                    is_unasked = other in self._on_trial and not world.demands[other].waiting
                    if copy.role is Role.NEW or is_unasked:
                        found[copy.slot] = f"it was not ready in time, and {name} needed its GPU"
        return found

    def steps(self, decision: Decision) -> list[Step]:
        if cordoned := self._asleep_on_cordoned_card():
            return [Restart(cordoned, "it was stopped in its sleep, as its GPU is cordoned")]
        if crowded := self._crowded_out():
            return [Sleep(crowded, "another slot has its GPUs", wakes_again=True)]
        for name, copy in self._slots.items():
            is_blocked = copy.phase is Phase.WAITING and not copy.has_group
            if is_blocked and copy.blueprint.assignment.gpu_ids & self._shunned_by(copy):
                return [Sleep(name, "another process is on its GPUs", wakes_again=True)]
        steps: list[Step | None] = []
        for name, copy in self._slots.items():
            if reason := self._reason_to_sleep(copy):
                steps.append(self._put_to_sleep(copy, reason, decision))
            elif name in self._turns.wake:
                steps.append(self._wake(copy, self._turns.wake[name]))
        for name, reason in self._turns.sleep.items():
            if (old := self._others.get(name)) and not old.is_stopped:
                decision.awaited.add((old.slot, old.lane))
                askers = (n for n, wait in self._turns.waits.items() if name in wait.others)
                if any(self._world.now >= self._halfway(asker) for asker in askers):
                    steps.append(Retire(old.slot, old.lane, reason))
        decision.waits = {name: self._explained(name, w) for name, w in self._turns.waits.items()}
        for moment in self._moments():
            decision.has_passed(moment, self._world.now)
        # On a shared card, the next step must see what this one has begun.
        is_shared = any(copy.blueprint.assignment.shared for copy in self._slots.values())
        return [step for step in steps if step][: 1 if is_shared else None]

    def _halfway(self, name: str) -> float:
        """Returns when the oldest request for this sleeper has used half of its front's hold.

        From then on, an old copy or an unproven version no longer keeps its GPUs from that request.
        """
        front, demand = self._slots[name].blueprint.settings.front, self._world.demands[name]
        return (demand.asked_since or self._world.now) + front.hold / 2 if front else math.inf

    def _moments(self) -> Iterator[float]:
        """Yields the times at which a slot may have to sleep, or a request may get further."""
        yield from map(self._halfway, self._turns.waits)
        for name, copy in self._slots.items():
            settings, demand = copy.blueprint.settings, self._world.demands[name]
            if copy.lifecycle.is_awake and settings.front and settings.on_demand:
                yield self._stays_until(copy)
                yield demand.opens_at(settings.front)
                if not demand.is_busy:
                    yield demand.last_active + settings.on_demand.idle

    def _asleep_on_cordoned_card(self) -> str | None:
        """Returns a sleeper that has left memory on a cordoned card, and so blocks its reset."""
        for name, copy in self._slots.items():
            gpus = copy.current.assignment.gpus if copy.phase is Phase.SUSPENDED else ()
            if any(copy.left.get(g.uuid) and g.card in self._world.context.cordoned for g in gpus):
                return name
        return None

    def _crowded_out(self) -> str | None:
        """Returns a slot that is about to launch where an awake neighbour leaves too little room.

        A reload or a cordon can cause that.
        """
        for name, copy in self._slots.items():
            if copy.phase in PREPARING and not copy.has_group:
                rivals = self._world.claims.in_the_way(
                    copy.blueprint.assignment, partial(self._takes_room_from, name)
                )
                if any(claim.kind is Kind.TURN for claim in rivals):
                    return name
        return None

    def _takes_room_from(self, slot: str, claim: Claim) -> bool:
        return claim.slot != slot and (claim.kind is Kind.TURN or self._is_always_there(claim))

    def _shunned_by(self, copy: CopyView) -> frozenset[str]:
        """Returns the GPUs that strangers are on, if the slot can do without those.

        If it can't, it wakes there and waits, so that `status` names the process.
        """
        world, pool, blueprint = self._world, self._world.pool, copy.blueprint
        if not world.occupied or blueprint.settings.has_pinned_gpus:
            return frozenset()
        usable = world.claims.with_room(blueprint.assignment, pool, self._is_always_there)
        others = usable - world.occupied
        return world.occupied if len(others) >= blueprint.runtime().gpu_count else frozenset()

    def _reason_to_sleep(self, copy: CopyView) -> str | None:
        if not copy.lifecycle.is_awake:
            return None
        if waiter := self._waiters.get((copy.slot, copy.lane)):
            return f"it made room for {waiter}"
        if self._world.demands[copy.slot].sleep_wished and not self._is_changing(copy):
            is_needed = copy.is_serving and self._has_own_requests(copy)
            return None if is_needed else "an operator put it to sleep"
        if self._world.demands[copy.slot].is_test and copy.slot not in self._world.set_of:
            return "it was woken only for a test"
        return self._turns.sleep.get(copy.slot)

    def _put_to_sleep(self, copy: CopyView, reason: str, decision: Decision) -> Step | None:
        """Returns the step that puts the copy to sleep, or closes it while it has requests."""
        settings, now = copy.blueprint.settings, self._world.now
        if not copy.is_serving:
            return Sleep(copy.slot, reason) if copy.phase in _CAN_SLEEP else None
        if self._world.would_spoil_load(copy, is_urgent=self._is_in_the_way(copy)):
            return None
        if copy.requests == 0:
            keeps = settings.on_demand and settings.on_demand.sleep != "stop"
            return Sleep(copy.slot, reason, bool(keeps and copy.current.assignment.gpus))
        decision.closed.add(copy.slot)
        decision.awaited.add((copy.slot, copy.lane))
        waiter = self._waiters.get((copy.slot, copy.lane))
        if waiter and not self._world.slots[waiter][0].is_serving:
            closed = self._world.demands[copy.slot].closed_since or now
            if decision.has_run_out(closed + settings.stop_timeout, self._world):
                return Sleep(copy.slot, reason)
        return None

    def _is_in_the_way(self, copy: CopyView) -> bool:
        """Says whether a slot or an operator waits for the copy to sleep, or it is merely idle."""
        is_awaited = any(copy.slot in wait.others for wait in self._turns.waits.values())
        is_displaced = (copy.slot, copy.lane) in self._waiters
        return is_awaited or is_displaced or self._world.demands[copy.slot].sleep_wished

    def _wake(self, copy: CopyView, uuids: tuple[str, ...]) -> Step | None:
        old, world = copy.blueprint, self._world
        if copy.phase is Phase.SUSPENDED and not self._may_resume(copy):
            return None
        is_test = self._is_only_tested(copy)
        if copy.phase is Phase.SUSPENDED and set(uuids) != copy.current.assignment.gpu_ids:
            return Restart(copy.slot, "it gave up its checkpoint, to wake on another GPU")
        if set(uuids) == old.assignment.gpu_ids:
            return Wake(old, is_test)
        gpus = sorted((world.pool.devices[uuid] for uuid in uuids), key=lambda gpu: gpu.index or 0)
        there = changed(old.assignment, gpus=tuple(gpus))
        context = replace(world.context, previous={old.name: there})
        placed = replan({old.name: old}, world.node, context).blueprints
        return Wake(placed.get(old.name, old), is_test)

    def _may_resume(self, copy: CopyView) -> bool:
        """Says whether a suspended copy may wake now without upsetting a neighbour on its card.

        A cold start needs no such check, as it waits for its turn at the gate.
        """
        is_quiet = not any(one.phase in CHANGES_MEMORY for one in self._world.neighbours(copy))
        is_asked = self._world.demands[copy.slot].asked_since is not None
        return is_quiet and not self._world.would_spoil_load(copy, is_urgent=is_asked)

    def _is_only_tested(self, copy: CopyView) -> bool:
        """Says whether the slot would wake only to test its version, and so only on free GPUs."""
        return copy.slot in self._untested and self._world.demands[copy.slot].asked_since is None

    def _explained(self, name: str, wait: Wait) -> Wait:
        """Returns the wait, naming the slot that has taken the sleeper's GPU if none is usable."""
        if wait.cause is not Cause.NO_GPU:
            return wait
        holders = self._world.claims.in_the_way(
            self._slots[name].blueprint.assignment,
            lambda claim: claim.kind is Kind.PLANNED and claim.slot != name,
        )
        return replace(wait, others=tuple(claim.slot for claim in holders[:1]))

    def _take_turns(self) -> Turns:
        pool, now = self._world.pool, self._world.now
        # Only the first replica of a set may put other slots to sleep. The rest take free GPUs.
        first_of: dict[str, CopyView] = {}
        for copy in sorted(
            self._slots.values(),
            key=lambda one: (not one.lifecycle.is_awake, one.phase is not Phase.SUSPENDED),
        ):
            if copy.phase in ASLEEP or copy.lifecycle.is_awake:
                first_of.setdefault(copy.blueprint.set_name, copy)
        contenders = [
            self._contender(copy, is_extra=first_of.get(copy.blueprint.set_name) is not copy)
            for copy in self._slots.values()
        ]
        holders = [_holder(name, copy) for name, copy in self._others.items()]

        def choose(uuids: Sequence[str], count: int) -> list[str]:
            return [card.uuid for card in best_set([pool.cards[uuid] for uuid in uuids], count, [])]

        def card(uuid: str) -> Card:
            room = self._world.claims.room(uuid, self._is_always_there)
            return Card(pool.capacity(uuid), pool.capacity(uuid) - room)

        cards = {uuid: card(uuid) for uuid in pool.devices}

        def usable(uuids: list[str]) -> list[str]:
            gpus = (
                pool.devices[uuid] for uuid in uuids if cards[uuid].taken < cards[uuid].capacity
            )
            return [gpu.uuid for gpu in gpus if not (pool.withheld(gpu) or pool.trouble(gpu))]

        # Only a slot that names a MIG instance gets one, so such slots take turns among themselves.
        pinned = {gpu for one in contenders if one.is_pinned for gpu in one.home}
        parts = [uuid for uuid in pinned if uuid in pool.devices and pool.devices[uuid].parent]
        whole = [uuid for uuid, card in pool.cards.items() if not card.mig]
        on_parts = [one for one in contenders if one.is_pinned and set(one.home) & set(parts)]
        rest = [one for one in contenders if one not in on_parts]
        turns = take_turns([*rest, *holders], usable(whole), now, choose, cards)
        more = take_turns([*on_parts, *holders], usable(parts), now, cards=cards)
        return Turns(turns.sleep | more.sleep, turns.wake | more.wake, turns.waits | more.waits)

    def _other_copies(self) -> Iterator[tuple[str, CopyView]]:
        """Yields the copies that have GPUs for a while, and take no turns."""
        for claim in self._world.claims:
            if claim.kind in (Kind.HELD, Kind.BESIDE) and claim.assignment.gpus:
                copy = self._world.copy(claim.slot, claim.lane)
                is_in_place = copy.current.assignment.gpu_ids == copy.blueprint.assignment.gpu_ids
                is_planned = (
                    copy.role is Role.ACTIVE
                    and is_in_place
                    and copy.slot not in self._world.context.lenders
                )
                is_planned |= copy.borrows_gpus
                if copy is not self._slots.get(claim.slot) and not is_planned:
                    yield _name_of(copy), copy

    def _is_always_there(self, claim: Claim) -> bool:
        """Says whether an always-on slot keeps this claim. One that is stopped lends its GPUs."""
        return claim.kind is Kind.PLANNED and claim.slot not in self._world.context.lenders

    def _contender(self, copy: CopyView, *, is_extra: bool) -> Contender:
        settings, demand = copy.blueprint.settings, self._world.demands[copy.slot]
        assert settings.on_demand
        is_awake, is_on_trial = copy.lifecycle.is_awake, copy.slot in self._on_trial
        holds = copy.blueprint.assignment.gpu_ids if is_awake else frozenset()
        if copy.has_group and copy.phase is not Phase.SUSPENDED:
            holds |= copy.current.assignment.gpu_ids
        asked_since = demand.asked_since or (self._world.now if is_on_trial else None)
        if self._is_only_tested(copy) and not is_extra:
            asked_since, is_extra = self._world.now, True
        stays_until = self._stays_until(copy)
        # A slot that slept before its test had ended would only be woken for it again.
        can_be_idle = (copy.is_serving or copy.lifecycle.needs_operator) and not demand.is_test
        # A plan that found no place for the slot may name other GPUs than its checkpoint needs.
        home = copy.current if copy.phase is Phase.SUSPENDED else copy.blueprint
        return Contender(
            name=copy.slot,
            need=copy.blueprint.runtime().gpu_count,
            holds=holds,
            home=tuple(gpu.uuid for gpu in home.assignment.gpus),
            memory=_memory_in_turn(copy) if holds else memory_of(copy.blueprint.assignment),
            is_pinned=settings.has_pinned_gpus,
            shuns=self._shunned_by(copy),
            has_checkpoint=copy.phase is Phase.SUSPENDED,
            asked_since=asked_since if copy.phase in ASLEEP and not copy.is_pulling else None,
            is_extra=is_extra and not (demand.wake_wished or is_on_trial),
            is_awake=is_awake,
            is_leaving=not is_awake or (demand.closed_since is not None and stays_until < math.inf),
            stays_until=stays_until,
            idle_since=None if demand.is_busy else demand.last_active,
            idle_limit=settings.on_demand.idle if can_be_idle else math.inf,
        )

    def _stays_until(self, copy: CopyView) -> float:
        """Returns the time from which the copy must make room for a slot that is asked for."""
        settings, demand = copy.blueprint.settings.on_demand, self._world.demands[copy.slot]
        assert settings
        if self._is_changing(copy):
            return math.inf
        if demand.is_test:
            return 0.0
        if copy.lifecycle.needs_operator:
            return copy.lifecycle.since + settings.min_awake
        if demand.serving_since is not None:
            if self._has_own_requests(copy):
                return math.inf
            pause = math.inf if demand.is_busy else min(settings.idle, _LONGEST_PAUSE)
            return min(demand.serving_since + settings.min_awake, demand.last_active + pause)
        if copy.phase is Phase.BACKOFF and copy.lifecycle.failures > 1:
            return 0.0
        if demand.asked_since is None and not demand.is_busy and copy.phase in _CAN_SLEEP:
            return demand.last_active + min(settings.min_awake, _LONGEST_PAUSE)
        return math.inf

    def _is_changing(self, copy: CopyView) -> bool:
        others = self._world.slots[copy.slot][1:]
        return copy.slot in self._on_trial or any(one.role is not Role.OLD for one in others)

    def _has_own_requests(self, copy: CopyView) -> bool:
        """Says whether requests wait at the slot's front that it must serve before it may close."""
        demand, front = self._world.demands[copy.slot], copy.blueprint.settings.front
        if demand.closed_since is None:
            return demand.waiting > 0
        return front is not None and self._world.now >= demand.opens_at(front)


def _memory_in_turn(copy: CopyView) -> int | None:
    """Returns the bytes that it takes of each GPU: the larger, if it restarts with another size."""
    sizes = [memory_of(one.assignment) for one in (copy.current, copy.blueprint)]
    if not copy.lifecycle.is_awake:
        return sizes[0]
    return max(filter(None, sizes)) if all(sizes) else None


def _name_of(copy: CopyView) -> str:
    """Returns a copy's name for messages. Its port tells it from others in the same role."""
    if copy.role is Role.ACTIVE:
        return copy.slot
    port = min(copy.current.assignment.ports.values(), default=copy.lane)
    return f"the {'old' if copy.role is Role.OLD else 'new'} copy of {copy.slot} (port {port})"


def _holder(name: str, copy: CopyView) -> Contender:
    """Describes a copy that has GPUs but takes no turns, for `take_turns`.

    An old copy counts as a busy slot whose turn is over, and a new one as having to stay.
    """
    is_staying = copy.role is not Role.ACTIVE and not copy.is_stopped
    return Contender(
        name=name,
        need=0,
        holds=copy.current.assignment.gpu_ids,
        memory=memory_of(copy.current.assignment),
        is_awake=is_staying,
        is_leaving=not is_staying,
        stays_until=0.0 if copy.role is Role.OLD else math.inf,
    )
