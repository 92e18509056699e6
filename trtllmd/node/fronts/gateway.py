"""Keeps the gateway's table in step with the fronts. With no [gateway] it does nothing."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial

from trtllmd.common.task_group import Tasks
from trtllmd.config.settings import GatewaySettings, SlotSettings
from trtllmd.front import files
from trtllmd.front.endpoints import Address
from trtllmd.front.gateway import HOLD, ROUTE
from trtllmd.front.routes import Route, Server
from trtllmd.gateway.table import TABLE, Table, Upstream
from trtllmd.node.fronts import names
from trtllmd.node.fronts.gateway_processes import GatewayProcesses
from trtllmd.node.fronts.listings import Listings
from trtllmd.node.fronts.routes import server_name, slot_behind
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.slots import Slots
from trtllmd.slot.launch import Launch
from trtllmd.slot.stand_in import api_prefix
from trtllmd.state.live_config import LiveConfig
from trtllmd.state.paths import Paths
from trtllmd.state.store import Store
from trtllmd.state.warnings import Warnings

_TOPIC = "gateway table"


class Gateway:
    def __init__(
        self,
        processes: GatewayProcesses,
        plan: PlanInForce,
        slots: Slots,
        config: LiveConfig,
        paths: Paths,
        store: Store,
        warnings: Warnings,
        tasks: Tasks,
    ) -> None:
        self.processes, self._slots, self._warnings = processes, slots, warnings
        self._config, self._paths, self._store = config, paths, store
        self._listings = Listings(slots, tasks, lambda: self._on_change())
        self._names = names.ServerNames(plan, slots, self._listings)
        self.models: dict[str, str] = {}  # This gives the route of each name that is offered.
        self._followed: GatewaySettings | None = None
        self._headers: dict[str, dict[str, str]] = {}  # These are by server.

    @property
    def settings(self) -> GatewaySettings | None:
        return self._config.node.gateway

    @property
    def is_in_step(self) -> bool:
        return self._followed == self.settings

    def begin(self, on_change: Callable[[], None], *, has_proxy: bool) -> None:
        self._on_change = on_change
        self.processes.begin(on_change, adopts=has_proxy or self.settings is not None)

    def ask_again(self) -> None:
        if self.settings:
            self._listings.ask_again()

    async def follow(
        self,
        routes: Mapping[str, Route],
        owners: Mapping[str, SlotSettings],
        route_of_set: Mapping[str, str],
    ) -> dict[str, Route]:
        """Tells the gateway of these routes, before HAProxy hears of them. Returns its own."""
        settings = self._followed = self.settings
        if settings is None:
            self.processes.want(running=False)
            self.models, self._headers = {}, {}
            self._listings.forget()
            self._warnings.clear(_TOPIC)
            return {}
        offered = [route for route in routes.values() if route.is_offered]
        await self._ask_servers([server for route in offered for server in route.servers])
        configured = names.configured(offered, owners)
        route_names = {route.name for route in offered}
        sets = {name: route for name, route in route_of_set.items() if route in route_names}
        claims = self._names.claims(sets, self.models)
        own = names.undisputed(claim for claim in claims if claim.name not in configured)
        # A UI offers the first name of the list, which had better not be a server's path.
        self.models = configured | own
        table = Table(
            models=self.models,
            upstreams={one.name: self._upstreams(one, own) for one in offered},
            keys=settings.key_names,
            spool_dir=self._config.node.cache_dir or self._config.node.state_dir,
            body_max_size=settings.body_max_size,
            spool_max_size=settings.spool_max_size,
            holds={one.name: one.hold for one in offered},
        )
        try:
            await self._store.folder.call(partial(self._write, json.dumps(asdict(table))))
            self._warnings.clear(_TOPIC)
        except OSError as error:
            why = f"its table can't be written: {error.strerror}"
            self._warnings.add(f"the gateway keeps its last models and keys, as {why}", _TOPIC)
        self.processes.want(running=not self._slots.closing or bool(self.processes.servers))
        route = Route(
            name=ROUTE,
            address=settings.address,
            port=settings.port,
            grpc_port=None,
            hold=HOLD,
            servers=self.processes.servers,
            holds=True,
            reason="the gateway is starting",
            retry_after=1,
            certificate=settings.certificate_text,
        )
        return {ROUTE: route}

    def _upstreams(self, route: Route, own: Mapping[str, str]) -> tuple[Upstream, ...]:
        """Returns the route's servers, but for one that has yet to list its model's names.

        That one might refuse the name that a client has used.
        """
        of_route = [name for name in own if own[name] == route.name]
        upstreams = filter(None, (self._upstream(server, of_route) for server in route.servers))
        awaited = self._listings.awaited
        return tuple(one for one in upstreams if one.models or one.name not in awaited)

    def _upstream(self, server: Server, of_route: list[str]) -> Upstream | None:
        label, launch = Address(server.host, server.port).label, self._launch(server)
        if launch is None:  # It was replaced meanwhile, and its name and key are not at hand.
            return None
        models, headers = self._listings.of_launch(launch), self._headers.get(server.name, {})
        own = self._listings.of_model(self._slots[launch.name])
        others = tuple(name for name in of_route if own and name not in own)
        return Upstream(server.name, label, tuple(models), api_prefix(launch.spec), headers, others)

    def _launch(self, server: Server) -> Launch | None:
        slot = slot_behind(server.name, self._slots)
        return slot.launch if slot else None

    async def _ask_servers(self, servers: list[Server]) -> None:
        """Asks new servers for their models, and reads every server's headers."""
        launches = filter(None, map(self._launch, servers))
        found = {one: health for one in launches if (health := self._slots[one.name].health)}
        await self._listings.ask_new(found)
        self._headers = {server_name(one): dict(await found[one].client.headers()) for one in found}

    def _write(self, text: str) -> None:
        self._paths.front_folder.mkdir(mode=0o700, exist_ok=True)
        files.update(self._paths.front_folder / TABLE, text)
