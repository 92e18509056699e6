"""Looks at one slot's engine and image, and at what its container must see of the host."""

import os
import resource
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from trtllmd.common.errors import Problem, Severity
from trtllmd.common.record import changed
from trtllmd.config.settings import ContainerSettings, SlotSettings
from trtllmd.containers import cdi
from trtllmd.containers.engine import Engine, EngineError
from trtllmd.containers.facts import ContainerFacts, EngineFacts, ImageFacts
from trtllmd.host.executables import find_executable
from trtllmd.models.facts import ModelFacts
from trtllmd.plan.container_paths import is_data, model_paths
from trtllmd.plan.hub_source import mounted_home, usual_home
from trtllmd.runtimes.assemble import options
from trtllmd.runtimes.assemble.container import through
from trtllmd.runtimes.assemble.environment import inherited
from trtllmd.runtimes.assemble.placeholders import mentioned

T = TypeVar("T")
_ENGINE_MAX_AGE = 2.0  # An answer is kept this long, so that a hundred replicas ask once.
_answers: dict[object, tuple[float, Any]] = {}
# These are read before the daemon raises its own limits.
_LIMITS = tuple(
    "{}={}:{}".format(name, *resource.getrlimit(limit))
    for name, limit in (("memlock", resource.RLIMIT_MEMLOCK), ("nofile", resource.RLIMIT_NOFILE))
)


class ContainerLook:
    def __init__(
        self,
        slot: SlotSettings,
        settings: ContainerSettings,
        environ: Mapping[str, str],
        known: ContainerFacts | None,
    ) -> None:
        self._slot, self._settings, self._environ = slot, settings, environ
        self._engine = Engine(engine_argv(settings, environ), inherited(environ))
        is_same = known and known.engine.argv == tuple(self._engine.argv)
        self._known = known if known and is_same else ContainerFacts()

    def take(
        self, model: ModelFacts, model_problems: list[Problem], *, follow_tag: bool
    ) -> tuple[ContainerFacts, list[Problem]]:
        """Returns the container's facts and problems. What can't be asked now stays as it was."""
        engine, image, problems = self._engine_and_image(follow_tag)
        facts = ContainerFacts(
            engine=engine,
            image=image,
            cdi_devices=cdi.devices(),
            model_paths=model_paths(model, self._settings.mounts),
            hub_cache=self._hub_cache(model),
            # Root in a rootless container is its owner on the host.
            user="0:0" if engine.rootless else f"{os.geteuid()}:{os.getegid()}",
            groups=() if engine.rootless else tuple(sorted(set(os.getgroups()) - {os.getegid()})),
            limits=_LIMITS,
        )
        is_there = self._has_model(model, image)
        outlook = "It may exist inside the container."
        problems += (excused(one, outlook) if is_there else one for one in model_problems)
        return facts, [*problems, *self._mount_problems(facts)]

    def _engine_and_image(self, follow_tag: bool) -> tuple[EngineFacts, ImageFacts, list[Problem]]:
        name, argv = self._settings.image, tuple(self._engine.argv)
        engine = changed(self._known.engine, argv=argv)
        image = self._known.image if self._known.image.name == name else ImageFacts(name=name)
        pinned = "" if follow_tag else image.id
        try:
            if follow_tag or not engine.kind:
                engine = _recent(argv, self._engine.facts, _ENGINE_MAX_AGE)
            found = self._engine.image(name, pinned)
            if image.id and not (found.id or pinned) and self._engine.image(name, image.id).id:
                message = f"{name} is no longer on this host, so the slot keeps the image it has."
                lost = Problem(message, key="container.image", severity=Severity.WARNING)
                return engine, image, [lost]
        except EngineError as error:
            message = f"{error}. {_advice(str(error), self._engine.name)}"
            # With no image known, an engine that once answered would be asked to pull.
            engine = engine if image.id else EngineFacts(argv=argv)
            return engine, image, [Problem(message, key="container", severity=Severity.ABSENT)]
        if found.id:
            return engine, found, []
        severity, message = Severity.NOTE, f"{name} was not found here, so it is pulled first."
        if pinned:
            message = f"the image that {name} stood for ({pinned[:19]}) is gone. "
            severity, message = Severity.ABSENT, f"{message}Run `trtllmctl reload`."
        elif self._settings.pull == "never":
            message = f'{name} is not on this host, and container.pull is "never". '
            severity, message = Severity.ABSENT, f"{message}Pull, load or build it."
        problem = Problem(message, key="container.image", severity=severity)
        return engine, image if pinned else found, [problem]

    def _has_model(self, model: ModelFacts, image: ImageFacts) -> bool:
        """Says whether the container may have the model, from the host or from its image.

        If so, what the model's files name may be in the image too.
        """
        path = model.path or ""
        has_volumes = any(options.find(self._settings.args, "-v", "--volume", "--mount"))
        if has_volumes or not os.path.isabs(path):
            return True
        if model.resolved or through(path, self._settings.mounts):
            return os.path.exists(model.resolved or "")
        try:
            asking = partial(self._engine.has_path, image.id, path)
            return not image.id or _recent((image.id, path), asking, float("inf"))
        except EngineError:
            return False

    def _hub_cache(self, model: ModelFacts) -> str:
        """Returns the host's hub cache to mount, so that no launch downloads the model anew."""
        slot, mounts = self._slot, self._settings.mounts
        own = slot.variables
        named = [slot.model] if slot.model else [n for m in model.models for n in m.needs]
        if all(map(os.path.isabs, named)) or own.get("HF_HUB_CACHE"):
            return ""
        if chosen := own.get("HF_HOME"):
            return "" if mentioned(chosen) or through(chosen, mounts) else chosen
        return mounted_home(slot) or usual_home(self._environ)

    def _mount_problems(self, facts: ContainerFacts) -> Iterator[Problem]:
        slot, mounts = self._slot, self._settings.mounts
        for mount in mounts:
            if not os.path.exists(mount.source):
                message = f"{mount.source} does not exist. Create it, or correct the path."
                yield Problem(message, key="container.mounts", severity=Severity.ABSENT)
        seen = [f"{path}/" for path in (*facts.model_paths, facts.hub_cache) if path]
        named = {"args": slot.args, "command": slot.command[1:], "env": tuple(slot.env.values())}
        named["workdir"] = (slot.workdir,) if self._settings.workdir_is_set else ()
        for key, words in named.items():
            for word in dict.fromkeys(word.rpartition("=")[2] for word in words):
                path = os.path.join(slot.workdir, word)
                is_there = os.path.exists(path) if os.path.isabs(word) else os.path.isfile(path)
                is_mounted = through(path, mounts) or f"{path}/".startswith(tuple(seen))
                if is_there and is_data(path) and not is_mounted:
                    message = f"the container does not have the host's {path}. "
                    message += "Unless the image has its own, add it to container.mounts."
                    yield Problem(message, key=key, severity=Severity.WARNING)


