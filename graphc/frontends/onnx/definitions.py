"""What the ONNX standard says of an op: its schema, and perhaps a body made of other ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TypeProto,
    defs,
    helper,
)

from graphc.errors import Error
from graphc.frontends.onnx import tensors
from graphc.ops.core import Value


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in owner.opset_import}


def graphs_in(graph: GraphProto) -> list[GraphProto]:
    """List a graph and its subgraphs, at any depth."""
    found = [graph]
    for node in (node for each in found for node in each.node):
        found += (each.g for each in node.attribute if each.HasField("g"))
    return found


def full_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if _domain(node.domain) else node.op_type


def label(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def schema_of(node: NodeProto, opsets: Mapping[str, int]) -> Any:
    domain = _domain(node.domain)
    try:
        return defs.get_schema(node.op_type, opsets.get(domain, 0), domain)
    except (defs.SchemaError, TypeError):  # protobuf gives a corrupt name as bytes
        return None


def is_function(node: NodeProto, opsets: Mapping[str, int]) -> bool:
    schema = schema_of(node, opsets)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def function_of(node: NodeProto, opsets: Mapping[str, int], inputs: Sequence[Any]) -> FunctionProto:
    """Return the standard's function body for a node, given its attributes and input types."""
    if not is_function(node, opsets):
        raise Error(f"graphc does not support the op {full_name(node)}")
    schema, opset = schema_of(node, opsets), opsets[_domain(node.domain)]
    versions = schema.all_function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        body = schema.get_function_with_opset_version(version)
    else:
        types = [_type_of(each).SerializeToString() for each in inputs]
        expand = schema.get_context_dependent_function_with_opset_version
        body = expand(version, node.SerializeToString(), types)
    function = FunctionProto.FromString(body)
    if not function.node:
        raise Error(f"the standard's body for {node.op_type} does not cover these arguments")
    defaults: list[AttributeProto] = [each.default_value for each in schema.attributes.values()]
    function.attribute_proto.extend(each for each in defaults if each.type)
    return function


def type_clash(
    node: NodeProto, opsets: Mapping[str, int], inputs: Sequence[Any], outputs: Sequence[Any]
) -> str | None:
    """Describe two of a node's tensors that differ in type where the standard requires one."""
    if (schema := schema_of(node, opsets)) is None:
        return None
    first: dict[str, tuple[str, Value]] = {}
    sides = (schema.inputs, node.input, inputs), (schema.outputs, node.output, outputs)
    for formals, names, values in sides:
        for position, (name, x) in enumerate(zip(names, values, strict=False)):
            formal = formals[min(position, len(formals) - 1)]
            is_variable = formal.is_homogeneous and not formal.type_str.startswith("tensor(")
            if name and isinstance(x, Value) and is_variable:
                other, y = first.setdefault(formal.type_str, (name, x))
                if x.dtype != y.dtype:
                    return f"{other!r} is {y.dtype} and {name!r} is {x.dtype}"
    return None


def _type_of(x: Any) -> TypeProto:
    if isinstance(x, list):
        return helper.make_sequence_type_proto(_type_of(x[0] if x else None))
    if not isinstance(x, Value):
        return TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    return helper.make_tensor_type_proto(tensors.code_of(x.dtype), shape)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
