"""Tells the firewall which ports clients use, so that it follows every change of the plan.

It also names the containers that run as other users, since the main rule goes by the user.
The daemon may not change the rules itself. trtllmd-firewall.path takes each list as it appears.
"""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path

from trtllmd.common.folder_calls import FolderCalls
from trtllmd.common.tasks import Pulse
from trtllmd.common.units import format_ranges
from trtllmd.node.node import Node
from trtllmd.plan.client_ports import client_ports

_DEBOUNCE, _RETRY = 0.1, 5.0


class PortList:
    def __init__(self, node: Node) -> None:
        self._node, self._folder = node, FolderCalls(node.config.node.runtime_dir)
        self._changed = Pulse()
        node.slots.watch(lambda _: self._changed.fire())
        node.reloader.subscribe(lambda _: self._changed.fire())

    async def keep(self) -> None:
        written = None
        while True:
            pids = self._foreign_pids()
            text = f"{self._ports()}\n{','.join(str(pid) for pid in pids if pid)}\n"
            if text == written:
                # No change of a slot marks the moment at which its container has started.
                await self._changed.wait(_DEBOUNCE if None in pids else None)
                await asyncio.sleep(_DEBOUNCE)
                continue
            with suppress(OSError):
                await self._folder.call(partial(_write, Path(self._folder.path), text))
                written = text
            if written != text:
                await asyncio.sleep(_RETRY)

    def _foreign_pids(self) -> list[int | None]:
        return [
            launch.pid
            for launch in self._node.slots.launches()
            if (container := launch.record.blueprint.settings.container) and container.user
        ]

    def _ports(self) -> str:
        """Returns the list of ports. A change under way needs those of both its versions."""
        plan = self._node.plan
        slots = list(plan.blueprints.values())
        for goal in plan.goals.values():
            slots += filter(None, (*goal.good.values(), *goal.target.values()))
        return format_ranges(client_ports(self._node.config.node, slots))


def _write(folder: Path, text: str) -> None:
    draft = folder / "client-ports.tmp"
    draft.write_text(text)
    draft.replace(folder / "client-ports.new")
