"""`explain`: what happened to a slot and what to do next, on one screen."""

from __future__ import annotations

import re
import time
from argparse import Namespace
from collections import Counter
from itertools import groupby, zip_longest
from typing import TYPE_CHECKING

from trtllmd.common.terminal import show, width
from trtllmd.common.text import plural, printable, shorten
from trtllmd.common.units import format_duration
from trtllmd.ctl.client import Client, quote
from trtllmd.ctl.errors import DONE
from trtllmd.ctl.output import clock, quoted, show_json, wrap
from trtllmd.ctl.requests import asked, ending
from trtllmd.ctl.status_table import remarks, situation
from trtllmd.ctl.streams import with_caller

if TYPE_CHECKING:
    from trtllmd.api.answers import ExplainJson, FailureJson, NoticeJson, OutageJson, SlotJson

_HEIGHT = 23  # The prompt takes the 24th row.
_PHASES = {"load": "while loading", "serving": "while serving"}
_MAX_EVENTS, _MAX_REQUESTS = 8, 3
_MIN_PATH_WIDTH = 20
_MAX_CAUSE = 300  # The daemon cuts a cause to this length.
# The history leaves these states out, as a failure, a command or the next state implies them.
_IMPLIED = ("starting", "stopping", "backoff", "failed")
_ACTION = re.compile(r"; (?=restarting|not restarting|gave up|an operator)")
_PROCESS, _GPU = re.compile(r"(rank \d+, )?pid \d+"), re.compile(r"(GPU|MIG)\b")


def run(client: Client, args: Namespace) -> int:
    answer = client.get(f"/v1/slots/{quote(args.slot)}/explain")
    if args.json:
        show_json(answer)
    else:
        show(render(answer, time.time()))
    return DONE


