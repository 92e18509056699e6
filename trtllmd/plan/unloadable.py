"""Finds a model that is there, but that no server could load. Every call blocks."""

import os

from trtllmd.common.text import printable
from trtllmd.config.settings import NodeSettings
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.files import fingerprints, forbidden_part, unfinished_part, weights_size


def why_unloadable(new: Blueprint, running: Blueprint | None, node: NodeSettings) -> str | None:
    """Says why a launch could not load its model. `running` is what the slot's server loaded."""
    if part := _forbidden(new):
        return f"the daemon's user may not read {printable(part)}"
    if running and has_lost_weights(running, new.survey.facts.resolved):
        return f"{printable(new.model_path or '')} lacks weights that its server has loaded"
    if part := _unfinished(new, running, node):
        return f"{printable(part)} is cut short, as by a copy that has not ended"
    return None


def has_lost_weights(running: Blueprint, path: str | None) -> bool:
    """Says whether this is the model that the server loaded, and some of its weights are gone."""
    facts = running.survey.facts
    if not (path and path == facts.resolved and facts.weights) or facts.hub:
        return False
    return weights_size(path) is None


def _forbidden(new: Blueprint) -> str | None:
    """Returns a part of the model that the server may not read, as after a download by root."""
    settings, path = new.settings, new.model_path
    if settings.container or settings.wrapper or settings.rank_wrapper:
        return None  # Its server may run as another user.
    return forbidden_part(path) if path and os.path.isabs(path) else None


def _unfinished(new: Blueprint, running: Blueprint | None, node: NodeSettings) -> str | None:
    facts = new.survey.facts
    if not facts.resolved:
        return None
    loaded, now = running.survey.files if running else {}, fingerprints(new.settings, facts, node)
    # Files that a server has loaded are whole enough, whatever their headers say.
    is_loaded = not facts.hub and all(loaded.get(one) == now.get(one) for one in facts.folders)
    return None if is_loaded else unfinished_part(facts.resolved)
