"""A real `trtllmd run` in folders and on ports of its own. Tests get one from the `node` fixture.

node.run({"a": server.slot(), "b": server.slot("--ignore-term")})
old = node.slot("a")
os.kill(old["pid"], signal.SIGKILL)
node.wait_state("a", "ready", other_than_pid=old["pid"])
"""

import contextlib
import copy
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sysconfig
import tempfile
import urllib.parse
from pathlib import Path
from typing import NamedTuple

from tests.support import nobody
from tests.support.leaks import Marker
from tests.support.ports import PortBlock
from tests.support.waiting import PATIENCE, Gate, alive, until
from trtllmd.common.folders import SHM_DIR, SOCKET_NAME
from trtllmd.common.toml import config_text, toml_value

SCRIPTS = Path(sysconfig.get_path("scripts"))
QUICK = {
    "stop_timeout": "10s",
    "restart": {"backoff": "50ms", "backoff_max": "200ms"},
    "health": {"interval": "200ms"},
}
_FROM_OUTSIDE = re.compile(
    r"CUDA_VISIBLE_DEVICES|NOTIFY_SOCKET|WATCHDOG_.*|TRTLLMD_.*|CACHE_DIRECTORY"
)
_TRACEBACK = re.compile(r'Traceback \(most recent call last\)|"exception":|was never retrieved')


def merged(base, changes):
    """Tables merge, as in the config."""
    result = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both_tables else value
    return result


class Reply(NamedTuple):
    status: int
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def lines(self):
        return [json.loads(line) for line in self.body.splitlines()]


class UnixConnection(http.client.HTTPConnection):
    def __init__(self, path):
        super().__init__("trtllmd", timeout=PATIENCE)
        self.path = path

    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(str(self.path))