def render(answer: ExplainJson, now: float) -> list[str]:
    slot = answer["slot"]
    failure = slot["last_failure"] or next(iter(answer["failures"]), None)
    state = f"{slot['name']}: {slot['state']} for {_age(slot['since'], now)}"
    head = _replicas(answer) + wrap(f"{state}, {plural(slot['restarts'], 'restart')}", "", most=2)
    if not failure or slot["reason"] != failure["cause"]:
        head += wrap(situation(slot), most=5)
    outage = answer["outage"]
    if outage:
        head += wrap(_time_out(outage), most=1)
    notable = [wrap(remark, hang="    ", most=2) for remark in remarks(slot)]
    notable += [_notice(notice, now) for notice in answer["notices"]]
    what = _what_happened("Last", failure, now) if failure else []
    first = _first_failure(slot, outage["first"], failure, now) if outage and failure else []
    steps = _next_steps(answer, failure)
    if not (what or notable or steps) and slot["state"] == "ready":
        head.append("  Nothing to report.")
    source = answer["log"]
    if failure and failure["launch"] != slot["launch"]:  # The file is of another launch by now.
        source = f"trtllmctl logs {slot['name']} --launch {failure['launch']}"
    log = [printable(f"Log: {source}")] if source else []

    # Sections get the rows that are left, in order of need.
    room = _HEIGHT - len(head) - len(what) - len(steps) - len(first)
    room -= sum(1 + len(line) // width() for line in log)  # It is left whole, to be copied.
    evidence = other_evidence(failure) if failure else []
    held = _held(answer, room - min(len(evidence), 3) - min(len(notable), 2))
    room -= len(held)
    notes = _fit(notable, max(room - min(len(evidence), 3), 1 if outage else 0))
    room -= len(notes)
    history = _history(answer, failure["cause"] if failure else None)
    quotes = _evidence(evidence, max(room - min(2 * len(history), 3), min(room, 3), 0))
    room -= len(quotes)
    history = ["History:", *history[1 - room :]] if history and room > 1 else []
    return [*head, *notes, *what, *quotes, *steps, *first, *held, *history, *log]


def telling_line(failure: FailureJson) -> list[str]:
    """Returns the server's own error as lines, unless the cause already holds all of it."""
    error = failure["error"]
    return [] if error.removesuffix(".") in failure["cause"] else wrap(error, "  > ", "  >   ")


def other_evidence(failure: FailureJson) -> list[str]:
    error = failure["error"][:40]
    return [line for line in failure["evidence"] if not (error and error in line)]


def _replicas(answer: ExplainJson) -> list[str]:
    # Until `upgrade` has run, the daemon may send neither these nor the requests.
    states = Counter(answer.get("replicas", {}).values())
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    return (
        wrap(f"Replicas of {answer['slot']['replica_set']}: {counts}", "", most=1) if counts else []
    )


def _held(answer: ExplainJson, room: int) -> list[str]:
    if room < 1 or not (requests := answer.get("requests")):
        return []
    shown = requests[: min(room - 1, _MAX_REQUESTS)]
    title = f"Launch {requests[0]['launch']} had {plural(len(requests), 'request')} at its end"
    more = "" if shown == requests else " (all with --json)"
    lines = [title + more + (":" if shown else "")]
    for one in shown:
        start = printable(f"  {clock(one['time'])[11:]} {one['client']} ")
        end = f": {ending(one)} after {format_duration(one['duration'])}"
        size = max(width() - len(start + end), _MIN_PATH_WIDTH)
        what = shorten(printable(asked(one))[::-1], size)[::-1]  # A path's end tells the most.
        lines.append(shorten((start + what + end).expandtabs(4), width()))
    return lines


def _time_out(outage: OutageJson) -> str:
    time_out, count = format_duration(outage["seconds"]), plural(outage["failures"], "failure")
    verb = "has been" if outage["ongoing"] else "was"
    return f"It {verb} out of service for {time_out}, over {count}."


def _first_failure(slot: SlotJson, first: FailureJson, last: FailureJson, now: float) -> list[str]:
    if first["launch"] == last["launch"]:
        return []
    is_same = (first["cause"], first["error"]) == (last["cause"], last["error"])
    shown: FailureJson = {**first, "cause": "the same", "error": ""} if is_same else first
    command = printable(f"  trtllmctl logs {slot['name']} --launch {first['launch']}")
    return [*_what_happened("First", shown, now)[1:], command]


def _age(then: float, now: float) -> str:
    return format_duration(max(0.0, now - then))


def _what_happened(which: str, failure: FailureJson, now: float) -> list[str]:
    facts = [f"{clock(failure['time'])} ({_age(failure['time'], now)} ago)"]
    facts.append(_PHASES[failure["phase"]])
    if failure["rank"] is not None:
        facts.append(f"rank {failure['rank']}")
    if failure["signal"]:
        facts.append(f"signal {failure['signal']}")
    elif failure["exit_code"] is not None:
        facts.append(f"exit {failure['exit_code']}")
    return [
        "",
        *wrap(f"{which} failure: {failure['cause']}", "", "  ", most=_MAX_CAUSE // width() + 2),
        *wrap(", ".join(facts), most=2),
        *telling_line(failure),
    ]


def _next_steps(answer: ExplainJson, failure: FailureJson | None) -> list[str]:
    lines = wrap(failure["action"] or "", "Action: ", most=2) if failure else []
    present, past = answer["advice"] or "", advice_for(failure, answer["slot"]) if failure else ""
    lines += wrap("" if past in present else past, "Advice: ", most=3)
    return lines + wrap(present, "Next:   ", most=3)


def advice_for(failure: FailureJson, slot: SlotJson) -> str:
    """Returns the failure's advice, with `logs` pointed at the launch that failed."""
    advice, logs = failure["advice"] or "", f"trtllmctl logs {slot['name']}"
    launches_since = slot["launch"] - failure["launch"]
    if launches_since == 0 or logs not in advice:
        return advice
    if launches_since == 1:
        return advice.replace(logs, f"{logs} --previous")
    return advice.replace(logs, f"{logs} --launch {failure['launch']}")


def _notice(notice: NoticeJson, now: float) -> list[str]:
    seen = f"{plural(notice['count'], 'time')}, last {_age(notice['time'], now)} ago"
    what = wrap(f"notice: {notice['text']} ({seen})", hang="    ", most=2)
    return what + wrap(notice["advice"] or "", "    ", most=3)


def _fit(blocks: list[list[str]], room: int) -> list[str]:
    for count in range(len(blocks), -1, -1):
        lines = [line for block in blocks[:count] for line in block]
        if count < len(blocks):
            lines.append(f"  ({len(blocks) - count} more with --json)")
        if len(lines) <= room:
            return lines
    return []


def _evidence(evidence: list[str], room: int) -> list[str]:
    for most in (4, 2, 1):
        lines = [line for text in evidence for line in quoted(text, most)]
        if len(lines) <= room:
            return lines
    # It shows some of each sort. The oddest processes are listed first, and a log's end tells most.
    processes, gpus = (
        [at for at, text in enumerate(evidence) if sort.match(text)] for sort in (_PROCESS, _GPU)
    )
    rest = [at for at in range(len(evidence)) if at not in processes and at not in gpus]
    turns = zip_longest(rest[:1] + rest[:0:-1], processes[::2], processes[1::2], gpus)
    shown = sorted([at for turn in turns for at in turn if at is not None][: max(room - 1, 0)])
    lines = [line for at in shown for line in quoted(evidence[at], 1)]
    return [*lines, f"  ({len(evidence) - len(shown)} more with --json)"][:room]


def _history(answer: ExplainJson, named: str | None) -> list[str]:
    """Returns the latest events and failures as lines, in the order of time.

    Failures of one cause are merged if nothing else came between them.
    """
    happenings = [
        (event["time"], with_caller(event))
        for event in answer["events"]
        if event["kind"] not in ("failure", "hook") and event["state"] not in _IMPLIED
    ]
    # A hook that fails does so at every event, so only its last time is shown.
    hooks = {one["message"]: one["time"] for one in answer["events"] if one["kind"] == "hook"}
    happenings += ((when, message) for message, when in hooks.items())
    happenings += ((one["time"], f"failure: {one['cause']}") for one in answer["failures"])
    # The events reach further back than the failures.
    known = max((one["time"] for one in answer["failures"][-1:]), default=0)
    happenings += (
        (event["time"], f"failure: {_ACTION.split(event['message'])[0]}")
        for event in answer["events"]
        if event["kind"] == "failure" and event["time"] < known
    )
    lines = []
    for text, run in groupby(sorted(happenings), key=lambda happening: happening[1]):
        times = [when for when, _ in run]
        for when in times[:1] if text.startswith("failure: ") else times:
            merged = len(times) > 1 and text.startswith("failure: ")
            count = f" ({len(times)} times, to {clock(times[-1])[11:]})" if merged else ""
            shown = "failure: as above" if text == f"failure: {named}" else text
            line = printable(f"  {clock(when)[5:]} {shown}").expandtabs(4)
            lines.append(shorten(line, width() - len(count)) + count)
    return lines[-_MAX_EVENTS:]
