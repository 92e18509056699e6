"""`trtllmd check`: would `run` or `reload` take this config? Writes nothing."""

import argparse
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from trtllmd.common.errors import ConfigError, Problem, Severity
from trtllmd.common.record import changed
from trtllmd.common.redact import Redactor
from trtllmd.common.terminal import show_errors
from trtllmd.common.text import plural, printable
from trtllmd.config.load import Config, load_config
from trtllmd.config.secret_values import redactor_for
from trtllmd.config.settings import NodeSettings
from trtllmd.diagnose.signatures import load_signatures
from trtllmd.gpu.inventory import Inventory
from trtllmd.gpu.static import no_gpus, static_inventory
from trtllmd.host import memory, procfs
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.build import Context, Plan, build_plan, needs_gpus
from trtllmd.plan.sleep_cost import sleep_cost
from trtllmd.state.files import read_node_state


@dataclass(frozen=True)
class Review:
    """What the daemon would make of a config."""

    blueprints: dict[str, Blueprint]
    problems: list[Problem]
    inventory: Inventory
    redact: Redactor

    @property
    def ok(self) -> bool:
        return not any(problem.refuses for problem in self.problems)

    def as_json(self) -> dict[str, Any]:
        problems = [
            {**asdict(p), "severity": p.severity.value, "message": self.redact(p.message)}
            for p in self.problems
        ]
        return {"ok": self.ok, "gpu_source": self.inventory.source, "problems": problems}

    def print_problems(self) -> None:
        # Replicas have the same problems.
        show_errors(map(self.redact, dict.fromkeys(map(str, self.problems))))


def run(args: argparse.Namespace) -> int:
    found = review(args.config, files=not args.no_files)
    if args.json:
        print(json.dumps({**found.as_json(), "slots": list(found.blueprints)}, indent=2))
    else:
        found.print_problems()
        if found.ok:
            print(printable(f"{args.config}: ok, {_summary(found, files=not args.no_files)}"))
    return 0 if found.ok else 2


def review(path: str, *, files: bool = True) -> Review:
    """Checks a config. Without `files` it may be for another node, so this one is not looked at."""
    config = None
    try:
        config = load_config(path, files=files)
        context = _here(config) if files else _elsewhere(config.node)
    except ConfigError as error:
        blueprints, inventory = {}, Inventory(source="none")
        problems = [*(config.problems if config else ()), *error.problems]
    else:
        plan = build_plan(config, context, files=files)
        blueprints, inventory = plan.blueprints, context.inventory
        notes = [*_unprobed(plan), *_sleep_costs(plan, inventory, files=files)]
        problems = [*plan.problems, *map(config.locate, notes)]
        problems += _signature_problems(config.node) if files else ()
    redact = redactor_for(config.slots.values() if config else (), os.environ)
    return Review(blueprints, problems, inventory, redact)


def _signature_problems(node: NodeSettings) -> tuple[Problem, ...]:
    try:
        if node.signatures:
            load_signatures(node.signatures)
    except ConfigError as error:
        return error.problems
    return ()


def _unprobed(plan: Plan) -> Iterator[Problem]:
    """Yields a note for each slot with no inference probe, if the config has no errors."""
    if any(problem.refuses for problem in plan.problems):
        return
    for name, slot in plan.blueprints.items():
        unread = slot.settings.runtime == "triton" and not slot.survey.facts.models
        if slot.settings.health.inference.enabled and not (slot.spec().probes.inference or unread):
            message = (
                "there is no inference probe, so a hung model goes unnoticed. Set "
                "health.inference.path and .body to a small request, or health.inference = false."
            )
            yield Problem(message, key="health.inference", severity=Severity.NOTE, slot=name)


def _sleep_costs(plan: Plan, inventory: Inventory, *, files: bool) -> Iterator[Problem]:
    if not any(problem.refuses for problem in plan.problems):
        host = memory.headroom().total if files else None
        yield from filter(None, (sleep_cost(s, inventory, host) for s in plan.blueprints.values()))


def _here(config: Config) -> Context:
    inventory = static_inventory(config.node)
    if inventory is None and needs_gpus(config):
        # It imports asyncio, which is slow, so only a node with real GPUs pays for it.
        from trtllmd.gpu.monitor_client import read_inventory

        inventory = read_inventory(config.node)
    state = read_node_state(config.node, procfs.pid_namespace())
    return state.context(config.node, inventory or no_gpus(), relocate=set(config.slots))


def _elsewhere(node: NodeSettings) -> Context:
    is_away = node.inventory and not os.path.exists(node.inventory)
    inventory = None if is_away else static_inventory(node)
    if inventory is None or inventory.source == "virtual":  # Our CPUs are not that node's.
        inventory = changed(inventory or no_gpus(), cpus=(), siblings=())
    return Context(node_id="00000000", inventory=inventory)


def _summary(found: Review, *, files: bool) -> str:
    slots = plural(len(found.blueprints), "slot")
    if not files:
        return f"{slots}. The node's GPUs, models and programs were not checked."
    gpus = {gpu.uuid for slot in found.blueprints.values() for gpu in slot.assignment.gpus}
    kind = "virtual GPU" if found.inventory.source == "virtual" else "GPU"
    return f"{slots} on {plural(len(gpus), kind)}."
