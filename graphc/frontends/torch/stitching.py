"""The graph that PyTorch runs: our segments as single calls, and its own nodes between them."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from graphc.frontends.torch.segment import Options, Segment
from graphc.frontends.torch.stages import Place, Stages, is_number
from graphc.frontends.torch.symbols import SYMBOLIC
from graphc.frontends.torch.tensors import traced

_aten = torch.ops.aten


class Stitched:
    """Builds `module`, which computes what a partitioned one does."""

    def __init__(self, original: fx.GraphModule, stages: Stages, options: Options) -> None:
        self._stages, self._options = stages, options
        self._graph, self._copies = fx.Graph(), dict[fx.Node, Any]()
        self.segments: list[Segment] = []
        places, groups = stages.places, defaultdict[Place, list[fx.Node]](list)
        self._crossing = {
            x: None
            for node in places
            for x in stages.stored_inputs(node)
            if places[x] != places[node]
        }
        for node, place in places.items():
            groups[place].append(node)
        for place in sorted(groups, key=lambda place: place.stage):
            if place.device is not None:
                self._call_segment(groups[place], place.device)
                continue
            for node in groups[place]:
                self._copy(node)
        _join_mutations(self._graph, {self._copies[x] for x in self._crossing if places[x].device})
        self.module = fx.GraphModule(original, self._graph)

    def _copy(self, node: fx.Node) -> Any:
        if node not in self._copies:
            if node not in self._stages.places and is_number(node):
                self._copies[node] = self._number(traced(node))
            else:
                self._copies[node] = self._graph.node_copy(node, self._copy)
        return self._copies[node]

    def _number(self, number: Any) -> Any:
        """Compute a number from the inputs, so that no tensor is stored just to be measured."""
        if not isinstance(number, SYMBOLIC):
            return number
        expression, tracer = number.node.expr, fx.proxy.GraphAppendingTracer(self._graph)
        known = {x: fx.Proxy(self._symbol(x), tracer) for x in expression.free_symbols}
        result = sympy_interp(PythonReferenceAnalysis, known, expression)
        return result.node if isinstance(result, fx.Proxy) else result

    def _symbol(self, symbol: Any) -> fx.Node:
        node, axis = self._stages.sources[symbol]
        given = self._copy(node)
        return given if axis is None else self._graph.call_method("size", (given, axis))

    def _call_segment(self, members: list[fx.Node], device: torch.device) -> None:
        stages = self._stages
        if not (outputs := [node for node in members if node in self._crossing]):
            return
        read = dict.fromkeys(x for node in members for x in stages.stored_inputs(node))
        inputs = [x for x in read if stages.places[x] != stages.places[members[0]]]
        segment = Segment(members, inputs, outputs, stages.sources, device, self._options)
        arguments = list(map(self._copy, inputs)), list(map(self._symbol, stages.sources))
        results = self._graph.call_function(segment.run, arguments, name="graphc_program")
        for number, node in enumerate(outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, number))
        self.segments.append(segment)


def _join_mutations(graph: fx.Graph, results: set[fx.Node]) -> None:
    """Write our `results` to the mutated inputs with one call, and so with few launches."""
    copies = graph.find_nodes(op="call_function", target=_aten.copy_.default)
    inputs = set(graph.find_nodes(op="placeholder"))
    by_type = defaultdict(list)
    for node in copies:
        to, new = node.args[:2]
        if not node.users and to in inputs and new in results:
            by_type[traced(to).dtype, traced(to).device].append(node)
    for nodes in by_type.values():
        with graph.inserting_before(nodes[-1]):
            graph.call_function(
                torch._foreach_copy_, tuple([x.args[n] for x in nodes] for n in (0, 1))
            )
        for node in nodes:
            graph.erase_node(node)
