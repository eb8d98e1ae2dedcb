"""A program's inputs: checking what a call passes, and reading the named sizes off it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphc.errors import Error, unknown
from graphc.ir import dims
from graphc.ir.dag import Computation
from graphc.ir.dims import Dim
from graphc.ir.site import user_line
from graphc.ir.types import as_integer
from graphc.model.dynamic import SizeCheck, TrueSizes
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Input, State
from graphc.ops.quantization import Quantized
from graphc.passes.specialize import Repetition, Setting
from graphc.runtime.array import Array, accepted

Inputs = Mapping[str, Array | np.ndarray]  # of a call, once they are accepted


def check_not_escaped(values: Sequence[Value]) -> None:
    if escaped := [value for value in values if value.loops]:
        raise escaped[0].site.error(
            "this value exists only inside its scan's step or its vmap's function: return it"
        )


class Signature:
    """A computation, with the inputs and the named sizes that it needs."""

    def __init__(self, graph: Builder, computation: Computation) -> None:
        ops = [computation.dag[node].op for node in computation.live_nodes()]
        self.computation, self._declared = computation, graph.inputs
        self.size_names = sorted({name for op in ops for name in op.named_sizes()})
        self.state_names = [op.key for op in ops if isinstance(op, State)]
        self.state_names += [key for op in ops if isinstance(op, Quantized) for key in op.parts]
        needed = [op.key for op in ops if isinstance(op, Input)]
        self._dtypes = {name: graph.inputs[name].dtype for name in needed}
        told = {str(size) for name in needed for size in graph.inputs[name].shape}
        # A size may be needed though no input that has it is, as in g.zeros(("batch", 3)).
        self._untold = set(self.size_names) - told

    @property
    def names(self) -> list[str]:
        return list(self._dtypes)

    @property
    def declared_sizes(self) -> set[str]:
        """The named sizes of the computation, and of all the graph's inputs."""
        shapes = (value.shape for value in self._declared.values())
        names = (name for shape in shapes for size in shape for name in dims.names_in(size))
        return {*self.size_names, *names}

    @functools.cached_property
    def check_fit(self) -> SizeCheck:
        return SizeCheck(self.computation)

    def true_sizes(self, exact: Setting, padded: Setting) -> TrueSizes:
        dag = self.computation.dag
        inputs = {name: self._declared[name].shape for name in self.names}
        outputs = (dag[node].type.shape for node in self.computation.outputs)
        return TrueSizes.of(exact, padded, inputs, outputs)

    def accept(self, given: Mapping[str, Any], unneeded: bool = False) -> Inputs:
        """Return the inputs that matter in their declared types; with `unneeded`, all of them."""
        dtypes = self._dtypes
        if self._untold or given.keys() != dtypes.keys():
            self._check_names(given)
            dtypes = dtypes | {
                name: self._declared[name].dtype
                for name in given
                if unneeded or self._untold.intersection(map(str, self._declared[name].shape))
            }
        inputs: dict[str, Array | np.ndarray] = {}
        for name, dtype in dtypes.items():
            try:
                inputs[name] = accepted(given[name], dtype)
            except Error as error:
                raise self._error(name, error) from None
        return inputs

    def steps_in(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """Return the inputs that have an axis more than they declare, and its size."""
        return {name: x[0] for name, x in shapes.items() if len(x) == self._declared[name].ndim + 1}

    def repetition_of(
        self, shapes: Mapping[str, Sequence[int]], count: int | None = None
    ) -> Repetition:
        """Return the steps of a loop, on which these inputs and the caller's `count` must agree."""
        stacked = self.steps_in(shapes)
        counts = {repr(name): steps for name, steps in stacked.items()}
        if count is not None:
            if count < 0:
                raise Error(f"{user_line()}: the number of steps cannot be {count}")
            counts["the call"] = count
        if not counts:
            raise Error(
                f"{user_line()}: loop needs an input with an extra first axis, for the steps,"
                " or their number, as in loop(100)"
            )
        if len(set(counts.values())) > 1:
            found = ", ".join(f"{source} has {steps}" for source, steps in counts.items())
            raise Error(f"{user_line()}: the numbers of steps differ: {found}")
        return Repetition(next(iter(counts.values())), frozenset(stacked))

    def sizes_of(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        sources: dict[str, str] = {}
        for name, shape in shapes.items():
            for size, extent in zip(self._declared[name].shape, shape, strict=False):
                if isinstance(size, Dim) and size.is_name and str(size) not in sizes:
                    sizes[str(size)], sources[str(size)] = extent, name
        for name, shape in shapes.items():
            declared = self._declared[name].shape
            known = all(dims.names_in(size) <= sizes.keys() for size in declared)
            if len(shape) != len(declared):
                raise self._error(name, f"got shape {tuple(shape)}")
            if known and tuple(shape) != tuple(dims.evaluate(size, sizes) for size in declared):
                others = (size for size in map(str, declared) if sources.get(size, name) != name)
                why = "".join(
                    f", and {size} is {sizes[size]} in {sources[size]!r}" for size in others
                )
                raise self._error(name, f"got shape {tuple(shape)}{why}")
        return self.checked_sizes(sizes)

    def checked_sizes(self, sizes: Mapping[str, Any]) -> dict[str, int]:
        """Check the named sizes, and return those that the program depends on."""
        known = self.declared_sizes
        for name, size in sizes.items():
            if name not in known:
                raise unknown("size", name, sorted(known))
            if as_integer(size, f"the size {name!r}") < 0:
                raise Error(f"the size {name!r} cannot be {size}")
        if missing := [name for name in self.size_names if name not in sizes]:
            raise Error(f"{user_line()}: nothing gives the size {missing[0]!r}")
        return {name: int(sizes[name]) for name in self.size_names}

    def _check_names(self, given: Mapping[str, Any]) -> None:
        for name in given:
            if name not in self._declared:
                raise Error(f"{user_line()}: {unknown('input', name, self._declared)}")
        for name in self._dtypes:
            if name not in given:
                raise self._error(name, "it is missing")

    def _error(self, name: str, problem: object) -> Error:
        value = self._declared[name]
        declared = f"{value.type}, declared at {value.site.place}"
        return Error(f"{user_line()}: input {name!r} ({declared}): {problem}")
