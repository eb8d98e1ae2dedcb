"""What every optimizer offers: groups, accumulation, averages and master weights, together."""

import pickle

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from tests.helpers import assert_close, integers, normal, row_writes_of, to_numpy

IDS, LABELS = integers(0, 20, 8, 6), integers(-1, 3, 8, 6, seed=1)
LABELS[2] = -1


def classifier(optimizer, dtype="float32", sharded=False, **options):
    g = graphc.Graph()
    table = g.param("table", normal(30, 4), dtype=dtype)
    rows = (graphc.shard(table, 0) if sharded else table)[g.input("ids", ("batch",), "int32")]
    logits, labels = nn.dense(rows, 3, name="out"), g.input("labels", ("batch",), "int32")
    loss = nn.cross_entropy(logits, labels, ignore_index=-1, weight=[1, 2, 5])
    return g, graphc.compile(loss, updates=optimizer.minimize(loss), **{"on": "cpu"} | options)


def state(g):
    return {x: g.store.read(x).numpy() for x in g.variables if not x.startswith("fault/")}


def everything(**options):
    groups = [{"params": "out.weight", "optimizer": optim.Muon(0.02, ns_steps=1)}]
    lr = optim.warmup_cosine_decay_schedule(0.01, 0.1, 2, 8)
    shared = {"max_grad_norm": 0.5, "ema_decay": 0.5, "master_weights": True}
    return optim.RMSprop(lr, param_groups=groups, **shared | options)


VARIANTS = pytest.mark.parametrize("options", [{"accumulation_steps": 2}, {"lazy": True}])


@VARIANTS
@pytest.mark.slow
def test_a_run_that_is_resumed_between_two_updates_has_the_same_bits(options, device, tmp_path):
    (g, step), (resumed, later) = (
        classifier(everything(**options), "bfloat16", on=device) for _ in range(2)
    )
    g.save(tmp_path / "start")
    step.loop(ids=IDS[:3], labels=LABELS[:3])
    g.save(tmp_path / "middle")
    resumed.restore(tmp_path / "middle")
    later.loop(ids=IDS[3:6], labels=LABELS[3:6])
    g.restore(tmp_path / "start")
    step.loop(ids=IDS[:6], labels=LABELS[:6])
    assert all(np.isfinite(x).all() for x in state(g).values())
    np.testing.assert_equal(state(resumed), state(g))


@VARIANTS
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.slow
def test_several_contexts_learn_what_one_does(options, sharded, several):
    results = []
    for where in ({}, {"on": several(2), "parallel": "data"}):
        g, step = classifier(everything(**options), "float64", sharded, **where)
        step.loop(ids=IDS[:4], labels=LABELS[:4])
        with optim.ema_weights(g):
            averages = to_numpy(dict(g.params))
        step.loop(ids=IDS[4:], labels=LABELS[4:])
        results.append([*averages.values(), *state(g).values()])
    for one, two in zip(*results, strict=True):
        assert_close(two, one, 1e-10)


@pytest.mark.parametrize("rule", [optim.SGD, optim.Adam])
def test_accumulated_batches_count_by_their_divisors_and_so_equal_a_large_one(rule):
    small, step = classifier(rule(0.1, accumulation_steps=4, max_grad_norm=0.3), "float64")
    large, whole = classifier(rule(0.1, max_grad_norm=0.3), "float64")
    before = to_numpy(dict(small.params))
    step.loop(ids=IDS[:3], labels=LABELS[:3])
    np.testing.assert_equal(to_numpy(dict(small.params)), before)
    step.loop(ids=IDS[3:], labels=LABELS[3:])
    whole.loop(ids=IDS.reshape(2, -1), labels=LABELS.reshape(2, -1))
    for name in before:
        assert_close(small.params[name], large.params[name])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_master_weights_keep_steps_that_the_param_is_too_coarse_for(dtype, device):
    def run(master_weights):
        w = (g := graphc.Graph()).param("w", [1, 1], dtype=dtype)
        optimizer = optim.SGD(2**-14, master_weights=master_weights)
        updates = optimizer.minimize(w[g.input("id", (1,), "int32")].sum())
        step = graphc.compile([], updates=updates, on=device)
        step.loop(id=np.zeros((256, 1)))
        first = g.params["w"].numpy().tolist()
        g.params["w"] = [2, 3]  # which the master weights follow
        step.loop(id=np.zeros((256, 1)))
        return first, g.params["w"].numpy().tolist()

    assert run(False) == ([1, 1], [2, 3])
    assert run(True) == ([1 - 2**-6, 1], [2 - 2**-6, 3])


