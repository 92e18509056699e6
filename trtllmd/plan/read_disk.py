"""Looks at the disk for one slot: its model, its executables and mpirun."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from trtllmd.common.errors import Problem, Severity
from trtllmd.common.record import changed
from trtllmd.config.masked import is_sealed
from trtllmd.config.secret_values import HEADER_VARIABLE
from trtllmd.config.settings import NodeSettings, SlotSettings
from trtllmd.host.executables import find_executable
from trtllmd.models.facts import ModelFacts
from trtllmd.plan.blueprint import Survey
from trtllmd.plan.files import fingerprints, weights_size
from trtllmd.plan.hub_source import hub_source
from trtllmd.plan.links import is_dangling, other_links, resolve_model
from trtllmd.plan.read_container import ContainerLook, excused
from trtllmd.plan.read_hub import pin_of
from trtllmd.runtimes.assemble import mpirun
from trtllmd.runtimes.assemble.environment import environment, operator_variables
from trtllmd.runtimes.assemble.placeholders import fill, mentioned
from trtllmd.runtimes.base import Runtime
from trtllmd.runtimes.registry import runtime_for

_NOT_PULLED = (
    "applies only to a model that trtllmd pulls from the hub, so not to a path or behind a "
    "wrapper. Remove it, or give the server its own flag in args."
)
_PRIVATE_TMP = "trtllmd.service has a /tmp of its own, so keep its models elsewhere."
_SECRET_IS_GONE = (
    "one of its secrets is no longer in the config, and secrets are not stored. "
    "Mend the config, and run `trtllmctl reload`."
)


def blind_survey(slot: SlotSettings, node: NodeSettings) -> Survey:
    """Returns the survey as far as it is known without the disk."""
    runtime = runtime_for(slot, ModelFacts())
    facts = ModelFacts(source=runtime.model_source)
    if slot.container:  # Its programs are in the image, and are not looked for on the host.
        return Survey(facts=facts, executable=runtime.executables[0])
    return Survey(facts=facts, executable=runtime.executables[-1], mpirun=node.mpirun)


def take_survey(
    slot: SlotSettings,
    node: NodeSettings,
    environ: Mapping[str, str],
    known: Survey | None,
    *,
    follow_links: bool,
    follow_cache: bool = False,
    pins: bool = True,
    is_running: bool = False,
) -> tuple[Survey, list[Problem]]:
    """Reads the slot's model, programs and container from the host, and lists what is wrong.

    Without `follow_links`, the model and the image are those that `known` found. So is the
    commit of a hub model without `follow_cache`. Without `pins`, that model is left to its server.
    """
    host = _Host(slot, environ)
    facts = blind_survey(slot, node).facts
    last = known.facts if known and known.facts.source == facts.source else None
    resolved = last.resolved if last and not (follow_links or last.hub) else None
    resolved = resolved or resolve_model(slot, facts.source)
    kept = _last_model(slot, last, is_running) if last and not resolved else None
    facts = changed(facts, resolved=resolved or kept)

    runtime = runtime_for(slot, facts)
    facts, problems = runtime.read(host.env)
    source = hub_source(runtime_for(slot, facts), environ) if pins else None
    if pin := source and pin_of(source.wanted, last.hub if last else None, follow=follow_cache):
        facts = changed(facts, resolved=pin.path, hub=pin)
        if pin.is_whole:
            facts, problems = runtime_for(slot, facts).read(host.env)
    elif slot.revision and pins and not source:
        problems.append(Problem(_NOT_PULLED, key="revision"))
    if problems and _is_in_private_tmp(facts.source, environ):
        problems[0] = replace(problems[0], message=f"{problems[0].message} {_PRIVATE_TMP}")
    problems = [replace(problem, key=problem.key or runtime.model_key) for problem in problems]
    complete = not any(problem.refuses for problem in problems)
    # Facts that can't be read now would change the slot's size, and so move GPUs.
    unread = problems and not (facts.models or facts.parallelism)
    is_damaged = not complete
    if last and slot.container and facts.models:  # A file that the host lacks may be in the image.
        is_wrong = any(problem.severity is Severity.ERROR for problem in problems)
        is_damaged = is_wrong or (is_damaged and not _sized(last) <= _sized(facts))
    if last and (is_damaged or unread or _unreadable(facts) & _readable_llms(last, facts)):
        facts = changed(last, resolved=facts.resolved, hub=facts.hub)

    if slot.model and facts.resolved:
        facts = changed(facts, weights=weights_size(facts.resolved))
    files = fingerprints(slot, facts, node)
    if kept and kept != facts.source and complete:
        message = f"{facts.source} leads nowhere, so the slot keeps {kept}. Mend the link."
        problems.append(Problem(message, key=runtime.model_key, severity=Severity.ABSENT))
    problems += host.missing_hooks()
    lost = [Problem(_SECRET_IS_GONE, severity=Severity.ABSENT)] if is_sealed(slot) else []
    if slot.container:
        look = ContainerLook(slot, slot.container, environ, known.container if known else None)
        container, problems = look.take(facts, problems, follow_tag=follow_links)
        complete = not any(p.refuses and not p.key.startswith("container") for p in problems)
        blind = changed(blind_survey(slot, node), links=other_links(slot), files=files)
        survey = changed(blind, facts=facts, complete=complete, container=container)
        return survey, lost + problems

    runtime = runtime_for(slot, facts)
    survey = Survey(
        facts=facts,
        complete=complete,
        executable=host.choose(runtime.executables),
        mpirun=node.mpirun,
        links=other_links(slot),
        files=files,
    )
    problems += host.missing(runtime)
    if runtime.ranks and not slot.wrapper:  # A wrapper brings its own mpirun.
        major, trouble = host.mpi_major(node.mpirun)
        survey = changed(survey, mpi_major=major)
        problems += trouble
    return survey, lost + ([*map(_excused, problems)] if slot.wrapper else problems)


def _last_model(slot: SlotSettings, last: ModelFacts, is_running: bool) -> str | None:
    """Returns where the model's path last led, if the slot is to keep that while it leads nowhere.

    Without it, a crash would bring back no model, or whichever the link names by then.
    """
    if last.hub or not (last.source and last.resolved) or (slot.wrapper and not slot.container):
        return None
    if is_dangling(slot, last.source):
        return last.resolved if is_running or os.path.exists(last.resolved) else None
    # Its mount may be lost. A container's model may instead have moved into the image.
    return last.resolved if is_running and not slot.container else None


def _is_in_private_tmp(path: str | None, environ: Mapping[str, str]) -> bool:
    """Says whether the path is missing from a /tmp that systemd may have hidden from the daemon."""
    is_in_tmp = path and path.startswith(("/tmp/", "/var/tmp/")) and not os.path.lexists(path)
    return bool(is_in_tmp) and "INVOCATION_ID" in environ


def _sized(facts: ModelFacts) -> set[str]:
    return {model.name for model in facts.models if model.parallelism}


def _unreadable(facts: ModelFacts) -> set[str]:
    return {model.name for model in facts.models if model.kind == "unreadable"}


def _readable_llms(last: ModelFacts, now: ModelFacts) -> set[str]:
    return {model.name for model in last.models if model.parallelism and last.path == now.path}


def _excused(problem: Problem) -> Problem:
    on_host = problem.key in ("wrapper", "workdir")
    outlook = "The slot waits until it is there." if on_host else "It may exist inside the wrapper."
    return excused(problem, outlook)


class _Host:
    """This machine, as a slot's launch will see it."""

    def __init__(self, slot: SlotSettings, environ: Mapping[str, str]) -> None:
        self._slot = slot
        self.env = environment(environ, operator_variables(slot, {"name": slot.name}))

    def choose(self, names: tuple[str, ...]) -> str:
        return next((name for name in names[:-1] if self._find(name)), names[-1])

    def missing(self, runtime: Runtime) -> Iterator[Problem]:
        slot = self._slot
        if not os.path.isdir(slot.workdir):
            message = f"the folder {slot.workdir} does not exist. Create it, or correct the path."
            yield Problem(message, key="workdir", severity=Severity.ABSENT)
        for header, text in slot.health.headers.items():
            for name in set(HEADER_VARIABLE.findall(text)) - self.env.keys():
                message = f"{name} is not set, so this header is not sent. Put it in env_file."
                yield Problem(message, key=f"health.headers.{header}", severity=Severity.WARNING)
        lines = {"wrapper": slot.wrapper[:1], "rank_wrapper": slot.rank_wrapper[:1]}
        if not slot.rank_wrapper:  # What a rank_wrapper runs may exist only inside it.
            lines[runtime.executable_key] = runtime.executables
        for key, written in lines.items():
            names = [self._named(name) for name in written]
            # Any other placeholder is known only at launch, which checks again.
            if names and not mentioned(*names) and not any(map(self._find, names)):
                message = f"{self._why_not(names)}. Install it, or give its path in {key}."
                yield Problem(message, key=key, severity=Severity.ABSENT)

    def missing_hooks(self) -> Iterator[Problem]:
        """Warns of each hook that can't run. It is no error, as the server must still start."""
        hooks = self._slot.hooks
        for key, argv in {"on_event": hooks.on_event, "post_stop": hooks.post_stop}.items():
            if argv and not (mentioned(name := self._named(argv[0])) or self._find(name)):
                message = f"{self._why_not([name])}, so this hook can't run. Correct its path."
                yield Problem(message, key=f"hooks.{key}", severity=Severity.WARNING)

    def mpi_major(self, name: str) -> tuple[int | None, list[Problem]]:
        way_out = "Install Open MPI 4 or 5, or give the path of its mpirun in [node] mpirun."
        path = self._find(name)
        if not path:
            message = f"{self._why_not([name])}. {way_out}"
            return None, [Problem(message, key="ranks", severity=Severity.ABSENT)]
        try:
            major = mpirun.major_version(path, self.env)
        except mpirun.NotOpenMpi:
            cause = "under it every rank of TensorRT-LLM would believe that it is rank 0 of 1"
            message = f"{path} is MPICH's launcher (Hydra): {cause}. {way_out}"
            return None, [Problem(message, key="ranks")]
        if major is None:
            message = f"`{path} --version` does not name Open MPI, so its options may not fit."
            return None, [Problem(message, key="ranks", severity=Severity.NOTE)]
        return major, []

    def _named(self, text: str) -> str:
        return fill(text, {"name": self._slot.name})

    def _find(self, name: str) -> str | None:
        return find_executable(name, self.env.get("PATH"), self._slot.workdir)

    def _why_not(self, names: list[str]) -> str:
        return " and ".join(
            f"{name} is not on the slot's PATH"
            if "/" not in name
            else f"{name} is not executable"
            if os.path.exists(os.path.join(self._slot.workdir, name))
            else f"{name} does not exist"
            for name in names
        )
