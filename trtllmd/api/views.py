"""The node as JSON. Every piece of free text passes through the redactor here."""

import os
import time
from dataclasses import asdict, dataclass, field
from typing import cast

from trtllmd import __version__
from trtllmd.allocation.assignment import AssignedGpu
from trtllmd.allocation.claims import Kind
from trtllmd.allocation.pool import Pool
from trtllmd.api.answers import (
    ContainerJson,
    CopyJson,
    CordonJson,
    DaemonJson,
    EndpointJson,
    EndpointsJson,
    EventJson,
    ExplainJson,
    FailureJson,
    FlappingJson,
    FrontJson,
    GatewayJson,
    GpuJson,
    GpuMemoryJson,
    GpuNameJson,
    GpusJson,
    HistoryJson,
    LoadJson,
    ModelJson,
    NoticeJson,
    OfferJson,
    OnDemandJson,
    OutageJson,
    PulledJson,
    PullJson,
    ReloadJson,
    RequestJson,
    ResultJson,
    ResultsJson,
    SlotJson,
    StandbyJson,
    StatusJson,
    VersionJson,
)
from trtllmd.common.net import reach
from trtllmd.common.text import plural
from trtllmd.containers.engine import engine_name
from trtllmd.diagnose.failures import Failure
from trtllmd.gpu.inventory import GpuUsage
from trtllmd.logs.writer import CURRENT
from trtllmd.node.changes.outcomes import ReloadReport
from trtllmd.node.changes.prefetch import Pulled
from trtllmd.node.node import Node
from trtllmd.node.sleep.traffic import Wakes
from trtllmd.node.status import next_step
from trtllmd.slot.copy import Copy, Role
from trtllmd.slot.machine import ASLEEP, SERVING, Phase
from trtllmd.slot.outage import seconds_down
from trtllmd.slot.slot import Slot, shown_role
from trtllmd.slot.waits import Result

_EXPLAINED_EVENTS = 60


@dataclass
class DaemonFacts:
    keeper_pid: int
    respawns: int
    started: float = field(default_factory=time.monotonic)


