"""What a reload checks so as to lose no server: emptied files, and what a launch would meet."""

import os
from collections.abc import Callable, Iterator, Mapping

from trtllmd.common.errors import Problem, Severity
from trtllmd.common.tasks import in_thread
from trtllmd.common.text import printable, shorten
from trtllmd.config.certificate import date_problem
from trtllmd.config.load import Config
from trtllmd.config.settings import GatewaySettings
from trtllmd.decide.proposal import Proposal
from trtllmd.node.changes.failing_edits import failing_edit
from trtllmd.node.fronts.fronts import Fronts
from trtllmd.node.gate import Gate
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.slots import Slots
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import compare, is_same_version
from trtllmd.plan.fronts import front_ports
from trtllmd.slot.launch import Launch
from trtllmd.slot.machine import RUNNING, Phase
from trtllmd.slot.slot import Slot
from trtllmd.state.records import Batch

_GAP = (
    "is empty or not there, as after a failed copy or a lost mount, and {slots} would go with it. "
    "Bring it back; or, if that is meant, write [slots] in the file or take it out of node.include."
)
_EMPTIED = "is now empty, as after a failed copy. If that is meant, write a comment in it."


class Safeguards:
    def __init__(self, plan: PlanInForce, slots: Slots, gate: Gate, fronts: Fronts) -> None:
        self._plan, self._slots, self._gate, self._fronts = plan, slots, gate, fronts

    def running(self) -> dict[str, Blueprint]:
        """Returns the slots whose server has its model loaded, awake or asleep."""
        loaded = (one for one in self._slots if _is_running(one) or one.phase is Phase.SUSPENDED)
        return {slot.name: slot.blueprint for slot in loaded}

    async def emptied_files(self, config: Config, only: str | None) -> list[Problem]:
        """Finds the emptied or missing files that would cost slots, their variables or every key.

        `only` limits that to one replica set.
        """
        concerned = {
            name: old
            for name, old in self._plan.blueprints.items()
            if only in (None, name, old.set_name)
        }
        lost: dict[str, list[str]] = {}
        for name, gap in self._plan.missing(config, concerned).items():
            lost.setdefault(gap, []).append(name)
        problems = [
            Problem(_GAP.format(slots=shorten(", ".join(names), 80)), printable(gap))
            for gap, names in lost.items()
        ]
        emptied = {
            new.env_file
            for name, old in concerned.items()
            if (new := config.slots.get(name)) and new.env_file == old.settings.env_file
            if new.env_file and old.settings.env_file_values and not new.env_file_values
        }
        before, after = self._fronts.gateway.settings, config.node.gateway
        if not only and before and before.key_names and after and after.keys_file:
            emptied.add(after.keys_file)
        for path in sorted(emptied):
            if await in_thread(_is_empty, path):
                problems.append(Problem(_EMPTIED, printable(path)))
        return problems

    async def obstacles(self, proposal: Proposal) -> list[Problem]:
        """Returns what would block each new launch.

        An obstacle is an error if a running server would be stopped for that launch, and else a
        warning.
        """
        problems, changes = [], {name: new for name, new in proposal.batch.items() if new}
        running = [slot.launch for slot in self._slots if slot.launch and _is_running(slot)]
        for name, new in changes.items():
            old, slot = self._plan.blueprints.get(name), self._slots.get(name)
            starts = slot.wanted if slot and old else new.settings.autostart
            is_forced = name in proposal.forced
            if not (starts and (is_forced or compare(old, new).kind in ("added", "restarted"))):
                continue
            # A sleeper takes no card from another slot until it wakes, and then only a sound one.
            needs_gpus = not new.settings.on_demand or (slot and _is_running(slot))
            # With no edit, the plan has left the slot on its card, even if that is cordoned.
            lack = self._gate.lack_of_gpus(new) if is_forced else new.assignment.unplaced
            unplaced = lack if needs_gpus else ""
            awaited = unplaced or await self._gate.future_obstacle(new, may_move=is_forced)
            if obstacle := awaited or await self._gate.model_obstacle(new):
                losers = (
                    one
                    for one in running
                    if one.name == name or new.assignment.excludes(one.assignment)
                )
                # A sleeper can wait for GPUs, but it would lose the only good copy of its weights.
                sleeper = slot.launch if slot and slot.phase is Phase.SUSPENDED else None
                if loser := next(losers, None if awaited else sleeper):
                    message = f"{obstacle}, so {loser.name} would be stopped for a launch that "
                    message += "can't start. Mend that first, or stop the slot."
                    problems.append(Problem(message, slot=name))
                elif not unplaced:  # The plan has warned of that one.
                    outlook = "will wait until that clears" if awaited else "can't load it"
                    message = f"{obstacle}. The slot {outlook}."
                    problems.append(Problem(message, slot=name, severity=Severity.WARNING))
        for name, new in changes.items():
            if (slot := self._slots.get(name)) and (problem := await failing_edit(slot, new)):
                problems.append(problem)
        problems += self._last_servers(proposal.batch)
        return [*problems, *await self._front_obstacles(changes)]

    def _last_servers(self, batch: Batch) -> Iterator[Problem]:
        """Finds the sets that would keep only their stopped replicas."""
        gone = (self._slots.get(name) for name, new in batch.items() if new is None)
        losers = {slot.blueprint.set_name: slot.name for slot in gone if slot and slot.wanted}
        plan = [*filter(None, (self._plan.wanted() | batch).values())] if losers else []
        for name, loser in losers.items():
            kept = [self._slots.get(one.name) for one in plan if one.set_name == name]
            if kept and kept[0] and all(slot and slot.lifecycle.is_stopped for slot in kept):
                message = f"{loser} would go, and every replica that stays is stopped. "
                message += f"Start {kept[0].name} first, or stop {loser}."
                yield Problem(message, key="replicas", slot=kept[0].name)

    async def gateway_obstacles(self, new: GatewaySettings | None) -> list[Problem]:
        """Finds why the gateway can't have a new address or certificate, if it can't."""
        if new is None:
            return []
        old = self._fronts.gateway.settings
        return [*await self._address_obstacles(old, new), *await _certificate_problems(old, new)]

    async def _address_obstacles(
        self, old: GatewaySettings | None, new: GatewaySettings
    ) -> list[Problem]:
        if old and (new.address, new.port) == (old.address, old.port):
            return []
        if cause := await self._gate.port_obstacle(new.address, 0):
            return [Problem(f"{cause}. Choose another.", key="gateway.address")]
        message = await self._port_obstacle(new.address, new.port, lambda _: False)
        return [Problem(message, key="gateway.port")] if message else []

    async def _front_obstacles(self, changes: Mapping[str, Blueprint]) -> list[Problem]:
        """Finds the new fronts that can't listen, or would take an unchanged server's port."""

        def restarts(launch: Launch) -> bool:
            new = changes.get(launch.name)
            return new is None or not is_same_version(launch.record.blueprint, new)

        return [
            Problem(message, key=f"front.{key}", slot=new.name)
            for new in {new.set_name: new for new in changes.values()}.values()
            for key, port in new.settings.front_ports.items()
            if (message := await self._port_obstacle(new.settings.front_address, port, restarts))
        ]

    async def _port_obstacle(
        self, address: str, port: int, gives_way: Callable[[Launch], bool]
    ) -> str | None:
        """Says why HAProxy could not listen there. A server that `gives_way` is no obstacle."""
        launches = self._slots.launches()
        if holder := next((one for one in launches if port in one.assignment.all_ports()), None):
            message = f"port {port} is in use by {holder.name}, which would have to restart"
            return None if gives_way(holder) else f"{message}. Choose another."
        planned = (*self._plan.blueprints.values(), *self._plan.wanted().values())
        ours = {*self._plan.route_names, *front_ports(one.settings for one in planned)}
        gateway = self._fronts.gateway.settings
        is_ours = port in ours | self._fronts.ports or (gateway and gateway.port == port)
        cause = await self._gate.port_obstacle(address, 0 if is_ours else port)
        return cause and f"{cause}. Choose another."


async def _certificate_problems(old: GatewaySettings | None, new: GatewaySettings) -> list[Problem]:
    """Refuses a new certificate that is out of date. The one in use must hold up no other edit."""
    text = new.certificate_text
    if not (text and (message := await in_thread(date_problem, text))):
        return []
    severity = Severity.WARNING if old and old.certificate_text == text else Severity.ERROR
    return [Problem(message, key="gateway.certificate", severity=severity)]


def _is_running(slot: Slot) -> bool:
    return slot.phase in RUNNING or slot.active.stands_aside


def _is_empty(path: str) -> bool:
    try:
        return os.path.getsize(path) == 0
    except OSError:
        return False
