"""How loops are planned."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import graphc
from benchmarks import models
from graphc import nn, optim
from graphc.card import H100, Card
from graphc.loops import lowering as loops
from graphc.loops import watchdog
from graphc.loops.persistent import PersistentConfig
from tests.helpers import ROOT, assert_close, declare, evaluate, normal, plan_of, run_python
from tests.schedule.test_row_loops import row_loops_in
from tests.schedule.ways import WAYS, running_loops


def persistent_in(plan):
    layouts = (body.config for kernel in plan.kernels for body in kernel.bodies)
    return [layout for layout in layouts if isinstance(layout, PersistentConfig)]


def invented_cell(batch, units, dtype="float32", on="cpu", steps=100):
    g = graphc.Graph()
    xs = g.input("xs", (steps, batch, units), dtype)
    w = g.param("w", shape=(units, 2 * units), init="lecun_normal", dtype=dtype)

    def step(h, x):
        z = h @ w
        return (graphc.sin(z[:, :units]) * graphc.sigmoid(z[:, units:] - x),) * 2

    return graphc.compile(graphc.scan(step, xs[0], xs)[1], on=on)


@pytest.mark.parametrize(
    ("batch", "units", "dtype"),
    [
        (1, 12, "float32"),
        (16, 32, "float32"),
        (1, 700, "float32"),
        (24, 300, "float32"),
        (64, 384, "bfloat16"),
    ],
)
def test_any_cell_gets_one_stage_with_its_weights_in_registers(batch, units, dtype):
    plan = invented_cell(batch, units, dtype).plan()
    (layout,) = persistent_in(plan)
    assert len(layout.stages) == 1
    assert ("w_held" if batch == 1 else "b_held") in plan.kernels[-1].source
    assert "in one kernel, and" in str(plan)


def test_a_product_of_concatenations_is_cut_at_the_seams(cuda_device):
    def apply(h, xs, w):
        return graphc.scan(lambda h, x: (graphc.concat([h, x], 1) @ w, None), h, xs)[0]

    h, xs, w = normal(20, 12), normal(3, 20, 7), normal(19, 12)
    with running_loops("grid"):
        ((stage,),) = persistent_in(plan_of(apply, h, xs, w))[0].stages
        actual = evaluate(apply, h, xs, w, on=cuda_device)
    assert [problem.k for problem in stage.placed.config.problems] == [12, 7]
    for x in xs.astype("float64"):
        h = np.concatenate([h, x], 1) @ w
    assert_close(actual, h)


@pytest.mark.parametrize("has_lengths", [False, True])
@pytest.mark.parametrize("layer", [nn.rnn, nn.gru, nn.lstm])
def test_a_cells_backward_step_has_one_barrier(layer, has_lengths):
    g = graphc.Graph()
    x, lengths = g.input("x", (32, 50, 256), "float16"), g.input("lengths", (32,), "int32")
    outputs = layer(x, 256, lengths=lengths if has_lengths else None)[0]
    plan = graphc.compile(graphc.grad(outputs.sum(), [x]), on="cpu").plan()
    assert [len(loop.stages) for loop in persistent_in(plan)] == [1, 1]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_rotated_loop_begins_and_ends_like_the_original(reverse, dtype, cuda_device):
    def apply(h, xs, w):
        def step(h, x):
            gate, new = graphc.split(h @ w, 2, 1)
            return (graphc.sigmoid(gate) * h + graphc.tanh(new + x),) * 2

        last, ys = graphc.scan(step, h, xs, reverse=reverse)
        return graphc.grad((last * last).sum() + graphc.sin(ys).sum(), [h, xs, w])

    arrays = [x.astype(dtype) for x in (normal(20, 24), normal(3, 20, 24), normal(24, 48) / 5)]
    with running_loops("grid"):
        assert [len(x.stages) for x in persistent_in(plan_of(apply, *arrays))] == [1, 1]
        actual = evaluate(apply, *arrays, on=cuda_device)
    with running_loops("replayed"):
        expected = evaluate(apply, *(x.astype("float64") for x in arrays))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


def test_the_scope_grows_with_the_body():
    sizes = [(1, 16, "float32"), (1, 200, "float16"), (1, 1000, "float32"), (32, 500, "float32")]
    scopes = [persistent_in(invented_cell(*each).plan())[0].scope.name for each in sizes]
    assert scopes == ["BLOCK", "CLUSTER", "MAIL", "GRID"]


def test_a_carry_is_mailed_when_the_weights_leave_few_registers_for_loading_it():
    (loop,) = persistent_in(models.reservoir("cpu", 100, 3, 2000).plan())
    assert loop.scope.name == "MAIL"


@pytest.mark.parametrize("sizes", [(1, 5, 3), (8, 30, 20), (64, 200, 300)], ids=str)
def test_a_small_training_step_is_one_kernel_for_all_the_steps(sizes):
    plan = models.mlp_step("cpu", *sizes).loop_plan(1000)
    assert len(plan.kernels) == len(persistent_in(plan) or row_loops_in(plan)) == 1


def test_a_large_body_is_replayed_and_the_plan_says_why():
    plan = invented_cell(4096, 4096, steps=3).plan()
    assert not persistent_in(plan)
    assert "replayed as a CUDA graph" in str(plan)
    assert "launches matter little" in str(plan)


@pytest.mark.parametrize("way", WAYS)
def test_a_longer_loop_has_no_larger_plan(way):
    def size(steps):
        with running_loops(way):
            plan = models.linreg_step("cpu").loop_plan(steps)
        assert [x.scope.name.lower() for x in persistent_in(plan)] == [way] * (way != "replayed")
        parts = (each for step in plan.steps for each in getattr(step, "parts", ()))
        return sum(len(x.steps) for x in parts), sum(x.source.count(";") for x in plan.codes)

    assert size(640) == size(64_000_000)


@pytest.mark.parametrize(
    "card",
    [Card(H100.architecture, 64), Card.typical("sm_80"), Card.typical("sm_75")],
    ids=lambda card: card.arch,
)
def test_a_grid_is_no_larger_than_its_context(card):
    (layout,) = persistent_in(invented_cell(1, 700).plan_for(card, {}))
    assert 8 < layout.blocks <= card.multiprocessors


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("way", ["block", "grid", "mail"])
@pytest.mark.slow
def test_a_display_cuts_a_long_loop_into_stretches_with_the_same_bits(
    way, reverse, device, monkeypatch
):
    def run():
        (xs, w), feed = declare(normal(11, 1, 64), normal(64, 64) / 8)

        def step(h, x):  # what it draws depends on the step's number
            h = graphc.tanh(h @ w + x + graphc.random.uniform(x.graph, x.shape))
            return h, h * 2

        program = graphc.compile(graphc.scan(step, xs[0], xs, reverse=reverse)[1], on=context)
        return program(feed).numpy(), [x.body.steps for x in persistent_in(program.plan())]

    def slow_ways(*arguments):
        return [
            replace(x, step_seconds=1e-9) for x in ways(*arguments) if x.scope.name.lower() == way
        ]

    (context,), ways = graphc.contexts(device), loops.persistent_configs
    monkeypatch.setattr(loops, "persistent_configs", slow_ways)
    monkeypatch.setattr(watchdog, "LONGEST_SECONDS", 4.5e-9)
    whole, lengths = run()
    monkeypatch.setattr(context, "card", replace(context.card, has_watchdog=True))
    cut, stretches = run()
    assert (lengths, sorted(stretches)) == ([11], [3, 4, 4])
    np.testing.assert_array_equal(cut, whole)


def test_a_barrier_that_never_opens_is_an_error(cuda_device):
    """In a process of its own, since the fault leaves a GPU's context unusable."""
    script = r"""
        import re, sys, numpy as np, graphc
        from tests.schedule.test_loops import invented_cell, running_loops
        with running_loops("grid"):
            program = invented_cell(1, 64, on=sys.argv[1], steps=3)
            code = program.plan().kernels[-1].code
        code.source = re.sub(r"GridBarrier<(\d+)>", r"GridBarrier<\1 + 1>", code.source)
        try:
            program(xs=np.ones((3, 1, 64))).numpy()
        except graphc.Error as error:
            print(error)
    """
    done = run_python(cuda_device, script=script, cwd=ROOT)
    assert ("for ever" if cuda_device == "emulator" else cuda_device) in done.stdout, done.stderr


