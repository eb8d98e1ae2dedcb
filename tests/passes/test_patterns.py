"""Attention, GELU and norms that are written out take the fused forms, and mean the same."""

import math
from unittest import mock

import numpy as np
import pytest

import graphc
from graphc import nn, where
from graphc.patterns import recognize
from tests.helpers import assert_close, declare, evaluate, normal, plan_of

B, H, T, S, D = 2, 4, 9, 13, 8
SEEN = np.tri(T, S, 2, dtype=bool)
SOME_ROWS_HIDDEN = SEEN & (np.arange(T) % 4 > 0)[:, None]


def softmax(x):
    powers = graphc.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1)[..., None]


def guarded(p):
    return where(graphc.isnan(p), 0, p)


def safe_softmax(x):
    return where(graphc.all(x == -np.inf, -1, keepdims=True), 0, nn.softmax(x))


def hiding(x, mask=SOME_ROWS_HIDDEN, fill=-np.inf):
    return where(mask, x, fill)


def in_batches(q, k, v, b):
    q, k, v = (x.reshape(B * H, -1, D) for x in (q, k, v))
    scores = (q @ k.mT).reshape(B, H, T, S) + b
    return (nn.softmax(scores.reshape(B * H, T, S)) @ v).reshape(B, H, T, D)


def in_groups(q, k, v, b):
    p = nn.softmax(q.reshape(B, 2, 2, T, D) @ k[:, :2, None].mT)
    return (p @ v[:, :2, None]).reshape(q.shape)


def repeated(q, k, v, b):
    k, v = (graphc.repeat(x[:, :2], 2, 1) for x in (k, v))
    return nn.softmax(q @ k.mT) @ v


def zeroed_by_its_mask(q, k, v, b):
    mask = q.graph.constant(SOME_ROWS_HIDDEN)
    return where(mask, nn.softmax(where(mask, q @ k.mT, -np.inf)), 0) @ v


def scaled_by_its_shape(q, k, v, b):
    """As PyTorch exports it: both operands by the fourth root of a size that it looks up."""
    shape = graphc.concat([q.graph.constant([B]), q.graph.constant([H, T, D])])
    root = graphc.sqrt(1 / graphc.sqrt(shape[3:].astype(q.dtype)))
    return nn.softmax((q * root) @ (k.mT * root)) @ v


def by_einsum(q, k, v, b):
    p = nn.softmax(graphc.einsum("bhtd,bhsd->bhts", q, k) * D**-0.5)
    return graphc.einsum("bhts,bhsd->bhtd", p, v)


def with_own_dropout(q, k, v, b):
    p = nn.softmax(q @ k.mT)
    return (p * (graphc.random.uniform(q.graph, p.shape) > 0.25) / 0.75) @ v


ATTENTIONS = {
    "scaled scores": lambda q, k, v, b: nn.softmax(q @ k.mT / math.sqrt(D)) @ v,
    "scaled operands": lambda q, k, v, b: softmax((q * 0.5) @ (0.7 * k.mT)) @ v,
    "scaled keys": lambda q, k, v, b: softmax(q @ (k / graphc.sqrt(q.graph.constant(8.0))).mT) @ v,
    "bias": lambda q, k, v, b: nn.softmax((b + q @ k.mT) * 0.3 - b[:1, :1]) @ v,
    "causal": lambda q, k, v, b: nn.softmax(hiding(q @ k.mT, np.tri(T, S, dtype=bool))) @ v,
    "finite fill": lambda q, k, v, b: nn.softmax(hiding(q @ k.mT + b, fill=-3.0) + b) @ v,
    "inverted mask": lambda q, k, v, b: nn.softmax(where(~SEEN, -1e9, q @ k.mT)) @ v,
    "NaN guard": lambda q, k, v, b: guarded(nn.softmax(hiding(q @ k.mT))) @ v,
    "safe softmax": lambda q, k, v, b: safe_softmax(hiding(q @ k.mT)) @ v,
    "dropout": lambda q, k, v, b: nn.dropout(nn.softmax(q @ k.mT + b), 0.3) @ v,
    "one key head": lambda q, k, v, b: nn.softmax(q @ k[:, :1].mT) @ v[:, :1],
    "matrices": lambda q, k, v, b: q + nn.softmax(q[0, 0] @ k[0, 0].T) @ v[0, 0],
}
ATTENTIONS |= {
    f.__name__: f
    for f in (in_batches, in_groups, repeated, zeroed_by_its_mask, by_einsum, with_own_dropout)
}


