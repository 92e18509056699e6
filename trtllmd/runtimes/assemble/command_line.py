"""From an adapter to a launch spec: wrappers, mpirun, the environment and the probes."""

import os
from dataclasses import replace

from trtllmd.allocation.assignment import Assignment
from trtllmd.allocation.names import rank_prefix
from trtllmd.common.net import reach
from trtllmd.config.settings import InferenceSettings, ProgressSettings, SlotSettings
from trtllmd.runtimes.assemble import mpirun as mpi
from trtllmd.runtimes.assemble.container import Container
from trtllmd.runtimes.assemble.entry_point import as_server, as_wrapper
from trtllmd.runtimes.assemble.environment import SLOT_VARIABLE, isolation, operator_variables
from trtllmd.runtimes.assemble.folders import folders
from trtllmd.runtimes.assemble.options import engine_variables
from trtllmd.runtimes.assemble.placeholders import PER_RANK, fill, fill_all, mentioned, slot_values
from trtllmd.runtimes.base import Runtime, ServerTraits
from trtllmd.runtimes.spec import InferenceProbe, LaunchSpec, Probes, Progress


def launch_spec(
    runtime: Runtime,
    assignment: Assignment,
    *,
    executable: str,
    mpirun: str,
    mpi_major: int | None,
    container: Container | None = None,
) -> LaunchSpec:
    on_the_host = slot_values(runtime.settings, assignment, runtime.ranks)  # Hooks run on the host.
    assignment = container.assignment if container else assignment
    slot, ranks, server = runtime.settings, runtime.ranks, runtime.server(assignment)
    values = slot_values(slot, assignment, ranks)
    given, by_rank = operator_variables(slot, values), per_rank_env(runtime)
    places = folders(slot, assignment, server.caches)
    defaults = server.default_env | places.caches | (container.env if container else {})
    env = {  # later ones win: defaults, the operator's, then what keeps slots apart
        "TMPDIR": places.tmpdir,
        **defaults,
        **(mpi.transport_env(spawns=server.spawns) if ranks or server.spawns else {}),
        **server.env,
        **{name: value for name, value in given.items() if name not in by_rank},
        **isolation(slot.name, assignment),
        **(mpi.job_env(assignment.mpi_job) if ranks else {}),
    }

    entry_point = container.entry_point if container else ()

    def program(rank: int, own: dict[str, str]) -> list[str]:
        return [fill(executable, own), *runtime.arguments(assignment, rank, own)]

    def command(rank: int) -> list[str]:
        own = values
        if ranks:
            own = values | {
                "rank": str(rank),
                "shm_prefix": rank_prefix(assignment.shm_prefix, rank),
            }
        variables = [f"{name}={fill(slot.env[name], own)}" for name in by_rank]
        if ranks and server.leaves_job:
            variables += [f"{name}={env[name]}" for name in mpi.WITHHELD if name in env]
        return [
            *(["env", *variables] if variables else []),
            *fill_all(slot.rank_wrapper, own),
            *(as_server(entry_point, program(rank, own)) or program(rank, own)),
        ]

    inner = mpi.mpirun_argv(mpirun, [command(r) for r in range(ranks)]) if ranks else command(0)
    wrapper = fill_all(slot.wrapper, values)
    # What a wrapper runs may exist only inside it.
    on_host = [*([mpirun] if ranks else []), (*slot.rank_wrapper, executable)[0]]
    argv, executables, inside = [*wrapper, *inner], wrapper[:1] or fill_all(on_host, values), None
    if container:
        if not as_server(entry_point, program(0, values)):
            argv = as_wrapper(entry_point, argv)
        more = fill_all(container.settings.args, values)
        argv, inside = container.run(argv, more, writes_in_workdir=server.writes_in_workdir)
        executables = ()
    shm_bytes = server.shm_bytes + (ranks * mpi.SHM_BYTES_A_RANK if ranks > 1 else 0)
    hooks = {"on_event": slot.hooks.on_event, "post_stop": slot.hooks.post_stop}
    return LaunchSpec(
        argv=tuple(argv),
        env=env,
        probes=_probes(slot, assignment, server),
        defaults=frozenset(defaults.keys() - given.keys()),
        api_key=replace(server.api_key, from_engine=engine_variables(slot)),
        writes_in_workdir=server.writes_in_workdir,
        ranks=ranks,
        mpi_namespace=mpi.namespace(assignment.mpi_job, mpi_major) if ranks else None,
        listens=_listens(assignment, server),
        drained_marker=server.drained_marker,
        cut_marker=server.cut_marker,
        cuts_requests=server.cuts_requests or bool(slot.health.progress.in_flight),
        may_finish=server.may_finish,
        executables=executables,
        shm_bytes=0 if container else shm_bytes,
        hooks={name: fill_all(argv, on_the_host) for name, argv in hooks.items() if argv},
        hook_env=operator_variables(slot, on_the_host) | {SLOT_VARIABLE: slot.name},
        links=server.links | places.links,
        caches=places.kept,
        container=inside,
        sleep=replace(server.sleep, by_driver=runtime.way_to_sleep == "checkpoint"),
        tools_dir=os.path.dirname(fill(executable, values)) if server.uses_own_tools else "",
    )


def per_rank_env(runtime: Runtime) -> list[str]:
    """Returns the variables that differ between ranks, which mpirun's environment can't carry."""
    env = runtime.settings.env if runtime.ranks else {}
    return [name for name, value in env.items() if mentioned(value) & PER_RANK]


def inference_probe(
    given: InferenceSettings, default: InferenceProbe | None
) -> InferenceProbe | None:
    if not given.enabled:
        return None
    if given.path:
        return InferenceProbe(given.path, given.body, given.expect, guessed=False)
    if default and (given.body or given.expect):
        return InferenceProbe(default.path, given.body or default.body, given.expect, guessed=False)
    return default


def _probes(slot: SlotSettings, assignment: Assignment, server: ServerTraits) -> Probes:
    health, progress = slot.health, _progress(slot.health.progress, assignment, server)
    # Triton is "not ready" while a client loads a model, which is no reason to restart it.
    own_route = health.path not in (None, server.ready_path)
    return Probes(
        host=reach(slot.address),
        port=assignment.ports.get("http", 0),
        ready_path=health.path or server.ready_path,
        live_path=health.path if own_route else server.live_path,
        live_path_queues=own_route or server.live_path_queues,
        inference=inference_probe(health.inference, server.inference),
        progress=progress,
        possible_progress=None if progress else server.possible_progress,
        reset_connections=server.binds_exclusively,
        signs_of_sleep=server.signs_of_sleep,
    )


def _progress(
    given: ProgressSettings, assignment: Assignment, server: ServerTraits
) -> Progress | None:
    if not (given.counters or given.in_flight):
        return server.progress
    port = assignment.ports.get(server.counters_port, 0)
    usual = server.progress or server.possible_progress or Progress(port, given.path, ())
    path = usual.path if given.path == ProgressSettings().path else given.path
    if given.counters:
        usual = Progress(port, path, given.counters, names=usual.names)
    return replace(usual, path=path, in_flight=given.in_flight)


def _listens(assignment: Assignment, server: ServerTraits) -> tuple[int, ...]:
    return tuple(
        first + offset
        for name, first in assignment.ports.items()
        if name in server.listens
        for offset in range(assignment.port_counts.get(name, 1))
    )
