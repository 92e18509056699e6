"""Notices a dead rank or Python stub, behind a server that still says it is ready."""

import asyncio

from trtllmd.common.tasks import first, in_thread
from trtllmd.process import procfs
from trtllmd.process.group import exited
from trtllmd.supervisor import causes
from trtllmd.supervisor.launch import Launch
from trtllmd.supervisor.records import Failure

# mpirun usually ends the job by itself, and its report says how the rank died.
REPORT_SECONDS = 2.0
_STUB = "triton_python_b"  # the kernel keeps 15 characters of a name
_REAP_SECONDS = 2.0
_LOOK_AGAIN = 60.0  # for the stubs of models that were loaded since


async def first_loss(launch: Launch) -> Failure:
    while True:
        await launch.find_ranks()
        ranks = list(launch.record.ranks.items())
        stubs = [p for p in await in_thread(launch.group.members) if p.name == _STUB]
        watched = [identity for _, identity in ranks] + [(p.pid, p.start) for p in stubs]
        lost = await first(
            asyncio.Future(), *(exited(*one) for one in watched), timeout=_LOOK_AGAIN
        )
        if lost is None:
            continue
        if lost <= len(ranks):
            return causes.rank_gone(ranks[lost - 1][0])
        stub = stubs[lost - 1 - len(ranks)]
        # Triton collects a stub at once when it unloads its model. One that crashed stays a zombie.
        await asyncio.sleep(_REAP_SECONDS)
        if procfs.find(stub.pid, stub.start):
            rank = next((rank for rank, (pid, _) in ranks if pid == stub.parent), None)
            return causes.stub_gone(rank, stub.pid)
