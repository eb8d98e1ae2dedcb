"""Constants, ranges and random numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.frontends.onnx import modes
from graphc.frontends.onnx.folding import number, size, sizes
from graphc.frontends.onnx.table import TRANSLATIONS, OnnxNode, translates
from graphc.frontends.onnx.tensors import as_dtype
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ops import random
from graphc.ops.core import Value
from graphc.ops.literals import literal
from graphc.ops.passing import where
from graphc.ops.reduce import like_float, wide_float


def _dtype_or(code: int | None, default: DType) -> DType:
    return default if code is None else as_dtype(code)


@translates("Constant")
def constant(*, node: OnnxNode, **forms: Any) -> Value:
    ((form, content),) = forms.items()
    if form.startswith("value_string"):
        raise Error("the type string is not supported")
    return node.graph.constant(content, dtypes.INT64 if form == "value_ints" else None)


@translates("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: np.ndarray | None = None) -> Value:
    return shape.graph.full(sizes(shape), 0.0 if value is None else value)


@translates("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    return x.graph.eye(rows, columns, k, _dtype_or(dtype, x.dtype))


@translates("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = size(start), size(limit), number(delta)
    if any(isinstance(bound, float) and not bound.is_integer() for bound in (first, last, step)):
        count = max(math.ceil((number(limit) - number(start)) / step), 0)
        steps = start.graph.arange(count, dtype=dtypes.widened(start.dtype))
        return like_float(steps * step + first, start)
    whole = (int(bound) if isinstance(bound, float) else bound for bound in (first, last, step))
    return start.graph.arange(*whole).astype(start.dtype)


def _sampler(distribution: Callable[..., Value], **defaults: float) -> Callable[..., Value]:
    """Make the translation of a random op, which takes a `shape` or is like a tensor.

    The graph's seed decides all random numbers, so a node's own is ignored.
    """

    def translation(
        like: Value | None = None, *, node: OnnxNode, dtype: int | None = None, **given: Any
    ) -> Value:
        given.pop("seed", None)
        shape = given.pop("shape") if like is None else like.shape
        type_ = _dtype_or(dtype, dtypes.FLOAT32 if like is None else like.dtype)
        return distribution(node.graph, shape, *(defaults | given).values(), dtype=type_)

    return translation


_uniform = _sampler(random.uniform, low=0, high=1)
_normal = _sampler(random.normal, mean=0, scale=1)
TRANSLATIONS.update(RandomUniform=_uniform, RandomUniformLike=_uniform)
TRANSLATIONS.update(RandomNormal=_normal, RandomNormalLike=_normal)


@translates("Bernoulli")
def bernoulli(p: Value, *, dtype: int | None = None, seed: float = 0) -> Value:
    return random.bernoulli(p).astype(_dtype_or(dtype, p.dtype))


@translates("Dropout")
def dropout(
    x: Value, ratio: Any = None, training_mode: Value | None = None, *, seed: int = 0
) -> tuple[Value, Value]:
    if not number(training_mode):
        return x, x.graph.ones(x.shape, dtypes.BOOL)
    ratio = 0.5 if ratio is None else wide_float(ratio)
    is_kept = random.uniform(x.graph, x.shape) >= ratio
    if not isinstance(ratio, Value) or literal(ratio) != 0:
        x.graph.cautions.add(modes.FIXED_DROPOUT, is_kept.node)
    return where(is_kept, like_float(wide_float(x) / (1 - ratio), x), 0), is_kept
