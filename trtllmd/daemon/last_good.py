"""Gives a new run its last good versions: in place of a held-out one, or as a way back."""

import os
from contextlib import suppress
from functools import partial

from trtllmd.common.errors import ConfigError, Severity
from trtllmd.common.folder_calls import Call, Hung
from trtllmd.common.record import changed
from trtllmd.config.secret_values import KnownSecrets
from trtllmd.decide import goals, held_out
from trtllmd.decide.proposal import refuse_any
from trtllmd.node.changes.restore import restored
from trtllmd.node.errors import Refused
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.build import replan
from trtllmd.state import versions
from trtllmd.state.records import Batch, Goal, HeldOut, InForce
from trtllmd.state.recovered import Recovered


def without_held_out(in_force: InForce, found: Recovered) -> tuple[InForce, list[str]]:
    """Returns the plan with the last good versions in their place, and why any can't be had."""
    notes, node_id = [], found.state.context(in_force.node, in_force.inventory).node_id
    for held in found.state.held_out:
        if held_out.is_in(held, in_force.blueprints, node_id):
            names = ", ".join(held.digests)
            try:
                in_force = Call(names, partial(_with_last_good, in_force, held, found)).result()
            except (ConfigError, Refused, Hung) as error:
                notes.append(f"{names} starts as the config says, though {held.reason}: {error}")
    return in_force, notes


def with_ways_back(in_force: InForce, found: Recovered) -> InForce:
    """Marks each version that has never served as untested, so that it goes back if it fails."""
    untested, secrets = {}, _secrets_of(in_force)
    for name, file in found.durable.versions.items():
        if not (members := [one for one in in_force.blueprints.values() if one.set_name == name]):
            continue
        on_disk = versions.version_of(members[0], secrets, found.state.salt)
        if not file.versions or any(versions.is_same(one, on_disk) for one in file.versions):
            continue
        restore = partial(restored, file.versions[0], members, in_force.node, secrets)
        with suppress(ConfigError, Refused, Hung):
            earlier, problems = Call(name, partial(restore, found.state.salt)).result()
            refuse_any(problems)
            placed = _placed(in_force.blueprints | earlier, in_force, found)
            target: Batch = {one.name: one for one in members}
            good: Batch = {slot: placed[slot] for slot in target}
            if goal := goals.untested(Goal(target=target, good=good, has_served=True, how="start")):
                untested[name] = goal
    return changed(in_force, goals=untested)


def _with_last_good(in_force: InForce, held: HeldOut, found: Recovered) -> InForce:
    blueprints, drift, salt = dict(in_force.blueprints), dict(in_force.drift), found.state.salt
    secrets = _secrets_of(in_force)
    for name in held.digests:
        members = [one for one in blueprints.values() if one.set_name == name]
        if not (members and name in found.durable.versions):
            raise Refused(f"that change added or removed {name}")
        on_disk = versions.version_of(members[0], secrets, salt)
        # A change that only renewed a secret is not undone by an older version.
        kept = found.durable.versions[name].versions[: None if held.is_rollback else 1]
        if good := next((one for one in kept if not versions.is_same(one, on_disk)), None):
            earlier, problems = restored(good, members, in_force.node, secrets, salt)
            refuse_any(problems)
            blueprints |= earlier
            drift |= dict.fromkeys(earlier, held_out.drift_of(held, name))
    return changed(in_force, blueprints=_placed(blueprints, in_force, found), drift=drift)


def _placed(
    blueprints: dict[str, Blueprint], in_force: InForce, found: Recovered
) -> dict[str, Blueprint]:
    plan = replan(blueprints, in_force.node, found.state.context(in_force.node, in_force.inventory))
    refuse_any(problem for problem in plan.problems if problem.severity is Severity.ERROR)
    return plan.blueprints


def _secrets_of(in_force: InForce) -> set[str]:
    secrets = KnownSecrets(os.environ)
    secrets.learn(one.settings for one in in_force.blueprints.values())
    return secrets.certain