def exchange(connection, method, path, body=None):
    with contextlib.closing(connection):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(method, path, data, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return Reply(response.status, response.read())


class Node:
    def __init__(self):
        # Not pytest's tmp_path: that is too long for sockets, and closed to other users.
        self.folder = Path(tempfile.mkdtemp(prefix="td-"))
        self.config = self.folder / "trtllmd.toml"
        self.runtime_dir, self.state_dir, self.log_dir = (
            self.folder / name for name in ("run", "state", "log")
        )
        self.socket = self.runtime_dir / SOCKET_NAME
        self.ports = PortBlock()
        self.scripts = SCRIPTS  # where its trtllmd and trtllmctl are
        # The config. Edit these, then `write()` or `reload()`. A value of None leaves a key out.
        self.settings = {
            "runtime_dir": self.runtime_dir,
            "state_dir": self.state_dir,
            "log_dir": self.log_dir,
            "virtual_gpus": 8,
            "ports": f"{self.ports.pool[0]}-{self.ports.pool[-1]}",
        }
        self.defaults = copy.deepcopy(QUICK)
        self.slots = {}
        self.gateway = None  # This is the [gateway] table.
        self.env = {k: v for k, v in os.environ.items() if not _FROM_OUTSIDE.fullmatch(k)}
        self.unprivileged = False
        self.keeper = None  # the Popen of the latest `trtllmd run`
        self._keepers = []
        self._output = self.folder / "daemon.out"
        self._marker = Marker()
        self._instances = set()

    # The config

    def write(self, slots=None, *, node=None, defaults=None):
        """`slots` replaces the slots; `node` and `defaults` are merged into what there is."""
        self.slots = self.slots if slots is None else slots
        self.settings = merged(self.settings, node or {})
        self.defaults = merged(self.defaults, defaults or {})
        draft = self.config.with_suffix(".new")
        text = config_text(self.settings, self.defaults, self.slots)
        if self.gateway is not None:
            text += "\n[gateway]\n"
            text += "".join(f"{key} = {toml_value(one)}\n" for key, one in self.gateway.items())
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.config)

    def reload(self, slots=None, *flags, node=None, defaults=None):
        self.write(slots, node=node, defaults=defaults)
        return self.ctl("reload", *flags)

    def gate(self, name="gate"):
        return Gate(self.folder / name)

    # The daemon

    def spawn(self, *, env=None, args=(), prefix=(), preexec=None, unprivileged=False):
        """Launch `trtllmd run` on the config as it is on disk, and wait for nothing."""
        if unprivileged or self.unprivileged:
            nobody.give(self.folder)
            prefix = [*nobody.prefix(), *prefix]

        def prepare():
            self._marker.apply()
            if preexec:
                preexec()

        with self._output.open("ab") as output:
            self.keeper = subprocess.Popen(
                [*prefix, self.scripts / "trtllmd", "run", "-c", self.config, *args],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env={**self.env, **(env or {})},
                start_new_session=True,
                preexec_fn=prepare,
            )
        self._keepers.append(self.keeper)
        return self.keeper

    def start(self, slots=None, *, node=None, defaults=None, **how):
        """Write the config if any is given, `spawn(**how)`, and wait until the API answers."""
        if slots is not None or node or defaults or not self.config.exists():
            self.write(slots, node=node, defaults=defaults)
        self.spawn(**how)
        return self.wait_daemon()

    def run(self, slots=None, **how):
        """`start`, then wait until every slot that should run is ready. Returns them by name."""
        self.start(slots, **how)
        return self.wait_ready()

    def stop(self, number=signal.SIGTERM):
        """Signal the keeper and return its exit code."""
        self.keeper.send_signal(number)
        return self.keeper.wait(PATIENCE)

    def kill_both(self):
        """Kill the keeper and the daemon, so that neither can replace the other."""
        daemon = self.wait_daemon()["daemon"]
        pids = daemon["pid"], daemon["keeper_pid"]
        os.kill(daemon["keeper_pid"], signal.SIGSTOP)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        self.keeper.wait(PATIENCE)
        until(lambda: not any(map(alive, pids)), "their deaths")

    @property
    def keeper_pid(self):
        return self.status()["daemon"]["keeper_pid"]

    @property
    def daemon_pid(self):
        return self.status()["daemon"]["pid"]

    def output(self):
        """What every `trtllmd run` of this node has printed."""
        return self._output.read_text(errors="replace") if self._output.exists() else ""

    # Asking it

    def ctl_argv(self, *args):
        return [self.scripts / "trtllmctl", "-s", self.socket, *map(str, args)]

    def ctl(self, *args, **options):
        return self._command(self.ctl_argv(*args), **options)

    def trtllmd(self, command, *args, **options):
        """A one-shot command on this node's config: check, plan, doctor, or a refused run."""
        argv = [self.scripts / "trtllmd", command, "-c", self.config, *args]
        return self._command([*(nobody.prefix() if self.unprivileged else ()), *argv], **options)

    def _command(self, argv, env=None, **options):
        return subprocess.run(
            argv,
            env={**self.env, **(env or {})},
            **{"stdin": subprocess.DEVNULL, "timeout": PATIENCE, **options},
            capture_output=True,
            text=True,
            preexec_fn=self._marker.apply,
        )

    def api(self, method, path, body=None):
        return exchange(UnixConnection(self.socket), method, path, body)

    def status(self):
        reply = self.api("GET", "/v1/status")
        assert reply.status == 200, reply
        status = reply.json
        for slot in status["slots"]:
            self._instances.update(re.findall("[0-9a-f]{8}", slot["shm_prefix"] or "")[:1])
        return status

    def by_name(self):
        return {slot["name"]: slot for slot in self.status()["slots"]}

    def slot(self, name):
        return self.by_name()[name]

    def events(self, slot=None):
        return self.api("GET", "/v1/events?limit=1000" + (f"&slot={slot}" if slot else "")).lines

    def log(self, name):
        """All that is on disk of a slot's output, oldest first."""
        parts = sorted((self.log_dir / name).glob("[0-9]*.log"))
        return b"".join(part.read_bytes() for part in parts).decode(errors="replace")

    def ask(self, slot, path, **query):
        """GET from a slot's own HTTP port. `slot` is a name, or an entry of the status."""
        port = (self.slot(slot) if isinstance(slot, str) else slot)["ports"]["http"]
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
        suffix = f"?{urllib.parse.urlencode(query)}" if query else ""
        return exchange(connection, "GET", path + suffix)

    # Waiting for it. These ride out a daemon that is being replaced.

    def wait(self, condition, what):
        """Return the first true value of `condition(status)`."""
        last = None

        def met():
            nonlocal last
            try:
                last = self.status()
            except (OSError, http.client.HTTPException):
                code = self.keeper.poll()
                assert code is None, f"trtllmd run exited with {code} before {what}"
                return None
            return condition(last)

        return until(met, lambda: f"{what}. The last status: {json.dumps(last)}")

    def wait_daemon(self, other_than_pid=None):
        return self.wait(
            lambda status: status["daemon"]["pid"] != other_than_pid and status, "the API's answer"
        )

    def wait_slot(self, name, condition, what="a condition"):
        def found(status):
            return next((s for s in status["slots"] if s["name"] == name and condition(s)), None)

        return self.wait(found, f"{what} of {name}")

    def wait_state(self, name, state, other_than_pid=None):
        def reached(slot):
            return slot["state"] == state and (not other_than_pid or slot["pid"] != other_than_pid)

        return self.wait_slot(name, reached, f"the state {state}")

    def wait_ready(self):
        def all_ready(status):
            return all(s["state"] == "ready" for s in status["slots"] if s["wanted"]) and status

        return {slot["name"]: slot for slot in self.wait(all_ready, "ready slots")["slots"]}

    # What it leaves

    def processes(self, slot=None):
        """The psutil.Process of all that descends from this node, or of one slot's group."""
        return self._marker.processes(slot)

    def shm_files(self):
        """What /dev/shm holds in this node's name, folders included."""
        names = os.listdir(SHM_DIR)
        return sorted(name for name in names if any(own in name for own in self._instances))

    def close(self):
        """Stop everything, remove everything, and return what should not have been."""
        faults = []
        for keeper in self._keepers:
            keeper.terminate()
            keeper.send_signal(signal.SIGCONT)
            try:
                keeper.wait(PATIENCE)
            except subprocess.TimeoutExpired:
                faults.append("trtllmd run did not exit on SIGTERM")
        with contextlib.suppress(AssertionError):  # what was just killed needs a moment to die
            until(lambda: not self.processes(), "the last process", timeout=3)
        faults += [f"leaked process {process}" for process in self._marker.kill_all()]
        for keeper in self._keepers:
            keeper.wait()
        for name in self.shm_files():
            faults.append(f"leaked {SHM_DIR}/{name}")
            path = Path(SHM_DIR, name)
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if found := _TRACEBACK.search(output := self.output()):
            faults.append(f"the daemon logged: {output[max(found.start() - 300, 0) :][:4000]}")
        self._print_evidence()
        self.ports.release()
        shutil.rmtree(self.folder, ignore_errors=True)
        return faults

    def _print_evidence(self):
        """pytest shows this only for a test that failed."""
        print(f"--- trtllmd run ---\n{self.output()[-20000:]}")
        failed = sorted(self.log_dir.glob("*/first-failure/*.log"))
        for log in failed[:16] + sorted(self.log_dir.glob("*/current.log"))[:16]:
            with contextlib.suppress(OSError), log.open("rb") as file:
                file.seek(max(0, log.stat().st_size - 3000))
                text = file.read(3000).decode(errors="replace")
                print(f"--- {log.parent.relative_to(self.log_dir)} ---\n{text}")
