"""Dividing an ATen graph between graphc and PyTorch.

Nodes get stages that run in turn: PyTorch's are even, and ours are odd. A view has none. It is
repeated wherever it is used, so it costs us no copy, and what should alias in PyTorch does.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from graphc.frontends.torch.interpreter import Interpreter, tensors_in
from graphc.frontends.torch.report import Refusal
from graphc.frontends.torch.symbols import SYMBOLIC, Symbols
from graphc.frontends.torch.table import TranslationOptions, name_of
from graphc.frontends.torch.tensors import traced
from graphc.ir.dims import Size
from graphc.model.graph import Graph
from graphc.ops.core import Builder, Value
from graphc.ops.random import uniform

_TRANSLATES = "graphc_translates"  # marks a node that has been tried
_COPIES = "_to_copy", "copy"


class Place(NamedTuple):
    stage: int
    device: torch.device | None = None  # or else it is PyTorch's


class SymbolSource(NamedTuple):
    """Where a symbol's number is found: an input, or a size of one."""

    node: fx.Node
    axis: int | None = None

    @property
    def is_size(self) -> bool:
        if self.axis is not None:
            return True
        number = traced(self.node).node
        return number.pytype is int and number.shape_env.bound_sympy(number.expr).lower >= 0


def is_number(node: fx.Node) -> bool:
    return isinstance(traced(node), (*SYMBOLIC, int, float))


def is_assertion(node: fx.Node) -> bool:
    return name_of(node.target).startswith(("_assert", "sym_constrain"))


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or name_of(node.target) == "_unsafe_view"


def declare(graph: Builder, sources: dict[sympy.Symbol, SymbolSource]) -> Symbols:
    """Give a graph an input for each symbol. That of a size is empty, and has it as an axis."""
    known: dict[sympy.Symbol, Size | Value] = {}
    for symbol, source in sources.items():
        if source.is_size:
            known[symbol] = graph.input(str(symbol), (str(symbol), 0), "bool").shape[0]
        else:
            known[symbol] = graph.input(
                str(symbol), (), "int64" if symbol.is_integer else "float64"
            )
    return Symbols(graph, known)


class Stages:
    """The place of each node of a graph, and why those that are PyTorch's are not ours."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.sources = _sources(module.graph)
        self.places: dict[fx.Node, Place] = {}
        self.refusals: list[Refusal] = []
        self._latest = 0
        self._has_gpu = any(x.is_cuda for n in module.graph.nodes for x in tensors_in(traced(n)))
        scratch = Graph()
        options = TranslationOptions(
            lambda shape, dtype: uniform(scratch, shape, dtype=dtype), False
        )
        self._trial = Interpreter(scratch, declare(scratch, self.sources), options)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                node.meta.setdefault("val", operator.attrgetter(node.target)(module))
            elif node.op == "call_function" and "val" not in node.meta and node.users:
                _trace_replayed_draw(node)
            if (place := self._place(node)) is not None:
                self.places[node] = place

    def stored_inputs(self, node: fx.Node) -> Iterator[fx.Node]:
        """Yield the tensors with a place that a node reads, through any views."""
        for x in itertools.filterfalse(is_number, node.all_input_nodes):
            yield from [x] if x in self.places else self.stored_inputs(x)

    def _place(self, node: fx.Node) -> Place | None:
        if node.op in ("placeholder", "get_attr"):
            return Place(0)
        if is_number(node) and _symbols_in(traced(node)) <= self.sources.keys():
            return None
        if node.target is operator.getitem:
            return self.places.get(node.args[0])
        device = self._device(node)
        if device is not None and (is_view(node) or self._is_host_scalar(node)):
            return None
        before = {self.places[x] for x in self.stored_inputs(node)}
        stage = max((x.stage + (x.device != device) for x in before), default=0)
        if device is not None:
            return Place(stage | 1, device)
        if _mutates_an_input(node) or node.op == "output":  # they follow all that reads inputs
            stage = max((x.stage for x in self.places.values()), default=0)
        self._latest = max(self._latest, stage + stage % 2)  # PyTorch's nodes keep their order
        return Place(self._latest)

    def _is_host_scalar(self, node: fx.Node) -> bool:
        """Whether it is arithmetic on numbers beside a GPU's tensors, which needs no stage."""
        tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_in(traced(each))]
        is_random = torch.Tag.nondeterministic_seeded in node.target.tags
        return self._has_gpu and not is_random and all(x.is_cpu and not x.ndim for x in tensors)

    def _device(self, node: fx.Node) -> torch.device | None:
        """Return the device on which graphc runs a node, or None if PyTorch is to."""
        if node.op == "output" or is_assertion(node) or _mutates_an_input(node):
            return None
        devices = [x.device for x in tensors_in(traced(node))]
        operands = [x for each in node.all_input_nodes for x in tensors_in(traced(each))]
        is_copy = name_of(node.target) in _COPIES
        # A scalar on the host may be an operand on any device.
        devices += [x.device for x in operands if x.ndim or not x.is_cpu or is_copy]
        if len(set(devices)) > 1:
            return None  # moving tensors is left to their owner
        if not node.meta.get(_TRANSLATES) and (refusal := self._trial.refusal(node)):
            self.refusals.append(refusal)
            return None
        node.meta[_TRANSLATES] = True
        return devices[0]


def _trace_replayed_draw(node: fx.Node) -> None:
    """Fill in the result of a draw that activation checkpointing replays, or of a part of it."""
    if node.target is operator.getitem and traced(node.args[0]) is not None:
        node.meta["val"] = traced(node.args[0])[node.args[1]]
    elif name_of(node.target).endswith("_rng_state"):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), traced)
        with torch._guards.detect_fake_mode(list(map(traced, node.graph.nodes))):
            node.meta["val"] = node.target(*args, **kwargs)


def _mutates_an_input(node: fx.Node) -> bool:
    return name_of(node.target).partition(".")[0] in ("copy_", "set_", "resize_")


def _symbols_in(number: Any) -> set[sympy.Symbol]:
    return number.node.expr.free_symbols if isinstance(number, SYMBOLIC) else set()


def _sources(graph: fx.Graph) -> dict[sympy.Symbol, SymbolSource]:
    found: dict[sympy.Symbol, SymbolSource] = {}
    for node in graph.find_nodes(op="placeholder"):
        given = traced(node)
        is_tensor = isinstance(given, torch.Tensor) and not given.is_nested
        for axis, number in enumerate(given.shape) if is_tensor else [(None, given)]:
            if isinstance(number, torch.SymInt | torch.SymFloat) and number.node.expr.is_Symbol:
                found.setdefault(number.node.expr, SymbolSource(node, axis))
    return found
