"""What a slot asks of the hub, and with which variables, as its own server would."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from trtllmd.config.settings import SlotSettings
from trtllmd.hub.facts import Wanted
from trtllmd.models.checkpoint import is_hub_id
from trtllmd.models.files import Unreadable
from trtllmd.models.llm_options import read_option
from trtllmd.runtimes.assemble import options
from trtllmd.runtimes.assemble.container import on_host
from trtllmd.runtimes.assemble.environment import inherited, operator_variables
from trtllmd.runtimes.assemble.placeholders import mentioned
from trtllmd.runtimes.base import Runtime
from trtllmd.runtimes.openai.base import OpenAiServer

_PATHS = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "LLAMA_CACHE", "HF_TOKEN_PATH")
_OF_THE_HUB = re.compile(
    r"HF_\w+|HUGGING_?FACE_\w+|TRANSFORMERS_OFFLINE|(?i:(https?|all|no)_proxy)"
    r"|LLAMA_(CACHE|OFFLINE)|MODEL_ENDPOINT|(VLLM|SGLANG)_USE_MODELSCOPE"
)
# In a container these name folders of the image.
_OF_THE_HOST = ("HOME", "XDG_CACHE_HOME", "SSL_CERT_FILE", "SSL_CERT_DIR")
_OWN_PROJECTOR = ("--mmproj", "-mm", "--mmproj-url", "-mmu", "--no-mmproj", "--no-mmproj-auto")


class HubSource(NamedTuple):
    wanted: Wanted
    env: dict[str, str]
    token_file: str | None = None  # This is the server's file of options, if that has its token.

    def read_env(self) -> dict[str, str]:
        """Returns the variables with the token of that file, which is never stored. It blocks."""
        with suppress(Unreadable):  # The slot's survey reports that.
            token = read_option(self.token_file, "hf_token") if self.token_file else None
            if token and token.lower() != "true":  # To vLLM, true means the one from a login.
                return self.env | {"HF_TOKEN": token}
        return self.env


def hub_source(runtime: Runtime, environ: Mapping[str, str]) -> HubSource | None:
    """Returns what to ask the hub for, or None for a path or what only the server can fetch."""
    slot = runtime.settings
    # A wrapper may lead to another file system, with a cache and a token of its own.
    is_wrapped = slot.wrapper and not slot.container
    if not isinstance(runtime, OpenAiServer) or not is_hub_id(slot.model or "") or is_wrapped:
        return None
    repo, _, quantization = (slot.model or "").partition(":")
    env, is_llama = _variables(runtime, environ), slot.runtime == "llama-cpp"
    own_cache = env.get("LLAMA_CACHE") if is_llama else runtime.option("--download-dir")
    cache = _on_host(own_cache, slot) if own_cache and not is_llama else own_cache
    cache = cache or env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE")
    cache = cache or os.path.join(env["HF_HOME"], "hub")
    modelscope = env.get(f"{slot.runtime.upper()}_USE_MODELSCOPE", "").lower() in ("1", "true")
    if modelscope or mentioned(cache) or (quantization and not is_llama):
        return None
    revision = slot.revision or runtime.option("--revision", "--hf-revision") or "main"
    if not is_llama:
        usual = "auto" if slot.runtime == "vllm" else "hf"
        load_format = runtime.option("--load-format") or usual
        wanted = Wanted(repo=repo, revision=revision, cache=cache, load_format=load_format)
        is_in_file = runtime.sets("--hf-token") and not runtime.value_of("--hf-token")
        token_file = runtime.file_of(*runtime.CONFIG_FLAGS) if is_in_file else None
        return None if load_format == "gguf" else HubSource(wanted, env, token_file)
    if "mtp" in (runtime.option("--spec-type") or ""):  # It then fetches a draft model too.
        return None
    wanted = Wanted(
        repo=repo,
        revision=revision,
        cache=cache,
        load_format="gguf",
        gguf=runtime.option("--hf-file", "-hff") or quantization,
        with_projector=not runtime.sets(*_OWN_PROJECTOR),
    )
    return HubSource(wanted, env)


def mounted_home(slot: SlotSettings) -> str | None:
    """Returns the host's folder that a container is given in place of its own hub cache."""
    mounts = slot.container.mounts if slot.container else ()
    return next((m.source for m in mounts if os.path.basename(m.target) == "huggingface"), None)


def usual_home(env: Mapping[str, str]) -> str:
    home = env.get("HOME") or os.path.expanduser("~")
    return env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or f'{home}/.cache'}/huggingface"


def _variables(runtime: OpenAiServer, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the daemon's variables, with those of the slot that bear on the hub."""
    slot, env = runtime.settings, inherited(environ)
    given = options.engine_variables(slot) | operator_variables(slot, {"name": slot.name})
    own = {
        name: _on_host(value, slot) if name in _PATHS and value else value
        for name, value in given.items()
        if _OF_THE_HUB.fullmatch(name) or (name in _OF_THE_HOST and not slot.container)
    }
    if slot.container and (home := own.get("HF_HOME") or mounted_home(slot)):
        env = {name: value for name, value in env.items() if name not in _PATHS}
        own["HF_HOME"] = home
    env |= own
    env["HF_HOME"] = usual_home(env)
    if token := runtime.value_of("--hf-token", "-hft"):
        env["HF_TOKEN"] = token
    if slot.runtime == "llama-cpp" and env.get("MODEL_ENDPOINT"):
        env["HF_ENDPOINT"] = env["MODEL_ENDPOINT"]
    if slot.runtime == "llama-cpp" and (runtime.sets("--offline") or env.get("LLAMA_OFFLINE")):
        env["HF_HUB_OFFLINE"] = env.get("LLAMA_OFFLINE", "1")
    return env


def _on_host(path: str, slot: SlotSettings) -> str:
    return on_host(os.path.normpath(os.path.join(slot.workdir, os.path.expanduser(path))), slot)
