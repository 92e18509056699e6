"""The daemon: takes the node, serves the API, and obeys the keeper."""

import asyncio
import json
import os
import resource
import signal
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import structlog

from trtllmd import __version__
from trtllmd.api.answers import UpgradeJson
from trtllmd.api.routes import Routes
from trtllmd.api.server import MetricsListener
from trtllmd.api.views import DaemonFacts, Views
from trtllmd.common.errors import ConfigError
from trtllmd.common.memory import share_one_heap, trim_heap
from trtllmd.common.tasks import first, in_thread
from trtllmd.common.terminal import show_errors
from trtllmd.common.text import printable
from trtllmd.common.threads import keep_spare_threads
from trtllmd.config.settings import FOLDER_KEYS, NodeSettings
from trtllmd.daemon import fallback, startup
from trtllmd.daemon.control_socket import ControlSocket
from trtllmd.daemon.folders import Folders, Occupied
from trtllmd.daemon.lifeline import Lifeline
from trtllmd.daemon.logsetup import configure_logging
from trtllmd.daemon.loop import Loop
from trtllmd.daemon.port_list import PortList
from trtllmd.daemon.shm_watch import ShmWatch
from trtllmd.daemon.upgrade import try_new_code
from trtllmd.diagnose.signatures import load_signatures
from trtllmd.groups.container_backend import ContainerBackend
from trtllmd.node.errors import Refused
from trtllmd.node.node import Node
from trtllmd.process.keeper import HANDLED, KeeperState, become_keeper
from trtllmd.slot.health.http import Prober

_OPEN_FILES = 65536
_TRIM_AFTER = 5.0


def serve() -> int:
    keeper_state, lifeline = KeeperState.load(sys.argv[1]), Lifeline(int(sys.argv[2]))
    keeper = os.getppid()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES), hard))
    early_signals = _defer_signals()
    share_one_heap()
    keep_spare_threads()
    folders = None
    try:
        start = startup.choose(keeper_state.config, keeper_state.runtime_dir)
        folders = Folders(start.in_force.node, keeper)
        start = startup.occupy(start, folders, is_first=keeper_state.runtime_dir is None)
        configure_logging()
        # uvloop.run won't do: its last steps need descriptors, and there may be none left.
        daemon = Daemon(keeper_state, lifeline, keeper, folders)
        return Loop().run_until_complete(daemon.run(start, early_signals))
    except (ConfigError, Occupied) as error:
        if folders and keeper_state.runtime_dir is None:
            folders.give_back()
        if isinstance(error, Occupied):
            show_errors([f"trtllmd: {error}"])
            return 1
        show_errors(map(str, error.problems))
        return 2


def _defer_signals() -> list[int]:
    """Returns a list that gets each signal until the loop is ready for them.

    The keeper has left them blocked. A thread would inherit that, and so would its programs.
    """
    caught: list[int] = []
    for signum in HANDLED:
        signal.signal(signum, lambda number, _: caught.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED)
    return caught


