"""`trtllmd plan`: what each slot would get, and exactly what would run. Writes nothing."""

import argparse
import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from trtllmd.cli.commands.check import Review, review
from trtllmd.common.redact import MASK
from trtllmd.common.text import plural, printable
from trtllmd.common.units import format_ranges
from trtllmd.ctl.status_table import gpu_list
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.model_names import claimed_names
from trtllmd.runtimes.spec import CONTROL_FOLDER

_INIT = f"{CONTROL_FOLDER}/init"
_SOURCES = {"virtual": " (virtual)", "file": " (from the inventory file)"}


def run(args: argparse.Namespace) -> int:
    found = review(args.config)
    # Half a plan would mislead: the slots that were refused need GPUs and ports too.
    slots = [_describe(slot, found) for slot in found.blueprints.values()] if found.ok else []
    if args.json:
        print(json.dumps({**found.as_json(), "slots": slots}, indent=2))
    else:
        found.print_problems()
        blocks = ("\n".join(map(printable, _lines(s, found.inventory.source))) for s in slots)
        if found.ok:
            print("\n\n".join(blocks) or "The config has no slots.")
    return 0 if found.ok else 2


def _describe(blueprint: Blueprint, found: Review) -> dict[str, Any]:
    settings, assignment, spec = blueprint.settings, blueprint.assignment, blueprint.spec()
    env, front = spec.environment(os.environ), settings.front
    hidden = dict.fromkeys(settings.env_file_values.keys() - settings.env.keys(), MASK)
    may_hold_secrets = {
        "model_path": blueprint.model_path,
        "workdir": settings.workdir,
        "argv": spec.argv,
        "container": settings.container and settings.container.image,
        "env": {name: env[name] for name in spec.env} | hidden,
        "links": spec.links,
        "probes": asdict(spec.probes),
        "notes": [problem.message for problem in found.problems if problem.slot == blueprint.name],
    }
    return {
        "name": blueprint.name,
        "runtime": settings.runtime,
        "mode": blueprint.runtime().mode,
        "ranks": spec.ranks,
        "gpus": [{"index": gpu.index, "uuid": gpu.uuid} for gpu in assignment.gpus],
        "why": assignment.why,
        "address": settings.address,
        "ports": dict.fromkeys(("http", "grpc", "metrics")) | assignment.ports,
        "front": {
            "address": settings.front_address,
            "port": front.port,
            "grpc_port": front.grpc_port,
        }
        if front and front.port
        else None,
        "gateway": claimed_names(settings),
        "shm_prefix": assignment.shm_prefix,
        "mpi_namespace": spec.mpi_namespace,
        "cpus": list(assignment.cpus or found.inventory.cpus),
        **found.redact.deep(may_hold_secrets),
    }


def _lines(slot: dict[str, Any], gpu_source: str) -> Iterator[str]:
    how = f"{plural(slot['ranks'], 'rank')} under mpirun" if slot["ranks"] else "no mpirun"
    mode = f", {slot['mode']} mode" if slot["mode"] else ""
    gpus = "none"
    if slot["gpus"]:
        gpus = f"{gpu_list(slot['gpus'])}{_SOURCES.get(gpu_source, '')}"
        gpus += f": {slot['why']}" if slot["why"] else ""
    ports = ", ".join(f"{name} {port}" for name, port in slot["ports"].items() if port)
    probes = slot["probes"]
    paths = [probes["ready_path"], probes["inference"] and probes["inference"]["path"]]
    rows = {
        "GPUs": [gpus],
        "CPUs": [format_ranges(slot["cpus"]) or "the daemon's"],
        "ports": [f"{ports} on {slot['address']}"],
        "front": [_front(slot["front"])] if slot["front"] else [],
        "gateway": [", ".join(slot["gateway"])] if slot["gateway"] else [],
        "shm": [slot["shm_prefix"]],
        "MPI job": [slot["mpi_namespace"] or "named by mpirun at launch"] if slot["ranks"] else [],
        "probes": [", ".join(filter(None, paths)) or "none: ready once it runs"],
        "image": [slot["container"]] if slot["container"] else [],
        "workdir": [] if slot["container"] else [shlex.quote(slot["workdir"])],
        "links": [f"{link} -> {shlex.quote(target)}" for link, target in slot["links"].items()],
        "env": [f"{name}={shlex.quote(value)}" for name, value in sorted(slot["env"].items())],
        "argv": _command_lines(slot["argv"], by_rank=bool(slot["ranks"])),
    }
    yield f"{slot['name']}: {slot['runtime']}{mode}, {how}"
    for label, values in rows.items():
        for at, value in enumerate(values):
            yield f"  {'' if at else label:9}{value}"


def _front(front: dict[str, Any]) -> str:
    grpc = f", grpc {front['grpc_port']}" if front["grpc_port"] else ""
    return f"http {front['port']}{grpc} on {front['address']}"


def _command_lines(argv: list[str], *, by_rank: bool) -> list[str]:
    """Breaks a command into lines, one for each later rank and a few for an engine's options."""
    lines: list[list[str]] = [[]]
    options = argv.index(_INIT) if _INIT in argv else 0
    for at, word in enumerate(argv):
        is_long = len(" ".join([*lines[-1], word])) > 66
        wraps_option = at < options and word.startswith("--") and is_long
        if (by_rank and word == ":") or wraps_option or (options and at == options):
            lines.append([])
        lines[-1].append(word)
    return [f"{shlex.join(words)} \\" for words in lines[:-1]] + [shlex.join(lines[-1])]
