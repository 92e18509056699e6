import asyncio

import pytest

from tests.support.memory_llm import LlmGroup
from trtllmd.gpu import checkpoint
from trtllmd.node.gpus.users import GpuUsers

GIB = 2**30


@pytest.fixture
def driver(sim, monkeypatch):
    """Each server has 30 GiB on its GPU. `fails` names the calls that do."""
    fails = set()

    def move(verb, pids):
        if verb in fails:
            raise checkpoint.CheckpointError(f"no {verb}")
        [group] = (group for group in sim.backend.groups if group.child.pid in pids)
        gpus = group.spec.resources.assignment
        for other in sim.backend.servers():
            is_there = other is not group and not other.is_suspended
            assert not (is_there and gpus.clash(other.spec.resources.assignment))
        group.is_suspended = verb == "take"
        return list(pids)

    def use_of(_, launch):
        return dict.fromkeys(launch.assignment.gpu_ids, 30 * GIB)

    def free():
        return (90 - 30 * sum(group.is_suspended for group in sim.backend.servers())) * GIB

    monkeypatch.setattr(checkpoint, "take", lambda pids, _: move("take", pids))
    monkeypatch.setattr(checkpoint, "restore", lambda pids, _: move("restore", pids))
    monkeypatch.setattr(checkpoint, "undo", lambda pids, _: move("undo", pids))
    monkeypatch.setattr(GpuUsers, "use_of", use_of)
    sim.backend.free_memory = free
    return fails


@pytest.fixture
def faults(sim):
    """Each is a route, and what the next call to it does. No card may ever be over its memory."""
    faults, overs = {}, []

    def check_cards():
        for card in {gpu for group in sim.backend.servers() for gpu in group.gpus}:
            sizes = [group.size for group in sim.backend.servers() if card in group.gpus]
            if sum(sizes) > 80 * GIB:
                overs.append([size / GIB for size in sizes])

    class Sleepy(LlmGroup):
        def __init__(self, spec, *more):
            super().__init__(spec, *more)
            assignment = spec.resources.assignment
            self.gpus, self.awake = assignment.gpu_ids, assignment.memory or 72 * GIB
            if "fills" in self.flags:  # vLLM takes all that is free, from 0.36 on.
                others = (group for group in sim.backend.servers() if group.gpus & self.gpus)
                self.awake = 80 * GIB - sum(group.size for group in others)
            self.size = self.awake
            self._loop.call_soon(check_cards)

        async def answer(self, path, body, headers):
            if (route := path.partition("?")[0]) not in ("/sleep", "/wake_up"):
                return await super().answer(path, body, headers)
            if (fault := faults.pop(route, None)) == "dies":
                self.exit(1)
            if route == "/wake_up":
                self.size, self.is_suspended = self.awake, False
                check_cards()
            await asyncio.sleep(99999 if fault == "hangs" else 0.5)
            self.is_asleep = self.is_suspended = route == "/sleep" and not fault
            self.size = 2 * GIB if self.is_asleep else self.awake
            return (500, "") if fault else (200, "")

    # A process with no resources is the gateway's.
    sim.backend.new_group = lambda spec, *more: (Sleepy if spec.resources else LlmGroup)(
        spec, *more
    )
    yield faults
    assert overs == []
