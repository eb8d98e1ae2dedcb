"""Random numbers. They have PyTorch's distributions, and come from our generator."""

from __future__ import annotations

import math
from typing import Any

from graphc.errors import Error
from graphc.frontends.torch.table import AtenCall, translates
from graphc.ir import dtypes
from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.elementwise import exp, floor, log, log1p, minimum, tan
from graphc.ops.passing import where
from graphc.ops.random import box_muller
from graphc.ops.reduce import wide_float
from graphc.ops.sorting import argsort, top_k

_MOST_CHOICES = 1 << 32  # among which 53 random bits choose evenly, to one part in a million


def _wide_draw(call: AtenCall, *more: int) -> Value:
    return call.options.draw((*call.shape, *more), dtypes.widened(dtypes.floating(call.dtype)))


translates("rand rand_like")(lambda _, *, call: call.options.draw(call.shape, call.dtype))
translates("randn randn_like")(lambda _, *, call: box_muller(_wide_draw(call, 2)))
translates("exponential")(lambda _, rate, *, call: -log1p(-_wide_draw(call)) / rate)


@translates("uniform")
def uniform(_: Value, low: float, high: float, *, call: AtenCall) -> Value:
    return call.options.draw(call.shape, call.dtype) * (high - low) + low


@translates("normal")
def normal(mean: Any, std: Any, *_: Any, call: AtenCall) -> Value:
    return box_muller(_wide_draw(call, 2)) * std + mean


translates("normal_functional")(lambda _, mean, std, *, call: normal(mean, std, call=call))
translates("log_normal")(lambda _, mean, std, *, call: exp(normal(mean, std, call=call)))


@translates("cauchy")
def cauchy(_: Value, median: float, scale: float, *, call: AtenCall) -> Value:
    return median + scale * tan(math.pi * (_wide_draw(call) - 0.5))


translates("geometric")(lambda _, p, *, call: floor(log1p(-_wide_draw(call)) / math.log1p(-p)) + 1)


@translates("bernoulli")
def bernoulli(x: Value, p: Any = None, *, call: AtenCall) -> Value:
    return _wide_draw(call) < (x if p is None else p)


@translates("native_dropout")
def dropout(x: Value, p: float, is_training: bool | None, *, call: AtenCall) -> list[Value]:
    if is_training is False:
        return [x, call.graph.ones(x.shape, dtypes.BOOL)]
    is_kept = call.options.draw(x.shape, dtypes.FLOAT32) >= p
    return [dropout_backward(x, is_kept, 1 / (1 - p) if p < 1 else 0), is_kept]


@translates("native_dropout_backward")
def dropout_backward(grad: Value, is_kept: Value, scale: float) -> Value:
    return where(is_kept, (wide_float(grad) * scale).astype(grad.dtype), 0)


def _integers(call: AtenCall, low: Any, high: Any) -> Value:
    if isinstance(count := high - low, int) and count > _MOST_CHOICES:
        raise Error("its range is over 2³²")
    unit = call.options.draw(call.shape, dtypes.FLOAT64)
    return minimum(floor(unit * count).astype(dtypes.INT64), count - 1) + low


translates("randint.default")(lambda high, _, *, call: _integers(call, 0, high))
translates("randint.low")(lambda low, high, _, *, call: _integers(call, low, high))
translates("randint_like.default")(lambda _, high, *, call: _integers(call, 0, high))
translates("randint_like.low_dtype")(lambda _, low, high, *, call: _integers(call, low, high))
translates("randperm")(lambda _, *, call: argsort(call.options.draw(call.shape, dtypes.FLOAT64)))


@translates("multinomial")
def multinomial(weights: Value, count: int, replaces: bool, *, call: AtenCall) -> Value:
    """The Gumbel-max trick. Without replacement, the top k of one draw."""
    logits = log(wide_float(weights))[..., None, :] if replaces else log(wide_float(weights))
    shape = (*call.shape, weights.shape[-1]) if replaces else weights.shape
    unit = call.options.draw(shape, logits.dtype)
    noisy = logits - log(-log1p(-where(unit == 0, 2.0**-25, unit)))
    return reduce.argmax(noisy, -1) if replaces else top_k(noisy, count)[1]
