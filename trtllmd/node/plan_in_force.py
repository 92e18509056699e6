"""The only writer of the plan that runs and of the goals, whatever the config file says now."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from trtllmd.allocation.claims import Claims, Kind, promised
from trtllmd.common.record import changed
from trtllmd.config.load import Config
from trtllmd.config.secret_values import KnownSecrets
from trtllmd.decide import held_out
from trtllmd.decide.stops import inherited_stops
from trtllmd.node.gpus.watch import GpuWatch
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.build import Context
from trtllmd.plan.diff import is_same_version
from trtllmd.state.live_config import LiveConfig
from trtllmd.state.node_file import NodeFile
from trtllmd.state.paths import in_force_path
from trtllmd.state.records import Batch, Goal, HeldOut, InForce, wanted_plan
from trtllmd.state.store import Store


class PlanInForce:
    def __init__(
        self,
        stored: InForce,
        claims: Claims,
        config: LiveConfig,
        gpus: GpuWatch,
        store: Store,
        node_file: NodeFile,
        secrets: KnownSecrets,
        is_idle: Callable[[str], bool],
        lenders: Callable[[], Collection[str]],
        occupied: Callable[[], frozenset[str]],
    ) -> None:
        self._claims, self._config, self._gpus, self._store = claims, config, gpus, store
        self._node_file, self._secrets, self._is_idle = node_file, secrets, is_idle
        self._lenders, self._occupied = lenders, occupied
        self._run, self._boot_id = stored.run, stored.boot_id
        self._path = in_force_path(stored.node.runtime_dir)
        self.blueprints = dict(stored.blueprints)
        self.drift = dict(stored.drift)  # This says why a slot does not run its config on disk.
        self.route_names = stored.routes
        self.warning, self.was_refused = stored.warning, stored.was_refused
        self.goals: dict[str, Goal] = {}
        self.set_of: dict[str, str] = {}  # This gives the name of each slot's goal.
        self._listeners: list[Callable[[], None]] = []
        for name, goal in stored.goals.items():
            self.set_goal(name, goal)

    def subscribe(self, listener: Callable[[], None]) -> None:
        """Adds a listener that is called after each commit."""
        self._listeners.append(listener)

    def goal_of(self, slot: str) -> Goal | None:
        return self.goals.get(self.set_of.get(slot, ""))

    def aim_of(self, slot: str) -> Blueprint | None:
        goal = self.goal_of(slot)
        return goal.aim[slot] if goal else self.blueprints.get(slot)

    def last_good(self, slot: str) -> Blueprint | None:
        """Returns the version that the slot would go back to, if one has served."""
        goal = self.goal_of(slot)
        return goal.good[slot] if goal and goal.has_served else None

    def wanted(self) -> dict[str, Blueprint]:
        return wanted_plan(self.blueprints, self.goals.values())

    def context(self, relocate: Collection[str] = ()) -> Context:
        """Returns the context for a new plan.

        In it, a slot that needs other GPUs takes free ones first, and last those of a busy slot
        or a stranger's process.
        """
        context = self._node_file.state.context(self._config.node, self._gpus.inventory, relocate)
        previous = {name: one.assignment for name, one in self.wanted().items()}
        # No plan gives away a GPU that a slot both has and is to keep, except to that slot.
        kept = self._claims.gpus(lambda claim: claim.kind is Kind.PLANNED)
        kept &= {gpu.uuid for one in previous.values() if not one.on_demand for gpu in one.gpus}
        in_use = self._claims.gpus(lambda _: True)
        busy = self._claims.gpus(lambda claim: not self._is_idle(claim.slot))
        avoided = [(gpus - kept) | self._occupied() for gpus in (in_use, busy)]
        return replace(context, previous=previous, avoided=avoided, lenders=self._lenders())

    def put(self, name: str, blueprint: Blueprint | None) -> None:
        if blueprint:
            self.blueprints[name] = blueprint
        else:
            del self.blueprints[name]

    def set_goal(self, name: str, goal: Goal | None) -> None:
        old = self.goals.pop(name, None) if goal is None else self.goals.get(name)
        for slot in old.target.keys() - (goal.target if goal else {}).keys() if old else ():
            del self.set_of[slot]
            self._claim(slot, None, None)
        if goal:
            self.goals[name] = goal
            self.set_of |= dict.fromkeys(goal.target, name)
            for slot in goal.target:
                aim = goal.aim[slot] if goal.is_under_way else None
                self._claim(slot, aim, goal.good[slot] if goal.stage == "forward" else None)

    def set_aim(self, blueprint: Blueprint) -> None:
        name = self.set_of[blueprint.name]
        goal = self.goals[name]
        aim = goal.aim | {blueprint.name: blueprint}
        self.set_goal(
            name, changed(goal, good=aim) if goal.stage == "back" else changed(goal, target=aim)
        )

    def follow_move(self, old: Blueprint, new: Blueprint) -> None:
        """Gives a copy's new place or survey to the goal that had its version in its old place."""
        if goal := self.goal_of(old.name):

            def moved(batch: Batch) -> Batch:
                one = batch[old.name]
                if one == old:
                    return batch | {old.name: new}
                if one and one.in_place_of(old) == one and is_same_version(one, old):
                    return batch | {old.name: changed(one, survey=new.survey).in_place_of(new)}
                return batch

            goal = changed(goal, target=moved(goal.target), good=moved(goal.good))
            self.set_goal(self.set_of[old.name], goal)

    def _claim(self, slot: str, aim: Blueprint | None, way_back: Blueprint | None) -> None:
        for kind, one in ((Kind.TARGET, aim), (Kind.WAY_BACK, way_back)):
            self._claims.put(slot, 0, kind, promised(one.assignment) if one else None)

    def arrange(self, order: Iterable[str]) -> None:
        self.blueprints = {name: self.blueprints[name] for name in order if name in self.blueprints}

    def name_routes(self, names: dict[int, str]) -> None:
        if names != self.route_names:
            self.route_names = names
            self.commit()

    @property
    def held_out(self) -> tuple[HeldOut, ...]:
        return self._node_file.state.held_out

    def hold_out(self, versions: Iterable[HeldOut]) -> None:
        self._node_file.set_held_out(versions)

    def add_drift(self, reasons: Mapping[str, str]) -> None:
        self.drift |= reasons

    def set_warning(self, warning: str, *, was_refused: bool = False) -> None:
        """Notes what is wrong with the config on disk, which the next daemon will not read."""
        self.warning, self.was_refused = warning, was_refused

    def clear_drift(self, slots: Collection[str]) -> None:
        self.drift = {name: why for name, why in self.drift.items() if name not in slots}

    def set_names(self) -> set[str]:
        """Returns the sets' names, with those that may come back as their file is empty or gone."""
        missing = {
            n for slot in self._node_file.state.missing for n in (slot, slot.rpartition("-")[0])
        }
        return {*missing, *self.goals, *(one.set_name for one in self.blueprints.values())}

    def note_origins(self, config: Config) -> None:
        missing = self.missing(config, self._node_file.state.missing)
        self._node_file.set_origins(config.origins, missing)

    def missing(self, config: Config, slots: Iterable[str]) -> dict[str, str]:
        return config.missing(slots, self._node_file.state.origins)

    async def is_stored(self) -> bool:
        self.commit()
        return await self._store.flush()

    async def unsaved(self) -> str | None:
        """Returns a warning if a reboot would forget which versions are held out."""
        return await self._node_file.flush()

    def commit(self) -> None:
        """Stores the plan and the goals. Launches and signals wait for that write."""
        # A slot that a change adds or removes keeps its stop and its origin until that is settled.
        batches = (
            batch for g in self.goals.values() if g.is_under_way for batch in (g.good, g.target)
        )
        known = [
            *(one for batch in batches for one in batch.values() if one),
            *self.blueprints.values(),
        ]
        self._secrets.learn(blueprint.settings for blueprint in known)
        record = InForce(
            run=self._run,
            boot_id=self._boot_id,
            node=self._config.node,
            inventory=self._gpus.inventory,
            blueprints=self.blueprints,
            goals=self.goals,
            drift=self.drift,
            secrets=tuple(self._secrets.values),
            routes=self.route_names,
            warning=self.warning,
            was_refused=self.was_refused,
        )
        self._store.save(self._path, record)
        if self.held_out:  # A boot would go back from a version that is both wanted and held out.
            wanted, node_id = self.wanted(), self.context().node_id
            self.hold_out(one for one in self.held_out if not held_out.is_in(one, wanted, node_id))
        # Others may read the node's state, and the address of a model may hold a password.
        sources = {name: b.survey.facts.source or "" for name, b in self.blueprints.items()}
        harmless = [name for name, text in sources.items() if self._secrets.redact(text) == text]
        if self._node_file.state.stopped:
            heirs = inherited_stops(known, self.wanted(), self._node_file.state)
            self._node_file.set_stopped(heirs, stopped=True)
        self._node_file.set_slots(
            {blueprint.name: blueprint.assignment for blueprint in known},
            {name: self.blueprints[name].survey for name in harmless},
        )
        self._node_file.set_reserved_cards(self._gpus.pool().reserved_cards)
        for listener in self._listeners:
            listener()

    def forget(self) -> None:
        """Discards the stored plan, so that the next run starts from the config file."""
        self._store.discard(self._path)