def test_data_parallel_splits_a_recurrent_layer():
    x = graphc.Graph().input("x", ("batch", 10, 16))
    loss = nn.lstm(x, hidden_size=32)[0].mean()
    step = graphc.compile(loss, updates=optim.SGD(0.1).minimize(loss), on="cpu/2", parallel="data")
    plan = step.plan(batch=46)
    rows = {x.shape[0] for layout in persistent_in(plan) for x in layout.body.carries.values()}
    assert rows == {23}
    assert all("all-reduce" in each.label for each in plan.transfers)


@pytest.mark.gpu
@pytest.mark.parametrize("spec", ["cuda:0/2", "cuda:0,cuda:0"])
def test_grids_run_beside_each_other_and_beside_other_work(spec):
    xs, results = normal(300, 1, 1000), {}
    contexts = [*graphc.contexts(spec), *graphc.contexts("cuda:0")]
    noise = graphc.random.uniform(graphc.Graph(), (4096, 4096))
    busy = graphc.compile((noise @ noise).sum(), on=contexts[0])

    def work(number):
        program = invented_cell(1, 1000, on=contexts[number], steps=300)
        assert persistent_in(program.plan())[0].is_grid_wide
        results[number] = [(busy(), program(xs=xs))[1] for _ in range(10)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    expected = invented_cell(1, 1000, steps=300)(xs=xs)
    for number in range(3):
        assert_close(results[number][0], expected, 1e-5)
        assert len({np.asarray(each).tobytes() for each in results[number]}) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "units"), [(24, 300), (64, 512), (3, 1500), (200, 64), (512, 1024)]
)
def test_large_cells(batch, units):
    xs = normal(41, batch, units)
    actual, expected = (
        invented_cell(batch, units, on=on, steps=41)(xs=xs) for on in ("cuda:0", "cpu")
    )
    assert_close(actual, expected, 1e-5)
