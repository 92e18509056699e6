"""What really happened in each change, for the commands that watch it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from trtllmd.common.errors import ConfigError, Problem
from trtllmd.config.load import Config
from trtllmd.decide.proposal import Proposal
from trtllmd.decide.steps import Setback
from trtllmd.node.errors import Refused
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.slots import Slots
from trtllmd.slot.copy import Role
from trtllmd.slot.launch import Launch
from trtllmd.slot.machine import SERVING, Phase
from trtllmd.slot.waits import Result, result

_IS_BACK = "The last good version is back."
_NEVER_STOPPED = "The last good version was never stopped."


@dataclass(frozen=True)
class ReloadReport:
    proposal: Proposal
    results: list[Result] = field(default_factory=list)
    error: str | None = None
    effects: dict[str, str] = field(default_factory=dict)  # These say how each slot was changed.


@dataclass(eq=False)
class Outcome:
    slots: tuple[str, ...]
    launches: dict[str, Launch]  # These ran when the change began.
    has_ended: bool = False
    results: dict[str, Result] = field(default_factory=dict)
    effects: dict[str, str] = field(default_factory=dict)  # These say how each slot was changed.
    error: str | None = None
    aftermath: str = ""  # This says what became of the last good version.
    is_back: bool = False  # The change was given up, and the last good version is in force.
    refusal: Problem | None = None  # It was given up before anything had changed.

    def note_effect(self, slot: str, effect: str) -> None:
        self.effects[slot] = effect

    def note_result(self, found: Result, refusal: Problem | None = None) -> None:
        self.results[found.name], self.refusal = found, self.refusal or refusal

    def end(self, error: str | None, aftermath: str = "", *, is_back: bool = False) -> None:
        self.error, self.aftermath, self.is_back, self.has_ended = error, aftermath, is_back, True


class Outcomes:
    def __init__(self, plan: PlanInForce, slots: Slots) -> None:
        self._plan, self._slots = plan, slots
        self._open: dict[str, Outcome] = {}

    def watch(self, sets: Iterable[str]) -> dict[Outcome, bool]:
        """Returns the outcome of each, and whether going back is what the watcher hopes for."""
        return {self._of(name): self._plan.goals[name].stage == "back" for name in sets}

    async def report(
        self, proposal: Proposal, config: Config | None, watched: dict[Outcome, bool]
    ) -> ReloadReport:
        await self._slots.changed.until(
            lambda: self._slots.closing or all(one.has_ended for one in watched)
        )
        if not all(one.has_ended for one in watched):
            raise Refused("the daemon began to stop before the change was complete.")
        refusals = [one.refusal for one in watched if one.refusal]
        if config and refusals and len(refusals) == len(watched) and not proposal.node_keys:
            raise ConfigError(dict.fromkeys(map(config.locate, refusals)))
        found, effects = dict[str, Result](), dict[str, str]()
        # Sets that went back for one cause may have ended apart, so each error has a list.
        aftermaths: dict[str, list[str]] = {}
        for outcome, wants_back in watched.items():
            if wants_back and outcome.is_back:
                effects |= dict.fromkeys(outcome.slots, "its change has ended, and was undone")
                continue
            found |= outcome.results
            if outcome.error:
                aftermaths.setdefault(outcome.error, []).append(outcome.aftermath)
            else:
                effects |= outcome.effects
        acted = [c.slot for c in proposal.changes if c.kind in ("added", "removed", "restarted")]
        shown = dict.fromkeys([*acted, *(slot for slot, one in found.items() if not one.ok)])
        results = [found[slot] for slot in shown if slot in found]
        told = (one for why, after in aftermaths.items() for one in (why, *_in_short(after)))
        sentences = " ".join(filter(None, told))
        return ReloadReport(proposal, results, sentences or None, effects | proposal.untested)

    def note_effect(self, slot: str, effect: str) -> None:
        self._of(self._plan.set_of[slot]).note_effect(slot, effect)

    def note_setback(self, setback: Setback) -> None:
        name, slot = setback.slot, self._slots.get(setback.slot)
        outcome, state = self._of(self._plan.set_of[name]), slot.phase.state if slot else "stopped"
        aim = self._plan.aim_of(name)
        key = "container.image" if aim and aim.needs_image else "model"
        refusal = Problem(f"{setback.reason}.", key=key, slot=name)
        if name not in outcome.results:
            failed = Result(name, False, state, setback.reason, setback.failure)
            outcome.note_result(failed, refusal if setback.is_refusal else None)

    def interrupt(self, sets: Iterable[str], error: str) -> None:
        for outcome in filter(None, [self._open.pop(name, None) for name in sets]):
            outcome.end(error)
        self._slots.changed.fire()

    def finish(self, sets: Collection[str], setback: Setback | None) -> None:
        """Ends the outcomes of these tied sets together, with one closing sentence for all."""
        before = {launch for name in sets for launch in self._of(name).launches.values()}
        end = _NEVER_STOPPED if before and before <= {*self._slots.launches()} else _IS_BACK
        if not any(any(self._plan.goals[name].good.values()) for name in sets):
            end = ""
        if setback:
            left = "so any replica that works on the new one was left on it"
            end = f"The old version fails too ({setback.reason}), {left}."
        for name in sets:
            outcome, goal = self._open.pop(name), self._plan.goals[name]
            for slot in filter(None, map(self._slots.get, goal.target)):
                is_concerned = slot.wanted or slot.leaving or slot.name in goal.on_trial
                if goal.stage == "forward" and is_concerned:
                    found = result(slot, slot.phase is not Phase.STUCK)
                    if slot.leaving and not slot.launch:  # It may not have been told to stop yet.
                        found = Result(slot.name, True, "stopped", "", None)
                    found = outcome.results.get(slot.name, found)
                    outcome.note_result(replace(found, warning=self._warning(slot.name, outcome)))
            cause = goal.error or (setback and f"the change of {name} was given up")
            outcome.end(f"{cause}." if cause else None, end, is_back=bool(cause and not setback))

    def _of(self, name: str) -> Outcome:
        """Returns the set's open outcome, or makes one, as an earlier daemon may have begun it."""
        if name not in self._open:
            names = tuple(self._plan.goals[name].target)
            slots = filter(None, map(self._slots.get, names))
            self._open[name] = Outcome(names, {s.name: s.launch for s in slots if s.launch})
        return self._open[name]

    def _warning(self, slot: str, outcome: Outcome) -> str | None:
        if any(c.role is Role.OLD and c.phase in SERVING for c in self._slots[slot].copies):
            return "its old server is still finishing requests, and stops when they have ended"
        return outcome.launches[slot].record.stop_warning if slot in outcome.launches else None


def _in_short(aftermaths: list[str]) -> list[str]:
    """Returns each sentence once, and of two that would contradict each other the weaker claim."""
    is_back = _IS_BACK in aftermaths
    return [one for one in dict.fromkeys(aftermaths) if not (is_back and one == _NEVER_STOPPED)]
