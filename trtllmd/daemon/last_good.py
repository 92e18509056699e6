"""Gives a new run its last good versions: in place of a held-out one, or as a way back."""

import os
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.errors import ConfigError, Severity
from trtllmd.common.folder_calls import Call, Hung
from trtllmd.common.record import changed
from trtllmd.config.secret_values import KnownSecrets
from trtllmd.daemon import fallback
from trtllmd.decide import goals, held_out
from trtllmd.decide.proposal import refuse_any
from trtllmd.decide.stops import inherited_stops
from trtllmd.decide.ties import only_in, ways_in
from trtllmd.node.changes.restore import restored
from trtllmd.node.errors import Refused
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.build import build_plan, replan
from trtllmd.plan.diff import is_served_alike
from trtllmd.plan.probe_terms import may_fail_start
from trtllmd.state import versions
from trtllmd.state.records import Goal, HeldOut, InForce, Version
from trtllmd.state.recovered import Recovered

Blueprints = dict[str, Blueprint]
_NOT_TO_BE_HAD = (ConfigError, Refused, Hung)


class LastGood:
    def __init__(
        self, config_path: str, from_file: InForce, found: Recovered, absent: Container[str]
    ) -> None:
        """The `absent` slots lack something that may yet come, such as a mount."""
        self._late = {one.set_name for one in from_file.blueprints.values() if one.name in absent}
        self._config_path, self._from_file, self._state = config_path, from_file, found.state
        self._node, self._file_sets = from_file.node, _sets_of(from_file.blueprints)
        self._context = found.state.context(self._node, from_file.inventory)
        stored = found.durable.versions
        self._versions = {name: file.versions for name, file in stored.items() if file.versions}
        secrets = KnownSecrets(os.environ)
        secrets.learn(one.settings for one in from_file.blueprints.values())
        self._secrets = secrets.certain

    def plan(self) -> tuple[InForce, list[str]]:
        """Returns the plan to start with, and why any last good version is not in it."""
        plan, notes = self._from_file, []
        for stored in self._state.held_out:
            held = held_out.renamed(stored, plan.blueprints, self._versions, self._context.node_id)
            if self._is_in_file(held):
                names = ", ".join(held.digests)
                try:
                    plan = Call(names, partial(self._without, held, plan)).result()
                except _NOT_TO_BE_HAD as why:
                    notes.append(f"{names} starts as the config says, though {held.reason}: {why}")
        return changed(plan, goals=self._ways_back(plan.blueprints)), notes

    def _is_in_file(self, held: HeldOut) -> bool:
        """Says whether the config has what is held out.

        That can't be told without its files. It is assumed then, unless that version served last.
        """
        return held_out.is_in(held, self._from_file.blueprints, self._context.node_id) or any(
            not self._is_same(self._versions[name][0], self._file_sets[name])
            for name in self._late & held.digests.keys() & self._versions.keys()
        )

    def _without(self, held: HeldOut, plan: InForce) -> InForce:
        """Returns the plan with the held-out sets as they were before that change."""
        on_disk, drift, earlier = _sets_of(plan.blueprints), dict(plan.drift), Blueprints()
        for name in held.digests:
            earlier |= (members := self._before(held, name, on_disk.get(name, {})))
            if members != on_disk.get(name):
                drift |= dict.fromkeys(members, held_out.drift_of(held, name, on_disk))
        staying = {
            slot: one
            for slot, one in plan.blueprints.items()
            if slot in earlier or one.set_name not in held.digests
        }
        return changed(plan, blueprints=self._placed(staying, earlier), drift=drift)

    def _before(self, held: HeldOut, name: str, on_disk: Blueprints) -> Blueprints:
        """Returns the slots of one held-out set as they were before that change."""
        kept = self._versions.get(name, ())
        if not (on_disk and kept):  # The change has added or removed the set.
            ran = self._as_last_run.get(name, {})
            return self._restored(kept[0], ran) if ran and kept else ran
        # A change that only renewed a secret is not undone by an older version.
        kept = kept if held.is_rollback else kept[:1]
        if not (good := next((one for one in kept if not self._is_same(one, on_disk)), None)):
            # The change may still have taken its front, an alias or a replica.
            with suppress(ConfigError, Refused):
                ran = {} if held.ignores_replicas else self._as_last_run.get(name, {})
                if ran and not is_served_alike(ran.values(), on_disk.values()):
                    return self._restored(kept[0], ran)
            return on_disk
        # The replicas and the way to sleep of a failed change may not suit the last good version.
        with suppress(ConfigError, Refused):
            if not held.ignores_replicas and name in self._as_last_run:
                return self._restored(good, self._as_last_run[name])
        return self._restored(good, on_disk)

    def _ways_back(self, blueprints: Blueprints) -> dict[str, Goal]:
        """Returns a goal for each version that has never served, so it goes back if it fails."""
        on_disk, found, unsuited = _sets_of(blueprints), dict[str, Goal](), set[str]()
        # All may fail at once, so each way back is placed beside those that came before it.
        gone_back = blueprints
        for name, members in on_disk.items():
            if name not in self._versions or self._has_served(name, members):
                continue
            try:
                earlier = Call(name, partial(self._way_back, name, members)).result()
                gone_back = self._placed(gone_back, earlier)
            except (ConfigError, Refused):
                unsuited.add(name)
            except Hung:
                pass
            else:
                good = {slot: gone_back[slot] for slot in members}
                tried = Goal(target={**members}, good={**good}, has_served=True, how="start")
                if goal := goals.untested(tried):
                    found[name] = goal
        if unsuited or (self._versions and on_disk.keys() - self._versions):
            with suppress(*_NOT_TO_BE_HAD):
                replacements = partial(self._replacements, on_disk, gone_back, unsuited)
                found |= Call(self._config_path, replacements).result()
        return found

    def _replacements(
        self, on_disk: dict[str, Blueprints], gone_back: Blueprints, unsuited: set[str]
    ) -> dict[str, Goal]:
        """Returns the goals whose way back is a set as it last ran, with its slots and front.

        That is so after a rename, for a set that passes an address to one that has never served,
        and for the `unsuited` sets, whose last good version can't run with the file's replicas or
        way to sleep. A reload would have the same goals by now.
        """
        ran, old, heirs = self._as_last_run, dict[str, Blueprints](), set[str]()
        added, unproven = on_disk.keys() - ran, on_disk.keys() - self._versions
        gained = {name: only_in(on_disk[name], ran.get(name, {})) for name in unproven}
        for name in (name for name in ran if name in self._versions):
            given = only_in(ran[name], on_disk.get(name, {}))
            takers = {heir for heir in gained if gained[heir] & given}
            is_replaced = takers or name in unsuited or (added and name not in on_disk)
            others = gone_back.keys() - on_disk.get(name, {})
            if is_replaced and others.isdisjoint(ran[name]):
                with suppress(ConfigError, Refused):
                    old[name] = self._way_back(name, ran[name])
                    heirs |= takers if name in on_disk else takers | added
        old |= {name: ran[name] for name in heirs if name in ran}
        changing = {*old, *heirs}
        staying = {slot: one for slot, one in gone_back.items() if one.set_name not in changing}
        gone = {slot: one for members in old.values() for slot, one in members.items()}
        placed, in_file = self._placed(staying, gone), self._from_file.blueprints
        stopped = {*self._state.stopped}
        stopped.update(inherited_stops([*gone.values(), *in_file.values()], in_file, self._state))

        def must_prove_itself(new: Blueprint) -> bool:
            is_heir = ways_in({new.name: new}) & ways_in(gone)
            is_wanted = new.settings.autostart and new.name not in stopped
            is_new = not self._has_served(new.set_name, on_disk[new.set_name])
            return is_wanted and is_new and bool(is_heir or not new.settings.on_demand)

        def goal_of(before: Blueprints, now: Blueprints) -> Goal:
            return Goal(
                target={slot: now.get(slot) for slot in before | now},
                good={slot: placed[slot] if slot in before else None for slot in before | now},
                has_served=any(one.set_name in self._versions for one in before.values()),
                on_trial=tuple(slot for slot, one in now.items() if must_prove_itself(one)),
                how="start",
            )

        names = (name for name in old | on_disk if name in changing)
        return {name: goal_of(old.get(name, {}), on_disk.get(name, {})) for name in names}

    @cached_property
    def _as_last_run(self) -> dict[str, Blueprints]:
        """Returns the sets that ran last, whether or not the file still has them."""
        if (stored := fallback.find(self._config_path, self._node.state_dir)) is None:
            raise Refused("the settings that ran before are not at hand")
        config, _ = fallback.restore(stored, self._state)
        return _sets_of(build_plan(config, self._context, files=False).blueprints)

    def _has_served(self, name: str, members: Blueprints) -> bool:
        return any(self._is_same(one, members) for one in self._versions.get(name, ()))

    def _is_same(self, version: Version, members: Blueprints) -> bool:
        """Says whether the slots have this version, and no edit that could fail its start."""
        now = versions.version_of(next(iter(members.values())), self._secrets, self._state.salt)
        return versions.is_same(version, now) and not may_fail_start(version.settings, now.settings)

    def _way_back(self, name: str, members: Blueprints) -> Blueprints:
        """Returns the last good version with today's files, which beats a version that fails."""
        return self._restored(self._versions[name][0], members, is_exact=False)

    def _restored(self, version: Version, members: Blueprints, is_exact: bool = True) -> Blueprints:
        slots, salt = [*members.values()], self._state.salt
        earlier, problems = restored(
            version, slots, self._node, self._secrets, salt, is_exact=is_exact
        )
        may_wait = any(self._is_late(one.set_name) for one in slots)
        refuse_any(one for one in problems if not (may_wait and one.severity is Severity.ABSENT))
        return earlier

    def _is_late(self, name: str) -> bool:
        """Says whether the set waits in the config, or a new one does that may have replaced it.

        Its last good version may then be on the same late mount, and is worth waiting for.
        """
        is_removed = name not in self._file_sets
        return name in self._late or (is_removed and not self._late <= self._versions.keys())

    def _placed(self, staying: Blueprints, earlier: Blueprints) -> Blueprints:
        """Returns both, with the `earlier` slots where they ran, or else wherever they fit."""
        places = {slot: one.assignment for slot, one in staying.items() if slot not in earlier}

        def placed(previous: dict[str, Assignment]) -> Blueprints:
            plan = replan(staying | earlier, self._node, replace(self._context, previous=previous))
            if errors := [one for one in plan.problems if one.severity is Severity.ERROR]:
                raise ConfigError(errors)
            return plan.blueprints

        with suppress(ConfigError):
            as_before = placed({**self._context.previous, **places})
            if all(as_before[slot].assignment.gpus == one.gpus for slot, one in places.items()):
                return as_before
        return placed(places)


def _sets_of(blueprints: Blueprints) -> dict[str, Blueprints]:
    sets: dict[str, Blueprints] = {}
    for slot, blueprint in blueprints.items():
        sets.setdefault(blueprint.set_name, {})[slot] = blueprint
    return sets
