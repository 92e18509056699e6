"""The only writer of fallback.json, from which a start with a bad config takes its settings."""

from collections.abc import Mapping
from functools import partial

from trtllmd.common.record import changed
from trtllmd.config.masked import sealed
from trtllmd.config.secret_values import KnownSecrets
from trtllmd.config.settings import NodeSettings, SlotSettings
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.state import files
from trtllmd.state.live_config import LiveConfig
from trtllmd.state.paths import Paths
from trtllmd.state.records import Fallback
from trtllmd.state.store import Store
from trtllmd.state.versions import short_digest


class FallbackFile:
    def __init__(
        self,
        config_path: str,
        plan: PlanInForce,
        config: LiveConfig,
        secrets: KnownSecrets,
        salt: str,
        paths: Paths,
        store: Store,
    ) -> None:
        self._config_path, self._plan, self._config = config_path, plan, config
        self._secrets, self._path, self._store = secrets, paths.fallback, store
        self._digest = partial(short_digest, salt=salt)
        self._node: NodeSettings | None = None
        self._known: frozenset[str] = frozenset()
        self._plain: dict[str, SlotSettings] = {}
        self._sealed: dict[str, SlotSettings] = {}

    def follow_plan(self) -> None:
        """Stores the settings in force. A change counts only once it has proved itself."""
        goals = (goal for goal in self._plan.goals.values() if goal.is_under_way)
        proven = self._plan.blueprints | {n: one for g in goals for n, one in g.good.items()}
        slots = {name: blueprint.settings for name, blueprint in proven.items() if blueprint}
        if self._known != self._secrets.certain:  # A new secret may be in any slot's settings.
            self._known, self._plain = frozenset(self._secrets.certain), {}
        if (self._config.node, slots) != (self._node, self._plain):
            self._sealed, self._plain, self._node = self._seal(slots), slots, self._config.node
            record = Fallback(
                config_path=self._config_path,
                node=_without_files(self._node),
                slots=self._sealed,
                variables={
                    name: tuple(map(self._digest, one.env_file_values))
                    for name, one in slots.items()
                    if one.env_file and not one.env_file_is_unread
                },
            )
            # It is private, as the settings may hold a secret that does not look like one.
            write = partial(files.save, self._path, record, durable=True, mode=0o600)
            self._store.write(self._path, write)

    def _seal(self, slots: Mapping[str, SlotSettings]) -> dict[str, SlotSettings]:
        return {
            name: self._sealed[name]
            if settings == self._plain.get(name)
            else sealed(settings, self._known, self._digest)
            for name, settings in slots.items()
        }


def _without_files(node: NodeSettings) -> NodeSettings:
    gateway = node.gateway and changed(node.gateway, key_names=None, certificate_text="")
    return changed(node, gateway=gateway)
