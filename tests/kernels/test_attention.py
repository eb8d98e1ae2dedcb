"""Every engine of attention, forward and backward, against float64."""

from unittest import mock

import numpy as np
import pytest
from scipy import special

import graphc
from graphc import nn
from graphc.card import H100, Card
from graphc.ir import dtypes
from graphc.kernels.attention import lowering, tiles
from graphc.kernels.attention.config import AttentionConfig
from graphc.kernels.gemm.ops import Engine
from graphc.ops.attention import fused_attention
from tests.helpers import assert_close, declare, evaluate, integers, normal, plan_of
from tests.nn.references import attended

# The weights are rounded to the type before they are multiplied, and so is the result.
TOLERANCES = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 2e-6, "float64": 1e-13}
# A card on which 16-bit floats take each engine.
CARDS = {
    Engine.WGMMA: H100,
    Engine.MMA: Card.typical("sm_80"),
    Engine.FMA: Card.typical("sm_75", "GTX 1660"),
}
KINDS = [("bfloat16", Engine.WGMMA), ("float16", Engine.WGMMA), ("bfloat16", Engine.MMA)]
KINDS += [("float32", Engine.MMA)]
KINDS += [("float16", Engine.FMA), ("float32", Engine.FMA), ("float64", Engine.FMA)]


