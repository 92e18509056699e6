"""Which running slots have had a link flipped under them."""

from collections.abc import Collection
from contextlib import suppress

from trtllmd.common.folder_calls import FolderCalls
from trtllmd.node.slots import Slots
from trtllmd.plan.links import flipped_link, has_links
from trtllmd.slot.launch import Launch


class Links:
    def __init__(self, slots: Slots) -> None:
        self._slots, self._calls = slots, FolderCalls("a model's folder")
        self._flipped: dict[Launch, str | None] = {}

    def flipped(self, name: str) -> str | None:
        slot = self._slots.get(name)
        return self._flipped.get(slot.launch) if slot and slot.launch else None

    def to_look_at(self) -> list[Launch]:
        return [launch for launch in self._slots.launches() if has_links(launch.record.blueprint)]

    async def look(self, slots: Collection[str] | None = None) -> None:
        """A look at some slots only is not held up by the mount of another."""
        launches = [one for one in self.to_look_at() if slots is None or one.name in slots]
        calls = self._calls if slots is None else FolderCalls(self._calls.path)

        def look() -> dict[Launch, str | None]:
            return {launch: flipped_link(launch.record.blueprint) for launch in launches}

        with suppress(OSError):
            found = await calls.call(look) if launches else {}
            self._flipped = found if slots is None else self._flipped | found
