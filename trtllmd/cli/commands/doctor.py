"""`trtllmd doctor`: checks the node, with or without a config. Writes nothing."""

import argparse
import asyncio
import os
from collections.abc import Iterable, Iterator

from trtllmd.common.errors import Problem
from trtllmd.common.folders import DEFAULT_CONFIG, default_folder
from trtllmd.common.terminal import show
from trtllmd.common.text import plural
from trtllmd.config.load import Config, load_config
from trtllmd.config.secret_values import redactor_for
from trtllmd.config.settings import NodeSettings
from trtllmd.ctl.output import show_json, wrap
from trtllmd.doctor.checks import examine
from trtllmd.doctor.finding import Finding
from trtllmd.gpu.inventory import GpuUsage, Inventory
from trtllmd.gpu.monitor_client import GpuMonitor, read_inventory
from trtllmd.gpu.static import no_gpus, static_inventory
from trtllmd.host import procfs
from trtllmd.plan.build import build_plan, needs_gpus
from trtllmd.state.files import read_node_state


def run(args: argparse.Namespace) -> int:
    # A file that was asked for by name must exist.
    bare = args.config == DEFAULT_CONFIG and not os.path.lexists(args.config)
    config = None if bare else load_config(args.config)
    findings = _with_config(config) if config else _without_config()
    redact = redactor_for(config.slots.values() if config else (), os.environ)
    findings = {name: f._replace(detail=redact(f.detail)) for name, f in findings.items()}
    ok = all(finding.status != "fail" for finding in findings.values())
    if args.json:
        checks = [{"name": name, **finding._asdict()} for name, finding in findings.items()]
        show_json({"ok": ok, "checks": checks})
    else:
        show(_lines(findings))
    return 0 if ok else 1


def _without_config() -> dict[str, Finding]:
    node = NodeSettings(
        runtime_dir=default_folder("runtime"),
        state_dir=default_folder("state"),
        log_dir=default_folder("log"),
    )
    absent = Finding("skip", f"there is no {DEFAULT_CONFIG}, so the defaults are checked")
    return {"config": absent, **examine(node, (), read_inventory(None), None)}


def _with_config(config: Config) -> dict[str, Finding]:
    node, state = config.node, read_node_state(config.node, procfs.pid_namespace())
    inventory, usage = static_inventory(node), None
    if inventory is None and (needs_gpus(config) or not config.slots):
        inventory, usage = asyncio.run(_ask_nvml(state.cordons))
    inventory = inventory or no_gpus()
    plan = build_plan(config, state.context(node, inventory))
    findings = examine(node, plan.blueprints.values(), inventory, usage)
    return {"config": _config(config, plan.problems), **findings}


async def _ask_nvml(cordoned: Iterable[str]) -> tuple[Inventory, dict[str, GpuUsage] | None]:
    monitor = GpuMonitor(lambda fault: None)
    monitor.exclude(cordoned)
    try:
        return await monitor.inventory(), await monitor.usage()
    finally:
        await monitor.close()


def _config(config: Config, problems: list[Problem]) -> Finding:
    if errors := [problem for problem in problems if problem.refuses]:
        remedy = f"trtllmd check lists all {len(errors)} errors." if len(errors) > 1 else ""
        return Finding("fail", str(errors[0]), remedy)
    return Finding("ok", f"{config.path} has {plural(len(config.slots), 'slot')}")


def _lines(findings: dict[str, Finding]) -> Iterator[str]:
    width = max(map(len, findings))
    for name, finding in findings.items():
        head = f"{finding.status:4}  {name:{width}}  "
        yield from wrap(finding.detail, head)
        yield from wrap(finding.remedy, " " * len(head))
