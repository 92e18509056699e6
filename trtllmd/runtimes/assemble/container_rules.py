"""What a slot with a container may not ask for, and what its engine can't give it."""

import re
from collections.abc import Iterator, Sequence

from trtllmd.allocation.pool import label
from trtllmd.common.errors import Problem, Severity
from trtllmd.containers import cdi
from trtllmd.runtimes.assemble.container import Container
from trtllmd.runtimes.assemble.entry_point import ignores_arguments
from trtllmd.runtimes.assemble.environment import RESERVED
from trtllmd.runtimes.spec import CONTROL_FOLDER

_GPUS = "Use the key gpus."
_PORTS = "The container is on the host's network: use the keys ports and address."
_LIFE = "Remove it: trtllmd starts, watches and removes the container."
_APART = "Remove it: it would let the slot reach other slots' GPUs, processes or memory."
_REFUSED = {
    **dict.fromkeys(("--gpus", "--device-cgroup-rule"), _GPUS),
    **dict.fromkeys(("--network", "--net", "-p", "--publish", "-P", "--publish-all"), _PORTS),
    **dict.fromkeys(("--name", "--rm", "-d", "--detach", "--restart", "--replace"), _LIFE),
    **dict.fromkeys(("--init", "--log-driver", "-a", "--attach", "--pod", "--rootfs"), _LIFE),
    **dict.fromkeys(("--privileged", "--pid", "--ipc", "--volumes-from"), _APART),
    "--cpuset-cpus": "Use the key cpus.",
    **dict.fromkeys(("-m", "--memory", "--memory-swap"), "Use the key memory_max."),
    "--shm-size": "Use the key container.shm_size.",
    **dict.fromkeys(("-u", "--user", "--userns"), "Use the key container.user."),
    "--pull": "Use the key container.pull.",
    **dict.fromkeys(("--env-file", "--env-host"), "Use the key env_file."),
}
_VARIABLES = "|".join(map(re.escape, ("NVIDIA_VISIBLE_DEVICES", *RESERVED)))
# Options of which only some values are refused.
_REFUSED_VALUES = (
    (("--device", "-v", "--volume", "--mount"), r"nvidia\.com/|/dev/nvidia(\d|-caps)", _GPUS),
    (("--device", "-v", "--volume", "--mount"), r"(^|[=:])/dev(/shm)?/?($|[:,])", _APART),
    (("-e", "--env"), rf"^({_VARIABLES})(=|$)", "Remove it: trtllmd sets that variable."),
    (("--ulimit",), r"^locks=", "Remove it: that limit marks the slot's processes."),
    (("-l", "--label"), r"^trtllmd\.", "Remove it: those labels are trtllmd's."),
)
_SWITCHES = "ditP"  # short options with no value, which can be run together
_OWN_PATHS = re.compile(rf"(/dev|/dev/shm|/dev/nvidia.*|/proc|/run|{CONTROL_FOLDER}(/.*)?)")


def container_problems(container: Container) -> Iterator[Problem]:
    slot, settings = container.slot, container.settings
    for option, way_out in dict(_refused(settings.args)).items():
        yield Problem(f"{option} is not allowed here. {way_out}", key="container.args")
    for mount in settings.mounts:
        if _OWN_PATHS.fullmatch(mount.target) or mount.source == "/dev":
            message = f"{mount.target} can't be mounted: the container must have its own."
            yield Problem(f"{message} Name a folder inside it.", key="container.mounts")
    if "NVIDIA_VISIBLE_DEVICES" in slot.variables:
        key = slot.key_that_sets("NVIDIA_VISIBLE_DEVICES")
        yield Problem(f"trtllmd sets NVIDIA_VISIBLE_DEVICES itself. {_GPUS}", key=key)
    if container.facts.engine.kind:
        yield from _engine_problems(container)


def _engine_problems(container: Container) -> Iterator[Problem]:
    engine = container.facts.engine
    if lacking := container.gpus_without_cdi:
        cause = f"no CDI spec names {label(lacking[0])}"
        if container.gpu_way == "cdi":
            message = f"{cause}, and Podman has no other way to pass it. {cdi.HOW_TO_GET}"
            yield Problem(message, key="container", severity=Severity.ABSENT)
        else:
            cause = cause if engine.reads_cdi else f"Docker {engine.version} has no CDI turned on"
            step = cdi.HOW_TO_GET if engine.reads_cdi else "Docker 28.2 has it by default."
            message = f"{cause}, so the GPUs are passed with --gpus. `systemctl daemon-reload` "
            message += f"can take those from a running container. {step}"
            yield Problem(message, key="container", severity=Severity.WARNING)
    if engine.kind == "docker" and engine.rootless:
        message = "rootless Docker may have a host network of its own, in which the server "
        message += "can't be reached. If it never turns ready, use Podman, or Docker as root."
        yield Problem(message, key="container", severity=Severity.WARNING)
    if ignores_arguments(container.entry_point):
        message = "the image's ENTRYPOINT is a shell command, which ignores the slot's own. "
        message += 'Put "--entrypoint=" in container.args.'
        yield Problem(message, key="container.image", severity=Severity.WARNING)
    if not engine.live_restore:
        message = "a restart of Docker would stop this server. "
        message += 'Put "live-restore": true in /etc/docker/daemon.json, and reload Docker.'
        yield Problem(message, key="container", severity=Severity.WARNING)
    if container.slot.memory_max and not engine.limits_memory:
        message = f"{engine.kind} has no memory controller here, so this is not enforced."
        yield Problem(message, key="memory_max", severity=Severity.WARNING)
    if not container.is_own_user:
        message = "the daemon could not remove this user's files, so the slot keeps no cache."
        yield Problem(message, key="container.user", severity=Severity.NOTE)


def _refused(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    for at, word in enumerate(args):
        follows_an_option = at and args[at - 1].startswith("-") and "=" not in args[at - 1]
        if word == "--" or not (word.startswith("-") or follows_an_option):
            yield f"word {at + 1}", "The engine would take it for the image. Use the key args."
        for option, joined in _options_in(word):
            value = joined or "".join(args[at + 1 : at + 2])
            if option in _REFUSED:
                yield option, _REFUSED[option]
            for names, pattern, way_out in _REFUSED_VALUES:
                if option in names and re.search(pattern, value):
                    yield f"this {option}", way_out


def _options_in(word: str) -> Iterator[tuple[str, str]]:
    """Yields each option in a word such as --name=value, -p80:80 or -itd, with its joined value."""
    if word.startswith("--"):
        name, _, value = word.partition("=")
        yield name, value
    elif word.startswith("-"):
        for at, letter in enumerate(word[1:], 2):
            yield f"-{letter}", word[at:].removeprefix("=")
            if letter not in _SWITCHES:
                return
