"""The static race check and the shuffled emulator: both pass good plans, and catch bad ones."""

from dataclasses import replace

import numpy as np
import pytest

import graphc
from graphc.artifact import Boundary
from graphc.model import plans
from graphc.runtime import shuffled
from graphc.schedule.races import find_race
from tests.helpers import assert_close
from tests.schedule.random_graphs import history, random_program


def assert_same_history(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 1e-4)


def without_each_wait(plan):
    for number, step in enumerate(plan.steps):
        for wait in step.waits:
            fewer = replace(step, waits=tuple(each for each in step.waits if each != wait))
            yield (
                fewer,
                replace(plan, steps=(*plan.steps[:number], fewer, *plan.steps[number + 1 :])),
            )


@pytest.mark.parametrize(
    "count", [*range(1, 5), *(pytest.param(n, marks=pytest.mark.slow) for n in range(5, 9))]
)
def test_random_graphs_mean_the_same_on_any_contexts(count, several):
    contexts = several(count)
    for seed in range(count * 100, count * 100 + (8 if "cpu" in contexts[0].name else 1)):
        program = random_program(seed, contexts)
        assert find_race(program.plan()) is None
        assert_same_history(history(program), history(random_program(seed, "cpu")))


def test_the_order_of_the_queues_changes_no_bit():
    runs = []
    for seed in range(6):
        shuffled.order.seed(seed)
        runs.append(history(random_program(1, "emulator/3")))
    for run in runs[1:]:
        np.testing.assert_equal(run, runs[0])


@pytest.mark.parametrize("other", ["emulator", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_contexts_of_different_kinds_feed_each_other(other):
    program = random_program(2, ["cpu", other, "cpu"])
    assert program.contexts == ["cpu", other, "cpu#1"]
    assert {each.queue.context for each in program.plan().transfers} == {0, 1, 2}
    assert_same_history(history(program, 5), history(random_program(2, "cpu"), 5))


@pytest.mark.parametrize("seed", range(10))
def test_the_race_check_misses_no_removed_event(seed):
    """Which also shows that no event is spare."""
    broken = list(without_each_wait(random_program(seed, f"emulator/{seed % 7 + 2}").plan()))
    assert len(broken) > 5
    assert all(find_race(plan) for _, plan in broken)


def test_the_shuffled_queues_catch_a_removed_event(monkeypatch):
    def program():
        g = graphc.Graph()
        with g.context("left"):
            y = graphc.tanh(g.input("x", (16, 16)))
        with g.context("right"):
            return graphc.compile([y @ y], on="emulator/2")

    def is_caught(plan, seed):
        monkeypatch.setattr(plans, "make_plan", lambda *_: plan)
        shuffled.order.seed(seed)
        return not np.array_equal(history(program()), expected)

    whole, expected = program().plan(), history(program())
    assert not any(is_caught(whole, seed) for seed in range(5))
    broken = [plan for step, plan in without_each_wait(whole) if not isinstance(step, Boundary)]
    caught = [any(is_caught(plan, seed) for seed in range(20)) for plan in broken]
    assert caught == [True] * 3
