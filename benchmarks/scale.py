"""Ten times the slots, and a thousand restarts."""

import os
import signal
import subprocess
import time

import psutil

from benchmarks import peers
from benchmarks.cost import SLEEP
from benchmarks.results import medians, ms, timed, versus
from tests.support import server
from trtllmd.common.units import format_size

WARM_UP = 400  # restarts that fill the bounded histories
RESTARTS = int(os.environ.get("TRTLLMD_BENCH_RESTARTS", "1000"))


def slots():
    few, many = _costs(8), _costs(80)
    for name in few:
        show = format_size if name == "memory" else ms
        yield versus(f"80 slots: {name}", many[name], "8 slots", few[name], 10, show)


def _costs(count):
    def config(**settings):
        return {f"s{n}": {"runtime": "command", "command": SLEEP, **settings} for n in range(count)}

    def checked(call):
        return lambda: timed(lambda: call().check_returncode())

    with peers.trtllmd() as node:
        node.write(config(), node={"virtual_gpus": count})
        (plan,) = medians(5, checked(lambda: node.trtllmd("plan", "--json")))
        began = time.perf_counter()
        node.start()
        subprocess.run(node.ctl_argv("wait", "--all"), stdout=subprocess.DEVNULL, check=True)
        start = time.perf_counter() - began
        timeouts = iter(range(61, 99))

        def reload():
            return node.reload(config(stop_timeout=next(timeouts)))

        status, reloading = medians(5, checked(lambda: node.ctl("status")), checked(reload))
        memory = peers.pss(peers.own_processes(node))
    return {"plan": plan, "start": start, "status": status, "reload": reloading, "memory": memory}


def restarts():
    with peers.trtllmd() as node:
        node.run({"a": server.slot("--shm={shm_prefix}x")})
        daemon = psutil.Process(node.daemon_pid)

        def after(count):
            """The most of each over the last 200, as the event file grows and is cut in turn."""
            readings = []
            for done in range(count):
                pid = node.slot("a")["pid"]
                os.kill(pid, signal.SIGKILL)
                node.wait_state("a", "ready", other_than_pid=pid)
                if done >= count - 200:
                    disk = sum(file.lstat().st_size for file in node.folder.glob("*/**/*"))
                    readings.append((daemon.memory_info().rss, disk))
            return *map(max, zip(*readings, strict=True)), *_held_at_rest(daemon)

        before, later = after(WARM_UP), after(RESTARTS)
    # Memory and disk get a little room: the allocator's pages, and numbers that gain a digit.
    kinds = [("memory", format_size, 1.01), ("disk", format_size, 1.01)]
    kinds += [("descriptors", str, 1), ("threads", str, 1)]
    for (name, show, limit), old, new in zip(kinds, before, later, strict=True):
        yield versus(f"{RESTARTS:,} restarts: {name}", new, "before them", old, limit, show)


def _held_at_rest(process):
    """The fewest descriptors and threads in 5 s: probes add some for a moment, a leak for good."""
    readings = []
    for _ in range(100):
        readings.append((process.num_fds(), process.num_threads()))
        time.sleep(0.05)
    return map(min, zip(*readings, strict=True))
