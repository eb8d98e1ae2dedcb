"""Ordering is shown with gates that hold a kernel back, not with clocks."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphc
from graphc.ops.linalg import MatMul
from tests.helpers import run_python

X = np.eye(4, dtype="float32") * 2
OTHERS = ["cpu#1", "emulator", pytest.param("cuda:0", marks=pytest.mark.gpu)]


@pytest.fixture
def before_products(monkeypatch):
    """Has `cpu` call a function before each product."""
    reference = MatMul.reference
    return lambda hook: monkeypatch.setattr(
        MatMul, "reference", lambda self, a, b: (hook(a), reference(self, a, b))[1]
    )


def square(on):
    x = graphc.Graph().input("x", X.shape)
    return graphc.compile(x @ x, on=on)


def doubled(on):
    return graphc.compile(graphc.Graph().input("x", X.shape) * 2, on=on)


@pytest.mark.parametrize("other", OTHERS)
def test_calls_return_at_once_even_when_a_cpu_feeds_another_context(other, before_products):
    gate, double = threading.Event(), doubled(other)
    early = double(x=X)
    before_products(lambda _: gate.wait(20))
    squared, host = square("cpu")(x=X), X.copy()
    late, later = double(x=squared), double(x=host)
    host[:] = 0
    assert float(early[0, 0]) == 4
    assert not any(each.ready() for each in (squared, late))
    gate.set()
    assert (float(late[0, 0]), float(later[0, 0]), float(late.to("cpu")[1, 1])) == (8, 4, 8)


@pytest.mark.parametrize("threads", [1, 2])
def test_programs_on_two_contexts_overlap(threads, before_products):
    both = threading.Barrier(2)
    before_products(lambda _: both.wait(20))
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(lambda on: square(on)(x=X), graphc.contexts("cpu/2")))
    assert [float(each[0, 0]) for each in results] == [4, 4]


def test_reading_an_element_moves_only_that_element(device, monkeypatch):
    (context,), moved = graphc.contexts(device), []
    download = context.download
    monkeypatch.setattr(context, "download", lambda x: moved.append(x.nbytes) or download(x))
    assert float(square(device)(x=X)[3, 3]) == 4
    assert moved == [4]


def test_many_threads_may_call_one_program(several):
    g = graphc.Graph()
    count, x = g.param("count", np.float32(0)), g.input("x", ("batch",))
    step = graphc.compile(
        [count, x * 2], updates={count: count + x.size / x.sum()}, on=several(2), parallel="data"
    )
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: [x.numpy() for x in step(x=np.ones(5))], range(100)))
    assert sorted(float(seen) for seen, _ in results) == list(range(100))
    assert all(twice.tolist() == [2] * 5 for _, twice in results)


def fail_on_negatives(operand):
    if operand.min() < 0:
        raise MemoryError("no room")


@pytest.mark.parametrize("other", OTHERS)
def test_a_failure_surfaces_on_the_results_that_it_spoiled(other, before_products):
    before_products(fail_on_negatives)
    program, double = square("cpu"), doubled(other)
    results = [program(x=x) for x in (X, -X, X)]
    before, spoiled, after = (double(x=each) for each in results)
    assert float(before[0, 0]) == float(after[0, 0]) == 8
    for each in (results[1], spoiled, spoiled[0], spoiled.to("cpu")):
        with pytest.raises(graphc.Error, match="cpu ran out of memory in matmul"):
            each.numpy()


def test_a_failed_update_is_reported_and_the_params_stay_usable(before_products):
    before_products(fail_on_negatives)
    g = graphc.Graph()
    w = g.param("w", X)
    step = graphc.compile([], updates={w: g.input("x", X.shape) @ w}, on="cpu")
    step(x=X), step(x=-X), step.contexts[0].sync()
    with pytest.raises(graphc.Error, match="updates are incomplete"):
        step(x=X)
    step(x=X)
    np.testing.assert_array_equal(g.params["w"], X * 4)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_work_in_flight_survives_a_fork_and_an_exit():
    script = """
        import atexit, os, numpy as np, graphc
        x = graphc.Graph().input("x", (600, 600))
        program, ones = graphc.compile(x @ x, on="cpu"), np.ones((600, 600))
        pending = [program(x=ones) for _ in range(5)]
        if not os.fork():
            print(float(pending[-1][0, 0]), float(program(x=ones)[0, 0]), flush=True)
            os._exit(0)
        os.wait()
        atexit.register(lambda: print(float(program(x=ones)[0, 0])))
        program(x=ones)
    """
    done = run_python(script=script)
    assert (done.returncode, done.stdout.split()) == (0, ["600.0"] * 3), done.stderr
