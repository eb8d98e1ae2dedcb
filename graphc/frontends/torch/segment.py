"""A run of ATen nodes on one device, as a program that takes and gives PyTorch's tensors."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch import fx

from graphc.frontends.torch.borrowing import CudaLender, HostLender
from graphc.frontends.torch.interpreter import Interpreter
from graphc.frontends.torch.layouts import result_order
from graphc.frontends.torch.ops.strides import span, strided
from graphc.frontends.torch.stages import SymbolSource, declare, is_number
from graphc.frontends.torch.table import Door
from graphc.frontends.torch.tensors import as_dtype, inverse, order_of, to_numpy, traced
from graphc.ir.dtypes import DType
from graphc.ir.types import Shape
from graphc.model.compiling import compile
from graphc.model.graph import Graph
from graphc.model.program import Program
from graphc.ops.core import Value
from graphc.ops.movement import permute_dims
from graphc.ops.random import STREAM, keyed_uniform
from graphc.runtime import registry
from graphc.runtime.cuda.context import CudaContext

_SEED = "seed"


@dataclass(frozen=True)
class Options:
    """`torch.compile`'s options, and PyTorch's settings as they were when it traced."""

    fallback: bool = True
    on: Any = "cpu"  # the context for CPU tensors
    matmul_precision: str = "float32"
    convolution_precision: str = "float32"


class _Layout(NamedTuple):
    """How a tensor that is not contiguous lies: densely in some `order`, or else at `strides`."""

    order: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None


class Segment:
    """It is compiled at its first call, and again if its inputs come in other layouts."""

    def __init__(
        self,
        members: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        sources: dict[sympy.Symbol, SymbolSource],
        device: torch.device,
        options: Options,
    ) -> None:
        self._members, self._inputs, self._outputs = members, inputs, outputs
        self._sources, self._device, self._options = sources, device, options
        self._symbols = [(str(symbol), source.is_size) for symbol, source in sources.items()]
        self._results = [(traced(x).dtype, result_order(x)) for x in outputs]
        self._programs: dict[tuple[_Layout | None, ...], tuple[Program, frozenset[str]]] = {}
        self._lock = threading.Lock()
        context = registry.one_context(str(device) if device.type == "cuda" else options.on)
        self._lender = (
            CudaLender(context, device) if isinstance(context, CudaContext) else HostLender(context)
        )

    def run(self, tensors: list[torch.Tensor], numbers: list[float]) -> list[torch.Tensor]:
        layouts = tuple(
            [None if x.is_contiguous() else _layout(x.shape, x.stride()) for x in tensors]
        )
        if self._sources and any(x and x.strides for x in layouts):  # strides cannot be dynamic
            pairs = zip(tensors, layouts, strict=True)
            return self.run([x.contiguous() if y and y.strides else x for x, y in pairs], numbers)
        with self._lock:
            if layouts not in self._programs:
                program = self._compiled(layouts)
                self._programs[layouts] = program, frozenset(program.input_names)
            program, needed = self._programs[layouts]
            inputs = {
                node.name: self._borrowed(tensor, layout)
                for node, tensor, layout in zip(self._inputs, tensors, layouts, strict=True)
                if node.name in needed
            }
            for (name, is_size), number in zip(self._symbols, numbers, strict=True):
                inputs[name] = np.empty((int(number), 0), bool) if is_size else number
            if _SEED in needed:
                seed = torch.empty(STREAM.shape, dtype=torch.int64, device=self._device).random_()
                inputs[_SEED] = self._borrowed(seed, None)
            with self._lender.in_turn():
                return [
                    self._lender.tensor(result, dtype, *_geometry(result.shape, order))
                    for result, (dtype, order) in zip(program(inputs), self._results, strict=True)
                ]

    def _borrowed(self, tensor: torch.Tensor, layout: _Layout | None) -> Any:
        if tensor.is_cpu and self._device.type != "cpu":
            return to_numpy(tensor)
        shape, count = tuple(tensor.shape), tensor.numel()
        if layout and layout.strides:
            shape = (count := span(shape, layout.strides),)
        elif layout and layout.order:
            shape = tuple([shape[axis] for axis in layout.order])
        return self._lender.borrowed(tensor, shape, count)

    def _compiled(self, layouts: Sequence[_Layout | None]) -> Program:
        graph, turns, options = Graph(), itertools.count(), self._options
        seed, is_cuda = graph.input(_SEED, STREAM.shape, STREAM.dtype), self._device.type == "cuda"

        def draw(shape: Shape, dtype: DType) -> Value:
            return keyed_uniform(seed, next(turns), shape, dtype)

        door = Door(draw, False, options.convolution_precision if is_cuda else None)
        interpreter = Interpreter(graph, declare(graph, self._sources), door)
        for node, layout in zip(self._inputs, layouts, strict=True):
            interpreter.values[node] = _input(interpreter, node, layout)

        def build(node: fx.Node) -> None:
            for x in node.all_input_nodes:
                if x not in interpreter.values and not is_number(x):
                    build(x)  # a view
            interpreter.build(node)

        for node in self._members:
            build(node)
        outputs = [
            permute_dims(interpreter.values[node], order)
            for node, (_, order) in zip(self._outputs, self._results, strict=True)
        ]
        precision = options.matmul_precision if is_cuda else None
        program = compile(
            outputs,
            on=self._lender.context,
            precision=precision,
            dynamic=bool(self._sources) or None,
        )
        program.use_memory(self._lender)
        return program


@functools.lru_cache(1 << 12)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> _Layout:
    order = order_of(shape, strides)
    _, dense = _geometry(tuple(shape[axis] for axis in order), order)
    is_dense = all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))
    return _Layout(order=order) if is_dense else _Layout(strides=strides)


@functools.lru_cache(1 << 12)
def _geometry(stored: tuple[int, ...], order: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Return the shape and the strides of a tensor whose axes are stored in this order."""
    steps = [math.prod(max(size, 1) for size in stored[n + 1 :]) for n in range(len(stored))]
    return [stored[n] for n in inverse(order)], [steps[n] for n in inverse(order)]


def _input(interpreter: Interpreter, node: fx.Node, layout: _Layout | None) -> Value:
    """Declare a tensor as it lies in memory, and return it with its own axes."""
    graph, dtype = interpreter.graph, as_dtype(traced(node).dtype)
    shape: Any = interpreter.symbols.shape(traced(node))
    if layout and layout.strides:
        return strided(
            graph.input(node.name, span(shape, layout.strides), dtype), shape, layout.strides
        )
    order = layout.order if layout and layout.order else range(len(shape))
    return permute_dims(graph.input(node.name, [shape[n] for n in order], dtype), inverse(order))
