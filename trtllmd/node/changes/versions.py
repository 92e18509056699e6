"""The last versions of each replica set that served. The only writer of their files."""

import time
from typing import NamedTuple
from weakref import WeakKeyDictionary

from trtllmd.common.record import changed
from trtllmd.config.secret_values import KnownSecrets
from trtllmd.decide.goals import is_way_back
from trtllmd.node.errors import NotFound, Refused
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.slots import Slots
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import is_same_version
from trtllmd.slot.machine import SERVING
from trtllmd.slot.slot import Slot
from trtllmd.state.paths import Paths
from trtllmd.state.records import Batch, Version, VersionFile
from trtllmd.state.store import Store
from trtllmd.state.versions import differences, is_same, version_of

_MAX_VERSIONS = 5


class Author(NamedTuple):
    how: str = "start"
    uid: int | None = None


class _Proven(NamedTuple):
    """What a slot has last proved."""

    blueprint: Blueprint
    has_inferred: bool
    is_noted: bool = False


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
        self._secrets, self.salt = secrets, salt
        self._plan, self._slots, self._paths, self._store = plan, slots, paths, store
        self._kept = {name: file.versions for name, file in found.items()}
        self._proven: WeakKeyDictionary[Slot, _Proven] = WeakKeyDictionary()
        for name, file in found.items():
            store.holds(paths.versions_of(name), file)

    def of(self, name: str) -> tuple[Version, ...]:
        """Returns the set's stored versions, newest first."""
        return self._kept.get(name, ())

    def is_running(self, version: Version, slot: Slot) -> bool:
        return is_same(version, self._version_of(slot.blueprint))

    def to_go_back_to(self, slot_or_set: str, number: int | None) -> tuple[str, Version]:
        """Returns the name of the replica set, and the version."""
        staying = (one for one in self._slots.find([slot_or_set]) if not one.leaving)
        if (slot := next(staying, None)) is None:
            raise NotFound(f"{slot_or_set} was removed from the config, and is only draining.")
        name = slot.blueprint.set_name
        for version in self.of(name):
            if number == version.number or not (number or self.is_running(version, slot)):
                return name, version
        if number:
            raise NotFound(f"{name} has no version {number}; see `trtllmctl history {name}`.")
        raise Refused(f"no other version of {name} has served, so there is none to go back to.")

    def has_served(self, members: Batch) -> bool:
        """Says whether these blueprints of one replica set are known to have worked."""
        blueprints = [one for one in members.values() if one]
        slots = ((self._slots.get(one.name), one) for one in blueprints)
        if any(slot and slot.phase in SERVING and slot.blueprint == one for slot, one in slots):
            return True
        return any(
            is_same(version, self._version_of(one))
            for one in blueprints[:1]
            for version in self.of(one.set_name)
        )

    def rename(self, old: str, new: str) -> None:
        """Gives the history of a removed set to the set that takes over its front."""
        if old in self._kept and new not in self._kept:
            self._keep(
                new, [changed(v, settings=changed(v.settings, name=new)) for v in self._kept[old]]
            )

    def keep_only(self, names: set[str]) -> None:
        for name in self._kept.keys() - names:
            del self._kept[name]
            self._store.discard(self._paths.versions_of(name))

    def note(self, slot: Slot, author: Author | None = None) -> None:
        """Records the slot's version if it has proved itself and no change is under way.

        A change waits for the old copy's end, by when the new one may be asleep or stopped.
        """
        proof, name = slot.active.proof, slot.blueprint.set_name
        is_proven = proof.has_passed or (proof.rejects_probe and not self.of(name))
        # A probe that has yet to pass must not take the place of one that did.
        if slot.launch and slot.launch.unproven_probes:
            is_proven = False
        now = _Proven(slot.current, bool(slot.launch and slot.launch.has_inferred))
        seen = self._proven.get(slot)
        if is_proven and slot.phase in SERVING and seen != now._replace(is_noted=True):
            seen = self._proven[slot] = now
        if seen is None or slot.leaving or name in self._plan.goals:
            return
        if (author or not seen.is_noted) and is_same_version(seen.blueprint, slot.current):
            self._proven[slot] = seen._replace(is_noted=True)
            self._add(seen.blueprint, seen.has_inferred, author or Author())

    def must_infer(self, blueprint: Blueprint) -> bool:
        """Says whether this is a version on trial that has to pass an inference probe."""
        goal, kept = self._plan.goal_of(blueprint.name), self.of(blueprint.set_name)
        if goal is None or not kept or (goal.stage == "back" and is_way_back(goal, blueprint)):
            return False
        new = self._version_of(blueprint)
        return next((old for old in kept if is_same(old, new)), kept[0]).has_inferred

    def _add(self, blueprint: Blueprint, has_inferred: bool, author: Author) -> None:
        name = blueprint.set_name
        new = changed(self._version_of(blueprint), has_inferred=has_inferred)
        kept = self.of(name)
        if kept and is_same(kept[0], new):
            # The version keeps its number, as at most a secret or a key like `hooks` has changed.
            stamp = {key: getattr(kept[0], key) for key in ("number", "time", "uid", "how", "keys")}
            if (new := changed(new, **stamp)) != kept[0]:
                self._keep(name, [new, *kept[1:]])
            return
        members = (
            s for s in self._slots if s.blueprint.set_name == name and s.launch and not s.leaving
        )
        if all(is_same(self._version_of(slot.current), new) for slot in members):
            keys, number = (differences(kept[0], new), kept[0].number + 1) if kept else ((), 1)
            new = changed(new, number=number, time=time.time(), keys=keys, **author._asdict())
            self._keep(name, [new, *(old for old in kept if not is_same(old, new))])

    def _keep(self, name: str, versions: list[Version]) -> None:
        self._kept[name] = tuple(versions[:_MAX_VERSIONS])
        self._store.save(self._paths.versions_of(name), VersionFile(versions=self._kept[name]))

    def _version_of(self, blueprint: Blueprint) -> Version:
        return version_of(blueprint, self._secrets.certain, self.salt)
