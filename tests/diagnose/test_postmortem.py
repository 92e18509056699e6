"""What a real daemon adds to a log's account of a failure."""

import contextlib
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.waiting import until

PARENT = """
import os, subprocess, sys, time
worker = subprocess.Popen(["sleep", "3600"])
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
print(sys.argv[2])
sys.exit(1)
"""
DIED = "a worker died of SIGSEGV, and the server then"
VAGUE = "EngineCore encountered a fatal error."
PRECISE = "ValueError: the weights have 7 layers, and the config 8"


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("", f"{DIED} exited with status 1"),
        (VAGUE, f"{DIED} reported: {VAGUE}"),
        (PRECISE, PRECISE),
    ],
    ids=["silent", "vague", "precise"],
)
def test_a_workers_death_is_told_unless_the_log_says_why(node, said, cause):
    gate = node.gate()
    command = [sys.executable, "-c", PARENT, gate.path, said or " "]
    slot = node.run(
        {"a": {"runtime": "command", "command": command, "restart": {"max_failures": 1}}}
    )["a"]
    worker = until(lambda: psutil.Process(slot["pid"]).children(), "the worker")[0]

    def is_watched():
        for info in Path(f"/proc/{node.daemon_pid}/fdinfo").iterdir():
            with contextlib.suppress(OSError):
                if f"Pid:\t{worker.pid}\n" in info.read_text():
                    return True
        return False

    until(is_watched, "the daemon to see the worker")
    worker.send_signal(signal.SIGSEGV)
    until(lambda: not is_watched(), "the daemon to see its end")
    gate.open()
    assert node.wait_state("a", "failed")["last_failure"]["cause"] == cause
