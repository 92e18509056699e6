"""Gives a new run its last good versions: in place of a held-out one, or as a way back."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from trtllmd.common.errors import ConfigError, Severity
from trtllmd.common.folder_calls import Call, Hung
from trtllmd.common.record import changed
from trtllmd.config.secret_values import KnownSecrets
from trtllmd.daemon import fallback
from trtllmd.decide import goals, held_out
from trtllmd.decide.proposal import refuse_any
from trtllmd.decide.ties import addresses_of
from trtllmd.node.changes.restore import restored
from trtllmd.node.errors import Refused
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.build import build_plan, replan
from trtllmd.state import versions
from trtllmd.state.records import Goal, HeldOut, InForce, Version
from trtllmd.state.recovered import Recovered

Blueprints = dict[str, Blueprint]
_NOT_TO_BE_HAD = (ConfigError, Refused, Hung)


class LastGood:
    def __init__(self, config_path: str, from_file: InForce, found: Recovered) -> None:
        self._config_path, self._from_file, self._state = config_path, from_file, found.state
        self._node = from_file.node
        self._context = found.state.context(self._node, from_file.inventory)
        stored = found.durable.versions
        self._versions = {name: file.versions for name, file in stored.items() if file.versions}
        secrets = KnownSecrets(os.environ)
        secrets.learn(one.settings for one in from_file.blueprints.values())
        self._secrets = secrets.certain

    def plan(self) -> tuple[InForce, list[str]]:
        """Returns the plan to start with, and why any last good version is not in it."""
        plan, notes = self._from_file, []
        for held in self._state.held_out:
            if held_out.is_in(held, plan.blueprints, self._context.node_id):
                names = ", ".join(held.digests)
                try:
                    plan = Call(names, partial(self._without, held, plan)).result()
                except _NOT_TO_BE_HAD as why:
                    notes.append(f"{names} starts as the config says, though {held.reason}: {why}")
        ways_back = self._untested(plan.blueprints)
        on_disk, served = {*_sets_of(plan.blueprints)}, {*self._versions}
        if on_disk - served and served - on_disk:
            with suppress(*_NOT_TO_BE_HAD):
                finding = Call(self._config_path, partial(self._replacements, plan.blueprints))
                ways_back |= finding.result()
        return changed(plan, goals=ways_back), notes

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
            return on_disk
        # The replicas and the way to sleep of a failed change may not suit the last good version.
        with suppress(ConfigError, Refused):
            if not held.is_rollback and name in self._as_last_run:
                return self._restored(good, self._as_last_run[name])
        return self._restored(good, on_disk)

    def _untested(self, blueprints: Blueprints) -> dict[str, Goal]:
        """Returns a goal for each version that has never served, so it goes back if it fails."""
        untested = {}
        for name, members in _sets_of(blueprints).items():
            kept = self._versions.get(name)
            if not kept or any(self._is_same(one, members) for one in kept):
                continue
            with suppress(*_NOT_TO_BE_HAD):
                earlier = Call(name, partial(self._restored, kept[0], members)).result()
                placed = self._placed(blueprints, earlier)
                good = {slot: placed[slot] for slot in members}
                tried = Goal(target={**members}, good={**good}, has_served=True, how="start")
                if goal := goals.untested(tried):
                    untested[name] = goal
        return untested

    def _replacements(self, blueprints: Blueprints) -> dict[str, Goal]:
        """Returns the goals of a file that has both lost and gained sets, as after a rename.

        They are those that a reload would have by the time that it starts the new sets.
        """
        on_disk, ran = _sets_of(blueprints), self._as_last_run
        added = {name: members for name, members in on_disk.items() if name not in ran}
        removed = {
            name: self._restored(self._versions[name][0], members)
            for name, members in ran.items()
            if name in self._versions and name not in on_disk
            if members.keys().isdisjoint(blueprints)
        }
        if not (added and removed):
            return {}
        staying = {slot: one for slot, one in blueprints.items() if one.set_name not in added}
        gone = {slot: one for members in removed.values() for slot, one in members.items()}
        placed = self._placed(staying, gone)

        def must_prove_itself(new: Blueprint) -> bool:
            is_heir = new.settings.addresses & addresses_of({**gone})
            is_wanted = new.settings.autostart and new.name not in self._state.stopped
            return is_wanted and bool(is_heir or not new.settings.on_demand)

        replacements = {}
        for name, members in removed.items():
            good = {slot: placed[slot] for slot in members}
            target = dict.fromkeys(members)
            replacements[name] = Goal(target=target, good={**good}, has_served=True, how="start")
        for name, members in added.items():
            on_trial = tuple(slot for slot, one in members.items() if must_prove_itself(one))
            goal = Goal(target={**members}, good=dict.fromkeys(members), has_served=False)
            replacements[name] = changed(goal, on_trial=on_trial, how="start")
        return replacements

    @cached_property
    def _as_last_run(self) -> dict[str, Blueprints]:
        """Returns the sets that ran last, whether or not the file still has them."""
        if (stored := fallback.find(self._config_path, self._node.state_dir)) is None:
            raise Refused("the settings that ran before are not at hand")
        config, _ = fallback.restore(stored, self._state)
        return _sets_of(build_plan(config, self._context, files=False).blueprints)

    def _is_same(self, version: Version, members: Blueprints) -> bool:
        first = next(iter(members.values()))
        return versions.is_same(
            version, versions.version_of(first, self._secrets, self._state.salt)
        )

    def _restored(self, version: Version, members: Blueprints) -> Blueprints:
        earlier, problems = restored(
            version, [*members.values()], self._node, self._secrets, self._state.salt
        )
        refuse_any(problems)
        return earlier

    def _placed(self, staying: Blueprints, earlier: Blueprints) -> Blueprints:
        """Returns both, with the `earlier` slots where they ran, or else wherever they fit."""
        places = {slot: one.assignment for slot, one in staying.items() if slot not in earlier}
        for previous in ({**self._context.previous, **places}, places):
            plan = replan(staying | earlier, self._node, replace(self._context, previous=previous))
            if not (errors := [one for one in plan.problems if one.severity is Severity.ERROR]):
                return plan.blueprints
        raise ConfigError(errors)


def _sets_of(blueprints: Blueprints) -> dict[str, Blueprints]:
    sets: dict[str, Blueprints] = {}
    for slot, blueprint in blueprints.items():
        sets.setdefault(blueprint.set_name, {})[slot] = blueprint
    return sets
