"""The status as text: one row a slot, and under it whatever needs attention."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from trtllmd.common.net import host_and_port
from trtllmd.common.terminal import width
from trtllmd.common.text import plural, printable, shorten
from trtllmd.common.units import format_duration, format_ranges, format_size
from trtllmd.ctl.output import clock, table, wrap

if TYPE_CHECKING:
    from trtllmd.api.answers import FrontJson, GatewayJson, GpuNameJson, SlotJson, StatusJson

Columns = dict[str, list[object]]

_LOAD = ("RUN", "QUEUE", "TOK/S")
_TITLES = ("SLOT", "STATE", "MODEL", "GPUS", "HTTP", "GRPC", "UP", "RESTARTS", *_LOAD)
_ONLY_IF_USED = ("MODEL", "GRPC", *_LOAD)
_MIN_MODEL_WIDTH = 16
_EXPLAINABLE = ("failed", "backoff", "unhealthy")
GPU_SOURCES = {
    "virtual": "The GPUs are virtual: declared by node.virtual_gpus, not real cards.",
    "file": "The GPUs are those of an inventory file, not read from this node.",
}


def render(status: StatusJson, *, colour: bool = False) -> list[str]:
    slots, daemon = status["slots"], status["daemon"]
    gateway = daemon.get("gateway")  # Until `upgrade` has run, the daemon may not send it.
    columns = _fitted(slots, gateway)
    title, *body = table(_rows(columns), colour=colour)
    lines = [title] if slots else ["No slots: add one to the config, then `trtllmctl reload`."]
    for slot, row in zip(slots, body, strict=True):
        lines += [row, *_reason(slot)]
        if (load := slot["load"]) and load["queued"] and "QUEUE" not in columns:
            lines += wrap(f"{load['running']} running, {load['queued']} queued")
        lines += [line for remark in _troubles(slot) for line in wrap(remark, hang="    ")]
    fronts = {slot["replica_set"] or slot["name"]: slot["front"] for slot in slots}
    footer = [_front(name, front) for name, front in fronts.items() if front and front["waiting"]]
    if gateway:
        footer.append(_gateway(gateway, slots))
    if held := sum(_checkpoint_bytes(slot) + _standby_bytes(slot) for slot in slots):
        footer.append(f"Sleepers hold {format_size(held)} of host memory.")
    footer += daemon["pulls"]
    footer += [f"warning: {warning}" for warning in daemon["warnings"]]
    if daemon["stopping"]:
        footer.append("The daemon is shutting down.")
    if daemon["gpu_source"] in GPU_SOURCES:
        footer.append(GPU_SOURCES[daemon["gpu_source"]])
    if footer:
        lines += ["", *(line for text in footer for line in wrap(text, "", "  "))]
    return lines


def _fitted(slots: list[SlotJson], gateway: GatewayJson | None) -> Columns:
    """Returns the columns that fit the terminal. The least useful ones give way first."""
    cells = [_cells(slot, gateway) for slot in slots]
    columns = {title: [one[title] for one in cells] for title in _TITLES}
    for title in _ONLY_IF_USED:
        if all(cell is None for cell in columns[title]):
            del columns[title]
    models = [_model(slot) for slot in slots]

    def cut_models(size: int) -> None:
        if "MODEL" in columns:
            columns["MODEL"] = [model and _model_within(model, size) for model in models]

    def spare() -> int:
        return width() - max(map(len, table(_rows(columns))))

    cut_models(_MIN_MODEL_WIDTH)
    if spare() < 0:
        columns["GPUS"] = [_gpu_count(slot) for slot in slots]
    idle = [] if any(columns["RESTARTS"]) else [["RESTARTS"]]
    for titles in (*idle, ["TOK/S"], ["RUN", "QUEUE"], ["MODEL"]):
        if spare() < 0:
            columns = {title: one for title, one in columns.items() if title not in titles}
    used = max(len(str(cell)) for cell in ("MODEL", *columns.get("MODEL", ())))
    cut_models(max(used + spare(), _MIN_MODEL_WIDTH))
    return columns


def _rows(columns: Columns) -> list[tuple[object, ...]]:
    return [tuple(columns), *zip(*columns.values(), strict=True)]


def _cells(slot: SlotJson, gateway: GatewayJson | None) -> dict[str, object]:
    ports = {name: slot["ports"][name] for name in slot["listens"]}
    if front := slot["front"]:
        ports = {"http": front["port"], "grpc": front["grpc_port"] or ports.get("grpc")}
    elif gateway and slot["gateway"]:
        ports["http"] = gateway["port"]
    load = slot["load"]
    rate = load["tokens_per_second"] if load else None
    return {
        "SLOT": slot["name"],
        "STATE": slot["state"],
        "MODEL": _model(slot),
        "GPUS": gpu_list(slot["gpus"]) or None,
        "HTTP": ports.get("http"),
        "GRPC": ports.get("grpc"),
        "UP": None if slot["uptime"] is None else format_duration(slot["uptime"]),
        "RESTARTS": slot["restarts"],
        "RUN": load["running"] if load else None,
        "QUEUE": load["queued"] if load else None,
        "TOK/S": None if rate is None else f"{rate:.0f}",
    }


def _model(slot: SlotJson) -> str | None:
    model = slot.get("model")  # Until `upgrade` has run, the daemon may not send it.
    return printable(model["name"]) if model else None


def _model_within(name: str, size: int) -> str:
    """Shortens a path or an id by its first parts, and only then by its end."""
    parts = name.split("/")
    marked = (".../" + "/".join(parts[at:]) for at in range(1, len(parts)))
    return next((one for one in (name, *marked) if len(one) <= size), shorten(parts[-1], size))


def _front(name: str, front: FrontJson) -> str:
    grpc = f", gRPC {front['grpc_port']}" if front["grpc_port"] else ""
    waiting = f"; {plural(front['waiting'], 'request')} waiting"
    return f"front of {name}: {host_and_port(front['address'], front['port'])}{grpc}{waiting}"


def gpu_list(gpus: list[GpuNameJson]) -> str:
    """Lists the GPUs' indices, with a ? for each GPU that is gone."""
    known = [gpu["index"] for gpu in gpus if gpu["index"] is not None]
    parts = [format_ranges(known)] if known else []
    return ",".join(parts + ["?"] * (len(gpus) - len(known)))


