"""Makes launches, by starting a group or adopting one, and clears up after them."""

import asyncio
import os
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from trtllmd.allocation.names import LANES, lane_name
from trtllmd.common.folder_calls import FolderCalls, Hung
from trtllmd.common.record import changed
from trtllmd.groups.base import Backend, ContainerId, Group, GroupId, GroupSpec, Resources
from trtllmd.logs.kept import hand_over, keep, link_newest, spare
from trtllmd.logs.writer import log_parts
from trtllmd.plan.blueprint import Blueprint
from trtllmd.runtimes.spec import LaunchSpec
from trtllmd.slot.cold_tries import ColdTries
from trtllmd.slot.disk import Disk
from trtllmd.slot.launch import Launch
from trtllmd.state.live_config import LiveConfig
from trtllmd.state.paths import Paths
from trtllmd.state.records import LaunchRecord
from trtllmd.state.store import Store
from trtllmd.state.warnings import Warnings

_STARTS_AT_ONCE = 8  # each fork holds up the event loop for a moment
_LOG_TIMEOUT = 2.0


class Launcher:
    def __init__(
        self,
        backend: Backend,
        disk: Disk,
        config: LiveConfig,
        paths: Paths,
        store: Store,
        warnings: Warnings,
        node_id: str,
    ) -> None:
        self._backend, self._config, self._paths = backend, config, paths
        self.disk, self.cold_tries = disk, ColdTries(disk)
        self._running: dict[str, set[int]] = {}  # by slot, the launches that run or are starting
        self._last_ended: dict[str, int] = {}
        self._starts = asyncio.Semaphore(_STARTS_AT_ONCE)
        self._store, self._warnings, self._node_id = store, warnings, node_id

    async def start(self, blueprint: Blueprint, after: int) -> Launch:
        """Starts a launch with a number above `after`. If it raises OSError, nothing is left."""
        logs, running = self._paths.logs(blueprint.name), self._running_of(blueprint.name)
        number = 0
        try:
            blueprint = await self.disk.prepare(blueprint, cold=self.cold_tries.is_due(blueprint))
            number = max(after, await last_logged(logs, logs.path), *running) + 1
            spared = set(running)
            running.add(number)
            # The log of the launch that has just ended would be rotated first, if failed copies
            # came after it.
            if (ended := self._last_ended.pop(blueprint.name, number)) < number - 1:
                spared.add(ended)
            with suppress(OSError):
                await logs.call(partial(spare, logs.path, spared, number), _LOG_TIMEOUT)
            return await self._start(blueprint, number)
        except BaseException:
            running.discard(number)
            self.disk.clear(blueprint.name, blueprint.assignment)
            raise

    async def _start(self, blueprint: Blueprint, number: int) -> Launch:
        name, settings, spec = blueprint.lane_name, blueprint.settings, blueprint.spec()
        records, env, sleep_key = [], spec.environment(os.environ), None
        if variable := spec.sleep.key_variable:
            sleep_key = env[variable] = env.get(variable) or secrets.token_hex(16)

        async def remember(group: GroupId) -> bool:
            """Stores the record. If that fails, the next daemon finds the group by its label."""
            record = LaunchRecord(
                group=group,
                blueprint=blueprint,
                number=number,
                started=time.monotonic(),
                first_inference="due",
                sleep_key=sleep_key,
                oom_kills=self._backend.oom_kills(),
            )
            records.append(record)
            self._store.save(self._paths.launch(name), record)
            return await self._store.flush()

        group_spec = GroupSpec(
            label=self._label(name),
            argv=spec.argv,
            env=env,
            workdir=await _workdir(blueprint, spec),
            status_file=str(self._paths.status(name)),
            log_dir=self._paths.logs(blueprint.name).path,
            launch=number,
            log_max_size=self._config.node.log_max_size,
            log_keep=self._config.node.log_keep,
            resources=Resources(
                blueprint.name, blueprint.assignment, spec.links, settings.memory_max
            ),
            container=spec.container,
        )
        lingering = self._backend.lingering_port(blueprint)
        try:
            async with self._starts:
                group = await self._backend.start(group_spec, remember)
        except BaseException:
            self._store.discard(self._paths.launch(name))
            raise
        launch = self._launch(records[0], group, adopted=False)
        if lingering:
            launch.note_lingering_port()
        return launch

    def adopt(
        self, records: Mapping[str, LaunchRecord | None], planned: Mapping[str, Blueprint]
    ) -> dict[str, Launch]:
        """Returns each lane's launch from before this daemon, whether or not it still runs."""
        lanes = {lane_name(b.name, n): (b, n) for b in planned.values() for n in range(LANES)}
        names = dict.fromkeys([*planned, *records, *lanes])
        status_files = {self._label(name): str(self._paths.status(name)) for name in names}
        running, adopted = self._backend.find_running(status_files), {}
        for name in names:
            record, found = records.get(name), running.get(self._label(name))
            blueprint = planned.get(name) or (record.blueprint if record else None)
            stop_reason = None
            if found and blueprint is None and name in lanes:  # Such as a standby, or an old copy.
                slots_own, lane = lanes[name]
                blueprint = slots_own.in_lane(lane, self._config.node, self._node_id)
                stop_reason = "its version is not known"
            elif blueprint and (sleep := blueprint.settings.on_demand) and sleep.sleep != "stop":
                stop_reason = "it is not known whether it sleeps"
            # A record that could not be replaced is that of an earlier launch.
            if found and blueprint and (record is None or _is_later(found[0], record.group)):
                fate = "stopped" if stop_reason else "adopted as configured"
                self._warnings.add(f"the record of {name}'s launch is lost; it is {fate}")
                container = ContainerId.of(blueprint.spec().container, found[1])
                identity = changed(found[0], container=container)
                record = LaunchRecord(
                    group=identity,
                    blueprint=blueprint,
                    number=found[1],
                    started=time.monotonic(),
                    stop_reason=stop_reason,
                )
                self._store.save(self._paths.launch(name), record)
            if record and (group := self._backend.adopt(record.group)):
                self._store.holds(self._paths.launch(name), record)
                if record.stop_reason and record.signalled is None:
                    # stop_timeout begins again: with no daemon, its front went on sending requests.
                    record = changed(record, stop_began=max(record.stop_began, time.monotonic()))
                adopted[name] = self._launch(record, group, adopted=True)
                self.disk.hold(record.blueprint.name, record.blueprint.assignment)
                self._running_of(record.blueprint.name).add(record.number)
            elif record:
                self._store.discard(self._paths.launch(name))
        return adopted

    async def tidy(self, launch: Launch, *, keep_log: bool) -> None:
        """Clears up after a group that is gone. `keep_log` saves its log from rotation."""
        log, number, running = launch.log, launch.record.number, self._running_of(launch.name)
        self.disk.sweep(launch.name, launch.assignment)
        if keep_log:
            with suppress(OSError):
                await log.call(partial(keep, log.path, number), _LOG_TIMEOUT)
        running.discard(number)
        self._last_ended[launch.name] = number
        with suppress(OSError):
            await log.call(partial(hand_over, log.path, number, set(running)), _LOG_TIMEOUT)
        await self.disk.settle(launch.name, launch.assignment)
        launch.group.release()

    async def link_log(self, launch: Launch) -> None:
        """Makes its log the current one, though a later launch may be running too, asleep."""
        with suppress(OSError):
            linking = partial(link_newest, launch.log.path, [launch.record.number])
            await launch.log.call(linking, _LOG_TIMEOUT)

    def forget(self, launch: Launch) -> None:
        self._store.discard(self._paths.launch(launch.lane_name))
        self._store.discard(Path(launch.group.id.status_file))

    def _launch(self, record: LaunchRecord, group: Group, *, adopted: bool) -> Launch:
        log = self._paths.logs(record.blueprint.name)
        path = self._paths.launch(record.blueprint.lane_name)
        return Launch(record, group, log, self._store, path, adopted=adopted)

    def _running_of(self, slot: str) -> set[int]:
        return self._running.setdefault(slot, set())

    def _label(self, slot: str) -> str:
        return f"{self._node_id}/{slot}"


