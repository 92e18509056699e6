"""Tells whether the files that a server loads have changed, without reading its weights."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from glob import escape, glob
from itertools import islice

from trtllmd.config.settings import NodeSettings, SlotSettings
from trtllmd.hub.choose import files_to_load
from trtllmd.hub.facts import Wanted
from trtllmd.models.checkpoint import is_halved_at_load
from trtllmd.models.facts import ModelFacts
from trtllmd.models.weights import is_cut_short
from trtllmd.runtimes.assemble.container import through
from trtllmd.runtimes.assemble.options import find, of_slot

# A model's folder may also hold logs, locks and notes, which no server loads.
_WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".engine", ".plan", ".onnx", ".npy")
_TEXTS = (".json", ".pbtxt", ".py", ".jinja", ".model", ".tiktoken", ".yaml", ".yml")
_LOADED = (*_WEIGHTS, *_TEXTS)
# Hugging Face's Trainer and lm-eval write these reports beside the weights.
_REPORT = re.compile(r"(\w+_)?results(_.*)?\.json|trainer_state\.json")
_FILE_FLAGS = {
    "vllm": ("--config", "--chat-template", "--tool-parser-plugin"),
    "sglang": ("--config", "--chat-template"),
    "trtllm-serve": ("--config", "--extra_llm_api_options", "--chat_template"),
    "llama-cpp": (
        *("--chat-template-file", "--grammar-file", "--lora", "--mmproj", "-mm"),
        *("--model-draft", "--spec-draft-model", "-md"),
    ),
}
_KEY_FLAGS = (
    "--api-key-file",
    "--ssl-key-file",
    "--ssl-cert-file",
    "--ssl-keyfile",
    "--ssl-certfile",
)
_FIRST_PART = re.compile(r"-00001(-of-([0-9]{5})\.gguf)$")
_MAX_FILES, _MAX_READ = 2000, 2**20


def fingerprints(slot: SlotSettings, facts: ModelFacts, node: NodeSettings) -> dict[str, str]:
    """Fingerprints each folder of the model, and each file that a flag names. This blocks."""
    flags = (*_FILE_FLAGS[slot.runtime], *_KEY_FLAGS) if slot.runtime in _FILE_FLAGS else ()
    folders = () if facts.hub else facts.folders  # The files of a commit never change.
    paths = [*folders, *_named_by(slot, flags)]
    # The daemon's own folders may lie in the model's, and every launch writes to them.
    own = {*filter(None, (node.runtime_dir, node.state_dir, node.cache_dir))}
    return {path: found for path in paths if (found := _fingerprint(path, own))}


def weights_size(path: str) -> int | None:
    """Returns about how many bytes the server will load from this file or folder. Blocks."""
    with suppress(OSError):
        size = sum(map(os.path.getsize, _weights_at(path)))
        return (size // 2 if is_halved_at_load(path) else size) or None
    return None


def forbidden_part(path: str) -> str | None:
    """Returns the model's folder, config or weights, if this user may not read them. Blocks."""
    try:
        for part in (path, f"{path}/config.json", *_weights_at(path)):
            with suppress(FileNotFoundError, NotADirectoryError):
                os.close(os.open(part, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return error.filename if isinstance(error, PermissionError) else None
    return None


def unfinished_part(path: str) -> str | None:
    """Returns a file of the model's weights that is shorter than its header says. Blocks."""
    with suppress(OSError):
        return next(filter(is_cut_short, _weights_at(path)), None)
    return None


def _weights_at(path: str) -> list[str]:
    """Returns the files of a model's weights, or none if one of its parts is missing."""
    if (split := _FIRST_PART.search(path)) and len(parts_of(path)) < int(split[2]):
        return []
    names = os.listdir(path) if os.path.isdir(path) else []
    chosen = files_to_load(Wanted(repo="", revision="", cache=""), names)
    return parts_of(path) or [f"{path}/{name}" for name in chosen if name.endswith(_WEIGHTS)]


def without_keys(slot: SlotSettings, files: Mapping[str, str]) -> dict[str, str]:
    """Leaves out key files, as a rotated key restarts its server but makes no new version."""
    keys = set(_named_by(slot, _KEY_FLAGS))
    return {path: found for path, found in files.items() if path not in keys}


def changed_files(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Returns the paths whose fingerprints differ. One that only one side has does not count."""
    return [path for path, found in new.items() if old.get(path, found) != found]


def parts_of(path: str) -> list[str]:
    """Returns the file, or all the parts of a split GGUF. For a folder there are none."""
    return [] if os.path.isdir(path) else sorted(glob(_FIRST_PART.sub(r"-?????\1", escape(path))))


def _named_by(slot: SlotSettings, flags: tuple[str, ...]) -> Iterator[str]:
    for option in find(of_slot(slot), *flags):
        path = os.path.normpath(os.path.join(slot.workdir, option.value))
        if on_host := (through(path, slot.container.mounts) if slot.container else path):
            yield on_host


def _fingerprint(path: str, skipped: set[str]) -> str:
    files = islice(_files_at(path, skipped), _MAX_FILES)
    marks = [(os.path.relpath(file, path), mark) for file in files if (mark := _mark(file))]
    # It may stand for a key, so it is too short to confirm a guess.
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:6] if marks else ""


def _files_at(path: str, skipped: set[str]) -> Iterator[str]:
    yield from parts_of(path)
    for parent, folders, names in os.walk(path):
        visible = (name for name in folders if not name.startswith((".", "__pycache__")))
        folders[:] = sorted(name for name in visible if not _is_among(parent, name, skipped))
        yield from (os.path.join(parent, name) for name in sorted(filter(_is_loaded, names)))


def _is_loaded(name: str) -> bool:
    return name.endswith(_LOADED) and not (name.startswith(".") or _REPORT.fullmatch(name))


def _is_among(parent: str, name: str, folders: set[str]) -> bool:
    """Says whether this is one of the folders. As they may hang, it looks only at a namesake."""
    namesakes = (one for one in folders if os.path.basename(one) == name)
    return any(os.path.realpath(one) == os.path.realpath(f"{parent}/{name}") for one in namesakes)


def _mark(path: str) -> object:
    """Returns a small file's digest, or a large one's size and time of last write.

    So writing the same small file again changes nothing.
    """
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return None
        if status.st_size > _MAX_READ:
            return status.st_size, status.st_mtime_ns
        return _content(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except (OSError, ValueError):  # A flag's value may be a template itself, and no path.
        return None


@lru_cache(4096)
def _content(path: str, _stamp: tuple[int, int, int]) -> str:
    with open(path, "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()
