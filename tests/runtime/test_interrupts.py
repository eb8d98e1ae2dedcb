"""An interrupt, or a fork, at any moment. What could hang has a process to itself."""

import signal
import threading

import numpy as np
import pytest

import graphc
from graphc.ops.linalg import MatMul
from graphc.runtime import executor
from tests.helpers import ROOT, run_python
from tests.runtime.interrupting import alarm, at_point

SHARED = ["cpu/2", "emulator/2", pytest.param("cuda:0/2", marks=pytest.mark.gpu)]


def interrupts_survived(how, on, number):
    """PyCUDA aborts at the exit if a context is still pushed, so that counts too."""
    done = run_python("-m", "tests.runtime.interrupting", how, on, number, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


@pytest.fixture(autouse=True)
def own_alarm():
    inherited = signal.getsignal(signal.SIGALRM)
    yield
    signal.signal(signal.SIGALRM, inherited)


@pytest.mark.slow
def test_interrupts_at_random_moments(device):
    assert interrupts_survived("at_random_moments", device, 2000) == 2000


@pytest.mark.slow
def test_an_interrupt_at_every_point_of_every_use(device):
    assert interrupts_survived("at_every_point", device, 1) > 500


@pytest.mark.slow
@pytest.mark.parametrize("how", ["at_random_moments", "at_every_point"])
@pytest.mark.parametrize("on", SHARED)
def test_interrupts_on_two_contexts(on, how):
    assert interrupts_survived(how, on, 1000 if how == "at_random_moments" else 1) > 500


@pytest.mark.parametrize("waits_in", ["loading", "a full queue", "a read"])
def test_a_long_wait_ends_at_an_interrupt(waits_in, monkeypatch):
    gate, has_timed_out = threading.Event(), []
    owner, name = (executor, "load") if waits_in == "loading" else (MatMul, "reference")
    gated = getattr(owner, name)

    def wait_first(*arguments):
        has_timed_out.append(not gate.wait(20))
        gate.set()
        return gated(*arguments)

    w = graphc.Graph().param("w", np.eye(2, dtype="float32"))
    step = graphc.compile([], updates={w: w @ w}, on="cpu")
    monkeypatch.setattr(owner, name, wait_first)
    with pytest.raises(KeyboardInterrupt), alarm(0.5):
        for _ in range(1000 if waits_in == "a full queue" else 1):
            step()
        w.graph.params["w"].sync()
    gate.set()
    step()
    np.testing.assert_array_equal(w.graph.params["w"], np.eye(2))
    assert not any(has_timed_out)


def test_a_graph_whose_building_was_interrupted_has_the_right_gradients():
    for number in range(10_000):
        x = graphc.Graph().input("x", ())
        try:
            with at_point(number):
                graphc.grad(x * x, [x])
            break
        except KeyboardInterrupt:
            graph = x.graph
        y = x * x * x
        assert [value.node for value in graph.values] == list(graph.dag)
        assert [each.node for each in y.operands] == [y.node - 1, x.node]
        assert graph.dag.nx.number_of_edges() == sum(len(each.operands) for each in graph.values)
    assert number > 100


FORKING = """
    import os, signal, sys, threading, warnings, numpy as np, graphc
    warnings.simplefilter("ignore", DeprecationWarning)

    def in_a_child(work):
        if not os.fork():
            signal.alarm(60)
            try:
                print(work(), flush=True)
            except graphc.Error as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
"""


@pytest.mark.parametrize("on", ["cpu", "emulator", "cpu/2"])
def test_a_fork_while_another_thread_makes_calls(on):
    script = """
    g = graphc.Graph()
    x, a, b = g.input("x", ("batch", 2)), g.param("a", shape=()), g.param("b", shape=(2, 2))
    updates = {a: a + x.mean(), b: b + x.T @ x / 2}
    step = graphc.compile(a, updates=updates, on=sys.argv[1], parallel="data")
    ones, stop = np.ones((2, 2)), threading.Event()

    def keep_calling():
        while not stop.is_set():
            step(x=ones), step(x=ones).to("cpu").sync()

    def steps_of_one_call():
        before = float(step(x=ones))
        return {*(np.asarray(g.params["b"]) - before).ravel().tolist()}

    step(x=ones)
    (thread := threading.Thread(target=keep_calling)).start()
    for _ in range(30):
        in_a_child(steps_of_one_call)
    stop.set(), thread.join()
    """
    done = run_python(on, script=FORKING + script)
    assert done.stdout.splitlines() == ["{1.0}"] * 30, done.stderr


def test_a_fork_while_a_call_waits_for_it_costs_the_child_that_graph_alone():
    script = """
    from graphc.runtime import forks
    forks._PATIENCE_SECONDS = 0.1
    inside, forked = threading.Event(), threading.Event()
    w = graphc.Graph().param("w", shape=(), init=lambda *_: inside.set() or forked.wait(60))
    stuck, other = (graphc.compile(x + 1, on="cpu") for x in (w, graphc.Graph().ones(())))
    (thread := threading.Thread(target=stuck)).start()
    inside.wait()
    in_a_child(stuck), in_a_child(other)
    forked.set(), thread.join()
    print(stuck())
    """
    done = run_python(script=FORKING + script)
    refusal, *results = done.stdout.splitlines()
    assert refusal.startswith("this process was forked while another thread was using the graph")
    assert results == ["2.0", "2.0"], done.stderr
