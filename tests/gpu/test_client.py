"""The daemon's view of the GPUs, with faults injected below the real binding."""

import asyncio
import functools
import os
import signal
import subprocess
import sys

import psutil
import pytest
import uvloop

from tests.support.fake_nvml import LIBRARY_NOT_FOUND, NO_PERMISSION, UNKNOWN
from tests.support.waiting import PATIENCE, until
from trtllmd.gpu import channel
from trtllmd.gpu.inventory import GpuFault, GpuProcess, GpuUsage
from trtllmd.gpu.monitor_client import GpuMonitor, read_inventory

pytestmark = pytest.mark.slow


def on_the_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        uvloop.run(asyncio.wait_for(test(**fixtures), PATIENCE))

    return run


class Watched(GpuMonitor):
    def __init__(self, **limits):
        self.faults = asyncio.Queue()
        super().__init__(self.faults.put_nowait, **{"backoff": 0.05, "deadline": 30, **limits})

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        await self.close()

    async def next_usage(self):
        while (usage := await self.usage()) is None:
            await asyncio.sleep(0.02)
        return usage


async def eventually(condition, what):
    return await asyncio.to_thread(until, condition, what)


@on_the_loop
async def test_usage_follows_the_card_and_leaves_out_reserved_memory(nvml):
    async with Watched() as monitor:
        assert (await monitor.usage())[nvml.uuids[2]].memory_used == 0
        nvml.run_on(2, pid=4242, memory=5 << 30)
        nvml.set(2, utilization=97, temperature=71)
        assert (await monitor.usage())[nvml.uuids[2]] == GpuUsage(
            uuid=nvml.uuids[2],
            memory_used=5 << 30,
            memory_total=80 << 30,
            utilization=97,
            temperature=71,
            processes=(GpuProcess(pid=4242, memory_bytes=5 << 30),),
        )


@on_the_loop
async def test_mig_instances_have_their_own_usage(node_with):
    nvml = node_with("mig")
    async with Watched() as monitor:
        usage = await monitor.usage()
    instances = nvml.state["gpus"][1]["mig_instances"]
    assert [usage[instance["uuid"]].memory_total >> 30 for instance in instances] == [40, 20, 10]


@on_the_loop
async def test_callers_share_one_request_and_may_give_up_on_it(nvml):
    async with Watched() as monitor:
        impatient = asyncio.create_task(monitor.usage())
        await asyncio.sleep(0)
        impatient.cancel()
        first, second = await asyncio.gather(monitor.usage(), monitor.usage())
        assert first is second
        assert list(first) == nvml.uuids
        assert nvml.starts() == 2  # one survey, one watcher


@on_the_loop
async def test_xids_and_ecc_errors_arrive_with_the_drivers_advice(nvml):
    async with Watched() as monitor:
        await monitor.inventory()
        nvml.xid(3, 43)
        assert await monitor.faults.get() == GpuFault(uuid=nvml.uuids[3], kind="xid", xid=43)
        nvml.set(6, recovery=1)
        nvml.ecc_error(6)
        fault = await monitor.faults.get()
        assert fault == GpuFault(uuid=nvml.uuids[6], kind="ecc", recovery="reset the GPU")


@on_the_loop
async def test_a_lost_card_is_reported_once_unasked_and_stays_listed(nvml):
    async with Watched() as monitor:
        await monitor.usage()
        nvml.lose(4)
        assert await monitor.faults.get() == GpuFault(uuid=nvml.uuids[4], kind="lost")
        assert set(await monitor.usage()) == set(nvml.uuids) - {nvml.uuids[4]}
        card = (await monitor.inventory()).gpus[4]
        assert (card.uuid, card.numa_node) == (nvml.uuids[4], 1)
        assert card.error == "it has fallen off the bus"
        await monitor.usage()
        nvml.xid(0, 13)
        assert (await monitor.faults.get()).xid == 13


@on_the_loop
async def test_a_card_that_is_gone_from_the_list_is_lost(nvml):
    async with Watched() as monitor:
        await monitor.usage()
        nvml.remove(0)
        assert [gpu.uuid for gpu in (await monitor.inventory()).gpus] == nvml.uuids[1:]
        assert await monitor.faults.get() == GpuFault(uuid=nvml.uuids[0], kind="lost")


