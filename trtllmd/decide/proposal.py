"""Works out what a command would change.

Reading the disk is slow, and the node moves on meanwhile. So a `Draft` holds only what was read,
and `propose` turns it into a `Proposal` for the node as it is at that instant.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.errors import ConfigError, Problem, Severity
from trtllmd.common.graph import reachable
from trtllmd.config.load import Config
from trtllmd.decide import held_out, lost_clients
from trtllmd.decide.world import CopyView, World
from trtllmd.diagnose.signatures import Signatures
from trtllmd.gpu.inventory import Inventory
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.build import replan
from trtllmd.plan.diff import Change, compare, is_same_version
from trtllmd.slot.copy import Role
from trtllmd.slot.machine import ASLEEP
from trtllmd.state.records import Batch, HeldOut

Blueprints = Mapping[str, Blueprint]


@dataclass(frozen=True)
class OnDisk:
    """Holds the config file, and what its [node] table refers to."""

    config: Config
    signatures: Signatures
    inventory: Inventory


@dataclass(frozen=True)
class Draft:
    blueprints: Blueprints
    on_disk: OnDisk | None = None  # It is None if the draft is of a stored version.
    only: str | None = None  # If set, only this replica set or slot is to change.
    # Each of these slots restarts for the given reason, even if nothing about it has changed.
    restarts: Mapping[str, str] = field(default_factory=dict)
    drift: str | None = None  # This says why the draft differs from the config on disk.
    # These stand in for a held-out version, and have the file's secrets, replicas and front.
    last_good: Blueprints = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # These slots lack a file, so it can't be told whether their config has what is held out.
    absent: Collection[str] = ()


@dataclass(frozen=True)
class Proposal:
    changes: list[Change]  # These compare the draft with the plan in force.
    batch: Batch = field(default_factory=dict)  # These slots differ from what the goals want now.
    sets: frozenset[str] = frozenset()  # The command is about these replica sets.
    forced: tuple[str, ...] = ()
    # Each of these slots is down, and has a sentence that says when its version will be tested.
    untested: dict[str, str] = field(default_factory=dict)
    drift: dict[str, str] = field(default_factory=dict)
    held_out: tuple[HeldOut, ...] = ()  # These versions are held out once the command is applied.
    node_keys: list[str] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    lost_names: tuple[str, ...] = ()  # These notes say which model names stop working.


def propose(world: World, draft: Draft, leave: Collection[str] = ()) -> Proposal:
    """Returns what the draft would change on the node as it is now, or raises ConfigError.

    The replica sets in `leave` stay as they are wanted now.
    """
    current, wanted, holds = world.in_force, world.wanted, _holds_after(world, draft)
    in_file = (one for one in holds if held_out.is_in(one, draft.blueprints, world.context.node_id))
    held = {name: one for one in in_file for name in one.digests} if draft.on_disk else {}
    earlier = {name: one for name, one in draft.last_good.items() if one.set_name in held}
    restored = {name for one in earlier.values() for name in held[one.set_name].digests}
    left = {*leave, *held.keys() - restored}

    partners = _partners(wanted, draft)

    def is_ours(one: Blueprint) -> bool:
        is_named = draft.only in (None, one.name, one.set_name) or one.set_name in partners
        return is_named and one.set_name not in left

    chosen = {name: one for name, one in {**draft.blueprints, **earlier}.items() if is_ours(one)}
    others = {name: one for name, one in wanted.items() if not is_ours(one)}
    target = _placed(world, draft, others, chosen)
    ours = {name: one for name, one in (current | wanted | target).items() if is_ours(one)}
    changes, untested = [], {}
    for name in dict.fromkeys(name for name in (*target, *current) if name in ours):
        active = world.active(name)
        change = _change(active, target.get(name), draft.restarts.get(name))
        changes.append(change)
        is_down = active and not active.lifecycle.is_awake and change.kind == "updated"
        if active and is_down and not is_same_version(current[name], target[name]):
            until = "it next starts"
            if active.phase in ASLEEP:
                until = "it has woken" if target[name].settings.gpus == 0 else "a GPU is free"
            state = active.phase.state
            untested[name] = f"it is {state}, so the new version is untested until {until}"
    forced = tuple(c.slot for c in changes if c.kind == "restarted" and c.slot in draft.restarts)
    drift = {}
    if draft.drift and draft.only:
        drift = dict.fromkeys(chosen, held_out.drift_of(holds[-1], draft.only))
    node_keys, notes = [], [*draft.notes, *_new_commits(current, chosen if draft.on_disk else {})]
    if draft.on_disk and draft.only:
        for name in {**draft.blueprints, **target}.keys() - ours.keys():
            if _differs(target.get(name), draft.blueprints.get(name)):
                drift[name] = "run `trtllmctl reload` to apply it"
    elif draft.on_disk:
        old, new = world.node.model_dump(), draft.on_disk.config.node.model_dump()
        node_keys = [key for key in new if new[key] != old[key]]
        if world.node.gateway and not draft.on_disk.config.node.gateway:
            stranded = lost_clients.without_way_back(current, target)
            refuse_any(map(draft.on_disk.config.locate, stranded))
        if world.node.gateway:
            notes += lost_clients.by_settings(world.node.gateway, draft.on_disk.config.node.gateway)
    keeps_gateway = world.node.gateway and draft.on_disk and draft.on_disk.config.node.gateway
    on_disk = {one.set_name for one in draft.blueprints.values()}
    for name, one in {**target, **draft.blueprints}.items():
        if one.set_name in held and _differs(target.get(name), draft.blueprints.get(name)):
            drift[name] = held_out.drift_of(held[one.set_name], one.set_name, on_disk)
            drift[name] += held_out.env_file_advice(target.get(name), draft.blueprints.get(name))
    if not draft.only:
        notes += (f"{n}: {held_out.drift_of(one, n, on_disk)}." for n, one in held.items())
        notes += _ended_rollbacks(world, holds, target)
    names = dict.fromkeys([*target, *wanted])
    return Proposal(
        changes=changes,
        batch={n: target.get(n) for n in names if target.get(n) != wanted.get(n) or n in forced},
        sets=frozenset(world.set_of.get(name, one.set_name) for name, one in ours.items()),
        forced=forced,
        untested=untested,
        drift=drift,
        node_keys=node_keys,
        held_out=holds,
        notes=tuple(notes),
        lost_names=tuple(lost_clients.by_names(wanted, target)) if keeps_gateway else (),
    )


def way_back(world: World, sets: Iterable[str]) -> Proposal:
    """Returns what giving up the goals of these sets would change."""
    changes = []
    for name, good in (item for one in sets for item in world.goals[one].good.items()):
        active = world.active(name)
        if active and good and is_same_version(active.blueprint, good):
            good = good.in_place_of(active.blueprint)
        if active or good:
            changes.append(_change(active, good, None))
    return Proposal(changes)


def softened(problems: Iterable[Problem], wanted: Blueprints, plan: Blueprints) -> list[Problem]:
    """Turns a missing file or GPU into a warning, for each slot that the plan does not restart.

    Such a slot must not hold up the change of the others.
    """

    def soften(problem: Problem) -> Problem:
        old, new = wanted.get(problem.slot), plan.get(problem.slot)
        if problem.severity is not Severity.ABSENT or old is None or new is None:
            return problem
        # Only a problem with its GPUs depends on where the slot is put.
        stays = problem.key != "gpus" and is_same_version(old, new)
        stays = stays or compare(old, new).kind != "restarted"
        return replace(problem, severity=Severity.WARNING) if stays else problem

    return list(map(soften, problems))


def refuse_any(problems: Iterable[Problem]) -> None:
    if refusing := [problem for problem in problems if problem.refuses]:
        raise ConfigError(refusing)


def _ended_rollbacks(world: World, holds: Iterable[HeldOut], target: Blueprints) -> Iterator[str]:
    """Names each set that leaves the version to which an operator had rolled it back."""
    undone = {name for one in world.held_out if one.is_rollback for name in one.digests}
    ended = undone.difference(*(one.digests for one in holds))
    leaving = (
        new.set_name
        for name, new in target.items()
        if new.set_name in ended and _differs(world.wanted.get(name), new)
    )
    for name in dict.fromkeys(leaving):
        yield f"{name}: its rollback ends, as its config or its files have changed since."


def _new_commits(current: Blueprints, chosen: Blueprints) -> Iterator[str]:
    """Explains the change of each hub model whose settings are as they were."""
    for name in filter(current.__contains__, chosen):
        old, new = current[name].survey.facts.hub, chosen[name].survey.facts.hub
        if old and new and old.wanted == new.wanted and old.commit != new.commit:
            yield f"{new.wanted.repo} has a new commit, {new.commit[:12]}."


def _partners(wanted: Blueprints, draft: Draft) -> set[str]:
    """Returns the sets that trade a port or name with the one that is rolled out.

    They must change with it, or the address would be given away before its heir has passed.
    """
    if not (draft.only and draft.on_disk):
        return set()
    everyone = {**wanted, **draft.blueprints}
    had, gets = (
        {address: one.set_name for one in plan.values() for address in one.settings.addresses}
        for plan in (wanted, draft.blueprints)
    )
    trades = [{had[one], gets[one]} for one in had.keys() & gets if had[one] != gets[one]]
    own = everyone[draft.only].set_name if draft.only in everyone else draft.only
    group = reachable(own, lambda one: [name for pair in trades if one in pair for name in pair])
    return set(group[1:])


def _holds_after(world: World, draft: Draft) -> tuple[HeldOut, ...]:
    """Returns the versions that are held out once the draft is applied.

    A rollback holds out the version that it replaces. A version is let in again when the file no
    longer has it, or when a rollout names it.
    """
    node_id = world.context.node_id
    if draft.on_disk is None:
        reason = draft.drift or "it was rolled back"
        undone, kept = world.wanted.values(), draft.blueprints.values()
        replaced = held_out.rolled_back(draft.only or "", undone, kept, reason, node_id)
        others = (one for one in world.held_out if one.digests != replaced.digests)
        return (*others, replaced)
    asked = {
        one.set_name for one in draft.blueprints.values() if draft.only in (one.name, one.set_name)
    }
    known = {one.set_name for one in (world.in_force | world.wanted).values()}
    unknown = {one.set_name for one in draft.blueprints.values() if one.name in draft.absent}
    return tuple(
        one
        for one in (held_out.renamed(h, draft.blueprints, known, node_id) for h in world.held_out)
        if asked.isdisjoint(one.digests)
        if held_out.is_in(one, draft.blueprints, node_id)
        or not unknown.isdisjoint(one.digests)
        or held_out.is_out_of_sight(one, draft.blueprints, world.wanted, node_id)
    )


def _change(active: CopyView | None, new: Blueprint | None, cause: str | None) -> Change:
    """Returns how one slot changes. `cause` is a reason to restart it even with no edit.

    A slot that is stopped or asleep takes its new blueprint without a restart.
    """
    change = compare(active.blueprint if active else None, new)
    if active is None or new is None:
        return change
    lifecycle, old = active.lifecycle, active.blueprint
    if lifecycle.is_awake or (lifecycle.wanted and new.settings.on_demand is None):
        if cause and change.kind != "restarted":
            return Change(new.name, "restarted", (cause,))
        return change
    if is_same_version(old, new):
        if cause and active.has_group and lifecycle.wanted:  # Its checkpoint is given up.
            return Change(new.name, "restarted", (cause,))
        return compare(old, new.in_place_of(old))
    return replace(change, kind="updated")


def _differs(wanted: Blueprint | None, on_disk: Blueprint | None) -> bool:
    if wanted and on_disk and is_same_version(wanted, on_disk):
        on_disk = on_disk.in_place_of(wanted)
    return compare(wanted, on_disk).kind != "untouched"


def _placed(
    world: World, draft: Draft, others: Blueprints, chosen: Blueprints
) -> dict[str, Blueprint]:
    """Places the `chosen` slots among the `others`, and returns the whole plan.

    Only a slot that restarts anyway leaves a cordoned GPU.
    """
    current, target, on_disk = world.in_force, {**others, **chosen}, draft.on_disk
    previous = dict(world.context.previous)
    previous |= {name: place for name, one in chosen.items() if (place := _place_of(world, one))}
    moving = {n for n in chosen.keys() & current if not is_same_version(current[n], chosen[n])}
    # The ports of further copies are in no plan, and must not be given to another slot.
    planned = {port for one in previous.values() for port in one.all_ports()}
    planned.update(port for one in target.values() for port in one.settings.ports.values())
    planned.update(
        port for n in current.keys() - target for port in current[n].assignment.all_ports()
    )
    claimed = world.claims.ports(lambda _: True)
    context = replace(
        world.context,
        inventory=on_disk.inventory if on_disk else world.context.inventory,
        previous=previous,
        relocate=moving | draft.restarts.keys(),
        reserved_ports={port: slot for port, slot in claimed.items() if port not in planned},
    )
    placed = replan(
        target, on_disk.config.node if on_disk and not draft.only else world.node, context
    )
    problems = softened(placed.problems, world.wanted, placed.blueprints)
    if on_disk:
        refuse_any(map(on_disk.config.locate, problems))
    refuse_any(problem for problem in problems if problem.slot in chosen)
    # Another slot moves only if it must, as a sleeper does whose GPU has been given away.
    return target | {
        name: one
        for name, one in placed.blueprints.items()
        if name in chosen or compare(others[name], one).kind == "restarted"
    }


def _place_of(world: World, new: Blueprint) -> Assignment | None:
    """Returns the assignment of an aim or a copy that has this version, or else the slot's own."""
    aim, copies = world.wanted.get(new.name), world.slots.get(new.name, ())
    alive = (c.blueprint for c in copies if c.role is Role.ACTIVE or c.lifecycle.wanted)
    for one in filter(None, (aim, *alive) if new.name in world.set_of else ()):
        if is_same_version(one, new):
            return one.assignment
    present = world.in_force.get(new.name, aim)
    return present.assignment if present else None
