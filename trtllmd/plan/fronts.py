"""The ports of a plan's fronts, and what is wrong with them."""

from collections.abc import Iterable, Iterator

from trtllmd.common.errors import Problem, Severity
from trtllmd.config.settings import NodeSettings, SlotSettings
from trtllmd.front.program import unfit
from trtllmd.models.facts import ModelFacts
from trtllmd.plan.gateway import gateway_problems
from trtllmd.runtimes.registry import runtime_for

_GATEWAY = "the gateway"


def front_ports(slots: Iterable[SlotSettings]) -> dict[int, str]:
    """Maps each port of a front or the gateway to its owner, the first slot to name it."""
    found: dict[int, str] = {}
    for slot in slots:
        if slot.front and slot.front.gateway_port:
            found[slot.front.gateway_port] = _GATEWAY
        for port in slot.front_ports.values():
            found.setdefault(port, _owner(slot))
    return found


def front_problems(
    slots: Iterable[SlotSettings], node: NodeSettings, *, files: bool
) -> Iterator[Problem]:
    slots, gateway = list(slots), node.gateway
    fronted = {_owner(slot): slot for slot in slots if slot.front}
    owners = front_ports(fronted.values()) | ({gateway.port: _GATEWAY} if gateway else {})
    owners |= {node.metrics[1]: "node.metrics"} if node.metrics else {}
    if gateway:
        yield from gateway_problems(gateway, slots)
        if owners[gateway.port] != _GATEWAY:
            message = f"port {gateway.port} already belongs to node.metrics. Choose another."
            yield Problem(message, key="gateway.port")
    for owner, slot in fronted.items():
        for key, port in slot.front_ports.items():
            if owners[port] != owner:
                message = f"port {port} already belongs to {owners[port]}. Choose another."
                yield Problem(message, key=f"front.{key}", slot=slot.name)
        has_grpc = "grpc" in runtime_for(slot, ModelFacts()).port_names
        if "grpc_port" in slot.front_ports and not has_grpc:
            message = f"{slot.runtime} has no gRPC port. Remove this key."
            yield Problem(message, key="front.grpc_port", slot=slot.name)
    tls = bool(gateway and gateway.certificate)
    if (fronted or gateway) and files and (cause := unfit(node.haproxy, tls=tls)):
        yield Problem(cause, key="node.haproxy", severity=Severity.ABSENT)


def _owner(slot: SlotSettings) -> str:
    return f"the front of {slot.set_name}"
