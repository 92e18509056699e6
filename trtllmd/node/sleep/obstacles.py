"""Says why a request would not wake an on-demand slot, before any has had to find out."""

from functools import partial

from trtllmd.allocation.claims import Claim, Claims, Kind
from trtllmd.allocation.gpus import SPREAD
from trtllmd.diagnose.failures import Failure
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.slots import Slots
from trtllmd.slot.machine import ASLEEP, Phase
from trtllmd.slot.slot import Slot


class WakeObstacles:
    def __init__(self, slots: Slots, claims: Claims, gpus: GpuWatch) -> None:
        self._slots, self._claims, self._gpus = slots, claims, gpus

    def of(self, slot: Slot) -> str | None:
        if not slot.blueprint.settings.on_demand:
            return None
        if mover := self._mover_onto(slot):
            return (
                f"it can't wake, as {mover} has moved to its GPU; `trtllmctl restart {mover}` "
                "gives that back once another is free"
            )
        if slot.phase in ASLEEP and (trouble := self._lack_of_gpus(slot)):
            return f"it can't wake, as {trouble}"
        if slot.phase is Phase.SLEEPING and (failure := _failed_load(slot)):
            return f"its last start failed: {failure.cause}"
        return None

    def _lack_of_gpus(self, sleeper: Slot) -> str | None:
        """Returns why the always-on slots leave the sleeper too few usable GPUs, if they do."""
        pool, blueprint = self._gpus.pool(), sleeper.blueprint
        if blueprint.settings.has_pinned_gpus:
            return next(filter(None, map(pool.trouble, blueprint.assignment.gpus)), None)
        stays = partial(self._stays_beside, sleeper)
        usable = self._claims.with_room(blueprint.assignment, pool, stays)
        if len(usable) >= blueprint.runtime().gpu_count:
            return None
        troubles = map(pool.trouble, (*pool.whole_cards(), *blueprint.assignment.gpus))
        is_shared = any(one.blueprint.assignment.shared for one in self._slots)
        return next(filter(None, troubles), SPREAD if is_shared else None)

    def _stays_beside(self, sleeper: Slot, claim: Claim) -> bool:
        is_other = claim.kind is Kind.PLANNED and claim.slot != sleeper.name
        return is_other and self._slots[claim.slot].wanted

    def _mover_onto(self, sleeper: Slot) -> str | None:
        """Returns the always-on slot that a bad card has driven into a pinned sleeper's room."""
        stays, place = partial(self._stays_beside, sleeper), sleeper.blueprint.assignment
        claims = self._claims.in_the_way(place, stays) if isinstance(place.requested, tuple) else ()
        return next((one.slot for one in claims if isinstance(one.assignment.requested, int)), None)


def _failed_load(slot: Slot) -> Failure | None:
    """Returns the failure of the slot's last launch, if that never came up and nothing changed."""
    stored = slot.history.stored
    last = stored.failures[0] if stored.failures and slot.lifecycle.failures else None
    return last if last and (last.launch, last.phase) == (stored.launches, "load") else None