def situation(slot: SlotJson) -> str:
    """Returns the reason for a slot's state, with the time so far if it is loading."""
    reason = slot["reason"] or ""
    if slot["state"] != "starting" or slot["loading_seconds"] is None:
        return reason
    so_far = f"{format_duration(slot['loading_seconds'])} so far"
    if slot["last_load_seconds"] is not None:
        so_far += f", last load {format_duration(slot['last_load_seconds'])}"
    return f"{reason.rstrip('.') or 'loading'} ({so_far})"


def remarks(slot: SlotJson) -> list[str]:
    found = _troubles(slot)
    if held := _checkpoint_bytes(slot):
        found.append(f"it holds {format_size(held)} of host memory")
    return found


def other_copies(slot: SlotJson) -> list[str]:
    """Describes each new or old copy that runs beside the slot's own, the newest first."""
    found = []
    # Until `upgrade` has run, the daemon may be one that shows only `other_copy`.
    for copy in slot.get("other_copies") or filter(None, [slot["other_copy"]]):
        where = f"GPUs {gpu_list(copy['gpus'])}, " if copy["gpus"] else ""
        where += f"port {copy['ports']['http']}"
        where += f", launch {copy['launch']}" if copy["launch"] else ""
        reason = f": {copy['reason']}" if copy["reason"] else ""
        found.append(f"{copy['role']} copy ({where}) is {copy['state']}{reason}")
    return found


def _checkpoint_bytes(slot: SlotJson) -> int:
    return (slot["on_demand"]["held_bytes"] or 0) if slot["on_demand"] else 0


def _standby_bytes(slot: SlotJson) -> int:
    standby = slot.get("standby")  # Until `upgrade` has run, the daemon may not send it.
    return (standby["held_bytes"] or 0) if standby else 0


def _troubles(slot: SlotJson) -> list[str]:
    found = []
    if (standby := slot.get("standby")) and slot["wanted"]:
        reason = f": {standby['reason']}" if standby["reason"] else ""
        found.append(f"standby {standby['state']}{reason}")
    found += other_copies(slot)
    if next_try := slot["next_try"]:
        wait = format_duration(round(max(next_try - time.time(), 0)))
        found.append(f"next try in {wait}, at {clock(next_try)[11:]}")
    if flapping := slot["flapping"]:
        failed, total = flapping["failed"], flapping["of"]
        found.append(f"flapping: {failed} of the last {total} probes failed ({failed / total:.0%})")
    if slot["drift"]:
        found.append(f"drift: {slot['drift']}")
    return found + [f"warning: {warning}" for warning in slot["warnings"]]


def _gateway(gateway: GatewayJson, slots: list[SlotJson]) -> str:
    place = host_and_port(gateway["address"], gateway["port"])
    keys = "no key needed" if gateway["keys"] is None else plural(len(gateway["keys"]), "key")
    line = f"gateway: {'https' if gateway['tls'] else 'http'}://{place}/v1, {keys}"
    offers = {slot["replica_set"] or slot["name"]: slot["gateway"] for slot in slots}
    waiting = sum(offer["waiting"] for offer in offers.values() if offer)
    return f"{line}; {plural(waiting, 'request')} waiting" if waiting else line


def _gpu_count(slot: SlotJson) -> str | None:
    return min(gpu_list(slot["gpus"]), plural(len(slot["gpus"]), "GPU"), key=len) or None


def _reason(slot: SlotJson) -> list[str]:
    is_awaited = (front := slot["front"] or slot.get("gateway")) and front["waiting"]
    if slot["state"] == "ready" or (slot["state"] == "sleeping" and not is_awaited):
        return []
    if slot["state"] not in _EXPLAINABLE:
        return wrap(situation(slot))
    # The command stays in one piece, so that it can be copied.
    command = printable(f"trtllmctl explain {slot['name']}")
    *lines, last = wrap(f"{situation(slot).rstrip('.')}:")
    fits = len(last) + 1 + len(command) <= width()
    return [*lines, f"{last} {command}"] if fits else [*lines, last, f"  {command}"]
