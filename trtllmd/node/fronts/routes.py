"""What each front should do now, as it follows from the slots. No I/O."""

import math
from collections.abc import Callable, Collection, Iterable

from trtllmd.common.net import reach
from trtllmd.config.settings import SlotSettings
from trtllmd.front.routes import Route, Server
from trtllmd.slot.launch import Launch
from trtllmd.slot.machine import SERVING, Phase
from trtllmd.slot.slot import Slot

_RETRY_AFTER = 5


def server_name(launch: Launch) -> str:
    return f"{launch.name}.{launch.record.number}"


def awaits_proof(slot: Slot) -> bool:
    """It is up, but has yet to answer an inference probe."""
    launch = slot.launch
    if launch is None or slot.phase not in SERVING or launch.spec.probes.inference is None:
        return False
    return launch.record.first_inference == "due" and not launch.is_on_trial("inference")


def route_of(
    name: str,
    settings: SlotSettings,
    members: Iterable[Slot],
    closed: Collection[str],
    redact: Callable[[str], str],
) -> Route:
    front, members = settings.front, list(members)
    assert front
    up = [slot for slot in members if slot.phase in SERVING and not awaits_proof(slot)]
    up = [slot for slot in up if slot.name not in closed and not _is_doomed(slot)]
    # One that fails its probes is better than none.
    chosen = [slot for slot in up if _is_well(slot)] or up
    coming = [slot for slot in members if slot.wanted and slot.phase is not Phase.FAILED]
    teller = next(iter(coming or members), None)
    reason, retry_after = f"{name} does not answer", _RETRY_AFTER
    if teller and not chosen:
        reason = f"{teller.name} is {teller.phase.state}: {teller.lifecycle.reason}".rstrip(": ")
        if teller.name in closed:
            reason = f"{teller.name} is going to sleep, and must then wait for its turn"
        wait = teller.next_try - teller.lifecycle.since if teller.next_try else None
        retry_after = math.ceil(wait or teller.history.stored.last_load_seconds or _RETRY_AFTER)
    return Route(
        name=name,
        address=settings.front_address,
        port=front.port,
        grpc_port=front.grpc_port,
        hold=front.hold,
        servers=tuple(_server(slot.launch) for slot in chosen if slot.launch),
        holds=bool(coming) or not members,
        reason=redact(reason),
        retry_after=retry_after,
    )


def _is_doomed(slot: Slot) -> bool:
    return slot.health is not None and slot.health.loss is not None


def _is_well(slot: Slot) -> bool:
    is_rejected = slot.launch and slot.launch.record.first_inference == "rejected"
    return slot.phase is Phase.READY and not is_rejected


def _server(launch: Launch) -> Server:
    ports, address = launch.assignment.ports, launch.record.blueprint.settings.address
    return Server(server_name(launch), reach(address), ports["http"], ports.get("grpc"))
