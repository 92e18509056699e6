"""Waits until a launch's own server answers."""

import asyncio
import time
from collections.abc import Callable

from trtllmd.diagnose.failures import Failure, slow_route, wrong_route
from trtllmd.plan.blueprint import Blueprint
from trtllmd.slot.health.client import ServerClient
from trtllmd.slot.health.http import Reply
from trtllmd.slot.health.verdict import Verdict, judge_liveness
from trtllmd.slot.launch import Launch

# Ranks that hide their environment, or run in another daemon's container, are never found.
_RANK_TIMEOUT = 5.0
_READY_TIMEOUT = 25.0  # SGLang's health route may generate for 20 s


async def await_ready(
    launch: Launch,
    client: ServerClient,
    last_good: Callable[[str], Blueprint | None],
    explain: Callable[[str], None],
    fail: Callable[[Failure], None],
) -> bool:
    """Returns whether the group became ready. `explain` is told of anything odd on the way.

    It fails a server that passes the check of its slot's `last_good` version, and then again
    can't pass its new one.
    """
    if not await launch.group.started():
        return False
    suspicion = None
    while True:
        loading = time.monotonic() - launch.record.started
        await launch.find_ranks()
        probes = launch.spec.probes
        if probes.ready_path is None:
            if launch.ranks_known or loading > _RANK_TIMEOUT:
                return launch.group.running
        else:
            reply = await client.ask(probes.ready_path, _timeout_of(launch.record.blueprint))
            if reply.ok:
                # An orphan or a neighbour on our port answers 200 just as well as our server would.
                stranger = await launch.group.stranger_on(probes.port)
                if stranger is None:
                    await launch.find_ranks()
                    return launch.group.running
                explain(f"port {probes.port} answers, but it is held by {stranger}")
            elif hint := _hint(probes.ready_path, reply):
                explain(hint)
            earlier = suspicion
            suspicion = await _wrong_check(launch, client, last_good(launch.name), reply)
            if earlier and suspicion:
                fail(suspicion)
                return False
        # This notices the end of a short load soon, and costs little during a long one.
        await asyncio.sleep(min(max(loading / 100, 0.025), 0.5))


def _timeout_of(blueprint: Blueprint) -> float:
    health = blueprint.settings.health
    return health.timeout if health.timeout_is_set else _READY_TIMEOUT


def _hint(path: str, reply: Reply) -> str | None:
    if reply.status in (401, 403):
        return f"{path} answers {reply.status}; give its key in health.headers"
    if _is_misdirected(reply):
        return f"{path} answers {reply.status}; is health.path right?"
    if reply.timed_out:
        return f"it is loading, or {path} needs a longer health.timeout"
    return f"it is loading: {path} answers {reply.status}" if reply.status else None


def _is_misdirected(reply: Reply) -> bool:
    return judge_liveness(reply, trusted=True) is Verdict.REJECTED


async def _wrong_check(
    launch: Launch, client: ServerClient, good: Blueprint | None, reply: Reply
) -> Failure | None:
    """Returns a failure if the reply is due to a path or timeout that `good` did not have."""
    if good is None or not (reply.timed_out or _is_misdirected(reply)):
        return None
    path, timeout = launch.spec.probes.ready_path or "", _timeout_of(launch.record.blueprint)
    former, allowed = good.spec().probes.ready_path, _timeout_of(good)
    if reply.timed_out and allowed > timeout:
        again = await client.ask(path, allowed)
        failure = slow_route(path, again.seconds, timeout) if again.seconds > timeout else None
    elif not reply.timed_out and former and former != path:
        again, failure = await client.ask(former, allowed), wrong_route(path, reply.status, former)
    else:
        return None
    is_ours = again.ok and not await launch.group.stranger_on(launch.spec.probes.port)
    return failure if is_ours else None
