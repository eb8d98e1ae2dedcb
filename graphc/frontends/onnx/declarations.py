"""Building a graph from an ONNX model: its inputs, params and outputs, around its nodes."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from graphc.errors import Error, unknown
from graphc.frontends.onnx import definitions, folding, tensors
from graphc.frontends.onnx.folding import NotKnown
from graphc.frontends.onnx.scope import OnnxScope
from graphc.frontends.onnx.source import Source, initializers_of
from graphc.ir import dtypes
from graphc.ir.dims import loosened
from graphc.ir.host import as_host_array
from graphc.model.graph import Graph
from graphc.ops.core import Value
from graphc.passes.specialize import BATCH


def load_onnx(
    path: str | os.PathLike[str], sizes: Mapping[str, int | str], constants: Mapping[str, Any]
) -> Graph:
    try:
        return to_graph(Source.of(path), sizes, constants)
    except NotKnown as missing:
        raise missing.as_error() from None


def to_graph(
    source: Source,
    sizes: Mapping[str, int | str],
    constants: Mapping[str, Any],
    shapes: Mapping[str, Sequence[int | str]] | None = None,
) -> Graph:
    """Translate an ONNX model to a graph. `shapes`, if given, replace the inputs' declared ones."""
    declared = {name: declared_shape(source, name) for name in source.inputs}
    names = {size for shape in declared.values() for size in shape or () if isinstance(size, str)}
    inputs = [each.name for each in source.model.graph.input]
    for what, given, known in (("size", sizes, sorted(names)), ("input", constants, inputs)):
        if stray := next((name for name in given if name not in known), None):
            raise unknown(what, stray, known)
    wanted = shapes or {
        name: [sizes.get(size, size) for size in shape]
        for name, shape in declared.items()
        if shape is not None
    }

    def translated(loose: Collection[str]) -> Graph:
        graph = _translate(source, wanted, constants, (), loose)
        # Which floats decide a shape, and so are no weights, shows only once that is done.
        settings = folding.params_read(graph)
        return _translate(source, wanted, constants, settings, loose) if settings else graph

    named = {size for shape in wanted.values() for size in shape if isinstance(size, str)}
    written = {_identifier(x.dim_param) for each in source.inputs.values() for x in each.shape.dim}
    return _with_fewest_loose(translated, named, named - written - set(sizes.values()))


def _with_fewest_loose(
    translated: Callable[[Collection[str]], Graph], names: set[str], unnamed: set[str]
) -> Graph:
    """Translate, letting as few of the file's unnamed sizes as possible be matched at call time."""
    failures: list[Error | NotKnown] = []
    for loose in dict.fromkeys(map(frozenset, ((), unnamed - {BATCH}, unnamed))):
        try:
            return translated(loose)
        except (Error, NotKnown) as failure:
            failures.append(failure)
    if isinstance(failures[-1], NotKnown):
        raise failures[-1]
    words = re.findall(r"\w+", str(failures[-1]).partition("): ")[2])
    if clashing := list(dict.fromkeys(word for word in words if word in names - unnamed)):
        with suppress(Error, NotKnown):
            translated(names)
            like = repr(clashing[1]) if clashing[1:] else "..."
            remedy = f"load the model with sizes={{{clashing[0]!r}: {like}}}"
            failures[-1] = Error(f"{failures[-1]}\nIf these sizes are always equal, {remedy}")
    raise failures[-1]


def declared_shape(source: Source, name: str) -> list[Any] | None:
    """Return an input's shape as numbers and names, or None if not even its rank is declared."""
    if not source.inputs[name].HasField("shape"):
        return None
    shape: list[int | str] = []
    for axis, size in enumerate(source.inputs[name].shape.dim):
        if size.HasField("dim_value") and size.dim_value >= 0:
            shape.append(size.dim_value)
        elif re.search(r"[^\W\d]", text := str(size.dim_param)):
            shape.append(_identifier(text))
        else:
            shape.append(_identifier(f"{name}_{axis}") if axis else BATCH)
    return shape


def _identifier(text: str) -> str:
    return re.sub(r"\W+|^(?=\d)", "_", text)


def _translate(
    source: Source,
    shapes: Mapping[str, Sequence[int | str]],
    constants: Mapping[str, Any],
    settings: Collection[str],
    loose: Collection[str],
) -> Graph:
    graph, proto = Graph(), source.model.graph
    scope = OnnxScope(source, graph, definitions.opsets_of(source.model))
    for name, type_ in source.inputs.items():
        with graph.building(scope.site("input", name)):
            dtype = tensors.as_dtype(type_.elem_type)
            if name in constants:
                scope.names[name] = graph.constant(constants[name], dtype)
            elif name in shapes:
                x = graph.input(name, shapes[name], dtype)
                scope.names[name] = x.reshape([loosened(n) if n in loose else n for n in x.shape])
            else:
                raise Error("it declares no shape; graphc.onnx_backend can run such a model")
    for name, tensor in initializers_of(proto).items():
        with graph.building(scope.site("initializer", name)):
            array = tensors.as_array(tensor, source.path)
            if name in constants:
                scope.names[name] = graph.constant(as_host_array(constants[name], array.dtype))
            elif _is_weight(array) and name not in settings:
                scope.names[name] = graph.param(name, array)
            else:
                scope.names[name] = graph.constant(array)
    scope.run(proto.node, ())
    graph.names |= {name: x for name, x in scope.names.items() if isinstance(x, Value)}
    graph.names |= graph.inputs
    for output in proto.output:
        if output.name not in graph.names:
            raise scope.site("output", output.name).error("no node makes a tensor of this name")
        graph.outputs[output.name] = graph[output.name]
    return graph


def _is_weight(array: np.ndarray) -> bool:
    """Whether an initializer is a param, and not a literal such as an epsilon or an empty `roi`."""
    return array.dtype in dtypes.FLOATS and array.ndim > 0 and array.size > 0
