"""`logs` and `events`. With --json, one object a line."""

import json
from argparse import Namespace

from trtllmd.cli.ctl.client import Client, Json, quote, target
from trtllmd.cli.ctl.errors import DONE
from trtllmd.cli.ctl.output import clock, show
from trtllmd.common.text import printable


def logs(client: Client, args: Namespace) -> int:
    path = target(
        f"/v1/slots/{quote(args.slot)}/logs",
        lines=args.lines,
        rank=args.rank,
        previous=args.previous,
        follow=args.follow,
    )
    launch = None
    for batch in client.batches(path, follow=args.follow):
        lines = []
        for entry in batch:
            if launch not in (None, entry["launch"]):
                lines.append(f"--- launch {entry['launch']} ---")
            launch = entry["launch"]
            tagged = entry["rank"] is not None and args.rank is None
            lines.append(f"[{entry['rank']}] " * tagged + printable(entry["text"]))
        show(map(json.dumps, batch) if args.json else lines)
    return DONE


def events(client: Client, args: Namespace) -> int:
    path = target("/v1/events", slot=args.slot, limit=args.lines, follow=args.follow)
    for batch in client.batches(path, follow=args.follow):
        show(json.dumps(event) if args.json else _event_line(event) for event in batch)
    return DONE


def _event_line(event: Json) -> str:
    about = f"{event['slot']}: " if event["slot"] else ""
    caller = "" if event["uid"] is None else f" (uid {event['uid']})"
    return printable(
        f"{clock(event['time'])}  {event['kind']:<7}  {about}{event['message']}{caller}"
    )
