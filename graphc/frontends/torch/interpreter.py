"""Translating the nodes of a functional ATen graph, one by one."""

from __future__ import annotations

import functools
import inspect
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from graphc.errors import Error
from graphc.frontends.torch import ops  # noqa: F401 (which fills the table)
from graphc.frontends.torch.report import Refusal
from graphc.frontends.torch.symbols import SYMBOLIC, Symbols
from graphc.frontends.torch.table import AtenCall, TranslationOptions, name_of, translation_of
from graphc.frontends.torch.tensors import as_dtype, check_plain, traced
from graphc.ir.site import Site
from graphc.ir.types import same_shape
from graphc.ops.core import Builder, Value

# These say what the result's type, place and strides are, and the traced result says it too.
_OF_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_FRAME = re.compile(r'File "([^"<][^"]*)", line (\d+)')
_PYTORCH = os.path.dirname(torch.__file__) + os.sep


class Interpreter:
    """Builds nodes into a graph. `values` has those built so far, and must be given the inputs."""

    def __init__(self, graph: Builder, symbols: Symbols, options: TranslationOptions) -> None:
        self.graph, self.symbols, self._options = graph, symbols, options
        self.values: dict[fx.Node, Any] = {}

    def value_of(self, node: fx.Node) -> Any:
        is_symbolic = isinstance(number := traced(node), (*SYMBOLIC, int, float))
        return self.symbols.translate(number) if is_symbolic else self.values[node]

    def build(self, node: fx.Node) -> None:
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        with self.graph.building(site_of(node)):
            self.values[node] = self._translated(node)

    def refusal(self, node: fx.Node) -> Refusal | None:
        """Return why a node cannot be translated, if so. Missing inputs get stand-ins."""
        if node.target is operator.getitem:  # if its tuple was refused, that has been said
            if node.args[0] in self.values:
                self.build(node)
            return None
        with self.graph.building(site := site_of(node)):
            try:
                _translation(node)
                for x in node.all_input_nodes:
                    self._stand_in(x)
                self.build(node)
            except Error as error:
                op = node.args[1] if name_of(node.target) == "with_effects" else node.target
                return Refusal(name_of(op), str(error), site.place)
        return None

    def _stand_in(self, node: fx.Node) -> None:
        def like(x: torch.Tensor) -> Value:
            check_plain(x)
            name = self.graph.next_name("stand_in")
            return self.graph.input(name, self.symbols.shape(x), as_dtype(x.dtype))

        if "val" not in node.meta:
            raise Error("PyTorch has not traced the type of an operand")
        if node not in self.values:
            self.values[node] = pytree.tree_map_only(torch.Tensor, like, traced(node))

    def _translated(self, node: fx.Node) -> Any:
        function, expected = _translation(node), traced(node)
        for tensor in tensors_in(expected):
            check_plain(tensor)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.value_of)
        positional, named = _bound(node.target, _parameters(function), args, kwargs)
        if "call" in _parameters(function):
            named["call"] = AtenCall(self.graph, node, self.symbols, self._options, self.value_of)
        try:
            results = function(*positional, **named)
        except TypeError as error:
            if not any(isinstance(traced(x), SYMBOLIC) for x in node.all_input_nodes):
                raise
            raise Error("one of its numbers is not known until the call") from error
        if not isinstance(expected, list | tuple):
            return self._checked(results, expected)
        return [self._checked(*pair) for pair in zip(results, expected, strict=True)]

    def _checked(self, result: Value | None, expected: torch.Tensor | None) -> Value | None:
        """Cast a result to the traced type. None stands for one whose content nothing defines."""
        if expected is None:
            return None
        shape, dtype = self.symbols.shape(expected), as_dtype(expected.dtype)
        if result is None:
            return self.graph.zeros(shape, dtype)
        if not same_shape(result.shape, shape):
            raise Error(f"graphc's result would have the shape {result.shape}, not {shape}")
        return result.astype(dtype)


def _translation(node: fx.Node) -> Callable[..., Any]:
    if (function := translation_of(node.target)) is None:
        raise Error("graphc does not have this op")
    return function


def tensors_in(result: Any) -> Iterable[torch.Tensor]:
    results = result if isinstance(result, list | tuple) else [result]
    return [x for x in results if isinstance(x, torch.Tensor)]


def site_of(node: fx.Node) -> Site:
    """Return a node's op, the innermost line outside PyTorch that led to it, and its module."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    places = [f"{path}:{line}" for path, line in frames if not path.startswith(_PYTORCH)]
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = [path for path, _ in modules.values()][-1] if modules else ""
    name = re.sub(r"^L\['\w+'\]\.?", "", path)  # which is how Dynamo writes a local variable
    return Site(
        name_of(node.target).partition(".")[0], places[-1] if places else "PyTorch", name or None
    )


@functools.cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _bound(
    op: Any, wanted: frozenset[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return the arguments of an op's translation, which names the keywords that are `wanted`."""
    positional, named = list(args), {}
    for argument in op._schema.arguments[len(args) :]:
        given = kwargs.get(argument.name, argument.default_value)
        if not argument.kwarg_only:
            positional.append(given)
        elif argument.name in wanted:
            named[argument.name] = given
        elif argument.name not in _OF_THE_RESULT and given != argument.default_value:
            raise Error(f"graphc does not have its argument `{argument.name}`")
    return positional, named