@on_the_loop
async def test_an_excluded_card_is_let_go_but_still_listed(nvml):
    async with Watched() as monitor:
        await monitor.usage()
        assert nvml.holders(3)
        asking = asyncio.create_task(monitor.usage())
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        monitor.exclude([nvml.uuids[3]])
        assert set(await asking) == set(nvml.uuids) - {nvml.uuids[3]}
        assert (await monitor.inventory()).gpus[3].uuid == nvml.uuids[3]
        await eventually(lambda: not nvml.holders(3), "GPU 3 to be let go")
        assert nvml.holders(2)
        monitor.exclude([])
        assert nvml.uuids[3] in await monitor.usage()


@on_the_loop
async def test_with_every_card_excluded_nothing_holds_nvml(nvml):
    async with Watched() as monitor:
        monitor.exclude(nvml.uuids)
        assert await monitor.usage() == {}
        assert nvml.holders() == []


@on_the_loop
async def test_a_survey_keeps_what_it_knew_of_an_excluded_card_without_asking_it(nvml):
    async with Watched() as monitor:
        before = await monitor.inventory()
        await monitor.usage()
        monitor.exclude(nvml.uuids[:1])
        await monitor.released()
        assert nvml.holders(0) == []
        taken = nvml.handles(0)
        assert await monitor.inventory() == before
        assert nvml.handles(0) == taken


@on_the_loop
async def test_a_card_that_never_answered_is_not_kept_open(nvml):
    nvml.lose(2)
    async with Watched() as monitor:
        assert len(await monitor.usage()) == 7
        assert (nvml.holders(2), len(nvml.holders(3))) == ([], 1)


@on_the_loop
async def test_a_survey_under_way_does_not_undo_the_loss_of_a_card(nvml):
    async with Watched() as monitor:
        await monitor.usage()
        nvml.set(hang="nvmlSystemGetDriverVersion")  # its last call
        asking = asyncio.create_task(monitor.inventory())
        await eventually(lambda: nvml.handles(1) == 3, "the survey to reach the card")
        nvml.xid(1, 79)
        monitor.exclude([(await monitor.faults.get()).uuid])
        nvml.hang(False)
        assert (await asking).gpus[1].error == "it has fallen off the bus"


@on_the_loop
async def test_no_event_is_missed_while_the_watcher_is_replaced(nvml):
    async with Watched() as monitor:
        await monitor.usage()
        monitor.exclude(nvml.uuids[:1])
        nvml.set(events=[{"gpu": 1, "xid": 74}])
        assert await monitor.faults.get() == GpuFault(uuid=nvml.uuids[1], kind="xid", xid=74)


@on_the_loop
async def test_an_assumed_inventory_starts_no_process_until_one_is_needed(nvml):
    # The daemon claims its cgroup only while it is alone in it.
    inventory = await asyncio.to_thread(read_inventory, None)
    async with Watched() as monitor:
        before = set(psutil.Process().children())
        monitor.assume(inventory, nvml.uuids[:1])
        assert set(psutil.Process().children()) <= before
        assert list(await monitor.usage()) == nvml.uuids[1:]
        assert nvml.starts() == 2


@on_the_loop
async def test_a_cordoned_card_that_failed_is_left_alone_until_it_is_uncordoned(nvml):
    async with Watched() as monitor:
        await monitor.inventory()
        nvml.lose(1)
        await monitor.inventory()
        monitor.exclude([nvml.uuids[1]])
        nvml.set(1, lost=False)
        assert (await monitor.inventory()).gpus[1].error == "it has fallen off the bus"
        monitor.exclude([])
        assert (await monitor.inventory()).gpus[1].error == ""


@on_the_loop
async def test_one_card_that_hangs_does_not_hide_the_usage_of_the_others(nvml):
    async with Watched(deadline=3) as monitor:
        await monitor.next_usage()
        nvml.hang(gpu=7)
        assert list(await monitor.usage()) == nvml.uuids[:7]
        assert list(await monitor.usage()) == nvml.uuids[:7]


@on_the_loop
async def test_a_stuck_monitor_is_replaced_and_nobody_waits_for_it_meanwhile(nvml):
    async with Watched(deadline=1) as monitor:
        await monitor.next_usage()
        [stuck] = nvml.holders()
        nvml.hang()
        assert await monitor.usage() is None
        assert "NVML" in monitor.error
        asking = asyncio.create_task(monitor.usage())
        await asyncio.sleep(0)
        assert asking.result() is None
        await eventually(lambda: stuck not in nvml.holders(), "the stuck monitor to end")
        nvml.hang(False)
        assert list(await monitor.next_usage()) == nvml.uuids
        assert monitor.error == ""


