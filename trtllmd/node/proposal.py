"""Works out what the config on disk would change. It changes nothing."""

import asyncio
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from trtllmd.common.errors import ConfigError, Problem, Severity
from trtllmd.common.tasks import first, in_thread, sleep_awake
from trtllmd.common.text import suggest
from trtllmd.config.load import Config, load_config
from trtllmd.config.secret_values import KnownSecrets
from trtllmd.config.settings import FOLDER_KEYS, NodeSettings
from trtllmd.diagnose.signatures import Signatures, load_signatures
from trtllmd.gpu.inventory import Inventory
from trtllmd.gpu.monitor_client import read_inventory
from trtllmd.gpu.static import is_static
from trtllmd.node.errors import NotFound, Refused
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.node.links import Links
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.restore import restored
from trtllmd.node.safeguards import Safeguards
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.build import Plan, build_plan, replan
from trtllmd.plan.diff import Change, compare, edited_keys
from trtllmd.state.live_config import LiveConfig
from trtllmd.state.records import Batch, Version

_GLANCE = 2.0
_NVML_PATIENCE = 5.0
_PLANNING_PATIENCE = 120.0


@dataclass(frozen=True)
class Proposal:
    config: Config | None  # None if it does not come from the file
    signatures: Signatures
    inventory: Inventory
    batch: Batch
    changes: list[Change]
    node_keys: list[str]
    notes: list[str]
    left_out: list[str]  # slots that differ on disk, and are not this rollout's
    forced: tuple[str, ...] = ()  # slots that restart though nothing has changed
    drift: str | None = None  # why it is not the config on disk

    @property
    def to_pull(self) -> list[Blueprint]:
        return [new for new in self.batch.values() if new and new.needs_pull]


class Proposer:
    def __init__(
        self,
        path: str,
        plan: PlanInForce,
        safeguards: Safeguards,
        config: LiveConfig,
        gpus: GpuWatch,
        secrets: KnownSecrets,
        links: Links,
    ) -> None:
        self._links = links
        self.path, self._safeguards = path, safeguards
        self._plan, self._config, self._gpus, self._secrets = plan, config, gpus, secrets

    async def propose(self, only: str | None = None, *, force: bool = False) -> Proposal:
        """`only` names one replica set to roll out, which `force` restarts in any case."""
        proposal = await _in_time(self._propose(only))
        if only is None:
            return proposal
        await self._links.look()
        causes = {
            change.slot: "--force" if force else "a link"
            for change in proposal.changes
            if change.kind in ("updated", "untouched")
            and (force or self._links.flipped(change.slot))
        }
        return self.with_restarts(proposal, causes)

    def with_restarts(self, proposal: Proposal | None, causes: dict[str, str]) -> Proposal:
        proposal = proposal or self._unchanged()
        restarts = {name: Change(name, "restarted", (cause,)) for name, cause in causes.items()}
        return replace(
            proposal,
            batch={name: self._plan.blueprints[name] for name in causes} | proposal.batch,
            changes=[*({change.slot: change for change in proposal.changes} | restarts).values()],
            forced=tuple(causes),
        )

    async def propose_version(self, name: str, version: Version) -> Proposal:
        """It does not need the file, which may well be what is broken."""
        return await _in_time(self._propose_version(name, version))

    async def _propose_version(self, name: str, version: Version) -> Proposal:
        current, node = self._plan.blueprints, self._config.node
        members = [old for old in current.values() if old.set_name == name]
        earlier, problems = await in_thread(
            restored, version, members, node, set(self._secrets.certain)
        )
        is_on_disk = await self._is_on_disk(earlier.values())
        self._secrets.learn(blueprint.settings for blueprint in earlier.values())
        placed = replan(current | earlier, node, self._plan.context(relocate=earlier))
        problems += (problem for problem in placed.problems if problem.slot in earlier)
        if not _refusing(problems):
            problems += await self._safeguards.obstacles(current, placed.blueprints)
        if refusing := _refusing(problems):
            raise ConfigError(
                replace(p, file=f"version {version.number} of {name}") for p in refusing
            )
        batch = {member: placed.blueprints[member] for member in earlier}
        proposal = replace(
            self._unchanged(),
            batch={**batch},
            changes=[compare(current[member], new) for member, new in batch.items()],
            drift=None if is_on_disk else f"it was rolled back to version {version.number}",
        )
        relinked = {
            change.slot: "a link"
            for change in proposal.changes
            if change.kind != "restarted" and current[change.slot].survey.links != version.links
        }
        return self.with_restarts(proposal, relinked)

    async def _is_on_disk(self, blueprints: Iterable[Blueprint]) -> bool:
        with suppress(ConfigError, asyncio.TimeoutError):
            config = await asyncio.wait_for(in_thread(load_config, self.path), _GLANCE)
            return all(
                new.name in config.slots and not edited_keys(config.slots[new.name], new.settings)
                for new in blueprints
            )
        return False

    def _unchanged(self) -> Proposal:
        return Proposal(None, self._config.signatures, self._gpus.inventory, {}, [], [], [], [])

    async def _propose(self, only: str | None) -> Proposal:
        config = await in_thread(load_config, self.path)
        self._secrets.learn(config.slots.values())
        inventory = await self._inventory(config.node)
        context = replace(
            self._plan.context(), inventory=inventory, running=self._safeguards.running()
        )
        plan = await in_thread(build_plan, config, context)
        problems = [*self._folder_problems(config), *plan.problems]
        problems += await self._safeguards.emptied_files(config, only)
        try:
            signatures = await in_thread(load_signatures, config.node.signatures)
        except ConfigError as error:
            raise ConfigError([*_refusing(problems), *error.problems]) from None
        current = self._plan.blueprints
        problems = [_soften_if_untouched(problem, current, plan) for problem in problems]
        if refusing := _refusing(problems):
            raise ConfigError(refusing)

        target, left_out = plan.blueprints, []
        if only is not None:
            target = _with_one_set(current, plan.blueprints, only)
            on_disk = _changes(target, plan.blueprints)
            left_out = [change.slot for change in on_disk if change.kind != "untouched"]
        # A slot that restarts anyway leaves a cordoned GPU now; no other slot moves.
        moving = {change.slot for change in _changes(current, target) if change.kind == "restarted"}
        if only is not None or any(target[name].assignment.unplaced for name in moving):
            node = config.node if only is None else self._config.node
            placed = replan(target, node, replace(context, relocate=moving))
            if refusing := _refusing([config.locate(problem) for problem in placed.problems]):
                raise ConfigError(refusing)
            target = placed.blueprints

        obstacles = await self._safeguards.obstacles(current, target)
        obstacles += await self._safeguards.front_obstacles(current, target)
        problems += map(config.locate, obstacles)
        if refusing := _refusing(problems):
            raise ConfigError(refusing)
        old, new = self._config.node.model_dump(), config.node.model_dump()
        names = dict.fromkeys([*target, *current])
        return Proposal(
            config=config,
            signatures=signatures,
            inventory=inventory,
            batch={n: target.get(n) for n in names if target.get(n) != current.get(n)},
            changes=[
                change
                for change in _changes(current, target)
                if only is None or _belongs((current | target)[change.slot], only)
            ],
            node_keys=[] if only else [key for key in new if new[key] != old[key]],
            notes=[str(problem) for problem in problems],
            left_out=left_out,
        )

    async def _inventory(self, node: NodeSettings) -> Inventory:
        if is_static(node) or is_static(self._config.node):
            return await in_thread(read_inventory, node)
        await first(self._gpus.refresh(older_than=1), timeout=_NVML_PATIENCE)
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


