"""Settings without their secrets, to be stored; and with today's secrets put back."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from trtllmd.common.record import changed
from trtllmd.common.redact import MASK, SHORTEST_SECRET, Redactor
from trtllmd.config.secret_values import secrets_of
from trtllmd.config.settings import SlotSettings

# A secret is found again by its dotted key, the word before it, and its number if those repeat.
Place = tuple[str, str, int]
_SEAL = re.compile("<secret:([0-9a-f]+)>")


class NoSuchSecret(Exception):
    """The present config has no secret in that place. The text is the dotted key."""


def masked(settings: SlotSettings, known: Collection[str]) -> SlotSettings:
    """Returns the settings with their own secrets masked, and the node's, which are `known`."""
    return _hidden(settings, known, lambda *_: MASK)


def unmasked(old: SlotSettings, present: SlotSettings, known: Collection[str]) -> SlotSettings:
    """Fills each mask in `old` with the secret that `present` has in the same place.

    So a key that was replaced stays replaced. The values of its env_file stay out.
    """
    secrets: dict[Place, str] = {}

    def note(place: Place, secret: str) -> str:
        secrets[place] = secret
        return MASK

    def restore(place: Place, _: str) -> str:
        if place not in secrets:
            raise NoSuchSecret(place[0])
        return secrets[place]

    _hidden(present, known, note)
    return _replaced(old, re.escape(MASK), restore)


def sealed(
    settings: SlotSettings, known: Collection[str], digest: Callable[[str], str]
) -> SlotSettings:
    """Replaces each secret with its digest, by which it can be found in a file that is not TOML."""

    def seal(place: Place, secret: str) -> str:
        # An env_file may hold an address too, and no plan could be made with a sealed one.
        stays = place[0] in ("address", "front.address") or _SEAL.fullmatch(secret)
        return secret if stays else f"<secret:{digest(secret)}>"

    return _hidden(settings, known, seal)


def unsealed(settings: SlotSettings, by_digest: Mapping[str, str]) -> SlotSettings:
    """Puts back the secrets that are given. Any other stays sealed."""

    def unseal(_: Place, seal: str) -> str:
        return by_digest.get(_SEAL.sub(r"\1", seal), seal)

    return _replaced(settings, _SEAL.pattern, unseal)


def is_sealed(settings: SlotSettings) -> bool:
    return bool(_SEAL.search(repr(settings)))


def _hidden(
    settings: SlotSettings, known: Collection[str], hide: Callable[[Place, str], str]
) -> SlotSettings:
    plain = changed(settings, env_file_values={})
    values = secrets_of([plain], {}) | {
        value for value in settings.env_file_values.values() if Redactor([value])(value) != value
    }
    values |= {value for value in known if len(value) >= SHORTEST_SECRET}
    # A short one counts only as a whole value.
    patterns = [
        re.escape(value)
        if len(value) >= SHORTEST_SECRET
        else rf"(?<![^\s=]){re.escape(value)}(?!\S)"
        for value in sorted(filter(None, values), key=len, reverse=True)
    ]
    return _replaced(plain, "|".join(patterns), hide) if patterns else plain


def _replaced(
    settings: SlotSettings, pattern: str, replace: Callable[[Place, str], str]
) -> SlotSettings:
    seen = Counter[tuple[str, str]]()

    def walk(key: str, value: Any, before: str = "") -> Any:
        if isinstance(value, dict):
            return {name: walk(f"{key}.{name}".lstrip("."), item) for name, item in value.items()}
        if isinstance(value, tuple):
            return tuple(
                walk(key, item, str(value[at - 1]) if at else "") for at, item in enumerate(value)
            )
        if not isinstance(value, str) or key in _NEVER_SECRET:
            return value

        def one(found: re.Match[str]) -> str:
            words = f"{before} {value[: found.start()]}".split()
            after = key, re.sub(pattern, MASK, words[-1]) if words else ""
            seen[after] += 1
            return replace((*after, seen[after]), found[0])

        return re.sub(pattern, one, value)

    return SlotSettings.model_validate(walk("", settings.model_dump()))


_NEVER_SECRET = {"name", "replica_set", "runtime", "mode"}
_NEVER_SECRET |= {"restart.policy", "container.pull", "on_demand.sleep"}
