"""Keeps one HAProxy serving the routes. Another part runs its process.

Little is remembered here but totals and silences. Each call asks HAProxy what it serves, so it
makes no difference who configured it last, or where they were killed.
"""

import asyncio
import json
import resource
import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from trtllmd.common.folder_calls import FolderCalls
from trtllmd.common.tasks import AwakeTimer
from trtllmd.common.text import printable, shorten
from trtllmd.front import config, files, gateway, handover, silence, totals
from trtllmd.front.config import CONFIG, ERRORS, LENDER, MAP, MASTER, SCRIPTS, Config
from trtllmd.front.endpoints import Endpoint, at_present, endpoints_of
from trtllmd.front.error_reports import ErrorReports
from trtllmd.front.listeners import obstacles, obstacles_to_moves
from trtllmd.front.master import Master, Processes, Unsettled
from trtllmd.front.old_workers import OldWorkers
from trtllmd.front.program import locate
from trtllmd.front.routes import Counts, FrontError, Route
from trtllmd.front.worker import (
    Worker,
    busy_servers,
    corrections,
    may_have_waiting,
    read_worker,
    route_of,
)

T = TypeVar("T")
_TOTALS = "totals.json"
_NO_WORKER = "HAProxy has no worker"
_SPARE_HEAP = 16 * 2**20
_PAUSE = 0.02
# These bound the wait for an answer from HAProxy: at its start, in a reload, and otherwise.
_START, _RELOAD, _ASK_TIMEOUT = 5.0, 10.0, 0.1
# The scripts are read now, because an upgrade may replace them under a running daemon.
_SCRIPTS = {name: Path(__file__).with_name(name).read_text(encoding="utf-8") for name in SCRIPTS}


