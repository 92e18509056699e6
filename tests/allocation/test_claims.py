"""The ledger of GPUs and ports."""

from trtllmd.allocation.assignment import AssignedGpu, Assignment
from trtllmd.allocation.claims import Claims, Kind, promised
from trtllmd.common.record import changed

GIB = 2**30


def on(*gpus, **more):
    return Assignment(gpus=tuple(AssignedGpu(index=n, uuid=f"GPU-{n}") for n in gpus), **more)


def in_the_way(claims, wanted, memory=None):
    wanted = changed(wanted, shared=True, memory=memory) if memory else wanted
    return [claim.slot for claim in claims.in_the_way(wanted, lambda _: True)]


def test_two_fit_on_a_card_where_three_do_not():
    claims = Claims(lambda _: 24 * GIB)
    claims.put("a", 0, Kind.HELD, on(0, shared=True, memory=10 * GIB))
    assert in_the_way(claims, on(0), 10 * GIB) == []
    claims.put("b", 0, Kind.PLANNED, on(0, shared=True, memory=10 * GIB))
    assert (in_the_way(claims, on(0), 10 * GIB), in_the_way(claims, on(0), 4 * GIB)) == (
        ["a", "b"],
        [],
    )


def test_a_copy_that_holds_what_it_is_promised_counts_once():
    claims = Claims()
    for kind in (Kind.HELD, Kind.PLANNED):
        claims.put("a", 0, kind, on(0, shared=True, memory=40 * GIB))
    assert in_the_way(claims, on(0), 40 * GIB) == []
    claims.put("a", 1, Kind.BESIDE, on(0, shared=True, memory=GIB))
    assert in_the_way(claims, on(0), 40 * GIB) != []


def test_sharers_keep_out_only_a_slot_that_needs_the_card():
    claims = Claims()
    claims.put("a", 0, Kind.HELD, on(0, shared=True))
    claims.put("b", 0, Kind.HELD, on(1))
    assert in_the_way(claims, on(0, 1, shared=True)) == ["b"]
    assert in_the_way(claims, on(0, 2)) == ["a"]


def test_a_claim_replaces_the_last_of_its_kind_and_covers_a_run_of_ports():
    claims, port = Claims(), Assignment(ports={"http": 8001})
    claims.put("a", 0, Kind.TARGET, on(0, ports={"side": 8000}, port_counts={"side": 2}))
    assert in_the_way(claims, port) == ["a"]
    claims.put("a", 0, Kind.TARGET, on(1))
    assert (in_the_way(claims, port), claims.gpus(lambda _: True)) == ([], {"GPU-1"})
    claims.put("a", 0, Kind.TARGET, None)
    assert list(claims) == []


def test_an_on_demand_slot_is_promised_only_its_ports():
    sleeper = promised(on(0, on_demand=True, ports={"http": 8000}))
    assert (sleeper.gpus, sleeper.ports) == ((), {"http": 8000})
