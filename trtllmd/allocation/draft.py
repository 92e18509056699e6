"""Who holds which GPU while a plan is being made, and the best of those that are left."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable

from trtllmd.allocation.assignment import AssignedGpu
from trtllmd.allocation.pool import Pool
from trtllmd.allocation.request import Request
from trtllmd.allocation.topology import best_set
from trtllmd.gpu.inventory import Gpu

_SHORTLIST = 32  # more than a real node has; it bounds the work for an invented one


class Draft:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._holders: dict[str, dict[str, Request]] = defaultdict(dict)
        whole = [pool.devices[uuid] for uuid, card in pool.cards.items() if not card.mig]
        self._allowed = [gpu for gpu in whole if not pool.withheld(gpu)]
        self._sound = {gpu.uuid for gpu in self._allowed if not pool.trouble(gpu)}
        self._cards = {pool.cards[uuid].index: pool.cards[uuid] for uuid in self._sound}
        self._flat = not any(gpu.peers or gpu.numa_node is not None for gpu in self._cards.values())
        # The indices that a count can be met from, by how many slots share them.
        self._open: dict[int, list[int]] = defaultdict(list, {0: sorted(self._cards)})

    @property
    def free(self) -> list[int]:
        return self._open[0]

    def obstacle(self, request: Request, gpu: AssignedGpu) -> Request | None:
        """A slot that keeps `request` off this GPU."""
        holder = next(iter(self._holders[gpu.uuid].values()), None)
        return None if holder is None or (holder.shared and request.shared) else holder

    def ailing(self, request: Request) -> list[AssignedGpu]:
        """The GPUs that only a cordon or a fault keeps from `request`."""
        unsound = (gpu for gpu in self._allowed if gpu.uuid not in self._sound)
        return [gpu for gpu in unsound if not self.obstacle(request, gpu)]

    def room(self, request: Request) -> int:
        return sum(map(len, self._open.values())) if request.shared else len(self.free)

    def take(self, request: Request, gpus: Iterable[AssignedGpu]) -> None:
        for gpu in gpus:
            self._unlist(gpu)
            self._holders[gpu.uuid][request.name] = request
            self._list(gpu)

    def release(self, request: Request, gpus: Iterable[AssignedGpu]) -> None:
        for gpu in gpus:
            self._unlist(gpu)
            del self._holders[gpu.uuid][request.name]
            self._list(gpu)

    def choose(self, request: Request) -> tuple[AssignedGpu, ...]:
        """The least shared GPUs and, among those, the best connected. Perhaps too few."""
        chosen: list[Gpu] = []
        for sharers in sorted(self._open) if request.shared else [0]:
            indices, needed = self._open[sharers], request.gpu_count - len(chosen)
            if self._flat or len(indices) <= needed:
                chosen += [self._cards[index] for index in indices[:needed]]
            elif needed:
                shortlist = indices[: max(_SHORTLIST, 2 * needed)]
                chosen += best_set([self._cards[index] for index in shortlist], needed, chosen)
        chosen.sort(key=lambda card: card.index)
        return tuple(self._pool.devices[card.uuid] for card in chosen)

    def _list(self, gpu: AssignedGpu) -> None:
        if (indices := self._open_list(gpu)) is not None:
            insort(indices, self._pool.cards[gpu.uuid].index)

    def _unlist(self, gpu: AssignedGpu) -> None:
        if (indices := self._open_list(gpu)) is not None:
            del indices[bisect_left(indices, self._pool.cards[gpu.uuid].index)]

    def _open_list(self, gpu: AssignedGpu) -> list[int] | None:
        holders = self._holders[gpu.uuid]
        exclusive = holders and not next(iter(holders.values())).shared
        return None if exclusive or gpu.uuid not in self._sound else self._open[len(holders)]