def arrays_of(dtype, batch, heads, key_heads, queries, keys, size, value_size=None):
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size or size)
    shapes += ((heads, queries, value_size or size),)
    return [normal(batch, *shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]


def with_gradients(names=(), **options):
    def apply(q, k, v, grad, *more):
        y = nn.attention(q, k, v, **dict(zip(names, more, strict=True)), **options)
        return y, *graphc.grad(graphc.sum(y * grad, dtype="float64"), [q, k, v])

    return apply


def check(arrays, on, given=None, **options):
    given = given or {}
    results = evaluate(with_gradients(given, **options), *arrays, *given.values(), on=on)
    expected = attended(*arrays[:3], grad=arrays[3], **given, **options)
    for name, actual, wanted in zip("yqkv", results, expected, strict=True):
        assert_close(actual, wanted, TOLERANCES[arrays[0].dtype.name], name)
    return results


@pytest.fixture(params=KINDS, ids=lambda kind: f"{kind[0]}-{kind[1].name}")
def dtype(request):
    """A type, whose attention takes the tiles of one engine."""
    (dtype, engine), choose = request.param, lowering.choose_tile

    def tile(op, q, v, card, is_batch_invariant):
        chosen = choose(op, q, v, CARDS[engine], is_batch_invariant)
        assert chosen.engine is engine
        return chosen

    with (
        mock.patch.object(lowering, "choose_tile", tile),
        mock.patch.object(tiles, "_MOST_PADDING", np.inf),
    ):
        yield dtype


def test_causal_with_grouped_heads(dtype, cuda_device):
    check(arrays_of(dtype, 1, 2, 1, 150, 150, 32), cuda_device, is_causal=True)


def test_masks_and_ragged_lengths(dtype, cuda_device):
    mask, lengths = normal(3, 1, 21, 140) > -1, np.array([131, 0, 9], "int32")
    mask[0, 0, 4] = False
    given = {"attn_mask": mask, "lengths": lengths}
    y, *_ = check(arrays_of(dtype, 3, 1, 1, 21, 140, 24, 40), cuda_device, given)
    assert not y[0, 0, 4].any()
    assert not y[1].any()


def test_rows_that_are_wholly_under_a_large_finite_mask_weigh_their_keys_alike(dtype, cuda_device):
    """Left padding. A mask absorbs the scores that it is added to, as 1e25 does in float64."""
    wide = np.finfo(dtypes.widened(np.dtype(dtype)))
    fills = [-1e9 if wide.bits == 32 else -1e20, wide.min, wide.max, np.finfo("float64").min]
    arrays, is_padding = arrays_of(dtype, 4, 1, 1, 70, 70, 16), np.arange(70) < 37
    mask = np.where(is_padding, np.reshape(fills, (4, 1, 1, 1)), 0)
    results = evaluate(with_gradients(["attn_mask"], is_causal=True), *arrays, mask, on=cuda_device)
    expected = attended(*arrays[:3], 1e25 * np.sign(mask), is_causal=True, grad=arrays[3])
    for name, actual, wanted in zip("yqkv", results, expected, strict=True):
        assert_close(actual, wanted, TOLERANCES[dtype], name)


@pytest.mark.parametrize("queries", [1, 8])  # fused, and written out
@pytest.mark.parametrize("fill", [-1e9, np.finfo("float32").min])
def test_the_weights_under_a_large_finite_mask_add_up_to_one(fill, queries, device):
    q, k = np.zeros((1, 1, queries, 8), "float32"), np.zeros((1, 1, 8, 8), "float32")
    apply = with_gradients(attn_mask=np.full((queries, 8), fill))
    y, *_, of_v = evaluate(apply, q, k, k + 1, q + 1, on=device)
    assert_close(y, q + 1)
    assert_close(of_v, k + queries / 8)


def test_scores_of_any_finite_size(dtype, cuda_device):
    """Small integers times a power of two: the scores are exact, and many are tied."""
    powers = [4, 7, 15] if dtype == "float16" else [4, 15, 60]
    sizes = np.reshape(2.0 ** np.array(powers), (3, 1, 1, 1))
    q, k = ((integers(-1, 2, 3, 1, 141, 8, seed=n) * sizes).astype(dtype) for n in range(2))
    q[:, :, ::5] = 0  # so that ordinary rows lie among the others
    *_, v, grad = arrays_of(dtype, 3, 1, 1, 141, 141, 8)
    grad *= grad.dtype.type(1 / 16)
    results = evaluate(with_gradients(scale=0.375), q, k, v, grad, on=cuda_device)
    expected = attended(q, k, v, scale=0.375, grad=grad)
    for name, actual, wanted in zip("yqkv", results, expected, strict=True):
        for row, power in enumerate(powers):
            assert_close(actual[row], wanted[row], TOLERANCES[dtype], f"{name} at 2^{power}")


def test_scores_that_climb_past_a_rows_peak(dtype, cuda_device):
    """Some rows' scores fall, some stay within the slack, and some far outgrow it."""
    q, k, v, grad = arrays_of(dtype, 1, 1, 1, 24, 400, 8)
    q[..., 0], k[..., 0] = np.linspace(-4, 12, 24), np.linspace(-3, 3, 400)
    results = evaluate(with_gradients(), q, k, v, grad, on=cuda_device)
    for name, actual, wanted in zip("yqkv", results, attended(q, k, v, grad=grad), strict=True):
        assert_close(actual, wanted, TOLERANCES[dtype], name)


def test_a_gradient_may_be_asked_for_without_the_residual(device):
    def apply(q, k, v, grad):
        operands = [q, k, v, q.graph.zeros((1, 1, 8, 8)), q.graph.full((1,), 8, "int32")]
        y, normalizer = (
            fused_attention(operands, gives, 0.25, False) for gives in ("output", "normalizer")
        )
        rows = [grad, normalizer, graphc.sum(y * grad, -1)]
        return fused_attention([*operands, *rows], "value", 0.25, False)

    arrays = arrays_of("float32", 1, 1, 1, 8, 8, 16)
    assert_close(evaluate(apply, *arrays, on=device), attended(*arrays[:3], grad=arrays[3])[3])


@pytest.mark.slow
def test_an_added_mask_on_large_heads(dtype, cuda_device):
    bias = normal(2, 70, 1, dtype=dtype) + normal(65, dtype=dtype)
    check(arrays_of(dtype, 1, 2, 2, 70, 65, 128), cuda_device, {"attn_mask": bias}, scale=-0.1)


@pytest.mark.parametrize(
    ("queries", "keys", "size"), [(1, 40, 16), (9, 2, 7), (7, 30, 300), (5, 0, 8)]
)
def test_unusual_sizes(queries, keys, size, device):
    check(arrays_of("float32", 2, 2, 1, queries, keys, size), device, is_causal=queries > 1)


def test_a_persistent_block_takes_pairs_of_shares(cuda_device):
    arrays, choose = arrays_of("bfloat16", 1, 3, 3, 300, 260, 40), AttentionConfig.of
    with mock.patch.object(
        AttentionConfig, "of", lambda *x: choose(*x[:-1], Card(H100.architecture, 2))
    ):
        (kernel,) = plan_of(lambda *x: nn.attention(*x, is_causal=True), *arrays[:3]).kernels
        assert kernel.bodies[0].config.pairs
        check(arrays, cuda_device, is_causal=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_heads_are_read_and_written_where_a_projection_has_them(dtype, cuda_device):
    def apply(packed, attention=nn.attention):
        q, k, v = packed.reshape(2, 20, 3, 4, 8).transpose(2, 0, 3, 1, 4)
        return attention(q, k, v, is_causal=True).transpose(0, 2, 1, 3).reshape(2, 20, 32)

    packed = normal(2, 20, 96, dtype=dtype)
    assert len(plan_of(apply, packed).kernels) == 1
    assert_close(
        evaluate(apply, packed, on=cuda_device), apply(packed, attended), TOLERANCES[dtype]
    )


def test_memory_is_linear_in_the_sequence():
    g = graphc.Graph()
    q, k, v, grad = (g.input(name, (1, 2, "time", 64), "bfloat16") for name in "qkvg")
    program = graphc.compile(with_gradients(is_causal=True)(q, k, v, grad), on="cpu")
    assert program.plan(time=1 << 16).peak_bytes == 16 * program.plan(time=1 << 12).peak_bytes
    assert len(program.plan(time=1 << 12).kernels) == 4


@pytest.mark.parametrize("axis", [0, 1])
def test_batches_and_heads_divide_among_contexts(axis, several):
    arrays = arrays_of("float64", 3, 4, 2, 9, 9, 4)
    (q, *rest), feed = declare(*arrays)
    results = with_gradients(is_causal=True)(graphc.shard(q, axis), *rest)
    program = graphc.compile(results, on=several(2))
    expected = attended(*arrays[:3], grad=arrays[3], is_causal=True)
    for actual, wanted in zip(program(feed), expected, strict=True):
        assert_close(actual, wanted)
    assert not program.plan().transfers


def test_attention_in_a_scan(device):
    def apply(x, memory):
        last, _ = graphc.scan(lambda h, _: (nn.attention(h, memory, memory), None), x, length=2)
        return last, graphc.grad(last.sum(), [memory])[0]

    def unrolled(x, memory):
        last = nn.attention(nn.attention(x, memory, memory), memory, memory)
        return last, graphc.grad(last.sum(), [memory])[0]

    arrays = arrays_of("float64", 1, 2, 2, 6, 7, 4)[:2]
    for actual, wanted in zip(
        evaluate(apply, *arrays, on=device), evaluate(unrolled, *arrays), strict=True
    ):
        assert_close(actual, wanted)


@pytest.mark.parametrize(("queries", "keys"), [(70, 136), (21, 75), (131, 96)])
@pytest.mark.slow
def test_dropout_draws_the_mask_of_a_dropout_layer(queries, keys, dtype, cuda_device):
    def written_out(q, k, v, grad):
        p = graphc.exp(nn.log_softmax(q @ k.mT / 4))
        y = nn.dropout(p, 0.4) @ v
        return y, *graphc.grad(graphc.sum(y * grad), [q, k, v])

    arrays = arrays_of(dtype, 1, 2, 1, queries, keys, 16)
    expected = evaluate(written_out, *(x.astype("float64") for x in arrays), training=True)
    inputs, feed = declare(*arrays)
    program = graphc.compile(with_gradients(dropout_p=0.4)(*inputs), on=cuda_device, training=True)
    for name, actual, wanted in zip("yqkv", program(feed), expected, strict=True):
        assert_close(actual, wanted, TOLERANCES[dtype], name)


def test_the_gradient_of_a_bias(dtype, cuda_device):
    def apply(q, k, v, grad, bias):
        y = nn.attention(q, k, v, bias, is_causal=True)
        return graphc.grad(graphc.sum(y * grad, dtype="float64"), [bias])[0]

    arrays = *arrays_of(dtype, 2, 1, 1, 20, 150, 16), normal(20, 150, dtype=dtype)
    q, k, v, grad, bias = (x.astype("float64") for x in arrays)
    p = special.softmax(np.where(np.tri(20, 150), q @ k.mT / 4 + bias, -np.inf), -1)
    dp = grad @ v.mT
    expected = (p * (dp - (p * dp).sum(-1, keepdims=True))).sum((0, 1))
    assert_close(evaluate(apply, *arrays, on=cuda_device), expected, TOLERANCES[dtype])


def test_a_bias_that_gathers_each_score_is_stored_first(device):
    def apply(q, k, v, table, ids):
        return nn.attention(q, k, v, graphc.take_along_axis(table, ids, 3) / 2)

    arrays, table = arrays_of("float32", 1, 2, 2, 20, 30, 8)[:3], normal(1, 2, 20, 9)
    ids = np.random.default_rng(0).integers(9, size=(1, 2, 20, 30))
    last = plan_of(apply, *arrays, table, ids).kernels[-1].bodies[0].fusion
    assert "take" not in [last.dag[node].op.name for node in last.nodes]
    expected = attended(*arrays, attn_mask=np.take_along_axis(table, ids, 3) / 2)
    assert_close(evaluate(apply, *arrays, table, ids, on=device), expected)


def test_a_rotation_of_the_heads_costs_no_transposing_copy(cuda_device):
    def apply(x, v, w):
        x, v = (each.transpose(0, 2, 1, 3) for each in (x, v))
        q = x * 0.5 + graphc.roll(x, 20, -1)
        return nn.attention(q, q, v).transpose(0, 2, 1, 3).reshape(2, 70, 80) @ w

    arrays = *normal(2, 2, 70, 2, 40, dtype="float16"), normal(80, 256, dtype="float16")
    assert len(plan_of(apply, *arrays).kernels) == 3
    expected = evaluate(apply, *(x.astype("float64") for x in arrays))
    assert_close(evaluate(apply, *arrays, on=cuda_device), expected)


def test_short_sequences_take_small_tiles():
    def engine(*sizes):
        plan = plan_of(nn.attention, *arrays_of("float16", 1, 1, 1, *sizes)[:3])
        return plan.kernels[-1].bodies[0].config.tile.engine

    assert (engine(49, 49, 32), engine(197, 197, 64)) == (Engine.MMA, Engine.WGMMA)


def test_dropout_applies_only_in_training():
    q, k = normal(4, 4, 16, 8), normal(4, 4, 64, 8)

    def apply(q, k):
        return nn.attention(q, k, graphc.ones_like(k), dropout_p=0.5)

    assert_close(evaluate(apply, q, k), np.ones_like(q))
    dropped = evaluate(apply, q, k, training=True)
    assert abs(dropped.mean() - 1) < 0.05 < dropped.std()


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 5, 8)] * 3, {}, r"must be \(batch, heads, time, size\)"),
        ([(1, 3, 5, 8), (1, 2, 5, 8), (1, 2, 5, 8)], {}, "3 heads of queries cannot share 2"),
        ([(1, 2, 5, 8), (1, 2, 5, 4), (1, 2, 5, 8)], {}, "the keys must match"),
        ([(1, 2, 5, 8)] * 3, {"attn_mask": np.ones((5, 5), int)}, "must be bool, or floats"),
        ([(1, 2, 5, 8)] * 3, {"attn_mask": np.ones((5, 4), bool)}, "does not broadcast"),
    ],
)
def test_bad_arguments(shapes, options, message):
    with pytest.raises(graphc.Error, match=message):
        nn.attention(*declare(*(normal(*shape) for shape in shapes))[0], **options)


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("time", "size"), [(777, 64), (1024, 128), (515, 80)])
def test_more_shares_than_blocks(time, size, is_causal):
    check(arrays_of("bfloat16", 2, 16, 8, time, time, size), "cuda:0", is_causal=is_causal)