@on_the_loop
async def test_a_killed_monitor_comes_back_unasked(nvml):
    async with Watched() as monitor:
        await monitor.usage()
        [first] = nvml.holders()
        os.kill(first, signal.SIGKILL)
        await eventually(lambda: set(nvml.listeners(0)) - {first}, "a new monitor")
        nvml.xid(0, 79)
        assert (await monitor.faults.get()).xid == 79


@on_the_loop
async def test_monitors_that_cannot_be_killed_do_not_pile_up(nvml, monkeypatch):
    # A test can't put a process into uninterruptible sleep; this is how one looks from outside.
    monkeypatch.setattr(channel.Channel, "is_gone", False)
    monkeypatch.setattr(channel, "_GRACE", 0)
    async with Watched(backoff=PATIENCE) as monitor:
        nvml.driver(loaded=False)
        errors = [(await monitor.inventory()).error for _ in range(5)]
        assert nvml.starts() == 2
        assert "stuck in the kernel" in errors[-1]


@on_the_loop
async def test_a_card_that_hung_through_a_survey_is_watched_again_unasked(nvml):
    nvml.hang(gpu=5)
    async with Watched(start_deadline=8) as monitor:
        while (inventory := await monitor.inventory()).error:  # A busy machine may miss the limit.
            pass
        assert inventory.gpus[5].error == "NVML hangs on it"
        nvml.hang(False, gpu=5)
        await eventually(lambda: nvml.listeners(5), "the card to be watched")
        assert list(await monitor.next_usage()) == nvml.uuids


@on_the_loop
async def test_a_card_is_not_asked_again_while_a_survey_is_stuck_in_the_kernel(nvml, monkeypatch):
    monkeypatch.setattr(channel.Channel, "is_gone", False)
    monkeypatch.setattr(channel, "_GRACE", 0)
    nvml.set(5, handle_error=UNKNOWN)
    async with Watched() as monitor:
        await monitor.inventory()
        assert len(await monitor.usage()) == 7
        await asyncio.sleep(0.5)
        assert (nvml.starts(), monitor.error) == (2, "")


@on_the_loop
async def test_a_card_that_failed_a_survey_is_watched_again_unasked(nvml):
    nvml.set(5, handle_error=UNKNOWN)
    async with Watched() as monitor:
        assert (await monitor.inventory()).gpus[5].error
        nvml.set(5, handle_error=0)
        await eventually(lambda: nvml.listeners(5), "the card to be watched")


@pytest.mark.parametrize(("code", "is_cordoned"), [(NO_PERMISSION, False), (UNKNOWN, True)])
@on_the_loop
async def test_a_forbidden_or_cordoned_card_is_not_asked_again(nvml, code, is_cordoned):
    nvml.set(5, handle_error=code)
    async with Watched() as monitor:
        monitor.exclude([nvml.uuids[5]] if is_cordoned else [])
        assert (await monitor.inventory()).gpus[5].error
        assert len(await monitor.usage()) == 7
        await asyncio.sleep(0.5)
        assert nvml.starts() == 2


@on_the_loop
async def test_a_driver_that_loads_late_is_picked_up(nvml):
    nvml.driver(loaded=False)
    async with Watched() as monitor:
        assert (await monitor.inventory()).may_appear
        assert await monitor.usage() is None
        nvml.driver(loaded=True)
        assert list(await monitor.next_usage()) == nvml.uuids


@on_the_loop
async def test_without_a_driver_asking_for_usage_starts_no_more_processes(nvml):
    nvml.set(init_error=LIBRARY_NOT_FOUND)
    async with Watched() as monitor:
        assert [await monitor.usage() for _ in range(3)] == [None] * 3
        assert nvml.starts() == 1


@on_the_loop
async def test_closing_ends_a_question_that_hangs(nvml):
    nvml.hang()
    monitor = Watched()
    asking = asyncio.create_task(monitor.inventory())
    await eventually(nvml.holders, "the monitor to start")
    await monitor.close()
    assert (await asking).error == "the GPU monitor was stopped"
    assert nvml.holders() == []


def test_a_stuck_monitor_ends_when_its_daemon_is_killed(nvml):
    nvml.hang()
    code = "from trtllmd.gpu.monitor_client import read_inventory; read_inventory(None, 600)"
    with subprocess.Popen([sys.executable, "-c", code]) as daemon:
        try:
            [monitor] = until(nvml.holders, "the monitor to start")
            assert os.getsid(monitor) == monitor
        finally:
            daemon.kill()
    until(lambda: not nvml.holders(), "the monitor to end")
