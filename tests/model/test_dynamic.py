"""Dynamic sizes: one plan serves many shapes, and gives what exact plans do."""

import pickle
import warnings

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from tests.helpers import assert_close, counting_plans, integers, normal, to_numpy


def tagger():
    """A model with a table, attention, dropout, norms, a convolution and a scan."""
    g = graphc.Graph(seed=3)
    tokens = g.input("tokens", ("batch", "time"), "int32")
    x = nn.dropout(nn.embedding(tokens, 20, 8, name="words"), 0.25)
    heads = graphc.reshape(x, (*tokens.shape, 2, 4)).transpose(0, 2, 1, 3)
    mixed = nn.attention(heads, heads, heads, is_causal=True)
    x = nn.layer_norm(x + graphc.reshape(mixed.transpose(0, 2, 1, 3), x.shape), bias=False)
    x = nn.batch_norm(graphc.tanh(nn.conv1d(x.transpose(0, 2, 1), 8, 3, padding=1)))
    x, _ = nn.gru(x.transpose(0, 2, 1), 4)
    loss = nn.cross_entropy(logits := nn.dense(x, 20), tokens)
    return g, [loss, logits], optim.SGD(0.1, 0.5).minimize(loss)


def train_both(on, cases, **options):
    runs = []
    for each in ({"on": on, **options}, {"on": "cpu"}):
        g, outputs, updates = tagger()
        step = graphc.compile(outputs, updates=updates, **each)
        results = [x for shape in cases for x in to_numpy(step(tokens=integers(0, 20, *shape)))]
        runs.append(results + [x.numpy() for x in g.params.values()])
    for padded, exact in zip(*runs, strict=True):
        assert_close(padded, exact, 2e-5)


def test_training_steps_equal_those_of_exact_plans(device):
    train_both(device, [(3, 5), (4, 12), (1, 2), (2, 11)], dynamic={"batch": 4, "time": 12})


@pytest.mark.slow
def test_contexts_share_a_dynamic_batch(several):
    bounds = {"batch": 4, "time": 6}
    train_both(several(2), [(3, 5), (4, 6), (1, 2)], dynamic=bounds, parallel="data")


def moments(**options):
    x = graphc.Graph().input("x", ("n", 2))
    return graphc.compile([x - x.mean(0), graphc.max(x, axis=0)], **{"on": "cpu"} | options)


@pytest.mark.parametrize(
    ("dynamic", "plans"), [({"n": 70}, 1), (["n"], 4), ("n", 4), (True, 4), ({"n": None}, 4)]
)
def test_sizes_share_a_plan_up_to_their_bound_or_for_each_doubling(dynamic, plans):
    program = moments(dynamic=dynamic)
    with counting_plans() as made:
        for n in range(1, 71):
            centred, largest = to_numpy(program(x=(x := normal(n, 2))))
            np.testing.assert_allclose(centred, x - x.mean(0), atol=1e-6)
            assert_close(largest, x.max(0), 0)
    assert len(made) == plans


def test_a_call_has_the_same_bits_whatever_came_before(device):
    fresh, used = (moments(dynamic=True, on=device) for _ in range(2))
    used(x=normal(32, 2) * 1e30)
    np.testing.assert_equal(*(to_numpy(each(x=normal(19, 2))) for each in (fresh, used)))


def test_calls_in_flight_each_keep_their_own_size(device):
    program, sizes = moments(dynamic={"n": 40}, on=device), [40, 3, 3, 17, 3, 40, 1] * 3
    results = [program(x=normal(n, 2)) for n in sizes]
    for n, (_, largest) in zip(sizes, results, strict=True):
        assert_close(largest, normal(n, 2).max(0), 0)


def test_arrays_on_a_device_are_padded_and_trimmed_along_every_axis(device):
    x = graphc.Graph().input("x", ("a", 3, "b"))
    program = graphc.compile(2 * x.transpose(2, 1, 0), on=device, dynamic={"a": 5, "b": 7})
    for a, b in [(5, 7), (2, 7), (5, 1), (3, 4), (0, 4), (3, 0)]:
        data = normal(a, 3, b)
        assert_close(program(x=graphc.array(data, on=device)), 2 * data.T, 0)


def test_a_slice_of_a_dynamic_axis_has_no_padding_in_its_gradient(device):
    g = graphc.Graph()
    x, w = g.input("x", ("n", 4)), g.param("w", normal(4, 4))
    first = graphc.tanh(x @ w)[:1]
    outputs = [first, *graphc.grad(graphc.sum(first**2), [x, w])]
    padded, exact = (
        graphc.compile(outputs, on=device, dynamic={"n": 9}),
        graphc.compile(outputs, on="cpu"),
    )
    for n in (9, 1, 4):
        for pair in zip(padded(x=normal(n, 4)), exact(x=normal(n, 4)), strict=True):
            assert_close(*pair, 1e-5)


