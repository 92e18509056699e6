"""From a config to a blueprint for each slot. `check`, `plan`, `run` and `reload` all come here."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from trtllmd.allocation.allocate import allocate
from trtllmd.allocation.assignment import AssignedGpu, Assignment
from trtllmd.allocation.request import Request
from trtllmd.common.errors import Problem, Severity
from trtllmd.common.folder_calls import Call, Hung
from trtllmd.common.record import changed
from trtllmd.common.text import plural
from trtllmd.config.load import Config
from trtllmd.config.settings import NodeSettings, SlotSettings
from trtllmd.gpu.inventory import Gpu, Inventory
from trtllmd.plan.blueprint import Blueprint, Survey
from trtllmd.plan.fronts import front_ports, front_problems
from trtllmd.plan.hub_source import hub_source
from trtllmd.plan.in_flux import is_in_flux
from trtllmd.plan.read_disk import blind_survey, take_survey
from trtllmd.plan.read_hub import ask_hub, hub_problems, is_news, stays_unpinned
from trtllmd.runtimes.assemble.rules import launch_problems
from trtllmd.runtimes.registry import runtime_for

_SLOW_SURVEY, _SURVEY_TIMEOUT = 1.0, 15.0
Looks = dict[str, tuple[Survey, list[Problem]]]


@dataclass(frozen=True)
class Context:
    """The node as it is now, and what it remembers."""

    node_id: str
    inventory: Inventory
    previous: Mapping[str, Assignment] = field(default_factory=dict)
    cordoned: Mapping[str, str] = field(default_factory=dict)
    relocate: Collection[str] = ()
    environ: Mapping[str, str] = field(default_factory=dict)
    known: Mapping[str, Survey] = field(default_factory=dict)  # each slot's last survey
    running: Mapping[str, Blueprint] = field(default_factory=dict)
    reserved_ports: Mapping[int, str] = field(default_factory=dict)  # Each has its owner's name.
    # These GPUs are left alone if possible. Each set is tried before the next, smaller one.
    avoided: Sequence[frozenset[str]] = ()
    # On-demand slots may borrow the GPUs of these, as they are stopped.
    lenders: Collection[str] = ()
    # Only these slots' surveys are waited for if they are slow. None means all.
    awaited: Collection[str] | None = None
    # Only these slots give up the commit that they have for a newer one. None means all.
    refreshed: Collection[str] | None = None
    # This is the card that each index in node.reserved_gpus named when it was written.
    reserved_cards: Mapping[int, AssignedGpu] = field(default_factory=dict)

    def refreshes(self, slot: str) -> bool:
        return self.refreshed is None or slot in self.refreshed


@dataclass(frozen=True)
class Plan:
    blueprints: dict[str, Blueprint]  # in config order
    problems: list[Problem]


def needs_gpus(config: Config) -> bool:
    return any(slot.gpus not in (0, ()) for slot in config.slots.values())


def build_plan(config: Config, context: Context, *, files: bool = True) -> Plan:
    """Makes the plan for a config. Without `files`, nothing on this machine is looked at."""
    surveyed: list[tuple[SlotSettings, Survey]] = []
    problems: list[Problem] = []
    looks = _look_at_all(config.slots, config.node, context) if files else {}
    looks = _after_asking_hub(config, context, looks)
    for name, slot in config.slots.items():
        survey, found = looks.get(name) or (blind_survey(slot, config.node), [])
        problems += _owned(slot, found)
        surveyed.append((slot, survey))
    problems += front_problems(config.slots.values(), config.node, files=files)
    elsewhere = not files and context.inventory.source == "none"
    plan = _place(surveyed, config.node, context, config, elsewhere=elsewhere)
    # Notes say what could not be checked, which without files is no news.
    problems += (p for p in plan.problems if files or p.severity is not Severity.NOTE)
    return Plan(plan.blueprints, [*config.problems, *map(config.locate, problems)])


def replan(blueprints: Mapping[str, Blueprint], node: NodeSettings, context: Context) -> Plan:
    """Allocates again without reading the disk, as after a cordon or a change in a slot's size."""
    return _place([(old.settings, old.survey) for old in blueprints.values()], node, context)


