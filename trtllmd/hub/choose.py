"""Picks the files that a server loads from those of a repository. No I/O.

A repository often holds the same weights several times, in other formats or quantizations.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable

from trtllmd.hub.facts import Wanted

_PART = re.compile(r"-\d{5}-of-(\d{5,6})(?=\.\w+$)")
_UNLOADED = re.compile(
    r"^(original|metal|onnx|openvino|coreml)/|(^|/)(\.|checkpoint-\d+/)"
    r"|(^|/)(LICEN[CS]E|NOTICE)(\.txt)?$"
    r"|(^|/)(optimizer|scheduler|rng_state\w*|training_args)\.(pt|pth|bin)$"
    r"|\.(gguf|onnx|onnx_data|h5|msgpack|ot|tflite|nemo|ckpt|md|pdf|png|jpe?g|gif|mp4|zip)$",
    re.IGNORECASE,
)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".engine")
_PREFERRED = {"pt": ".pt", "npcache": ".bin"}
_OTHER_PRECISION = re.compile(r"\.(fp|bf)\d+[.-]")
# These are the names that transformers, Mistral and diffusers use.
CONFIG_NAMES = {"config.json", "params.json", "model_index.json"}
_USUAL_QUANTIZATIONS = ("Q4_K_M", "Q8_0")
_NO_MODEL = re.compile("mmproj|imatrix|mtp-")
_BITS = re.compile(r"[-._](?:I?Q|B?F|MXFP)(\d+)\w*(-\d+-of-\d+)?\.gguf$", re.IGNORECASE)


def files_to_load(wanted: Wanted, names: Iterable[str]) -> tuple[str, ...]:
    """Returns the files that the server loads, or () if they hold no whole model of that kind."""
    choose = _gguf if wanted.load_format == "gguf" else _checkpoint
    chosen = choose(wanted, sorted(names))
    parts = Counter(
        (_PART.sub("", name), int(found[1])) for name in chosen if (found := _PART.search(name))
    )
    return tuple(chosen) if all(count >= total for (_, total), count in parts.items()) else ()


def _checkpoint(wanted: Wanted, names: list[str]) -> list[str]:
    """Picks all but the spare weights, since tokenizers and a model's code can have any name."""
    names = [name for name in names if not _UNLOADED.search(name)]
    others = [name for name in names if not name.endswith(_WEIGHTS)]
    if CONFIG_NAMES.isdisjoint(others):
        return []
    if wanted.load_format == "dummy":
        return others
    folders: dict[str, list[str]] = {}
    for name in (name for name in names if name.endswith(_WEIGHTS)):
        folders.setdefault(os.path.dirname(name), []).append(name)
    weights = [name for found in folders.values() for name in _one_set(found, wanted.load_format)]
    return [*others, *weights] if weights else []


def _one_set(weights: list[str], load_format: str) -> list[str]:
    """Returns the weights of one folder in the form that the server prefers."""
    for ending in (_PREFERRED.get(load_format, _WEIGHTS[0]), *_WEIGHTS):
        if found := [name for name in weights if name.endswith(ending)]:
            break
    found = [name for name in found if not _OTHER_PRECISION.search(name)] or found
    # vLLM takes Mistral's own format where there is one, and the other servers never do.
    takes_mistral = load_format in ("auto", "mistral")
    return [name for name in found if name.startswith("consolidated") == takes_mistral] or found


def _gguf(wanted: Wanted, names: list[str]) -> list[str]:
    """Chooses as llama.cpp's --hf-repo does: a model, its further parts, and a projector."""
    ggufs = [name for name in names if name.endswith(".gguf")]
    models = [name for name in ggufs if not _NO_MODEL.search(os.path.basename(name))]
    matches = [
        name
        for tag in ((wanted.gguf,) if wanted.gguf else _USUAL_QUANTIZATIONS)
        for name in models
        if re.search(f"{re.escape(tag)}[.-]", name, re.IGNORECASE)
    ]
    if wanted.gguf in ggufs:
        matches = [wanted.gguf]
    if not (matches := matches or ([] if wanted.gguf else models)):
        return []
    model = matches[0]
    parts = [name for name in ggufs if _PART.sub("", name) == _PART.sub("", model)]
    parts = [name for name in parts if bool(_PART.search(name)) == bool(_PART.search(model))]
    projectors = [
        name
        for name in ggufs
        if wanted.with_projector and "mmproj" in os.path.basename(name)
        if model.startswith(name.removesuffix(os.path.basename(name)))
    ]
    projectors.sort(key=lambda name: (-name.count("/"), abs(_bits(name) - _bits(model))))
    return [*parts, *projectors[:1]]


def _bits(name: str) -> int:
    found = _BITS.search(name)
    return int(found[1]) if found else 0
