"""What a slot's engine and image were found to be."""

from typing import Literal

from trtllmd.common.record import Record


class EngineFacts(Record):
    argv: tuple[str, ...] = ("docker",)
    kind: Literal["docker", "podman", ""] = ""  # It is empty if the engine has never answered.
    version: str = ""
    rootless: bool = False
    reads_cdi: bool = False
    limits_cpus: bool = True
    limits_memory: bool = True
    live_restore: bool = False


class ImageFacts(Record):
    name: str = ""  # as configured
    id: str = ""  # It is empty if the host does not have the image.
    entry_point: tuple[str, ...] = ()


class ContainerFacts(Record):
    engine: EngineFacts = EngineFacts()
    image: ImageFacts = ImageFacts()
    cdi_devices: tuple[str, ...] = ()
    model_paths: tuple[str, ...] = ()  # The model and what it leads to are mounted read-only.
    hub_cache: str = ""  # This is mounted for a model that the server downloads.
    # These are the daemon's own, so that a server has what it would have as a process.
    user: str = "0:0"
    groups: tuple[int, ...] = ()
    limits: tuple[str, ...] = ()  # values of --ulimit

    @property
    def needs_pull(self) -> bool:
        return bool(self.engine.kind and not self.image.id)