def resurvey(
    blueprint: Blueprint, node: NodeSettings, environ: Mapping[str, str]
) -> tuple[Survey, list[Problem]]:
    """Surveys the slot again before a launch. A link that was followed once stays as it was."""
    slot, assignment = blueprint.settings, blueprint.assignment
    survey, problems = take_survey(slot, node, environ, blueprint.survey, follow_links=False)
    runtime = runtime_for(slot, survey.facts)
    if runtime.gpu_count != len(assignment.gpus) and not assignment.unplaced:
        # The model's size has changed since the plan, so this survey needs a `replan`.
        message = (
            f"the model now needs {plural(runtime.gpu_count, 'GPU')}, and the slot was given "
            f"{len(assignment.gpus)}. Run trtllmctl reload."
        )
        problems.append(Problem(message, key="gpus", severity=Severity.ABSENT))
    else:
        problems += launch_problems(runtime, assignment, survey.container)
    return survey, _owned(slot, problems)


def _after_asking_hub(config: Config, context: Context, looks: Looks) -> Looks:
    """Returns the looks with the commits that the hub names, and with what it has refused."""
    sources = {}
    for name, (survey, _) in looks.items():
        slot, pin, known = config.slots[name], survey.facts.hub, context.known.get(name)
        has_commit = pin and known and known.facts.hub and known.facts.hub.wanted == pin.wanted
        is_due = not has_commit or context.refreshes(name)
        is_due &= not slot.env_file_is_unread  # That may hold its token, or name its cache.
        source = hub_source(runtime_for(slot, survey.facts), context.environ)
        if source and is_due and not stays_unpinned(context.running.get(name), slot):
            sources[name] = source
    answers, surveys = ask_hub(sources), {name: looks[name][0] for name in sources}
    moved = {
        name: changed(surveys[name], facts=changed(surveys[name].facts, hub=pin))
        for name, (pin, error) in answers.items()
        if pin and is_news(pin, surveys[name].facts.hub, error)
    }
    slots = {name: config.slots[name] for name in moved}
    looks = looks | _look_at_all(slots, config.node, replace(context, known=moved, awaited=None))
    for name, (_, error) in answers.items():
        survey, found = looks[name]
        more = hub_problems(config.slots[name], survey.facts.hub, error, context.running.get(name))
        looks[name] = survey, [*found, *more]
    return looks


def _look_at_all(slots: Mapping[str, SlotSettings], node: NodeSettings, context: Context) -> Looks:
    """Surveys the slots one after another, but lets none on a dead mount hold up the rest."""
    calls, slow = {}, False
    for name, slot in slots.items():
        call = calls[name] = Call(name, partial(_look_at, slot, node, context))
        slow = slow or not call.ends_within(_SLOW_SURVEY)
    looks, timeout, short_timeout = {}, _SURVEY_TIMEOUT, _SLOW_SURVEY
    for name, call in calls.items():
        slot, known = slots[name], context.known.get(name)
        is_awaited = context.awaited is None or name in context.awaited
        try:
            looks[name] = call.result(timeout if is_awaited else short_timeout)
        except Hung:
            survey, short_timeout = blind_survey(slot, node), 0
            timeout = 0 if is_awaited else timeout
            survey = known if known and known.facts.source == survey.facts.source else survey
            message = f"{survey.facts.source or slot.workdir}, or another of its files, does not "
            problem = Problem(f"{message}answer. Is a mount hung?", severity=Severity.ABSENT)
            looks[name] = changed(survey, complete=False), [problem]
    return looks


