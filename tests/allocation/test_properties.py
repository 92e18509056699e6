"""What holds for every plan, and for every plan that follows another."""

import sys
from dataclasses import replace
from itertools import combinations, permutations

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.allocation import nodes
from tests.allocation.nodes import load, plan, refusals, slot, virtual
from tests.support.examples import examples
from trtllmd.allocation import names
from trtllmd.allocation.assignment import Assignment

NODES = st.sampled_from([virtual(8), load("pcie-pairs"), load("nvswitch"), load("mig")])
NAMES = st.text("a1_r-", min_size=1, max_size=4)
POOL = {"ports": (8000, 8039)}


@st.composite
def requests(draw, name=NAMES):
    pins = st.lists(st.integers(0, 7), min_size=1, max_size=2, unique=True).map(tuple)
    return slot(
        draw(name),
        draw(st.integers(0, 3) | pins),
        shared=draw(st.booleans()),
        ports={"http": 1, "grpc": 1, "more": draw(st.integers(1, 3))},
        pinned_ports=draw(st.dictionaries(st.just("http"), st.integers(7998, 8020))),
    )


LAYOUTS = st.lists(requests(), min_size=1, max_size=6, unique_by=lambda request: request.name)


def accepted(inventory, layout):
    """The layout less the slots that are refused, and its plan."""
    while refused := refusals(result := plan(inventory, *layout, **POOL)):
        layout = [request for request in layout if request.name not in refused]
    return layout, result


@given(NODES, LAYOUTS, LAYOUTS, st.sets(st.integers(0, 3), max_size=2))
def test_nothing_overlaps_and_every_slot_is_served_or_told_why(inventory, first, second, bad):
    cordoned = {inventory.gpus[index].uuid: "XID 79" for index in bad}
    keys = {"cordoned": cordoned, "relocate": [request.name for request in second], **POOL}
    layout = {request.name: request for request in [*first, *second]}
    result = plan(inventory, *layout.values(), after=plan(inventory, *first, **POOL), **keys)
    for a, b in combinations(result.assignments.values(), 2):
        assert not a.clash(b)
    for name, request in layout.items():
        got = result.assignments.get(name)
        if got is None or got.unplaced:
            assert name in {problem.slot for problem in result.problems}
            continue
        assert len({gpu.uuid for gpu in got.gpus} - set(cordoned)) == request.gpu_count
        assert isinstance(request.gpus, int) or tuple(g.index for g in got.gpus) == request.gpus
        assert len(got.all_ports()) == sum(request.ports.values())
        assert request.pinned_ports.items() <= got.ports.items()
        assert all(8000 <= p <= 8039 for p in got.all_ports() - {*request.pinned_ports.values()})


@given(NODES, LAYOUTS, st.randoms())
def test_the_order_of_slots_changes_nothing(inventory, layout, random):
    one = plan(inventory, *layout, **POOL)
    other = plan(inventory, *random.sample(layout, len(layout)), **POOL)
    assert (one.assignments, set(one.problems)) == (other.assignments, set(other.problems))


@given(NODES, LAYOUTS)
def test_planning_again_from_the_stored_plan_changes_nothing(inventory, layout):
    layout, first = accepted(inventory, layout)
    stored = {
        name: Assignment.model_validate_json(got.model_dump_json())
        for name, got in first.assignments.items()
    }
    keys = {"after": replace(first, assignments=stored), "relocate": stored, **POOL}
    assert plan(inventory, *layout, **keys) == first


@settings(max_examples=examples(300))
@given(NODES, LAYOUTS, st.data())
def test_no_edit_to_one_slot_moves_another(inventory, layout, data):
    edited = data.draw(st.sampled_from([*(request.name for request in layout), "a-new-one"]))
    layout, before = accepted(inventory, layout)
    others = [request for request in layout if request.name != edited]
    edit = data.draw(st.lists(requests(st.just(edited)), max_size=1))
    after = plan(inventory, *edit, *others, after=before, **POOL)
    for request in others:
        assert after.assignments[request.name] == before.assignments[request.name]


@given(NODES, LAYOUTS)
def test_exclusive_slots_with_room_have_disjoint_cpus(inventory, layout):
    alone = [got for got in accepted(inventory, layout)[1].assignments.values() if not got.shared]
    for a, b in combinations(alone, 2):
        assert not set(a.cpus) & set(b.cpus)


@given(st.sets(NAMES, min_size=2, max_size=5))
def test_no_name_in_shared_memory_begins_another(slots):
    daemons = [names.node_id_of(nodes.settings(), salt) for salt in ("host", "container")]
    owners = [(daemon, name) for daemon in daemons for name in slots]
    stems = [stem(*owner) for owner in owners for stem in (names.shm_prefix, names.tmp_dir)]
    ranks = [names.rank_prefix(names.shm_prefix(*o), rank) for o in owners for rank in (1, 10)]
    for group in ([stem.removeprefix("/dev/shm/") for stem in stems], ranks):
        assert not any(a.startswith(b) for a, b in permutations(group, 2))


def test_the_work_grows_in_step_with_the_number_of_slots():
    def lines_run(size):
        inventory = virtual(size)
        slots = [slot(f"s{n}", (n,) if n % 4 else 1, shared=n % 8 == 0) for n in range(size)]
        lines = 0

        def count(frame, event, arg):
            nonlocal lines
            lines += 1
            return count

        tracer = sys.gettrace()
        sys.settrace(count)
        try:
            result = plan(inventory, *slots, ports=(8000, 12000))
        finally:
            sys.settrace(tracer)
        assert not result.problems
        return lines

    lines_run(1)  # pydantic builds its validators on first use
    assert lines_run(1024) < 8.5 * lines_run(128)
