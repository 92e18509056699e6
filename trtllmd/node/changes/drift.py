"""Finds what has changed under a slot since its config was applied, when someone asks."""

import asyncio
import os
from collections.abc import Collection, Iterable
from contextlib import suppress

from trtllmd.common.errors import ConfigError
from trtllmd.common.folder_calls import FolderCalls
from trtllmd.config.load import Config, load_config
from trtllmd.config.settings import GatewaySettings, SlotSettings
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.slots import Slots
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import edited_keys
from trtllmd.plan.links import changed_file, flipped_link, reads_disk
from trtllmd.plan.read_container import moved_tag
from trtllmd.state.live_config import LiveConfig

Found = dict[str, tuple[Blueprint, str | None]]


class Drift:
    def __init__(
        self, config_path: str, config: LiveConfig, plan: PlanInForce, slots: Slots
    ) -> None:
        self._path, self._config, self._plan, self._slots = config_path, config, plan, slots
        # These are apart, so that one that hangs does not stop the looks at the others.
        self._models, self._engines, self._configs = map(
            FolderCalls, ("a model's folder", "a container engine", config_path)
        )
        self._links: Found = {}
        self._files: Found = {}
        self._tags: Found = {}
        self._edits: Found = {}
        self._on_disk: Config | None = None
        self._stamps: dict[str, object] = {config_path: None}

    def link(self, name: str) -> str | None:
        """Returns a sentence on a link that leads elsewhere now."""
        return self._still(name, self._links)

    def change(self, name: str) -> str | None:
        """Returns a sentence on anything else that a reload would apply."""
        findings = (self._still(name, found) for found in (self._edits, self._files, self._tags))
        return next(filter(None, findings), None)

    def is_gateway_edited(self, running: GatewaySettings | None) -> bool:
        """Says whether its table, keys or certificate on disk are not those that it runs with."""
        return self._on_disk is not None and self._on_disk.node.gateway != running

    async def look(self) -> None:
        await asyncio.gather(self.look_at_files(), self._look_at_tags(), self._look_at_config())

    async def look_at_files(self, slots: Collection[str] | None = None) -> None:
        """Looks for changed links and files.

        If `slots` are named, another's mount can't hang it.
        """
        named = (slot for slot in self._slots if slots is None or slot.name in slots)
        blueprints = [slot.current for slot in named if reads_disk(slot.current)]
        calls = self._models if slots is None else FolderCalls(self._models.path)

        def look() -> list[tuple[Blueprint, str | None, str | None]]:
            node = self._config.node
            return [(one, flipped_link(one), changed_file(one, node)) for one in blueprints]

        with suppress(OSError):
            for one, link, file in await calls.call(look) if blueprints else ():
                self._links[one.name], self._files[one.name] = (one, link), (one, file)

    async def _look_at_tags(self) -> None:
        blueprints = [slot.current for slot in self._slots if slot.current.survey.container]

        def look() -> Found:
            return {one.name: (one, moved_tag(one.survey.container)) for one in blueprints}

        with suppress(OSError):
            self._tags = await self._engines.call(look) if blueprints else {}

    async def _look_at_config(self) -> None:
        def look() -> tuple[Config | None, dict[str, object]]:
            if (stamps := _stamps(self._stamps)) == self._stamps:
                return self._on_disk, stamps
            try:
                config = load_config(self._path)
            except ConfigError:  # It is `check` and `reload` that say what is wrong with it.
                return None, stamps
            named = [*config.origins.values(), *(slot.env_file for slot in config.slots.values())]
            if gateway := config.node.gateway:
                named += [gateway.keys_file or None, gateway.certificate]
            return config, _stamps(filter(None, named)) | stamps

        aims = self._plan.wanted()
        with suppress(OSError):
            self._on_disk, self._stamps = await self._configs.call(look)
            on_disk = self._on_disk.slots if self._on_disk else {}
            self._edits = {name: (aim, _edit(aim, on_disk.get(name))) for name, aim in aims.items()}

    def _still(self, name: str, found: Found) -> str | None:
        """Returns the slot's finding, if it is still about the blueprint that was looked at."""
        slot, (blueprint, sentence) = self._slots.get(name), found.get(name, (None, None))
        present = self._plan.aim_of(name) if found is self._edits else slot and slot.current
        return sentence if blueprint is present else None


def _edit(aim: Blueprint, on_disk: SlotSettings | None) -> str | None:
    keys = edited_keys(aim.settings, on_disk) if on_disk and on_disk != aim.settings else ()
    return f"the config on disk has other values for {', '.join(keys)}" if keys else None


def _stamps(paths: Iterable[str]) -> dict[str, object]:
    def stamp(path: str) -> object:
        with suppress(OSError):
            status = os.stat(path)
            return status.st_ino, status.st_size, status.st_ctime_ns
        return ()

    return {path: stamp(path) for path in paths}
