"""Reading an ONNX model, upgrading its opset, and checking that graphc supports all of it."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, defs, version_converter
from onnx.shape_inference import InferenceError

from graphc.errors import Error
from graphc.frontends.onnx import definitions, tensors
from graphc.frontends.onnx.masked import with_masked_scatters
from graphc.frontends.onnx.ops import TRANSLATIONS
from graphc.ir.site import Site, warn

OLDEST_OPSET = 11
_DEEPEST = 64  # subgraphs and functions within each other, which are translated by recursion


@dataclass(frozen=True)
class Source:
    model: ModelProto
    path: Path | None
    _clashes: list[Site] = field(default_factory=list)

    @staticmethod
    def of(model: ModelProto | str | os.PathLike[str]) -> Source:
        path = None if isinstance(model, ModelProto) else Path(model)
        try:
            model = _upgraded(model if isinstance(model, ModelProto) else _read(model))
            source = Source(with_masked_scatters(model), path)
            source._check_support()
        except Error as error:
            raise Error(f"{path or 'the ONNX model'}: {error}") from None
        return source

    @cached_property
    def _functions(self) -> dict[tuple[str, str, str], FunctionProto]:
        return {(each.domain, each.name, each.overload): each for each in self.model.functions}

    def own_function(self, node: NodeProto) -> FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    @cached_property
    def inputs(self) -> dict[str, onnx.TypeProto.Tensor]:
        """The types of the model's inputs, without those that have a default value."""
        defaults = initializers_of(self.model.graph)
        return {
            x.name: x.type.tensor_type for x in self.model.graph.input if x.name not in defaults
        }

    def warn_of_types(self, site: Site, clash: str) -> None:
        """Warn of a type clash, if it is the first: the others mostly follow from that one."""
        if not self._clashes:
            self._clashes.append(site)
            warn(
                f"{site}: {clash}, where the standard requires one type. graphc promotes them, so"
                " what follows may run in a wider type, and slower. Add a Cast here, or export the"
                " model again with its masks and constants in one type"
            )

    def _check_support(self) -> None:
        users: dict[str, list[str]] = defaultdict(list)
        graph, opsets = self.model.graph, definitions.opsets_of(self.model)
        for lacking, user in self._lacking_in_graph(graph, opsets, ()):
            users[lacking].append(user)
        for each in (*graph.input, *graph.output):
            if (kind := each.type.WhichOneof("value")) not in (None, "tensor_type"):
                users[f"{kind.removesuffix('_type')} inputs and outputs"].append(each.name)
        if users:
            lines = (
                f"  {lacking}, at {first!r}" + (f" and {len(rest)} more" if rest else "")
                for lacking, (first, *rest) in sorted(users.items())
            )
            raise Error("\n".join(["graphc does not support", *lines]))

    def _lacking_in_graph(
        self, graph: GraphProto, opsets: Mapping[str, int], callers: tuple[str, ...]
    ) -> Iterator[tuple[str, str]]:
        """Yield each op or type that is not supported, with the name of what uses it."""
        codes = {x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)}
        for name, code in (codes | {x.name: x.data_type for x in graph.initializer}).items():
            yield from _lacking_type(code, name)
        yield from self._lacking_in(graph.node, opsets, callers)

    def _lacking_in(
        self, nodes: Iterable[NodeProto], opsets: Mapping[str, int], callers: tuple[str, ...]
    ) -> Iterator[tuple[str, str]]:
        if len(callers) > _DEEPEST:
            raise Error(f"its subgraphs and functions are nested over {_DEEPEST} deep")
        for node in nodes:
            name, user = definitions.full_name(node), definitions.label(node)
            for attribute in node.attribute:
                is_target = (name, attribute.name) == ("Cast", "to")
                yield from _lacking_type(attribute.i if is_target else attribute.t.data_type, user)
                if attribute.HasField("g"):
                    yield from self._lacking_in_graph(attribute.g, opsets, (*callers, ""))
            if (function := self.own_function(node)) is not None:
                if (call := f"{name}:{node.overload}") in callers:
                    raise Error(f"the function {name} calls itself")
                inner = {**opsets, **definitions.opsets_of(function)}
                yield from self._lacking_in(function.node, inner, (*callers, call))
            elif name not in TRANSLATIONS and not definitions.is_function(node, opsets):
                yield f"the op {name}", user


def initializers_of(graph: GraphProto) -> dict[str, Any]:
    sparse = {each.values.name: each for each in graph.sparse_initializer}
    return {**{each.name: each for each in graph.initializer}, **sparse}


def _lacking_type(code: int, user: str) -> Iterator[tuple[str, str]]:
    if code and code not in tensors.DTYPES:
        yield f"the type {tensors.type_name(code)}", user


def _read(path: str | os.PathLike[str]) -> ModelProto:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise Error(error.strerror) from None
    if content.startswith(b"version https://git-lfs"):
        raise Error("this is a Git LFS pointer to the model: run `git lfs pull`")
    try:
        return onnx.load_model_from_string(content)
    except DecodeError:
        raise Error("this is not an ONNX model, or it is cut short") from None


def _upgraded(model: ModelProto) -> ModelProto:
    if not model.graph.output or not model.opset_import:
        raise Error("this is not a whole ONNX model: it lacks outputs or an opset")
    opset, newest = definitions.opsets_of(model).get("", OLDEST_OPSET), defs.onnx_opset_version()
    if opset > newest:
        raise Error(f"it has opset {opset}, and the installed onnx package ends at {newest}")
    if opset >= OLDEST_OPSET or all(_is_unchanged(node, opset) for node in model.graph.node):
        return model
    problem = f"it has opset {opset}, and onnx cannot convert it to {OLDEST_OPSET}"
    try:
        converted = version_converter.convert_version(model, OLDEST_OPSET)
    except (RuntimeError, version_converter.ConvertError, InferenceError) as error:
        raise Error(f"{problem}: {error}") from None
    if converted.graph.input != model.graph.input:
        raise Error(f"{problem} without changing its inputs")
    _restore_resizes(converted.graph)
    return converted


def _restore_resizes(graph: GraphProto) -> None:
    """Turn converted `Resize` nodes into `Upsample`, which keeps the old opsets' coordinates."""
    for node in (node for each in definitions.graphs_in(graph) for node in each.node):
        if definitions.full_name(node) == "Resize":
            node.op_type, modes = "Upsample", [x for x in node.attribute if x.name == "mode"]
            del node.input[1], node.attribute[:]
            node.attribute.extend(modes)


def _is_unchanged(node: NodeProto, opset: int) -> bool:
    schema = definitions.schema_of(node, {"": OLDEST_OPSET})
    return schema is None or schema.since_version <= opset
