"""The daemon runs out of descriptors in a sleep, a wake, a launch or a sweep, in virtual time."""

import asyncio
import errno
import math
import os
import time

import pytest

from tests.support.limits import no_descriptors
from tests.support.memory import MemoryGroup, MemoryProber
from tests.support.memory_llm import llm
from tests.support.scenes import begin, by_hand, on_demand, run, running, served, web
from tests.support.simulation import slot
from trtllmd.common import tasks
from trtllmd.gpu import checkpoint
from trtllmd.node import admission
from trtllmd.slot import disk
from trtllmd.slot.health.http import Reply
from trtllmd.state import disk_folders, files

SECONDS = 90


class Shortage:
    """It begins with the call that `spare` names, and lasts longer than any step may."""

    def __init__(self, sim, monkeypatch):
        self.spare, self.began = math.inf, None
        for owner, name in (
            (checkpoint, "take"),
            (checkpoint, "restore"),
            (sim.backend, "memory"),
            (sim.backend, "resident"),
        ):
            monkeypatch.setattr(owner, name, self._raising(getattr(owner, name)))
        unsent = Reply(0, text="too many open files", our_fault=True)
        monkeypatch.setattr(MemoryProber, "ask", self._giving(unsent, MemoryProber.ask))
        monkeypatch.setattr(MemoryGroup, "members", self._giving([], MemoryGroup.members))

    def _strikes(self):
        self.spare -= 1
        if self.spare < 0 and self.began is None:
            self.began = time.monotonic()
        return self.began is not None and time.monotonic() < self.began + SECONDS

    def _raising(self, call):
        def short(*args):
            if self._strikes():
                raise OSError(errno.EMFILE, "Too many open files")
            return call(*args)

        return short

    def _giving(self, nothing, call):
        async def short(*args, **more):
            return nothing if self._strikes() else await call(*args, **more)

        return short


@pytest.mark.parametrize("way", ["server", "checkpoint"])
def test_a_shortage_at_any_step_costs_no_sleeper(sim, request, monkeypatch, way):
    if way == "server":
        request.getfixturevalue("faults")
        slots = {"a": llm("vllm", "--page=vllm", front=9000, on_demand={"sleep": way})}
    else:
        request.getfixturevalue("driver")
        slots = on_demand("a", sleep=way)
    shortage = Shortage(sim, monkeypatch)
    begin(sim, slots, 1)
    sim.patience = 2 * SECONDS
    served(sim, "a")
    server = sim.group("a")
    for spare in range(100):
        shortage.spare, shortage.began = spare, None
        by_hand(sim, "a", False)
        assert server.running and server.is_suspended, spare
        by_hand(sim, "a", True)
        assert (sim.groups("a"), sim.state("a"), server.is_suspended) == ([server], "ready", False)
        if shortage.began is None:
            break
    assert 3 < spare < 99
    assert sim.shown("a")["warnings"] == []


@pytest.mark.usefixtures("driver")
def test_no_sleeper_wakes_while_a_shortage_keeps_that_from_the_next_daemon(sim, monkeypatch):
    def save(*args, usual=files.save, **options):
        if sim.now < until:
            raise OSError(errno.EMFILE, "Too many open files")
        usual(*args, **options)

    begin(sim, on_demand("a", sleep="checkpoint"), 1)
    served(sim, "a")
    by_hand(sim, "a", False)
    server, until = sim.group("a"), sim.now + SECONDS
    monkeypatch.setattr(files, "save", save)
    sim.proxy.request("a")
    sim.sleep(10)
    assert server.is_suspended
    sim.until(lambda: sim.proxy.routes["a"].servers)
    assert (sim.groups("a"), server.is_suspended) == ([server], False)


def test_a_helper_that_could_not_be_started_is_no_failed_checkpoint():
    with pytest.raises(OSError, match="Too many open files"), no_descriptors(os.getpid()):
        checkpoint.restore([], 0)


