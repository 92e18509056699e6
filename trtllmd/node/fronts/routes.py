"""What each front should do now, as it follows from the slots and the goals. No I/O.

A front belongs to its port. It stays as it was, and with the set that had it, until the change that
moves it has proved itself.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from trtllmd.common.net import reach
from trtllmd.config.settings import SlotSettings
from trtllmd.decide.goals import is_way_back
from trtllmd.decide.ties import addresses_of
from trtllmd.front.routes import Route, Server
from trtllmd.node.slots import Slots
from trtllmd.slot.copy import Copy
from trtllmd.slot.launch import Launch
from trtllmd.slot.machine import SERVING, Phase
from trtllmd.slot.slot import Slot
from trtllmd.slot.stand_in import stand_in_for
from trtllmd.slot.suspects import Doubt, Suspects
from trtllmd.state.records import Goal

_RETRY_AFTER = 5
_SENTENCES = {
    "sleeping": "the model is asleep",
    "waiting": "the model is waiting to start",
    "backoff": "the model is restarting",
    "unhealthy": "the model is unhealthy",
    "stopping": "the model is stopping",
    "stopped": "the model is stopped",
    "failed": "the model has failed",
}


class Front(NamedTuple):
    port: int | None
    settings: SlotSettings
    sets: tuple[str, ...]  # The first set has the front, and any others take its place.
    goal: Goal | None


def server_name(launch: Launch) -> str:
    return f"{launch.name}.{launch.record.number}"


def slot_behind(server: str, slots: Slots) -> Slot | None:
    """Returns the slot whose active launch has this `server_name`, if one has."""
    slot = slots.get(server.rpartition(".")[0])
    return slot if slot and slot.launch and server_name(slot.launch) == server else None


def is_routable(copy: Copy) -> bool:
    """Says whether the copy is up, and has answered its inference probe if it has one."""
    if copy.launch is None or copy.phase not in SERVING:
        return False
    return copy.launch.spec.probes.inference is None or copy.proof.admits_clients


def _is_being_undone(copy: Copy, goal: Goal | None) -> bool:
    """Says whether it has a new version that failed. Requests had better wait for the last one."""
    if not (copy.proof.has_failed and goal and goal.has_served and goal.good.get(copy.name)):
        return False
    return not is_way_back(goal, copy.current)


def fronts_of(slots: Collection[Slot], goals: Mapping[str, Goal]) -> list[Front]:
    changing = {name: goal for name, goal in goals.items() if goal.is_under_way}
    owners = [one for goal in changing.values() for one in goal.good.values() if one]
    owners += (s.blueprint for s in slots if not (s.leaving or s.blueprint.set_name in changing))
    owners += (one for goal in changing.values() for one in goal.target.values() if one)
    owners += (slot.blueprint for slot in slots if slot.leaving)
    fronts: dict[str, Front] = {}
    taken: set[int] = set()
    for owner in owners:
        name, settings = owner.set_name, owner.settings
        if (
            settings.front
            and name not in fronts
            and taken.isdisjoint(settings.front_ports.values())
        ):
            taken.update(settings.front_ports.values())
            # A set that is renamed has no replica left once its last has made room for the new.
            is_removed = name in changing and not any(changing[name].target.values())
            port, takers = settings.front.port, changing.items() if is_removed else ()
            heirs = [other for other, goal in takers if port in addresses_of(goal.target)]
            fronts[name] = Front(port, settings, (name, *heirs), goals.get(name))
    return list(fronts.values())


def route_names(
    fronts: list[Front], known: Mapping[int, str], by_set: Mapping[str, str]
) -> dict[str, str]:
    """Returns each front's name, by the set that has it.

    HAProxy holds requests under a route's name, so a port keeps it through any change.
    """
    names = {one.sets[0]: known[one.port] for one in fronts if one.port and one.port in known}
    for front in fronts:
        if front.sets[0] not in names:
            name = by_set.get(front.sets[0], front.sets[0])
            while name in names.values():
                name += f"-{front.port or 0}"
            names[front.sets[0]] = name
    return names


def route_of(
    name: str, front: Front, members: Iterable[Slot], closed: Collection[str], suspects: Suspects
) -> Route:
    """Returns the route for one front.

    Clients are told only the state, because a slot's reason may quote another client.
    """
    settings, members = front.settings.front, list(members)
    assert settings
    staying = [slot for slot in members if not slot.leaving]
    up = [slot for slot in staying if is_routable(slot.active) and slot.name not in closed]
    up = [slot for slot in up if not (slot.health and slot.health.processes.has_lost_a_part)]
    up = [slot for slot in up if not _is_being_undone(slot.active, front.goal)]
    up = [slot for slot in up if suspects.doubt(slot) is not Doubt.DEAD]
    # The best of these groups that is not empty is used: a failing server is better than none.
    well = [slot for slot in up if slot.phase is Phase.READY and not slot.active.proof.has_failed]
    chosen = [slot for slot in well if suspects.doubt(slot) is Doubt.NONE] or well or up
    # A slot that fails during a change is about to get its last good version back.
    coming = [s for s in staying if s.wanted and (s.phase is not Phase.FAILED or front.goal)]
    shown = next(iter(coming or members), None)
    reason, retry_after = "the server does not answer", _RETRY_AFTER
    if shown and not chosen:
        reason = _SENTENCES.get(shown.phase.state, "the model is starting")
        if shown.name in closed:
            reason = _SENTENCES["sleeping"]
        elif shown.leaving and shown.phase in SERVING:
            reason = "the model was removed"
        wait = shown.next_try - shown.lifecycle.since if shown.next_try else None
        retry_after = math.ceil(wait or shown.history.stored.last_load_seconds or _RETRY_AFTER)
    return Route(
        name=name,
        address=front.settings.front_address,
        port=settings.port,
        grpc_port=settings.grpc_port,
        hold=settings.hold,
        servers=tuple(_server(slot.launch) for slot in chosen if slot.launch),
        holds=bool(coming) or not members or _is_due_in_change(front, staying),
        reason=reason,
        retry_after=retry_after,
        stand_in=stand_in_for(members),
        closed=frozenset(group for slot in members for group in slot.closed_routes),
        is_offered=settings.gateway_port is not None,
    )


def _is_due_in_change(front: Front, staying: list[Slot]) -> bool:
    """Says whether a change has yet to add the front's slots, or will start one that has exited."""
    if front.goal is None:
        return False
    has_successors = len(front.sets) > 1 or any(front.goal.aim.values())
    return any(slot.lifecycle.finished for slot in staying) if staying else has_successors


def _server(launch: Launch) -> Server:
    ports, address = launch.assignment.ports, launch.record.blueprint.settings.address
    return Server(server_name(launch), reach(address), ports["http"], ports.get("grpc"))
