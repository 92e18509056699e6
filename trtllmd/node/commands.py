"""Commands to slots and GPUs. Each is only an input, and the caller watches what follows."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from trtllmd.allocation.assignment import AssignedGpu
from trtllmd.allocation.pool import label
from trtllmd.common.record import changed
from trtllmd.common.tasks import first
from trtllmd.node.admission import NodeAdmission
from trtllmd.node.changes.reconciler import Reconciler
from trtllmd.node.errors import NotFound, Refused
from trtllmd.node.gate import Gate
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.sleep.commands import SleepCommands
from trtllmd.node.slots import Slots
from trtllmd.slot import waits
from trtllmd.slot.machine import Phase
from trtllmd.slot.resume import STOPPED_BY_OPERATOR
from trtllmd.slot.slot import Slot
from trtllmd.slot.waits import Result
from trtllmd.state.eventlog import EventLog
from trtllmd.state.node_file import NodeFile
from trtllmd.state.records import Cordon

Verb = Literal["start", "stop", "restart"]
_SURVEY_TIMEOUT = 2.0  # A restart or a drain goes ahead if the disk takes longer to answer.


class Commands:
    def __init__(
        self,
        slots: Slots,
        gpus: GpuWatch,
        reconciler: Reconciler,
        gate: Gate,
        admission: NodeAdmission,
        sleep_commands: SleepCommands,
        node_file: NodeFile,
        events: EventLog,
    ) -> None:
        self._slots, self._gpus, self._reconciler = slots, gpus, reconciler
        self._gate, self._admission, self._sleep_commands = gate, admission, sleep_commands
        self._node_file, self._events = node_file, events

    async def act(
        self, verb: Verb, slots: Sequence[Slot], uid: int | None, *, wait: bool
    ) -> list[Result]:
        if verb == "restart":
            await first(self._refuse_hopeless_restart(slots), timeout=_SURVEY_TIMEOUT)
        if verb != "stop":
            self._refuse_if_leaving(slots)
        staying = [slot.name for slot in slots if not slot.leaving]
        self._node_file.set_stopped(staying, stopped=verb == "stop")
        failed = [slot for slot in slots if slot.phase is Phase.FAILED or slot.failed_wake]
        for slot in slots:
            self._events.add("command", verb, slot=slot.name, uid=uid)
            if verb == "start":
                slot.start("an operator started it")
            elif verb == "stop":
                slot.stop(STOPPED_BY_OPERATOR)
            else:
                slot.restart("an operator restarted it")
        self._reconciler.run()  # A stop ends a change before a start could overtake it.
        if verb != "stop":
            self._admission.look_again()
        # A sleeper that has failed would only go back to sleep, which shows nothing.
        sleepers = [slot for slot in failed if verb != "stop" and slot.blueprint.settings.on_demand]
        tried = {slot: self._sleep_commands.wish(slot, awake=True) for slot in sleepers}
        until = waits.until_down if verb == "stop" else waits.until_up
        watched = asyncio.gather(*(tried.get(one, partial(until, one))() for one in slots if wait))
        results, unsaved = await asyncio.gather(watched, self._node_file.flush())
        results = results or [waits.result(slot, True) for slot in slots]
        if unsaved and verb == "stop":
            return [
                replace(r, warning="; ".join(filter(None, (r.warning, unsaved)))) for r in results
            ]
        return results

    async def wait(self, slots: Sequence[Slot], timeout: float | None) -> list[Result]:
        async def decided() -> None:
            while not all(map(waits.is_decided, slots)):
                for slot in slots:
                    await slot.changed.until(partial(waits.is_decided, slot))

        await first(decided(), timeout=timeout)
        return [waits.present_result(slot) for slot in slots]

    async def cordon(
        self, gpu: AssignedGpu, reason: str, uid: int | None, *, drain: bool
    ) -> tuple[str, list[Result]]:
        """Cordons the card. With `drain`, it also waits while `decide` moves the servers off."""
        self._events.add("command", f"cordon {gpu.uuid}{' --drain' if drain else ''}", uid=uid)
        new = Cordon(reason=reason or "by an operator", time=time.time(), by_hand=True)
        # A caller who leaves while the slots' files are looked at must not call the cordon off.
        users, stranded = await asyncio.shield(self._set_cordon(gpu, new, drain=drain))
        message, leaving = f"{label(gpu)} is cordoned.", users if drain and not stranded else []
        if users and not leaving:
            message += f" Still on it, until the next start: {', '.join(s.name for s in users)}."
        moves = asyncio.gather(*(self._left(slot, gpu.uuid) for slot in leaving))
        stored, released = self._node_file.flush(), self._gpus.released()
        results, unsaved, _ = await asyncio.gather(moves, stored, released)
        return f"{message} {unsaved}." if unsaved else message, stranded or results

    async def _set_cordon(
        self, gpu: AssignedGpu, new: Cordon, *, drain: bool
    ) -> tuple[list[Slot], list[Result]]:
        """Cordons the card. Returns its slots, and the failures that keep it from being drained."""
        stranded = await self._stranded(self._users_of(gpu)) if drain else []
        users, cordon = self._users_of(gpu), self._gpus.cordons.get(gpu.uuid, new)
        drains = cordon.drains or (drain and not stranded)
        self._gpus.set_cordon(gpu.uuid, changed(cordon, drains=drains))
        self._reconciler.run()
        return users, stranded

    def _users_of(self, gpu: AssignedGpu) -> list[Slot]:
        names = (copy.name for copy in self._slots.on_card(gpu.uuid) if copy.lifecycle.wanted)
        return [self._slots[name] for name in dict.fromkeys(names)]

    async def _stranded(self, slots: Sequence[Slot]) -> list[Result]:
        """Returns a failure for each healthy server that could start on no card, for its files."""
        found = []

        async def look() -> None:
            for slot in (one for one in slots if one.phase is Phase.READY):
                if lack := await self._gate.lack_of_files(slot.blueprint):
                    reason = f"it could not start again, so nothing was drained: {lack}. "
                    found.append(waits.result(slot, False, f"{reason}Mend that, or stop the slot"))

        await first(look(), timeout=_SURVEY_TIMEOUT)
        return found

    async def _left(self, slot: Slot, card: str) -> Result:
        """Waits for the slot to leave the card.

        The drain has worked once the card is free, even if the slot has nowhere to go.
        """
        launches = [copy.launch for copy in self._slots.on_card(card) if copy.name == slot.name]

        def holders() -> list[Phase]:
            return [copy.phase for copy in self._slots.on_card(card) if copy.name == slot.name]

        await self._slots.changed.until(
            lambda: set(holders()) <= {Phase.STUCK} or card not in self._gpus.draining
        )
        if holders():
            return self._stayed(slot, card)
        up = await waits.until_up(slot) if slot.wanted else waits.result(slot, True)
        warning = next(filter(None, (one.record.stop_warning for one in launches if one)), None)
        return replace(
            waits.result(slot, True) if slot.phase is Phase.WAITING else up, warning=warning
        )

    def _stayed(self, slot: Slot, card: str) -> Result:
        """Returns why the slot is still on a card that was to be drained."""
        if card in self._gpus.draining:
            return waits.result(slot, False)
        setback = self._reconciler.failed_drains.get(card)
        if setback is None or card not in self._gpus.cordons:
            return waits.result(slot, False, "its GPU was uncordoned first")
        reason = f"it stays on the card, as the new copy of {setback.slot} did not come up: "
        reason += f"{setback.reason}. Drain again once that is mended, or stop the slot"
        return waits.result(
            slot, False, reason, setback.failure if setback.slot == slot.name else None
        )

    async def uncordon(self, gpu: AssignedGpu, uid: int | None) -> str:
        self._events.add("command", f"uncordon {gpu.uuid}", uid=uid)
        was = gpu.uuid in self._gpus.cordons
        self._gpus.set_cordon(gpu.uuid, None)
        self._gpus.refresh_soon()
        self._admission.look_again()
        self._slots.note_change(None)
        await self._node_file.flush()
        pool = self._gpus.pool()
        trouble = pool.trouble(gpu) if gpu.uuid in pool.devices else "it is missing"
        message = f"{label(gpu)} " + ("is no longer cordoned" if was else "was not cordoned")
        return f"{message}. When last seen: {trouble}." if trouble else f"{message}."

    async def _refuse_hopeless_restart(self, slots: Sequence[Slot]) -> None:
        """Keeps a restart from ending a healthy server that could not be started again."""
        # A sleeper chooses its GPUs only when it wakes.
        checks = {
            Phase.READY: self._gate.restart_obstacle,
            Phase.SUSPENDED: self._gate.lack_of_files,
        }
        for slot in slots:
            if slot.phase in checks and (lack := await checks[slot.phase](slot.blueprint)):
                raise Refused(
                    f"{slot.name} could not start again, so nothing was restarted: {lack}. "
                    "Mend that first, or stop the slot."
                )

    def _refuse_if_leaving(self, slots: Sequence[Slot]) -> None:
        if self._slots.closing:
            raise Refused("the daemon is stopping.")
        for slot in slots:
            if slot.leaving:
                raise NotFound(f"{slot.name} was removed from the config, and is only draining.")
