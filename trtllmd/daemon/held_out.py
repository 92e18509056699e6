"""Keeps a version that failed or was rolled back out of the plan that a new run starts with."""

import os
from functools import partial

from trtllmd.common.errors import ConfigError, Severity
from trtllmd.common.folder_calls import Call, Hung
from trtllmd.common.record import changed
from trtllmd.config.secret_values import KnownSecrets
from trtllmd.decide import held_out
from trtllmd.decide.proposal import refuse_any
from trtllmd.node.changes.restore import restored
from trtllmd.node.errors import Refused
from trtllmd.plan.build import replan
from trtllmd.state import versions
from trtllmd.state.records import HeldOut, InForce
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


def _with_last_good(in_force: InForce, held: HeldOut, found: Recovered) -> InForce:
    blueprints, drift, salt = dict(in_force.blueprints), dict(in_force.drift), found.state.salt
    secrets = KnownSecrets(os.environ)
    secrets.learn(one.settings for one in blueprints.values())
    for name in held.digests:
        members = [one for one in blueprints.values() if one.set_name == name]
        if not (members and name in found.durable.versions):
            raise Refused(f"that change added or removed {name}")
        on_disk = versions.version_of(members[0], secrets.certain, salt)
        kept = found.durable.versions[name].versions
        if good := next((one for one in kept if not versions.is_same(one, on_disk)), None):
            earlier, problems = restored(good, members, in_force.node, secrets.certain, salt)
            refuse_any(problems)
            blueprints |= earlier
            drift |= dict.fromkeys(earlier, held_out.drift_of(held, name))
    context = found.state.context(in_force.node, in_force.inventory)
    plan = replan(blueprints, in_force.node, context)
    refuse_any(problem for problem in plan.problems if problem.severity is Severity.ERROR)
    return changed(in_force, blueprints=plan.blueprints, drift=drift)
