"""Keeps out a version that failed or was rolled back, for as long as the config still has it."""

import hashlib
import json
from collections.abc import Collection, Container, Iterable, Mapping

from trtllmd.common.record import changed
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import IN_PLACE, is_served_alike
from trtllmd.state.records import Goal, HeldOut
from trtllmd.state.versions import version_of


def hold(
    sets: Iterable[str],
    blueprints: Iterable[Blueprint],
    reason: str,
    node_id: str,
    is_rollback: bool = False,
) -> HeldOut:
    """Returns the record that keeps these blueprints of these replica sets out."""
    members: dict[str, list[object]] = {name: [] for name in sets}
    ignored = IN_PLACE if is_rollback else None
    for one in sorted(blueprints, key=lambda one: one.name):
        # A rollback is of a version alone, without its name, replicas and what needs no restart.
        if one.set_name in members and not (is_rollback and members[one.set_name]):
            image = one.survey.container.image.id if one.survey.container else None
            settings = one.settings
            files: object = one.survey.files
            if is_rollback:
                masked = version_of(one, (), node_id)
                settings = changed(masked.settings, name="")
                files = [masked.files, masked.plain_env_digest]
            read = [one.survey.facts.resolved, image, one.survey.links, files]
            # Without the defaults, a release that adds a key does not make it another version.
            keys = settings.model_dump(exclude_defaults=True, exclude=ignored)
            members[one.set_name].append([keys, read])

    def digest(content: object) -> str:
        text = json.dumps([node_id, content], sort_keys=True)
        # The settings hold secrets, so the digest is kept too short to confirm a guess at one.
        return hashlib.sha256(text.encode()).hexdigest()[:6]

    digests = {name: digest(one) for name, one in members.items()}
    return HeldOut(digests=digests, reason=reason, is_rollback=is_rollback)


def is_of_version_alone(name: str, goal: Goal, node_id: str) -> bool:
    """Says whether the goal brings a new version, and keeps the set's replicas and front.

    To abort such a change is to roll the version back.
    """
    old, new = ([*filter(None, batch.values())] for batch in (goal.good, goal.target))
    before, after = (hold([name], one, "", node_id, is_rollback=True) for one in (old, new))
    return before != after and is_served_alike(old, new)


def is_in(held: HeldOut, blueprints: Mapping[str, Blueprint], node_id: str) -> bool:
    """Says whether the plan still has exactly what is held out. An edit of any set ends that."""
    return hold(held.digests, blueprints.values(), held.reason, node_id, held.is_rollback) == held


def renamed(
    held: HeldOut, on_disk: Mapping[str, Blueprint], known: Collection[str], node_id: str
) -> HeldOut:
    """Returns the record under the name that the file now has for a rolled-back set.

    The old name stays in it while that is one of the `known` sets, so that both change or neither.
    """
    sets = dict.fromkeys(one.set_name for one in on_disk.values())
    new_names = [name for name in sets if name in held.digests] or [*sets.keys() - known]
    old_names = [name for name in held.digests if name in known and name not in sets]
    for name in sorted(new_names) if held.is_rollback else ():
        moved = hold([*old_names, name], on_disk.values(), held.reason, node_id, is_rollback=True)
        if moved.digests[name] in held.digests.values():
            return moved
    return held


def drift_of(held: HeldOut, set_name: str, on_disk: Container[str] = ()) -> str:
    """Returns the reason and the way in. After a rename, only a set `on_disk` can be rolled out."""
    name = next((one for one in (set_name, *held.digests) if one in on_disk), set_name)
    edit = "you change what it launches" if held.is_rollback else "you edit it"
    way_in = f"{edit}, or run `trtllmctl rollout {name}`"
    return f"{held.reason}; the config's version is held out until {way_in}"
