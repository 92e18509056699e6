"""Who sleeps and who wakes, over whole days of random requests."""

import math
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.examples import examples
from trtllmd.allocation.turns import Contender, take_turns

LOAD, DRAIN, MIN_AWAKE, IDLE = 5, 2, 4, 30


def awake(name, gpu, **more):
    return Contender(name, 1, frozenset([gpu]), (gpu,), is_awake=True, **{"stays_until": 0} | more)


def test_a_free_gpu_comes_first_then_the_longest_idle_then_the_longest_awake():
    others = [
        awake("new", "0", stays_until=200, idle_since=1),
        awake("busy", "1", stays_until=50),
        awake("older", "2", stays_until=40),
        awake("idle", "3", idle_since=90),
        awake("idler", "4", idle_since=80),
    ]
    asker = Contender("a", 1, home=("1",), asked_since=99)
    assert take_turns([*others, asker], "012345", 100).wake == {"a": ("5",)}
    for count, victim in ((5, ["idler"]), (4, ["idle"]), (3, ["older"]), (1, [])):
        turns = take_turns([*others[:count], asker], "01234"[:count], 100)
        assert (list(turns.sleep), turns.wake, list(turns.waits)) == (victim, {}, ["a"])


def test_a_checkpoint_is_worth_an_idle_slot_but_not_a_busy_one():
    kept = Contender("a", 1, home=("0",), has_checkpoint=True, asked_since=0)
    assert list(take_turns([kept, awake("b", "0", idle_since=0)], "01", 1).sleep) == ["b"]
    assert take_turns([kept, awake("b", "0")], "01", 1).wake == {"a": ("1",)}


def test_a_further_replica_displaces_no_one():
    extra = Contender("a-2", 1, asked_since=0, is_extra=True)
    turns = take_turns([extra, awake("b", "0", idle_since=0)], "0", 1)
    assert (turns.sleep, turns.wake, turns.waits) == ({}, {}, {})


@dataclass
class Model:
    name: str
    need: int
    home: tuple
    is_pinned: bool
    keeps: bool
    period: int  # it is asked every so many seconds
    holds: frozenset = frozenset()
    ready_at: float = math.inf
    gone_at: float | None = None
    asked_since: float | None = None
    last_request: float = 0

    def contender(self, now):
        is_awake = bool(self.holds) and self.gone_at is None
        return Contender(
            self.name,
            self.need,
            self.holds,
            self.home,
            self.is_pinned,
            has_checkpoint=self.keeps and not self.holds,
            asked_since=None if self.holds else self.asked_since,
            is_awake=is_awake,
            is_leaving=self.gone_at is not None,
            stays_until=self.ready_at + MIN_AWAKE,
            idle_since=None if self.last_request == now else self.last_request,
            idle_limit=IDLE,
        )


@st.composite
def nodes(draw):
    pool = [str(index) for index in range(draw(st.integers(1, 4)))]
    models = []
    for number in range(draw(st.integers(1, 6))):
        home = draw(st.lists(st.sampled_from(pool), min_size=1, unique=True))
        traits = draw(st.tuples(st.booleans(), st.booleans(), st.sampled_from([1, 1, 3, 17, 70])))
        models.append(Model(f"m{number}", len(home), tuple(home), *traits))
    return pool, models


@settings(max_examples=examples(60))
@given(nodes())
def test_no_gpu_is_held_twice_and_no_request_waits_for_more_than_a_round(node):
    pool, models = node
    by_name = {model.name: model for model in models}
    a_round = (len(models) + 1) * (LOAD + MIN_AWAKE + DRAIN + 2)
    for now in range(1, 250):
        for model in models:
            if model.gone_at == now:
                model.holds, model.gone_at, model.ready_at = frozenset(), None, math.inf
            if now % model.period == 0:
                model.last_request, model.asked_since = now, model.asked_since or now
            if model.ready_at <= now and model.gone_at is None:
                model.asked_since = None
            assert model.asked_since is None or now - model.asked_since <= a_round
        turns = take_turns([model.contender(now) for model in models], pool, now)
        for name in turns.sleep:
            assert now >= by_name[name].ready_at + MIN_AWAKE
            by_name[name].gone_at = now + DRAIN
        for name, gpus in turns.wake.items():
            model = by_name[name]
            assert len(set(gpus)) == model.need and (gpus == model.home or not model.is_pinned)
            model.holds, model.home, model.ready_at = frozenset(gpus), gpus, now + LOAD
        held = [gpu for model in models for gpu in model.holds]
        assert len(held) == len(set(held)) and set(held) <= set(pool)
