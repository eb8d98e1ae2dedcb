"""Recognizing the exporters' masked assignment, whose `NonZero` has a shape that depends on data.

`x[mask] = values` becomes a `ScatterND` of as many values as the mask has true elements. Its result
has the shape of x, so one op of ours can stand for all its nodes.
"""

from __future__ import annotations

from onnx import GraphProto, ModelProto, NodeProto, helper

from graphc.frontends.onnx import definitions

MASKED_SCATTER = "graphc.MaskedScatter"


def with_masked_scatters(model: ModelProto) -> ModelProto:
    """Return the model, or if it has a `NonZero`, a copy in which each such pattern is one node."""
    if all(
        node.op_type != "NonZero"
        for graph in definitions.graphs_in(model.graph)
        for node in graph.node
    ):
        return model
    copy = ModelProto()
    copy.CopyFrom(model)
    for graph in definitions.graphs_in(copy.graph):
        makers = {name: node for node in graph.node for name in node.output}
        _drop_unused(graph, {name for node in graph.node for name in _recognized(node, makers)})
    return copy


def _recognized(scatter: NodeProto, makers: dict[str, NodeProto]) -> list[str]:
    """Rewrite the node if it ends the pattern, and return the names that it needed before."""
    passed = []

    def made_by(name: str, op_type: str) -> list[str]:
        if definitions.full_name(makers[name]) != op_type:
            raise KeyError(name)
        passed.append(name)
        return list(makers[name].input)

    reductions = [x.s for x in scatter.attribute if x.name == "reduction"]
    if definitions.full_name(scatter) != "ScatterND" or reductions not in ([], [b"none"]):
        return []
    try:
        x, indices, updates = scatter.input
        (mask,) = made_by(made_by(indices, "Transpose")[0], "NonZero")
        values, start, end, *_ = made_by(updates, "Slice")
        shape, axis = made_by(made_by(end, "Unsqueeze")[0], "Gather")
        if made_by(shape, "Shape") != [indices] or len(makers[updates].input) > 4:
            return []
    except (KeyError, ValueError):
        return []
    domain, op_type = MASKED_SCATTER.split(".")
    inputs, name = [x, mask, values, start, axis], scatter.name
    scatter.CopyFrom(helper.make_node(op_type, inputs, list(scatter.output), name, domain=domain))
    return passed


def _drop_unused(graph: GraphProto, names: set[str]) -> None:
    """Drop those of the nodes that make these names, which nothing else needs."""
    used = {each.name for each in graph.output}
    for number, node in reversed(list(enumerate(graph.node))):
        if names.intersection(node.output) and used.isdisjoint(node.output):
            del graph.node[number]
            continue
        used.update(node.input)
        for inner in (
            x
            for each in node.attribute
            if each.HasField("g")
            for x in definitions.graphs_in(each.g)
        ):
            used.update(name for each in inner.node for name in each.input)
