"""`explain`: what happened to a slot and what to do next, on one screen."""

import time
from argparse import Namespace

from trtllmd.cli.ctl.client import Client, Json, quote
from trtllmd.cli.ctl.errors import DONE
from trtllmd.cli.ctl.output import WIDTH, clock, quoted, show, show_json, wrap
from trtllmd.cli.ctl.status import remarks, situation
from trtllmd.common.text import plural, printable
from trtllmd.common.units import format_duration

_HEIGHT = 23  # and the prompt
_PHASES = {"load": "while loading", "serving": "while serving"}
_MOST_EVENTS = 6


def run(client: Client, args: Namespace) -> int:
    answer = client.get(f"/v1/slots/{quote(args.slot)}/explain")
    if args.json:
        show_json(answer)
    else:
        show(render(answer, time.time()))
    return DONE


def render(answer: Json, now: float) -> list[str]:
    slot = answer["slot"]
    failure = slot["last_failure"] or next(iter(answer["failures"]), None)
    state = f"{slot['name']}: {slot['state']} for {_age(slot['since'], now)}"
    head = wrap(f"{state}, {plural(slot['restarts'], 'restart')}", "", most=2)
    head += wrap(situation(slot), most=2)
    notable = [wrap(remark, hang="    ", most=2) for remark in remarks(slot)]
    notable += [_notice(notice, now) for notice in answer["notices"]]
    what = _what_happened(failure, now) if failure else []
    steps = _next_steps(answer, failure)
    if not (what or notable or steps) and slot["state"] == "ready":
        head.append("  Nothing to report.")
    log = [printable(f"Log: {answer['log']}")] if answer["log"] else []

    # Sections get the rows that are left, in order of need.
    room = _HEIGHT - len(head) - len(what) - len(steps)
    room -= sum(1 + len(line) // WIDTH for line in log)  # left whole, to be copied
    evidence = failure["evidence"] if failure else []
    notes = _fit(notable, room - min(len(evidence), 3))
    room -= len(notes)
    events = sorted(answer["events"], key=lambda event: event["seq"])[-_MOST_EVENTS:]
    quotes = _evidence(evidence, max(room - min(len(events) + 1, 4), min(room, 3)))
    return [*head, *notes, *what, *quotes, *steps, *_history(events, room - len(quotes)), *log]


def _age(then: float, now: float) -> str:
    return format_duration(max(0.0, now - then))


def _what_happened(failure: Json, now: float) -> list[str]:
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
        *wrap(f"Last failure: {failure['cause']}", "", "  ", most=2),
        *wrap(", ".join(facts), most=1),
    ]


def _next_steps(answer: Json, failure: Json | None) -> list[str]:
    lines = wrap(failure["action"] or "", "Action: ", most=2) if failure else []
    present, past = answer["advice"] or "", failure["advice"] or "" if failure else ""
    lines += wrap("" if past in present else past, "Advice: ", most=3)
    return lines + wrap(present, "Next:   ", most=3)


def _notice(notice: Json, now: float) -> list[str]:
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
    first, last = room // 2, len(lines) - (room - 1) // 2
    return [*lines[:first], f"  ({last - first} more with --json)", *lines[last:]][:room]


def _history(events: list[Json], room: int) -> list[str]:
    if room < 2 or not events:
        return []
    texts = [f"{clock(event['time'])[5:]} {event['message']}" for event in events[1 - room :]]
    return ["History:", *(line for text in texts for line in wrap(text, most=1))]
