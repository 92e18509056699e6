"""Turns [defaults] and each [slots.NAME] into the settings of its slots."""

import re
from dataclasses import dataclass, field, replace

from trtllmd.common.errors import ConfigError, Problem, Severity
from trtllmd.common.folder_calls import Hung
from trtllmd.common.record import changed
from trtllmd.config import files
from trtllmd.config.document import Document
from trtllmd.config.env_file import read_env_file
from trtllmd.config.limits import MAX_NAME, MAX_SLOTS
from trtllmd.config.locator import KeyPath
from trtllmd.config.settings import MODEL_RUNTIMES, SLOT_KEYS, RestartSettings, SlotSettings
from trtllmd.config.tables import REFUSED, TableReader, Values, is_sound, merge

# Such a name is safe as a folder, in a /dev/shm name, in a metric label and in a shell line.
SLOT_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_KEY_FLAG = re.compile(r"--api[-_]key([-_]file)?(=|$)")
_KEY_VARIABLES = {"vllm": "VLLM_API_KEY", "llama-cpp": "LLAMA_API_KEY"}
REQUIRED = {
    "triton": "model_repository",
    "command": "command",
    **dict.fromkeys(MODEL_RUNTIMES, "model"),
}


@dataclass(frozen=True)
class Origin:
    """Where a slot's keys were written."""

    document: Document
    table: str
    main: Document
    inherited: frozenset[str]  # the keys of [defaults] that apply to it

    def find(self, key: KeyPath) -> tuple[Document, KeyPath]:
        own = ("slots", self.table, *key)
        if key and key[0] in self.inherited:
            for length in range(len(key), 0, -1):
                if own[: length + 2] in self.document.lines:
                    break
                if ("defaults", *key[:length]) in self.main.lines:
                    return self.main, ("defaults", *key)
        return self.document, own

    def __str__(self) -> str:
        place = self.document.problem(("slots", self.table), "")
        return f"[{place.key}] at {place.file}:{place.line}"


class TooManySlots(Exception):
    pass


@dataclass
class SlotReader:
    """Collects the valid slots in `slots`, and what is wrong with the others in `problems`."""

    main: Document
    problems: list[Problem]
    read_env_files: bool
    gateway_port: int | None = None
    slots: dict[str, SlotSettings] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)  # of slots and of replica sets

    def __post_init__(self) -> None:
        reader = TableReader(self.main, self.problems)
        self._defaults = reader.read(("defaults",), self.main.data.get("defaults", {}), SLOT_KEYS)
        self._read_env_file = files.reader(read_env_file)
        self._count = 0

    def add(self, document: Document, name: str, table: object) -> None:
        """Reads one [slots.NAME] table. Raises TooManySlots if the config has too many."""
        path = ("slots", name)
        before = len(self.problems)
        reader = TableReader(document, self.problems, name)
        if isinstance(table, dict) and (tails := _dotted_names(table)):
            for tail, inner in tails.items():
                hint = f'Write [slots."{name}.{tail}"].' if _is_name(name + tail) else "Quote it."
                reader.refuse((*path, inner), f"a dot in a slot's name starts a new table. {hint}")
            table = {key: value for key, value in table.items() if key not in tails.values()}
            if not table:
                return
        own = reader.read(path, table, SLOT_KEYS)
        runtime: str = ({"runtime": "triton"} | self._defaults | own)["runtime"]
        inherited = self._defaults_for(runtime)
        values = merge(inherited, own)
        origin = Origin(document, name, self.main, frozenset(inherited))

        replicas = values.pop("replicas", None)
        numbers = range(1, replicas + 1) if isinstance(replicas, int) else ()
        members = [f"{name[: MAX_NAME + 1]}-{number}" for number in numbers] or [name]
        self._count += len(members)
        if self._count > MAX_SLOTS:
            raise TooManySlots
        if trouble := self._claim(name, members, origin):
            reader.refuse(path, trouble)

        troubles = _runtime_troubles(runtime, own, values) | _clashes(values, len(members))
        troubles |= self._add_env_file(values)
        troubles |= _dropped_key(inherited, values)
        tables = (values.get(key, {}) for key in ("container", "front", "on_demand"))
        # These rules rest on keys that may have errors of their own.
        if is_sound({"runtime": runtime}) and all(isinstance(table, dict) for table in tables):
            troubles |= _settle_gateway(values, own, self.gateway_port, runtime)
            troubles |= _settle_container(values, own) | _settle_front(values, own)
            troubles |= _settle_on_demand(values, own) | _settle_standby(values, own)
        for key, message in troubles.items():
            holder, full = origin.find(key)
            problem = holder.problem(full, message, name if full[0] == "slots" else "")
            if problem not in self.problems:
                self.problems.append(problem)
        if troubles or len(self.problems) > before or not is_sound(values) or replicas is REFUSED:
            return
        if values.get("env_file_is_unread"):
            holder, full = origin.find(("env_file",))
            message = f"{values['env_file']} does not answer. Is a mount hung?"
            self.problems += (
                replace(holder.problem(full, message, member), severity=Severity.ABSENT)
                for member in members
            )
        _settle(values, own)
        _mark_set_keys(values)
        first = SlotSettings.model_validate({"name": name, "workdir": document.folder} | values)
        for member in members:
            self.slots[member] = changed(first, name=member, replica_set=name if replicas else None)

    def _defaults_for(self, runtime: str) -> Values:
        # One server's program and flags mean nothing to another.
        foreign = (
            () if self._defaults.get("runtime", runtime) == runtime else ("executable", "args")
        )
        return {
            name: value
            for name, value in self._defaults.items()
            if SLOT_KEYS[name].applies_to(runtime) and name not in foreign
        }

    def _claim(self, name: str, members: list[str], origin: Origin) -> str | None:
        if not _is_name(name):
            return (
                "can't be a slot's name, which goes into paths and metric labels. Use ASCII "
                "letters, digits, -, _ and dots, and start with a letter or a digit."
            )
        if len(members[-1]) > MAX_NAME:
            return f"the name is too long. The limit is {MAX_NAME}, with a replica's -N."
        for taken in (name, *members):
            if taken in self.origins:
                return f"the name {taken} is already used by {self.origins[taken]}. Rename one."
        self.origins |= dict.fromkeys((name, *members), origin)
        return None

    def _add_env_file(self, values: Values) -> dict[KeyPath, str]:
        path = values.get("env_file")
        if not isinstance(path, str) or not self.read_env_files:
            return {}
        if isinstance(found := self._read_env_file(path), ConfigError):
            return {("env_file",): str(found)}
        if isinstance(found, Hung):
            values["env_file_is_unread"] = True
        else:
            values["env_file_values"] = found
        return {}


