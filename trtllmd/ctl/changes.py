"""The commands that change something, and wait for the result."""

from __future__ import annotations

import time
from argparse import Namespace
from contextlib import suppress
from typing import TYPE_CHECKING

from trtllmd.common.terminal import show
from trtllmd.common.text import printable
from trtllmd.ctl.client import TIMEOUT, Client, Json, target
from trtllmd.ctl.errors import DONE, FAILED, CommandError
from trtllmd.ctl.explain import advice_for, other_evidence, telling_line
from trtllmd.ctl.output import quoted, show_json, wrap
from trtllmd.ctl.progress import post_with_progress

if TYPE_CHECKING:
    from trtllmd.api.answers import DaemonJson, FailureJson, PullJson, ReloadJson, ResultJson

# This bounds a command that waits for no server, but may read a slow mount or start a daemon.
_LONG_TIMEOUT = 120.0
_POLL = 0.05
_HELD_OUT = "The version that was undone is held out until you change what it launches, or run"
_WOULD = {"added": "add", "removed": "remove", "restarted": "restart", "updated": "update"}


def act(client: Client, args: Namespace) -> int:
    """Runs start, stop, restart, sleep, wake or standby."""
    body = {"slots": args.slots, "all": args.all, "wait": not args.no_wait}
    timeout = _LONG_TIMEOUT if args.no_wait else None
    answer = post_with_progress(client, f"/v1/{args.command}", body, args.slots, timeout)
    return _finish(client, args, answer, [])


def wait(client: Client, args: Namespace) -> int:
    # It often comes right after `trtllmd run &`.
    client.await_listener(TIMEOUT if args.timeout is None else min(args.timeout, TIMEOUT))
    body = {"slots": args.slots, "all": args.all, "timeout": args.timeout}
    # A socket's timeout overflows at some point; the daemon's own clock is the one that counts.
    timeout = None if args.timeout is None else min(args.timeout, 1e6) + TIMEOUT
    return _finish(
        client, args, post_with_progress(client, "/v1/wait", body, args.slots, timeout), []
    )


def reload(client: Client, args: Namespace) -> int:
    body = {"dry_run": args.dry_run, "wait": not args.no_wait}
    timeout = _LONG_TIMEOUT if args.no_wait or args.dry_run else None
    answer = post_with_progress(client, "/v1/reload", body, [], timeout)
    return _finish(client, args, answer, _changes(answer, has_waited=not args.no_wait))


def rollout(client: Client, args: Namespace) -> int:
    # Until `upgrade` has run, the daemon may be one that refuses a field that it does not know.
    flags = {key: True for key in ("force", "abort", "dry_run") if getattr(args, key)}
    body = {"name": args.name, **flags}
    answer = post_with_progress(client, "/v1/rollout", body, [args.name])
    return _finish(client, args, answer, _changes(answer))


def rollback(client: Client, args: Namespace) -> int:
    body = {"name": args.name, "to": args.to, "dry_run": args.dry_run}
    answer = post_with_progress(client, "/v1/rollback", body, [args.name])
    lines = _changes(answer)
    if answer["ok"] and not args.dry_run:
        lines += wrap(f"{_HELD_OUT} `trtllmctl rollout {args.name}`.", "")
    return _finish(client, args, answer, lines)


def pull(client: Client, args: Namespace) -> int:
    answer: PullJson = post_with_progress(client, "/v1/pull", {"slots": args.slots}, [])
    lines = [] if answer["pulls"] else ["Nothing to pull: there is no image, and no hub model."]
    for one in answer["pulls"]:
        model = f"{one['model']} at commit {one['revision'][:12]}" if one["revision"] else None
        had = " and ".join(filter(None, (one["image"], model or one["model"])))
        lines += wrap(f"{one['name']}: {one['error'] or f'this host has {had}'}", "", "  ")
    return _finish(client, args, dict(answer), lines)


def cordon(client: Client, args: Namespace) -> int:
    body = {"gpu": args.gpu, "drain": args.drain, "reason": args.reason}
    answer = post_with_progress(client, "/v1/cordon", body, [])
    return _finish(client, args, answer, wrap(answer["message"], "", "  "))


