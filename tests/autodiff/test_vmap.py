"""`vmap` against a Python loop over the examples."""

import importlib
import itertools
import pickle
from unittest import mock

import numpy as np
import pytest

import graphc
from graphc import custom, nn, optim, trees, vmap
from graphc.card import Card
from graphc.ops.vocabulary import VOCABULARY
from tests.helpers import assert_close, declare, evaluate, integers, normal, plan_of, to_numpy
from tests.ops.examples import EXAMPLES, floats
from tests.ops.test_conformance import examples_of, scalar_of, with_gradients
from tests.ops.test_elementwise import smooth_examples

COUNT = 3
OPS = sorted({example.op for example in EXAMPLES + smooth_examples()})
WITH_RULES = "attention convolution matmul scatter scatter_add slide take".split()


def looped(function, in_axes=0):
    """What `vmap` means, for arguments that are not nested."""

    def mapped(*arguments):
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(arguments)
        pairs = list(zip(arguments, axes, strict=True))
        count = next(x.shape[axis] for x, axis in pairs if axis is not None)
        results = [
            function(*(x if axis is None else graphc.take(x, n, axis) for x, axis in pairs))
            for n in range(count)
        ]
        columns = zip(*map(trees.leaves, results), strict=True)
        return trees.like(results[0], map(graphc.stack, columns))

    return mapped


def assert_like_a_loop(build, *arrays, on="cpu", **options):
    """`build` takes `vmap` or `looped`, and then the arrays."""
    actual = evaluate(lambda *xs: list(trees.leaves(build(vmap, *xs))), *arrays, on=on, **options)
    expected = evaluate(lambda *xs: list(trees.leaves(build(looped, *xs))), *arrays)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, 1e-11 if ours.dtype == "float64" else None)


def with_outer_gradients(results, *values):
    loss = scalar_of(list(trees.leaves(results)))
    wanted = [x for x in values if x.dtype == "float64"]
    return results, [] if loss is None else graphc.grad(loss, wanted)


def varied(array):
    """Examples that differ, and stay where the op is defined."""
    return np.stack(
        [
            np.roll(array, n) * (1 - n / 50) if array.dtype.kind == "f" else np.roll(array, n)
            for n in range(COUNT)
        ]
    )


def mappings_of(example):
    """Each choice of operands to map; of many operands, all of them or one."""
    for axes in itertools.product([0, None], repeat=len(example.arrays)):
        if axes.count(0) in (1, len(axes)) or (0 in axes and len(axes) < 4):
            pairs = zip(example.arrays, axes, strict=True)
            yield axes, [x if axis is None else varied(x) for x, axis in pairs]


def assert_batches(op, on="cpu", count=COUNT):
    """Values and gradients, against the op on one example at a time."""
    for example in examples_of(op):
        inputs, feed = declare(*example.arrays)
        function = with_gradients(example.ours)
        one = graphc.compile(list(trees.leaves(function(*inputs))), on="cpu")
        for axes, arrays in mappings_of(example):
            g, stacks = graphc.Graph(), dict(zip(feed, arrays, strict=True))
            shapes = [
                x.shape if a is None else (count, *x.shape)
                for x, a in zip(inputs, axes, strict=True)
            ]
            given = map(g.input, feed, shapes, (x.dtype for x in inputs))
            results = list(trees.leaves(vmap(function, axes)(*given)))
            actual = to_numpy(graphc.compile(results, on=on)(stacks))
            for n in range(COUNT):
                pairs = zip(stacks.items(), axes, strict=True)
                own = {name: x if axis is None else x[n] for (name, x), axis in pairs}
                for ours, theirs in zip(actual, to_numpy(one(own)), strict=True):
                    assert ours.dtype == theirs.dtype
                    assert_close(ours[n], theirs, 1e-11, f"with the axes {axes}")


@pytest.mark.parametrize("op", OPS)
def test_every_op_and_its_gradient_along_a_named_size(op):
    assert_batches(op, count="batch")


