"""The settings that decide whether a probe passes, and which edits of them could fail it."""

import hashlib
import math
from typing import Literal

from trtllmd.config.settings import HealthSettings, InferenceSettings, SlotSettings

ProbeKind = Literal["liveness", "inference"]
PROBE_KINDS: tuple[ProbeKind, ...] = ("liveness", "inference")
_QUESTION = {"enabled", "path", "body", "expect"}


def digest_of(probe: object) -> str:
    return hashlib.sha256(repr(probe).encode()).hexdigest()[:16]


def probe_terms(kind: ProbeKind, health: HealthSettings) -> str:
    """Returns a digest by which a launch's record knows this probe's settings again."""
    given = _settings_of(kind, health)
    terms = given.model_dump(include={*_QUESTION, "timeout"})
    return digest_of((sorted(terms.items()), given.timeout_is_set, sorted(health.headers.items())))


def is_stricter(kind: ProbeKind, old: HealthSettings, new: HealthSettings) -> bool:
    """Says whether the new probe asks something else, or allows less time for the answer."""
    before, after = _settings_of(kind, old), _settings_of(kind, new)
    is_other = before.model_dump(include=_QUESTION) != after.model_dump(include=_QUESTION)
    return is_other or _time_allowed(after) < _time_allowed(before)


def may_fail_start(old: SlotSettings, new: SlotSettings) -> bool:
    """Says whether an edit that needs no restart could still make the next start fail."""
    return (
        new.start_timeout < old.start_timeout
        or old.health.headers != new.health.headers
        or any(is_stricter(kind, old.health, new.health) for kind in PROBE_KINDS)
    )


def _settings_of(kind: ProbeKind, health: HealthSettings) -> HealthSettings | InferenceSettings:
    return health if kind == "liveness" else health.inference


def _time_allowed(given: HealthSettings | InferenceSettings) -> float:
    """Returns the operator's timeout. The default grows under load, so it counts as no bound."""
    return given.timeout if given.timeout_is_set else math.inf
