"""The last versions of each replica set that served. The only writer of their files."""

import hmac
import json
import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from trtllmd.common.record import changed
from trtllmd.config.masked import masked
from trtllmd.config.secret_values import KnownSecrets
from trtllmd.node.errors import NotFound, Refused
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.slots import Slots
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import IN_PLACE, edited_keys
from trtllmd.slot.machine import SERVING
from trtllmd.slot.slot import Slot
from trtllmd.state import files
from trtllmd.state.paths import Paths
from trtllmd.state.records import Batch, Version, VersionFile
from trtllmd.state.store import Store

_MOST_VERSIONS = 5


class Author(NamedTuple):
    how: str = "start"
    uid: int | None = None


class Versions:
    def __init__(
        self,
        found: dict[str, VersionFile],
        plan: PlanInForce,
        slots: Slots,
        paths: Paths,
        store: Store,
        secrets: KnownSecrets,
        salt: str,
    ) -> None:
        self._secrets, self._salt = secrets, salt.encode()
        self._plan, self._slots, self._paths, self._store = plan, slots, paths, store
        self._kept = {name: file.versions for name, file in found.items()}
        self._noted: WeakKeyDictionary[Slot, Blueprint] = WeakKeyDictionary()
        for name, file in found.items():
            store.holds(paths.versions_of(name), file)

    def of(self, name: str) -> tuple[Version, ...]:
        """Newest first."""
        return self._kept.get(name, ())

    def is_running(self, version: Version, slot: Slot) -> bool:
        return _identity(version) == _identity(self._version_of(slot.blueprint))

    def to_go_back_to(self, slot_or_set: str, number: int | None) -> tuple[str, Version]:
        """Returns the name of the replica set, and the version."""
        staying = (one for one in self._slots.find([slot_or_set]) if not one.leaving)
        if (slot := next(staying, None)) is None:
            raise NotFound(f"{slot_or_set} was removed from the config, and is only draining.")
        name = slot.blueprint.set_name
        for version in self.of(name):
            if number == version.number or not (number or self.is_running(version, slot)):
                if _differences(version, self._version_of(slot.blueprint)) == ("env_file",) and (
                    version.settings.env_file == slot.blueprint.settings.env_file
                ):
                    raise Refused(
                        f"version {version.number} differs only in the values of its env_file, "
                        "which are not stored. Put them back there, and run `trtllmctl reload`."
                    )
                return name, version
        if number:
            raise NotFound(f"{name} has no version {number}; see `trtllmctl history {name}`.")
        raise Refused(f"no other version of {name} has served, so there is none to go back to.")

    def has_served(self, members: Batch) -> bool:
        """Whether these blueprints of one replica set are known to have worked."""
        blueprints = [one for one in members.values() if one]
        slots = ((self._slots.get(one.name), one) for one in blueprints)
        if any(slot and slot.phase in SERVING and slot.blueprint == one for slot, one in slots):
            return True
        return any(
            _identity(version) == _identity(self._version_of(one))
            for one in blueprints[:1]
            for version in self.of(one.set_name)
        )

    def rename(self, old: str, new: str) -> None:
        """A set that takes over the front of a removed one takes over its history too."""
        if old in self._kept and new not in self._kept:
            self._keep(
                new, [changed(v, settings=changed(v.settings, name=new)) for v in self._kept[old]]
            )

    def keep_only(self, names: set[str]) -> None:
        for name in self._kept.keys() - names:
            del self._kept[name]
            self._store.discard(self._paths.versions_of(name))

    def note(self, slot: Slot, author: Author | None = None) -> None:
        """A version counts once it has proved itself, and no change of its set is under way."""
        proof, name = slot.active.proof, slot.blueprint.set_name
        is_proven = proof.has_passed or (proof.rejects_probe and not self.of(name))
        if not is_proven or slot.phase not in SERVING or slot.leaving or name in self._plan.goals:
            return
        if author or self._noted.get(slot) is not slot.current:
            self._noted[slot] = slot.current
            self._add(slot.current, author or Author())

    def _is_newest(self, version: Version) -> bool:
        name = version.settings.name
        return any(_content(one) == _content(version) for one in self.of(name)[:1])

    def _add(self, blueprint: Blueprint, author: Author) -> None:
        name, new = blueprint.set_name, self._version_of(blueprint)
        if self._is_newest(new):
            return
        members = (
            s for s in self._slots if s.blueprint.set_name == name and s.launch and not s.leaving
        )
        if any(_identity(self._version_of(slot.current)) != _identity(new) for slot in members):
            return
        kept = self.of(name)
        if kept and _identity(kept[0]) == _identity(new):  # only what needs no restart has changed
            new = changed(kept[0], settings=new.settings)
        else:
            keys = _differences(kept[0], new) if kept else ()
            number = kept[0].number + 1 if kept else 1
            new = changed(new, number=number, time=time.time(), keys=keys, **author._asdict())
        others = [old for old in kept if _identity(old) != _identity(new)]
        self._keep(name, [new, *others])

    def _keep(self, name: str, versions: list[Version]) -> None:
        self._kept[name] = tuple(versions[:_MOST_VERSIONS])
        path = self._paths.versions_of(name)
        self._store.write(path, partial(_save, path, VersionFile(versions=self._kept[name])))

    def _version_of(self, blueprint: Blueprint) -> Version:
        survey, values = blueprint.survey, blueprint.settings.env_file_values
        settings = changed(blueprint.settings, name=blueprint.set_name, replica_set=None)
        digest = hmac.digest(self._salt, json.dumps(values, sort_keys=True).encode(), "sha256")
        return Version(
            number=0,
            time=0,
            uid=None,
            how="",
            keys=(),
            settings=masked(settings, self._secrets.certain),
            model_path=survey.facts.resolved,
            image=survey.container.image if survey.container else None,
            links=survey.links,
            env_file_digest=digest.hex()[:8] if values else "",  # too short to confirm a guess
        )


def _content(version: Version) -> tuple[Any, ...]:
    image = version.image.id if version.image else None
    return version.settings, version.model_path, image, version.links, version.env_file_digest


def _identity(version: Version) -> tuple[Any, ...]:
    """Returns all that needs a restart, and so makes it another version."""
    return version.settings.model_dump(exclude=IN_PLACE), *_content(version)[1:]


def _differences(old: Version, new: Version) -> tuple[str, ...]:
    keys = edited_keys(old.settings, new.settings)
    model_key = "model" if new.settings.model else "model_repository"
    moved = {
        model_key: old.model_path != new.model_path,
        "container.image": _content(old)[2] != _content(new)[2],
        "env_file": old.env_file_digest != new.env_file_digest,
        "a link": any(new.links.get(path, to) != to for path, to in old.links.items()),
    }
    return tuple(dict.fromkeys([*keys, *(key for key, differs in moved.items() if differs)]))


def _save(path: Path, file: VersionFile) -> None:
    with suppress(FileExistsError):
        os.mkdir(path.parent, 0o700)
    files.save(path, file)