class Haproxy:
    def __init__(self, folder: Path, on_error: Callable[[str], None] | None = None) -> None:
        """`on_error` hears the name of a server each time that it gives a client an error."""
        self._folder = folder.absolute()
        self._reports = on_error and ErrorReports(self._folder, on_error)
        self._master = Master(self._folder, FolderCalls(str(folder)))
        self._old_workers = OldWorkers(self._master, self._count)
        self._files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # HAProxy inherits it.
        self._turn = asyncio.Lock()
        self._totals: totals.ByWorker | None = None
        self._silence = silence.Silence()
        self._edition = self._way = ""
        self._pids: Sequence[int] = ()  # These are the workers that were last seen.

    def argv(self, executable: str) -> list[str]:
        """Returns HAProxy's command line.

        The master exits if its worker is killed, and the workers exit if the master is.
        """
        program = locate(executable) or executable  # A reload runs it again, from the folder.
        control = f"unix@{MASTER},mode,600"
        # Large buffers overflow the thread's pool. Without a shared one, 2.6 then calls malloc.
        options = "-W", "-db", "-dMglobal"
        return [program, *options, "-C", str(self._folder), "-f", CONFIG, "-S", control]

    @staticmethod
    def environment(inherited: Mapping[str, str]) -> dict[str, str]:
        """Keeps glibc from returning each large buffer to the kernel as soon as it is free.

        Faulting them in again costs a sixth of HAProxy's throughput.
        """
        kept = str(_SPARE_HEAP)
        return {**inherited, "MALLOC_TRIM_THRESHOLD_": kept, "MALLOC_MMAP_THRESHOLD_": kept}

    def write(self, routes: Iterable[Route]) -> None:
        """Writes the files for an HAProxy that is about to start. It blocks, and raises OSError.

        A port that can't be had is left out, for `apply` to try again.
        """
        routes = tuple(routes)
        endpoints = endpoints_of(routes)
        self._make_folder()
        blocked = obstacles(endpoints, ours=())
        self._store(self._render(endpoints, blocked, _new_tag()), config.entries(routes, endpoints))

    def write_nonsense(self) -> None:
        """Lets a reload fail, which gives the master a new socket and leaves its workers be.

        This is for an HAProxy whose folder was removed. It blocks, and raises OSError.
        """
        self._make_folder()
        files.replace(self._folder / CONFIG, "expected-error-after-the-folder-was-removed\n")

    async def apply(self, routes: Iterable[Route]) -> None:
        """Makes HAProxy serve these routes, and waits for it if it is starting.

        It raises FrontError only after doing all that it can.
        """
        routes = tuple(routes)
        endpoints = endpoints_of(routes)
        entries = config.entries(routes, endpoints)
        async with self._turn:
            await self._hear_errors()
            blocked = await _settled(lambda: self._apply(endpoints, entries), _START)
        if blocked:
            raise FrontError(next(iter(blocked.values())), _by_route(blocked))

    async def counts(self) -> dict[str, Counts]:
        """Returns each route's counts. Raises FrontError, and soon if HAProxy is not running."""
        async with self._turn:
            return await _settled(self._count, _ASK_TIMEOUT)

    async def close_silent(self, server: str, seconds: float, only_uploads: bool = False) -> int:
        """Closes the server's requests on which no byte has moved for `seconds`, and counts them.

        Silence counts from the first call that saw the request. Raises FrontError as `counts` does.
        """
        async with self._turn:
            streams = await _settled(lambda: self._streams_to(server), _ASK_TIMEOUT)
        closed = 0
        for stream in self._silence.overdue(server, streams, seconds, time.monotonic()):
            if only_uploads and not stream.is_upload:
                continue
            # The lock is taken anew for each, so that many hold up no change of routes.
            async with self._turn:
                closed += await _settled(partial(silence.close, self._master, stream), _ASK_TIMEOUT)
        return closed

    async def may_have_waiting(self) -> bool:
        """Says whether a request may be waiting, far more cheaply than `counts`.

        If it can't tell, it returns True.
        """
        with suppress(FrontError):
            async with self._turn:
                answers = [await may_have_waiting(self._master, pid) for pid in self._pids]
                return any(answers) or not answers
        return True

    async def finish(self) -> None:
        """Returns once no client is left. Raises FrontError."""
        while any(one.connections for one in await _settled(self._workers, _ASK_TIMEOUT)):
            await asyncio.sleep(_PAUSE)

    def close(self) -> None:
        if self._reports:
            self._reports.close()

    async def _hear_errors(self) -> None:
        if (reports := self._reports) and not reports.is_listening:
            with suppress(FrontError):  # The next change of routes tries again.
                reports.listen(await self._master.off_loop(reports.bind))

    async def _processes(self) -> Processes:
        """Lists HAProxy's processes, and finds the worker that serves.

        After a failed reload, 3.2 lists that worker as an old one.
        """
        found = await self._master.processes()
        for pid in found.old if found.current is None else ():
            if not (await read_worker(self._master, pid)).stopping:
                return Processes(found.reloads, pid, tuple(one for one in found.old if one != pid))
        return found

    async def _apply(
        self, endpoints: Sequence[Endpoint], entries: Mapping[str, str]
    ) -> dict[str, str]:
        # Servers are corrected first, as all that follows can fail.
        worker = await self._tend(endpoints, entries)
        ours = worker.shape.listeners
        present, blocked = at_present(endpoints, ours), {}
        if sorted(one.listener for one in present if one.listener) != sorted(ours):
            blocked = await self._master.off_loop(lambda: obstacles(present, ours))
        worker = await self._shape(worker, present, entries, without=blocked)
        pairs = list(zip(present, endpoints, strict=True))
        if not (
            moves := {now.listener: goal for now, goal in pairs if now.listener and now != goal}
        ):
            return blocked
        async with handover.borrowed(self._master, worker.shape.tag) as listeners:
            handover.share(listeners, moves)
            stuck = await self._master.off_loop(lambda: obstacles_to_moves(moves))
            handover.share(listeners, [at for at in moves if moves[at].backend not in stuck])
        placed = [now if now.backend in stuck else goal for now, goal in pairs]
        await self._shape(worker, placed, entries, without=blocked, is_moving=placed != present)
        return blocked | stuck

    async def _tend(self, endpoints: Sequence[Endpoint], entries: Mapping[str, str]) -> Worker:
        """Gives all workers the same routes, winds the old ones down, and returns the current."""
        pids = await self._list(may_reload=True)
        current, *old = [await self._correct(pid, endpoints, entries) for pid in pids]
        workers = [current, *await self._old_workers.wind_down(old, current)]
        if old:
            self._pids = [worker.pid for worker in workers]
            tags = {worker.shape.tag for worker in workers}
            await self._master.off_loop(lambda: self._sweep(endpoints, tags))
        return current

    async def _correct(
        self, pid: int, endpoints: Sequence[Endpoint], entries: Mapping[str, str]
    ) -> Worker:
        worker = await read_worker(self._master, pid)
        if worker.is_stopped or not (commands := list(corrections(worker, endpoints, entries))):
            return worker
        said = await self._master.order(pid, commands)
        worker = await read_worker(self._master, pid)
        if left := next(corrections(worker, endpoints, entries), None):
            answer = shorten(printable(" ".join(said.split())), 200)
            raise Unsettled(f"HAProxy refused `{shorten(left, 60)}`: {answer}")
        return worker

    async def _shape(
        self,
        worker: Worker,
        endpoints: Sequence[Endpoint],
        entries: Mapping[str, str],
        without: Collection[str],
        is_moving: bool = False,
    ) -> Worker:
        """Brings the files up to date, and reloads if only that will do."""
        await self._master.off_loop(self._make_folder)
        rendered = self._render(endpoints, without, worker.shape.tag)
        own_socket = self._folder / LENDER.format(tag=worker.shape.tag)
        is_whole = not worker.stopping and await self._master.off_loop(own_socket.exists)
        if is_whole and worker.shape == rendered.shape:
            # The worker has its orders, and a reload or a start writes the files before it begins.
            with suppress(FrontError):
                await self._master.off_loop(lambda: self._store(rendered, entries))
            return worker
        rendered = self._render(endpoints, without, _new_tag(), is_moving)
        await self._master.off_loop(lambda: self._store(rendered, entries))
        await self._count()  # A worker of the last release may end at once, and its totals with it.
        await self._reload()
        return await self._tend(endpoints, entries)

    async def _reload(self) -> None:
        before = await self._processes()
        with suppress(Unsettled):  # the master hangs up, to run itself again
            await self._master.ask("reload")
        pid = await _settled(lambda: self._successor(before.reloads), _RELOAD)
        if pid is None or pid == before.current:
            raise FrontError("HAProxy refused its new config and keeps the last: its log says why")

    async def _successor(self, reloads: int) -> int | None:
        processes = await self._processes()
        old = [await read_worker(self._master, pid) for pid in processes.old]
        if processes.reloads == reloads or not all(worker.stopping for worker in old):
            raise Unsettled("HAProxy does not finish its reload")
        return processes.current

    async def _list(self, *, may_reload: bool = False) -> Sequence[int]:
        """Returns the workers' pids, the current one's first."""
        processes = await self._processes()
        if processes.current is None:
            if may_reload and processes.old:
                # Someone has ended the worker with a polite signal, which the master does not mind.
                await self._reload()
            raise Unsettled(_NO_WORKER)
        self._pids = processes.current, *processes.old
        return self._pids

    async def _workers(self) -> list[Worker]:
        return [await read_worker(self._master, pid) for pid in await self._list()]

    async def _streams_to(self, server: str) -> list[silence.Stream]:
        busy = {worker.pid: busy_servers(worker) for worker in await self._workers()}
        self._silence.keep_only({name for names in busy.values() for name in names.values()})
        streams = []
        for pid, names in busy.items():
            if targets := [target for target, name in names.items() if name == server]:
                streams += await silence.read_streams(self._master, pid, targets)
        return streams

    async def _count(self) -> dict[str, Counts]:
        workers = await self._workers()
        if self._totals is None:
            self._totals = totals.parse(await self._master.off_loop(lambda: self._read(_TOTALS)))
        before, self._totals = self._totals, totals.updated(self._totals, workers)
        if self._totals != before:
            text = json.dumps(self._totals)
            with suppress(FrontError):  # a full disk must not hold up a drain
                await self._master.off_loop(lambda: files.replace(self._folder / _TOTALS, text))
        return totals.counts(self._totals, workers)

    def _render(
        self,
        endpoints: Sequence[Endpoint],
        without: Collection[str],
        tag: str,
        is_moving: bool = False,
    ) -> Config:
        bound = {endpoint.backend for endpoint in endpoints}.difference(without)
        return config.render(
            endpoints,
            bound,
            _SCRIPTS.values(),
            self._files,
            tag,
            is_moving=is_moving,
            edition=self._edition,
            way=self._way,
        )

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if not (edition := self._read(gateway.EDITION)):
            files.replace(self._folder / gateway.EDITION, edition := _new_tag())
        self._edition, self._way = edition, gateway.way_to(self._folder)

    def _store(self, rendered: Config, entries: Mapping[str, str]) -> None:
        table = "".join(f"{key} {value}\n" for key, value in sorted(entries.items()))
        for name, text in {**_SCRIPTS, **rendered.certificates}.items():
            if self._read(name) != text:
                files.replace(self._folder / name, text)
        files.update(self._folder / MAP, table)
        files.update(self._folder / CONFIG, rendered.text)

    def _sweep(self, endpoints: Sequence[Endpoint], tags: Collection[str]) -> None:
        self._make_folder()
        keep = {ERRORS, MASTER}
        for one in endpoints:
            keep |= {one.socket, one.certificate_file}
            keep.add(gateway.front_socket(one.route, self._edition))
        for path in (*self._folder.glob("*.sock"), *self._folder.glob("*.pem")):
            if path.name not in keep and path.name.partition(".")[0] not in tags:
                path.unlink(missing_ok=True)

    def _read(self, name: str) -> str:
        try:
            return (self._folder / name).read_text(encoding="utf-8", errors="replace")
        except FileNotFoundError:
            return ""


async def _settled(attempt: Callable[[], Awaitable[T]], timeout: float) -> T:
    over = asyncio.Event()
    timer = AwakeTimer(timeout, over.set)
    try:
        while not over.is_set():
            with suppress(Unsettled):
                return await attempt()
            await asyncio.sleep(_PAUSE)
        return await attempt()
    except Unsettled as error:
        # A plain FrontError makes no caller try again in turn.
        raise FrontError(str(error)) from None
    finally:
        timer.cancel()


def _new_tag() -> str:
    return secrets.token_hex(16)


def _by_route(blocked: Mapping[str, str]) -> dict[str, str]:
    return {route_of(backend): cause for backend, cause in blocked.items()}
