"""What a reload must do to a slot. A model takes minutes to load: only a new launch restarts it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from trtllmd.common.record import changed
from trtllmd.config.settings import SlotSettings
from trtllmd.containers.facts import ContainerFacts
from trtllmd.hub.facts import is_same_hub_model
from trtllmd.plan.blueprint import Blueprint, Survey
from trtllmd.plan.files import changed_files
from trtllmd.plan.probe_terms import may_fail_start

ChangeKind = Literal["added", "removed", "restarted", "updated", "untouched"]

# The daemon applies these to a running group. Triton's own exit timeout follows at the next launch.
IN_PLACE = {
    "front",
    "gateway",
    "aliases",
    "on_demand",
    "standby",
    "health",
    "restart",
    "start_timeout",
    "stop_timeout",
    "drain_delay",
    "hooks",
    "autostart",
    "replica_set",
    "share_gpus",
}
# The shim applies these, so they don't show in the argv or the environment.
_AROUND_THE_LAUNCH = {"workdir", "memory_max"}
_WRITTEN_AS = {"front.gateway_port": "gateway", "front.aliases": "aliases"}


@dataclass(frozen=True)
class Change:
    slot: str
    kind: ChangeKind
    keys: tuple[str, ...] = ()  # These dotted keys have caused it.


def compare(old: Blueprint | None, new: Blueprint | None) -> Change:
    if old and new:
        if old == new:  # That is so for most slots, and saves working out two launches.
            return Change(new.name, "untouched")
        edited = edited_keys(old.settings, new.settings)
        if causes := _restart_keys(old, new, edited):
            return Change(new.name, "restarted", causes)
        return Change(new.name, "updated" if edited else "untouched", edited)
    if new:
        return Change(new.name, "added")
    assert old
    return Change(old.name, "removed")


def is_same_version(old: Blueprint, new: Blueprint) -> bool:
    """Says whether both would be launched alike, if they were given the same GPUs and ports."""
    asked = ("runtime", "gpus", "ports", "extra_ports", "cpus")
    if any(getattr(old.settings, key) != getattr(new.settings, key) for key in asked):
        return False
    return compare(old, changed(new, assignment=old.assignment)).kind != "restarted"


def renamed_as(one: Blueprint, other: Blueprint) -> Blueprint:
    """Returns the other blueprint under the first one's name, so that the two can be compared."""
    renamed = changed(other.settings, name=one.name, replica_set=one.settings.replica_set)
    return changed(other, settings=renamed)


def needs_proof(old: Blueprint, new: Blueprint) -> bool:
    """Says whether the new one could fail a start that the old one has passed."""
    return may_fail_start(old.settings, new.settings) or not is_same_version(old, new)


def is_served_alike(old: Iterable[Blueprint | None], new: Iterable[Blueprint | None]) -> bool:
    """Says whether a set keeps its replicas, front and way to sleep, whatever its version."""
    before, after = ({one.name: one.settings for one in filter(None, x)} for x in (old, new))
    return before.keys() == after.keys() and all(
        settings.served_as(after[name]) == settings for name, settings in before.items()
    )


def edited_keys(old: SlotSettings, new: SlotSettings) -> tuple[str, ...]:
    differing = _differences(old.model_dump(), new.model_dump())
    keys = [
        key.removesuffix("_is_set").replace("container.workdir", "workdir") for key in differing
    ]
    keys = [_WRITTEN_AS.get(key, key) for key in keys]
    # Even the names in an env_file stay out of the output.
    return tuple(dict.fromkeys("env_file" if k.startswith("env_file") else k for k in keys))


