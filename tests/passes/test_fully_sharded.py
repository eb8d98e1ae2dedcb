import tracemalloc
from collections import Counter

import numpy as np
import pytest

import graphc
from examples import llama
from graphc import nn, optim
from graphc.artifact import TRANSFER_STREAM, Launch, Use
from graphc.routes import ALL_GATHER, ALL_TO_ALL
from tests.helpers import assert_close, integers, normal
from tests.passes.test_shard import batch, classifier

OPTIMIZERS = {
    "momentum": lambda: optim.SGD(0.2, momentum=0.9),
    "clipped": lambda: optim.AdamW(0.01, eps=1e-3, max_grad_norm=0.5, ema_decay=0.9),
    "accumulated": lambda: optim.Adam(0.01, eps=1e-3, accumulation_steps=2),
    "muon": lambda: optim.SGD(
        0.1, param_groups=[{"params": "first.weight", "optimizer": optim.Muon(0.01)}]
    ),
}


def assert_trains_alike(step, reference, feeds, tolerance=1e-5):
    for feed in feeds:
        assert_close(step(feed), reference(feed), tolerance)
        for name, param in step.graph.params.items():
            assert_close(param, reference.graph.params[name], tolerance, name)


@pytest.mark.parametrize("count", [2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_params_equal_those_of_one_context_after_every_step(count, several):
    step = classifier(several(count), parallel="fully_sharded")
    assert_trains_alike(step, classifier("cpu"), [batch(11, seed) for seed in range(3)])
    store = step.graph.store
    for name in (x for x in store.variables if "weight" in x or "bias" in x):
        whole = store.read(name)
        assert [len(x) for x in whole.shards] == list(
            map(len, np.array_split(whole.numpy(), count))
        )


@pytest.mark.parametrize(
    "is_hybrid", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["data", "hybrid"]
)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_with_any_optimizer_and_any_rows(optimizer, is_hybrid):
    step, reference = (
        classifier(on, is_hybrid, OPTIMIZERS[optimizer](), "fully_sharded")
        for on in ("cpu/4", "cpu")
    )
    assert_trains_alike(step, reference, [batch(rows, rows) for rows in (9, 9, 3, 9)])


def transformer(on, parallel="fully_sharded", width=32, layers=2, **options):
    model = llama.Llama(96, width, 2 * width, layers, 2, dtype="float32", tie_word_embeddings=True)
    loss = model.loss(graphc.Graph(), ("batch", 8))
    updates = optim.AdamW(1e-3, eps=1e-3, max_grad_norm=1.0).minimize(loss)
    return graphc.compile(loss, updates=updates, on=on, parallel=parallel, **options)


def text(rows, seed=0):
    tokens = integers(0, 96, rows, 9, seed=seed)
    return {"tokens": tokens[:, :-1], "targets": tokens[:, 1:]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "several",
    ["cpu", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("shares", "repeats", "cards"))],
    indirect=True,
)
def test_a_transformer_that_no_one_context_holds(several, monkeypatch):
    reference = transformer("cpu", width=128, layers=8)
    step = transformer(contexts := several(4), width=128, layers=8)
    whole = reference.plan(batch=6)
    for context in contexts:
        monkeypatch.setattr(context, "memory_limit", int(0.4 * whole.peak_bytes))
    assert whole.nbytes(use=Use.STATE) > contexts[0].memory_limit
    with pytest.raises(graphc.Error, match="memory limit"):
        transformer(contexts, "data", width=128, layers=8).plan(batch=6)
    assert_trains_alike(step, reference, [text(6, seed) for seed in range(2)])


def routes_of(plan):
    steps = plan.of_rank(0).exchanges
    return [
        (x.kind, label) for step in steps for x, label in zip(step.routes, step.labels, strict=True)
    ]


def deep_step(recomputes=False, **options):
    g = graphc.Graph()
    x = g.input("x", ("batch", 512))
    for layer in range(32):
        with g.recompute() if recomputes else g.context("any"):
            x += nn.dense(
                nn.dense(x, 512, activation="tanh", name=f"a{layer}"), 512, name=f"b{layer}"
            )
    loss = graphc.mean(x * x)
    updates = optim.Adam(max_grad_norm=1.0).minimize(loss)
    return graphc.compile(loss, updates=updates, parallel="fully_sharded", **options)


@pytest.mark.parametrize("recomputes", [False, True])
def test_weights_travel_in_the_compute_type_and_are_freed(recomputes):
    plan = deep_step(recomputes, on="emulator/4", precision="bfloat16").plan(batch=8)
    counts = Counter(routes_of(plan))
    assert counts[ALL_GATHER, "a7.weight bfloat16[512, 512]"] == 2  # forward, and backward
    assert not any("float32[512, 512]" in label for _, label in counts)
    assert sum(n for (kind, x), n in counts.items() if kind == ALL_TO_ALL and "512, 512" in x) == 64
    weights = 64 * 512 * 512 * 2
    # The rest of the scratch is this rank's share of the weights and of their gradients.
    assert plan.nbytes(0, Use.SCRATCH) < weights * (0.25 + 0.5 + 0.25)


def test_exchanges_run_beside_the_products():
    own = deep_step(on="emulator/4").plan(batch=4096).of_rank(0)
    steps, hidden = list(enumerate(own.steps)), Counter()
    for number, step in steps:
        if step in own.exchanges:
            later = (
                n for n, x in steps if x.queue != step.queue and max(x.waits, default=0) >= number
            )
            beside = [x for x in own.steps[number : next(later, 0)] if isinstance(x, Launch)]
            is_hidden = (
                any(y.leader.is_contraction for x in beside for y in own.origins.fusions_of(x))
                and step.queue.stream == TRANSFER_STREAM
            )
            hidden[step.routes[0].kind, is_hidden] += 1
    for kind in (ALL_GATHER, ALL_TO_ALL):
        assert hidden[kind, True] > 8 * hidden[kind, False]


@pytest.mark.slow
def test_mixed_precision_gives_the_data_parallel_result(several):
    step, reference = (
        transformer(several(2), parallel, precision="bfloat16")
        for parallel in ("fully_sharded", "data")
    )
    assert_trains_alike(step, reference, [text(5, seed) for seed in range(2)])


def test_with_recomputation_dynamic_sizes_a_scan_and_a_sparse_table():
    def program(on):
        g = graphc.Graph()
        x = nn.embedding(g.input("ids", ("batch", "time"), "int32"), 50, 6, name="words")
        with g.recompute():
            x = nn.conv1d(
                nn.lstm(x, 7, name="lstm")[0].mT, 5, 3, padding=1, bias=False, name="conv"
            )
        loss = graphc.mean(nn.batch_norm(x, name="norm") ** 3) + 0.1 * (g["conv.weight"] ** 2).sum()
        updates = optim.Adam(0.01, eps=1e-2, lazy=True).minimize(loss)
        return graphc.compile(
            loss, updates=updates, on=on, parallel="fully_sharded", dynamic={"time": 6}
        )

    feeds = [{"ids": integers(0, 50, 7, time, seed=time)} for time in (6, 3, 4)]
    assert_trains_alike(program("cpu/3"), program("cpu"), feeds)


def test_many_ranks_agree_on_a_sum():
    x, data = graphc.Graph().input("x", ("batch", 3000)), normal(40, 3000)
    program = graphc.compile([x.sum(0), x.max()], on="cpu/37", parallel="data")
    total, largest = program(x=data)
    assert_close(total, data.sum(0, "f8"), 1e-6)
    assert len({each.numpy().tobytes() for each in total.shards}) == 1 and largest == data.max()


@pytest.mark.parametrize("parallel", ["data", "fully_sharded"])
@pytest.mark.slow
def test_planning_takes_no_more_memory_for_many_ranks(parallel):
    peaks = []
    for count in (2, 2, 1024):
        step = transformer(f"emulator/{count}", parallel)
        tracemalloc.start()
        plan = step.plan(batch=4 * count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1]
    assert len(plan.kinds) <= 4