@pytest.mark.parametrize("op", WITH_RULES)
def test_gradients_flow_through_the_batching_rules(op):
    example = examples_of(op)[0]
    for axes, arrays in mappings_of(example):
        assert_like_a_loop(
            lambda map_, *xs, axes=axes: with_outer_gradients(map_(example.ours, axes)(*xs), *xs),
            *arrays,
        )


def test_the_batching_rules_on_each_device(device):
    examples = [examples_of(op)[-1] for op in WITH_RULES]

    def build(map_, *inputs):
        inputs = iter(inputs)
        return [map_(with_gradients(x.ours))(*(next(inputs) for _ in x.arrays)) for x in examples]

    assert_like_a_loop(build, *(varied(x) for each in examples for x in each.arrays), on=device)


@pytest.mark.parametrize("op", WITH_RULES)
def test_no_examples(op):
    example = examples_of(op)[0]
    function = with_gradients(example.ours)
    one = evaluate(lambda *xs: list(trees.leaves(function(*xs))), *example.arrays)
    empties = (varied(x)[:0] for x in example.arrays)
    found = evaluate(lambda *xs: list(trees.leaves(vmap(function)(*xs))), *empties)
    assert [x.shape for x in found] == [(0, *x.shape) for x in one]


def test_nested_arguments_results_and_axes():
    def function(pair, options, *, shift):
        a, b = pair
        assert options["label"] == "kept"
        return {"sum": a + b * options["scale"] + shift, "others": (b * 2, None, 7)}

    def build(a, b, scale, shift):
        in_axes = (-1, None), {"label": None, "scale": 0}
        mapped = vmap(function, in_axes, {"others": [None, 0, -1], "sum": 1})
        results = mapped((a, b), {"scale": scale, "label": "kept"}, shift=shift)
        assert results["others"][1] is None
        return list(trees.leaves(results))

    a, b, scale, shift = normal(4, 3), normal(4), normal(3), normal(3, 4)
    total, doubled, sevens = evaluate(build, a, b, scale, shift)
    assert_close(total, a + b[:, None] * scale + shift.T)
    assert_close(doubled, 2 * b)
    assert sevens.tolist() == [7] * 3


def test_an_array_is_mapped_as_a_constant():
    found = evaluate(lambda x: vmap(graphc.multiply, (None, 1))(x, np.eye(2)), np.float32([3, 4]))
    assert (found.dtype, found.tolist()) == ("float32", [[3, 0], [0, 4]])


def test_vmaps_nest_and_close_over_outer_values():
    def build(map_, xs, ws, table, ids):
        def outer(w, row):
            def inner(x, i):
                return with_gradients(lambda x, w: graphc.tanh(x @ w) * table[i][row])(x, w)

            return map_(inner, (1, 0))(xs, ids[0] + row % 2)

        return with_outer_gradients(map_(outer)(ws, ids[:, 0]), xs, ws, table)

    arrays = floats(4, 3), floats(2, 4, 5), floats(6, 5), integers(0, 5, 2, 3)
    assert_like_a_loop(build, *arrays)


def test_derivatives_reach_what_the_examples_were_made_from():
    def build(map_, x, w):
        def function(h):
            return graphc.grad(graphc.sum(h * h), [w]), graphc.jvp([h * h], [w], [w * h])

        return map_(function)(graphc.tanh(x @ w))

    assert_like_a_loop(build, floats(3, 4), floats(4, 2))


@pytest.mark.parametrize("axes", [x for x in itertools.product([0, None], repeat=3) if 0 in x])
def test_scans_whose_carries_come_to_vary(axes):
    def function(h, xs, w):
        def step(carries, x):
            h, delayed, steps = carries
            inner, _ = graphc.scan(lambda c, x: (graphc.sin(c) + x, None), delayed, x, reverse=True)
            return (graphc.tanh(inner @ w), h, steps + 1), (h.sum(), steps)

        lasts, ys = graphc.scan(step, (h, h.graph.ones(2, h.dtype), 0), xs)
        return [*lasts, *ys]

    def build(map_, *xs):
        return with_outer_gradients(map_(function, axes)(*xs), *xs), map_(
            with_gradients(function), axes
        )(*xs)

    pairs = zip((floats(2), floats(4, 3, 2), floats(2, 2)), axes, strict=True)
    assert_like_a_loop(build, *(x if axis is None else varied(x)[:2] for x, axis in pairs))