async def _in_time(proposing: Awaitable[Proposal]) -> Proposal:
    planning = asyncio.ensure_future(proposing)
    if await first(planning, sleep_awake(_PLANNING_PATIENCE)):
        raise Refused(
            "the config or a model could not be read in time, so nothing changed; is a mount "
            "hung? Mend it, or point the config elsewhere, and try again."
        )
    return planning.result()


def _refusing(problems: list[Problem]) -> list[Problem]:
    return [problem for problem in problems if problem.refuses]


def _soften_if_untouched(problem: Problem, current: dict[str, Blueprint], plan: Plan) -> Problem:
    """A slot that this reload does not launch may lack its files without holding up the others."""
    old, new = current.get(problem.slot), plan.blueprints.get(problem.slot)
    stays = old and new and compare(old, new).kind != "restarted"
    if problem.severity is Severity.ABSENT and stays:
        return replace(problem, severity=Severity.WARNING)
    return problem


def _changes(old: dict[str, Blueprint], new: dict[str, Blueprint]) -> list[Change]:
    return [compare(old.get(name), new.get(name)) for name in new | old]


def _belongs(blueprint: Blueprint, name: str) -> bool:
    return name in (blueprint.name, blueprint.set_name)


def _with_one_set(
    current: dict[str, Blueprint], on_disk: dict[str, Blueprint], only: str
) -> dict[str, Blueprint]:
    """One set as it is on disk, among the others as they run."""
    chosen = {name: new for name, new in on_disk.items() if _belongs(new, only)}
    if not chosen:
        hint = suggest(only, [*on_disk, *(new.set_name for new in on_disk.values())])
        raise NotFound(f"the config on disk has no replica set or slot {only!r}.{hint}")
    return {name: old for name, old in current.items() if not _belongs(old, only)} | chosen
