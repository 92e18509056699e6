"""A slot: a name in the config, with its history, its commands and the instance that serves it."""

import time
from collections.abc import Callable

from trtllmd.common.tasks import Pulse
from trtllmd.diagnose.failures import Failure
from trtllmd.plan.blueprint import Blueprint
from trtllmd.runtimes.spec import LaunchSpec
from trtllmd.slot import machine, resume
from trtllmd.slot.copy import Copy, OtherCopy
from trtllmd.slot.history import SlotHistory
from trtllmd.slot.hooks import Hooks
from trtllmd.slot.instance import Instance, Owner
from trtllmd.slot.launch import Launch
from trtllmd.slot.machine import Lifecycle, Phase
from trtllmd.state.node_file import NodeFile


class Slot(Copy):
    """Implements `Owner`. As a `Copy` it is its active instance."""

    def __init__(
        self,
        blueprint: Blueprint,
        history: SlotHistory,
        new_instance: Callable[[Blueprint, Owner], Instance],
        hooks: Hooks,
        node_file: NodeFile,
        on_change: Callable[[], None],
    ) -> None:
        self.name = blueprint.name
        self.history = history
        self.instance = new_instance(blueprint, self)
        self.other: OtherCopy | None = None
        self.changed = Pulse()
        self._new_instance = new_instance
        self.leaving = False  # it was removed from the config, or the daemon is stopping
        self._hooks, self._node_file, self._on_change = hooks, node_file, on_change
        self._spec: tuple[Blueprint, LaunchSpec] | None = None

    # What it is doing

    @property
    def copies(self) -> list[Copy]:
        return [self, self.other] if self.other else [self]

    @property
    def has_new_copy(self) -> bool:
        return bool(self.other and self.other.role == "new" and self.other.wanted)

    @property
    def running_launches(self) -> list[int]:
        return [copy.launch.record.number for copy in self.copies if copy.launch]

    @property
    def shown_launch(self) -> int:
        """The one that serves, though a later one may have been tried beside it."""
        return self.launch.record.number if self.launch else self.last_launch

    @property
    def has_group(self) -> bool:
        return any(copy.launch for copy in self.copies)

    @property
    def spec(self) -> LaunchSpec:
        """That of `current`."""
        if self.launch:
            return self.launch.spec
        if self._spec is None or self._spec[0] is not self.blueprint:
            self._spec = self.blueprint, self.blueprint.spec()
        return self._spec[1]

    @property
    def next_try(self) -> float | None:
        """When it launches again by itself, after a failure."""
        due = machine.deadline(self.lifecycle, self.blueprint.settings)
        return due if self.phase in machine.AT_REST else None

    @property
    def next_failure_is_first(self) -> bool:
        return self.history.next_failure_is_first

    # Commands

    def begin(self, adopted: Launch | None) -> None:
        """Take up where the last daemon left off, if there was one."""
        saved, now = self.history.saved_lifecycle, time.monotonic()
        if adopted:
            self.history.adopted(adopted.record.number)
            step = resume.with_group(saved, adopted.record, now)
        else:
            settings = self.blueprint.settings
            step = resume.without_group(
                saved,
                stopped=self._stopped,
                autostart=settings.autostart,
                on_demand=settings.on_demand is not None,
                now=now,
            )
        self.instance.begin(step, adopted)

    def start(self, reason: str) -> None:
        self.instance.feed(machine.StartAsked(reason))

    def stop(self, reason: str) -> None:
        for copy in self.copies:
            copy.instance.feed(machine.StopAsked(reason))

    def restart(self, reason: str) -> None:
        self.instance.feed(machine.RestartAsked(reason))

    def replace(self, blueprint: Blueprint, reason: str) -> None:
        self.instance.replace(blueprint, reason)
        if self.leaving:  # removed, and added again while it drains
            self.leaving = False
            if blueprint.settings.autostart:
                self.start(reason)

    def leave(self, reason: str, *, force: bool = False) -> None:
        """Stop, without that being remembered: the next run starts the slot as usual."""
        self.leaving = True
        for copy in self.copies:
            copy.instance.feed(machine.Forced(reason) if force else machine.StopAsked(reason))

    def forget(self) -> None:
        """Remove all that is kept of it but its logs."""
        self.history.forget()
        self.instance.remove_cache()

    # A second copy

    def begin_copy(self, blueprint: Blueprint, adopted: Launch | None = None) -> OtherCopy:
        """In the other lane. It takes no traffic."""
        copy = self.other = OtherCopy(self, self._new_instance(blueprint, self), "new")
        now = time.monotonic()
        if adopted:
            self.history.adopted(adopted.record.number)
            copy.instance.begin(resume.with_group(None, adopted.record, now), adopted)
        else:
            copy.instance.begin(machine.launch(Lifecycle(since=now, wanted=True)), None)
        return copy

    def adopt_old_copy(self, adopted: Launch) -> None:
        self.begin_copy(adopted.record.blueprint, adopted)
        assert self.other
        self.other = OtherCopy(self, self.other.instance, "old")
        self.drop_copy("it is not the version in force")

    def drop_copy(self, reason: str) -> None:
        if self.other:
            self.other.instance.feed(machine.StopAsked(reason))

    def promote(self) -> None:
        """The new copy becomes the active one, and the old one drains."""
        assert self.other
        old, self.instance = self.instance, self.other.instance
        self.other = OtherCopy(self, old, "old")
        self.on_transition(self.instance, old.lifecycle, None)
        self.drop_copy("the new copy has taken over")
        self._forget_stopped_copy()

    def _forget_stopped_copy(self) -> None:
        if self.other and self.other.phase is Phase.STOPPED:
            self.other = None

    # News from its instances

    def is_active(self, instance: Instance) -> bool:
        return instance is self.instance

    def on_launched(self, number: int) -> None:
        self.history.launched(number)

    def on_loaded(self, seconds: float) -> None:
        self.history.loaded(seconds)

    def on_transition(self, instance: Instance, before: Lifecycle, failure: Failure | None) -> None:
        after, settings = instance.lifecycle, self.blueprint.settings
        self._note_sequel()
        if self.is_active(instance):
            self.history.record(before, after, failure, settings, save_lifecycle=not self.leaving)
        elif self.other:
            if failure:
                self.other.note_failure(failure)
            self.history.record_copy(self.other.role, before, after, failure)
            self._forget_stopped_copy()
        self.changed.fire()
        self._on_change()

    def on_ended(self, launch: Launch) -> None:
        if warning := launch.record.stop_warning:
            self.history.warn(warning)

    def on_cleared(self, launch: Launch, reason: str) -> None:
        self._hooks.call("post_stop", launch.record.blueprint, self.history.stop_event(reason))

    def _note_sequel(self) -> None:
        """What the slot does once a stop is over. A retired copy's record says it too: that may
        be the only group which the next daemon finds."""
        stays_down = self._stopped if self.leaving else not self.wanted
        for copy in self.copies:
            if copy.launch and copy.lifecycle.asked:
                copy.launch.note_sequel(stays_down=stays_down, dormant=self.lifecycle.dormant)

    @property
    def _stopped(self) -> bool:
        """By an operator."""
        return self.name in self._node_file.state.stopped
