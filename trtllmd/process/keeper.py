"""The process that `trtllmd run` stays as. It respawns the daemon, and does little else.

Its exit ends a systemd unit or a container, and every server in it. So it uses the standard
library only, reads no config, and never gives up on a daemon that has once been ready. If it is
killed, the daemon is its heir: that process becomes the keeper, and the unit's main process.

It talks with the daemon in lines, over a socket pair. To the daemon: `stop`, `force`, `reload`.
From it: `beat`, `folder JSON`, `ready`, `reloading`, `status TEXT`, `stopping`, `upgrade`.
An upgrade hands `KeeperState` to newer code, so new fields need defaults.
"""

import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass

from trtllmd.common.python import python_argv
from trtllmd.process.notify import name_heir, notify, notify_reloading, watchdog_interval

HANDLED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_START_TIMEOUT = 60.0  # imports from a cold disk
_MAX_BACKOFF = 5.0
_MIN_UPTIME = 1.0
_MAX_QUICK_DEATHS = 5
_THREADS_TIMEOUT = 1.0
_HEIR_RETRY = 0.02


@dataclass
class KeeperState:
    """What the keeper knows, and passes to each daemon."""

    config: str
    hang_timeout: float
    respawns: int = 0
    # This is known once a daemon has taken the node. The next finds the config in force there.
    runtime_dir: str | None = None
    stopping: bool = False

    def note_folder(self, runtime_dir: str) -> None:
        self.runtime_dir = runtime_dir

    def dump(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def load(cls, text: str) -> "KeeperState":
        return cls(**json.loads(text))


def main() -> int:
    """Runs the keeper from the state that the old code, or a daemon with no keeper, passed on."""
    return Keeper(KeeperState.load(sys.argv[1]), was_ready=True).run()


def become_keeper(state: KeeperState) -> None:
    """Execs the installed keeper under this pid. Blocked signals wait across the exec."""
    signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
    argv = python_argv("trtllmd.process.keeper", state.dump())
    os.execv(argv[0], argv)


class Keeper:
    def __init__(self, state: KeeperState, *, was_ready: bool = False) -> None:
        self._state = state
        self._was_ready = was_ready
        self._channel: socket.socket | None = None
        self._unsent: list[str] = []
        self._upgrading = False
        self._ready_at: float | None = None
        self._tick = min(watchdog_interval() or 60.0, state.hang_timeout / 2)
        self._signals, self._signal_sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self) -> int:
        signal.set_wakeup_fd(self._signal_sink, warn_on_full_buffer=False)
        for signum in (*HANDLED, signal.SIGCHLD):
            signal.signal(signum, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (*HANDLED, signal.SIGCHLD))
        quick_deaths = 0
        while True:
            code = self._run_daemon()
            # This comes before a stop, since this daemon has left its servers running.
            if self._upgrading:
                self._become_new_code()
                continue
            if code == 0 and self._state.stopping:
                return 0
            if code > 0 and not self._was_ready:
                return code  # it has said why it can't start
            lived = self._ready_at and time.monotonic() - self._ready_at > _MIN_UPTIME
            quick_deaths = 0 if lived else quick_deaths + 1
            if quick_deaths > _MAX_QUICK_DEATHS and (self._state.stopping or not self._was_ready):
                _say("the daemon keeps dying; the next `trtllmd run` adopts any server left")
                return 1
            self._state.respawns += 1
            how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            _say(f"the daemon {how}; starting another, which adopts the servers")
            self._pause(min(0.1 * (quick_deaths - 1), _MAX_BACKOFF))

    def _run_daemon(self) -> int:
        """Runs one daemon to its end. Returns its exit status, or the negative of its signal."""
        self._ready_at = None
        try:
            pid = self._spawn()
        except OSError as error:
            _say(f"can't start the daemon: {error}")
            return 1
        unsent, self._unsent = self._unsent, []
        for line in unsent:
            self._tell(line)
        time_left = max(_START_TIMEOUT, self._state.hang_timeout)
        while (code := _reap(pid)) is None:
            if (code := _exit_of_zombie(pid)) is not None:
                self._pause(_THREADS_TIMEOUT, unless_gone=pid)
                break
            began = time.monotonic()
            if self._listen(self._tick if name_heir(pid) else _HEIR_RETRY):
                time_left = self._state.hang_timeout
            else:  # a pause of the whole machine is no hang of the daemon
                time_left -= min(time.monotonic() - began, self._tick)
            if time_left <= 0:
                _say("the daemon does not respond; killing it")
                os.kill(pid, signal.SIGKILL)
                time_left = self._state.hang_timeout
        while self._listen(0):
            pass
        self._hang_up()
        return code

    def _spawn(self) -> int:
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._channel.setblocking(False)
        with theirs:
            theirs.set_inheritable(True)
            argv = python_argv("trtllmd.cli.daemon", self._state.dump(), str(theirs.fileno()))
            # It gets its own session, so that one Ctrl-C reaches it once, through us. posix_spawn
            # can't do that in a Python built on an old glibc, as conda's is.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
            try:
                if (pid := os.fork()) == 0:
                    try:
                        os.setsid()
                        os.execv(argv[0], argv)
                    finally:
                        os._exit(127)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return pid

    def _listen(self, timeout: float) -> bool:
        """Handles signals and one line from the daemon. Returns whether there was a line."""
        notify("WATCHDOG=1")
        sources = [self._signals, *([self._channel.fileno()] if self._channel else [])]
        select.select(sources, [], [], timeout)
        with suppress(BlockingIOError):
            for signum in os.read(self._signals, 1024):
                self._on_signal(signum)
        try:
            line = self._channel.recv(8192).decode() if self._channel else ""
        except BlockingIOError:
            return False
        except OSError:  # it died with a line of ours unread; its own last lines follow
            return True
        if line:
            word, _, rest = line.partition(" ")
            self._on_line(word, rest)
        else:
            self._hang_up()
        return bool(line)

    def _on_signal(self, signum: int) -> None:
        if signum == signal.SIGHUP:
            self._tell("reload")
        elif signum in HANDLED:
            self._tell("force" if self._state.stopping and signum == signal.SIGINT else "stop")
            self._on_line("stopping", "")

    def _on_line(self, word: str, rest: str) -> None:
        if word == "folder":
            self._state.note_folder(json.loads(rest))
        elif word == "ready" and not self._state.stopping:
            self._was_ready = True
            self._ready_at = self._ready_at or time.monotonic()
            notify("READY=1")
        elif word == "reloading":
            notify_reloading()
        elif word == "status":
            notify(f"STATUS={rest}")
        elif word == "stopping":
            self._state.stopping = True
            notify("STOPPING=1")
        elif word == "upgrade":
            self._upgrading = True
        if self._state.stopping:  # a drain may outlast the unit's TimeoutStopSec
            notify(f"EXTEND_TIMEOUT_USEC={int((self._state.hang_timeout + 60) * 1e6)}")

    def _tell(self, line: str) -> None:
        with suppress(OSError):
            if self._channel:
                self._channel.send(line.encode())
                return
        self._unsent.append(line)

    def _hang_up(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    def _pause(self, seconds: float, unless_gone: int = 0) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self._listen(min(left, self._tick))
            if _reap(unless_gone) is not None:
                return

    def _become_new_code(self) -> None:
        self._upgrading = False
        signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
        self._listen(0)
        if "reload" in self._unsent:
            os.kill(os.getpid(), signal.SIGHUP)
        try:
            become_keeper(self._state)
        except OSError as error:
            _say(f"can't move the keeper to the new code: {error}")
            signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED)


def _reap(daemon: int) -> int | None:
    """Reaps every dead child, as PID 1 must. Returns the daemon's exit code if it has ended."""
    code = None
    with suppress(ChildProcessError):
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == daemon:
                code = os.waitstatus_to_exitcode(reaped[1])
    return code


def _exit_of_zombie(pid: int) -> int | None:
    """Returns the exit code of a zombie, or None for any other process.

    A thread that waits on a dead mount may outlive SIGKILL, and then nobody can reap the process.
    """
    with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stat:
        state, *_, status = stat.read().rpartition(b")")[2].split()
        return os.waitstatus_to_exitcode(int(status)) if state == b"Z" else None
    return None


def _say(message: str) -> None:
    """Logs a warning in the daemon's format, unless the write would block."""
    stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    entry = {"event": message, "kind": "keeper", "level": "warning", "timestamp": stamp}
    line = f"keeper: {message}" if os.isatty(2) else json.dumps(entry)
    with suppress(OSError):
        if select.select([], [2], [], 0)[1]:
            os.write(2, line.encode() + b"\n")
