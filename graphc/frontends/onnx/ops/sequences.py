"""Sequences and optionals. They exist only while a model is translated, as lists and as None."""

from __future__ import annotations

from typing import Any

from graphc.errors import Error
from graphc.frontends.onnx.folding import extents, number, sizes
from graphc.frontends.onnx.ops.shapes import cut
from graphc.frontends.onnx.table import TRANSLATIONS, OnnxNode, translates
from graphc.ir import dtypes
from graphc.ir.types import as_axis
from graphc.ops import slicing
from graphc.ops.core import Value

TRANSLATIONS.update(
    Optional=lambda content=None, type=None: content,
    OptionalHasElement=lambda content=None, *, node: node.graph.constant(content is not None),
    SequenceAt=lambda items, position: items[_index(position, len(items))],
    SequenceConstruct=lambda *items: list(items),
    SequenceEmpty=lambda dtype=None: [],
)


def _index(position: Value | None, length: int, past_end: bool = False) -> int:
    last = length - 1 + past_end
    index: int = last if position is None else number(position)
    if not -length <= index <= last:
        raise Error(f"position {index} is outside a sequence of {length}")
    return index + length if index < 0 else index


@translates("OptionalGetElement")
def content_of(content: Any) -> Any:
    if content is None:
        raise Error("the optional is empty")
    return content


@translates("SequenceLength")
def length_of(items: list[Value], *, node: OnnxNode) -> Value:
    return node.graph.constant(len(items), dtypes.INT64)


@translates("SequenceInsert")
def insert(items: list[Value], item: Value, position: Value | None = None) -> list[Value]:
    index = _index(position, len(items), past_end=True)
    return [*items[:index], item, *items[index:]]


@translates("SequenceErase")
def erase(items: list[Value], position: Value | None = None) -> list[Value]:
    index = _index(position, len(items))
    return items[:index] + items[index + 1 :]


@translates("SplitToSequence")
def split(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Value]:
    if split is not None and split.ndim:
        return cut(x, sizes(split), axis)
    (extent,) = extents([x.shape[as_axis(axis, x.ndim)]])
    if split is None and not keepdims:
        return list(slicing.unstack(x, axis))
    each = 1 if split is None else number(split)
    return cut(x, [min(each, extent - start) for start in range(0, extent, each)], axis)


@translates("ConcatFromSequence")
def concat(items: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    return (slicing.stack if new_axis else slicing.concat)(items, axis)