def uncordon(client: Client, args: Namespace) -> int:
    answer = post_with_progress(client, "/v1/uncordon", {"gpu": args.gpu}, [])
    return _finish(client, args, answer, wrap(answer["message"], "", "  "))


def upgrade(client: Client, args: Namespace) -> int:
    answer = client.post("/v1/upgrade", {}, timeout=_LONG_TIMEOUT, idle=None)
    daemon = _successor(client, answer["pid"])
    answer |= {"to": daemon["version"], "new_pid": daemon["pid"]}
    text = f"The daemon now runs {answer['to']} as pid {daemon['pid']} (it was {answer['from']})."
    return _finish(client, args, answer, wrap(text, ""))


def _successor(client: Client, old_pid: int) -> DaemonJson:
    deadline = time.monotonic() + _LONG_TIMEOUT
    while time.monotonic() < deadline:
        with suppress(CommandError):
            daemon: DaemonJson = client.get("/v1/status")["daemon"]
            if daemon["pid"] != old_pid:
                return daemon
        time.sleep(_POLL)
    raise CommandError(
        FAILED, "no new daemon came up; servers run on without it. See `journalctl -u trtllmd`."
    )


def _finish(client: Client, args: Namespace, answer: Json, lines: list[str]) -> int:
    if args.json:
        show_json(answer)
    else:
        error = answer.get("error") or ""
        for result in answer.get("results") or ():
            lines += _result(client, result, rolled_back=bool(error))
        show([*lines, *wrap(error, "error: ")])
    return DONE if answer["ok"] else FAILED


def _changes(answer: ReloadJson, *, has_waited: bool = True) -> list[str]:
    # The past tense is used only if it all came true, as a failed rollout leaves the rest undone.
    done = has_waited and answer["ok"] and not answer["dry_run"]
    verbs = {kind: kind if done else f"to {verb}" for kind, verb in _WOULD.items()}
    of_node = [key for key in answer["node"] if key != "gateway"]
    texts = [f"[node] changed: {', '.join(of_node)}"] if of_node else []
    texts += ["[gateway] changed"] if "gateway" in answer["node"] else []
    untouched = []
    for change in answer["changes"]:
        if change["kind"] == "untouched" and change["effect"]:
            texts.append(f"{change['slot']}: {change['effect']}")
        elif change["kind"] == "untouched":
            untouched.append(change["slot"])
        else:
            keys = f" ({', '.join(change['keys'])})" if change["keys"] else ""
            effect = f": {change['effect']}" if change["effect"] else ""
            texts.append(f"{change['slot']}: {verbs[change['kind']]}{keys}{effect}")
    if texts and untouched:
        texts.append(f"untouched: {', '.join(untouched)}")
    texts = [*(texts or ["Nothing to change."]), *answer["notes"]]
    if answer["dry_run"]:
        texts.append("This was a dry run: nothing was applied.")
    return [line for text in texts for line in wrap(text, "", "  ")]


def _result(client: Client, result: ResultJson, *, rolled_back: bool) -> list[str]:
    name, failure = result["name"], None if result["ok"] else result["failure"]
    reason = result["reason"] or ""
    # After a rollback, the state in which the start ended is no longer the slot's.
    state = "did not come up" if rolled_back and not result["ok"] else result["state"]
    lines = wrap(f"{name}: {state}", "")
    if not result["ok"] or result["state"] not in ("ready", "stopped", "sleeping"):
        lines += wrap(reason)
    lines += wrap(result.get("warning") or "", "  warning: ")
    if failure:
        if failure["cause"] not in reason:
            lines += wrap(failure["cause"], "  Cause: ")
        lines += telling_line(failure)
        lines += [line for text in other_evidence(failure) for line in quoted(text, 4)]
        lines += wrap(_advice(client, name, failure), "  Advice: ")
    more = result.get("log") or f"trtllmctl explain {name}"
    return lines if result["ok"] else [*lines, printable(f"  More: {more}")]


def _advice(client: Client, name: str, failure: FailureJson) -> str:
    """Returns the failure's advice, adjusted if the slot has been launched again since."""
    with suppress(CommandError):
        for slot in client.get(target("/v1/status", slot=name))["slots"]:
            return advice_for(failure, slot)
    return failure["advice"] or ""
