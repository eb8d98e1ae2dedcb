"""ONNX's standard backend interface, which its own tests and many tools can drive.

A device is "CPU", "CUDA" or "CUDA:1", as the standard has it, or any spec of ours.
"""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from graphc.errors import Error, unknown

try:
    from onnx import ModelProto, NodeProto, defs, helper
    from onnx.backend import base
except ImportError:
    raise Error("this needs `pip install '.[onnx]'`, run in graphc's folder") from None

from graphc.frontends.onnx import tensors
from graphc.frontends.onnx.declarations import to_graph
from graphc.frontends.onnx.folding import NotKnown
from graphc.frontends.onnx.source import Source
from graphc.ir.host import as_host_array, as_numbers
from graphc.model.compiling import compile
from graphc.model.program import Program
from graphc.runtime import registry

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_COMPILE_OPTIONS = frozenset(["parallel", "precision"])
_GRAPHS_KEPT = 8  # each has its own copy of the weights


class Prepared(base.BackendRep):
    """An ONNX model ready to run. If inputs decide its shapes, it compiles for each set of them."""

    def __init__(self, source: Source, on: Any, options: Mapping[str, Any]) -> None:
        self._source, self._on, self._options = source, on, options
        self._results = base.namedtupledict("Outputs", [x.name for x in source.model.graph.output])
        self._deciding: set[str] = set()  # the inputs whose content decides a shape
        self._needs_shapes = False
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._lock = threading.Lock()

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Run the model on `inputs`, in its order or by name, and return NumPy arrays."""
        arrays = self._arrays(inputs)
        with self._lock:
            try:
                return self._run(arrays, self._needs_shapes)
            except Error:
                if self._needs_shapes:
                    raise
            # Sizes may match that differ in name, or broadcast because they happen to be 1.
            results = self._run(arrays, needs_shapes=True)
            self._needs_shapes = True
            return results

    def _run(self, arrays: Mapping[str, np.ndarray], needs_shapes: bool) -> tuple[Any, ...]:
        while True:
            try:
                program = self._program(arrays, needs_shapes)
                break
            except NotKnown as wanted:
                if not wanted.inputs:
                    raise wanted.as_error() from None
                self._deciding.update(wanted.inputs)
        results = program({name: arrays[name] for name in program.graph.inputs})
        return self._results(*(each.numpy() for each in results))

    def _program(self, arrays: Mapping[str, np.ndarray], needs_shapes: bool) -> Program:
        constants = {
            name: array
            for name, array in sorted(arrays.items())
            if name in self._deciding or name not in self._source.inputs
        }
        shapes = {name: arrays[name].shape for name in self._source.inputs if needs_shapes}
        key = *shapes.values(), *((name, x.shape, x.tobytes()) for name, x in constants.items())
        if key not in self._programs:
            graph = to_graph(self._source, {}, constants, shapes)
            outputs = [graph[each.name] for each in self._source.model.graph.output]
            self._programs[key] = compile(outputs, on=self._on, **self._options)
            if len(self._programs) > _GRAPHS_KEPT:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        return self._programs[key]

    def _arrays(self, inputs: Any) -> dict[str, np.ndarray]:
        required = list(self._source.inputs)
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(required):
                raise Error(f"got {len(inputs)} inputs, and the model takes {required}")
            inputs = dict(zip(required, inputs, strict=True))
        if missing := [name for name in required if name not in inputs]:
            raise Error(f"the input {missing[0]!r} is missing")
        declared = {each.name: each.type.tensor_type for each in self._source.model.graph.input}
        arrays = {}
        for name, data in inputs.items():
            if name not in declared:
                raise unknown("input", name, declared)
            try:
                arrays[name] = _fitted(data, declared[name])
            except Error as error:
                raise Error(f"input {name!r}: {error}") from None
        return arrays


def prepare(
    model: ModelProto | str | os.PathLike[str], device: Any = "CPU", **options: Any
) -> Prepared:
    """Return an object whose `run(inputs)` runs an ONNX model on `device`.

    `precision` and `parallel` go to `graphc.compile`. Other backends' options are ignored.
    """
    ours = {key: value for key, value in options.items() if key in _COMPILE_OPTIONS}
    return Prepared(Source.of(model), registry.contexts(_spec(device)), ours)


def run_model(
    model: ModelProto | str | os.PathLike[str], inputs: Any, device: Any = "CPU", **options: Any
) -> tuple[Any, ...]:
    """Prepare an ONNX model and run it once. Return its outputs as NumPy arrays."""
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: NodeProto,
    inputs: Sequence[Any],
    device: Any = "CPU",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one ONNX node, given an array for each input that it names. Return its outputs."""
    names = [name for name in node.input if name]
    if len(inputs) != len(names):
        raise Error(f"got {len(inputs)} inputs, and the node takes {names}")
    arrays = dict(zip(names, map(as_numbers, inputs), strict=True))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid("", opset_version or defs.onnx_opset_version())
    graph = helper.make_graph([node], node.op_type, declared, outputs)
    return run_model(helper.make_model(graph, opset_imports=[opset]), arrays, device, **options)


def is_compatible(model: ModelProto, device: Any = "CPU", **options: Any) -> bool:
    """Return whether the device exists, and all of the model's ops and types are supported."""
    try:
        prepare(model, device, **options)
    except Error:
        return False
    return True


def supports_device(device: Any) -> bool:
    """Return whether this machine has the device, such as "CPU" or "CUDA:1"."""
    try:
        registry.contexts(_spec(device))
    except Error:
        return False
    return True


def _spec(device: Any) -> Any:
    if isinstance(device, str) and device.startswith(("CPU", "CUDA")):
        return device.lower().replace("cpu:0", "cpu")
    return device


def _fitted(data: Any, declared: Any) -> np.ndarray:
    array = as_host_array(data, tensors.as_dtype(declared.elem_type))
    sizes = [x.dim_value if x.HasField("dim_value") else -1 for x in declared.shape.dim]
    fits = len(sizes) == array.ndim and all(
        size < 0 or size == extent for size, extent in zip(sizes, array.shape, strict=True)
    )
    if declared.HasField("shape") and not fits:
        shape = ", ".join("?" if size < 0 else str(size) for size in sizes)
        raise Error(f"got shape {array.shape}, and the model declares ({shape})")
    return array