def arrays_of(dtype):
    shapes = (B, H, T, D), (B, H, S, D), (B, H, S, D), (1, H, T, S)
    return [normal(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]


def with_gradients(function):
    def apply(*xs):
        y = function(*xs)
        loss = graphc.sum(y * y) + sum(0 * x.sum() for x in xs)
        return y, *graphc.grad(loss, list(xs))

    return apply


def as_written(function, *arrays, **options):
    with mock.patch.dict(recognize._PATTERNS, clear=True):
        return evaluate(function, *arrays, **options)


def op_names(plan):
    fusions = (body.fusion for kernel in plan.kernels for body in kernel.bodies)
    return [x.dag[node].op.name for x in fusions for node in x.nodes]


def forward_attentions(plan):
    configs = (str(body.config) for kernel in plan.kernels for body in kernel.bodies)
    return sum("attention" in each and "gradient" not in each for each in configs)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_written_out_attention_is_fused_once_and_means_the_same(name):
    apply, arrays = with_gradients(ATTENTIONS[name]), arrays_of("float64")
    plan = plan_of(apply, *arrays, training=True)
    assert forward_attentions(plan) == 1
    assert "exp" not in op_names(plan)
    expected = as_written(apply, *arrays, training=True)
    for actual, wanted in zip(evaluate(apply, *arrays, training=True), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("name", ["bias", "finite fill", "NaN guard", "dropout", "repeated"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 4e-3), ("float32", 4e-6)])
@pytest.mark.slow
def test_the_kernels_compute_each_form(name, dtype, tolerance, cuda_device):
    apply, arrays = with_gradients(ATTENTIONS[name]), arrays_of(dtype)
    expected = as_written(apply, *(x.astype("float64") for x in arrays), training=True)
    inputs, feed = declare(*arrays)
    results = graphc.compile(apply(*inputs), on=cuda_device, training=True)(feed)
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted, tolerance)


def test_a_row_without_keys_stays_nan_unless_it_is_guarded(device):
    q, k, v, _ = arrays_of("float32")
    q[0, 0, 1, 0] = np.nan
    for guard in (graphc.identity, guarded):

        def apply(q, k, v, guard=guard):
            return guard(nn.softmax(hiding(q @ k.mT))) @ v

        y = evaluate(apply, q, k, v, on=device)
        assert np.isnan(y).any() == (guard is not guarded)
        assert_close(y, as_written(apply, q, k, v))


def test_casts_around_the_softmax_leave_the_operands_narrow():
    def apply(q, k, v, b):
        scores = q.astype("float32") @ k.astype("float32").mT
        return nn.softmax(scores + b).astype(v.dtype) @ v

    (kernel,) = plan_of(apply, *arrays_of("bfloat16")).kernels
    assert kernel.bodies[0].config.dtype == "bfloat16"


def test_a_scale_costs_no_copy():
    assert len(plan_of(scaled_by_its_shape, *arrays_of("float16")).kernels) == 1


def test_a_constant_triangle_becomes_the_causal_kernel():
    (kernel,) = plan_of(ATTENTIONS["causal"], *arrays_of("float16")).kernels
    assert str(kernel.bodies[0].config).startswith("causal")
    assert len(kernel.bodies[0].fusion.reads) == 3


def test_the_gradient_of_the_weights_themselves_can_be_asked_for():
    def apply(q, k, v, b):
        p = nn.softmax(q @ k.mT)
        return graphc.grad((p @ v).sum(), [p, q])

    arrays = arrays_of("float64")
    of_p, of_q = evaluate(apply, *arrays)
    assert_close(of_p, np.broadcast_to(arrays[2].sum(-1)[:, :, None], of_p.shape))
    assert_close(of_q, as_written(apply, *arrays)[1])


