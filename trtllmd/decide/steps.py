"""The steps that `decide` returns. Each changes the world, so it is never asked for twice."""

import math
from dataclasses import dataclass, field

from trtllmd.allocation.turns import Wait
from trtllmd.decide.world import Work, World
from trtllmd.diagnose.failures import Failure
from trtllmd.plan.blueprint import Blueprint
from trtllmd.slot.copy import Role


@dataclass(frozen=True)
class Prepare:
    """Begin slow work for what the slot's goal aims at. It comes back as a fact."""

    slot: str
    work: Work


@dataclass(frozen=True)
class Retarget:
    """Give the slot's goal other GPUs or ports to aim at."""

    blueprint: Blueprint


@dataclass(frozen=True)
class StartBeside:
    blueprint: Blueprint
    role: Role
    borrows_gpus: bool = False  # It loads on the active copy's GPUs, while that one sleeps.


@dataclass(frozen=True)
class Replace:
    """Put the aim of these slots in force, in place. That adds, restarts or removes each."""

    slots: tuple[str, ...]
    heirs: tuple[str, ...] = ()  # These take over a front, and go on trial even with no restart.


@dataclass(frozen=True)
class Promote:
    slot: str
    lane: int
    keeps_old: bool = False  # The copy that it replaces becomes the standby.


@dataclass(frozen=True)
class Retire:
    """Stop a copy that is not, or is no longer, the active one."""

    slot: str
    lane: int
    reason: str


@dataclass(frozen=True)
class CallOff:
    """Stop a further copy because of its GPUs or ports, without blaming its version."""

    slot: str
    lane: int
    reason: str
    try_elsewhere: bool


@dataclass(frozen=True)
class Restart:
    slot: str
    reason: str


@dataclass(frozen=True)
class Forget:
    """Drop a slot that was removed, and has nothing left running."""

    slot: str


@dataclass(frozen=True)
class Sleep:
    slot: str
    reason: str
    keeps_group: bool = False
    wakes_again: bool = False  # It has lost only its place, and asks for another.


@dataclass(frozen=True)
class Wake:
    blueprint: Blueprint  # It names the GPUs on which the slot wakes.
    is_test: bool = False  # No one has asked for it, but its version is untested.


@dataclass(frozen=True)
class Suspend:
    """Put one copy of an always-on slot to sleep, so that another can have their GPUs."""

    slot: str
    lane: int
    reason: str
    begins_attempt: bool = False  # A standby is to load meanwhile.


@dataclass(frozen=True)
class Resume:
    """Wake the active copy of an always-on slot."""

    slot: str


@dataclass(frozen=True)
class GiveUpStandby:
    slot: str
    reason: str


@dataclass(frozen=True)
class Setback:
    """Says why a slot did not get to its aim."""

    slot: str
    reason: str
    failure: Failure | None = None
    # It is False if the host, an operator or another slot is at fault.
    blames_version: bool = False
    is_refusal: bool = False  # The config asks for something that can't be had.


@dataclass(frozen=True)
class GoBack:
    sets: tuple[str, ...]
    setback: Setback


@dataclass(frozen=True)
class Excuse:
    """Stop waiting for a slot that failed, and has nothing better to go back to."""

    setback: Setback


@dataclass(frozen=True)
class GiveUpDrain:
    """Leave the servers on a slot's cordoned cards, as its copy on other GPUs did not come up."""

    setback: Setback


@dataclass(frozen=True)
class Finish:
    sets: tuple[str, ...]
    setback: Setback | None = None  # The way back has failed, so all stays as it is.


Step = (
    Prepare
    | Retarget
    | StartBeside
    | Replace
    | Promote
    | Retire
    | CallOff
    | Restart
    | Forget
    | Sleep
    | Wake
    | Suspend
    | Resume
    | GiveUpStandby
    | GiveUpDrain
    | GoBack
    | Excuse
    | Finish
)


@dataclass
class Decision:
    """Holds the steps to take now. Its other fields are valid only if there are no steps."""

    steps: list[Step] = field(default_factory=list)
    closed: set[str] = field(default_factory=set)  # These get no new request, and then sleep.
    # Something waits for the GPUs of these copies, by slot and lane, so silent clients are cut off.
    awaited: set[tuple[str, int]] = field(default_factory=set)
    waits: dict[str, Wait] = field(default_factory=dict)  # A request for each of these waits.
    no_standby: dict[str, str] = field(default_factory=dict)  # This says why each has no standby.
    due: float = math.inf  # At this time, `decide` must be asked again even if nothing has changed.
    # Copies must finish their requests by these moments, which a pause of the daemon puts off.
    deadlines: set[float] = field(default_factory=set)

    def has_run_out(self, deadline: float, world: World) -> bool:
        """Works like `has_passed`, but does not count a pause of the daemon or its machine."""
        self.deadlines.add(deadline)
        return self.has_passed(deadline, world.now) and deadline not in world.open_deadlines

    def has_passed(self, moment: float, now: float) -> bool:
        """Says whether that moment has come. If not, it makes the next decision due by then."""
        if moment > now:
            self.due = min(self.due, moment)
        return moment <= now