def test_a_carry_that_no_example_reaches_stays_shared():
    def function(x):
        (x, steps), _ = graphc.scan(
            lambda c, _: ((c[0] * c[1], c[1] + 1), None), (x, 1.0), length=3
        )
        return x, steps * 2

    products, steps = evaluate(vmap(function, out_axes=(0, None)), np.float32([1, 2]))
    assert (products.tolist(), steps.tolist()) == ([6, 12], 8)


def test_vmap_in_a_scan(device):
    def build(map_, h, xs, w):
        def step(h, x):
            return (h := map_(lambda row: graphc.tanh(row @ w + x))(h)), h

        return with_outer_gradients(graphc.scan(step, h, xs), h, xs, w)

    assert_like_a_loop(build, floats(3, 2), floats(4, 2), floats(2, 2), on=device)


def test_recurrent_layers_and_embeddings_give_per_example_gradients():
    def build(map_, ids):
        def gradients(ids):
            rows = nn.embedding(ids[None], 7, 3, dtype="float64", name="table")
            loss = nn.lstm(rows, 2, name="lstm")[0].sum()
            return graphc.grad(loss, [ids.graph[name] for name in ids.graph.params])

        return map_(gradients)(ids)

    assert_like_a_loop(build, integers(0, 7, 2, 3))


@pytest.mark.parametrize("bad", [4, -5])
@pytest.mark.parametrize("use", [lambda x, i: x[i], lambda x, i: x.at[i].set(0)])
def test_an_index_cannot_reach_another_example(use, bad):
    with pytest.raises(graphc.Error, match="out of range: the valid ones are -4 to 3"):
        evaluate(vmap(use), normal(3, 4), np.array([0, bad, 0]))


def test_attention_stays_fused():
    def gradients(q, k):
        return graphc.grad(nn.attention(q, k, k, is_causal=True).sum(), [q, k])

    q, k = normal(4, 1, 2, 256, 16, dtype="float16"), normal(1, 2, 256, 16, dtype="float16")
    plan = plan_of(vmap(gradients, (0, None)), q, k)
    assert "GEMM" not in str(plan)
    assert plan.scratch_bytes < 4 * 2 * 256 * 256 * 2  # of the scores alone


def classifier(image, label):
    h = image
    for name, channels in (("first", 16), ("second", 32)):
        h = nn.max_pool2d(graphc.relu(nn.conv2d(h, channels, 3, padding=1, name=name)), 2)
    loss = nn.cross_entropy(nn.dense(graphc.flatten(h), 10, name="out"), label)
    return graphc.grad(loss, [image.graph[name] for name in image.graph.params])


def per_example(map_, images, labels):
    return map_(lambda image, label: classifier(image[None], label[None]))(images, labels)


def test_per_example_gradients_of_a_convolutional_net(device):
    assert_like_a_loop(per_example, normal(3, 2, 4, 4), integers(0, 10, 3), on=device)


def test_per_example_gradients_are_batched_gemms():
    inputs, _ = declare(normal(128, 1, 28, 28), integers(0, 10, 128))
    ours, whole = (
        graphc.compile(gradients, on="cpu").plan_for(Card.typical("sm_90a"), {})
        for gradients in (per_example(vmap, *inputs), classifier(*inputs))
    )
    assert "GEMM 128 of 32 x 196 x 144" in str(ours)
    assert not ours.describe_loops()
    assert ours.predicted_seconds < 1.5 * whole.predicted_seconds


def test_a_shared_matrix_makes_one_gemm():
    plan = plan_of(vmap(lambda x, w: w @ x, (0, None)), normal(64, 32), normal(48, 32))
    assert len(plan.kernels) == 1
    assert "GEMM 64 x 32 x 48" in str(plan)


def test_a_batched_weight_keeps_its_precision():
    def convolved(x, w):
        return VOCABULARY["convolution"](x, w, [1], [1], [1], [0], [64], precision="fma")

    plan = str(plan_of(vmap(convolved), normal(2, 4, 64, 64), normal(2, 64, 1, 64)))
    assert "FMA" in plan and "TF32" not in plan