class Views:
    def __init__(self, node: Node, daemon: DaemonFacts) -> None:
        self._node, self._facts, self._redact = node, daemon, node.secrets.redact

    def status(self, slots: list[Slot]) -> StatusJson:
        return {"daemon": self._daemon(), "slots": [self.slot(slot) for slot in slots]}

    def _daemon(self) -> DaemonJson:
        status = self._node.status
        return {
            "pid": os.getpid(),
            "version": __version__,
            "keeper_pid": self._facts.keeper_pid,
            "uptime": time.monotonic() - self._facts.started,
            "respawns": self._facts.respawns,
            "containment": status.containment(),
            "config": self._node.drafts.path,
            "gpu_source": status.gpu_source,
            "stopping": self._node.slots.closing,
            "pulls": self._node.pulls.progress,
            "changing": status.changing(),
            "unapplied": {slot: self._redact(why) for slot, why in status.unapplied().items()},
            "haproxy_pid": self._node.fronts.proxy.pid,
            "gateway": self._gateway(),
            "warnings": [self._redact(warning) for warning in status.warnings()],
        }

    def slot(self, slot: Slot) -> SlotJson:
        lifecycle, launch, history = slot.lifecycle, slot.launch, slot.history.stored
        blueprint, status, now = slot.current, self._node.status, time.monotonic()
        assignment, ready = blueprint.assignment, launch.record.ready if launch else None
        loading = now - launch.record.started if launch and slot.phase is Phase.LOADING else None
        seen_namespace = launch.record.mpi_namespace if launch else None
        spec, next_try = slot.spec, slot.next_try
        others = [self._copy(c) for c in reversed(slot.copies[1:]) if c.role is not Role.STANDBY]
        excess = self._node.memory_use.excess(launch) if launch else None
        return {
            "name": slot.name,
            "replica_set": blueprint.settings.replica_set,
            "runtime": blueprint.settings.runtime,
            "state": slot.phase.state,
            "reason": self._text(lifecycle.reason),
            "wanted": slot.wanted,
            "since": time.time() - (now - lifecycle.since),
            "next_try": None if next_try is None else time.time() + next_try - now,
            "uptime": now - ready if ready and slot.phase in SERVING else None,
            "loading_seconds": loading,
            "last_load_seconds": history.last_load_seconds,
            "pid": launch.pid if launch else None,
            "shim_pid": launch.group.id.shim_pid if launch else None,
            "rank_pids": launch.rank_pids if launch else [],
            "restarts": sum(history.restarts.values()),
            "address": blueprint.settings.address,
            "gpus": [_gpu_name(gpu) for gpu in _gpus_of(slot.active)],
            "ports": _ports(slot.active),
            "listens": [name for name, port in assignment.ports.items() if port in spec.listens],
            "cpus": list(assignment.cpus or self._node.gpus.inventory.cpus),
            "shm_prefix": assignment.shm_prefix,
            "mpi_namespace": seen_namespace or spec.mpi_namespace,
            "model": self._model(slot),
            "gpu_memory": self._gpu_memory(slot.active),
            "model_path": self._text(blueprint.model_path),
            "containment": status.containment(slot),
            "launch": slot.shown_launch,
            "load": _load(slot),
            "container": _container(slot),
            "front": self._front(slot),
            "gateway": self._offer(slot),
            "on_demand": self._on_demand(slot),
            "standby": self._standby(slot),
            "other_copy": others[0] if others else None,
            "other_copies": others,
            "flapping": _flapping(slot),
            "drift": self._text(status.drift(slot.name)),
            "warnings": [self._redact(warning) for warning in status.slot_warnings(slot)]
            + ([f"it {excess}"] if excess else []),
            "last_failure": _failure(slot.last_failure) if slot.last_failure else None,
        }

    def _model(self, slot: Slot) -> ModelJson | None:
        settings, pin = slot.current.settings, slot.current.survey.facts.hub
        name = self._text(settings.model or settings.model_repository)
        return {"name": name, "revision": pin.commit if pin else None} if name else None

    def _gpu_memory(self, copy: Copy) -> GpuMemoryJson | None:
        declared = copy.current.settings.gpu_memory
        used = self._node.memory_use.used(copy.launch) if declared and copy.launch else None
        return {"declared": declared, "used": used} if declared else None

    def _front(self, slot: Slot) -> FrontJson | None:
        settings = slot.blueprint.settings
        if (front := settings.front) is None or front.port is None:
            return None
        return {
            "address": settings.front_address,
            "port": front.port,
            "grpc_port": front.grpc_port,
            "waiting": self._node.fronts.counts_of(slot).waiting,
        }

    def _gateway(self) -> GatewayJson | None:
        gateway = self._node.fronts.gateway
        if (settings := gateway.settings) is None:
            return None
        return {
            "address": settings.address,
            "port": settings.port,
            "tls": settings.certificate is not None,
            "keys": None if settings.key_names is None else sorted(settings.key_names.values()),
            "models": list(map(self._redact, gateway.models)),
            "pid": gateway.processes.pid,
        }

    def _offer(self, slot: Slot) -> OfferJson | None:
        if not slot.blueprint.settings.gateway_names:
            return None
        fronts = self._node.fronts
        own = fronts.route_of_set.get(slot.blueprint.set_name)
        names = [self._redact(name) for name, to in fronts.gateway.models.items() if to == own]
        return {"models": names, "waiting": fronts.counts_of(slot).waiting}

    def _on_demand(self, slot: Slot) -> OnDemandJson | None:
        if slot.blueprint.settings.on_demand is None:
            return None
        wakes = self._node.traffic.wakes.get(slot.name) or Wakes()
        kept = slot.launch.record.checkpoint if slot.launch else None
        ways = {"cold", "checkpoint", slot.blueprint.settings.on_demand.sleep} - {"stop"}
        return {
            "held_bytes": kept.size if kept else None,
            "wakes": dict.fromkeys(sorted(ways), 0) | wakes.counts,
            "last_wake_seconds": wakes.last_seconds,
        }

    def _standby(self, slot: Slot) -> StandbyJson | None:
        if (found := self._node.standbys.state_of(slot)) is None:
            return None
        launch = slot.standby.launch if slot.standby else None
        kept = launch.record.checkpoint if launch and launch.is_asleep else None
        return {
            "state": found.state,
            "reason": self._text(found.reason),
            "launch": launch.record.number if launch else None,
            "pid": launch.pid if launch else None,
            "held_bytes": kept.size if kept else None,
        }

    def _copy(self, copy: Copy) -> CopyJson:
        reason = copy.lifecycle.reason
        is_finishing = copy.role is Role.OLD and copy.phase is Phase.READY
        if is_finishing and copy.launch and (count := self._node.fronts.requests_of(copy.launch)):
            reason = f"it stops once it has finished {plural(count, 'request')}"
        return {
            "role": shown_role(copy),
            "state": copy.phase.state,
            "reason": self._text(reason),
            "launch": copy.launch.record.number if copy.launch else None,
            "pid": copy.launch.pid if copy.launch else None,
            "gpus": [_gpu_name(gpu) for gpu in copy.current.assignment.gpus],
            "ports": _ports(copy),
        }

    def history(self, slot: Slot) -> HistoryJson:
        name, versions = slot.blueprint.set_name, self._node.versions
        listed: list[VersionJson] = [
            {
                "number": version.number,
                "time": version.time,
                "uid": version.uid,
                "how": version.how,
                "keys": list(version.keys),
                "model_path": self._text(version.model_path or version.settings.model),
                "image": version.image.name if version.image else None,
                "image_id": version.image.id if version.image else None,
                "running": versions.is_running(version, slot),
                "settings": self._node.secrets.redactor.deep(
                    version.settings.model_dump(exclude_defaults=True)
                ),
            }
            for version in versions.of(name)
        ]
        return {"name": name, "versions": listed}

    async def explain(self, slots: list[Slot]) -> ExplainJson:
        """Explains a slot or, of several replicas, the one that needs it most."""
        slot, log = max(slots, key=_need_of_explaining), self._node.requests
        outage = slot.history.stored.outage
        # The crash that began a run of failed loads is the one that had requests.
        shown = filter(None, [slot.last_failure, outage.first if outage else None])
        crash = next((failure for failure in shown if failure.phase == "serving"), None)
        held = await log.held(slot.name, crash) if crash else []
        events = [event for event in self._node.events.entries if event.slot == slot.name]
        notices = [
            NoticeJson(id=one.id, text=one.text, advice=one.advice, count=one.count, time=one.time)
            for one in (slot.health.notices.values() if slot.health else ())
        ]
        return {
            "slot": self.slot(slot),
            "replicas": {one.name: one.phase.state for one in slots} if len(slots) > 1 else {},
            "requests": cast(list[RequestJson], log.as_json(held)),
            "notices": notices,
            "advice": next_step(slot, self._node.status.obstacle_to_wake(slot)),
            "failures": [_failure(failure) for failure in slot.history.stored.failures],
            "outage": _outage(slot),
            "events": [cast(EventJson, one.model_dump()) for one in events[-_EXPLAINED_EVENTS:]],
            "log": self._log_of(slot.name),
        }

    def results(self, results: list[Result]) -> ResultsJson:
        ok = all(result.ok for result in results)
        return {"ok": ok, "results": [self._result(result) for result in results]}

    def _result(self, result: Result) -> ResultJson:
        is_gone = not result.ok and result.name not in self._node.plan.blueprints
        return {
            "name": result.name,
            "ok": result.ok,
            "state": result.state,
            "reason": self._text(result.reason),
            "failure": _failure(result.failure) if result.failure else None,
            "warning": self._text(result.warning),
            "log": self._log_of(result.name) if is_gone else None,
        }

    def _log_of(self, slot: str) -> str:
        return os.path.join(self._node.paths.logs(slot).path, CURRENT)

    def pulled(self, pulled: list[Pulled]) -> PullJson:
        pulls: list[PulledJson] = self._node.secrets.redactor.deep(list(map(asdict, pulled)))
        return {"ok": not any(one.error for one in pulled), "pulls": pulls}

    def reload(self, report: ReloadReport, *, dry_run: bool) -> ReloadJson:
        results, proposal = self.results(report.results), report.proposal
        notes = dict.fromkeys((*proposal.notes, *proposal.lost_names))
        return {
            "ok": results["ok"] and report.error is None,
            "dry_run": dry_run,
            "changes": [
                {
                    "slot": c.slot,
                    "kind": c.kind,
                    "keys": [*c.keys],
                    "effect": self._text(report.effects.get(c.slot)),
                }
                for c in proposal.changes
            ],
            "node": proposal.node_keys,
            "notes": [self._redact(note) for note in notes],
            "results": results["results"],
            "error": self._text(report.error),
        }

    def cordon(self, gpu: AssignedGpu, message: str, results: list[Result]) -> CordonJson:
        return {"gpu": _gpu_name(gpu), "message": message, **self.results(results)}

    def gpus(self) -> GpusJson:
        watch, pool = self._node.gpus, self._node.gpus.pool()
        owners: dict[str, dict[str, None]] = {}
        for copy in self._node.slots.copies():
            for gpu in _gpus_of(copy):
                owners.setdefault(gpu.uuid, {})[copy.name] = None
        named = dict.fromkeys([*owners, *watch.cordons])
        gone = [AssignedGpu(index=None, uuid=uuid) for uuid in named if uuid not in pool.devices]
        devices = [*pool.devices.values(), *gone]
        return {
            "source": watch.inventory.source,
            "error": watch.error,
            "gpus": [self._gpu(gpu, pool, [*owners.get(gpu.uuid, ())]) for gpu in devices],
        }

    def _gpu(self, gpu: AssignedGpu, pool: Pool, slots: list[str]) -> GpuJson:
        users, card = self._node.gpu_users, pool.cards.get(gpu.card)
        usage = users.usage.get(gpu.uuid) or GpuUsage(uuid=gpu.uuid)
        health, reason = self._node.status.gpu_health(gpu)
        sized = [
            one for one in self._node.claims.on([gpu.uuid], Kind.HELD) if one.assignment.memory
        ]
        declared: dict[str, GpuMemoryJson] = {}
        for claim in sized:  # During a change, a slot may have two copies on it.
            launch = self._node.slots[claim.slot].copy_in(claim.lane).launch
            total = declared.setdefault(claim.slot, {"declared": 0, "used": None})
            total["declared"] += claim.assignment.memory or 0
            if used := launch and users.memory_of(launch, gpu.uuid):
                total["used"] = (total["used"] or 0) + used
        return {
            "index": gpu.index,
            "uuid": gpu.uuid,
            "name": card.name if card else "",
            "slots": slots,
            "sleepers": [
                copy.name
                for copy in self._node.slots.copies()
                if copy.launch and copy.name not in slots
                if gpu.uuid in copy.launch.assignment.gpu_ids
            ],
            "memory_used": usage.memory_used,
            "memory_total": usage.memory_total or (pool.capacity(gpu.uuid) if sized else None),
            "memory_declared": sum(one["declared"] for one in declared.values()) or None,
            "declared": declared,
            "utilization": usage.utilization,
            "temperature": usage.temperature,
            "health": health,
            "reserved": bool(pool.withheld(gpu)),
            "reason": reason,
            "strangers": users.strangers(gpu.uuid),
        }

    def endpoints(self, slots: list[Slot], asked_at: str | None) -> EndpointsJson:
        endpoints: list[EndpointJson] = [
            {
                "name": slot.name,
                "group": slot.current.set_name,
                "address": reach(slot.current.settings.address, asked_at),
                "ports": _ports(slot.active),
                "ready": slot.phase is Phase.READY,
                "front": self._front(slot),
            }
            for slot in slots
        ]
        bound = self._node.config.node.metrics
        return {
            "endpoints": endpoints,
            "listener": {"address": reach(bound[0], asked_at), "port": bound[1]} if bound else None,
        }

    def _text(self, text: str | None) -> str | None:
        return self._redact(text) if text else None


