"""Tries an edit of a probe or of `start_timeout` on the server that is to take it in place.

No trial shows such a mistake, as the edit restarts nothing. The next start would, or the gateway's
clients, which get the probes' headers.
"""

from trtllmd.common.errors import Problem
from trtllmd.common.text import printable
from trtllmd.common.units import format_duration
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import compare, is_same_version
from trtllmd.plan.probe_terms import may_fail_start
from trtllmd.slot.health.client import ServerClient
from trtllmd.slot.health.verdict import Verdict, judge_liveness
from trtllmd.slot.launch import Launch
from trtllmd.slot.machine import Phase
from trtllmd.slot.slot import Slot
from trtllmd.slot.stand_in import list_path

_TIMEOUT = 2.0
_DENIED = (401, 403)


async def failing_edit(slot: Slot, new: Blueprint) -> Problem | None:
    launch, health, old = slot.launch, slot.health, slot.current
    if not (launch and launch.record.ready and may_fail_start(old.settings, new.settings)):
        return None
    if compare(old, new).kind == "restarted" and not is_same_version(old, new):
        return None  # A new version is put on trial.
    load = launch.record.ready - launch.record.started
    if new.settings.start_timeout < load <= old.settings.start_timeout:
        message = f"{slot.name} took {format_duration(load)} to load, so its next start would fail."
        return Problem(f"{message} Allow more.", key="start_timeout", slot=slot.name)
    if health is None or slot.phase not in (Phase.READY, Phase.SUSPENDED):
        return None
    new, client = new.in_place_of(old), health.client
    if slot.phase is Phase.SUSPENDED:  # A health route may generate, which a sleeper can't.
        return await _wrong_headers(launch, client, new, None)
    problem = await _wrong_headers(launch, client, new, launch.spec.probes.ready_path)
    return problem or await _wrong_path(launch, client, new)


async def _wrong_headers(
    launch: Launch, client: ServerClient, new: Blueprint, route: str | None
) -> Problem | None:
    """Finds new headers that the server turns away, where it takes the present ones."""
    headers = new.settings.health.headers
    if headers == launch.record.blueprint.settings.health.headers:
        return None
    # A health route often needs no key, while the list of models does.
    listing = list_path(launch.spec) if new.settings.gateway_names else None
    for path in filter(None, (route, listing)):
        reply = await client.try_with(headers, path, _TIMEOUT)
        if reply.status in _DENIED and (await client.ask(path, _TIMEOUT)).ok:
            message = f"with these, {new.name} answers {reply.status} to {printable(path)}. "
            message += "Correct them; a variable is written {env.NAME}."
            return Problem(message, key="health.headers", slot=new.name)
    return None


async def _wrong_path(launch: Launch, client: ServerClient, new: Blueprint) -> Problem | None:
    path = new.spec().probes.ready_path
    if not path or path == launch.spec.probes.ready_path:
        return None
    reply = await client.try_with(new.settings.health.headers, path, _TIMEOUT)
    if judge_liveness(reply, trusted=True) is not Verdict.REJECTED:
        return None
    message = f"{new.name} answers {reply.status} to {printable(path)}, so its next start would "
    return Problem(f"{message}fail. Correct it.", key="health.path", slot=new.name)
