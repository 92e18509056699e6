"""Keeps out a version that failed or was rolled back, for as long as the config still has it."""

import hashlib
import json
from collections.abc import Collection, Container, Iterable, Mapping

from trtllmd.common.record import changed
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import IN_PLACE, is_same_version, is_served_alike
from trtllmd.state.records import Goal, HeldOut
from trtllmd.state.versions import version_of


def failed(sets: Iterable[str], plan: Iterable[Blueprint], reason: str, node_id: str) -> HeldOut:
    """Returns the record that keeps out these replica sets as the plan has them."""
    return _holding(HeldOut(digests={}, reason=reason), sets, plan, node_id)


def rolled_back(
    name: str, undone: Collection[Blueprint], kept: Iterable[Blueprint], reason: str, node_id: str
) -> HeldOut:
    """Returns the record that keeps out the set's `undone` version, in favour of the `kept` one."""
    broad = HeldOut(digests={}, reason=reason, is_rollback=True, with_any_commit=True)
    held = _holding(broad, [name], undone, node_id)
    if held.digests != _holding(broad, [name], kept, node_id).digests:
        return held
    return _holding(changed(broad, with_any_commit=False), [name], undone, node_id)


def _holding(
    held: HeldOut, sets: Iterable[str], plan: Iterable[Blueprint], node_id: str
) -> HeldOut:
    """Returns a record of the same kind, for these replica sets as the plan has them."""
    members: dict[str, list[Blueprint]] = {name: [] for name in sets}
    for one in sorted(plan, key=lambda one: one.name):
        if one.set_name in members and not (held.is_rollback and members[one.set_name]):
            members[one.set_name].append(one)

    def digest(slots: list[Blueprint], *, resolved: bool) -> str:
        content = [_terms(held, one, node_id, resolved=resolved) for one in slots]
        text = json.dumps([node_id, content], sort_keys=True)
        # The settings hold secrets, so the digest is kept too short to confirm a guess at one.
        return hashlib.sha256(text.encode()).hexdigest()[:6]

    return changed(
        held,
        digests={name: digest(slots, resolved=True) for name, slots in members.items()},
        config_digests={name: digest(slots, resolved=False) for name, slots in members.items()},
    )


def _terms(held: HeldOut, one: Blueprint, node_id: str, *, resolved: bool) -> object:
    """Returns all of a slot that must change for it to be let in.

    Only if `resolved` do the image and commit count that its names stand for.
    """
    survey, settings, ignored = one.survey, one.settings, None
    files: object = survey.files
    # A rollback is of a version alone, without its name, replicas and what needs no restart.
    if held.is_rollback:
        masked = version_of(one, (), node_id)
        settings, ignored = changed(masked.settings, name=""), IN_PLACE
        files = [masked.files, masked.plain_env_digest]
    model = survey.facts.resolved
    if pin := survey.facts.hub:
        model = None if held.with_any_commit or not resolved else pin.content or model
    image = survey.container.image.id if survey.container and resolved else None
    # Without the defaults, a release that adds a key does not make it another version.
    keys = settings.model_dump(exclude_defaults=True, exclude=ignored)
    return [keys, [model, image, survey.links, files]]


def is_of_version_alone(name: str, goal: Goal, node_id: str) -> bool:
    """Says whether the goal brings a new version, and keeps the set's replicas and front.

    To abort such a change is to roll the version back.
    """
    old, new = ([*filter(None, batch.values())] for batch in (goal.good, goal.target))
    kind = HeldOut(digests={}, reason="", is_rollback=True)
    before, after = (_holding(kind, [name], one, node_id) for one in (old, new))
    return before.digests != after.digests and is_served_alike(old, new)


def is_in(held: HeldOut, blueprints: Mapping[str, Blueprint], node_id: str) -> bool:
    """Says whether the plan still has exactly what is held out. An edit of any set ends that."""
    return _holding(held, held.digests, blueprints.values(), node_id).digests == held.digests


def is_out_of_sight(
    held: HeldOut, on_disk: Mapping[str, Blueprint], running: Mapping[str, Blueprint], node_id: str
) -> bool:
    """Says whether the config is as it was, and its names now seem to stand for what runs.

    So they do while the engine or the hub is down, or after a prune. The record must outlast that.
    """
    now = _holding(held, held.digests, on_disk.values(), node_id)
    members = (one for one in on_disk.values() if one.set_name in held.digests)
    return now.config_digests == held.config_digests and all(
        is_same_version(running[one.name], one) for one in members if one.name in running
    )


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
        moved = _holding(held, [*old_names, name], on_disk.values(), node_id)
        if moved.digests[name] in held.digests.values():
            return moved
    return held


def drift_of(held: HeldOut, set_name: str, on_disk: Container[str] = ()) -> str:
    """Returns the reason and the way in. After a rename, only a set `on_disk` can be rolled out."""
    name = next((one for one in (set_name, *held.digests) if one in on_disk), set_name)
    edit = "you change what it launches" if held.is_rollback else "you edit it"
    way_in = f"{edit}, or run `trtllmctl rollout {name}`"
    return f"{held.reason}; the config's version is held out until {way_in}"
