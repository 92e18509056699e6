"""Reads what a command asks for from the disk, within a deadline. It changes nothing."""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from trtllmd.common.errors import ConfigError, Problem, Severity
from trtllmd.common.tasks import first, in_thread, within
from trtllmd.common.text import suggest
from trtllmd.config.load import Config, load_config
from trtllmd.config.secret_values import KnownSecrets, secrets_of
from trtllmd.config.settings import FOLDER_KEYS, NodeSettings
from trtllmd.decide import held_out
from trtllmd.decide.proposal import Draft, OnDisk, Proposal, propose, refuse_any, softened
from trtllmd.diagnose.signatures import load_signatures
from trtllmd.gpu.inventory import Inventory
from trtllmd.gpu.monitor_client import read_inventory
from trtllmd.gpu.static import is_static
from trtllmd.node.changes.drift import Drift
from trtllmd.node.changes.restore import restored
from trtllmd.node.changes.safeguards import Safeguards
from trtllmd.node.changes.snapshot import Snapshots
from trtllmd.node.changes.versions import Versions
from trtllmd.node.errors import NotFound, Refused
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.build import build_plan
from trtllmd.plan.diff import edited_keys, is_served_alike
from trtllmd.plan.files import changed_files
from trtllmd.state.live_config import LiveConfig
from trtllmd.state.records import HeldOut, Version
from trtllmd.state.versions import is_same, version_of

T = TypeVar("T")
_SHORT_TIMEOUT, _NVML_TIMEOUT, _READING_TIMEOUT = 2.0, 5.0, 120.0
_STAYS = (
    "it keeps its replicas and front, as the version that it runs can't be launched again. "
    "Put that version's files and env_file back, or roll out a new one."
)


