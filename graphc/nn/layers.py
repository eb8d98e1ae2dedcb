"""Layers. Each makes its own params, as `name.weight` and `name.bias`; equal names share them."""

from __future__ import annotations

from typing import Any

from graphc.errors import Error
from graphc.ir.types import as_count
from graphc.nn.activations import as_activation
from graphc.nn.params import layer_name, layer_param
from graphc.ops.core import Value
from graphc.ops.creation import is_training
from graphc.ops.linalg import matmul
from graphc.ops.operation import operation
from graphc.ops.passing import where
from graphc.ops.random import uniform
from graphc.ops.reduce import like_float, wide_float


@operation
def dense(
    x: Value,
    units: int,
    *,
    activation: Any = None,
    bias: bool = True,
    init: Any = "glorot_uniform",
    bias_init: Any = "zeros",
    precision: str | None = None,
    name: str | None = None,
) -> Value:
    """Apply a fully connected layer: activation(x @ weight + bias), with weight (inputs, units).

    >>> y = nn.dense(graphc.Graph().input("x", ("batch", 4)), 3, activation="relu")
    >>> graphc.compile(y, on="cpu")(x=np.ones((2, 4))).shape
    (2, 3)
    """
    if x.ndim == 0:
        raise Error("the input needs an axis of features")
    units, activate = as_count(units, "units", least=0), as_activation(activation)
    name = layer_name(x, "dense", name)
    weight = layer_param(x, f"{name}.weight", (x.shape[-1], units), init)
    y = matmul(x, weight, precision=precision)
    return activate(y + layer_param(x, f"{name}.bias", (units,), bias_init) if bias else y)


@operation
def dropout(x: Value, p: float = 0.5, *, name: str | None = None) -> Value:
    """In training, zero each element with probability p, and scale the rest by 1 / (1 - p).

    >>> y = nn.dropout(graphc.Graph().input("x", (100,)), 0.5)
    >>> np.unique(graphc.compile(y, on="cpu", training=True)(x=np.ones(100)).numpy())
    array([0., 2.], dtype=float32)
    """
    check_probability(p, "p")
    if p == 0:
        return x
    is_kept = uniform(x.graph, x.shape, name=name) >= p
    scaled = like_float(wide_float(x) * (1 / (1 - p) if p < 1 else 0), x)
    return where(is_training(x.graph), where(is_kept, scaled, 0), x)


def check_probability(number: Any, what: str) -> None:
    if not isinstance(number, int | float) or not 0 <= number <= 1:
        raise Error(f"{what} must be a number from 0 to 1, not {number!r}")
