"""The layouts of a segment's results.

They are PyTorch's, except for images that only our backward graph reads. Convolutions compute with
the channels last, so those are saved that way.
"""

from __future__ import annotations

from torch import fx

from graphc.frontends.torch.interpreter import tensors_in
from graphc.frontends.torch.stages import is_view
from graphc.frontends.torch.table import name_of
from graphc.frontends.torch.tensors import memory_order, traced

_CHANNELS_LAST = "graphc_channels_last"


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
