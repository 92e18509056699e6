"""Who holds which GPU while a plan is being made, and the best of those that are left."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence

from trtllmd.allocation.assignment import AssignedGpu
from trtllmd.allocation.packing import pack
from trtllmd.allocation.pool import Pool, label
from trtllmd.allocation.request import Request
from trtllmd.allocation.topology import best_set
from trtllmd.common.units import format_size
from trtllmd.gpu.inventory import Gpu

_SHORTLIST = 32  # No real node has more GPUs. This bounds the work for an invented one.


class Holdings:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._holders: dict[str, dict[str, Request]] = defaultdict(dict)
        whole = [pool.devices[uuid] for uuid, card in pool.cards.items() if not card.mig]
        self._allowed = [gpu for gpu in whole if not pool.withheld(gpu)]
        self._sound = {gpu.uuid for gpu in self._allowed if not pool.trouble(gpu)}
        self._cards = {pool.cards[uuid].index: pool.cards[uuid] for uuid in self._sound}
        self._flat = not any(gpu.peers or gpu.numa_node is not None for gpu in self._cards.values())
        # A slot that asks for a number of GPUs can have those with these indices.
        self.free = sorted(self._cards)
        self._shared: list[int] = []
        self._declared: dict[str, int] = defaultdict(int)
        self._shares: dict[str, float] = defaultdict(float)

    def holders(self, gpu: AssignedGpu) -> list[Request]:
        return list(self._holders[gpu.uuid].values())

    def obstacle(self, request: Request, gpu: AssignedGpu) -> Request | None:
        """Returns a slot that keeps `request` off this GPU, or `request` if it is too large."""
        holders = self._holders[gpu.uuid].values()
        if (first := next(iter(holders), None)) and not (first.shared and request.shared):
            return first
        return None if (request.memory or 0) <= self._left(gpu.uuid) else first or request

    def ailing(self, request: Request) -> list[AssignedGpu]:
        """Returns the GPUs that only a cordon or a fault keeps from `request`."""
        unsound = (gpu for gpu in self._allowed if gpu.uuid not in self._sound)
        return [gpu for gpu in unsound if not self.obstacle(request, gpu)]

    def room(self, request: Request) -> int:
        return sum(map(len, self._tiers(request)))

    def take(self, request: Request, gpus: Iterable[AssignedGpu]) -> None:
        for gpu in gpus:
            self._unlist(gpu)
            self._holders[gpu.uuid][request.name] = request
            self._count(request, gpu, 1)
            self._list(gpu)

    def release(self, request: Request, gpus: Iterable[AssignedGpu]) -> None:
        for gpu in gpus:
            self._unlist(gpu)
            del self._holders[gpu.uuid][request.name]
            self._count(request, gpu, -1)
            self._list(gpu)

    def choose(self, request: Request) -> tuple[AssignedGpu, ...]:
        """Returns the best connected of the GPUs that suit it best, and perhaps too few."""
        chosen: list[Gpu] = []
        for indices in self._tiers(request):
            needed = request.gpu_count - len(chosen)
            if self._flat or len(indices) <= needed:
                chosen += [self._cards[index] for index in indices[:needed]]
            elif needed:
                shortlist = indices[: max(_SHORTLIST, 2 * needed)]
                chosen += best_set([self._cards[index] for index in shortlist], needed, chosen)
        chosen.sort(key=lambda card: card.index)
        return tuple(self._pool.devices[card.uuid] for card in chosen)

    def pack(self, sizes: Sequence[int]) -> list[AssignedGpu] | None:
        """Returns a GPU for each of these, the largest first, if all can be fitted in at once."""
        used = [self._cards[index].uuid for index in self._shared]
        empty = [self._cards[index].uuid for index in self.free]
        empty.sort(key=lambda uuid: -self._left(uuid))
        cards = pack(sizes, [*map(self._left, used)], [*map(self._left, empty)])
        return None if cards is None else [self._pool.devices[(used + empty)[at]] for at in cards]

    def use_of(self, gpus: Iterable[AssignedGpu] | None = None) -> str:
        """Says who has how much of each of these GPUs, or of all that a slot may have."""

        def use(gpu: AssignedGpu) -> str:
            holders = self._holders[gpu.uuid].values()
            if whole := next((one for one in holders if not one.shared), None):
                return f"{label(gpu)} belongs to {whole.name}"
            sizes = (f"{one.name} {format_size(one.memory)}" for one in holders if one.memory)
            others = f" ({taken})" if (taken := ", ".join(sizes)) else ""
            return f"{label(gpu)} has {format_size(self._left(gpu.uuid))} left{others}"

        return "; ".join(map(use, self._allowed[:_SHORTLIST] if gpus is None else gpus))

    def _count(self, request: Request, gpu: AssignedGpu, sign: int) -> None:
        self._declared[gpu.uuid] += sign * (request.memory or 0)
        self._shares[gpu.uuid] += sign * request.share

    def _left(self, uuid: str) -> int:
        return self._pool.capacity(uuid) - self._declared[uuid]

    def _tiers(self, request: Request) -> list[list[int]]:
        """Returns the indices of the GPUs open to the request, in groups, the best group first.

        A slot that shares takes the fullest card that it fits on, and an empty one only after
        those.
        """
        if not request.shared:
            return [self.free]
        size, by_spare = request.memory or 0, defaultdict(list)
        for index in self._shared:
            uuid = self._cards[index].uuid
            if (left := self._left(uuid) - size) >= 0:
                shares = round(self._shares[uuid] + request.share, 6)
                by_spare[left - shares * self._pool.capacity(uuid)].append(index)
        free = self.free
        if size:
            free = [index for index in free if self._left(self._cards[index].uuid) >= size]
        # The shares in servers' own flags rule out no card, but a card that they fit on is better.
        within = (by_spare[spare] for spare in sorted(by_spare) if spare >= 0)
        beyond = (by_spare[spare] for spare in sorted(by_spare, reverse=True) if spare < 0)
        return [*within, free, *beyond]

    def _list(self, gpu: AssignedGpu) -> None:
        if (indices := self._open_list(gpu)) is not None:
            insort(indices, self._pool.cards[gpu.uuid].index)

    def _unlist(self, gpu: AssignedGpu) -> None:
        if (indices := self._open_list(gpu)) is not None:
            del indices[bisect_left(indices, self._pool.cards[gpu.uuid].index)]

    def _open_list(self, gpu: AssignedGpu) -> list[int] | None:
        first = next(iter(self._holders[gpu.uuid].values()), None)
        if gpu.uuid not in self._sound:
            return None
        return self.free if first is None else self._shared if first.shared else None
