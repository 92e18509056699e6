"""Decides which commit of a hub model each slot runs. It reads the cache, and asks the hub.

The rules:
- A launch keeps the commit that its slot has. So a crash or a reboot brings back the same.
- A commit with the same files to load is no news. It stands in for one that has been pruned.
- When a config is applied, the hub's answer wins, then a later download, then the slot's commit.
- A server that runs with no known commit is not restarted to give it one.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from trtllmd.common.errors import Problem, Severity
from trtllmd.common.record import changed
from trtllmd.config.settings import SlotSettings
from trtllmd.hub import cache, client
from trtllmd.hub.client import HubError, Offline
from trtllmd.hub.facts import Pin, Wanted, is_same_hub_model
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import compare
from trtllmd.plan.hub_source import HubSource

_ASKED_AT_ONCE = 8
Answer = tuple[Pin | None, HubError | None]


def pin_of(wanted: Wanted, known: Pin | None, *, follow: bool) -> Pin | None:
    """Returns the commit to run, from the cache alone.

    With `follow`, it takes a commit that was downloaded after the known one was chosen.
    """
    if known is None or known.wanted != wanted:
        return cache.cached_pin(wanted)
    pin, may_move = cache.rechecked(known), follow and cache.later_download(known)
    if pin.is_whole and not may_move:
        return pin
    cached = cache.cached_pin(wanted)
    if is_same_hub_model(pin, cached):
        return pin if pin.is_whole else cached
    return cached if cached and may_move else pin


def stays_unpinned(running: Blueprint | None, slot: SlotSettings) -> bool:
    if running is None or running.survey.facts.resolved or _is_other_model(running, slot):
        return False
    return compare(running, changed(running, settings=slot)).kind != "restarted"


def ask_hub(sources: Mapping[str, HubSource]) -> dict[str, Answer]:
    """Asks the hub about each slot's model. Slots that would ask the same share one question."""
    keys = {
        name: (one.wanted, frozenset(one.env.items()), one.token_file)
        for name, one in sources.items()
    }
    distinct = {key: sources[name] for name, key in keys.items()}
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        answers = pool.map(lambda one: client.ask(one.wanted, one.read_env), distinct.values())
        by_key = dict(zip(distinct, answers, strict=True))
    return {name: by_key[key] for name, key in keys.items()}


def is_news(named: Pin, present: Pin | None, error: HubError | None) -> bool:
    """Says whether the slot takes the commit that the hub has named."""
    if present is None:
        return True
    is_same = (named.commit, named.files) == (present.commit, present.files)
    is_same |= is_same_hub_model(present, named)
    return not (is_same or (error and present.is_whole))


def hub_problems(
    slot: SlotSettings, pin: Pin | None, error: HubError | None, running: Blueprint | None
) -> list[Problem]:
    """Returns what to report of a hub model.

    `pin` is what the slot has after the hub's answer, or in spite of its error.
    """
    if error is None:
        message = f"{slot.model} was not found in the cache, so it is pulled first."
        return (
            [] if pin and pin.is_whole else [Problem(message, key="model", severity=Severity.NOTE)]
        )
    severity, outlook = Severity.NOTE, "The server will try to fetch it itself."
    if pin and pin.is_whole:
        if isinstance(error, Offline):
            return []
        severity = Severity.WARNING
        outlook = f"Commit {pin.commit[:12]}, which is in the cache, counts as the newest."
    elif error.is_refusal:
        severity, outlook = Severity.ABSENT, ""
    elif running and (pin or running.survey.facts.hub or _is_other_model(running, slot)):
        severity = Severity.ABSENT
        outlook = "So the slot keeps its server. Check the name or path, and try again."
    elif pin or slot.revision:
        outlook = "The slot will wait for it."
    return [Problem(f"{error}. {outlook}".strip(), key="model", severity=severity)]


def _is_other_model(running: Blueprint, slot: SlotSettings) -> bool:
    return (running.settings.model, running.settings.revision) != (slot.model, slot.revision)
