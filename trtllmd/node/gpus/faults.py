"""What follows a GPU's fault: a cordon if it is the card's, a probe if it is the server's."""

import time

from trtllmd.diagnose import failures
from trtllmd.gpu.inventory import GpuFault
from trtllmd.gpu.recovery import NEEDS_DRAIN, NEEDS_RESET
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.slots import Slots
from trtllmd.state.eventlog import EventLog
from trtllmd.state.live_config import LiveConfig
from trtllmd.state.records import Cordon

_XID_QUIET = 60.0  # one faulting kernel can raise the same XID hundreds of times


class GpuFaults:
    def __init__(self, gpus: GpuWatch, slots: Slots, config: LiveConfig, events: EventLog) -> None:
        self._gpus, self._slots, self._config, self._events = gpus, slots, config, events
        self._announced: dict[tuple[str | None, str], float] = {}

    def handle(self, fault: GpuFault) -> None:
        what = {
            "xid": f"XID {fault.xid}",
            "ecc": "an uncorrectable ECC error",
            "lost": "the card is lost",
            "unavailable": "the card has become unavailable",
            "advice": "the card needs attention",
        }[fault.kind]
        what += f"; the driver says: {fault.recovery}" if fault.recovery else ""
        listed = fault.kind not in ("xid", "advice") or fault.xid in self._config.node.hardware_xids
        if listed or fault.recovery in NEEDS_RESET:
            self._on_hardware_fault(fault.uuid, what)
            return
        if fault.recovery in NEEDS_DRAIN:
            self._cordon(fault.uuid, what)
        self._on_survivable_fault(fault, what)

    def _cordon(self, card: str, what: str) -> None:
        earlier = self._gpus.cordons.get(card)
        if earlier is None or earlier.by_hand:
            self._gpus.set_cordon(card, Cordon(reason=what, time=time.time(), by_hand=False))
            self._events.add("gpu", f"{card} is cordoned: {what}", warning=True)
            self._gpus.refresh_soon()

    def _on_hardware_fault(self, card: str, what: str) -> None:
        self._cordon(card, what)
        failure = failures.gpu_fault(card, what)
        for copy in self._slots.on_card(card):
            copy.fail(failure)
            # The fault may have killed the group before its event reached us.
            if copy.launch and copy.launch.record.condemned is None:
                copy.launch.note_failure(failure)

    def _on_survivable_fault(self, fault: GpuFault, what: str) -> None:
        listed = fault.xid in self._config.node.application_xids
        kind = "an application's fault" if listed else "in neither list"
        line = f"{what} on {fault.uuid}" + (f" ({kind})" if fault.kind == "xid" else "")
        copies = self._slots.on_card(fault.uuid)
        for copy in copies:
            assert copy.launch and copy.health
            copy.launch.note_xid(line)
            if not fault.recovery:
                copy.health.notice(f"xid-{fault.xid}", line, failures.XID_ADVICE)
            copy.health.probe_now()
        now = time.monotonic()
        self._announced = {key: at for key, at in self._announced.items() if now - at < _XID_QUIET}
        for name in (copy.name for copy in copies) if copies else [None]:
            if (name, line) not in self._announced:
                self._announced[name, line] = now
                self._events.add("gpu", line, slot=name, warning=True)