def test_a_scan_takes_as_many_steps_as_the_call_has(looping):
    g = graphc.Graph()
    x, w = g.input("x", ("time", "batch", 8)), g.param("w", normal(8, 8) / 3)
    last, all_ = graphc.scan(lambda h, x: (graphc.tanh(h @ w + x),) * 2, g.zeros(("batch", 8)), x)
    outputs = [last, all_, *graphc.grad(graphc.sum(all_**2), [w])]
    padded = graphc.compile(outputs, on=looping, dynamic={"time": 7, "batch": 3})
    for shape in [(7, 3), (2, 1), (0, 2), (5, 3)]:
        feed = {"x": normal(*shape, 8)}
        for pair in zip(padded(feed), graphc.compile(outputs, on="cpu")(feed), strict=True):
            assert_close(*pair, 1e-5)


def test_one_plan_serves_loops_of_any_length(looping):
    def run(**options):
        g = graphc.Graph()
        loss = graphc.mean(nn.dense(nn.dropout(g.input("x", ("batch", 4)), 0.25), 2) ** 2)
        step = graphc.compile(loss, updates=optim.SGD(0.1, 0.5).minimize(loss), **options)
        shapes = [(5, 3), (1, 2), (0, 3), (2, 3), (4, 1)]
        return np.concatenate([step.loop(x=normal(*shape, 4)).numpy() for shape in shapes])

    with counting_plans() as made:
        losses = run(on=looping, dynamic={"steps": 5, "batch": 3})
    assert len(made) == 1
    assert_close(losses, run(on="cpu"), 1e-5)


def test_a_size_called_steps_does_not_bound_a_loop():
    x = graphc.Graph().input("x", ("steps",))
    program = graphc.compile(x.sum(), on="cpu", dynamic={"steps": 3})
    assert program.loop(x=np.ones((9, 2))).numpy().tolist() == [2] * 9


def test_index_checks_see_only_true_elements(device):
    g = graphc.Graph()
    rows = g.param("table", normal(3, 2))[g.input("ids", ("n",), "int32") + 100]
    program = graphc.compile(rows, on=device, dynamic={"n": 8})
    assert_close(program(ids=[-98, -100]), normal(3, 2)[[2, 0]])
    with pytest.raises(graphc.Error, match="out of range"):
        program(ids=[-98, -97]).numpy()


def test_sizes_that_an_exact_plan_refuses_are_refused():
    g = graphc.Graph()
    y = nn.conv1d(g.input("x", (1, 1, "time")), 1, 5)
    exact, padded = (graphc.compile(y, on="cpu", dynamic=x) for x in (None, {"time": 9}))
    with pytest.raises(graphc.Error) as expected:
        exact(x=normal(1, 1, 2))
    with pytest.raises(graphc.Error) as found:
        padded(x=normal(1, 1, 2))
    assert str(found.value) == str(expected.value)


def test_a_size_beyond_its_bound_is_refused_and_the_program_goes_on():
    program = moments(dynamic={"n": 4})
    with pytest.raises(graphc.Error, match="the size 'n' is 5, but dynamic= bounds it by 4"):
        program(x=normal(5, 2))
    assert program(x=normal(4, 2))[0].shape == (4, 2)


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        ({"m": 4}, "size 'm'"),
        ({"n": 0}, "the bound of 'n'"),
        ({"n": 2.5}, "the bound of 'n'"),
        (512, "dynamic takes True, names of sizes, or their bounds by name, not 512"),
    ],
)
def test_bad_options_are_refused(dynamic, message):
    with pytest.raises(graphc.Error, match=message):
        moments(dynamic=dynamic)


def test_many_exact_plans_warn_once():
    program = moments()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in range(1, 12):
            program(x=normal(n, 2))
    assert len(caught) == 1
    assert "dynamic=['n']" in str(caught[0].message)


def test_a_copy_keeps_its_bounds():
    copy = pickle.loads(pickle.dumps(moments(dynamic={"n": 4})))
    assert "dynamic n up to 4" in repr(copy)
    with pytest.raises(graphc.Error, match="bounds it by 4"):
        copy(x=normal(5, 2))


def test_debug_mode_does_not_take_padding_for_a_nan(device):
    program = moments(dynamic={"n": 8}, debug=True, on=device)
    assert_close(program(x=np.ones((3, 2)))[0], np.zeros((3, 2), "float32"))
    with pytest.raises(graphc.Error, match="NaN"):
        program(x=np.full((3, 2), np.inf))


def test_a_padded_call_can_be_profiled(cuda_device):
    program = moments(dynamic={"n": 8}, on=cuda_device)
    assert len(graphc.profile(program, x=normal(3, 2)).kernels) == len(program.plan(n=3).kernels)