def moved_tag(facts: ContainerFacts | None) -> str | None:
    """Returns one sentence if the image's name now stands for another. Blocks."""
    if facts and facts.image.id:
        name, engine = facts.image.name, Engine(facts.engine.argv, inherited(os.environ))
        with suppress(EngineError):
            now = _recent((engine.argv, name), partial(engine.image, name), _ENGINE_MAX_AGE)
            if now.id not in ("", facts.image.id):
                return f"{name} now stands for another image ({now.id[:19]})"
    return None


def engine_argv(settings: ContainerSettings, environ: Mapping[str, str]) -> tuple[str, ...]:
    found = (name for name in ("docker", "podman") if find_executable(name, environ.get("PATH")))
    return settings.engine or (next(found, "docker"),)


def _advice(error: str, engine: str) -> str:
    if "can't be run" in error and "Too many" not in error:
        return "Install Docker or Podman, or name it in container.engine."
    if "permission denied" in error.lower() and engine == "docker":
        step = "Add this user to the group docker, which is as good as root."
        return f"{step} A running daemon gets it only by a restart, which stops its servers."
    return f"See `{engine} info`, as this user."


def _recent(key: object, ask: Callable[[], T], max_age: float) -> T:
    if key not in _answers or time.monotonic() - _answers[key][0] > max_age:
        answer = ask()
        _answers[key] = time.monotonic(), answer
    kept: T = _answers[key][1]
    return kept


def excused(problem: Problem, outlook: str) -> Problem:
    """Turns an absence into a note, as the server sees another file system than this host's."""
    if problem.severity is not Severity.ABSENT:
        return problem
    cause = problem.message.partition(". ")[0].rstrip(".")
    return replace(problem, message=f"on this host, {cause}. {outlook}", severity=Severity.NOTE)