def test_in_a_recomputed_block():
    def apply(*xs):
        with xs[0].graph.recompute():
            return ATTENTIONS["bias"](*xs)

    arrays, apply = arrays_of("float64"), with_gradients(apply)
    assert forward_attentions(plan_of(apply, *arrays)) == 2
    for actual, wanted in zip(evaluate(apply, *arrays), as_written(apply, *arrays), strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    "apply",
    [
        lambda q, k, v, b: nn.softmax(q @ k.mT, -2) @ v,
        lambda q, k, v, b: nn.softmax(graphc.tanh(q @ k.mT)) @ v,
        lambda q, k, v, b: where(SEEN, nn.softmax(q @ k.mT), 0) @ v,
        lambda q, k, v, b: nn.softmax((q @ k.mT).astype("float16").astype("float32")).mT @ q,
        lambda q, k, v, b: nn.softmax(graphc.matmul(q, k.mT, precision="fma")) @ v,
    ],
)
def test_what_only_looks_like_attention_is_left_alone(apply):
    assert not forward_attentions(plan_of(apply, *arrays_of("float32")))


def test_memory_stays_linear_with_dropout():
    g = graphc.Graph()
    xs = [g.input(name, (1, 2, "time", 64), "bfloat16") for name in "qkv"]
    apply = with_gradients(lambda q, k, v: nn.dropout(nn.softmax(q @ k.mT), 0.1) @ v)
    program = graphc.compile(apply(*xs), on="cpu", training=True)
    assert program.plan(time=1 << 14).peak_bytes < 17 * program.plan(time=1 << 10).peak_bytes


@pytest.mark.parametrize("parallel", [None, "data"])
def test_dropout_has_one_mask_however_the_batch_is_split(parallel, several):
    arrays = arrays_of("float32")[:3]

    def results(**options):
        g = graphc.Graph()
        q, k, v = (g.input(f"x{n}", ("batch", *x.shape[1:])) for n, x in enumerate(arrays))
        apply = with_gradients(lambda *x: nn.attention(*x, dropout_p=0.5))
        return graphc.compile(apply(q, k, v), training=True, **options)(declare(*arrays)[1])

    for actual, wanted in zip(
        results(on=several(2), parallel=parallel), results(on="cpu"), strict=True
    ):
        assert_close(actual, wanted, 4e-6)


LINEAR = math.sqrt(2 / math.pi)
GELUS = {
    "erf": lambda x: 0.5 * x * (1 + graphc.erf(x / math.sqrt(2))),
    "exported": lambda x: x * (graphc.erf(x * math.sqrt(0.5)) + 1) * 0.5,
    "distribution": lambda x: x * (0.5 + graphc.erf(x / 2**0.5) / 2),
    "tanh": lambda x: 0.5 * x * (1 + graphc.tanh(LINEAR * (x + 0.044715 * x**3))),
    "factored": lambda x: 0.5 * x * (1 + graphc.tanh(x * LINEAR * (1 + 0.044715 * x * x))),
    "sigmoid": lambda x: x * graphc.sigmoid(2 * LINEAR * (x + 0.044715 * x * x * x)),
}


@pytest.mark.parametrize("name", GELUS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_a_written_out_gelu_becomes_the_primitive(name, dtype):
    x, apply = normal(100, dtype=dtype), with_gradients(lambda x: GELUS[name](x + 1))
    names = set(op_names(plan_of(apply, x)))
    assert {"gelu", "gelu_slope"} <= names
    assert not names & {"erf", "tanh", "sigmoid"}
    for actual, wanted in zip(evaluate(apply, x), as_written(apply, x.astype(float)), strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    "apply",
    [
        lambda x: 0.5 * x * (1 + graphc.erf(x / 1.4)),
        lambda x: 0.5 * (x + 1) * (1 + graphc.erf(x / math.sqrt(2))),
        lambda x: x * graphc.sigmoid(1.702 * x),
    ],
)
def test_what_only_looks_like_gelu_is_left_alone(apply):
    assert "gelu" not in op_names(plan_of(apply, normal(100)))


def test_a_written_out_norm_divides_once_in_a_row():
    def norm(x):
        centred = x - x.mean(-1, keepdims=True)
        return centred / graphc.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)

    x, apply = normal(4, 64), with_gradients(norm)
    assert "sqrt" not in op_names(plan_of(apply, x))
    assert_close(evaluate(apply, x)[0], as_written(apply, x)[0])
