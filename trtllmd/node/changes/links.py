"""Which running slots have had a link flipped, or a file changed, under them."""

from collections.abc import Collection
from contextlib import suppress

from trtllmd.common.folder_calls import FolderCalls
from trtllmd.node.slots import Slots
from trtllmd.plan.links import changed_file, flipped_link, reads_disk
from trtllmd.slot.launch import Launch


class Links:
    def __init__(self, slots: Slots) -> None:
        self._slots, self._calls = slots, FolderCalls("a model's folder")
        self._found: dict[Launch | None, tuple[str | None, str | None]] = {}

    def found(self, name: str) -> tuple[str | None, str | None]:
        """Returns a sentence on a flipped link, and one on a changed file."""
        slot = self._slots.get(name)
        return self._found.get(slot.launch if slot else None, (None, None))

    def to_look_at(self) -> list[Launch]:
        return [launch for launch in self._slots.launches() if reads_disk(launch.record.blueprint)]

    async def look(self, slots: Collection[str] | None = None) -> None:
        """A look at some slots only is not held up by the mount of another."""
        launches = [one for one in self.to_look_at() if slots is None or one.name in slots]
        calls = self._calls if slots is None else FolderCalls(self._calls.path)

        def look() -> dict[Launch | None, tuple[str | None, str | None]]:
            running = {launch: launch.record.blueprint for launch in launches}
            return {launch: (flipped_link(b), changed_file(b)) for launch, b in running.items()}

        with suppress(OSError):
            found = await calls.call(look) if launches else {}
            self._found = found if slots is None else self._found | found
