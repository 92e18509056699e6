"""The lifecycle of a copy, as a pure function: (state, input, now) -> (state, action).

The rules:
- What the operator wants (`wanted`) is kept apart from what is (`phase`).
- A group exists from `Launched` to `Cleared`. Only `Cleared` leaves the phases that have one, so
  a copy never has two.
- An end that was asked for is no failure. Nor is an unmet precondition.
- A group that was stable restarts at once. Otherwise the backoff doubles, and `max_failures` in
  a row, or one hopeless cause, hold the slot in FAILED. Unless the cause was hopeless, it then
  gets further tries, at waits that double up to `retry_after`.
- An on-demand slot that is `dormant` rests in SLEEPING where another would launch. Or it keeps
  its group, SUSPENDED; such a group has no request to finish, so any end of it is a kill.
- A slot that is always on is SUSPENDED only while another of its copies has its GPUs. It is never
  `dormant`, so a crash there restarts it, and a sleep that fails is undone.
- Time in which the machine was paused counts against no timeout.
- An input that `TABLE` does not list for a phase changes nothing.
- An action replaces the previous action.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from trtllmd.common.units import format_duration
from trtllmd.config.settings import SlotSettings
from trtllmd.diagnose.failures import start_timed_out


class Phase(Enum):
    STOPPED = auto()
    CHECKING = auto()
    WAITING = auto()
    LOADING = auto()
    READY = auto()
    UNHEALTHY = auto()
    DRAINING = auto()
    KILLING = auto()
    STUCK = auto()
    BACKOFF = auto()
    FAILED = auto()
    SLEEPING = auto()
    SUSPENDING = auto()
    SUSPENDED = auto()
    WAKING = auto()

    @property
    def state(self) -> str:
        """Returns the name that users see."""
        return _SHOWN_AS.get(self, self.name.lower())


_SHOWN_AS = {
    Phase.CHECKING: "starting",
    Phase.LOADING: "starting",
    Phase.DRAINING: "stopping",
    Phase.KILLING: "stopping",
    Phase.STUCK: "waiting",
    Phase.SUSPENDING: "stopping",
    Phase.SUSPENDED: "sleeping",
    Phase.WAKING: "starting",
}
STATES = tuple(dict.fromkeys(phase.state for phase in Phase))
SERVING = (Phase.READY, Phase.UNHEALTHY)
RUNNING = (Phase.LOADING, *SERVING)
ENDING = (Phase.DRAINING, Phase.KILLING, Phase.STUCK)
AT_REST = (Phase.STOPPED, Phase.BACKOFF, Phase.FAILED)
PREPARING = (Phase.CHECKING, Phase.WAITING)
ASLEEP = (Phase.SLEEPING, Phase.SUSPENDED)
CHECKPOINTED = (Phase.SUSPENDING, Phase.SUSPENDED, Phase.WAKING)  # Its group can't answer.
ALIVE = (*RUNNING, *CHECKPOINTED)  # It has a group that is not ending.
# In these phases, a copy changes how much memory is free on its GPUs.
CHANGES_MEMORY = (Phase.DRAINING, Phase.KILLING, Phase.SUSPENDING, Phase.WAKING)
# An obstacle on the host that lasts this long is reported, and fails a version that is on trial.
OBSTACLE_TIMEOUT = 5.0
TIMED = (Phase.LOADING, Phase.DRAINING)  # In these phases, the deadline kills the group.


class Action(Enum):
    REST = auto()
    LAUNCH = auto()  # Wait for the preconditions, and then start a group.
    AWAIT_READY = auto()
    WATCH = auto()
    DRAIN = auto()
    KILL = auto()
    KILL_WITH_EVIDENCE = auto()
    SUSPEND = auto()
    WATCH_ASLEEP = auto()
    RESUME = auto()


class Retry(Enum):
    BOUNDED = auto()
    NEVER = auto()
    FREE = auto()  # A precondition now holds the slot back, so no failure is used up.


class WaitsFor(Enum):
    TURN = auto()  # It waits for other slots, which get out of the way by themselves.
    TIME = auto()  # It waits for something that passes within a minute or two.
    HOST = auto()  # It waits for something that may need an operator.


@dataclass(frozen=True)
class Lifecycle:
    phase: Phase = Phase.STOPPED
    reason: str = "it has not been started"
    since: float = 0.0
    wanted: bool = False
    failures: int = 0
    # This is the reason of a command that came while the present group ran or was ending.
    asked: str | None = None
    finished: bool = False  # It is STOPPED because its command exited cleanly.
    delay: float = 0.0  # It waits so long in BACKOFF, and before the first signal in DRAINING.
    waits_for: WaitsFor = WaitsFor.HOST  # This applies only in WAITING.
    gave_up: bool = False  # It is FAILED by `max_failures`, of a cause that may pass.
    dormant: bool = False  # It is to hold no GPU until it is woken.
    paused: float = 0.0  # So much of the time in this phase does not count.

    @property
    def is_awake(self) -> bool:
        """Says whether it runs or is on its way up.

        An on-demand slot stays awake through a crash.
        """
        return self.wanted and not self.dormant and self.phase is not Phase.FAILED

    @property
    def is_stopped(self) -> bool:
        """Says whether it has been told to stop, as opposed to having exited by itself."""
        return not (self.wanted or self.finished)

    @property
    def needs_operator(self) -> bool:
        """Says whether it waits for something that may not pass by itself."""
        waits_for_host = self.phase is Phase.WAITING and self.waits_for is WaitsFor.HOST
        return waits_for_host or self.phase is Phase.STUCK

    @property
    def awaits_turn(self) -> bool:
        return self.phase is Phase.WAITING and self.waits_for is WaitsFor.TURN


@dataclass(frozen=True)
class Input:
    reason: str = ""


class StartAsked(Input):
    """A start was asked for. It changes nothing for a slot that is on its way up."""


class StopAsked(Input):
    """An operator, a reload or the daemon's shutdown has asked for a stop."""


