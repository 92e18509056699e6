"""Reads and writes one stored file."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from trtllmd.common.errors import ConfigError, Problem
from trtllmd.common.shortage import SHORTAGES
from trtllmd.config.settings import NodeSettings
from trtllmd.state.migrations import migrated
from trtllmd.state.paths import Paths
from trtllmd.state.records import FORMAT, NodeState, Stored

S = TypeVar("S", bound=Stored)


def check_format(path: Path, found: object) -> None:
    if isinstance(found, int) and found > FORMAT:
        message = (
            f"a newer trtllmd wrote this file (format {found}; this release reads up to {FORMAT})."
            " Install that release again, or stop its servers and move the file away."
        )
        raise ConfigError([Problem(message, file=str(path))])


def load(path: Path, kind: type[S], warn: Callable[[str], None] | None = None) -> S | None:
    """Returns the stored record, or None if the file is missing or damaged.

    With `warn`, a damaged file is set aside.
    """
    try:
        text = path.read_bytes()
        content = json.loads(text)
        check_format(path, content["format"])
        return migrated(kind, content)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        if getattr(error, "errno", None) in SHORTAGES:
            raise
        if warn:
            aside = path.with_name(f"{path.name}.damaged-{int(time.time())}")
            with suppress(OSError):
                path.rename(aside)
            warn(f"{path} was damaged or unreadable; it is kept as {aside.name}")
        return None


def save(path: Path, record: Stored, *, durable: bool = False, mode: int = 0o640) -> None:
    # This goes through `json`, which can write paths and variables that are not valid UTF-8.
    text = json.dumps(record.model_dump() | {"format": FORMAT})
    with suppress(OSError):
        if durable and path.read_bytes() == text.encode():  # A read costs less than two syncs.
            return
    write_atomic(path, text, durable=durable, mode=mode)


def write_atomic(path: Path, text: str, *, durable: bool = False, mode: int = 0o640) -> None:
    """Writes so that a reader sees the old text or the new. `durable` outlasts a power cut."""
    draft = path.with_name(f".{path.name}.new")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "w") as file:
            file.write(text)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise
    if durable:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read_node_state(node: NodeSettings, first_salt: str) -> NodeState:
    """Reads node.json and changes nothing, for commands that must not write."""
    return load(Paths(node).node_state, NodeState) or NodeState(salt=first_salt)
