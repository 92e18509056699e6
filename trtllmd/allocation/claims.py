"""The ledger of who holds, or is promised, each GPU and port. No I/O.

It is an index, so that a question costs the same however many slots there are.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from trtllmd.allocation.assignment import Assignment

# The size of a card that does not tell its own, such as a virtual one.
_USUAL_MEMORY = 80 * 2**30
# A slot that shares its GPUs declares no amount. Any at all keeps out one that needs the card.
_UNDECLARED_SHARE = 1


class Kind(Enum):
    HELD = auto()  # A copy's processes have it now.
    PLANNED = auto()  # It is the slot's in the plan in force, whether or not the slot runs.
    TURN = auto()  # An on-demand slot has these GPUs for as long as it is awake.
    BESIDE = auto()  # A further copy starts there.
    TARGET = auto()  # A change under way is to put the slot there.
    WAY_BACK = auto()  # The slot returns there if its change is given up.


@dataclass(frozen=True, eq=False)
class Claim:
    slot: str
    lane: int
    kind: Kind
    assignment: Assignment
    memory: int | None  # The bytes on each of its GPUs. None is the whole card.


def memory_of(assignment: Assignment) -> int | None:
    return _UNDECLARED_SHARE if assignment.shared else None


def promised(assignment: Assignment) -> Assignment:
    """Returns what a plan keeps for the slot. An on-demand slot finds its GPUs when it wakes."""
    return assignment.without_gpus() if assignment.on_demand else assignment


class Claims:
    def __init__(self, capacities: Callable[[], Mapping[str, int]] = dict) -> None:
        """`capacities` gives the bytes of each GPU whose size is known."""
        self._capacities = capacities
        self._claims: dict[tuple[str, int, Kind], Claim] = {}
        # Dictionaries stand in for sets here, so that answers come in the order of claiming.
        self._on: dict[str | int, dict[Claim, None]] = {}

    def __iter__(self) -> Iterator[Claim]:
        return iter(self._claims.values())

    def put(self, slot: str, lane: int, kind: Kind, assignment: Assignment | None) -> None:
        """Replaces the claim of this kind by this copy. With no assignment it only ends."""
        old = self._claims.get((slot, lane, kind))
        if old and old.assignment == assignment:
            return
        if old:
            del self._claims[slot, lane, kind]
            for resource in _resources(old.assignment):
                del self._on[resource][old]
        if assignment:
            self.add(Claim(slot, lane, kind, assignment, memory_of(assignment)))

    def add(self, claim: Claim) -> None:
        self._claims[claim.slot, claim.lane, claim.kind] = claim
        for resource in _resources(claim.assignment):
            self._on.setdefault(resource, {})[claim] = None

    def in_the_way(
        self, wanted: Assignment, counts: Callable[[Claim], bool], memory: int | None = None
    ) -> list[Claim]:
        """Returns the claims, of those that count, that leave too little for this assignment."""
        found: list[Claim] = []
        for gpu in wanted.gpus:
            if present := list(filter(counts, self._on.get(gpu.uuid, ()))):
                capacity = self._capacities().get(gpu.uuid, _USUAL_MEMORY)
                # A copy that both holds a GPU and is promised it needs the memory only once.
                used = {(one.slot, one.lane): one.memory or capacity for one in present}
                if sum(used.values()) + (memory or memory_of(wanted) or capacity) > capacity:
                    found += present
        for port in sorted(wanted.all_ports()):
            found += filter(counts, self._on.get(port, ()))
        return list(dict.fromkeys(found))

    def gpus(self, counts: Callable[[Claim], bool]) -> frozenset[str]:
        return frozenset(gpu.uuid for one in filter(counts, self) for gpu in one.assignment.gpus)

    def ports(self, counts: Callable[[Claim], bool]) -> dict[int, str]:
        """Returns the slot that claims each."""
        return {
            port: one.slot for one in filter(counts, self) for port in one.assignment.all_ports()
        }


def _resources(assignment: Assignment) -> set[str | int]:
    return {*assignment.gpu_ids, *assignment.all_ports()}