def test_the_examples_draw_parts_of_one_array(device):
    def noisy(x):
        return nn.dropout(x, name="drop") + graphc.random.normal(x.graph, x.shape, name="noise")

    def calls(function):
        (x,), feed = declare(normal(2, 3, 50))
        program = graphc.compile(function(x), on=device, training=True)
        return [program(feed).numpy() for _ in range(2)]

    np.testing.assert_array_equal(calls(vmap(vmap(noisy))), calls(noisy))


def test_draws_outside_are_shared_and_those_in_a_scan_all_differ():
    def build(xs):
        shared = graphc.random.uniform(xs.graph, ())

        def function(x):
            def step(total, _):
                return total + x * (draw := graphc.random.uniform(xs.graph, ())), draw

            total, draws = graphc.scan(step, xs.graph.zeros(()), length=4)
            return shared, draws, graphc.grad(total, [x])[0]

        return vmap(function)(xs)

    shared, draws, slopes = evaluate(build, normal(3))
    assert (len(set(shared)), len(set(draws.flat))) == (1, 12)
    assert_close(slopes, draws.sum(1))


def test_layers_make_their_params_once_and_average_their_statistics():
    (x,), feed = declare(data := normal(3, 8, 2))
    y = vmap(lambda x: nn.batch_norm(x, momentum=1, name="norm"))(x)
    found = graphc.compile(y, on="cpu", training=True)(feed).numpy()
    centred = data - data.mean(1, keepdims=True)
    assert_close(found, centred / np.sqrt(data.var(1, keepdims=True) + 1e-5))
    assert_close(x.graph.params["norm.running_mean"].numpy(), data.mean((0, 1)))
    assert_close(x.graph.params["norm.running_var"].numpy(), data.var(1, ddof=1).mean(0))


def test_a_mapped_lookup_still_updates_only_its_rows():
    (ids,), _ = declare(integers(0, 9, 4, 2))
    loss = vmap(lambda ids: nn.embedding(ids, 100_000, 8).sum())(ids).sum()
    plan = graphc.compile(loss, updates=optim.SGD().minimize(loss), on="cpu").plan()
    assert plan.scratch_bytes < 100_000


@pytest.mark.parametrize("is_inside", [True, False])
def test_recomputed_blocks_stay_so(is_inside):
    def build(recomputes):
        def deep(x, w):
            for _ in range(4):
                with x.graph.recompute() if recomputes else x.graph.pinned(None):
                    for _ in range(4):
                        x = graphc.tanh(x @ w)
            return x.sum()

        if is_inside:
            return vmap(lambda x, w: graphc.grad(deep(x, w), [x])[0], (0, None))
        return lambda x, w: graphc.grad(vmap(deep, (0, None))(x, w).sum(), [x])[0]

    arrays = normal(8, 32, 16), normal(16, 16) / 4
    assert_close(*(evaluate(build(each), *arrays) for each in (True, False)))
    lean, plain = (plan_of(build(each), *arrays).scratch_bytes for each in (True, False))
    assert lean < 0.7 * plain


def test_hints_and_pins_follow_their_values():
    def hinted(x, w):
        return graphc.shard(graphc.tanh(x @ graphc.shard(w, 1)), 0)

    def pinned(x, w):
        with x.graph.context("inner"):
            h = x @ w
        return graphc.tanh(h)

    x, w = normal(3, 4), normal(4, 6)
    inputs, feed = declare(x, w)
    sharded = graphc.compile(y := vmap(hinted, (0, None))(*inputs), on="cpu/2")
    assert_close(sharded(feed).numpy(), np.tanh(x @ w))
    assert y.operands[0].op.axis == 1

    inputs, _ = declare(x, w)
    with inputs[0].graph.context("outer"):
        y = vmap(pinned, (0, None))(*inputs)
    live = [y.graph.values[node] for node in y.graph.dag.needed_by([y.node])]
    pins = {each.op.name: each.site.context for each in live}
    assert (pins["matmul"], pins["tanh"]) == ("inner", "outer")


