"""Computes the assignments, as a pure function of the requests, the inventory and the last plan.

The order of the requests does not matter, and no edit to one slot moves another.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from trtllmd.allocation import names, topology
from trtllmd.allocation.assignment import AssignedGpu, Assignment
from trtllmd.allocation.cpus import CpuMap
from trtllmd.allocation.gpus import place_gpus
from trtllmd.allocation.placer import Placement
from trtllmd.allocation.pool import Pool
from trtllmd.allocation.ports import place_ports, runs_of
from trtllmd.allocation.request import Request
from trtllmd.common.errors import Problem, Severity
from trtllmd.common.text import natural
from trtllmd.common.units import format_ranges
from trtllmd.config.settings import NodeSettings
from trtllmd.gpu.inventory import Gpu, Inventory


@dataclass(frozen=True)
class Allocation:
    # These are in the order of the requests. A slot that did not get its GPUs is here, with
    # `unplaced` set. A slot that did not get its ports is left out.
    assignments: dict[str, Assignment]
    problems: list[Problem]


def allocate(
    requests: Iterable[Request],
    inventory: Inventory,
    node: NodeSettings,
    *,
    node_id: str,
    previous: Mapping[str, Assignment],
    cordoned: Mapping[str, str],
    relocate: Collection[str],
    visible: str | None,
    reserved_cards: Mapping[int, AssignedGpu] = {},
    reserved_ports: Mapping[int, str] = {},
    avoided: Sequence[frozenset[str]] = (),
    lenders: Collection[str] = (),
) -> Allocation:
    """Gives each request its GPUs, ports, CPUs and names, and lists the problems.

    `relocate` names the slots that may leave a bad card. `visible` is the daemon's own
    CUDA_VISIBLE_DEVICES. `reserved_ports` maps each port that is taken to its owner.
    """
    requests = list(requests)
    ordered = sorted(requests, key=lambda request: natural(request.name))
    pool = Pool(inventory, node.reserved_gpus, visible, cordoned, reserved_cards)
    blind = bool(inventory.error) or inventory.source == "none"
    if blind:
        placements = {r.name: _without_driver(r, pool, previous.get(r.name)) for r in ordered}
    else:
        placements = place_gpus(ordered, pool, previous, relocate, avoided, lenders)
    ports, problems = place_ports(ordered, node, previous, reserved_ports)
    if not blind:
        problems += _unknown_reservations(node, pool)

    cpu_map = CpuMap(inventory)
    assignments = {}
    for request in requests:
        name, placement = request.name, placements[request.name]
        cards = [pool.cards[gpu.card] for gpu in placement.gpus if gpu.card in pool.cards]
        cpus, cpu_warning = cpu_map.choose(request, placement.gpus)
        problems += _problems(name, placement, cards, cpu_warning)
        if name not in ports:
            continue
        # GPUs that were only carried over still answer to the request that they were given for.
        before = previous[name] if blind and placement.gpus else None
        memory = before.memory if before else request.memory
        sizes = (pool.capacity(gpu.uuid) for gpu in placement.gpus)
        assignments[name] = Assignment(
            gpus=placement.gpus,
            shared=before.shared if before else request.shared,
            memory=memory,
            card_memory=min(sizes, default=None) if memory else None,
            on_demand=request.on_demand,
            visible_devices=pool.export(placement.gpus),
            ports=ports[name],
            port_counts={port: count for port, count in runs_of(request).items() if count > 1},
            cpus=cpus,
            **names.of_copy(node, node_id, name, previous.get(name, Assignment()).lane),
            why="" if placement.unplaced else _why(request, cards, inventory),
            unplaced=placement.unplaced,
            requested=before.requested if before else request.gpus,
            pool_rule=before.pool_rule if before else pool.rule,
        )
    return Allocation(assignments, problems)


def _without_driver(request: Request, pool: Pool, before: Assignment | None) -> Placement:
    if not request.gpu_count:
        return Placement()
    kept = tuple(map(pool.refresh, before.gpus)) if before else ()
    error = pool.inventory.error.rstrip(".") or "no NVIDIA driver was found"
    if pool.inventory.may_appear:
        return Placement(kept, f"the GPUs can't be read yet: {error}", Severity.ABSENT)
    message = (
        f"it needs a GPU, but {error}. Install the driver; or set node.virtual_gpus to try "
        "trtllmd without one, or node.inventory to plan for another node."
    )
    return Placement(kept, message, Severity.ERROR)


def _unknown_reservations(node: NodeSettings, pool: Pool) -> Iterator[Problem]:
    for name in node.reserved_gpus:
        if pool.find_reserved(name) is None:
            message = f"there is no GPU {name!r} to reserve. `trtllmd inventory` lists them."
            yield Problem(message, key="node.reserved_gpus", severity=Severity.WARNING)


def _problems(
    slot: str, placement: Placement, cards: Sequence[Gpu], cpu_warning: str
) -> Iterator[Problem]:
    if placement.unplaced:
        yield Problem(placement.unplaced, key="gpus", severity=placement.severity, slot=slot)
    elif topology.spans_islands(cards):
        message = (
            f"GPUs {format_ranges(card.index for card in cards)} span islands "
            f"({topology.describe(cards)}), so traffic between ranks will be slower. "
            "`trtllmd inventory` shows which GPUs belong together."
        )
        yield Problem(message, key="gpus", severity=Severity.WARNING, slot=slot)
    if cpu_warning:
        yield Problem(cpu_warning, key="cpus", severity=Severity.WARNING, slot=slot)


def _why(request: Request, cards: Sequence[Gpu], inventory: Inventory) -> str:
    """Says why the slot has these GPUs.

    The words are the same whether the GPUs are new or remembered, so that plans compare equal.
    """
    if not cards:
        return "it needs no GPU"
    links = f", {topology.describe(cards)}" if len(cards) > 1 else ""
    if isinstance(request.gpus, int):
        if request.on_demand:
            return "or whichever the always-on slots leave, when it wakes"
        if inventory.source == "virtual":
            return "the first virtual GPUs that were open to it"
        if request.shared:
            return f"the fullest that it fitted on when it was placed{links}"
        if links:
            return f"the best-connected set that was free{links}"
        return "the free GPU that left the most islands whole"
    pins = zip(request.gpus, cards, strict=True)
    shifted = any(isinstance(pin, int) and pin != card.index for pin, card in pins)
    how = "pinned, and followed by UUID since the indices shifted" if shifted else "pinned"
    return how if inventory.source == "virtual" else how + links
