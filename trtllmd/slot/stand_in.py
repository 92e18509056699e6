"""What a front may say for a slot whose server is asleep. No I/O.

It says only what the server would, going by the config and by what this version has said before.
Where those do not tell, there is no answer.
"""

import json
import os
from collections.abc import Iterator, Sequence

from trtllmd.front.routes import Answer, StandIn
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.model_names import served_names
from trtllmd.plan.probe_terms import digest_of
from trtllmd.runtimes.assemble import options
from trtllmd.runtimes.spec import LaunchSpec
from trtllmd.slot.copy import Role
from trtllmd.slot.machine import ASLEEP, Phase
from trtllmd.slot.slot import Slot
from trtllmd.state.records import ModelList

_MORE_HEALTH_PATHS = {
    "vllm": ("/ping",),
    "sglang": ("/health_generate",),
    "trtllm-serve": ("/health_generate",),
    "llama-cpp": ("/v1/health",),
}
# With any of these, only the server knows what it lists.
_UNKNOWN_LIST = ("lora_modules", "lora_paths", "models_dir", "models_preset")
_UNKNOWN_REPOSITORY = (
    "--model-control-mode",
    "--http-restricted-api",
    "--grpc-restricted-protocol",
)
_TRITON = "/inference.GRPCInferenceService"
_YES = b"\x08\x01"  # This protobuf message has true, or SERVING, as its first field.


def can_serve(slot: Slot) -> bool:
    """Says whether the slot is ready, or would be for a request that waits for it to wake."""
    lifecycle = slot.lifecycle
    if slot.phase is Phase.READY:
        return True
    if slot.active.stands_aside:  # A request ends the load of a standby, but not of a new version.
        is_changing = any(copy.role is Role.NEW for copy in slot.copies)
        return not (is_changing or slot.attempts.is_wished)
    if slot.leaving or not (slot.blueprint.settings.on_demand and slot.wanted):
        return False
    is_troubled = lifecycle.failures or slot.phase in (Phase.UNHEALTHY, Phase.BACKOFF, Phase.FAILED)
    return slot.phase in ASLEEP or not (is_troubled or lifecycle.needs_operator)


def stand_in_for(slots: Sequence[Slot]) -> StandIn | None:
    """Returns what the front of these replicas answers itself, or None if they are not to sleep."""
    slot = next((one for one in slots if not one.leaving), None)
    if slot is None or not slot.blueprint.settings.may_sleep:
        return None
    is_always_on, is_able = slot.blueprint.settings.on_demand is None, any(map(can_serve, slots))
    if is_always_on and not is_able:
        return None
    runtime, probes = slot.current.settings.runtime, slot.spec.probes
    paths = probes.ready_path, probes.live_path, *_MORE_HEALTH_PATHS.get(runtime, ())
    body = b'{"status":"ok"}' if runtime == "llama-cpp" else b""
    answers = [Answer(path.partition("?")[0], body) for path in paths if path]
    if probes.progress and probes.progress.port == probes.port:
        answers.append(Answer(probes.progress.path, b""))  # With no server, there are no samples.
    keys = _keys(slot.spec)
    if runtime == "triton":
        answers += _triton_answers(slot)
    else:
        answers += _model_list(slot, next(filter(None, map(remembered_list, slots)), None), keys)
    return StandIn(is_able, tuple(answers), tuple(keys or ()), holds_rest=is_always_on)


def version_digest(blueprint: Blueprint) -> str:
    """Returns a digest of the blueprint, too short to confirm a guess at a secret in it."""
    return digest_of((blueprint.settings.model_dump_json(), blueprint.survey.model_dump_json()))[:6]


def remembered_list(slot: Slot) -> ModelList | None:
    found = slot.history.stored.model_list
    return found if found and found.version == version_digest(slot.current) else None


def api_prefix(spec: LaunchSpec) -> str:
    """Returns what llama.cpp was told to put before its routes."""
    return options.last(options.with_variables(spec.argv, spec.env), "--api-prefix") or ""


def list_path(spec: LaunchSpec) -> str:
    return f"{api_prefix(spec)}/v1/models"


def _keys(spec: LaunchSpec) -> list[str] | None:
    """Returns the API keys that the server takes, or None if they are in a file."""
    sources = spec.api_key
    if sources.text_file or sources.yaml_file:
        return None
    keys = options.last_list(spec.argv, "--api-key") if sources.value else []
    keys = keys or spec.keys_in_variables(os.environ) or list(filter(None, [sources.value]))
    return [one for key in keys for one in key.split(",") if one] if sources.are_lists else keys


def _model_list(slot: Slot, said: ModelList | None, keys: list[str] | None) -> Iterator[Answer]:
    settings, path = slot.current.settings, list_path(slot.spec)
    flags = {word.partition("=")[0].lstrip("-").replace("-", "_") for word in slot.spec.argv}
    flags.update(slot.current.survey.facts.option_keys)
    is_guarded_otherwise = "middleware" in flags or (settings.health.headers and not keys)
    if said and not said.needs_key:
        yield Answer(path, said.body.encode())
    elif keys is None or is_guarded_otherwise:
        return
    elif said:
        if keys:
            yield Answer(path, said.body.encode(), needs_key=True)
    elif settings.runtime != "command" and flags.isdisjoint(_UNKNOWN_LIST):
        yield from (Answer(path, body, needs_key=bool(keys)) for body in _configured_list(slot))


def _configured_list(slot: Slot) -> Iterator[bytes]:
    runtime, names = slot.current.settings.runtime, served_names(slot.current, slot.spec)
    data = [
        {"id": name, "object": "model", "created": 0, "owned_by": runtime.replace("-", "")}
        for name in (names[:1] if runtime == "llama-cpp" else names)
    ]
    if data:
        yield json.dumps({"object": "list", "data": data}).encode()


def _triton_answers(slot: Slot) -> Iterator[Answer]:
    for path in (f"{_TRITON}/ServerLive", f"{_TRITON}/ServerReady", "/grpc.health.v1.Health/Check"):
        yield Answer(path, _YES)
    names = sorted(model.name for model in slot.current.survey.facts.models)
    if not names or any(options.find(slot.current.settings.args, *_UNKNOWN_REPOSITORY)):
        return
    for name in names:
        yield Answer(f"/v2/models/{name}/ready", b"")
        yield Answer(f"{_TRITON}/ModelReady", _YES, message=_field(1, name.encode()))
    index = [{"name": name, "state": "READY"} for name in names]
    yield Answer("/v2/repository/index", json.dumps(index).encode())
    models = (_field(1, _field(1, name.encode()) + _field(3, b"READY")) for name in names)
    yield Answer(f"{_TRITON}/RepositoryIndex", b"".join(models))


def _field(number: int, content: bytes) -> bytes:
    """Encodes a protobuf field that holds a string or a message."""
    head, length = bytearray([number << 3 | 2]), len(content)
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + content
