"""A run of ATen nodes on one device, as a program that takes and gives PyTorch's tensors."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch import fx

from graphc.frontends.torch.borrowing import Allocation, CudaLender, HostLender, Lender
from graphc.frontends.torch.interpreter import Interpreter
from graphc.frontends.torch.layouts import (
    InputLayout,
    geometry,
    layout_of,
    result_order,
    stored_shape,
)
from graphc.frontends.torch.ops.strides import strided
from graphc.frontends.torch.stages import SymbolSource, declare, is_number
from graphc.frontends.torch.table import TranslationOptions
from graphc.frontends.torch.tensors import as_dtype, inverse, to_numpy, traced
from graphc.ir.dtypes import DType
from graphc.ir.types import Shape
from graphc.model.compiling import compile
from graphc.model.graph import Graph
from graphc.model.program import Program
from graphc.ops.core import Value
from graphc.ops.movement import permute_dims
from graphc.ops.random import STREAM, keyed_uniform
from graphc.runtime import registry
from graphc.runtime.context import Buffer
from graphc.runtime.cuda.context import CudaContext

_SEED = "seed"


@dataclass(frozen=True)
class Options:
    """`torch.compile`'s options, and PyTorch's settings as they were when it traced."""

    fallback: bool = True
    on: Any = "cpu"  # the context for CPU tensors
    matmul_precision: str = "float32"
    convolution_precision: str = "float32"


class _PreparedCall(NamedTuple):
    """All of a call but its addresses. It serves again while the strides and the numbers stay."""

    strides: list[tuple[int, ...]]
    numbers: list[float]
    program: Program
    compacted: list[int]  # these lists refer to the tensors by their numbers
    inputs: dict[str, Any]
    lent: list[tuple[Buffer, int]]
    on_host: list[tuple[str, int]]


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
        self._results = [(traced(x).dtype, result_order(x)) for x in outputs]
        self._programs: dict[tuple[InputLayout | None, ...], Program] = {}
        self._last: _PreparedCall | None = None
        self._lock = threading.Lock()
        context = registry.one_context(str(device) if device.type == "cuda" else options.on)
        lender: Any = CudaLender if isinstance(context, CudaContext) else HostLender
        self._lender: Lender = lender(context, device)

    def prepare(self) -> None:
        """Start to compile for the layouts that were traced, ahead of the first call."""
        if self._lender.context.runs_cuda and not self._sources:
            layouts = tuple(layout_of(x.shape, x.stride()) for x in map(traced, self._inputs))
            self._programs[layouts] = self._compiled(layouts)
            self._programs[layouts].prepare()

    def run(self, tensors: list[torch.Tensor], numbers: list[float]) -> list[torch.Tensor]:
        strides, lender = [x.stride() for x in tensors], self._lender
        with self._lock:
            if (call := self._last) is None or (call.strides, call.numbers) != (strides, numbers):
                call = self._last = self._prepared(tensors, numbers)
            for number in call.compacted:
                tensors[number] = tensors[number].contiguous()
            for name, number in call.on_host:
                call.inputs[name] = to_numpy(tensors[number])
            if _SEED in call.inputs:
                seed = torch.empty(STREAM.shape, dtype=torch.int64, device=self._device).random_()
                lender.lend(call.inputs[_SEED].buffer, seed)
            for buffer, number in call.lent:
                lender.lend(buffer, tensors[number])
            with lender.in_turn():
                results = call.program(call.inputs)
                return lender.tensors(results, lender.expected or self._allocations(results))

    def _prepared(self, tensors: Sequence[torch.Tensor], numbers: list[float]) -> _PreparedCall:
        layouts = [layout_of(x.shape, x.stride()) for x in tensors]
        # Strides cannot be dynamic, so such a tensor is copied.
        compacted = [n for n, x in enumerate(layouts) if x and x.strides and self._sources]
        key = tuple(None if n in compacted else x for n, x in enumerate(layouts))
        if key not in self._programs:
            self._programs[key] = self._compiled(key)
        program, strides = self._programs[key], [x.stride() for x in tensors]
        call = _PreparedCall(strides, numbers, program, compacted, {}, [], [])
        needed = set(program.input_names)
        for number, (node, tensor) in enumerate(zip(self._inputs, tensors, strict=True)):
            if node.name in needed and tensor.device.type != self._device.type:
                call.on_host.append((node.name, number))
            elif node.name in needed:
                shape = stored_shape(tuple(tensor.shape), key[number])
                call.inputs[node.name] = self._lender.array(shape, as_dtype(tensor.dtype))
                call.lent.append((call.inputs[node.name].buffer, number))
        if _SEED in needed:
            call.inputs[_SEED] = self._lender.array(STREAM.extents, STREAM.dtype)
        for (symbol, source), given in zip(self._sources.items(), numbers, strict=True):
            call.inputs[str(symbol)] = np.empty((int(given), 0), bool) if source.is_size else given
        return call

    def _allocations(self, results: Sequence[Any]) -> list[Allocation]:
        """Return the tensors for the program's results, whose axes are in the order of memory."""
        pairs = zip(results, self._results, strict=True)
        return [Allocation(*geometry(x.shape, order), dtype) for x, (dtype, order) in pairs]

    def _compiled(self, layouts: Sequence[InputLayout | None]) -> Program:
        graph, turns, options = Graph(), itertools.count(), self._options
        seed, is_cuda = graph.input(_SEED, STREAM.shape, STREAM.dtype), self._device.type == "cuda"

        def draw(shape: Shape, dtype: DType) -> Value:
            return keyed_uniform(seed, next(turns), shape, dtype)

        translating = TranslationOptions(
            draw, False, options.convolution_precision if is_cuda else None
        )
        interpreter = Interpreter(graph, declare(graph, self._sources), translating)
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
        self._lender.expected = () if self._sources else self._allocations(outputs)
        return program


def _input(interpreter: Interpreter, node: fx.Node, layout: InputLayout | None) -> Value:
    """Declare a tensor in its memory order, and return it with its own axes."""
    shape: Any = interpreter.symbols.shape(traced(node))
    dtype = as_dtype(traced(node).dtype)
    stored = interpreter.graph.input(node.name, stored_shape(shape, layout), dtype)
    if layout is None:
        return stored
    if layout.strides:
        return strided(stored, shape, layout.strides)
    return permute_dims(stored, inverse(layout.order))
