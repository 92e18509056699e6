import queue
import threading

from tests.support.waiting import PATIENCE, until
from trtllmd.common import threads


def test_stuck_calls_delay_no_other_and_their_threads_end_afterwards():
    release, ran_in = threading.Event(), queue.SimpleQueue()

    def stuck():
        ran_in.put(threading.current_thread())
        release.wait(PATIENCE)

    for _ in range(20):
        threads.run_in_thread(stuck)
    workers = {ran_in.get(timeout=PATIENCE) for _ in range(20)}
    release.set()
    assert len(workers) == 20
    until(lambda: not any(worker.is_alive() for worker in workers), "the threads' end")


def test_no_call_is_lost_to_a_thread_that_is_about_to_end(monkeypatch):
    monkeypatch.setattr(threads, "_LINGER", 0.00001)
    done = queue.SimpleQueue()
    for number in range(2000):
        threads.run_in_thread(lambda number=number: done.put(number))
        assert done.get(timeout=PATIENCE) == number
