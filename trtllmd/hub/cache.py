"""Reads the hub's cache as its clients lay it out. It deletes nothing, and every call blocks."""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress

from trtllmd.common.record import changed
from trtllmd.hub.choose import files_to_load
from trtllmd.hub.facts import Pin, Wanted, is_same_hub_model

COMMIT = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


def cached_commit(wanted: Wanted) -> str:
    """Returns the commit that the revision stood for when it was last downloaded, if it was."""
    commit = wanted.revision
    if not COMMIT.fullmatch(commit):
        with suppress(OSError), open(wanted.ref_file, errors="replace") as file:
            commit = file.read(100).strip()
    return commit if COMMIT.fullmatch(commit) else ""


def cached_pin(wanted: Wanted) -> Pin | None:
    """Returns what the cache has for this revision, if that is a whole model."""
    if not (commit := cached_commit(wanted)):
        return None
    snapshot = wanted.snapshot(commit)
    paths = (os.path.join(up, name) for up, _, names in os.walk(snapshot) for name in names)
    names = (os.path.relpath(path, snapshot) for path in paths if os.path.exists(path))
    if not (files := files_to_load(wanted, names)):
        return None
    return rechecked(Pin(wanted=wanted, commit=commit, files=files, cached_commit=commit))


def content_of(blobs: Mapping[str, str]) -> str:
    """Returns the digest of files, given with the names of their blobs, which are their hashes."""
    return hashlib.sha256(repr(sorted(blobs.items())).encode()).hexdigest()[:16]


def missing_files(pin: Pin) -> list[str]:
    return [name for name in pin.files if not os.path.exists(os.path.join(pin.snapshot, name))]


def rechecked(pin: Pin) -> Pin:
    """Returns the pin as the cache has it now: a download may have ended, or a file gone."""
    if missing_files(pin):
        return changed(pin, is_whole=False)
    try:
        links = {name: os.readlink(os.path.join(pin.snapshot, name)) for name in pin.files}
    except OSError:  # A cache that was copied, or is on a disk without links, has no blobs.
        return changed(pin, is_whole=True, content="")
    blobs = {name: os.path.basename(link) for name, link in links.items()}
    return changed(pin, is_whole=True, content=content_of(blobs))


def later_download(pin: Pin) -> str | None:
    """Returns the commit that the cache has got for the revision since the pin was chosen."""
    commit = cached_commit(pin.wanted)
    return None if commit in ("", pin.commit, pin.cached_commit) else commit


def newer_commit(pin: Pin) -> str | None:
    """Returns the commit of a later download than the pin, unless that changed no loaded file."""
    commit = later_download(pin)
    return None if commit and is_same_hub_model(pin, cached_pin(pin.wanted)) else commit