class RestartAsked(Input):
    """An operator, a reload or a cordon has asked for a restart."""


class Forced(Input):
    """A stop without a drain was asked for."""


class SleepAsked(Input):
    """The copy is to sleep, and its group is to be stopped."""


class SuspendAsked(Input):
    """The copy is to sleep, and its group is to be kept, off the GPU."""


class Suspended(Input):
    """The group has left its GPU."""


class SleepFailed(Input):
    """What was done towards a sleep is to be undone."""


class WakeAsked(Input):
    """The copy is to wake, as its GPUs are free for it."""


@dataclass(frozen=True)
class Blocked(Input):
    """A precondition is unmet."""

    waits_for: WaitsFor = WaitsFor.HOST


# No version is to blame for this, and the way back would meet it too.
SHORT = Blocked("the daemon is short of file descriptors or memory", WaitsFor.TIME)


class Launched(Input):
    """A group exists."""


class Answered(Input):
    """The server answers, and no probe is failing."""


class Faltered(Input):
    """A probe failed, though not yet often enough."""


class ProbesChanged(Input):
    """A reload has changed how the running group is probed."""


class Broke(Input):
    """The daemon has found the group beyond recovery."""


class TimedOut(Input):
    """The `deadline` has passed."""


@dataclass(frozen=True)
class Paused(Input):
    """The daemon has not run for a while, and so the server may not have either."""

    seconds: float = 0.0


class Exited(Input):
    """The mpirun or command, or its shim, is dead."""


class Lingered(Input):
    """A process has outlived SIGKILL."""


@dataclass(frozen=True)
class Cleared(Input):
    """The whole group is gone."""

    retry: Retry = Retry.BOUNDED
    clean: bool = False
    well_for: float = 0.0  # It served for so long before its trouble began.
    jitter: float = 0.5  # This is a random number from 0 to 1.


