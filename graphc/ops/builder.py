"""Building a graph: its nodes, their names, and the state that it declares."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from graphc import trees
from graphc.errors import Error, unknown
from graphc.initializers import as_initializer, is_initializer
from graphc.ir import dtypes
from graphc.ir.dag import Dag
from graphc.ir.dims import Size
from graphc.ir.host import as_host_array
from graphc.ir.op import Op
from graphc.ir.site import Site, user_line
from graphc.ir.state import Role, Variable, check_storable, stable_key
from graphc.ir.types import ShapeLike, TensorType, as_integer, as_shape
from graphc.ops import creation, random
from graphc.ops.cautions import Cautions
from graphc.ops.creation import Input, State
from graphc.ops.operation import operation
from graphc.ops.value import Value


class _AttributedError(Error):
    """Its message says already where it happened."""


class _Building:
    """A class, since every pass enters one for every node, and a generator is slow."""

    def __init__(self, graph: Builder, site: Site, operands: Sequence[Value]) -> None:
        self._graph, self._site, self._operands = graph, site, operands

    def __enter__(self) -> None:
        self._outer, self._graph.site = self._graph.site, self._site

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._graph.site = self._outer
        if isinstance(error, Error) and not (self._outer or isinstance(error, _AttributedError)):
            raise self._site.error(
                error, [(x.site.label, x.type) for x in self._operands]
            ) from None


class Builder:
    """The half of `graphc.Graph` that needs no device. Passes build with it too."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = as_integer(seed, "the seed")
        self.dag = Dag()
        self.values: list[Value] = []
        self.names: dict[str, Value] = {}
        self.layers: dict[str, list[Value]] = {}  # the results of each name's layers
        self.inputs: dict[str, Value] = {}
        self.states: dict[str, Value] = {}
        self.variables: dict[str, Variable] = {}
        self.context_names: list[str] = []
        self.stored_axes: dict[str, int | None] = {}  # what `shard` asked of inputs and params
        self.site: Site | None = None
        self.scans: list[tuple[Size, Value, bool]] = []  # those whose steps are being built
        self.recomputed: list[range] = []  # of nodes
        self.twins: dict[Value, list[Value]] = {}  # that gradients have made of those
        self.cautions = Cautions()
        self._pin: str | int | None = None
        self._numbered: Counter[str] = Counter()

    constant = creation.constant
    full = creation.full
    zeros = creation.zeros
    ones = creation.ones
    arange = creation.arange
    eye = creation.eye

    @operation
    def input(self, name: str, shape: ShapeLike, dtype: Any = "float32") -> Value:
        """An array that each call supplies. A string in `shape` names a size that may vary."""
        value = self.apply(Input(name, as_shape(shape), dtypes.as_dtype(dtype))).named(name)
        self.inputs[name] = value
        return value

    @operation
    def param(
        self,
        name: str,
        value: Any = None,
        *,
        shape: ShapeLike | None = None,
        init: Any = None,
        dtype: Any = None,
        trainable: bool = True,
    ) -> Value:
        """An array that lives between calls, from a `value`, or from a `shape` and an `init`."""
        self._check_name(name)
        if Role.of(name) is not Role.PARAM:
            raise Error(f"names that begin with {Role.of(name).value!r} are reserved")
        if value is not None and init is not None:
            raise Error("give a value or an init, not both")
        if value is None and shape is None:
            raise Error("give a value, or a shape and an init")
        dtype = None if dtype is None else dtypes.as_dtype(dtype)
        if value is not None:
            init = as_host_array(value, dtype)
            dtype, shape = init.dtype, init.shape if shape is None else shape
        type_ = TensorType(as_shape(shape), dtypes.FLOAT32 if dtype is None else dtype)
        return self.state(name, type_, "zeros" if init is None else init, trainable).named(name)

    def state(self, name: str, type_: TensorType, init: Any, trainable: bool = False) -> Value:
        """The state called `name`, declared now if it is new."""
        if name not in self.states:
            check_storable(name)
            if not all(isinstance(size, int) for size in type_.shape):
                raise Error(f"{name!r} would be {type_}, but a param's sizes must be numbers")
            initial = _initial_value(init, type_, stable_key(self.seed, name))
            trainable = bool(trainable) and type_.dtype in dtypes.FLOATS
            self.variables[name] = Variable(type_, initial, trainable)
            around = self.site or Site("param", user_line())
            with self.building(Site("param", around.place, name, around.context)):
                self.states[name] = self.apply(State(name, type_.shape, type_.dtype))
        elif self.states[name].type != type_:
            raise Error(f"{name!r} is already {self.states[name].type}, and cannot be {type_}")
        return self.states[name]

    def apply(self, op: Op, *operands: Value) -> Value:
        """Add a node."""
        site = self.site or Site(op.name, user_line())
        site = site if self._pin is None else site.on(self._pin)
        node = self.dag.add(op, [operand.node for operand in operands], site)
        while len(self.values) <= node:  # an interrupt may have left an earlier node without one
            self.values.append(Value(self, len(self.values)))
        return self.values[node]

    def building(self, site: Site, operands: Sequence[Value] = ()) -> _Building:
        """Attribute to `site` the nodes that a `with` block adds and the errors that it raises."""
        return _Building(self, site, operands)

    @contextmanager
    def unattributed(self) -> Iterator[None]:
        """Inside `building`, for a block whose nodes and errors have sites of their own."""
        outer, self.site = self.site, None
        try:
            yield
        except Error as error:
            raise _AttributedError(*error.args) from None
        finally:
            self.site = outer

    def context(self, name: str) -> AbstractContextManager[None]:
        """Pins the nodes that a `with` block makes to a context, which `compile` binds by name."""
        if not isinstance(name, str) or not name:
            raise Error(f"a context's name must be a non-empty string, not {name!r}")
        if name not in self.context_names:
            self.context_names.append(name)
        return self.pinned(name)

    @contextmanager
    def recompute(self) -> Iterator[None]:
        """Gradients compute what a `with` block makes a second time, instead of keeping it."""
        first = len(self.values)
        yield
        inner = bisect.bisect_left(self.recomputed, first, key=lambda nodes: nodes.start)
        self.recomputed[inner:] = [range(first, len(self.values))]

    @contextmanager
    def pinned(self, context: str | int | None) -> Iterator[None]:
        outer, self._pin = self._pin, context
        try:
            yield
        finally:
            self._pin = outer

    @contextmanager
    def repeating(self, length: Size, step: Value, reverse: bool) -> Iterator[None]:
        """The block builds the step of a scan, in which random nodes draw `length` times."""
        self.scans.append((length, step, reverse))
        try:
            yield
        finally:
            self.scans.pop()

    def next_name(self, kind: str) -> str:
        """`dense_0`, `dense_1` and so on, for what the user left unnamed."""
        self._numbered[kind] += 1
        return f"{kind}_{self._numbered[kind] - 1}"

    def name_value(self, value: Value, name: str) -> None:
        if isinstance(name, str) and self.names.get(name) is value:
            return
        self._check_name(name)
        is_first_name = value.site.name not in self.names and not isinstance(value.op, State)
        self.names[name] = value
        if is_first_name:
            value.site.name = name
            earlier = (self.values[node] for node in range(value.node, -1, -1))
            for sibling in itertools.takewhile(lambda x: x.site is value.site, earlier):
                random.adopt_name(sibling, name)

    def note_layer(self, name: object, results: Any) -> None:
        """A layer's name finds its first result, unless a value has that name."""
        if isinstance(name, str) and name not in self.names:
            self.layers.setdefault(name, []).append(next(trees.leaves(results)))

    def __getitem__(self, name: str) -> Value:
        if name not in self:
            raise unknown("value", name, self.names | self.layers)
        if name in self.names:
            return self.names[name]
        if len(results := self.layers[name]) > 1:
            places = ", ".join(dict.fromkeys(result.site.place for result in results))
            raise Error(
                f"{len(results)} layers share the name {name!r}, at {places}:"
                " give the result that you mean a name of its own, with .named(...)"
            )
        return results[0]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self.names or name in self.layers)

    def _check_name(self, name: Any) -> None:
        if not isinstance(name, str) or not name:
            raise Error(f"a name must be a non-empty string, not {name!r}")
        if name in self.names:
            raise Error(f"the name {name!r} is taken, at {self.names[name].site.place}")


def _initial_value(init: Any, type_: TensorType, key: int) -> Callable[[], np.ndarray]:
    """A function that gives the first value. What can be checked without drawing is checked now."""

    def fitted(data: Any) -> np.ndarray:
        array = as_host_array(data, type_.dtype)
        if array.ndim and array.shape != type_.shape:
            raise Error(f"the initial value has shape {array.shape}, not {type_.shape}")
        return np.broadcast_to(array, type_.extents)

    if is_initializer(init):
        draw = as_initializer(init)
        return lambda: fitted(draw(np.random.default_rng(key), type_.extents))
    fixed = fitted(np.array(as_host_array(init, type_.dtype)))
    return lambda: fixed
