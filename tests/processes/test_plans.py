"""The ranks' plans fit together, though each is made alone."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphc.artifact import Exchange
from graphc.pipeline import make_plan
from graphc.routes import ALL_GATHER, ALL_TO_ALL, RESPLIT, Route
from graphc.schedule.races import find_race
from graphc.schedule.streams import VectorClocks
from graphc.schedule.unrolling import unrolled
from tests.helpers import through_json
from tests.passes.test_shard import classifier
from tests.processes.test_programs import regression


@given(
    st.sampled_from([ALL_GATHER, ALL_TO_ALL, RESPLIT]),
    st.lists(st.integers(0, 5), min_size=1),
    st.randoms(),
)
def test_every_message_meets_its_other_end(kind, sizes, rng):
    route, ranks = (
        Route(kind, 3, tuple(sizes), tuple(rng.sample(sizes, len(sizes)))),
        range(len(sizes)),
    )
    sent = Counter((rank, x.peer, x.nbytes) for rank in ranks for x in route.sends(rank))
    assert sent == Counter((x.peer, rank, x.nbytes) for rank in ranks for x in route.receives(rank))
    for rank in ranks:
        ends = route.sends(rank), route.receives(rank)
        assert route.traffic(rank) == tuple(
            sum(x.nbytes for x in each if x.peer != rank) for each in ends
        )


@pytest.mark.parametrize("parallel", ["data", "fully_sharded"])
@pytest.mark.parametrize("is_hybrid", [False, True], ids=["data", "hybrid"])
def test_ranks_with_any_rows_have_the_same_collectives(is_hybrid, parallel):
    runner = classifier("emulator/5", is_hybrid, parallel=parallel)._runner
    setting = runner._setting_of({"batch": 3}, (), None)
    plans = [
        make_plan(runner._signature.computation, replace(setting, rank=rank), runner.targets)
        for rank in range(5)
    ]
    assert len({len(plan.launches) for plan in plans}) > 1
    assert len({tuple(step.routes for step in plan.exchanges) for plan in plans}) == 1


@pytest.fixture(scope="module")
def own_plan():
    return regression("emulator/3", "fully_sharded")[1].plan(batch=7).of_rank(1)


def test_the_plan_cache_can_hold_a_ranks_plan(own_plan):
    found = through_json(own_plan.to_artifact())
    assert [x.routes for x in found.exchanges] == [x.routes for x in own_plan.exchanges] != []


def test_a_loop_keeps_the_order_of_exchanges_on_different_streams(own_plan):
    loop, clocks = unrolled(own_plan, 3, own_plan.inputs), VectorClocks()
    for step in loop.steps:
        clocks.add(step.queue, step.waits)
    numbers = [n for n, step in enumerate(loop.steps) if isinstance(step, Exchange)]
    assert len({step.queue for step in loop.exchanges}) > 1
    assert all(map(clocks.precedes, numbers, numbers[1:]))


def test_unordered_exchanges_are_a_race_though_they_share_no_memory(own_plan):
    pair = {x.queue: replace(x, waits=(), reads=(), writes=()) for x in own_plan.exchanges}
    assert find_race(replace(own_plan, steps=tuple(pair.values()))) == "steps #0 and #1 race"


def test_ranks_with_equal_shards_share_one_plan():
    plan = classifier("emulator/16").plan(batch=16 * 3 + 2)
    assert plan.kinds == [[0, 1], list(range(2, 16))]
    assert len(plan.codes) == len(plan.of_rank(0).codes) + len(plan.of_rank(2).codes)
    assert "emulator/16#2 and 13 like it" in str(plan)