Transition = tuple[Lifecycle, Action | None]
Handler = Callable[[Lifecycle, Any, SlotSettings], Transition]
_CHECKING = "checking its preconditions"
_FIRST_RETRY = 20.0


def step(state: Lifecycle, given: Input, settings: SlotSettings, now: float) -> Transition:
    rule = TABLE.get((state.phase, type(given)))
    if rule is None:
        return state, None
    after, action = rule.handler(state, given, settings)
    is_same = after.phase is state.phase and after.needs_operator == state.needs_operator
    return (after if is_same else replace(after, since=now, paused=0)), action


def deadline(state: Lifecycle, settings: SlotSettings) -> float | None:
    """Returns when `TimedOut` is due. It is derived, so a reload's new timeouts hold at once."""
    allowed = {
        Phase.LOADING: settings.start_timeout,
        Phase.DRAINING: state.delay + settings.stop_timeout,
        Phase.BACKOFF: state.delay,
        Phase.FAILED: wait_for_retry(state, settings) if state.gave_up else None,
    }.get(state.phase)
    return None if allowed is None else state.since + state.paused + allowed


def wait_for_retry(state: Lifecycle, settings: SlotSettings) -> float | None:
    """Returns how long a slot that has given up waits. A cause may be gone within seconds."""
    restart = settings.restart
    if restart.policy == "never" or restart.retry_after is None:
        return None
    retries = min(max(state.failures - restart.max_failures, 0), 40)
    return min(restart.retry_after, _FIRST_RETRY * 2.0**retries)


def _go(phase: Phase, action: Action | None = None) -> Handler:
    return lambda state, given, _: (replace(state, phase=phase, reason=given.reason), action)


def launch(state: Lifecycle) -> Transition:
    if state.dormant:
        resting = replace(state, finished=False, gave_up=False)
        return _rest(resting, Phase.SLEEPING, state.asked or "it wakes at the next request")
    fresh = replace(state, phase=Phase.CHECKING, reason=_CHECKING, asked=None, finished=False)
    return replace(fresh, gave_up=False), Action.LAUNCH


def _rest(state: Lifecycle, phase: Phase, reason: str) -> Transition:
    return replace(state, phase=phase, reason=reason, asked=None), Action.REST


def _start(state: Lifecycle, given: Input, settings: SlotSettings) -> Transition:
    return _try_again(replace(state, wanted=True, failures=0), given, settings)


def _wait(state: Lifecycle, given: Blocked, settings: SlotSettings) -> Transition:
    return replace(state, phase=Phase.WAITING, reason=given.reason, waits_for=given.waits_for), None


def _probe_anew(state: Lifecycle, given: Input, settings: SlotSettings) -> Transition:
    return state, Action.AWAIT_READY if state.phase is Phase.LOADING else Action.WATCH


def _discount(state: Lifecycle, given: Paused, settings: SlotSettings) -> Transition:
    return replace(state, paused=state.paused + given.seconds), None


def _try_again(state: Lifecycle, given: Input, settings: SlotSettings) -> Transition:
    has_no_turn = state.dormant or state.phase in (Phase.STOPPED, Phase.FAILED)
    return launch(replace(state, dormant=has_no_turn and settings.on_demand is not None))


def _sleep(state: Lifecycle, given: Input, settings: SlotSettings) -> Transition:
    state = replace(state, dormant=True, asked=given.reason)
    return _drain(state, given, settings) if state.phase in RUNNING else launch(state)


def _suspend(state: Lifecycle, given: Input, settings: SlotSettings) -> Transition:
    state = replace(state, dormant=settings.on_demand is not None)
    return replace(state, phase=Phase.SUSPENDING, reason=given.reason), Action.SUSPEND


def _wake(state: Lifecycle, given: Input, settings: SlotSettings) -> Transition:
    state = replace(state, dormant=False)
    if state.phase is Phase.SLEEPING:
        return launch(state)
    return replace(state, phase=Phase.WAKING, reason=given.reason), Action.RESUME


