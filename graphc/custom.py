"""Ops of your own. Each decorator turns a function into one that adds the op to a graph.

A `gradient` is a function `(grad, out, *operands)` of values, which returns a value or None for
each operand.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import graphc.nn  # noqa: F401 (its layers' names are taken)
from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.arguments import typed
from graphc.ir.site import user_line
from graphc.ir.types import as_count
from graphc.ops import promotion
from graphc.ops.core import Value
from graphc.ops.creation import State
from graphc.ops.custom import CustomGradient, CustomKernel, CustomMap, Definition, KernelDefinition
from graphc.ops.operation import located, operation_named, values_in
from graphc.ops.vocabulary import UNRESERVED, VOCABULARY

__all__ = ["elementwise", "gradient", "kernel"]

_Function: TypeAlias = Callable[..., Any]
_Decorator: TypeAlias = Callable[[_Function], Callable[..., Value]]


def elementwise(cuda: str, *, gradient: _Function | None = None) -> _Decorator:
    """Decorate a NumPy function of floats to make an elementwise op, which fuses like others.

    `cuda` is the same function as a CUDA expression in its parameters.

    >>> @graphc.custom.elementwise("x * x * x")
    ... def cube(x):
    ...     return x**3
    >>> graphc.compile(cube(graphc.Graph().input("x", (2,))), on="cpu")(x=[1, 2]).numpy()
    array([1., 8.], dtype=float32)
    """

    def define(reference: _Function) -> Callable[..., Value]:
        op = CustomMap(Definition(*_described(reference), gradient, " ".join(cuda.split())))

        def apply(*operands: Any) -> Value:
            values = promotion.promote(operands, dtypes.floating(promotion.result_type(operands)))
            return values[0].graph.apply(op, *promotion.broadcast(values))

        return _published(apply, op.definition)

    return define


@typed
def kernel(
    template: str | os.PathLike[str],
    *,
    result: _Function,
    blocks: int | _Function,
    threads: int = 256,
    shared_bytes: int | _Function = 0,
    gradient: _Function | None = None,
) -> _Decorator:
    """Decorate a NumPy function to make an op that runs a CUDA kernel of your own.

    `template` is a jinja2 file with the kernel's body. The function's keyword-only parameters are
    options that are fixed in the kernel. `result` gives a shape and a dtype; like `blocks` and
    `shared_bytes`, it takes the operands' types and the options.

    >>> from pathlib import Path
    >>> _ = Path("head.j2").write_text("if (threadIdx.x == 0) {{ out }}[0] = {{ x }}[0];")
    >>> @graphc.custom.kernel("head.j2", result=lambda x: ((), x.dtype), blocks=1)
    ... def head(x):
    ...     return x[0]
    >>> float(graphc.compile(head(graphc.Graph().input("x", (2,))), on="cpu")(x=[7, 8]))
    7.0
    """
    try:
        source = Path(template).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise Error(f"{user_line()}: cannot read the template {template}: {error}") from None
    if as_count(threads, "threads") % 32 or threads > 1024:
        raise Error(f"{user_line()}: threads must be a multiple of 32 up to 1024, not {threads}")

    def define(reference: _Function) -> Callable[..., Value]:
        definition = KernelDefinition(
            *_described(reference),
            gradient,
            source,
            result=result,
            blocks=_as_function(blocks),
            threads=threads,
            shared_bytes=_as_function(shared_bytes),
        )

        def apply(*operands: Any, **options: Any) -> Value:
            like = values_in(operands)[0]
            op = CustomKernel(definition, tuple(sorted(options.items())))
            return like.graph.apply(op, *(promotion.as_value(x, like) for x in operands))

        return _published(apply, definition)

    return define


def gradient(rule: _Function) -> _Decorator:
    """Decorate a function of values to give it a custom VJP: `rule`, in place of its ops' own.

    >>> @graphc.custom.gradient(lambda grad, out, x: [grad])
    ... def straight_through(x):
    ...     return graphc.round(x)
    >>> x = graphc.Graph().input("x", ())
    >>> float(graphc.compile(graphc.grad(straight_through(x), [x])[0], on="cpu")(x=0.3))
    1.0
    """

    def define(function: _Function) -> Callable[..., Value]:
        op = CustomGradient(Definition(*_described(function), rule))

        def apply(*given: Any, **options: Any) -> Value:
            like = values_in(given)[0]
            graph, operands = like.graph, [promotion.as_value(x, like) for x in given]
            if not isinstance(result := function(*operands, **options), Value):
                raise Error(f"it must return one value, not {type(result).__name__}")
            nodes = {operand.node for operand in operands}
            for node in set(graph.dag.back_to(nodes, [result.node])) - nodes:
                if (
                    isinstance(used := graph.dag[node].op, State)
                    and graph.variables[used.key].trainable
                ):
                    raise Error(f"{used.key!r} would get no gradient: make it an operand")
            return graph.apply(op, result, *operands)

        return located(_like(apply, op.definition))

    return define


def _described(function: _Function) -> tuple[str, tuple[str, ...], _Function]:
    if not inspect.isfunction(function):
        raise Error(
            f"{user_line()}: expected a Python function, whose parameters name the operands"
        )
    parameters = inspect.signature(function).parameters.values()
    names = tuple(each.name for each in parameters if each.kind is not each.KEYWORD_ONLY)
    return function.__name__, names, function


def _as_function(size: int | _Function) -> _Function:
    return size if callable(size) else lambda *_, **__: size


def _like(apply: Callable[..., Value], definition: Definition) -> Callable[..., Value]:
    """Wrap `apply` with the name, the signature and the defaults of the user's function."""
    signature = inspect.signature(definition.function)

    @functools.wraps(definition.function)
    def call(*operands: Any, **options: Any) -> Value:
        try:
            bound = signature.bind(*operands, **options)
        except TypeError as error:
            raise Error(str(error)) from None
        bound.apply_defaults()
        return apply(*bound.args, **bound.kwargs)

    vars(call)["definition"] = definition  # for a pickled graph to find
    return call


def _published(apply: Callable[..., Value], definition: Definition) -> Callable[..., Value]:
    """Register a custom op, so that networkx graphs and model files in this process can use it."""
    known = None if definition.name in UNRESERVED else VOCABULARY.get(definition.name)
    if known is not None and known.__module__.startswith("graphc."):
        raise Error(f"{user_line()}: graphc has an op named {definition.name!r} already")
    return operation_named(definition.name)(_like(apply, definition))
