"""The names and the params of layers."""

from __future__ import annotations

from typing import Any

from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.types import Shape, TensorType
from graphc.ops.core import Value


def layer_name(x: Value, kind: str, name: str | None) -> str:
    name = x.graph.next_name(kind) if name is None else name
    if (site := x.graph.site) is not None and site.name is None:
        site.name = name
    return name


def layer_param(
    x: Value, name: str, shape: Shape, init: Any, trainable: bool = True, dtype: DType | None = None
) -> Value:
    """Make a layer's param, by default in x's type, or find that of a layer of the same name."""
    dtype = dtypes.floating(x.dtype) if dtype is None else dtype
    if name in x.graph.states or name in x.graph.quantized:
        return x.graph.state(name, TensorType(shape, dtype), init)
    return x.graph.param(name, shape=shape, init=init, dtype=dtype, trainable=trainable)
