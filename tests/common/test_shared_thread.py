import asyncio
import threading

from tests.support.waiting import PATIENCE
from trtllmd.common import shared_thread
from trtllmd.common.shared_thread import in_shared_thread


def run(test):
    return asyncio.run(asyncio.wait_for(test(), PATIENCE))


def test_calls_that_come_together_share_a_thread_and_keep_their_outcomes(monkeypatch):
    monkeypatch.setattr(shared_thread, "_SLOW", PATIENCE)

    async def test():
        calls = [threading.current_thread, [].pop, int, threading.current_thread]
        futures = [*map(in_shared_thread, calls)]
        futures.pop(2).cancel()
        return await asyncio.gather(*futures, return_exceptions=True)

    one, error, other = run(test)
    assert one is other is not threading.current_thread()
    assert isinstance(error, IndexError)


def test_stuck_calls_hold_up_no_other():
    release = threading.Event()

    async def test():
        calls = [lambda: "a", release.wait, lambda: "b", release.wait, lambda: "c"]
        futures = [*map(in_shared_thread, calls)]
        try:
            assert await asyncio.gather(*futures[::2]) == ["a", "b", "c"]
            assert not any(future.done() for future in futures[1::2])
        finally:
            release.set()
        assert await asyncio.gather(*futures[1::2]) == [True, True]

    run(test)
