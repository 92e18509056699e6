"""Keeps out a version that failed or was rolled back, for as long as the config still has it."""

import hashlib
import json
from collections.abc import Collection, Container, Iterable, Mapping

from trtllmd.common.record import changed
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import IN_PLACE, is_same_version, is_served_alike
from trtllmd.state.records import Goal, HeldOut
from trtllmd.state.versions import version_of


def failed(
    goals: Mapping[str, Goal], plan: Iterable[Blueprint], reason: str, node_id: str
) -> HeldOut:
    """Returns the record that keeps out the sets of these goals as the plan has them."""
    is_version = is_of_version_alone(goals, node_id)
    kind = HeldOut(digests={}, reason=reason, with_any_replicas=is_version)
    return _holding(kind, goals, plan, node_id)


def rolled_back(
    name: str, undone: Collection[Blueprint], kept: Iterable[Blueprint], reason: str, node_id: str
) -> HeldOut:
    """Returns the record that keeps out the set's `undone` version, in favour of the `kept` one."""
    broad = HeldOut(
        digests={}, reason=reason, is_rollback=True, by_operator=True, with_any_commit=True
    )
    held = _holding(broad, [name], undone, node_id)
    if held.digests != _digests(broad, [name], kept, node_id):
        return held
    return _holding(changed(broad, with_any_commit=False), [name], undone, node_id)


def _holding(
    held: HeldOut, sets: Collection[str], plan: Iterable[Blueprint], node_id: str
) -> HeldOut:
    """Returns a record of the same kind, for these replica sets as the plan has them."""
    plan = list(plan)
    return changed(
        held,
        digests=_digests(held, sets, plan, node_id),
        config_digests=_digests(held, sets, plan, node_id, resolved=False),
    )


def _digests(
    held: HeldOut,
    sets: Iterable[str],
    plan: Iterable[Blueprint],
    node_id: str,
    *,
    resolved: bool = True,
) -> dict[str, str]:
    terms: dict[str, list[object]] = {name: [] for name in sets}
    for one in sorted(plan, key=lambda one: one.name):
        if one.set_name in terms and not (held.ignores_replicas and terms[one.set_name]):
            terms[one.set_name].append(_terms(held, one, node_id, resolved=resolved))
    texts = {name: json.dumps([node_id, one], sort_keys=True) for name, one in terms.items()}
    # The settings hold secrets, so a digest is kept too short to confirm a guess at one.
    return {name: hashlib.sha256(text.encode()).hexdigest()[:6] for name, text in texts.items()}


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
    elif held.with_any_replicas:
        settings = changed(settings, name="", replica_set=None)
    model = survey.facts.resolved
    if pin := survey.facts.hub:
        model = None if held.with_any_commit or not resolved else pin.content or model
    image = survey.container.image.id if survey.container and resolved else None
    # Without the defaults, a release that adds a key does not make it another version.
    keys = settings.model_dump(exclude_defaults=True, exclude=ignored)
    return [keys, [model, image, survey.links, files]]


def is_of_version_alone(goals: Mapping[str, Goal], node_id: str) -> bool:
    """Says whether these goals bring one set a new version, and keep its replicas and front.

    To abort such a change is to roll the version back.
    """
    if len(goals) != 1:
        return False
    [goal] = goals.values()
    old, new = ([*filter(None, batch.values())] for batch in (goal.good, goal.target))
    kind = HeldOut(digests={}, reason="", is_rollback=True)
    before, after = (_digests(kind, goals, one, node_id) for one in (old, new))
    return before != after and is_served_alike(old, new)


def is_in(held: HeldOut, blueprints: Mapping[str, Blueprint], node_id: str) -> bool:
    """Says whether the plan still has exactly what is held out. An edit of any set ends that.

    An image that the host lacks counts as the one held out, which is just what a prune removes.
    """
    plan = blueprints.values()
    if _lacks_image(plan, held.digests):
        return _digests(held, held.digests, plan, node_id, resolved=False) == held.config_digests
    return _digests(held, held.digests, plan, node_id) == held.digests


def _lacks_image(plan: Iterable[Blueprint], sets: Container[str]) -> bool:
    containers = (one.survey.container for one in plan if one.set_name in sets)
    return any(container and not container.image.id for container in containers)


def is_out_of_sight(
    held: HeldOut, on_disk: Mapping[str, Blueprint], running: Mapping[str, Blueprint], node_id: str
) -> bool:
    """Says whether the config is as it was, and its names now seem to stand for what runs.

    So they do while the engine or the hub is down, or after a prune. The record must outlast that.
    """
    now = _digests(held, held.digests, on_disk.values(), node_id, resolved=False)
    members = (one for one in on_disk.values() if one.set_name in held.digests)
    return now == held.config_digests and all(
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
        if _lacks_image(on_disk.values(), [name]):
            for old, digest in held.config_digests.items():
                if digest == moved.config_digests[name]:
                    return changed(moved, digests=moved.digests | {name: held.digests[old]})
        elif moved.digests[name] in held.digests.values():
            return moved
    return held


def drift_of(held: HeldOut, set_name: str, on_disk: Container[str] = ()) -> str:
    """Returns the reason and the way in. After a rename, only a set `on_disk` can be rolled out."""
    name = next((one for one in (set_name, *held.digests) if one in on_disk), set_name)
    edit = "you change what it launches" if held.is_rollback else "you edit it"
    way_in = f"{edit}, or run `trtllmctl rollout {name}`"
    return f"{held.reason}; the config's version is held out until {way_in}"


def env_file_advice(good: Blueprint | None, on_disk: Blueprint | None) -> str:
    """Returns a sentence to add to the drift if the last good values have left their env_file."""
    if not (good and on_disk) or good.settings.env_file != on_disk.settings.env_file:
        return ""
    if good.settings.env_file_values == on_disk.settings.env_file_values:
        return ""
    return ". Put its env_file back too: a boot can only take the values that are there"