def test_the_examples_split_among_contexts():
    g, feed = graphc.Graph(), {"x": normal(5, 2, 4, 4), "y": integers(0, 10, 5)}
    x, y = g.input("x", ("batch", 2, 4, 4)), g.input("y", ("batch",), "int32")
    gradients = per_example(vmap, x, y)
    split = to_numpy(graphc.compile(gradients, on="cpu/2", parallel="data")(feed))
    for ours, theirs in zip(split, graphc.compile(gradients, on="cpu")(feed), strict=True):
        assert_close(ours, theirs.numpy())


@pytest.fixture
def own_ops():
    with mock.patch.dict(VOCABULARY):
        yield importlib.reload(importlib.import_module("examples.custom_ops"))


def test_custom_ops(own_ops, device):
    @custom.gradient(lambda grad, out, x, w: (grad / grad.sum() @ w.T, None))
    def projected(x, w):
        return x @ w

    def function(x, w):
        return own_ops.row_median(own_ops.softsign(projected(x, w)))

    def build(map_, x, w):
        return with_outer_gradients(map_(map_(function, (0, None)))(x, w), x)

    assert_like_a_loop(build, floats(2, 3, 2, 4), floats(2, 4, 5), on=device)


def test_a_mapped_graph_survives_networkx_and_pickle(own_ops):
    (x, w), feed = declare(normal(3, 4), normal(3, 4, 2))

    def function(x, w):
        h = nn.dropout(graphc.scan(lambda c, row: (c + row, c), w[0], w)[1], name="drop")
        return graphc.grad(graphc.sum(graphc.tanh(x @ h)), [w])[0]

    vmap(function)(x, w).named("y")
    vmap(own_ops.quantized)(x)
    g = x.graph
    copies = graphc.from_networkx(g.to_networkx()), pickle.loads(pickle.dumps(g))
    first, *rest = (graphc.compile(each["y"], on="cpu", training=True) for each in (g, *copies))
    np.testing.assert_array_equal([each(feed).numpy() for each in rest], [first(feed).numpy()] * 2)


MISTAKES = {
    "expected a function, not 3": lambda x: vmap(3),
    "an argument must be a value": lambda x: vmap(abs)(np.ones(2)),
    "no argument is mapped": lambda x: vmap(abs, None)(x),
    r"differ in size: args\[0\] has 2, args\[1\] has 3": lambda x: vmap(max, (0, 1))(x, x),
    r"args\[0\] has 2, kwargs\['y'\] has n": lambda x: vmap(max)(x, y=x.graph.input("y", "n")),
    r"args\[0\] cannot be mapped: axis 2 does not exist in 2": lambda x: vmap(abs, 2)(x),
    r"args\[1\] cannot be mapped: .* None shares it": lambda x: vmap(max)(x, "relu"),
    r"args\[1\] cannot be mapped: .*different graphs": lambda x: vmap(max)(x, declare([1])[0][0]),
    r"\(0, 0\) do not match args, which is a tuple of length 1": lambda x: vmap(abs, (0, 0))(x),
    r"args\[0\], which is a dict with the keys \['a'\]": lambda x: vmap(id, [{"b": 0}])({"a": x}),
    r"the axis of args must be a whole number, not 1.5": lambda x: vmap(abs, 1.5)(x),
    r"do not match result, which is Value": lambda x: vmap(abs, 0, (0, 0))(x),
    "result differs between the examples": lambda x: vmap(abs, 0, None)(x),
    "result gets 2 dimensions, and so has no axis -3": lambda x: vmap(abs, 0, -3)(x),
    r"test_vmap.py:\d+: matmul: inner sizes differ": lambda x: vmap(lambda row: row @ x)(x),
    "only inside its .* vmap's function": lambda x: (
        vmap(lambda row: abs(row).named("inner"))(x),
        graphc.compile(x.graph["inner"], on="cpu"),
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    (x,), _ = declare(normal(2, 3))
    with pytest.raises(graphc.Error, match=message):
        MISTAKES[message](x)
    assert not x.graph.maps
