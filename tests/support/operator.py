"""What an operator does: watches a command's output as it comes, and lets some probes go by."""

import contextlib
import os
import pty
import select
import signal
import subprocess

from tests.support.waiting import PATIENCE, until


class Screen:
    def __init__(self, process, descriptor):
        self.process, self._descriptor, self._data = process, descriptor, b""

    @property
    def text(self):
        with contextlib.suppress(OSError):  # a terminal's last user has left
            while select.select([self._descriptor], [], [], 0)[0]:
                if not (data := os.read(self._descriptor, 2**16)):
                    break
                self._data += data
        return self._data.decode(errors="replace")

    def expect(self, text, times=1):
        until(lambda: self.text.count(text) >= times, lambda: f"{text!r} in {self.text[-2000:]!r}")

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        return self.finish()

    def finish(self):
        until(lambda: self.text is not None and self.process.poll() is not None, "its exit")
        return self.process.returncode


@contextlib.contextmanager
def watching(node, *args, terminal=False):
    """Runs trtllmctl, with both its outputs on a pipe or a terminal."""
    ours, theirs = pty.openpty() if terminal else os.pipe()
    process = subprocess.Popen(
        node.ctl_argv(*args),
        stdin=subprocess.DEVNULL,
        stdout=theirs,
        stderr=theirs,
        env={**node.env, "TERM": "xterm", "NO_COLOR": ""},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(theirs)
    try:
        yield Screen(process, ours)
    finally:
        process.kill()
        process.wait(PATIENCE)
        os.close(ours)


def let_probe(node, slot, route, times):
    """Until the small server of `slot`, an entry of the status, was asked that many more times."""

    def asked():
        return node.ask(slot, "/info").json["asked"].get(route, 0)

    goal = asked() + times
    until(lambda: asked() >= goal, f"{times} more requests for {route}")


def next_failure(node, name, after=0):
    """The failure of the first launch after `after`, once it is recorded."""

    def recorded(slot):
        return slot["last_failure"] and slot["last_failure"]["launch"] > after

    node.wait_slot(name, recorded, "a failure")
    failures = node.api("GET", f"/v1/slots/{name}/explain").json["failures"]
    return [failure for failure in failures if failure["launch"] > after][-1]


def assert_undisturbed(node, slot):
    now = node.slot(slot["name"])
    assert (now["pid"], now["restarts"], now["last_failure"]) == (slot["pid"], 0, None)


def explain(node, name):
    """The screen, checked for its size, as one line of text."""
    shown = node.ctl("explain", name)
    lines = shown.stdout.splitlines()
    assert shown.returncode == 0 and len(lines) < 24 and max(map(len, lines)) <= 80, shown
    return " ".join(shown.stdout.split())