class Drafts:
    def __init__(
        self,
        path: str,
        plan: PlanInForce,
        snapshots: Snapshots,
        safeguards: Safeguards,
        versions: Versions,
        config: LiveConfig,
        gpus: GpuWatch,
        secrets: KnownSecrets,
        drift: Drift,
    ) -> None:
        self.path, self._plan, self._snapshots = path, plan, snapshots
        self._safeguards, self._versions, self._drift = safeguards, versions, drift
        self._config, self._gpus, self._secrets = config, gpus, secrets

    async def of_file(self, only: str | None = None, *, force: bool = False) -> Draft:
        """Drafts the config file, or `only` one replica set, which `force` restarts anyway."""
        return await in_time(self._of_file(only, force))

    async def of_version(self, name: str, number: int | None) -> Draft:
        """Drafts a stored version. It does not need the config file, which may be broken."""
        return await in_time(self._of_version(*self._versions.to_go_back_to(name, number)))

    async def read_config(self) -> Config:
        config = await in_thread(load_config, self.path)
        self._secrets.learn(config.slots.values())
        return config

    async def _of_file(self, only: str | None, force: bool) -> Draft:
        config = await self.read_config()
        inventory, wanted = await self._inventory(config.node), self._plan.wanted()
        named = slots_named(config, only) if only else []
        # A slot that the command does not edit holds up no other, if its files are slow to answer.
        edited = (
            n for n, one in config.slots.items() if n not in wanted or wanted[n].settings != one
        )
        context = replace(
            self._plan.context(),
            inventory=inventory,
            previous={n: one.assignment for n, one in (wanted | self._plan.blueprints).items()},
            running=self._safeguards.running(),
            awaited=named or list(edited) or None,
            refreshed=named or None,
        )
        plan = await in_thread(build_plan, config, context)
        problems = softened(
            [*self._folder_problems(config), *plan.problems], wanted, plan.blueprints
        )
        problems = list(self._for_held_out(problems, plan.blueprints, named))
        problems += await self._safeguards.emptied_files(config, only)
        try:
            signatures = await in_thread(load_signatures, config.node.signatures)
        except ConfigError as error:
            raise ConfigError([*(p for p in problems if p.refuses), *error.problems]) from None
        refuse_any(problems)
        await self._drift.look_at_files(named)
        restarts = {
            n: "--force" if force else "a link" for n in named if force or self._drift.link(n)
        }
        on_disk = OnDisk(config, signatures, inventory)
        absent = {
            p.slot for p in plan.problems if p.severity is Severity.ABSENT and p.key != "gpus"
        }
        draft = Draft(plan.blueprints, on_disk, only, restarts, absent=absent)
        if not only:
            earlier, left_out = await self._last_good_sets(plan.blueprints)
            draft = replace(draft, last_good=earlier)
            problems += map(config.locate, left_out)
        problems += map(config.locate, await self._safeguards.obstacles(self._proposal(draft)))
        gateway = None if only else config.node.gateway
        problems += map(config.locate, await self._safeguards.gateway_obstacles(gateway))
        refuse_any(problems)
        return replace(draft, notes=tuple(_each_once(problems)))

    def _for_held_out(
        self, problems: Iterable[Problem], on_disk: dict[str, Blueprint], named: list[str]
    ) -> Iterator[Problem]:
        """Lets the version of a held-out slot lack its image or model, as it will not launch."""
        asked = {one.set_name for one in on_disk.values() if one.name in named}
        holds = (one for one in self._holds_in(on_disk) if asked.isdisjoint(one.digests))
        sets = {name for one in holds for name in one.digests}
        for problem in problems:
            is_held = problem.slot in on_disk and on_disk[problem.slot].set_name in sets
            if is_held and problem.severity is Severity.ABSENT:
                yield replace(problem, severity=Severity.WARNING)
            elif not (is_held and problem.severity is Severity.NOTE):
                yield problem

    async def _of_version(self, name: str, version: Version) -> Draft:
        members = [old for old in self._plan.blueprints.values() if old.set_name == name]
        try:
            draft = Draft(await self._restored(members, version), only=name)
            refuse_any(await self._safeguards.obstacles(self._proposal(draft)))
        except ConfigError as error:
            place = f"version {version.number} of {name}"
            raise ConfigError(replace(problem, file=place) for problem in error.problems) from None
        is_on_disk = await self._is_on_disk(draft.blueprints.values())
        return replace(
            draft,
            restarts={old.name: "a link" for old in members if old.survey.links != version.links},
            drift=None if is_on_disk else f"it was rolled back to former version {version.number}",
        )

    async def _restored(self, members: list[Blueprint], version: Version) -> dict[str, Blueprint]:
        secrets, salt = set(self._secrets.certain), self._versions.salt
        earlier, problems = await in_thread(
            restored, version, members, self._config.node, secrets, salt
        )
        self._secrets.learn(blueprint.settings for blueprint in earlier.values())
        refuse_any(problems)
        return earlier

    def _holds_in(self, on_disk: dict[str, Blueprint]) -> list[HeldOut]:
        """Returns the held-out versions that the file still has, under their names there."""
        node_id = self._plan.context().node_id
        known = {one.set_name for one in (self._plan.blueprints | self._plan.wanted()).values()}
        holds = (held_out.renamed(one, on_disk, known, node_id) for one in self._plan.held_out)
        return [one for one in holds if held_out.is_in(one, on_disk, node_id)]

    async def _last_good_sets(
        self, on_disk: dict[str, Blueprint]
    ) -> tuple[dict[str, Blueprint], list[Problem]]:
        """Returns the held-out sets that the file gives another name, secret, size or front.

        Each has its last good version. The problems name the sets that can't have that.
        """
        found, problems = dict[str, Blueprint](), []
        for held in self._holds_in(on_disk):
            if not (members := [one for one in on_disk.values() if one.set_name in held.digests]):
                continue
            try:
                found |= await self._last_good(held, members)
            except (ConfigError, Refused):
                problems.append(Problem(_STAYS, slot=members[0].name, severity=Severity.WARNING))
        return found, problems

    async def _last_good(self, held: HeldOut, members: list[Blueprint]) -> dict[str, Blueprint]:
        """Returns these held-out slots on their last good version, or none if nothing changes.

        It raises ConfigError or Refused if that version can't take the file's replicas or front.
        """
        present = [one for one in self._plan.wanted().values() if one.set_name in held.digests]
        if not present:
            return await self._returning(members)
        if not held.ignores_replicas:
            return {}
        version = version_of(present[0], self._secrets.certain, self._versions.salt)
        if not is_served_alike(present, members):
            return await self._restored(members, version)
        with suppress(ConfigError, Refused):
            if held.is_rollback and _may_have_new_keys(present[0], members[0]):
                return await self._restored(members, version)
        return {}

    async def _returning(self, members: list[Blueprint]) -> dict[str, Blueprint]:
        """Returns the last good version of a held-out set whose file was missing at the start."""
        name = members[0].set_name
        held = version_of(members[0], self._secrets.certain, self._versions.salt)
        good = next((one for one in self._versions.of(name) if not is_same(one, held)), None)
        with suppress(ConfigError, Refused):
            if good and all(one.set_name == name for one in members):
                return await self._restored(members, good)
        return {}

    def _proposal(self, draft: Draft) -> Proposal:
        return propose(self._snapshots.take(), draft)

    async def _is_on_disk(self, blueprints: Iterable[Blueprint]) -> bool:
        with suppress(ConfigError, asyncio.TimeoutError):
            config = await within(in_thread(load_config, self.path), _SHORT_TIMEOUT)
            return all(
                new.name in config.slots and not edited_keys(config.slots[new.name], new.settings)
                for new in blueprints
            )
        return False

    async def _inventory(self, node: NodeSettings) -> Inventory:
        if is_static(node) or is_static(self._config.node):
            return await in_thread(read_inventory, node)
        await first(self._gpus.refresh(older_than=1), timeout=_NVML_TIMEOUT)
        return self._gpus.inventory

    def _folder_problems(self, config: Config) -> list[Problem]:
        return [
            config.locate(
                Problem(
                    f"a running daemon can't move out of {getattr(self._config.node, key)}. "
                    "Put the value back, or stop the daemon and start it again.",
                    key=f"node.{key}",
                )
            )
            for key in FOLDER_KEYS
            if getattr(config.node, key) != getattr(self._config.node, key)
        ]


