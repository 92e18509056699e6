"""Brings back the settings that ran last, so that a bad config costs no server at a boot.

No secret is stored. Each is found again, by its digest, among the words of today's files. So a key
that the operator has taken out stays out, and its slot waits.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise

from trtllmd.common.errors import ConfigError
from trtllmd.common.folder_calls import Call, Hung
from trtllmd.common.folders import default_folder
from trtllmd.common.record import changed
from trtllmd.common.redact import secrets_in
from trtllmd.config.env_file import parse_env, sound_assignments
from trtllmd.config.files import read_what_is_text, reader
from trtllmd.config.gateway import with_todays_files
from trtllmd.config.kinds import as_path
from trtllmd.config.load import Config, config_of
from trtllmd.config.locator import words_of
from trtllmd.config.masked import unsealed
from trtllmd.config.secret_values import secrets_of
from trtllmd.config.settings import NodeSettings, SlotSettings
from trtllmd.state import files
from trtllmd.state.paths import fallback_path
from trtllmd.state.records import Fallback, NodeState
from trtllmd.state.versions import short_digest


def state_dir_of(config_path: str) -> str:
    """Returns the state folder that a config names, even if the file is not TOML."""
    words = (word for word in _words_in(config_path) if word != "=")
    for key, value in pairwise(words):
        if key == "state_dir":
            with suppress(ValueError):
                return as_path(value, os.path.dirname(config_path))
    return default_folder("state")


def find(config_path: str, state_dir: str) -> Fallback | None:
    """Returns what last ran from this file, unless a person is there to read its errors."""
    if not os.isatty(2):
        with suppress(Hung):
            path = fallback_path(state_dir)
            stored = Call(state_dir, partial(files.load, path, Fallback)).result()
            if stored and stored.slots and stored.config_path == config_path:
                return stored
    return None


def replaced_by(stored: Fallback, slot: SlotSettings, node: NodeSettings, salt: str) -> list[str]:
    """Returns the slots that ran last in this one's set or at its address, with other settings."""
    secrets = _by_digest(secrets_of([slot], os.environ), salt)

    def is_edited(old: SlotSettings) -> bool:
        new = changed(slot, name=old.name, replica_set=old.replica_set)
        new = changed(new, env_file_values={}, env_file_is_unread=old.env_file_is_unread)
        return new != unsealed(old, secrets) or node.mpirun != stored.node.mpirun

    def is_forerunner(old: SlotSettings) -> bool:
        return old.set_name == slot.set_name or not old.addresses.isdisjoint(slot.addresses)

    return [old.name for old in stored.slots.values() if is_forerunner(old) and is_edited(old)]


def restore(stored: Fallback, state: NodeState) -> tuple[Config, list[str]]:
    """Returns the stored settings with today's secrets, and notes on what had to be left out."""
    variables = dict(_variables(stored, state.salt))
    words = [*_words_in(*{stored.config_path, *state.origins.values()})]
    words += [value for one in (os.environ, *variables.values()) for value in one.values()]
    secrets = _by_digest(_possible_secrets(set(words)), state.salt)
    slots = {
        name: changed(
            unsealed(slot, secrets),
            env_file_values=variables.get(name, {}),
            env_file_is_unread=name not in variables,
        )
        for name, slot in stored.slots.items()
    }
    node, notes = stored.node, []
    try:
        node = changed(node, gateway=node.gateway and with_todays_files(node.gateway))
    except (ConfigError, Hung) as error:
        node, notes = changed(node, gateway=None), [f"the gateway stays closed: {error}"]
    return config_of(stored.config_path, node, slots), notes


def _variables(stored: Fallback, salt: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each slot with what its env_file sets. One that is left out waits for its file.

    A bad line is skipped only if every variable that the slot had is still there, so that no
    server starts without its key.
    """
    read = reader(read_what_is_text)
    for name, slot in stored.slots.items():
        text = read(slot.env_file) if slot.env_file else ""
        if not isinstance(text, str):
            continue
        try:
            yield name, parse_env(text, slot.env_file or "")
        except ConfigError:
            values, had = dict(sound_assignments(text)), stored.variables.get(name)
            if had is not None and _by_digest(values, salt).keys() >= set(had):
                yield name, values


def _possible_secrets(words: Iterable[str]) -> Iterator[str]:
    """Yields each word, and each part of it that `secrets_of` could have taken for a secret."""
    for word in words:
        yield from (word, *word.split(","), *word.split(), *secrets_in([word]))
        # A string that lacks its closing quote runs on to the end of the line.
        yield from re.split(r"""[\s,=\]}"']""", word)


def _by_digest(secrets: Iterable[str], salt: str) -> dict[str, str]:
    return {short_digest(secret, salt): secret for secret in set(secrets)}


def _words_in(*paths: str) -> Iterator[str]:
    for text in map(reader(read_what_is_text), paths):
        if isinstance(text, str):
            yield from words_of(text)