def _start_cold(state: Lifecycle, given: Input, settings: SlotSettings) -> Transition:
    """Starts a copy anew that died while it woke. The restore is blamed, not the server."""
    reason = "it starts cold, as it died while it woke"
    return replace(state, phase=Phase.KILLING, reason=reason, asked=reason), Action.REST


def _explain(state: Lifecycle, given: Input, settings: SlotSettings) -> Transition:
    return replace(state, reason=given.reason), None


def _stop(state: Lifecycle, given: Input, settings: SlotSettings) -> Transition:
    stopped = replace(state, wanted=False, failures=0, finished=False)
    return _rest(stopped, Phase.STOPPED, given.reason)


def _note_command(state: Lifecycle, given: Input, settings: SlotSettings) -> Transition:
    wanted = not isinstance(given, StopAsked | Forced)
    dormant = state.dormant and settings.on_demand is not None
    # A stop that a start overtakes has given up the slot's turn.
    dormant = dormant or (settings.on_demand is not None and not state.wanted)
    return replace(state, wanted=wanted, failures=0, asked=given.reason, dormant=dormant), None


def _drain(state: Lifecycle, given: Input, settings: SlotSettings) -> Transition:
    delay = settings.drain_delay if state.phase in SERVING else 0.0
    state, _ = _note_command(state, given, settings)
    return replace(state, phase=Phase.DRAINING, reason=given.reason, delay=delay), Action.DRAIN


def _force(state: Lifecycle, given: Input, settings: SlotSettings) -> Transition:
    state, _ = _note_command(state, given, settings)
    return replace(state, phase=Phase.KILLING, reason=given.reason), Action.KILL


def _load_timed_out(state: Lifecycle, given: Input, settings: SlotSettings) -> Transition:
    reason = start_timed_out(settings.start_timeout, state.reason).cause
    return replace(state, phase=Phase.KILLING, reason=reason), Action.KILL_WITH_EVIDENCE


def _drain_timed_out(state: Lifecycle, given: Input, settings: SlotSettings) -> Transition:
    reason = f"it did not stop within stop_timeout ({format_duration(settings.stop_timeout)})"
    return replace(state, phase=Phase.KILLING, reason=reason), Action.KILL


def _after_end(state: Lifecycle, given: Cleared, settings: SlotSettings) -> Transition:
    restart = settings.restart
    if state.asked is not None:
        return launch(state) if state.wanted else _rest(state, Phase.STOPPED, state.asked)
    if state.dormant:  # It has lost only its quick wake.
        return launch(state)
    if given.clean and restart.policy != "always":
        reason = f'it exited with status 0, and restart.policy is "{restart.policy}"'
        return _rest(replace(state, wanted=False, failures=0, finished=True), Phase.STOPPED, reason)
    if restart.policy == "never" or given.retry is Retry.NEVER:
        return _rest(state, Phase.FAILED, given.reason)
    if given.well_for > 0 and given.well_for >= restart.stable_after:
        return launch(replace(state, failures=0))
    if given.retry is Retry.FREE:
        return launch(state)
    state = replace(state, failures=state.failures + 1)
    if state.failures >= restart.max_failures:
        return _rest(replace(state, gave_up=True), Phase.FAILED, given.reason)
    full = min(restart.backoff * 2 ** min(state.failures - 1, 40), restart.backoff_max)
    delay = min(full * (0.9 + 0.2 * given.jitter), restart.backoff_max)
    return _rest(replace(state, delay=delay), Phase.BACKOFF, given.reason)


@dataclass(frozen=True)
class Rule:
    phases: tuple[Phase, ...]
    inputs: tuple[type[Input], ...]
    handler: Handler
    targets: tuple[Phase, ...] = ()  # With none, the phase stays as it is.