@pytest.mark.parametrize("begins_in", ["launch", "sweep"])
def test_what_a_shortage_kept_from_being_removed_goes_after_it(sim, monkeypatch, begins_in):
    is_short, left = False, set()

    async def start(spec, remember):
        nonlocal is_short
        is_short = True
        left.add(spec.resources.assignment.tmp_dir)
        raise OSError(errno.EMFILE, "Too many open files")

    def sweep(assignment, called_off):
        nonlocal is_short, begins_in
        if begins_in == "sweep":
            is_short, begins_in = True, None
        if not is_short:
            left.discard(assignment.tmp_dir)
        return []

    run(sim, web("--v=1"))
    left.add(sim.group("web").spec.resources.assignment.tmp_dir)
    monkeypatch.setattr(tasks, "is_short", lambda: is_short)
    sim.backend.start, sim.backend.sweep = start, sweep
    if begins_in == "launch":
        sim.group("web").exit(1)
        sim.until(lambda: is_short)
    sim.begin_act("stop", "web")
    sim.sleep(30)
    assert left
    is_short = False
    sim.sleep(1)
    assert not left


@pytest.mark.parametrize("met_by", ["preflight", "start"])
def test_a_shortage_in_a_launch_turns_no_change_back(sim, monkeypatch, met_by):
    run(sim, web("--v=1"), virtual_gpus=1)
    old, usual = sim.group("web"), getattr(sim.backend, met_by)
    until = sim.now + SECONDS

    def is_short():
        return not old.running and sim.now < until

    async def short(*args):
        if is_short() and met_by == "start":
            raise OSError(errno.EMFILE, "Too many open files")
        return "can't listen: Too many open files" if is_short() else await usual(*args)

    monkeypatch.setattr(admission, "is_short", is_short)
    monkeypatch.setattr(sim.backend, met_by, short)
    sim.patience = 2 * SECONDS
    assert sim.reload(web("--v=2")).error is None
    assert running(sim, "web") == ["2"] and sim.now > until


def test_a_launch_that_keeps_failing_is_swept_each_time_and_trims_no_cache(sim, monkeypatch):
    calls = []

    async def start(spec, remember):
        calls.append("start")
        raise OSError(errno.EMFILE, "Too many open files")

    sim.start({"web": slot(autostart=False)})
    sim.sleep(1)
    monkeypatch.setattr(disk_folders, "trim", lambda *_: calls.append("trim"))
    sim.backend.start, sim.backend.sweep = start, lambda *_: calls.append("sweep") or []
    sim.begin_act("start", "web")
    sim.sleep(2.5)
    assert calls == ["start", "sweep"] * 3


def test_the_daemon_stops_only_once_it_has_swept_a_launch_that_it_called_off(sim, monkeypatch):
    swept = []

    async def slowly(call, *arguments):
        await asyncio.sleep(1)
        return call(*arguments)

    sim.backend.start_seconds = 100
    sim.start({"a": slot()})
    sim.sleep(5)
    monkeypatch.setattr(disk, "in_thread", slowly)
    sim.backend.sweep = lambda assignment, _: swept.append(assignment) or []
    sim.loop.call_soon(lambda: sim.node.stop(force=False))
    sim.wait(sim.node.stopped())
    assert len(swept) == 1


def test_a_shortage_before_a_replacement_turns_no_change_back(sim, monkeypatch):
    def slots(*flags):
        return {"a": llm("vllm", *flags, model=model, front=9000)}

    (model := sim.folder / "model").mkdir()
    (model / "config.json").write_text("{}")
    run(sim, slots("--v=1"), virtual_gpus=1)
    until, reads = sim.now + SECONDS, []

    def is_short():
        return bool(sim.node.plan.goals) and sim.now < until

    async def preflight(*_):
        return "the host can't be checked: Too many open files" if is_short() else None

    def read_ahead(paths, _):
        reads.append(paths)
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(tasks, "is_short", is_short)
    sim.backend.preflight, sim.backend.read_ahead = preflight, read_ahead
    sim.patience = 2 * SECONDS
    assert sim.reload(slots("--v=2")).error is None
    assert running(sim, "a") == ["2"] and sim.now >= until and reads