def _is_name(text: str) -> bool:
    return bool(re.fullmatch(SLOT_NAME, text))


def _dotted_names(table: Values) -> dict[str, str]:
    """Finds the tables that an unquoted dot in a slot's name has made.

    It maps the rest of each name to its first part, as in {"1-8b": "1-8b"} for
    [slots.llama-3.1-8b].
    """
    tails = {}
    for key, value in table.items():
        parts = [key]
        while isinstance(value, dict) and len(value) == 1 and not value.keys() & SLOT_KEYS.keys():
            [(part, value)] = value.items()
            parts.append(part)
        if key in SLOT_KEYS or not isinstance(value, dict):
            continue
        if key[:1].isdigit() or value.keys() & {"gpus", *REQUIRED.values()}:
            tails[".".join(parts)] = key
    return tails


def _runtime_troubles(runtime: str, own: Values, values: Values) -> dict[KeyPath, str]:
    if runtime not in REQUIRED:
        return {}
    troubles: dict[KeyPath, str] = {}
    for name, value in own.items():
        key = SLOT_KEYS[name]
        if not key.applies_to(runtime) and value is not REFUSED:
            others = " or ".join(f'"{other}"' for other in key.runtimes)
            instead = f"use {REQUIRED[runtime]}" if name in REQUIRED.values() else "remove it"
            troubles[(name,)] = (
                f"is not a key of the {runtime} runtime. Set runtime = {others}, or {instead}."
            )
    needed = REQUIRED[runtime]
    if not values.get(needed) and not own.keys() & set(REQUIRED.values()) - {needed}:
        troubles[(needed,)] = f'a {runtime} slot needs this key. Add {needed} = "...".'
    return troubles


def _clashes(values: Values, count: int) -> dict[KeyPath, str]:
    troubles: dict[KeyPath, str] = {}
    ports = values.get("ports", {}) if is_sound(values.get("ports")) else {}
    if count > 1 and ports:
        troubles[("ports",)] = "replicas can't share pinned ports. Remove ports to use the pool."
    shares = values.get("share_gpus") or values.get("gpu_memory")
    if count > 1 and isinstance(values.get("gpus"), tuple) and not shares:
        troubles[("gpus",)] = (
            f"every replica would get these same GPUs. Write gpus = {len(values['gpus'])} "
            "to give each its own, or set gpu_memory to share them."
        )
    users: dict[int, str] = {}
    for name, port in ports.items():
        if users.setdefault(port, name) != name:
            troubles["ports", name] = f"{port} is already the {users[port]} port. Choose another."
    restart = values.get("restart", {}) if is_sound(values.get("restart")) else {}
    if restart.get("backoff", 0) > restart.get("backoff_max", float("inf")):
        troubles["restart", "backoff_max"] = "is less than restart.backoff. Raise it."
    return troubles


