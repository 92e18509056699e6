"""The process that talks to the hub. The hub's client reads its variables once, at import.

It reads one `Order` from stdin, writes a `Report` for each step, and ends when stdin is closed.
"""

import errno
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils.tqdm import tqdm

from trtllmd.common.record import changed
from trtllmd.common.text import shorten
from trtllmd.common.units import format_size
from trtllmd.hub.cache import (
    COMMIT,
    cached_commit,
    cached_pin,
    content_of,
    missing_files,
    rechecked,
)
from trtllmd.hub.choose import files_to_load
from trtllmd.hub.client import HubError, Order, Report
from trtllmd.hub.facts import Pin, Wanted, is_same_hub_model

_SPARE_ROOM = 1.05  # Other files share the disk, so a download may not fill it to the last byte.
_REPORT_EVERY, _INTERRUPT_EVERY = 0.2, 2.0
_TOKEN = "put HF_TOKEN in the slot's env_file"


def main() -> int:
    order = Order.model_validate_json(sys.stdin.readline())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _carry_out(order)
    except KeyboardInterrupt:
        return 1
    except Exception as error:
        trouble = _explained(error, order)
        _report(Report(error=str(trouble), is_refusal=trouble.is_refusal))
    return 0


def _end_with_parent() -> None:
    """Interrupts this process when stdin closes, so that a half-written file is removed."""
    os.read(0, 1)
    while True:  # Python misses a signal that comes in a finalizer, or just before a blocking read.
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(_INTERRUPT_EVERY)


def _report(report: Report) -> None:
    print(report.model_dump_json(exclude_defaults=True), flush=True)


def _carry_out(order: Order) -> None:
    wanted, api = order.wanted, HfApi()
    info = api.model_info(wanted.repo, revision=order.commit or wanted.revision)
    if not COMMIT.fullmatch(commit := info.sha or ""):
        raise HubError(f"the hub names no commit for {wanted.repo}")
    names = [one.rfilename for one in info.siblings or ()]
    files = files_to_load(wanted, names) or _refuse_files(wanted, names)
    pin = rechecked(
        Pin(wanted=wanted, commit=commit, files=files, cached_commit=cached_commit(wanted))
    )
    listed = {} if pin.is_whole else _listing(api, pin)
    if listed:
        blobs = {name: _blob(listed[name]) for name in files if name in listed}
        pin = changed(pin, content=content_of(blobs))
        # An edit of a README, or a new quantization, is no reason to restart a server.
        if not order.commit and (old := cached_pin(wanted)) and is_same_hub_model(old, pin):
            pin = old
    missing = missing_files(pin)
    if missing and info.gated:  # Anyone may list a gated model's files.
        get_hf_file_metadata(hf_hub_url(wanted.repo, missing[-1], revision=commit))
    sizes = {name: _size_to_fetch(wanted, listed.get(name)) for name in missing}
    if missing:
        _require_writable(wanted)
    _report(Report(pin=pin, total=sum(sizes.values())))
    _require_room(wanted, sum(sizes.values()))
    if order.downloads:
        _download(pin, sizes)
        # The name in the cache is shared, so an old commit must not take it from a later one.
        if not order.commit or cached_commit(wanted) in ("", order.replaces):
            _write_ref(pin)


def _refuse_files(wanted: Wanted, names: list[str]) -> tuple[str, ...]:
    if wanted.load_format != "gguf":
        raise HubError(f"{wanted.repo} has no config and weights of a kind that trtllmd knows")
    ggufs = shorten(", ".join(name for name in names if name.endswith(".gguf")), 300)
    lack = f"no GGUF file for {wanted.gguf}" if wanted.gguf and ggufs else "no GGUF file"
    way_out = f"Choose one of {ggufs}" if ggufs else "Name a repository that has one"
    raise HubError(f"{wanted.repo} has {lack}. {way_out}", is_refusal=True)


def _listing(api: HfApi, pin: Pin) -> dict[str, RepoFile]:
    tree = api.list_repo_tree(pin.wanted.repo, revision=pin.commit, recursive=True)
    return {one.path: one for one in tree if isinstance(one, RepoFile)}


def _blob(file: RepoFile) -> str:
    return file.lfs.sha256 if file.lfs else file.blob_id


def _size_to_fetch(wanted: Wanted, file: RepoFile | None) -> int:
    """Returns the file's bytes, or 0 if an earlier commit had it too."""
    return file.size if file and not Path(wanted.folder, "blobs", _blob(file)).exists() else 0


def _nearest_folder(wanted: Wanted) -> Path:
    return next(one for one in (Path(wanted.folder), *Path(wanted.folder).parents) if one.exists())


def _require_writable(wanted: Wanted) -> None:
    if not os.access(folder := _nearest_folder(wanted), os.W_OK):
        raise HubError(f"the daemon may not write in {folder}, so it can't download {wanted.repo}")


def _require_room(wanted: Wanted, size: int) -> None:
    free = shutil.disk_usage(_nearest_folder(wanted)).free
    if size * _SPARE_ROOM > free:
        need = f"{wanted.repo} needs {format_size(size)}, and {wanted.cache} has "
        raise _disk_is_full(f"{need}{format_size(free)} free")


def _disk_is_full(cause: str) -> HubError:
    way_out = "Free some space, or set HF_HOME to a folder on another disk"
    return HubError(f"{cause}. {way_out}", is_refusal=True)


def _download(pin: Pin, sizes: dict[str, int]) -> None:
    wanted, total, done, reported = pin.wanted, sum(sizes.values()), 0, 0.0

    class Progress(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            nonlocal done, reported
            done += int(n or 0)
            if time.monotonic() - reported > _REPORT_EVERY:
                reported = time.monotonic()
                _report(Report(done=min(done, total), total=total))

    for name in sizes:
        hf_hub_download(
            wanted.repo, name, revision=pin.commit, cache_dir=wanted.cache, tqdm_class=Progress
        )


def _write_ref(pin: Pin) -> None:
    """Names the commit in the cache. A start with no hub takes that to mean a whole model."""
    wanted = pin.wanted
    if cached_commit(wanted) != pin.commit and os.access(wanted.folder, os.W_OK):
        ref = Path(wanted.ref_file)
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft = ref.with_name(f"{ref.name}.{os.getpid()}.tmp")
        draft.write_text(pin.commit)
        draft.replace(ref)


def _explained(error: BaseException, order: Order) -> HubError:
    wanted, repo = order.wanted, order.wanted.repo
    match error:
        case HubError():
            return error
        case errors.GatedRepoError():
            cause = f"{repo} is gated. Accept its terms on the hub, and {_TOKEN}"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            cause = f"the hub has no model {repo}. Correct the id; if it is private, {_TOKEN}"
        case errors.RevisionNotFoundError() if order.commit:
            cause = f"{repo} no longer has commit {order.commit[:12]}. `rollout` takes its newest"
        case errors.RevisionNotFoundError():
            cause = f"{repo} has no revision {wanted.revision}. Name a branch, a tag or a commit"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            cause = f"the hub answers {error.response.status_code} for {repo}. Check the id, and "
            cause += f"{_TOKEN}, with a token that may read it"
        case errors.LocalEntryNotFoundError() if error.__cause__:
            return _explained(error.__cause__, order)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return _disk_is_full(f"{wanted.cache} has no room for {repo}")
        case _:
            said = shorten(str(error).strip().partition("\n")[0] or type(error).__name__, 200)
            return HubError(f"{repo} can't be had from the hub ({said.rstrip('.')})")
    return HubError(cause, is_refusal=True)
