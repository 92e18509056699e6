"""Where a slot's paths lead, and whether a link or a file has changed since."""

import os

from trtllmd.config.settings import NodeSettings, SlotSettings
from trtllmd.hub.cache import newer_commit
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.files import changed_files, fingerprints
from trtllmd.runtimes.assemble.container import through

_MAX_LINKS = 32


def resolve_model(slot: SlotSettings, path: str | None) -> str | None:
    """Returns the model's real path, so that a crash after a `current` link flips is no rollout."""
    if path and slot.container:
        path = through(path, slot.container.mounts) or path
    is_wrapped = slot.wrapper and not slot.container
    if not path or is_wrapped or not os.path.isabs(path) or not os.path.exists(path):
        return None  # Inside a wrapper, the link's target may not be there.
    resolved = os.path.realpath(path)
    if path.endswith(".gguf") and not resolved.endswith(".gguf"):
        # A blob of the hub's cache. Servers go by the file's name, and find its other parts by it.
        resolved = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    return resolved if resolved.isprintable() else path


def is_dangling(slot: SlotSettings, path: str) -> bool:
    """Says whether a link in the model's path leads nowhere."""
    if slot.container:
        path = through(path, slot.container.mounts) or path
    return not os.path.exists(path) and os.path.realpath(path) != os.path.normpath(path)


def other_links(slot: SlotSettings) -> dict[str, str]:
    """Maps the links in the slot's arguments and variables to their targets.

    These reach the server as they are written. A link to a program does not count.
    """
    words = " ".join((*slot.command[1:], *slot.args, *slot.env.values())).split()
    found = {}
    for word in dict.fromkeys(word.rpartition("=")[2].strip("'\"") for word in words):
        path = os.path.normpath(os.path.join(slot.workdir, word))
        is_data = word and not word.startswith(("-", "/dev/", "/proc/")) and os.path.exists(path)
        is_program = is_data and os.path.isfile(path) and os.access(path, os.X_OK)
        if is_data and not is_program and (target := os.path.realpath(path)) != path:
            found[path] = target
    return dict([*found.items()][:_MAX_LINKS])


def reads_disk(blueprint: Blueprint) -> bool:
    survey = blueprint.survey
    return bool(survey.links or survey.files) or survey.facts.resolved not in (
        None,
        survey.facts.source,
    )


def changed_file(blueprint: Blueprint, node: NodeSettings) -> str | None:
    """Describes the first change to the slot's files, or a newer cached commit. This blocks."""
    pin = blueprint.survey.facts.hub
    if pin and (commit := newer_commit(pin)):
        return f"the cache now has commit {commit[:12]} of {pin.wanted.repo}"
    now = fingerprints(blueprint.settings, blueprint.survey.facts, node)
    paths = changed_files(blueprint.survey.files, now)
    return f"{paths[0]} has changed since the slot last read it" if paths else None


def flipped_link(blueprint: Blueprint) -> str | None:
    """Describes the first link that now leads elsewhere, or returns None. This blocks."""
    facts = blueprint.survey.facts
    links = [(path, was, os.path.realpath(path)) for path, was in blueprint.survey.links.items()]
    if facts.source and facts.resolved:
        now = resolve_model(blueprint.settings, facts.source)
        links.insert(0, (facts.source, facts.resolved, now or facts.resolved))
    for path, was, target in links:
        if target != was and os.path.exists(target):
            return f"{path} now leads to {target}, and it runs {was}"
    return None
