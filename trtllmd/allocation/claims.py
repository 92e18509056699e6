"""The ledger of who holds, or is promised, each GPU and port. No I/O.

It is an index, so that a question costs the same however many slots there are.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from trtllmd.allocation.assignment import USUAL_MEMORY, Assignment
from trtllmd.allocation.pool import Pool

# A slot may share its GPUs and declare no amount. Any at all keeps out one that needs the card.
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


# It selects the claims that count in one question to the ledger.
ClaimFilter = Callable[[Claim], bool]


def memory_of(assignment: Assignment) -> int | None:
    """Returns the bytes that it takes on each of its GPUs, or None for the whole card."""
    return (assignment.memory or _UNDECLARED_SHARE) if assignment.shared else None


def promised(assignment: Assignment) -> Assignment:
    """Returns what a plan keeps for the slot. An on-demand slot finds its GPUs when it wakes."""
    return assignment.without_gpus() if assignment.on_demand else assignment


class Claims:
    def __init__(self, capacity: Callable[[str], int] = lambda _: USUAL_MEMORY) -> None:
        self._capacity = capacity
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
            new = self._claims[slot, lane, kind] = Claim(slot, lane, kind, assignment)
            for resource in _resources(assignment):
                self._on.setdefault(resource, {})[new] = None

    def in_the_way(self, wanted: Assignment, counts: ClaimFilter) -> list[Claim]:
        """Returns the claims that count and hold a wanted port, or leave a wanted GPU too full."""
        places: list[str | int] = [*self.too_full(wanted, counts, (g.uuid for g in wanted.gpus))]
        places += sorted(wanted.all_ports())
        return [*dict.fromkeys(c for place in places for c in self._on.get(place, ()) if counts(c))]

    def too_full(
        self,
        wanted: Assignment,
        counts: ClaimFilter,
        among: Iterable[str] | None = None,
    ) -> list[str]:
        """Returns the GPUs on which the claims that count leave too little for this assignment."""
        memory = memory_of(wanted)
        return [
            uuid
            for uuid in (self.gpus(counts) if among is None else among)
            if any(map(counts, self._on.get(uuid, ())))
            and (memory is None or memory > self.room(uuid, counts))
        ]

    def room(self, uuid: str, counts: ClaimFilter) -> int:
        """Returns the bytes of this GPU that the claims that count leave."""
        capacity = self._capacity(uuid)
        copies: dict[str, dict[int, int]] = {}
        goals: dict[str, int] = {}
        # A copy counts once, however many claims it has. A goal's claims stand for one of its
        # slot's copies, so they count only where they ask for more than the copies do.
        for one in filter(counts, self._on.get(uuid, ())):
            lanes, memory = copies.setdefault(one.slot, {}), memory_of(one.assignment) or capacity
            if one.kind in (Kind.TARGET, Kind.WAY_BACK):
                goals[one.slot] = max(goals.get(one.slot, 0), memory)
            else:
                lanes[one.lane] = max(lanes.get(one.lane, 0), memory)
        return capacity - sum(max(sum(one.values()), goals.get(n, 0)) for n, one in copies.items())

    def with_room(self, wanted: Assignment, pool: Pool, counts: ClaimFilter) -> set[str]:
        """Returns the sound cards on which the claims that count leave room for this assignment."""
        sound = (gpu.uuid for gpu in pool.whole_cards() if not pool.trouble(gpu))
        memory = memory_of(wanted)
        return {one for one in sound if self.room(one, counts) >= (memory or pool.capacity(one))}

    def needed_by(
        self, sleepers: Iterable[Assignment], slot: str, wanted: Assignment
    ) -> frozenset[str]:
        """Returns the sleepers' GPUs on which they could not wake if this slot were there."""
        if wanted.on_demand:
            return frozenset()

        def stays(claim: Claim) -> bool:
            is_other = claim.slot != slot and not claim.assignment.on_demand
            return is_other and claim.kind in (Kind.PLANNED, Kind.TARGET, Kind.BESIDE)

        def has_room_for_both(sleeper: Assignment, uuid: str) -> bool:
            ours, theirs = memory_of(wanted), memory_of(sleeper)
            return bool(ours and theirs and ours + theirs <= self.room(uuid, stays))

        return frozenset(
            uuid for one in sleepers for uuid in one.gpu_ids if not has_room_for_both(one, uuid)
        )

    def on(self, uuids: Iterable[str], kind: Kind) -> list[Claim]:
        return [one for uuid in uuids for one in self._on.get(uuid, ()) if one.kind is kind]

    def gpus(self, counts: ClaimFilter) -> frozenset[str]:
        return frozenset(gpu.uuid for one in filter(counts, self) for gpu in one.assignment.gpus)

    def ports(self, counts: ClaimFilter) -> dict[int, str]:
        """Maps each port of the claims that count to its slot."""
        return {
            port: one.slot for one in filter(counts, self) for port in one.assignment.all_ports()
        }


def _resources(assignment: Assignment) -> set[str | int]:
    return {*assignment.gpu_ids, *assignment.all_ports()}
