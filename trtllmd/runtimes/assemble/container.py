"""The engine's `run` for a slot that has a container, and what differs inside."""

import csv
import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from trtllmd.allocation.assignment import AssignedGpu, Assignment
from trtllmd.allocation.names import node_id_in
from trtllmd.common.record import changed
from trtllmd.common.units import format_ranges
from trtllmd.config.container_values import Mount
from trtllmd.config.settings import ContainerSettings, SlotSettings
from trtllmd.containers import cdi
from trtllmd.containers.facts import ContainerFacts
from trtllmd.gpu.inventory import VIRTUAL_PREFIX
from trtllmd.runtimes.assemble import options
from trtllmd.runtimes.spec import (
    CONTROL_FOLDER,
    LAUNCH,
    MARK,
    MARK_LABEL,
    NODE_LABEL,
    ContainerSpec,
)

GpuWay = Literal["none", "cdi", "gpus"]


@dataclass(frozen=True)
class Container:
    slot: SlotSettings
    settings: ContainerSettings
    facts: ContainerFacts
    given: Assignment

    @property
    def is_own_user(self) -> bool:
        """Returns whether it runs as the daemon's user, who can then remove what it writes."""
        ours = (self.facts.user, self.facts.user.partition(":")[0])
        return self.settings.user in (None, *ours) or (self.settings.user, ours[1]) == ("root", "0")

    @property
    def assignment(self) -> Assignment:
        """Returns the assignment as it looks from inside the container."""
        inside = changed(self.given, visible_devices=self._visible_devices)
        return inside if self.is_own_user else changed(inside, cache_dir="", scratch_dir="")

    @property
    def entry_point(self) -> tuple[str, ...]:
        own = options.last(self.settings.args, "--entrypoint")
        return self.facts.image.entry_point if own is None else tuple(filter(None, [own]))

    @property
    def env(self) -> dict[str, str]:
        """Returns default variables, which the slot's own overrule."""
        cache = self.assignment.cache_dir
        env = {} if cache else {"TMPDIR": "/tmp"}  # an engine mounts /dev/shm noexec
        if self.is_own_user and not self.facts.user.startswith("0:"):
            # The image does not know this user, and PyTorch asks for its name.
            home = f"{cache}/home" if cache else "/tmp"
            env |= {"HOME": home, "USER": "trtllmd", "LOGNAME": "trtllmd"}
        if hub := self._hub_cache:
            env |= {"HF_HOME": hub, "LLAMA_CACHE": f"{hub}/llama.cpp"}
        return env

    @property
    def gpu_way(self) -> GpuWay:
        if all(gpu.uuid.startswith(VIRTUAL_PREFIX) for gpu in self.given.gpus):
            return "none"
        has_all = self.facts.engine.reads_cdi and all(map(self._cdi_name, self.given.gpus))
        # Podman 4 takes --gpus, and silently gives none. With CDI it at least refuses.
        return "cdi" if has_all or self.facts.engine.kind == "podman" else "gpus"

    @property
    def gpus_without_cdi(self) -> list[AssignedGpu]:
        needed = () if self.gpu_way == "none" else self.given.gpus
        return [gpu for gpu in needed if not (self.facts.engine.reads_cdi and self._cdi_name(gpu))]

    @property
    def mounts(self) -> list[Mount]:
        """Returns the mounts. The operator's replace any of ours at the same target."""
        inside = self.assignment
        writable = filter(None, (inside.cache_dir, inside.scratch_dir, self._hub_cache))
        guarded = {mount.source for mount in self.settings.mounts if mount.read_only}
        mounts = [
            *(Mount(source=path, target=path, read_only=True) for path in self.facts.model_paths),
            *(Mount(source=path, target=path, read_only=path in guarded) for path in writable),
            Mount(source=self._folder, target=CONTROL_FOLDER),
            *self.settings.mounts,
        ]
        return list({mount.target: mount for mount in mounts}.values())

    def run(
        self, command: Sequence[str], more: Sequence[str], *, writes_in_workdir: bool
    ) -> tuple[list[str], ContainerSpec]:
        """Returns the engine's command. `more` is `container.args`, with placeholders filled."""
        node = node_id_in(self.given.shm_prefix) if self.given.shm_prefix else ""
        name = f"trtllmd-{node}-{self.slot.name}-{LAUNCH}"
        marks = [
            *self.facts.engine.argv,
            # There is no --rm: older Dockers kill such a container at a restart, live-restore or
            # not.
            *("run", "--detach", "--pull=never", f"--name={name}"),
            f"--label={NODE_LABEL}={node}",
            f"--label={MARK_LABEL}={MARK}",
            f"--ulimit=locks={MARK}:{MARK}",
        ]
        entry_options = {at for one in options.find(more, "--entrypoint") for at in one.span}
        argv = [
            *marks,
            *self._options(writes_in_workdir),
            *(word for at, word in enumerate(more) if at not in entry_options),
            "--entrypoint=/bin/sh",
            self.facts.image.id or self.settings.image,
            f"{CONTROL_FOLDER}/init",
            *command,
        ]
        needed = tuple(filter(None, [self._hub_cache]))
        return argv, ContainerSpec(self.facts.engine.argv, name, self._folder, len(marks), needed)

    def _options(self, writes_in_workdir: bool) -> Iterator[str]:
        slot, facts, engine = self.slot, self.facts, self.facts.engine
        yield from ("--network=host", f"--shm-size={self.settings.shm_size}")
        yield from ("--log-driver=none", "--no-healthcheck")  # both are the supervisor's jobs
        yield from ("--cap-add=SYS_NICE", "--security-opt=label=disable")
        yield f"--user={self.settings.user or facts.user}"
        yield from (f"--group-add={group}" for group in facts.groups if self.is_own_user)
        yield from (f"--ulimit={limit}" for limit in facts.limits)
        if engine.kind == "podman":
            yield "--pids-limit=0"  # its default of 2,048 counts threads
        if self.given.cpus and engine.limits_cpus:
            yield f"--cpuset-cpus={format_ranges(self.given.cpus)}"
        if slot.memory_max and engine.limits_memory:
            yield from (f"--memory={slot.memory_max}", f"--memory-swap={slot.memory_max}")
        yield from self._gpu_options()
        for mount in self.mounts:
            fields = ["type=bind", f"source={mount.source}", f"target={mount.target}"]
            if mount.read_only:
                fields.append("readonly")
            yield f"--mount={_csv(fields)}"
        if self.settings.workdir_is_set:
            yield f"--workdir={slot.workdir}"
        elif writes_in_workdir:
            yield f"--workdir={self.assignment.cache_dir or '/tmp'}"

    def _gpu_options(self) -> Iterator[str]:
        if self.gpu_way == "gpus":
            yield f"--gpus={_csv(['device=' + ','.join(gpu.uuid for gpu in self.given.gpus)])}"
            return
        # CUDA images ask for all, which a host with NVIDIA's runtime as its default would grant.
        yield "--env=NVIDIA_VISIBLE_DEVICES=void"
        for gpu in self.given.gpus if self.gpu_way == "cdi" else ():
            yield f"--device={cdi.KIND}={self._cdi_name(gpu) or gpu.uuid}"

    def _cdi_name(self, gpu: AssignedGpu) -> str | None:
        """Returns the GPU's name in the CDI spec. An older nvidia-ctk gives only its index."""
        names = (gpu.uuid,) if gpu.parent else (gpu.uuid, str(gpu.index))
        return next((name for name in names if name in self.facts.cdi_devices), None)

    @property
    def _visible_devices(self) -> str:
        """Renumbers the GPUs from 0 in PCI order, as CUDA does inside. A UUID stays as it is."""
        words = self.given.visible_devices.split(",")
        if not all(word.isdecimal() for word in words):
            return self.given.visible_devices
        return ",".join(str(sorted(words, key=int).index(word)) for word in words)

    @property
    def _folder(self) -> str:
        return f"{self.given.tmp_dir}/container"

    @property
    def _hub_cache(self) -> str:
        hub = self.facts.hub_cache
        if self.is_own_user or not hub:
            return hub
        is_mounted = any(mount.source == hub for mount in self.settings.mounts)
        if is_mounted or (self.settings.user or "").partition(":")[0] not in ("root", "0"):
            return ""
        is_chosen = "HF_HOME" in self.slot.variables
        return hub if is_chosen else f"{hub}/root"  # root's files would be in the daemon's way


def container_of(
    slot: SlotSettings, facts: ContainerFacts | None, assignment: Assignment
) -> Container | None:
    if slot.container is None:
        return None
    return Container(slot, slot.container, facts or ContainerFacts(), assignment)


def on_host(path: str, slot: SlotSettings) -> str:
    """Returns the path on the host of a file that the server is given."""
    return (slot.container and through(path, slot.container.mounts)) or path


def through(path: str, mounts: Sequence[Mount]) -> str | None:
    """Returns where a path of the container is on the host, if one of the mounts has it."""
    for mount in sorted(mounts, key=lambda mount: -len(mount.target)):
        if f"{path}/".startswith(f"{mount.target}/"):
            return os.path.normpath(mount.source + path.removeprefix(mount.target))
    return None


def _csv(fields: Sequence[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()