def test_a_group_with_a_schedule_and_master_weights_is_still_updated_by_rows():
    _, step = classifier(everything(lazy=True, ema_decay=None), "bfloat16")
    assert sum(row_writes_of(step.plan(batch=6))) == 3  # the table, its master and its mean square


def test_the_average_of_a_sparse_update_covers_every_row(device):
    g, step = classifier(optim.SGD(0.5, ema_decay=0.75), on=device)
    average = None
    for ids, labels in zip(IDS, LABELS, strict=True):
        step(ids=ids, labels=labels)
        table = g.params["table"].numpy()
        average = table if average is None else 0.75 * average + 0.25 * table
    with optim.ema_weights(g):
        assert_close(g.params["table"], average)


def test_programs_and_files_see_the_averages_until_the_block_ends_even_by_an_error(tmp_path):
    w = (g := graphc.Graph()).param("w", np.float32(4))
    step = graphc.compile(w, updates=optim.SGD(1, ema_decay=0.5).minimize(w), on="cpu")
    double = graphc.compile(2 * w, on="cpu")
    g.save(tmp_path / "untrained")
    with optim.ema_weights(g):
        assert float(double()) == 8  # nothing has been averaged yet
    step(), step()
    g.save(tmp_path / "whole")
    with pytest.raises(KeyError), optim.ema_weights(g):
        assert float(double()) == 5
        g.save(tmp_path / "averaged")
        raise KeyError
    assert float(double()) == 4
    (other := graphc.Graph()).param("w", shape=())
    for file, ema, expected in [("averaged", 0, 2.5), ("whole", 1, 2.5), ("untrained", 1, 4)]:
        other.restore(tmp_path / file, ema=ema)
        assert float(other.params["w"]) == expected
    with pytest.raises(graphc.Error, match="has no averages"):
        other.restore({"w": np.float32(1)}, ema=True)
    with pytest.raises(graphc.Error, match="has no averages"), optim.ema_weights(other):
        pass


def test_a_frozen_group_has_no_update_and_no_share_in_the_norm():
    g = graphc.Graph()
    a, b = g.param("a[0]", np.float32(0)), g.param("b", np.float32(0))
    groups = [{"params": "a[0]", "lr": 2}, {"params": "*", "trainable": False}]
    optimizer = pickle.loads(pickle.dumps(optim.SGD(max_grad_norm=1, param_groups=groups)))
    loss = 3 * a + 100 * b
    gradients = dict(zip([a, b], graphc.grad(loss, [a, b]), strict=True))
    for updates in (optimizer.minimize(loss), optimizer.apply_gradients(gradients)):
        assert [x.site.name for x in updates] == ["a[0]"]
        assert float(graphc.compile(updates[a], on="cpu")()) == pytest.approx(-2)


def grouped(**group):
    return optim.Adam(param_groups=[{"params": "table"} | group])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: grouped(params="tabel"), "unknown param 'tabel'; did you mean 'table'"),
        (lambda: grouped(params="ids"), "is not a param"),
        (lambda: grouped(params=None), "a mapping with 'params'"),
        (lambda: grouped(momentum=0.9), "unknown setting 'momentum'"),
        (lambda: grouped(lr=-1), "lr must be a number"),
        (lambda: grouped(ema_decay=0.9), "holds for all the params"),
        (lambda: grouped(optimizer=optim.SGD(max_grad_norm=1)), "holds for all the params"),
        (lambda: grouped(optimizer=optim.SGD), "must be one such as"),
        (lambda: optim.Adam(lazy=True, accumulation_steps=2), "table update.*`lazy` cannot"),
        (lambda: optim.Adam(accumulation_steps=0), "at least 1"),
        (lambda: optim.Adam(ema_decay=1), "below 1"),
        (lambda: optim.Adam(lambda step: [1, 2]), "must give a scalar"),
        (lambda: optim.Muon(), "out.bias update.*only matrices"),
        (lambda: optim.Muon(lazy=True), "cannot be lazy"),
        (lambda: optim.warmup_cosine_decay_schedule(0, 1, 10, 10), "includes the warm-up"),
        (lambda: optim.join_schedules([abs] * 3, [5, 2]), "in order"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(graphc.Error, match=message):
        classifier(make())