def _failure(failure: Failure) -> FailureJson:
    return cast(FailureJson, failure.model_dump())


def _need_of_explaining(slot: Slot) -> tuple[bool, float, bool]:
    is_down = slot.wanted and slot.phase not in (Phase.READY, *ASLEEP)
    has_notices = bool(slot.health and slot.health.notices)
    return is_down, slot.last_failure.time if slot.last_failure else 0.0, has_notices


def _outage(slot: Slot) -> OutageJson | None:
    if (outage := slot.history.stored.outage) is None:
        return None
    return {
        "first": _failure(outage.first),
        "failures": outage.failures,
        "seconds": seconds_down(outage, time.time()),
        "ongoing": outage.down_since is not None,
    }


def _load(slot: Slot) -> LoadJson | None:
    load = slot.health.metrics.load if slot.health else None
    if load is None or slot.phase not in (*SERVING, Phase.DRAINING):
        return None
    return {
        "running": load.running,
        "queued": load.queued,
        "tokens_per_second": load.tokens_per_second,
    }


def _container(slot: Slot) -> ContainerJson | None:
    settings, facts = slot.current.settings.container, slot.current.survey.container
    if settings is None or facts is None:
        return None
    return {
        "engine": facts.engine.kind or engine_name(facts.engine.argv),
        "id": (slot.launch.group.status().container_id or None) if slot.launch else None,
        "image": settings.image,
        "image_id": facts.image.id or None,
    }


def _flapping(slot: Slot) -> FlappingJson | None:
    if slot.health is None or slot.health.flapping is None:
        return None
    failed, total = slot.health.flapping
    return {"failed": failed, "of": total, "rate": failed / total}


def _gpus_of(copy: Copy) -> tuple[AssignedGpu, ...]:
    """Returns the copy's GPUs. An on-demand slot has none while it is asleep or down."""
    has_none = copy.phase in (*ASLEEP, Phase.STOPPED, Phase.FAILED)
    return () if has_none and copy.blueprint.settings.on_demand else copy.current.assignment.gpus


def _gpu_name(gpu: AssignedGpu) -> GpuNameJson:
    return {"index": gpu.index, "uuid": gpu.uuid}


def _ports(copy: Copy) -> dict[str, int | None]:
    return {"http": None, "grpc": None, "metrics": None, **copy.current.assignment.ports}
