"""What no runtime accepts, whatever is on disk."""

from collections.abc import Iterator

from trtllmd.allocation.assignment import Assignment
from trtllmd.common.errors import Problem, Severity
from trtllmd.common.redact import is_secret_name
from trtllmd.common.text import suggest
from trtllmd.config.settings import SlotSettings
from trtllmd.containers.facts import ContainerFacts
from trtllmd.runtimes.assemble.command_line import inference_probe, per_rank_env
from trtllmd.runtimes.assemble.container import container_of
from trtllmd.runtimes.assemble.container_rules import container_problems
from trtllmd.runtimes.assemble.engine_clients import container_client
from trtllmd.runtimes.assemble.environment import RESERVED
from trtllmd.runtimes.assemble.placeholders import mentioned
from trtllmd.runtimes.base import Runtime, ServerTraits

_LAUNCHER = "launch_triton_server.py"
_MIN_HOLD_FOR_STANDBY = 15  # The first sleep of an 8B model was seen to take 9 s.
_OWN_LIMITS = {
    "triton": "max_tokens_in_paged_kv_cache, or kv_cache_config.max_tokens, in each LLM's config; "
    "a fraction of free memory would depend on the order of starts",
    "command": "a limit of its own, as a size and not as a share of free memory",
}


def launch_problems(
    runtime: Runtime, assignment: Assignment, facts: ContainerFacts | None = None
) -> Iterator[Problem]:
    slot = runtime.settings
    if container := container_of(slot, facts, assignment):
        yield from container_problems(container)
    yield from runtime.problems(container.assignment if container else assignment)
    for name, way_out in RESERVED.items():
        if name in slot.variables:
            yield Problem(f"trtllmd sets {name} itself. {way_out}", key=slot.key_that_sets(name))
    yield from _port_problems(runtime)
    if slot.gpu_memory and slot.runtime in _OWN_LIMITS:
        message = f"trtllmd can't hold this server to it. Set {_OWN_LIMITS[slot.runtime]}."
        yield Problem(message, key="gpu_memory", severity=Severity.NOTE)
    if runtime.ranks:
        yield from _mpirun_problems(runtime)
    given = slot.health.inference
    wanted = given.enabled and (given.body or given.expect)
    if wanted and not inference_probe(given, runtime.server(assignment).inference):
        unread = runtime.model_source and not runtime.facts.models  # It may yet bring a default.
        yield Problem(
            "there is no default route to probe for this model. Set health.inference.path.",
            key="health.inference",
            severity=Severity.NOTE if unread else Severity.ERROR,
        )
    if slot.standby:
        yield from _standby_problems(runtime)
    if runtime.way_to_sleep != "stop":
        yield from _sleep_problems(runtime, runtime.server(assignment))
    if any(_LAUNCHER in word for word in (*slot.command, *slot.args)):
        yield Problem(
            f"{_LAUNCHER} starts Triton in the background and exits, which ends the launch. "
            "Use a triton slot: `trtllmd import` writes one from this command line.",
            key="command",
            severity=Severity.WARNING,
        )
    if client := container_client(slot):
        key, name = client
        harm = "its ranks and its listener may not be found, so a stop can cut requests"
        if name != "podman":  # Podman's containers stay below the slot's shim.
            harm = f"killing a {name} client does not stop its container, so a server can outlive "
            harm += "its slot and keep its GPUs and ports; a slot with a health route never "
            harm += "becomes ready, since its port is held by no process of its own"
        yield Problem(
            f"{harm}; nor does the slot's environment reach the container. Use "
            'container = "IMAGE" instead: `trtllmd import` writes that from this command line.',
            key=key,
            severity=Severity.WARNING,
        )


def _standby_problems(runtime: Runtime) -> Iterator[Problem]:
    slot = runtime.settings
    if not runtime.gpu_count:
        message = "a standby sleeps on the slot's GPUs, and it has none. Use replicas = 2 instead."
        yield Problem(message, key="standby")
    if slot.ports:
        yield Problem("a standby needs ports of its own. Remove ports.", key="standby")
    if slot.front and slot.front.hold < _MIN_HOLD_FOR_STANDBY:
        message = "requests must be able to wait while the server sleeps and wakes. "
        message += f"Raise front.hold to at least {_MIN_HOLD_FOR_STANDBY}s."
        yield Problem(message, key="standby")
    if slot.restart.policy == "never":
        yield Problem('with restart.policy "never", no standby may take over.', key="standby")


def _sleep_problems(runtime: Runtime, server: ServerTraits) -> Iterator[Problem]:
    slot = runtime.settings
    key = "standby" if slot.standby else "on_demand.sleep"
    if runtime.way_to_sleep == "server" and not runtime.has_own_sleep:
        other = '"checkpoint"' if runtime.gpu_count == 1 else '"stop"'
        message = "only vllm and sglang can be told to sleep, and this slot's runtime is "
        yield Problem(f"{message}{slot.runtime}. Use {other}.", key=key)
    elif runtime.way_to_sleep == "checkpoint" and runtime.gpu_count > 1:
        other = '"server"' if runtime.has_own_sleep else '"stop"'
        remedy = "Only vllm and sglang can have a standby there" if slot.standby else f"Use {other}"
        message = f"the driver can't checkpoint a slot with {runtime.gpu_count} GPUs. {remedy}."
        yield Problem(message, key=key)
    elif not inference_probe(slot.health.inference, server.inference):
        message = "with no inference probe, a wake can't be proved. Set health.inference."
        yield Problem(message, key=key, severity=Severity.WARNING)


def _rank_words(slot: SlotSettings) -> dict[str, tuple[str, ...]]:
    return {
        "rank_wrapper": slot.rank_wrapper,
        "command": slot.command,
        "args": slot.args,
        "rank0_args": slot.rank0_args,
    }


def _port_problems(runtime: Runtime) -> Iterator[Problem]:
    slot = runtime.settings
    names = [*runtime.port_names, *runtime.internal_ports, *slot.extra_ports]
    known = [f"{name}_port" for name in names]
    texts = _rank_words(slot) | {"wrapper": slot.wrapper, "env": tuple(slot.env.values())}
    for key, words in texts.items():
        for name in sorted(mentioned(*words).difference(known)):
            if name.endswith("_port"):  # other braces pass through, but this one looks meant
                hint = suggest(name, known) or " Add the port to extra_ports."
                message = f"the slot has no such port, so {{{name}}} is passed as it is.{hint}"
                yield Problem(message, key=key, severity=Severity.WARNING)
    for name in slot.ports:
        if name not in names:
            message = f"{slot.runtime} has no {name} port, so this is not used."
            yield Problem(message, key=f"ports.{name}", severity=Severity.NOTE)


def _mpirun_problems(runtime: Runtime) -> Iterator[Problem]:
    slot = runtime.settings
    for key, words in _rank_words(slot).items():
        if ":" in words:
            message = 'mpirun would take a bare ":" for the start of another rank.'
            yield Problem(f"{message} Join it to its option, as in --option=:", key=key)
    for name in per_rank_env(runtime):
        if is_secret_name(name):
            yield Problem(
                "a value with {rank} or {shm_prefix} goes on each rank's command line, where "
                "every user can read it, and this name looks like a secret's. Remove the "
                "placeholder; a rank finds its number in OMPI_COMM_WORLD_RANK.",
                key=f"env.{name}",
            )