def _differences(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key in old | new:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(before, after, f"{prefix}{key}.")
        elif before != after:
            yield f"{prefix}{key}"


def _restart_keys(old: Blueprint, new: Blueprint, edited: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the keys that call for a restart.

    This release works out both launches, so an upgrade alone never makes them differ.
    """
    before, after = old.assignment, new.assignment
    causes = [key for key in edited if key in _AROUND_THE_LAUNCH]
    if _gpus_moved(old, new):
        causes.append("gpus")
    if (before.ports, before.port_counts) != (after.ports, after.port_counts):
        causes.append("ports")
    if "cpus" in edited and before.cpus != after.cpus:
        causes.append("cpus")

    # Files that can't be read whole are no reason to stop the server that has them loaded.
    for path in changed_files(old.survey.files, new.survey.files) if new.survey.complete else ():
        model_key = new.runtime().model_key if path in new.survey.facts.folders else None
        causes.append(model_key or "args")

    # Any other cause shows as a difference between the two launches. What needs no restart is
    # first made equal in both.
    settings = changed(new.settings, stop_timeout=old.settings.stop_timeout)
    survey = _comparable_survey(old, new)
    was = old.spec()
    now = Blueprint(settings=settings, survey=survey, assignment=before).spec()
    if (was.argv, was.env, was.links) != (now.argv, now.env, now.links):
        settled = IN_PLACE | _AROUND_THE_LAUNCH | {"gpus", "ports", "extra_ports", "cpus"}
        named = [key for key in edited if key.partition(".")[0] not in settled]
        of_sleep = [key for key in edited if key in ("on_demand", "on_demand.sleep", "standby")]
        if old.runtime().way_to_sleep != new.runtime().way_to_sleep and was.sleep != now.sleep:
            named += of_sleep
        if was.ranks and now.ranks and old.survey.mpirun != survey.mpirun:
            named.append("node.mpirun")
        if old.survey.container and survey.container:
            is_other = old.survey.container.image.id != survey.container.image.id
            named += ["container.image"] if is_other else []
        if not (named or causes) and survey.facts.path == old.model_path:
            named = of_sleep  # A slot with a standby leaves room for it, and a sleeper does not.
        # With no edit to blame, the model's files or its link have changed.
        if survey.facts.path != old.model_path or not (named or causes):
            named.append(new.runtime().model_key or "gpus")
        causes += named
    return tuple(dict.fromkeys(causes))


def _gpus_moved(old: Blueprint, new: Blueprint) -> bool:
    before, after = old.assignment, new.assignment
    if [gpu.uuid for gpu in before.gpus] == [gpu.uuid for gpu in after.gpus]:
        return False
    # Not knowing which GPUs a slot should have is no reason to take away those that it has.
    unsure = after.unplaced or (before.unplaced and not before.gpus) or not new.survey.complete
    return not unsure or old.settings.gpus != new.settings.gpus


def _comparable_survey(old: Blueprint, new: Blueprint) -> Survey:
    """Returns the new survey without what only PATH, an unreadable model or a README changed."""
    before, after = old.survey, new.survey
    if old.runtime().executables == new.runtime().executables:
        after = changed(after, executable=before.executable)
    if before.facts.source == after.facts.source:
        seen = before.facts.resolved, after.facts.resolved
        relinked = all(seen) and seen[0] != seen[1]
        unread = before.facts.models and not after.facts.models
        is_unknown = not relinked and (unread or not (before.complete and after.complete))
        if is_unknown or is_same_hub_model(before.facts.hub, after.facts.hub):
            after = changed(after, facts=before.facts)
    return changed(after, container=_comparable_container(old, new, after))


def _comparable_container(old: Blueprint, new: Blueprint, survey: Survey) -> ContainerFacts | None:
    """Returns the old container facts, with the new image and model if those have changed.

    What the engine can do now matters only to the next launch.
    """
    before, after = old.survey.container, survey.container
    if not (before and after and old.settings.container and new.settings.container):
        return after
    if old.settings.container.engine != new.settings.container.engine:
        return after
    if after.image.id or after.image.name != before.image.name:
        before = changed(before, image=after.image)
    if survey.facts.path != old.model_path:
        before = changed(before, model_paths=after.model_paths, hub_cache=after.hub_cache)
    return before