def _look_at(
    slot: SlotSettings, node: NodeSettings, context: Context
) -> tuple[Survey, list[Problem]]:
    known, running = context.known.get(slot.name), context.running.get(slot.name)
    survey, problems = take_survey(
        slot,
        node,
        context.environ,
        known,
        follow_links=True,
        follow_cache=context.refreshes(slot.name),
        pins=not stays_unpinned(running, slot),
        is_running=running is not None,
    )
    if running and is_in_flux(running, slot, survey):
        message = "its model looks half copied, or changed just now, so it runs on as it is. "
        message += f"When the copy is whole, reload again or run `trtllmctl restart {slot.name}`."
        kept = changed(survey, facts=running.survey.facts, complete=running.survey.complete)
        kept = changed(kept, files=running.survey.files)
        return kept, [Problem(message, severity=Severity.WARNING)]
    return survey, problems


def _place(
    surveyed: list[tuple[SlotSettings, Survey]],
    node: NodeSettings,
    context: Context,
    config: Config | None = None,
    *,
    elsewhere: bool = False,
) -> Plan:
    requests = [_request(slot, survey, config) for slot, survey in surveyed]
    inventory = context.inventory
    if elsewhere:  # Whether there are enough GPUs is not known, but pins can still collide.
        inventory = _named_gpus(requests, node)
        requests = [r if isinstance(r.gpus, tuple) else replace(r, gpus=0) for r in requests]
    allocation = allocate(
        requests,
        inventory,
        node,
        node_id=context.node_id,
        previous=context.previous,
        cordoned=context.cordoned,
        relocate=context.relocate,
        visible=context.environ.get("CUDA_VISIBLE_DEVICES"),
        reserved_cards=context.reserved_cards,
        avoided=context.avoided,
        lenders=context.lenders,
        reserved_ports={**context.reserved_ports, **front_ports(slot for slot, _ in surveyed)},
    )
    blueprints, problems = {}, list(allocation.problems)
    for slot, survey in surveyed:
        assignment = allocation.assignments.get(slot.name)
        runtime = runtime_for(slot, survey.facts)
        found = launch_problems(runtime, assignment or Assignment(), survey.container)
        problems += _owned(slot, found)
        if assignment:
            blueprints[slot.name] = Blueprint(settings=slot, survey=survey, assignment=assignment)
    return Plan(blueprints, problems)


def _request(slot: SlotSettings, survey: Survey, config: Config | None) -> Request:
    runtime = runtime_for(slot, survey.facts)
    ports = dict.fromkeys(runtime.port_names, 1) | runtime.internal_ports | slot.extra_ports
    return Request(
        name=slot.name,
        gpus=runtime.gpu_count if slot.gpus is None else slot.gpus,
        shared=slot.share_gpus or slot.gpu_memory is not None,
        memory=slot.gpu_memory,
        share=0 if slot.gpu_memory else runtime.own_share,
        on_demand=slot.on_demand is not None,
        ranks=runtime.ranks,
        ports=ports,
        internal=frozenset(runtime.internal_ports.keys() - slot.extra_ports.keys()),
        pinned_ports={name: port for name, port in slot.ports.items() if name in ports},
        cpus=slot.cpus,
        lines={key: config.line_of(slot.name, key) for key in ("gpus", "ports")} if config else {},
    )


def _named_gpus(requests: list[Request], node: NodeSettings) -> Inventory:
    """Returns an inventory that has just the GPUs that the config names."""
    pins = [gpu for r in requests if isinstance(r.gpus, tuple) for gpu in r.gpus]
    named = dict.fromkeys([*pins, *node.reserved_gpus])
    indices = [gpu for gpu in named if isinstance(gpu, int)]
    uuids = enumerate((gpu for gpu in named if isinstance(gpu, str)), max(indices, default=-1) + 1)
    gpus = [*((index, f"index-{index}") for index in sorted(indices)), *uuids]
    return Inventory(source="file", gpus=tuple(Gpu(index=i, uuid=uuid) for i, uuid in gpus))


def _owned(slot: SlotSettings, problems: Iterable[Problem]) -> list[Problem]:
    """Marks the problems as this slot's, so that one in a model's file says whose it is."""
    table = f"slots.{slot.set_name}"
    return [
        replace(problem, slot=slot.name, key=table if problem.file else problem.key)
        for problem in problems
    ]