async def last_logged(calls: FolderCalls, folder: str) -> int:
    """Returns the number of the latest launch that has a log there, or 0."""
    with suppress(Hung):
        parts = await calls.call(partial(log_parts, folder), _LOG_TIMEOUT)
        return max((launch for launch, _ in parts), default=0)
    return 0


async def keep_no_record(_: GroupId) -> bool:
    """Stands for `remember` in the start of a group that no daemon needs a record of."""
    return False


def _is_later(group: GroupId, recorded: GroupId) -> bool:
    return group.boot_id != recorded.boot_id or group.shim_start > recorded.shim_start


async def _workdir(blueprint: Blueprint, spec: LaunchSpec) -> str:
    """Returns the folder to start in: the cache, if the server can't write in its workdir.

    By default the workdir is the config's folder, which the unit and the Dockerfile make read-only.
    A server whose arguments name a file there stays in it.
    """
    workdir, cache = blueprint.settings.workdir, blueprint.assignment.cache_dir

    def is_of_no_use() -> bool:
        words = (word.rpartition("=")[2] for word in (*spec.argv, *spec.env.values()))
        relative = (word for word in words if word and not os.path.isabs(word))
        needed = any(os.path.exists(os.path.join(workdir, word)) for word in relative)
        return not (needed or os.access(workdir, os.W_OK))

    may_move = spec.writes_in_workdir and bool(cache) and not spec.container
    return cache if may_move and await FolderCalls(workdir).call(is_of_no_use) else workdir
