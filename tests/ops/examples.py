"""At least one example for every op that is not elementwise, each with an independent reference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special, stats

import graphc as gc
from graphc import nn
from graphc.ops import attention, convolution, indexing, slicing, sorting, windows
from graphc.ops.gelu import gelu_slope
from tests.helpers import integers, normal
from tests.nn.references import attended, convolved, pooled, spread


@dataclass
class Example:
    op: str
    ours: Callable
    reference: Callable
    arrays: tuple


def floats(*shape, seed=0):
    return normal(*shape, dtype="float64", seed=seed)


CUBE, MATRIX, VECTOR = floats(3, 4, 5), floats(4, 6), floats(6)
LABELS = np.array([5, 0, 2, 2], "int32")
ROWS = np.array([[3, -1], [0, 3]], "int32")
EXAMPLES = []


def add(op, ours, reference, *arrays):
    EXAMPLES.append(Example(op, ours, reference, arrays))


def like_numpy(op, array, *arguments, **options):
    def call(module):
        return lambda x: getattr(module, op)(x, *arguments, **options)

    add(op, call(gc), call(np), array)


def both_ways(op, *arrays, **options):
    add(op, partial(getattr(gc, op), **options), partial(getattr(np, op), **options), *arrays)


def assigned(x, key, new):
    x = x.copy()
    x[key] = new
    return x


def reduced_at(function, x, key, other):
    x = x.copy()
    function.at(x, key, other)
    return x


added = partial(reduced_at, np.add)


def top_rows(k, x):
    return np.sort(x, 0)[::-1][:k], np.argsort(-x, 0)[:k]


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def log_p(x):
    return special.log_softmax(x, -1)


for name in ("sum", "prod", "max", "min", "mean", "var", "std"):
    like_numpy(name, CUBE)
    like_numpy(name, CUBE, axis=(0, 2), keepdims=True)
    like_numpy(name, CUBE, axis=1)
like_numpy("prod", assigned(MATRIX, ([0, 1, 1], [0, 2, 3]), 0), axis=1)
like_numpy("var", CUBE, axis=-1, correction=1)
like_numpy("sum", integers(-100, 100, 7, 9, dtype="int8"), axis=0)
like_numpy("max", integers(-100, -1, 7, 9, dtype="int16"), axis=1)
like_numpy("min", integers(1, 255, 7, 9, dtype="uint8"))
like_numpy("sum", CUBE > 0, axis=(1, 2))
for name in ("any", "all"):
    like_numpy(name, CUBE > -1, axis=2)
    like_numpy(name, integers(0, 2, 3, 8), axis=0)
for name in ("argmax", "argmin"):
    like_numpy(name, CUBE)
    like_numpy(name, CUBE, axis=1, keepdims=True)
    like_numpy(name, integers(0, 3, 9, 7), axis=-1)
like_numpy("cumulative_sum", floats(40))
like_numpy("cumulative_sum", CUBE, axis=1, include_initial=True)
like_numpy("cumulative_sum", integers(-9, 9, 3, 70), axis=1)

like_numpy("cumulative_prod", assigned(MATRIX, ([0, 1, 1], [0, 2, 3]), 0), axis=1)
like_numpy("cumulative_prod", MATRIX, axis=0, include_initial=True)
like_numpy("cumulative_prod", integers(-3, 4, 9, dtype="int8"))
like_numpy("diff", MATRIX, 2, prepend=0.5)
like_numpy("diff", MATRIX > 0, axis=0)
like_numpy("count_nonzero", np.maximum(CUBE, 0), axis=(0, 2))
for order in (2, 1, 0, 3, 0.5, -1, np.inf, -np.inf):
    add(
        "vector_norm",
        partial(gc.vector_norm, axis=1, ord=order),
        partial(np.linalg.vector_norm, axis=1, ord=order),
        MATRIX,
    )
for side in ("left", "right"):
    both_ways("searchsorted", np.sort(VECTOR).round(), MATRIX.round(), side=side)
both_ways("meshgrid", VECTOR, floats(2), LABELS)
both_ways("meshgrid", VECTOR, floats(2), indexing="ij")
both_ways("broadcast_arrays", floats(3, 1), LABELS)
add("linspace", lambda a, b: a.graph.linspace(a, b, 5), partial(np.linspace, num=5), VECTOR, MATRIX)

like_numpy("reshape", CUBE, (6, -1))
like_numpy("expand_dims", MATRIX, axis=(0, -1))
like_numpy("squeeze", floats(1, 4, 1), axis=2)
like_numpy("permute_dims", CUBE, (1, 2, 0))
like_numpy("transpose", CUBE)
like_numpy("swapaxes", CUBE, 0, 1)
like_numpy("matrix_transpose", CUBE)
like_numpy("moveaxis", CUBE, (0, 1), (-1, 0))
like_numpy("broadcast_to", floats(4, 1), (2, 4, 3))
like_numpy("tile", MATRIX, (2, 1, 3))
like_numpy("repeat", MATRIX, 3, axis=0)
like_numpy("repeat", MATRIX, 2)
like_numpy("flip", CUBE)
like_numpy("flip", CUBE, axis=1)
like_numpy("roll", MATRIX, 2, axis=1)
like_numpy("roll", MATRIX, -7)
like_numpy("pad", MATRIX, ((1, 2), (0, 3)), constant_values=2.5)
for mode in ("edge", "reflect", "wrap"):
    like_numpy("pad", MATRIX, (5, 2), mode=mode)
like_numpy("unstack", CUBE, axis=1)
like_numpy("split", MATRIX, 3, axis=1)
like_numpy("split", MATRIX, [1, 3])
like_numpy("tril", CUBE, k=1)
like_numpy("triu", MATRIX, k=-1)
like_numpy("clip", MATRIX, -0.5, 0.7)
like_numpy("clip", MATRIX, max=0.1)
like_numpy("take", MATRIX, [[5, -1], [0, 23]])
like_numpy("zeros_like", MATRIX)
like_numpy("ones_like", LABELS)
like_numpy("full_like", MATRIX, 3)
add("flatten", gc.flatten, lambda x: x.reshape(3, 20), CUBE)
add("shard", lambda x: gc.shard(x * x, 1), np.square, MATRIX)
add("replicate", gc.replicate, lambda x: x, MATRIX)
add("here", gc.here, lambda x: x, MATRIX)
add("identity", gc.identity, lambda x: x, MATRIX)
add("astype", lambda x: gc.astype(x, "int16"), lambda x: x.astype("int16"), integers(0, 1 << 20, 9))
add("where", lambda a, b: gc.where(a > 0, a, b), lambda a, b: np.where(a > 0, a, b), MATRIX, VECTOR)
add("concat", lambda *x: gc.concat(x, axis=-1), lambda *x: np.concat(x, -1), MATRIX, floats(4, 3))
add(
    "concat",
    lambda x: gc.concat([x / n for n in range(1, 71)]),
    lambda x: (x / np.arange(1, 71)[:, None]).ravel(),
    VECTOR,
)
add("stack", lambda *x: gc.stack(x, axis=1), lambda *x: np.stack(x, 1), MATRIX, MATRIX + 1)
add("slice", lambda x: slicing.slice(x, 1, -2, None, -2), lambda x: x[:, -2::-2], MATRIX)
add("narrow", lambda x: slicing.narrow(x, 1, 1, 2, 3), lambda x: x[:, 1::3], MATRIX)
add(
    "overlay",
    lambda x, part: slicing.overlay(x, part, 1, 5, -2),
    lambda x, part: assigned(x, np.s_[:, ::-2], part),
    MATRIX,
    floats(4, 3),
)

add("take", lambda x, i: gc.take(x, i, axis=1), lambda x, i: np.take(x, i, axis=1), CUBE, ROWS)
add("take", lambda x, i: gc.take(x, i, axis=0), lambda x, i: x[i], floats(1, 3), np.array([0, -1]))
add(
    "take_along_axis",
    gc.take_along_axis,
    lambda x, i: np.take_along_axis(x, i, -1),
    MATRIX,
    integers(-6, 6, 4, 3),
)
add("checked_index", lambda i: indexing.checked_index(i, 4), lambda i: i % 4, ROWS)
add("scatter_add", gc.scatter_add, added, MATRIX, ROWS, floats(2, 2, 6))
for function, method in (("maximum", "max"), ("minimum", "min"), ("multiply", "multiply")):
    add(
        "scatter_reduce",
        lambda x, i, u, method=method: getattr(x.at[i], method)(u),
        partial(reduced_at, getattr(np, function)),
        MATRIX,
        ROWS,
        floats(2, 2, 6),
    )
like_numpy("sort", CUBE, axis=1)
like_numpy("argsort", CUBE, axis=0)
add("sort", partial(gc.sort, descending=True), lambda x: np.sort(x)[:, ::-1], MATRIX)
for k in (2, 9):
    add("top_k", partial(gc.top_k, k=k, axis=0), partial(top_rows, k), floats(11, 2))
add("top_k_values", partial(sorting.top_k_values, k=1), lambda x: x.max(1)[:, None], MATRIX)
add("top_k_indices", partial(sorting.top_k_indices, k=1), lambda x: x.argmax(1)[:, None], MATRIX)
add("scatter", gc.scatter, assigned, MATRIX, ROWS, floats(2, 2, 6))
add(
    "scatter_add",
    lambda x, i, u: gc.scatter_add(x, i, u, axis=1),
    lambda x, i, u: added(x, (slice(None), i), u),
    CUBE,
    ROWS,
    floats(5),
)

for a, b in [
    ((4, 5), (5, 3)),
    ((5,), (5,)),
    ((5,), (2, 5, 3)),
    ((4, 5), (5,)),
    ((4, 1), (1, 3)),
    ((2, 4, 5), (5, 3)),
    ((2, 1, 4, 5), (3, 5, 2)),
]:
    add("matmul", gc.matmul, np.matmul, floats(*a), floats(*b, seed=1))
add(
    "matmul",
    gc.matmul,
    np.matmul,
    integers(-99, 99, 4, 5, dtype="int8"),
    integers(-99, 99, 5, 3, dtype="int8"),
)
add("matmul", gc.matmul, np.matmul, MATRIX > 1, floats(6, 3) > 0)
for subscripts, *shapes in [
    ("bij,bkj->kbi", (2, 3, 4), (2, 5, 4)),
    ("...i,...i", (2, 1, 4), (3, 4)),
    ("iji->j", (3, 2, 3)),
    ("ij,jk,kl", (2, 3), (3, 4), (4, 5)),
]:
    arrays = (floats(*shape) for shape in shapes)
    add("einsum", partial(gc.einsum, subscripts), partial(np.einsum, subscripts), *arrays)
both_ways("tensordot", CUBE, floats(5, 2, 3), axes=([2, 0], [0, 2]))
both_ways("tensordot", MATRIX, VECTOR, axes=1)
both_ways("vecdot", MATRIX, VECTOR)
both_ways("outer", VECTOR, floats(2, 2))

add("constant", lambda x: x + x.graph.constant(VECTOR), lambda x: x + VECTOR, MATRIX)
add("full", lambda x: x * x.graph.full(6, 2.5), lambda x: x * 2.5, MATRIX)
add("zeros", lambda x: x + x.graph.zeros((2, 1, 1)), lambda x: x + np.zeros((2, 1, 1)), MATRIX)
add("ones", lambda x: x + x.graph.ones(6, "int8"), lambda x: x + 1, MATRIX)
add("arange", lambda x: x + x.graph.arange(20, 3, -3), lambda x: x + np.arange(20, 3, -3), MATRIX)
add(
    "arange",
    lambda x: x + x.graph.arange(0, 1.5, 0.25),
    lambda x: x + np.arange(0, 1.5, 0.25),
    MATRIX,
)
add("eye", lambda x: x * x.graph.eye(4, 6, k=1), lambda x: x * np.eye(4, 6, k=1), MATRIX)

add("softmax", gc.softmax, lambda x: special.softmax(x, -1), MATRIX)
add("softmax", lambda x: gc.softmax(x, axis=(0, 2)), lambda x: special.softmax(x, (0, 2)), CUBE)
add("log_softmax", lambda x: gc.log_softmax(x, axis=0), lambda x: special.log_softmax(x, 0), MATRIX)
add("logsumexp", lambda x: gc.logsumexp(x, axis=1), lambda x: special.logsumexp(x, 1), CUBE)
add("gelu", gc.gelu, lambda x: x * stats.norm.cdf(x), MATRIX)
add(
    "gelu",
    lambda x: gc.gelu(x, approximate="tanh"),
    lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    MATRIX,
)
add("gelu_slope", gelu_slope, lambda x: stats.norm.cdf(x) + x * stats.norm.pdf(x), MATRIX)
add("silu", gc.silu, lambda x: x * special.expit(x), MATRIX)
add("softplus", gc.softplus, lambda x: np.log1p(np.exp(x)), assigned(MATRIX, (0, 0), 0))
add("leaky_relu", lambda x: gc.leaky_relu(x, 0.2), lambda x: np.maximum(x, 0.2 * x), MATRIX)
add("elu", lambda x: gc.elu(x, 1.5), lambda x: np.where(x > 0, x, 1.5 * np.expm1(x)), MATRIX)

add("layer_norm", nn.layer_norm, lambda x: standardized(x, -1), MATRIX)
add("layer_norm", lambda x: nn.layer_norm(x, (4, 5)), lambda x: standardized(x, (1, 2)), CUBE)
IMAGES, SIGNALS = floats(2, 4, 5, 6), floats(2, 4, 7)
add(
    "rms_norm", nn.rms_norm, lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 2**-52), MATRIX
)
add(
    "group_norm",
    lambda x: nn.group_norm(nn.max_pool2d(x, 1), 2),
    lambda x: standardized(x.reshape(2, 2, -1), -1).reshape(x.shape),
    IMAGES,
)
add("batch_norm", nn.batch_norm, lambda x: x / np.sqrt(1 + 1e-5), SIGNALS)


def convolution_example(op, reference, x, outputs, weight, **options):
    def ours(x):
        return getattr(nn, op)(x, outputs, weight.shape[2:], init=weight, bias_init=0.5, **options)

    add(op, ours, lambda x: reference(x, weight, **options) + 0.5, x)


convolution_example(
    "conv1d", convolved, SIGNALS, 3, floats(3, 4, 3), stride=2, padding=2, dilation=2
)
convolution_example("conv2d", convolved, IMAGES, 8, floats(8, 2, 2, 3), padding=(0, 1), groups=2)
convolution_example("conv2d", convolved, IMAGES, 4, floats(4, 1, 3, 3), stride=(2, 1), groups=4)
convolution_example("conv_transpose1d", spread, SIGNALS, 6, floats(4, 3, 3), stride=3, groups=2)
convolution_example(
    "conv_transpose2d", spread, IMAGES, 2, floats(4, 2, 3, 2), stride=2, padding=1, output_padding=1
)
add(
    "conv2d",
    lambda x: nn.conv2d(x, 1, (2, 3), padding="same", init="ones"),
    lambda x: convolved(x, np.ones((1, 4, 2, 3)), padding=[(0, 1), (1, 1)]),
    IMAGES,
)
add(
    "convolution",
    lambda x, w: convolution.convolve(x, w, [2], [(1, 1)], [1], 2),
    lambda x, w: convolved(x, w, 2, 1, 1, 2),
    SIGNALS,
    floats(8, 2, 3),
)
add(
    "slide",
    lambda x: windows.windows(x, [2, 3], [1, 2], [1, 1]),
    lambda x: np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2))[:, :, ::2],
    CUBE,
)
add(
    "max_pool1d",
    lambda x: nn.max_pool1d(x, 2),
    lambda x: x[..., :6].reshape(2, 4, 3, 2).max(-1),
    SIGNALS,
)
add(
    "max_pool2d",
    lambda x: nn.max_pool2d(x, 3, stride=2, padding=1, ceil_mode=True),
    lambda x: pooled(np.max, x, 3, 2, [(1, 1), (1, 2)], -np.inf),
    IMAGES,
)
add(
    "avg_pool1d",
    lambda x: nn.avg_pool1d(x, 3, padding=1),
    lambda x: pooled(np.mean, x, 3, 3, [(1, 1)], 0),
    SIGNALS,
)
add(
    "avg_pool2d",
    lambda x: nn.avg_pool2d(x, 3, stride=2, padding=1, ceil_mode=True, count_include_pad=False),
    lambda x: pooled(np.nanmean, x, 3, 2, [(1, 1), (1, 2)], np.nan),
    IMAGES,
)
VOLUMES = floats(1, 2, 3, 4, 3)
convolution_example("conv3d", convolved, VOLUMES, 2, floats(2, 2, 2, 3, 2), stride=2, padding=1)
convolution_example("conv_transpose3d", spread, VOLUMES, 1, floats(2, 1, 2, 1, 2), stride=(2, 1, 1))
add(
    "max_pool3d",
    lambda x: nn.max_pool3d(x, 2, padding=1),
    lambda x: pooled(np.max, x, 2, 2, [(1, 1)] * 3, -np.inf),
    VOLUMES,
)
add(
    "avg_pool3d",
    lambda x: nn.avg_pool3d(x, 2, stride=1),
    lambda x: pooled(np.mean, x, 2, 1, [(0, 0)] * 3, 0),
    VOLUMES,
)
add(
    "interpolate",
    lambda x: nn.interpolate(x, (6, 3, 6)),
    lambda x: x.repeat(2, 2)[:, :, :, :3].repeat(2, 4),
    VOLUMES,
)
add(
    "interpolate",
    lambda x: nn.interpolate(x, 10, mode="linear", align_corners=True),
    lambda x: np.apply_along_axis(partial(np.interp, np.linspace(0, 6, 10), range(7)), 2, x),
    SIGNALS,
)
add("global_avg_pool", nn.global_avg_pool, lambda x: x.mean((2, 3)), IMAGES)
add("global_max_pool", nn.global_max_pool, lambda x: x.max(2), SIGNALS)

HEADS = floats(1, 2, 5, 3), floats(1, 1, 6, 3), floats(1, 1, 6, 2)
add("attention", nn.attention, attended, *HEADS, floats(5, 6))
add(
    "attention",
    lambda x: nn.attention(x, x, x, is_causal=True, lengths=[4]),
    lambda x: attended(x, x, x, is_causal=True, lengths=[4]),
    HEADS[0],
)
add(
    "fused_attention",
    lambda *x: attention.fused_attention(x, gives="normalizer", scale=1, is_causal=False),
    lambda q, k, v, bias, lengths: special.logsumexp(q @ k.mT + bias, -1),
    *HEADS,
    floats(1, 2, 5, 6),
    np.array([6], "int32"),
)
add(
    "dense",
    lambda x: nn.dense(x, 3, activation="tanh", init=floats(6, 3), bias_init=0.5),
    lambda x: np.tanh(x @ floats(6, 3) + 0.5),
    MATRIX,
)
add("one_hot", lambda i: nn.one_hot(i, 6, "float64"), lambda i: np.eye(6)[i], LABELS)
add("cross_entropy", nn.cross_entropy, lambda x, i: -log_p(x)[range(4), i].mean(), MATRIX, LABELS)
add(
    "cross_entropy",
    lambda x, i: nn.cross_entropy(x, i, reduction="none", label_smoothing=0.1),
    lambda x, i: -(log_p(x) * (0.9 * np.eye(6)[i] + 0.1 / 6)).sum(1),
    MATRIX,
    LABELS,
)
add(
    "cross_entropy",
    lambda x, p: nn.cross_entropy(x, p, reduction="sum"),
    lambda x, p: -(p * log_p(x)).sum(),
    MATRIX,
    special.softmax(floats(4, 6, seed=1), -1),
)
add(
    "binary_cross_entropy_with_logits",
    nn.binary_cross_entropy_with_logits,
    lambda z, t: -(t * special.log_expit(z) + (1 - t) * special.log_expit(-z)).mean(),
    assigned(MATRIX, (0, 0), 0),
    special.expit(floats(4, 6, seed=1)),
)
add(
    "cross_entropy",
    lambda x, i: nn.cross_entropy(x, i, ignore_index=5, weight=np.arange(1.0, 7)),
    lambda x, i: np.average(-log_p(x)[range(4), i], weights=(i + 1) * (i != 5)),
    MATRIX,
    LABELS,
)
add(
    "huber_loss",
    lambda a, b: nn.huber_loss(a, b, delta=0.75),
    lambda a, b: special.huber(0.75, a - b).mean(),
    MATRIX,
    MATRIX[::-1],
)
add("mse_loss", nn.mse_loss, lambda a, b: ((a - b) ** 2).mean(), MATRIX, MATRIX[::-1])
add(
    "half_squared_distance",
    nn.half_squared_distance,
    lambda a, b: ((a - b) ** 2).sum() / 8,
    MATRIX,
    MATRIX[::-1],
)
add(
    "accuracy",
    nn.accuracy,
    lambda x, i: np.float32(0.75),
    np.eye(6)[[5, 0, 1, 2]] + MATRIX / 99,
    LABELS,
)
add(
    "accuracy",
    nn.accuracy,
    lambda z, t: np.float32(0.5),
    np.array([[2.0], [-1.0]]),
    np.array([1, 1]),
)
