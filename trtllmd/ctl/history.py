"""`history`: the last versions of a slot or replica set that served."""

from __future__ import annotations

import pwd
from argparse import Namespace
from contextlib import suppress
from typing import TYPE_CHECKING

from trtllmd.common.terminal import show
from trtllmd.ctl.client import Client, quote
from trtllmd.ctl.errors import DONE
from trtllmd.ctl.output import clock, show_json, table, wrap

if TYPE_CHECKING:
    from trtllmd.api.answers import HistoryJson


def run(client: Client, args: Namespace) -> int:
    answer = client.get(f"/v1/slots/{quote(args.name)}/history")
    if args.json:
        show_json(answer)
    else:
        show(render(answer))
    return DONE


def render(answer: HistoryJson) -> list[str]:
    if not (versions := answer["versions"]):
        return wrap(f"No version of {answer['name']} has served yet.", "")
    rows = [
        (
            f"{one['number']}" + (" (running)" if one["running"] else ""),
            clock(one["time"]),
            one["how"],
            None if one["uid"] is None else _user(one["uid"]),
        )
        for one in versions
    ]
    title, *body = table([("VERSION", "SINCE", "BROUGHT BY", "USER"), *rows])
    lines = [title]
    for one, row in zip(versions, body, strict=True):
        details = {
            "changed": ", ".join(one["keys"]),
            "model": one["model_path"],
            "image": one["image"] and f"{one['image']} ({(one['image_id'] or '')[:19]})",
        }
        lines += [
            row,
            *(line for k, text in details.items() for line in wrap(text or "", f"  {k}: ")),
        ]
    return lines


def _user(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"uid {uid}"
