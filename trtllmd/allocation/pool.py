"""The node's GPUs by the names that people give them, and which of them may be handed out."""

from collections.abc import Iterable, Mapping, Sequence

from trtllmd.allocation.assignment import USUAL_MEMORY, AssignedGpu
from trtllmd.common.record import changed
from trtllmd.gpu.inventory import VIRTUAL_PREFIX, Gpu, Inventory


class Pool:
    def __init__(
        self,
        inventory: Inventory,
        reserved: Sequence[int | str] = (),
        visible: str | None = None,
        cordoned: Mapping[str, str] | None = None,
        reserved_cards: Mapping[int, AssignedGpu] = {},
    ) -> None:
        """Takes `reserved_cards` from an earlier pool, as the indices may have shifted since."""
        self.inventory = inventory
        self.cards = {gpu.uuid: gpu for gpu in inventory.gpus if gpu.uuid}
        self.devices = {device.uuid: device for device in _devices(self.cards.values())}
        self._sizes = inventory.capacities
        self.rule = repr((sorted(map(str, reserved)), visible))
        self._by_index = {card.index: self.devices[uuid] for uuid, card in self.cards.items()}
        self._cordoned = cordoned or {}
        self._reserved_uuids = tuple(name.lower() for name in reserved if isinstance(name, str))
        listed = (name for name in reserved if isinstance(name, int))
        indices = {index for index in listed if index in reserved_cards or self.find(index)}
        # Whoever edits the list goes by today's indices. One that never named a card is no edit.
        if reserved_cards.keys() != indices:
            reserved_cards = {index: card for index in indices if (card := self.find(index))}
        self.reserved_cards = dict(reserved_cards)
        self._reserved = {device.uuid for name in reserved if (device := self.find_reserved(name))}
        self._visible_text = visible
        self._visible = None if visible is None else self._read_visible(visible)
        # CUDA's indices are NVML's only up to the first card that CUDA may skip, and MIG
        # changes the numbering altogether.
        broken = [gpu.index for gpu in inventory.gpus if gpu.error]
        mig = any(gpu.mig for gpu in inventory.gpus)
        self._first_unsure = 0 if mig else min(broken, default=None)

    def find(self, name: int | str) -> AssignedGpu | None:
        """Finds a GPU by index, by UUID or, as CUDA allows, by a prefix that only one UUID has."""
        if isinstance(name, int):
            return self._by_index.get(name)
        if name in self.devices:
            return self.devices[name]
        found = [uuid for uuid in self.devices if uuid.lower().startswith(name.lower())]
        return self.devices[found[0]] if len(found) == 1 else None

    def find_reserved(self, name: int | str) -> AssignedGpu | None:
        """Finds the card that was reserved by this name, or else the one that has replaced it."""
        meant = self.reserved_cards.get(name) if isinstance(name, int) else None
        followed = meant and (self.devices.get(meant.uuid) or self.at_address(meant.pci))
        return followed or self.find(name)

    def capacity(self, uuid: str) -> int:
        return self._sizes.get(uuid, USUAL_MEMORY)

    def at_address(self, pci: str) -> AssignedGpu | None:
        return next((card for card in self._by_index.values() if pci and card.pci == pci), None)

    def refresh(self, gpu: AssignedGpu) -> AssignedGpu:
        """Returns a remembered GPU with its present index, which is None if it is missing."""
        return self.devices.get(gpu.uuid) or changed(gpu, index=None)

    def is_gone_for_good(self, gpu: AssignedGpu) -> bool:
        virtual = self.inventory.source == "virtual" or gpu.uuid.startswith(VIRTUAL_PREFIX)
        return virtual and gpu.uuid not in self.devices

    def whole_cards(self) -> list[AssignedGpu]:
        """Returns the cards that a slot which asks for a number of GPUs may be given."""
        whole = (self.devices[uuid] for uuid, card in self.cards.items() if not card.mig)
        return [gpu for gpu in whole if not self.withheld(gpu)]

    def withheld(self, gpu: AssignedGpu) -> str:
        """Says why the operator's settings keep this GPU from slots, or returns ""."""
        uuids = {gpu.uuid, gpu.card}
        if gpu.uuid not in self.devices:
            reserved = any(uuid.lower().startswith(self._reserved_uuids) for uuid in uuids)
        else:
            reserved = bool(uuids & self._reserved)
            if self._visible is not None and not uuids & self._visible:
                return f"outside the daemon's CUDA_VISIBLE_DEVICES={self._visible_text!r}"
        return "in node.reserved_gpus" if reserved else ""

    def trouble(self, gpu: AssignedGpu) -> str:
        """Says what keeps this GPU from working now and what to do about it, or returns ""."""
        card = self.cards.get(gpu.card)
        name = f"GPU {gpu.uuid}" if card is None else f"GPU {card.index} ({gpu.uuid})"
        for uuid in (gpu.card, gpu.uuid):
            if uuid in self._cordoned:
                reason = self._cordoned[uuid].rstrip(".") or "no reason given"
                return f"{name} is cordoned ({reason}); once it is sound: trtllmctl uncordon {uuid}"
        if card is None:
            return f"{name} is missing; look for it with nvidia-smi -L and dmesg, or change gpus"
        if card.error:
            return f"{name} {no_answer(card)}"
        if gpu.uuid not in self.devices:
            return f"{name} is a MIG instance that is gone; create it again, or change gpus"
        if card.mig and not gpu.parent:
            return f"{name} is in MIG mode; turn that off, or name one of its instances in gpus"
        return ""

    def export(self, gpus: Sequence[AssignedGpu]) -> str:
        """Returns the value of CUDA_VISIBLE_DEVICES for these GPUs.

        It uses indices where they are safe, because UUIDs crash some servers.
        """
        limit = self._first_unsure
        safe = all(gpu.index is not None and (limit is None or gpu.index < limit) for gpu in gpus)
        return ",".join(str(gpu.index) if safe else gpu.uuid for gpu in gpus)

    def _read_visible(self, text: str) -> set[str]:
        visible = set()
        for word in map(str.strip, text.split(",")):
            is_index = word.isascii() and word.isdigit() and len(word) < 10
            device = self.find(int(word) if is_index else word) if word else None
            if device is None:
                break  # CUDA also stops at the first entry that names no device.
            visible.add(device.uuid)
        return visible


def label(gpu: AssignedGpu) -> str:
    return f"GPU {gpu.uuid if gpu.parent or gpu.index is None else gpu.index}"


def no_answer(card: Gpu) -> str:
    return f"does not answer ({card.error}); see dmesg, then reset it or reboot"


def _devices(cards: Iterable[Gpu]) -> Iterable[AssignedGpu]:
    for card in sorted(cards, key=lambda card: card.index):
        yield AssignedGpu(index=card.index, uuid=card.uuid, pci=card.pci)
        for instance in card.mig_instances:
            yield AssignedGpu(index=card.index, uuid=instance.uuid, pci=card.pci, parent=card.uuid)