class Daemon:
    def __init__(
        self, keeper_state: KeeperState, lifeline: Lifeline, keeper: int, folders: Folders
    ) -> None:
        self._keeper_state, self._lifeline, self._folders = keeper_state, lifeline, folders
        self._facts = DaemonFacts(keeper, keeper_state.respawns)
        self._backend = ContainerBackend()

    async def run(self, start: startup.Start, early_signals: list[int]) -> int:
        settings, config_path = start.in_force.node, self._keeper_state.config
        node = self._node = Node(start.in_force, start.found, config_path, self._backend, Prober())
        asyncio.get_running_loop().set_exception_handler(self._on_loop_error)
        self._routes = Routes(node, Views(node, self._facts), self._upgrade)
        self._leave, self._upgrading = asyncio.Event(), False
        self._metrics = MetricsListener(self._routes, node.tasks)
        self._control = ControlSocket(self._routes, settings.runtime_dir, node.warnings)
        is_first = self._keeper_state.runtime_dir is None
        try:
            self._open_extras(settings, must=is_first)
            if settings.runtime_dir not in start.found.hung:
                await self._control.open(must=is_first)
            self._begin(start, early_signals)
            is_cut_short = await first(
                self._until_done(), node.errors.needs_new_daemon.wait(), self._until_keeper_lost()
            )
        finally:
            self._routes.release_answers()
            await self._control.close()
            await self._metrics.close()
            await node.close()
        if self._lifeline.cut.is_set() and (is_cut_short or self._upgrading):
            await self._succeed_keeper()
        if is_cut_short:
            return os.EX_SOFTWARE
        if self._upgrading:
            self._lifeline.say("upgrade")
        else:
            self._backend.release_cgroup()
        return 0

    async def _until_done(self) -> None:
        await self._leave.wait()
        # A stop that comes after this is left to the next daemon, which the keeper tells.
        self._upgrading = not self._node.slots.closing
        if not self._upgrading:
            await self._node.stopped()
            self._node.events.add("daemon", "stopped")
            await self._control.remove()

    async def _until_keeper_lost(self) -> None:
        await self._lifeline.cut.wait()
        self._node.events.add("daemon", "the keeper died; taking its place", warning=True)

    async def _succeed_keeper(self) -> None:
        """Makes this process the keeper, whose first daemon then adopts the servers."""
        await self._folders.name_keeper(os.getpid())
        os.environ.pop("WATCHDOG_PID", None)
        state, stopping = self._keeper_state, self._node.slots.closing
        become_keeper(replace(state, stopping=stopping, respawns=state.respawns + 1))

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context or str(context["message"]).startswith("Exception in callback"):
            self._node.errors.report(context["exception"], True)  # a timer's work is lost
        else:
            loop.default_exception_handler(context)

    def _on_folder_sound(self, key: str, was_taken_anew: bool) -> None:
        node = self._node
        store = {"runtime_dir": node.running, "state_dir": node.durable}.get(key)
        if store and was_taken_anew:
            node.events.add("daemon", f"{key} is in use again; all is being stored anew")
            store.write_all_again()
        elif store:
            node.tasks.spawn(store.write_missing)
        if key == "runtime_dir":
            node.tasks.spawn(self._control.open)

    def _open_extras(self, settings: NodeSettings, *, must: bool) -> None:
        """Loads the signatures and opens the metrics port.

        A failure only warns, unless it `must` succeed and no earlier settings would have run.
        """
        for opening in (self._load_signatures, self._metrics.follow):
            try:
                opening(settings)
            except ConfigError as error:
                if must and not fallback.find(self._keeper_state.config, settings.state_dir):
                    raise
                self._node.reloader.note_unapplied(str(error))

    def _load_signatures(self, settings: NodeSettings) -> None:
        if settings.signatures:
            self._node.config.replace(settings, load_signatures(settings.signatures))

    def _begin(self, start: startup.Start, early_signals: list[int]) -> None:
        node, keeper_state = self._node, self._keeper_state
        self._backend.claim_cgroup({os.getpid(), self._facts.keeper_pid})
        node.reloader.subscribe(self._metrics.follow)
        how = "started" if keeper_state.runtime_dir is None else "took over"
        keeper_state.note_folder(node.config.node.runtime_dir)
        self._lifeline.say(f"folder {json.dumps(keeper_state.runtime_dir)}")
        virtual = ", on virtual GPUs" if start.in_force.inventory.source == "virtual" else ""
        node.events.add(
            "daemon", f"trtllmd {__version__} {how} ({self._backend.containment}{virtual})"
        )
        node.begin(start.from_file)
        for warning in start.found.warnings:
            node.warnings.add(warning)
        for warning in start.warnings:
            node.reloader.warn_until_reload(printable(node.secrets.redact(warning)))
        for key in FOLDER_KEYS:
            on_sound = partial(self._on_folder_sound, key)
            keep = partial(self._folders.keep, key, node.warnings, on_sound)
            node.tasks.spawn(keep, repeatable=True)
        for note in start.notes:
            structlog.get_logger().warning(printable(node.secrets.redact(note)))

        loop = asyncio.get_running_loop()
        for signum in HANDLED:
            loop.add_signal_handler(signum, self._on_signal, signum)
        for number in dict.fromkeys(early_signals):
            loop.call_soon(self._on_signal, number)
        self._lifeline.listen(self._on_word)
        node.tasks.spawn(lambda: self._lifeline.beat(keeper_state.hang_timeout))
        node.tasks.spawn(PortList(node).keep, repeatable=True)
        node.tasks.spawn(ShmWatch(node.slots).run, repeatable=True)
        node.tasks.spawn(self._report_status, repeatable=True)
        if keeper_state.stopping:
            self._on_word("stop")
        elif start.reload:
            node.tasks.spawn(self._reload)
        loop.call_later(_TRIM_AFTER, trim_heap)
        self._lifeline.say("ready")

    def _on_signal(self, signum: int) -> None:
        again = signum == signal.SIGINT and self._node.slots.closing
        self._on_word("reload" if signum == signal.SIGHUP else "force" if again else "stop")

    def _on_word(self, word: str) -> None:
        if word == "reload":
            self._node.tasks.spawn(self._reload)
            return
        if not self._node.slots.closing:
            hint = "; Ctrl-C now kills them" if os.isatty(2) else ""
            self._node.events.add("daemon", "draining every slot" + hint)
        self._lifeline.say("stopping")
        self._node.stop(force=word == "force")
        self._leave.set()

    async def _reload(self) -> None:
        self._lifeline.say("reloading")
        try:
            await self._node.reloader.reload(None, wait=False)
        except ConfigError as error:
            for problem in error.problems[1:]:  # the first is in the node's warning
                structlog.get_logger().warning(printable(self._node.secrets.redact(str(problem))))
        except Refused:
            pass
        except Exception as error:
            self._node.errors.report(error, False)
        finally:
            self._lifeline.say("ready")

    async def _upgrade(self, uid: int | None) -> UpgradeJson:
        self._node.events.add("command", "upgrade", uid=uid)
        version = await in_thread(try_new_code, self._keeper_state)
        await self._node.reloader.require_changeable()
        self._node.events.add("daemon", f"moving from {__version__} to {version}")
        self._leave.set()
        return {"ok": True, "pid": os.getpid(), "from": __version__, "to": version}

    async def _report_status(self) -> None:
        while True:
            await asyncio.sleep(0.2)
            states = Counter(slot.phase.state for slot in self._node.slots)
            summary = ", ".join(f"{count} {state}" for state, count in states.items())
            self._lifeline.say(f"status {summary or 'no slots'}")
            await self._node.slots.changed.wait()
