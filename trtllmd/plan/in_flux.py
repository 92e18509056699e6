"""Whether a running slot's model has changed only because someone is still copying it."""

import os
import time
from contextlib import suppress
from itertools import chain, islice

from trtllmd.common.record import changed
from trtllmd.config.settings import SlotSettings
from trtllmd.models.facts import Model, ModelFacts
from trtllmd.models.weights import is_cut_short
from trtllmd.plan.blueprint import Blueprint, Survey
from trtllmd.plan.diff import compare
from trtllmd.plan.files import changed_files, parts_of
from trtllmd.plan.unloadable import has_lost_weights

_SECONDS_BETWEEN_LOOKS = 0.5
_QUIET_SECONDS = 10.0
_MAX_FILES = 10_000


def is_in_flux(running: Blueprint, settings: SlotSettings, survey: Survey) -> bool:
    """Says whether the model looks half copied.

    That can be so only if the config and the model's link are the same, and the files alone differ.
    """
    before, after = (
        running.survey.facts,
        changed(survey.facts, weights=running.survey.facts.weights),
    )
    rewritten = changed_files(running.survey.files, survey.files)
    if before == after and not rewritten:
        return False
    if before.path != after.path or settings.gpus != running.settings.gpus:
        return False
    if compare(running, changed(running, settings=settings)).kind == "restarted":
        return False
    if compare(running, changed(running, survey=survey)).kind != "restarted":
        return False
    if has_lost_weights(running, after.resolved):
        return True
    # A copy can stall. If only fingerprints differ, nothing else shows that it is unfinished.
    in_model = _files([path for path in rewritten if path in after.folders])
    if before == after and any(map(_is_unfinished, in_model)):
        return True
    return _has_less(before, after) or _is_being_written(
        [*(after.folders or [after.path or ""]), *rewritten]
    )


def _has_less(before: ModelFacts, after: ModelFacts) -> bool:
    """Says whether the files now say less, as one that is cut short but still parses does."""
    now = {model.name: model for model in after.models}
    known = {model.name for model in before.models}
    return (
        any(_says_less(model, now.get(model.name)) for model in before.models)
        or any(_is_blank(model) for name, model in now.items() if name not in known)
        or bool(before.option_keys and not after.option_keys)
    )


def _says_less(before: Model, after: Model | None) -> bool:
    if after is None:
        return True
    said = ("config", "backend", "parallelism", "device_ids", "participant_ids", "steps")
    lost_kind = after.kind != before.kind and after.kind in ("other", "unreadable")
    return lost_kind or any(getattr(before, key) and not getattr(after, key) for key in said)


def _is_blank(model: Model) -> bool:
    return model.kind == "unreadable" or not model.backend


def _is_unfinished(path: str) -> bool:
    """Says whether it was written just now, or is shorter than its header says."""
    with suppress(OSError):
        return time.time() - os.stat(path).st_ctime < _QUIET_SECONDS or is_cut_short(path)
    return False


def _is_being_written(places: list[str]) -> bool:
    first_look = _files(places)
    time.sleep(_SECONDS_BETWEEN_LOOKS)
    return _files(places) != first_look


def _files(places: list[str]) -> dict[str, tuple[int, int]]:
    """Returns each file's size and time of last write.

    A copy may be written under any name, so every file counts but a log.
    """
    places = [place for place in places if os.path.isabs(place)]
    below = (
        os.path.join(parent, name)
        for folder in places
        for parent, _, names in os.walk(folder)
        for name in names
        if not name.endswith(".log")
    )
    paths = chain((file for place in places for file in parts_of(place)), below)
    found = {}
    for path in islice(paths, _MAX_FILES):
        with suppress(OSError):
            status = os.stat(path)
            found[path] = status.st_size, status.st_mtime_ns
    return found
