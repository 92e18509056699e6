"""Waits until a launch's own server answers."""

import asyncio
import time
from collections.abc import Callable

from trtllmd.diagnose.failures import Failure, wrong_route
from trtllmd.plan.blueprint import Blueprint
from trtllmd.slot.health.client import ServerClient
from trtllmd.slot.health.verdict import Verdict, judge_liveness
from trtllmd.slot.launch import Launch

# Ranks that hide their environment, or run in another daemon's container, are never found.
_RANK_TIMEOUT = 5.0
_READY_TIMEOUT = 25.0  # SGLang's health route may generate for 20 s


async def await_ready(
    launch: Launch,
    client: ServerClient,
    former_route: Callable[[Blueprint], str | None],
    explain: Callable[[str], None],
) -> bool | Failure:
    """Returns whether the group became ready, or why it never will.

    `explain` is told of anything odd on the way. A server that is up by the `former_route` of its
    last good version, and then still lacks the new route, is not waited for.
    """
    if not await launch.group.started():
        return False
    answered_route = None
    while True:
        loading = time.monotonic() - launch.record.started
        await launch.find_ranks()
        probes = launch.spec.probes
        if probes.ready_path is None:
            if launch.ranks_known or loading > _RANK_TIMEOUT:
                return launch.group.running
        else:
            health = launch.record.blueprint.settings.health
            timeout = health.timeout if health.timeout_is_set else _READY_TIMEOUT
            reply = await client.ask(probes.ready_path, timeout)
            if reply.ok:
                # An orphan or a neighbour on our port answers 200 just as well as our server would.
                stranger = await launch.group.stranger_on(probes.port)
                if stranger is None:
                    await launch.find_ranks()
                    return launch.group.running
                explain(f"port {probes.port} answers, but it is held by {stranger}")
            elif reply.status in (401, 403):
                explain(
                    f"{probes.ready_path} answers {reply.status}; give its key in health.headers"
                )
            elif judge_liveness(reply, trusted=True) is Verdict.REJECTED:
                if answered_route:
                    return wrong_route(probes.ready_path, reply.status, answered_route)
                explain(f"{probes.ready_path} answers {reply.status}; is health.path right?")
                answered_route = await _if_it_answers(
                    launch, client, former_route(launch.record.blueprint)
                )
            elif reply.status is not None:
                explain(f"it is loading: {probes.ready_path} answers {reply.status}")
        # This notices the end of a short load soon, and costs little during a long one.
        await asyncio.sleep(min(max(loading / 100, 0.025), 0.5))


async def _if_it_answers(launch: Launch, client: ServerClient, path: str | None) -> str | None:
    """Returns the path if the launch's own server says there that it is ready."""
    is_up = path and (await client.ask(path, _READY_TIMEOUT)).ok
    return path if is_up and not await launch.group.stranger_on(launch.spec.probes.port) else None
