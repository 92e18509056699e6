"""Makes the stored record of a version, and compares two. No I/O."""

import hmac
import json
from collections.abc import Collection, Mapping

from trtllmd.common.record import changed
from trtllmd.common.redact import is_secret_name, secrets_in
from trtllmd.config.masked import masked
from trtllmd.hub.facts import is_same_hub_model
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import IN_PLACE, edited_keys
from trtllmd.plan.files import changed_files, without_keys
from trtllmd.state.records import Version


def version_of(blueprint: Blueprint, secrets: Collection[str], salt: str) -> Version:
    survey, values = blueprint.survey, blueprint.settings.env_file_values
    settings = changed(blueprint.settings, name=blueprint.set_name, replica_set=None)
    plain = {k: v for k, v in values.items() if not (is_secret_name(k) or any(secrets_in([v])))}
    return Version(
        number=0,
        time=0,
        uid=None,
        how="",
        keys=(),
        settings=masked(settings, secrets),
        model_path=survey.facts.resolved,
        hub=survey.facts.hub,
        image=survey.container.image if survey.container else None,
        links=survey.links,
        files=without_keys(blueprint.settings, survey.files),
        env_file_digest=_digest(values, salt),
        plain_env_digest=_digest(plain, salt),
    )


def is_same(old: Version, new: Version) -> bool:
    """Says whether they differ only in what needs no restart, or in their secrets' values."""
    before, after = (one.settings.model_dump(exclude=IN_PLACE) for one in (old, new))
    return before == after and not _moved(old, new) and old.links == new.links


def differences(old: Version, new: Version) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*edited_keys(old.settings, new.settings), *_moved(old, new)]))


def has_same_env_file(old: Version, new: Version) -> bool:
    """Says whether the variables are the same, but for keys and tokens, which may be rotated."""
    return (
        old.env_file_digest == new.env_file_digest or old.plain_env_digest == new.plain_env_digest
    )


def short_digest(content: object, salt: str) -> str:
    """Returns a salted digest that is too short to confirm a guess at the content."""
    text = json.dumps(content, sort_keys=True).encode()
    return hmac.digest(salt.encode(), text, "sha256").hex()[:8]


def _moved(old: Version, new: Version) -> list[str]:
    """Returns what differs although the settings may not."""
    is_other_model = old.model_path != new.model_path and not is_same_hub_model(old.hub, new.hub)
    moved = {
        "model" if new.settings.model else "model_repository": is_other_model,
        "container.image": (old.image and old.image.id) != (new.image and new.image.id),
        "its files": bool(changed_files(old.files, new.files)),
        "env_file": not has_same_env_file(old, new),
        "a link": any(new.links.get(path, to) != to for path, to in old.links.items()),
    }
    return [key for key, differs in moved.items() if differs]


def _digest(values: Mapping[str, str], salt: str) -> str:
    return short_digest(values, salt) if values else ""
