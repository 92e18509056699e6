"""The status as text: one row a slot, and under it whatever needs attention."""

from __future__ import annotations

import time
from itertools import product
from typing import TYPE_CHECKING

from trtllmd.common.net import host_and_port
from trtllmd.common.terminal import width
from trtllmd.common.text import plural, printable
from trtllmd.common.units import format_duration, format_ranges, format_size
from trtllmd.ctl.output import clock, table, wrap

if TYPE_CHECKING:
    from trtllmd.api.answers import FrontJson, SlotJson, StatusJson

_HEADER = ("SLOT", "STATE", "GPUS", "HTTP", "GRPC", "UP", "RESTARTS")
_LOAD_HEADER = ("RUN", "QUEUE", "TOK/S")
_EXPLAINABLE = ("failed", "backoff", "unhealthy")
GPU_SOURCES = {
    "virtual": "The GPUs are virtual: declared by node.virtual_gpus, not real cards.",
    "file": "The GPUs are those of an inventory file, not read from this node.",
}


def render(status: StatusJson, *, colour: bool = False) -> list[str]:
    slots, daemon = status["slots"], status["daemon"]
    # The widest form that fits. The load goes under its row if it has no room in it.
    loaded = any(slot["load"] for slot in slots)
    for gpus, with_load in product((gpu_list, _gpu_count), (True, False) if loaded else (False,)):
        header = _HEADER + _LOAD_HEADER * with_load
        rows = [header, *(_row(slot, gpus(slot)) + _load(slot) * with_load for slot in slots)]
        if max(map(len, table(rows))) <= width():
            break
    title, *body = table(rows, colour=colour)
    lines = [title] if slots else ["No slots: add one to the config, then `trtllmctl reload`."]
    for slot, row in zip(slots, body, strict=True):
        lines += [row, *_reason(slot)]
        if slot["load"] and not with_load:
            running, queued, rate = _load(slot)
            lines += wrap(
                f"{running} running, {queued} queued" + (f", {rate} tokens/s" if rate else "")
            )
        lines += [line for remark in remarks(slot) for line in wrap(remark, hang="    ")]
    fronts = {slot["replica_set"] or slot["name"]: slot["front"] for slot in slots if slot["front"]}
    footer = [_front(name, front) for name, front in fronts.items() if front]
    footer += daemon["pulls"]
    footer += [f"warning: {warning}" for warning in daemon["warnings"]]
    if daemon["stopping"]:
        footer.append("The daemon is shutting down.")
    if daemon["gpu_source"] in GPU_SOURCES:
        footer.append(GPU_SOURCES[daemon["gpu_source"]])
    if footer:
        lines += ["", *(line for text in footer for line in wrap(text, "", "  "))]
    return lines


def _front(name: str, front: FrontJson) -> str:
    grpc = f", gRPC {front['grpc_port']}" if front["grpc_port"] else ""
    waiting = f"; {plural(front['waiting'], 'request')} waiting" if front["waiting"] else ""
    return f"front of {name}: {host_and_port(front['address'], front['port'])}{grpc}{waiting}"


def gpu_list(slot: SlotJson) -> str | None:
    """A GPU that is gone has no index any more."""
    known = [gpu["index"] for gpu in slot["gpus"] if gpu["index"] is not None]
    parts = [format_ranges(known)] if known else []
    return ",".join(parts + ["?"] * (len(slot["gpus"]) - len(known))) or None


def situation(slot: SlotJson) -> str:
    """The reason for a slot's state, with the time so far if it is loading."""
    reason = slot["reason"] or ""
    if slot["state"] != "starting" or slot["loading_seconds"] is None:
        return reason
    so_far = f"{format_duration(slot['loading_seconds'])} so far"
    if slot["last_load_seconds"] is not None:
        so_far += f", last load {format_duration(slot['last_load_seconds'])}"
    return f"{reason.rstrip('.') or 'loading'} ({so_far})"


def remarks(slot: SlotJson) -> list[str]:
    found = []
    # Until `upgrade` has run, the daemon may be one that shows only `other_copy`.
    for copy in slot.get("other_copies") or filter(None, [slot["other_copy"]]):
        gpus = format_ranges(gpu["index"] for gpu in copy["gpus"] if gpu["index"] is not None)
        where = f"GPUs {gpus}, " if gpus else ""
        where += f"port {copy['ports']['http']}"
        where += f", launch {copy['launch']}" if copy["launch"] else ""
        reason = f": {copy['reason']}" if copy["reason"] else ""
        found.append(f"{copy['role']} copy ({where}) is {copy['state']}{reason}")
    if (on_demand := slot["on_demand"]) and on_demand["held_bytes"]:
        found.append(f"its checkpoint holds {format_size(on_demand['held_bytes'])} of host memory")
    if next_try := slot["next_try"]:
        wait = format_duration(round(max(next_try - time.time(), 0)))
        found.append(f"next try in {wait}, at {clock(next_try)[11:]}")
    if flapping := slot["flapping"]:
        failed, total = flapping["failed"], flapping["of"]
        found.append(f"flapping: {failed} of the last {total} probes failed ({failed / total:.0%})")
    if slot["drift"]:
        found.append(f"drift: {slot['drift']}")
    return found + [f"warning: {warning}" for warning in slot["warnings"]]


def _gpu_count(slot: SlotJson) -> str | None:
    return min(gpu_list(slot) or "", plural(len(slot["gpus"]), "GPU"), key=len) or None


def _row(slot: SlotJson, gpus: str | None) -> tuple[object, ...]:
    ports = {name: slot["ports"][name] for name in slot["listens"]}
    up = None if slot["uptime"] is None else format_duration(slot["uptime"])
    name, state = slot["name"], slot["state"]
    return name, state, gpus, ports.get("http"), ports.get("grpc"), up, slot["restarts"]


def _load(slot: SlotJson) -> tuple[object, ...]:
    if not (load := slot["load"]):
        return None, None, None
    rate = load["tokens_per_second"]
    return load["running"], load["queued"], None if rate is None else f"{rate:.0f}"


def _reason(slot: SlotJson) -> list[str]:
    if slot["state"] == "ready":
        return []
    if slot["state"] not in _EXPLAINABLE:
        return wrap(situation(slot))
    # The command stays in one piece, so that it can be copied.
    command = printable(f"trtllmctl explain {slot['name']}")
    *lines, last = wrap(f"{situation(slot).rstrip('.')}:")
    fits = len(last) + 1 + len(command) <= width()
    return [*lines, f"{last} {command}"] if fits else [*lines, last, f"  {command}"]
