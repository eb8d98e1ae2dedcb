import ctypes
import gc
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.runtime.context import NoRoom
from graphc.runtime.cuda.context import CudaContext
from tests.helpers import integers, normal, run_python
from tests.schedule.ways import running_loops

DEEPEST_QUEUE = 100  # calls, in the tests for leaks
FEED = {"x": normal(4, 8), "label": integers(0, 3, 4)}


def training_step(on):
    g = graphc.Graph()
    x, label = g.input("x", (4, 8)), g.input("label", (4,), "int32")
    loss = nn.cross_entropy(nn.dense(x, 3, name="out"), label)
    return graphc.compile(loss, updates=optim.SGD(0.01).minimize(loss), on=on)


def refuse(monkeypatch, context, is_refused):
    allocate = context.allocate

    def scarce(nbytes):
        if is_refused(nbytes):
            raise NoRoom(context, nbytes)
        return allocate(nbytes)

    monkeypatch.setattr(context, "allocate", scarce)


def test_a_lack_of_memory_at_any_point_of_a_call_changes_nothing(monkeypatch):
    expected = training_step("cpu")
    losses, weight = [float(expected(FEED)) for _ in range(2)], expected.graph.params["out.weight"]
    for failing in range(100):
        step = training_step("cpu")
        step(FEED)
        held, turns = step.graph.params["out.weight"], iter(range(100))
        before = held.numpy()
        with monkeypatch.context() as patch:
            refuse(patch, step.contexts[0], lambda _, turns=turns, n=failing: next(turns) == n)
            try:
                step(FEED)
                break
            except graphc.Error as error:
                assert "128 B  x float32[4, 8]" in str(error)
        assert float(step(FEED)) == losses[1]
        np.testing.assert_array_equal(step.graph.params["out.weight"], weight)
        np.testing.assert_array_equal(held, before)
    assert 3 < failing < 99


def test_the_largest_buffers_include_those_of_a_replayed_loop(monkeypatch):
    g = graphc.Graph()
    _, ys = graphc.scan(lambda h, x: (h + x, h), g.zeros((256,)), g.input("xs", (1024,)))
    program = graphc.compile(ys.named("history"), on="cpu")
    refuse(monkeypatch, program.contexts[0], lambda nbytes: nbytes >= 1 << 20)
    with running_loops("replayed"), pytest.raises(graphc.Error) as caught:
        program(xs=normal(1024))
    assert str(caught.value).splitlines()[1] == "  1.0 MiB  history float32[1024, 256]"


def test_a_lack_of_memory_can_be_sent_to_another_process():
    lack = NoRoom(graphc.contexts("cpu")[0], 2048)
    assert str(pickle.loads(pickle.dumps(lack))) == "cpu has no room for 2.0 KiB"


def test_a_host_that_is_full_names_the_largest_buffers_and_stays_usable():
    script = """
        import resource, graphc
        x = graphc.Graph().input("x", ("n",))
        program = graphc.compile((x[:, None] + x).named("table"), on="cpu")
        program(x=[1]).sync()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (512 << 20), -1))
        try:
            program(x=range(16384))
        except graphc.Error as error:
            print(error)
        print(program(x=[1, 2]).numpy().tolist())
    """
    done = run_python(script=script)
    first, largest, *_, last = done.stdout.splitlines()
    assert first.startswith("cpu has no room for 1.0 GiB")
    assert (largest, last) == ("  1.0 GiB  table float32[16384, 16384]", "[[2.0, 3.0], [3.0, 4.0]]")


@pytest.mark.gpu
def test_a_card_that_is_full_names_the_largest_buffers_and_stays_usable(monkeypatch):
    (context,) = graphc.contexts("cuda:0")
    monkeypatch.setattr(context, "memory_limit", None)  # or the planner would refuse
    x = graphc.Graph().input("x", ("n",))
    program = graphc.compile((x[:, None] + x).named("table"), on=context)
    with pytest.raises(graphc.Error, match=r"no room for 1024.0 GiB: .* free.*\n.*GiB  table"):
        program(x=np.zeros(1 << 19))
    assert program(x=[1, 2]).numpy().tolist() == [[2, 3], [3, 4]]


class _Heap(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = [(x, ctypes.c_size_t) for x in "a b c d mapped f g in_use i j".split()]


_mallinfo = ctypes.CDLL(None).mallinfo2
_mallinfo.restype = _Heap


def holdings(context):
    if isinstance(context, CudaContext):
        # An upload takes a new pinned buffer while all the others are in flight. So their number
        # creeps up, whenever other processes hold the card back, but only to the queue's depth.
        with context.current:
            for staging in context._uploads:
                assert sum(map(len, staging._used.values())) <= DEEPEST_QUEUE
                staging.clear()
    gc.collect()
    heap, mappings = _mallinfo(), Path("/proc/self/maps").read_text().splitlines()
    return {
        "objects": len(gc.get_objects()),
        "files": len(os.listdir("/proc/self/fd")),
        "mapped files": sum(" /" in line for line in mappings),
        "other mappings": sum(" /" not in line for line in mappings),  # workers' stacks come and go
        # Resident memory would wander by megabytes, with what each thread's arena keeps.
        "host bytes": heap.in_use + heap.mapped,
        "small blocks": sys.getallocatedblocks(),
        "device bytes": getattr(context, "pooled_bytes", 0),
    }


def assert_no_growth(context, work, times):
    """A leak shows in each fifth of the times, and a pool or a cache that fills shows in few."""
    context.trim()
    marks = [holdings(context)]
    for _ in range(5):
        for _ in range(times // 5):
            work()
        context.sync()
        marks.append(holdings(context))
    growth = {kind: np.median(np.diff([mark[kind] for mark in marks])) for kind in marks[0]}
    most = {"objects": 10, "other mappings": 10, "small blocks": 1000, "host bytes": 128 << 10}
    assert {kind: amount for kind, amount in growth.items() if amount > most.get(kind, 0)} == {}


@pytest.mark.slow
@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_100_000_steps_leak_nothing(on):
    g = graphc.Graph()
    table, row = g.param("table", normal(4)), g.input("row", (), "int32")
    step = graphc.compile(table[row], updates={table: -table}, on=on)
    assert_no_growth(
        step.contexts[0], lambda: [step(row=1) for _ in range(DEEPEST_QUEUE)][-1].sync(), 1000
    )


def test_a_leak_of_one_object_in_a_thousand_steps_would_show():
    leaked = []
    with pytest.raises(AssertionError, match="objects"):
        assert_no_growth(graphc.contexts("cpu")[0], lambda: leaked.append([]), 100)


@pytest.mark.slow
def test_200_rounds_of_compile_and_close_leak_nothing(device):
    def round_():
        step = training_step(device)
        with step.graph:
            float(step(FEED))

    assert_no_growth(graphc.contexts(device)[0], round_, 200)
