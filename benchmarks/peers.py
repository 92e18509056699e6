"""The supervisors, each in a folder of its own and with its usual settings."""

import contextlib
import io
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.daemon import SCRIPTS, Node
from tests.support.leaks import Marker
from tests.support.waiting import until

HAS_RUNIT = shutil.which("runsv") is not None


@contextlib.contextmanager
def trtllmd():
    node = Node()
    # A group that was stable restarts at once. Ours are killed sooner than the usual two minutes.
    node.defaults = {"restart": {"stable_after": 0}}
    try:
        yield node
    finally:
        with contextlib.redirect_stdout(io.StringIO()):
            faults = node.close()
    assert not faults, faults


def own_processes(node):
    """Keeper, daemon and shims."""
    status = node.status()
    pids = [status["daemon"]["keeper_pid"], status["daemon"]["pid"]]
    return pids + [slot["shim_pid"] for slot in status["slots"]]


@contextlib.contextmanager
def running(argv, env=None):
    """Ends all that `argv` started, which no peer does by itself."""
    marker = Marker()
    process = subprocess.Popen(
        argv,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=marker.apply,
    )
    process.marker = marker
    try:
        yield process
    finally:
        marker.kill_all()
        process.wait()


@contextlib.contextmanager
def supervisord(commands, env=None):
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        config = Path(folder, "supervisord.conf")
        programs = "".join(
            f"[program:p{number}]\ncommand={shlex.join(map(str, argv)).replace('%', '%%')}\n"
            "autorestart=true\nstartsecs=0\nredirect_stderr=true\n"
            f"stdout_logfile={folder}/p{number}.log\nstdout_logfile_maxbytes=100MB\n"
            for number, argv in enumerate(commands)
        )
        config.write_text(
            f"[supervisord]\nnodaemon=true\nlogfile={folder}/own\npidfile={folder}/pid\n"
            f"[unix_http_server]\nfile={folder}/socket\n"
            f"[supervisorctl]\nserverurl=unix://{folder}/socket\n"
            "[rpcinterface:supervisor]\n"
            "supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface\n"
            + programs
        )
        with running([SCRIPTS / "supervisord", "-c", config], env) as process:
            process.folder = Path(folder)
            process.status = [SCRIPTS / "supervisorctl", "-c", config, "status"]
            until(lambda: succeeds(process.status), "supervisord's children")
            yield process


@contextlib.contextmanager
def runit(commands):
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        services = [Path(folder, f"p{number}") for number in range(len(commands))]
        for service, argv in zip(services, commands, strict=True):
            service.mkdir()
            (service / "run").write_text(f"#!/bin/sh\nexec {shlex.join(map(str, argv))}\n")
            (service / "run").chmod(0o755)
        with running(["runsvdir", folder]) as process:
            process.status = ["sv", "status", *services]
            until(lambda: succeeds(process.status), "runit's children")
            yield process


def succeeds(argv):
    return subprocess.run(argv, stdout=subprocess.DEVNULL, check=False).returncode == 0


def cpu_seconds(pids):
    """From each process's CPU clock: /proc/PID/stat counts in steps of 10 ms."""
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in pids)  # clock_getcpuclockid(3)


def pss(pids):
    return sum(psutil.Process(pid).memory_full_info().pss for pid in pids)