def _each_once(problems: Iterable[Problem]) -> Iterator[str]:
    """Yields one note for each message, as one about the host may concern every slot."""
    alike: dict[tuple[str, str], list[Problem]] = {}
    for problem in problems:
        subject = problem.key.rpartition(".")[2] if problem.slot else str(problem)
        alike.setdefault((subject, problem.message), []).append(problem)
    for first_one, *rest in alike.values():
        others = dict.fromkeys(one.slot for one in rest if one.slot != first_one.slot)
        yield f"{first_one} The same goes for {', '.join(others)}." if others else str(first_one)


def _may_have_new_keys(old: Blueprint, new: Blueprint) -> bool:
    has_new_secret = secrets_of([old.settings], {}) != secrets_of([new.settings], {})
    return has_new_secret or bool(changed_files(old.survey.files, new.survey.files))


def slots_named(config: Config, name: str) -> list[str]:
    """Returns the slot of that name, or the members of that replica set."""
    sets = {slot: one.replica_set or slot for slot, one in config.slots.items()}
    if not (named := [slot for slot in sets if name in (slot, sets[slot])]):
        hint = suggest(name, [*sets, *sets.values()])
        raise NotFound(f"the config on disk has no replica set or slot {name!r}.{hint}")
    return named


async def in_time(reading: Awaitable[T]) -> T:
    try:
        return await within(reading, _READING_TIMEOUT)
    except asyncio.TimeoutError:
        raise Refused(
            "the config or a model could not be read in time, so nothing changed; is a mount "
            "hung? Mend it, or point the config elsewhere, and try again."
        ) from None