def _dropped_key(inherited: Values, values: Values) -> dict[KeyPath, str]:
    """Refuses `args` that drop the API key of [defaults], which would leave the server open."""

    def flags(args: object) -> list[str]:
        words = args if isinstance(args, tuple) else ()
        return [word.partition("=")[0] for word in words if _KEY_FLAG.match(word)]

    dropped, env = flags(inherited.get("args")), values.get("env", {})
    if not dropped or flags(values.get("args")) or not (is_sound(env) and is_sound(values["args"])):
        return {}
    if _KEY_VARIABLES.get(values.get("runtime", "")) in {*env, *values.get("env_file_values", ())}:
        return {}
    message = (
        f"these replace the args of [defaults], so the slot would lose {dropped[0]} and serve "
    )
    return {("args",): f"{message}anyone. Repeat it here, or move it out of [defaults]."}


def _settle(values: Values, own: Values) -> None:
    """Lets what the user wrote win over a default that would undo it."""
    restart = values.get("restart", {})
    if restart.get("backoff", 0) > RestartSettings().backoff_max:
        values["restart"] = {"backoff_max": restart["backoff"]} | restart
    probe = own.get("health", {}).get("inference", {})
    if "path" in probe and "enabled" not in probe:
        values["health"] = merge(values["health"], {"inference": {"enabled": True}})


def _settle_container(values: Values, own: Values) -> dict[KeyPath, str]:
    """Keeps `container` only if it has an image, so that [defaults] may set its other keys."""
    container = values.pop("container", {})
    if container.get("image"):
        values["container"] = container | {"workdir_is_set": "workdir" in values}
    elif "container" in own and "image" not in container:
        return {("container",): 'names no image. Add container.image = "...".'}
    return {}


def _settle_gateway(
    values: Values, own: Values, port: int | None, runtime: str
) -> dict[KeyPath, str]:
    """Moves `gateway` and `aliases` into the front of a slot that the gateway offers.

    With no [gateway] these keys do nothing, so that one edit turns it off.
    """
    if not is_sound({key: values.get(key) for key in ("gateway", "aliases")}):
        return {}
    asked, aliases = values.pop("gateway", None), values.pop("aliases", ())
    if port and (asked or (asked is None and runtime in MODEL_RUNTIMES)):
        values["front"] = values.get("front", {}) | {"gateway_port": port, "aliases": aliases}
    elif port and asked is None and runtime == "command" and "aliases" in own:
        return {("aliases",): "the gateway does not offer this slot. Add gateway = true."}
    return {}


def _settle_front(values: Values, own: Values) -> dict[KeyPath, str]:
    """Keeps `front` only if clients can reach it, so that [defaults] may set its other keys."""
    front = values.pop("front", {})
    if "port" not in front and ("gateway_port" not in front or "grpc_port" in own.get("front", ())):
        return {("front",): "has no port. Add front.port = 9000."} if "front" in own else {}
    values["front"] = front if "port" in front else front | {"grpc_port": None}
    if "port" in front and is_sound(front) and front["port"] == front.get("grpc_port"):
        return {("front", "grpc_port"): f"{front['port']} is already front.port. Choose another."}
    return {}


def _settle_on_demand(values: Values, own: Values) -> dict[KeyPath, str]:
    """Turns `on_demand` on if any of its keys is set, or by [defaults] if there is a front."""
    given = values.pop("on_demand", None)
    if "on_demand" in own:
        given = {**given, "enabled": own["on_demand"].get("enabled", True)}
    if given is None or not given.get("enabled", True):
        return {}
    if "front" not in values:
        message = "a request can wake only a slot that has a front. Add one, as in front = 9000."
        # Any of these keys here has an error of its own, which is why the slot has no front.
        is_explained = "front" in own or "gateway" in values or "aliases" in values
        return {("on_demand",): message} if "on_demand" in own and not is_explained else {}
    values["on_demand"] = given
    return {}


def _settle_standby(values: Values, own: Values) -> dict[KeyPath, str]:
    """Keeps `standby` only for a slot that is always on and has a front.

    Elsewhere it is an error in the slot's own table, and is ignored if it came from [defaults].
    """
    if values.get("standby") is not True or ("front" in values and "on_demand" not in values):
        return {}
    del values["standby"]
    if "on_demand" in values:
        message = "only a slot that is always on can have one. Remove it, or set on_demand = false."
    else:
        message = "clients can reach a standby only through a front. Add one, as in front = 9000."
    return {("standby",): message} if "standby" in own else {}


def _mark_set_keys(values: Values) -> None:
    health = values.get("health", {})
    marks: Values = {"timeout_is_set": "timeout" in health}
    inference = health.get("inference", {})
    marks["inference"] = {f"{key}_is_set": key in inference for key in ("timeout", "interval")}
    values["health"] = merge(health, marks)
