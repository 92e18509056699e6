"""The names of a slot's model, as far as its config tells them."""

import os
import re
from collections.abc import Iterator, Sequence

from trtllmd.config.settings import SlotSettings
from trtllmd.plan.blueprint import Blueprint
from trtllmd.runtimes.assemble import options
from trtllmd.runtimes.assemble.placeholders import fill_all
from trtllmd.runtimes.spec import LaunchSpec

_ADAPTER = re.compile(r'^(?P<plain>[\w./:-]+)=|"name"\s*:\s*"(?P<json>[\w./:-]+)"')


def claimed_names(slot: SlotSettings) -> list[str]:
    """Returns the names that the operator has chosen for a slot that the gateway offers."""
    if not slot.gateway_names:
        return []
    return [*dict.fromkeys((*slot.gateway_names, *_given_names(slot)))]


def namesake(blueprint: Blueprint) -> str | None:
    """Returns the model after which an offered server names itself, unless it is given a name."""
    slot = blueprint.settings
    return blueprint.survey.facts.source if slot.gateway_names and not _given_names(slot) else None


def default_names(blueprint: Blueprint) -> list[str]:
    """Returns the names that an offered server has unasked: its namesake and its adapters'."""
    slot = blueprint.settings
    adapters = _adapters((*slot.command, *slot.args)) if slot.gateway_names else ()
    return [*filter(None, [namesake(blueprint)]), *adapters]


def served_names(blueprint: Blueprint, spec: LaunchSpec) -> list[str]:
    """Returns the model names that the server takes, or none if only the server knows."""
    names = _base_names(blueprint, spec)
    return [*names, *_adapters(spec.argv)] if names else []


def _adapters(argv: Sequence[str]) -> Iterator[str]:
    """Yields the name of each LoRA adapter that vLLM is given, as NAME=PATH or in JSON."""
    for module in options.last_list(argv, "--lora-modules"):
        if found := _ADAPTER.search(module):
            yield found["plain"] or found["json"]


def _base_names(blueprint: Blueprint, spec: LaunchSpec) -> list[str]:
    runtime, facts = blueprint.settings.runtime, blueprint.survey.facts
    if named := _named_in(spec.argv, runtime, spec.env.get("LLAMA_ARG_ALIAS", "")):
        return named
    if runtime == "command" or "served_model_name" in facts.option_keys:
        return []
    if not (facts.path and facts.path.isprintable()):  # JSON can't spell every path.
        return []
    is_gguf = runtime == "llama-cpp" and facts.path.endswith(".gguf")
    is_short = is_gguf or (runtime == "trtllm-serve" and facts.resolved)
    return [os.path.basename(facts.path) if is_short else facts.path]


def _given_names(slot: SlotSettings) -> list[str]:
    words = fill_all((*slot.command, *slot.args), {"name": slot.name})
    return _named_in(words, slot.runtime, slot.env.get("LLAMA_ARG_ALIAS", ""))


def _named_in(argv: Sequence[str], runtime: str, variable: str) -> list[str]:
    if runtime == "llama-cpp":
        return [*filter(None, (options.last(argv, "--alias", "-a") or variable).split(","))]
    return [*filter(None, options.last_list(argv, "--served-model-name"))]
