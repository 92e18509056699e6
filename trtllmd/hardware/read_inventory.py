"""Reads the inventory from NVML, in the monitor process."""

from collections.abc import Collection
from typing import NamedTuple

import pynvml

from trtllmd.common.threads import ThreadedCall, wait_for_all
from trtllmd.gpu import sysfs
from trtllmd.hardware import nvml
from trtllmd.hardware.nvml import Json


class _Card(NamedTuple):
    handle: nvml.Handle
    fields: Json
    ends: set[str]


def survey(patience: float, skip: Collection[int], count: int) -> Json:
    """Returns the fields of an `Inventory`. `patience` is the timeout for a card.

    The indices in `skip` are left unopened, provided that there still are `count` cards.
    """
    try:
        nvml.start()
        found = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError_LibraryNotFound:
        return {"error": "no NVIDIA driver is installed (libnvidia-ml.so.1 was not found)"}
    except pynvml.NVMLError as error:
        return {"error": _explain(error), "may_appear": True}
    if not found:
        return {"error": "the NVIDIA driver sees no GPU", "may_appear": True}

    wanted = [index for index in range(found) if found != count or index not in skip]
    calls = {index: ThreadedCall(_read, index) for index in wanted}
    wait_for_all(calls.values(), patience)
    if calls and not any(call.finished.is_set() for call in calls.values()):
        return {"error": "NVML does not answer for any GPU", "may_appear": True}
    cards = {index: call.value for index, call in calls.items() if call.value}
    peers = {
        index: ThreadedCall(_peers, card, list(cards.values())) for index, card in cards.items()
    }
    wait_for_all(peers.values(), patience)
    gpus = [
        {"index": index, **cards[index].fields, "peers": peers[index].value or {}}
        if index in cards
        else {"index": index, "uuid": "", "error": _failure(calls.get(index))}
        for index in range(found)
    ]
    return {
        "driver": nvml.ask("nvmlSystemGetDriverVersion") or "",
        "nvswitch": sysfs.has_nvswitch()
        or any(nvml.SWITCH in card.ends for card in cards.values()),
        "gpus": gpus,
    }


def _read(index: int) -> _Card:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    return _Card(handle, nvml.describe(handle), nvml.nvlink_ends(handle))


def _peers(card: _Card, cards: Collection[_Card]) -> Json:
    peers = {}
    for other in cards:
        if other is not card:
            wired = other.fields["pci"] in card.ends or nvml.SWITCH in card.ends & other.ends
            peers[other.fields["uuid"]] = nvml.link(card.handle, other.handle, wired)
    return peers


def _failure(call: ThreadedCall[_Card] | None) -> str:
    if call is None:
        return sysfs.LEFT_ALONE
    if call.error is None:
        return "NVML hangs on it"
    if isinstance(call.error, pynvml.NVMLError_NoPermission):
        return sysfs.FORBIDDEN
    return sysfs.LOST if nvml.is_lost(call.error) else f"NVML says: {call.error}"


def _explain(error: Exception) -> str:
    if isinstance(error, pynvml.NVMLError_DriverNotLoaded):
        return "the NVIDIA driver is not loaded"
    if isinstance(error, pynvml.NVMLError_LibRmVersionMismatch):
        return "the NVIDIA driver was upgraded under the running kernel, which needs a reboot"
    if isinstance(error, pynvml.NVMLError_NoPermission):
        return "this user may not open /dev/nvidia*"
    return f"NVML did not start ({error})"
