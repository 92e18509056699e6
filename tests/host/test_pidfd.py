"""The first sign of a process's end, on the real kernel."""

import asyncio
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.slow_death import slow_death
from tests.support.waiting import PATIENCE, until
from trtllmd.common.tasks import first
from trtllmd.host import pidfd

# Each line that it reads ends its eldest thread.
THREADED = """
import sys, threading
ends = [threading.Event() for _ in range(6)]
for end in ends:
    threading.Thread(target=end.wait).start()
for end, _ in zip(ends, sys.stdin):
    end.set()
"""


@pytest.fixture
def threaded():
    with subprocess.Popen([sys.executable, "-c", THREADED], stdin=subprocess.PIPE) as child:
        try:
            until(lambda: psutil.Process(child.pid).num_threads() == 7, "its threads")
            yield child
        finally:
            child.kill()


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_kill_shows_before_the_end_and_a_thread_that_is_done_is_no_sign(
    threaded, monkeypatch, is_stopped
):
    monkeypatch.setattr(pidfd, "_PAUSE_AFTER_A_THREAD", 0)
    process = psutil.Process(threaded.pid)

    async def scene():
        killed = asyncio.ensure_future(pidfd.threads_killed(process.pid))
        for left in (6, 5, 4):
            await asyncio.sleep(0.01)
            threaded.stdin.write(b"\n")
            threaded.stdin.flush()
            until(lambda left=left: process.num_threads() == left, "the end of a thread")
        if is_stopped:
            process.send_signal(signal.SIGSTOP)
            until(lambda: process.status() == psutil.STATUS_STOPPED, "it to stop")
        assert await first(asyncio.shield(killed), timeout=0.1) is None
        with slow_death(process):
            await asyncio.wait_for(killed, PATIENCE)
            assert threaded.poll() is None

    asyncio.run(scene())