def _move(
    phases: tuple[Phase, ...], given: type[Input], to: Phase, action: Action | None = None
) -> Rule:
    return Rule(phases, (given,), _go(to, action), (to,))


_LAUNCHING = (Phase.CHECKING, Phase.SLEEPING)
RULES = (
    Rule(AT_REST, (StartAsked, RestartAsked), _start, _LAUNCHING),
    Rule(PREPARING, (RestartAsked,), _start, (Phase.CHECKING,)),
    Rule((*AT_REST, *PREPARING), (StopAsked, Forced), _stop, (Phase.STOPPED,)),
    Rule((Phase.BACKOFF, Phase.FAILED), (TimedOut,), _try_again, _LAUNCHING),
    Rule(TIMED, (Paused,), _discount),
    Rule(PREPARING, (Blocked,), _wait, (Phase.WAITING,)),
    _move(PREPARING, Launched, Phase.LOADING, Action.AWAIT_READY),
    _move((Phase.LOADING,), Faltered, Phase.LOADING),
    _move((Phase.LOADING,), Answered, Phase.READY, Action.WATCH),
    Rule((Phase.LOADING,), (TimedOut,), _load_timed_out, (Phase.KILLING,)),
    _move(SERVING, Faltered, Phase.UNHEALTHY),
    _move((Phase.UNHEALTHY,), Answered, Phase.READY),
    Rule(RUNNING, (ProbesChanged,), _probe_anew),
    _move(ALIVE, Broke, Phase.KILLING, Action.KILL_WITH_EVIDENCE),
    _move(RUNNING, Exited, Phase.KILLING, Action.REST),
    Rule(RUNNING, (StopAsked, RestartAsked), _drain, (Phase.DRAINING,)),
    Rule((*RUNNING, Phase.DRAINING), (Forced,), _force, (Phase.KILLING,)),
    Rule((Phase.DRAINING,), (TimedOut,), _drain_timed_out, (Phase.KILLING,)),
    Rule(ENDING, (StartAsked, StopAsked, RestartAsked), _note_command),
    Rule((Phase.KILLING, Phase.STUCK), (Forced,), _note_command),
    Rule(RUNNING, (SleepAsked,), _sleep, (Phase.DRAINING,)),
    Rule((*PREPARING, Phase.BACKOFF), (SleepAsked,), _sleep, (Phase.SLEEPING,)),
    Rule(SERVING, (SuspendAsked,), _suspend, (Phase.SUSPENDING,)),
    _move((Phase.SUSPENDING,), Suspended, Phase.SUSPENDED, Action.WATCH_ASLEEP),
    _move((Phase.SUSPENDING,), SleepFailed, Phase.WAKING, Action.RESUME),
    Rule((Phase.SLEEPING,), (WakeAsked,), _wake, (Phase.CHECKING,)),
    Rule((Phase.SUSPENDED,), (WakeAsked,), _wake, (Phase.WAKING,)),
    _move((Phase.WAKING,), Answered, Phase.READY, Action.WATCH),
    Rule((*ASLEEP, Phase.WAKING), (Blocked,), _explain),
    Rule((Phase.SLEEPING,), (RestartAsked,), _start, _LAUNCHING),
    Rule((Phase.SLEEPING,), (StopAsked, Forced), _stop, (Phase.STOPPED,)),
    Rule(CHECKPOINTED, (StopAsked, RestartAsked, Forced), _force, (Phase.KILLING,)),
    _move((Phase.SUSPENDING, Phase.SUSPENDED), Exited, Phase.KILLING, Action.REST),
    Rule((Phase.WAKING,), (Exited,), _start_cold, (Phase.KILLING,)),
    _move(ENDING, Lingered, Phase.STUCK),
    Rule(ENDING, (Cleared,), _after_end, (*_LAUNCHING, *AT_REST)),
)
TABLE = {(phase, given): rule for rule in RULES for phase in rule.phases for given in rule.inputs}
