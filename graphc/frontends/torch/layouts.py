"""The memory layouts of a segment's inputs and results.

Results have PyTorch's strides, except for images that only our backward graph reads. Convolutions
compute with the channels last, so those are saved that way.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from torch import fx

from graphc.frontends.torch.interpreter import tensors_in
from graphc.frontends.torch.ops.strides import span
from graphc.frontends.torch.stages import is_view
from graphc.frontends.torch.table import name_of
from graphc.frontends.torch.tensors import inverse, memory_order, order_of, traced

_CHANNELS_LAST = "graphc_channels_last"
_SHAPES_KEPT = 1 << 12


class InputLayout(NamedTuple):
    """A layout that is not contiguous: dense in some `order`, or else with `strides`."""

    order: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()


@functools.lru_cache(_SHAPES_KEPT)
def layout_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> InputLayout | None:
    if 0 in shape:
        return None
    order = order_of(shape, strides)
    _, dense = geometry(tuple(shape[axis] for axis in order), order)
    if any(size != 1 and a != b for size, a, b in zip(shape, strides, dense, strict=True)):
        return InputLayout(strides=strides)
    return None if order == tuple(sorted(order)) else InputLayout(order=order)


def stored_shape(shape: tuple[Any, ...], layout: InputLayout | None) -> tuple[Any, ...]:
    """Return the shape of the row-major array that a tensor is a view of."""
    if layout is None:
        return shape
    return (
        (span(shape, layout.strides),) if layout.strides else tuple(shape[n] for n in layout.order)
    )


@functools.lru_cache(_SHAPES_KEPT)
def geometry(
    stored: tuple[int, ...], order: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shape and the strides of a tensor whose axes are stored in this order."""
    steps = [math.prod(max(size, 1) for size in stored[n + 1 :]) for n in range(len(stored))]
    return tuple(stored[n] for n in inverse(order)), tuple(steps[n] for n in inverse(order))


def result_order(node: fx.Node) -> tuple[int, ...]:
    """List a result's axes in the order in which they are stored."""
    tensor = traced(node)
    return (0, *range(2, tensor.ndim), 1) if node.meta.get(_CHANNELS_LAST) else memory_order(tensor)


def save_channels_last(forward: fx.Graph, backward: fx.Graph, returned: int) -> None:
    """Mark the images that `forward` saves. Its first `returned` outputs are the user's."""
    outputs = forward.output_node().args[0]
    readers = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for node in _images(forward).intersection(outputs[returned:]).difference(outputs[:returned]):
        is_seen = any(is_view(x) and _is_returned(x) for x in node.users)
        if not (is_seen or is_view(node) or _is_returned(readers[node.name])):
            node.meta[_CHANNELS_LAST] = True


def _is_returned(node: fx.Node) -> bool:
    return any(x.op == "output" or (is_view(x) and _is_returned(x)) for x in node.users)


def _images(graph: fx.Graph) -> set[fx.Node]:
    """Find the convolutions' inputs and results, and what is computed from those at their rank."""
    found = set[fx.Node]()
    for node in graph.nodes:
        ranks = {x.ndim for x in tensors_in(traced(node))}
        if name_of(node.target) == "convolution":
            found |= {node, node.args[0]}
        elif any(x in found and _rank(x) in ranks for x in node.all_input_nodes):
            found.add(node)
    return found


def _rank(node: fx.Node) -> int:
    return max(x.ndim for x in tensors_in(traced(node)))
