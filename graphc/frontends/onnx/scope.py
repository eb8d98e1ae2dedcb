"""Translating the nodes of a graph, a subgraph or a function's body, in order."""

from __future__ import annotations

import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from graphc.errors import Error
from graphc.frontends.onnx import definitions, modes, tensors
from graphc.frontends.onnx.folding import NotKnown
from graphc.frontends.onnx.ops import TRANSLATIONS
from graphc.frontends.onnx.source import Source, initializers_of
from graphc.frontends.onnx.table import OnnxNode
from graphc.ir.site import Site
from graphc.ops.core import Builder
from graphc.ops.operation import values_in

_signature = functools.cache(inspect.signature)


@dataclass(frozen=True)
class OnnxScope:
    """The names in an ONNX graph or function: values, lists (sequences) or None (optionals)."""

    source: Source
    graph: Builder
    opsets: Mapping[str, int]
    names: ChainMap[str, Any] = field(default_factory=ChainMap)
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # a function's
    is_standard: bool = False  # whether it is the standard's body for an op, and not the file's

    def run(self, nodes: Iterable[NodeProto], outputs: Iterable[str]) -> list[Any]:
        """Translate nodes and return `outputs`. One `NotKnown` collects all that is missing."""
        wanted: NotKnown | None = None
        for node in nodes:
            # What a function or a subgraph builds belongs to the node that the user can see.
            site = self.graph.site or self.site(node.op_type, definitions.label(node))
            operands = values_in(self.names.get(name) for name in node.input)
            try:
                with self.graph.building(site, operands):
                    self._add(self._with_arguments(node))
            except NotKnown as unknown:
                unknown.site = unknown.site or site
                (wanted := wanted or unknown).merge(unknown)
                self.names.update(dict.fromkeys(filter(None, node.output), wanted))
            except Error:
                if wanted is None:
                    raise
                break
        if wanted is not None:
            raise wanted
        return list(map(self._named, outputs))

    def site(self, operation: str, name: str) -> Site:
        return Site(operation, str(self.source.path or "the ONNX model"), name)

    def _named(self, name: str) -> Any:
        if name and name not in self.names:
            raise Error(f"no input, initializer or earlier node is named {name!r}")
        if isinstance(found := self.names.get(name), NotKnown):
            raise found.with_traceback(None)
        return found if name else None

    def _add(self, node: NodeProto) -> None:
        inputs = list(map(self._named, node.input))
        function = self.source.own_function(node)
        try:
            results: Any = NotImplemented
            if function is None and (translation := TRANSLATIONS.get(definitions.full_name(node))):
                results = self._translate(translation, node, inputs)
            if results is NotImplemented:
                body = function or definitions.function_of(node, self.opsets, inputs)
                results = self._call(body, node, inputs, is_standard=function is None)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise Error(f"its arguments are not as the standard requires ({error})") from error
        results = results if isinstance(results, tuple) else (results,)
        if any(node.output[len(results) :]):
            raise Error(f"it names {len(node.output)} outputs, and has {len(results)}")
        self.names.update(each for each in zip(node.output, results, strict=False) if each[0])
        if function is None and not self.is_standard:
            self._remark_on(node, inputs, results)

    def _remark_on(self, node: NodeProto, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        if clash := definitions.type_clash(node, self.opsets, inputs, results):
            self.source.warn_of_types(self.site(node.op_type, definitions.label(node)), clash)
        if modes.has_folded_norm(node):
            self.graph.cautions.add(modes.FOLDED_NORM, results[0].node)

    def _translate(
        self, translation: Callable[..., Any], node: NodeProto, inputs: list[Any]
    ) -> Any:
        options = {each.name: self._attribute(each) for each in node.attribute}
        if "node" in _signature(translation).parameters:
            options["node"] = OnnxNode(self.graph, self.opsets[""], tuple(node.output))
        return translation(*inputs, **options)

    def _attribute(self, attribute: AttributeProto) -> Any:
        content = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.GRAPH:
                return functools.partial(self._run_subgraph, content)
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return tensors.as_array(content, self.source.path)
            case AttributeProto.STRING:
                return content.decode()
            case AttributeProto.STRINGS:
                return [each.decode() for each in content]
        return content

    def _run_subgraph(self, body: GraphProto, *inputs: Any) -> list[Any]:
        names = {
            name: self.graph.constant(tensors.as_array(tensor, self.source.path))
            for name, tensor in initializers_of(body).items()
        }
        names.update(zip((each.name for each in body.input), inputs, strict=True))
        inner = replace(self, names=self.names.new_child(names))
        return inner.run(body.node, (each.name for each in body.output))

    def _call(
        self, function: FunctionProto, node: NodeProto, inputs: Sequence[Any], is_standard: bool
    ) -> Any:
        names = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        arguments = {each.name: each for each in (*function.attribute_proto, *node.attribute)}
        opsets = {**self.opsets, **definitions.opsets_of(function)}
        inner = OnnxScope(self.source, self.graph, opsets, ChainMap(names), arguments, is_standard)
        wanted = (
            own if given else "" for own, given in zip(function.output, node.output, strict=False)
        )
        return tuple(inner.run(function.node, wanted))

    def _with_arguments(self, node: NodeProto) -> NodeProto:
        """Return the node with the caller's attributes in place of its references to them."""
        if not any(each.ref_attr_name for each in node.attribute):
            return node
        bound = NodeProto()
        bound.CopyFrom(node)
        del bound.attribute[:]
        for each in node.attribute:
            if given := self.arguments.get(each.ref_attr_name) if each.ref_attr_name else each:
                bound.attribute.append(given)
                bound.attribute[-1].name = each.name
        return bound
