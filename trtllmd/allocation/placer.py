"""Makes one try at placing slots: what each had, then pins, counts, and moves off bad cards."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from trtllmd.allocation.assignment import AssignedGpu, Assignment
from trtllmd.allocation.holdings import Holdings
from trtllmd.allocation.pool import Pool, label, no_answer
from trtllmd.allocation.request import Request
from trtllmd.common.errors import Severity
from trtllmd.common.text import plural, printable, shorten
from trtllmd.common.units import format_ranges, format_size

Gpus = tuple[AssignedGpu, ...]


@dataclass(frozen=True)
class Placement:
    gpus: Gpus = ()
    unplaced: str = ""
    severity: Severity = Severity.WARNING  # This is how `unplaced` is reported.


def is_as_before(request: Request, previous: Mapping[str, Assignment]) -> bool:
    """Says whether the slot asks for no more than it did in the last plan."""
    before = previous.get(request.name)
    if before is None or before.requested != request.gpus or _asks_for_more(request, before):
        return False
    return request.on_demand or not before.on_demand


def _asks_for_more(request: Request, before: Assignment) -> bool:
    """Says whether the slot grows or changes its sharing, and so yields to the others."""
    return request.shared != before.shared or (request.memory or 0) > (before.memory or 0)


class Placer:
    def __init__(self, pool: Pool, previous: Mapping[str, Assignment]) -> None:
        self._pool = pool
        self._previous = previous
        self._holdings = Holdings(pool)
        self._held: dict[str, Gpus] = {}
        # `_mute` has the cards that have not even given a UUID, and `_short` the slots that must
        # wait for one of them.
        self._mute: dict[int | str, str] = {
            card.index: f"GPU {card.index} {no_answer(card)}"
            for card in pool.inventory.gpus
            if not card.uuid
        }
        self._short: dict[str, str] = {}
        self._errors: dict[str, str] = {}

    def place_on_demand(
        self, request: Request, relocate: set[str], lenders: Sequence[Request]
    ) -> Placement:
        """Places an on-demand slot on what the always-on slots have left.

        It holds nothing afterwards, so it keeps no other on-demand slot out.
        """
        if displaced := self._displaced(request):
            return displaced
        placement = self.place([request], relocate)[request.name]
        self._hold(request, ())
        is_placed = lenders and not placement.unplaced
        return (is_placed and self._borrowed(request, lenders)) or placement

    def _borrowed(self, request: Request, lenders: Sequence[Request]) -> Placement | None:
        """Returns the slot's last place, if only the lenders are in the way there."""
        lent = [(lender, self._held.get(lender.name, ())) for lender in lenders]
        for lender, _ in lent:
            self._hold(lender, ())
        if self._same_gpus(request):
            self._keep(request)
        gpus = () if self._trouble(request) else self._held[request.name]
        self._hold(request, ())
        for lender, own in lent:
            self._hold(lender, own)
        return Placement(gpus) if gpus else None

    def place(
        self,
        requests: Sequence[Request],
        relocate: set[str],
        spared: Collection[AssignedGpu] = (),
        sleepers: Sequence[Request] = (),
    ) -> dict[str, Placement]:
        """Places these requests. No count takes a `spared` GPU, or the room of the `sleepers`."""
        unedited = [request for request in requests if self._same_gpus(request)]
        unedited.sort(key=lambda one: _asks_for_more(one, self._previous[one.name]))
        for request in unedited:
            self._keep(request)
        pins = [request for request in requests if not isinstance(request.gpus, int)]
        counts = [request for request in requests if isinstance(request.gpus, int)]
        counts.sort(key=lambda request: (request.shared, -request.gpu_count, -_bulk(request)))
        for request in pins:
            if request.name in relocate and request.name in self._held:
                self._follow_replacements(request)
        for request in self._unsettled(pins):
            self._pin(request)
        for request in self._unsettled(counts):
            # A list that became a count of the same size need not move, unless off a bad card.
            before = self._previous.get(request.name)
            if before and not any(map(self._pool.trouble, before.gpus)):
                self._keep(request)
        placeholder = Request("the on-demand slots")
        unheld = (gpu for gpu in map(self._pool.refresh, spared) if gpu.uuid in self._pool.cards)
        self._hold(
            placeholder, tuple({g for g in unheld if not self._holdings.obstacle(placeholder, g)})
        )
        rooms = self._keep_room_for(sleepers)
        for request in self._unsettled(counts):
            if not _is_packed(request):
                self._count(request)
            elif request.name not in self._held:
                self._pack([one for one in self._unsettled(counts) if _is_packed(one)])
        for request in counts:
            if request.name in relocate and self._trouble(request):
                self._move(request)
        self._hold(placeholder, ())
        for gpu, sleeper in rooms.items():
            self._holdings.release(sleeper, [gpu])
        free = _listed(self._holdings.free)
        return {request.name: self._outcome(request, free) for request in requests}

    def _keep_room_for(self, sleepers: Sequence[Request]) -> dict[AssignedGpu, Request]:
        """Gives each card to the largest of these that is pinned there, since they take turns."""
        rooms: dict[AssignedGpu, Request] = {}
        for sleeper in sorted(sleepers, key=_bulk, reverse=True):
            assert not isinstance(sleeper.gpus, int)
            for gpu in filter(None, map(self._pool.find, sleeper.gpus)):
                if gpu not in rooms and not self._holdings.obstacle(sleeper, gpu):
                    rooms[gpu] = sleeper
                    self._holdings.take(sleeper, [gpu])
        return rooms

    def _displaced(self, request: Request) -> Placement | None:
        """Returns a waiting placement if an always-on slot has moved onto this slot's pins.

        A bad card can cause that move, so it must not refuse a reload or a boot.
        """
        if isinstance(request.gpus, int) or not is_as_before(request, self._previous):
            return None
        gpus = tuple(map(self._pool.refresh, self._previous[request.name].gpus))
        taken = [gpu for gpu in gpus if self._holdings.obstacle(request, gpu)]
        movers = {gpu: mover for gpu in taken if (mover := self._mover_on(gpu))}
        if not taken or len(movers) < len(taken):
            return None
        gpu, holder = taken[0], movers[taken[0]]
        cause = f"{holder.name} has moved to its {label(gpu)}, so it can't wake"
        return Placement(gpus, f"{cause}; give one of them other gpus")

    def _mover_on(self, gpu: AssignedGpu) -> Request | None:
        """Returns a slot that may have moved to this GPU, or None if an edit has filled the GPU."""
        holders = self._holdings.holders(gpu)
        if not all(is_as_before(one, self._previous) for one in holders):
            return None
        return next((one for one in holders if isinstance(one.gpus, int)), None)

    def _pack(self, requests: Sequence[Request]) -> None:
        """Fits these slots onto shared cards all at once.

        If not all fit, it places them one by one, to name those that are left over.
        """
        gpus = self._holdings.pack([request.memory or 0 for request in requests])
        for at, request in enumerate(requests):
            self._hold(request, (gpus[at],) if gpus else ())
            if not gpus:
                self._count(request)

    def _unsettled(self, requests: Sequence[Request]) -> list[Request]:
        return [request for request in requests if request.name not in self._held]

    def _same_gpus(self, request: Request) -> bool:
        before = self._previous.get(request.name)
        return before is not None and before.requested == request.gpus

    def _hold(self, request: Request, gpus: Gpus) -> None:
        self._holdings.release(request, self._held.get(request.name, ()))
        self._holdings.take(request, gpus)
        self._held[request.name] = gpus

    def _keep(self, request: Request) -> None:
        before = self._previous.get(request.name)
        if before is None or len({gpu.uuid for gpu in before.gpus}) != request.gpu_count:
            return
        gpus = tuple(map(self._pool.refresh, before.gpus))
        # Under an unchanged rule, a GPU can only seem withheld because the indices shifted.
        new_rule = before.pool_rule != self._pool.rule
        if not any(
            self._pool.is_gone_for_good(gpu)
            or (new_rule and self._pool.withheld(gpu))
            or (gpu.parent and (isinstance(request.gpus, int) or request.ranks > 1))
            or self._holdings.obstacle(request, gpu)
            for gpu in gpus
        ):
            self._hold(request, gpus)

    def _follow_replacements(self, request: Request) -> None:
        """Moves each index pin whose card is missing to the card now at that PCI address."""
        assert not isinstance(request.gpus, int)
        gpus = list(self._held[request.name])
        for at, (name, gpu) in enumerate(zip(request.gpus, gpus, strict=False)):
            if isinstance(name, int) and gpu.index is None:
                new = self._pool.at_address(gpu.pci)
                if new and new not in gpus and not self._objection(request, new):
                    gpus[at] = new
        self._hold(request, tuple(gpus))

    def _pin(self, request: Request) -> None:
        assert not isinstance(request.gpus, int)
        gpus: dict[str, AssignedGpu] = {}
        for name in request.gpus:
            if name in self._mute:
                self._short[request.name] = self._mute[name]
                continue
            gpu = self._pool.find(name)
            if gpu is None:
                self._errors[request.name] = self._not_found(name)
                return
            twice = f"{label(gpu)} is listed twice. Name it once." if gpu.uuid in gpus else ""
            if objection := twice or self._objection(request, gpu):
                self._errors[request.name] = objection
                return
            gpus[gpu.uuid] = gpu
        self._hold(request, tuple(gpus.values()))

    def _not_found(self, name: int | str) -> str:
        if isinstance(name, int):
            indices = _listed([card.index for card in self._pool.inventory.gpus])
            return f"there is no GPU {name}: this node has {indices}."
        return (
            f"{shorten(printable(name), 80)} is not the UUID of one GPU or MIG instance here. "
            "`trtllmd inventory` lists them."
        )

    def _objection(self, request: Request, gpu: AssignedGpu) -> str:
        card = self._pool.cards[gpu.card]
        if withheld := self._pool.withheld(gpu):
            return f"{label(gpu)} is {withheld}. Change that, or choose another."
        if card.mig and not gpu.parent:
            instances = ", ".join(instance.uuid for instance in card.mig_instances) or "none yet"
            return f"{label(gpu)} is in MIG mode. Name one of its instances ({instances})."
        if gpu.parent and (request.gpu_count > 1 or request.ranks > 1):
            # NCCL does not work between MIG instances.
            return "a slot on MIG has one instance and one rank. Use whole GPUs for more."
        if holder := self._holdings.obstacle(request, gpu):
            if holder.shared and request.shared:
                return f"it needs {_amount(request)}, and {self._holdings.use_of([gpu])}."
            one_shares = holder.shared or request.shared
            hint = " To share it, both must set gpu_memory or share_gpus." if one_shares else ""
            return f"{label(gpu)} already belongs to {holder.cited('gpus')}.{hint}"
        return ""

    def _count(self, request: Request) -> None:
        needed, room = request.gpu_count, self._holdings.room(request)
        lack = f"it needs {plural(needed, 'GPU')} and there {_are(room)} left for it"
        # A slot that can only wait takes its GPUs now, or later slots would leave it none.
        ailing = self._holdings.ailing(request)[: needed - room] if needed > room else []
        unmet = needed - room - len(ailing)
        if unmet > len(self._mute) and (request.memory or 0) > self._largest > 0:
            largest = format_size(self._largest)
            lack = f"it needs {_amount(request)} on each GPU, and none has over {largest}"
            self._errors[request.name] = f"{lack}. Lower gpu_memory, and raise gpus if it must."
            return
        if unmet > len(self._mute) and request.memory:
            lack = f"it needs {_amount(request)} on {plural(needed, 'GPU')}, and does not fit"
            way_out = "Lower a gpu_memory, or make more of these slots on demand."
            self._errors[request.name] = (
                f"{lack}: {self._holdings.use_of() or self._census}. {way_out}"
            )
            return
        if unmet > len(self._mute):
            rest = ", and other slots have the rest" if any(self._held.values()) else ""
            self._errors[request.name] = f"{lack}: {self._census}{rest}. {self._way_out}"
            return
        if unmet > 0:
            self._short[request.name] = f"{lack}: {next(iter(self._mute.values()))}"
        gpus = sorted([*self._holdings.choose(request), *ailing], key=lambda gpu: gpu.index or 0)
        self._hold(request, tuple(gpus))

    @cached_property
    def _largest(self) -> int:
        return max(map(self._pool.capacity, self._pool.cards), default=0)

    @cached_property
    def _census(self) -> str:
        pool = self._pool
        reasons = Counter(
            pool.withheld(pool.devices[uuid])
            or ("in MIG mode" if card.mig else "")
            or ("cordoned or faulty" if pool.trouble(pool.devices[uuid]) else "")
            for uuid, card in pool.cards.items()
        )
        parts = [f"{count} {reason}" for reason, count in reasons.items() if reason]
        return ", ".join([f"the node has {len(pool.inventory.gpus)}", *parts])

    @cached_property
    def _way_out(self) -> str:
        if self._pool.inventory.source == "virtual":
            return "Ask for fewer, remove a slot, or raise node.virtual_gpus."
        if any(card.mig_instances for card in self._pool.cards.values()):
            return "Ask for fewer, remove a slot, or name a MIG instance by its UUID."
        return "Ask for fewer, remove a slot, or set gpu_memory on the slots that may share."

    def _move(self, request: Request) -> None:
        gpus = self._held[request.name]
        self._hold(request, ())
        enough = request.gpu_count <= self._holdings.room(request)
        self._hold(request, self._holdings.choose(request) if enough else gpus)

    def _trouble(self, request: Request) -> str:
        return next(filter(None, map(self._pool.trouble, self._held.get(request.name, ()))), "")

    def _outcome(self, request: Request, free: str) -> Placement:
        if error := self._errors.get(request.name):
            hint = "" if isinstance(request.gpus, int) else f" Free GPUs: {free}."
            return Placement((), error + hint, Severity.ERROR)
        gpus = self._held.get(request.name, ())
        unplaced = self._short.get(request.name) or self._trouble(request)
        before = self._previous.get(request.name)
        # An edit that would trade a slot's working GPUs for a wait is refused.
        worked = before is not None and before.gpus and not before.unplaced
        moved = before is not None and {g.uuid for g in before.gpus} != {g.uuid for g in gpus}
        return Placement(gpus, unplaced, Severity.ABSENT if worked and moved else Severity.WARNING)


def _is_packed(request: Request) -> bool:
    return request.gpu_count == 1 and request.memory is not None


def _bulk(request: Request) -> float:
    return request.memory or request.share


def _amount(request: Request) -> str:
    return format_size(request.memory or 0)


def _listed(indices: Sequence[int]) -> str:
    return shorten(format_ranges(indices).replace(",", ", "), 200) or "none"


def _are(count: int) -> str:
    return {0: "are none", 1: "is only 1"}.get(count, f"are only {count}")
