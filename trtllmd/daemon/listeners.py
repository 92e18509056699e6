"""Finds the fronts, gateway and metrics port that an edit would close at a start. It blocks."""

from collections.abc import Iterable
from contextlib import suppress

from trtllmd.common.errors import Problem
from trtllmd.config.load import Config
from trtllmd.config.settings import NodeSettings, SlotSettings
from trtllmd.front.program import unfit
from trtllmd.groups.preflight import port_obstacle
from trtllmd.state.records import Fallback

Listener = tuple[str, int]


def obstacles(config: Config) -> dict[Listener, Problem]:
    """Says, for each address and port of the config that can't be had, why that is so."""
    found = {}
    for listener, (slot, key) in _listeners(config.node, config.slots.values()).items():
        if cause := _obstacle(listener):
            found[listener] = config.locate(Problem(f"{cause}.", key=key, slot=slot))
    return found


def lost(
    stored: Fallback, config: Config, blocked: dict[Listener, Problem], *, lacks_haproxy: bool
) -> list[Problem]:
    """Returns the problems by which clients would lose a way in that they could still have."""
    old = _listeners(stored.node, stored.slots.values())
    new = _listeners(config.node, config.slots.values())
    problems = []
    if any(not _obstacle(listener) for listener in old.keys() - new.keys()):
        problems += [problem for listener, problem in blocked.items() if listener not in old]
    has_fronts = old.keys() - {stored.node.metrics} and new.keys() - {config.node.metrics}
    cause = unfit(config.node.haproxy) if lacks_haproxy and has_fronts else None
    if cause and not unfit(stored.node.haproxy):
        problems.append(config.locate(Problem(cause, key="node.haproxy")))
    return problems


def _listeners(
    node: NodeSettings, slots: Iterable[SlotSettings]
) -> dict[Listener, tuple[str, str]]:
    """Maps each address and port to the slot, if any, and the key that name it."""
    found = {
        (slot.front_address, port): (slot.name, f"front.{key}")
        for slot in slots
        for key, port in slot.front_ports.items()
    }
    if gateway := node.gateway:
        found[gateway.address, gateway.port] = "", "gateway.port"
    if node.metrics:
        found[node.metrics] = "", "node.metrics"
    return found


def _obstacle(listener: Listener) -> str | None:
    address, port = listener
    with suppress(OSError):  # A host that can't be checked is no reason to refuse a config.
        return port_obstacle((port,), address)
    return None
