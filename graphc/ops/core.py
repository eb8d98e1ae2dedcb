"""`Value` and `Builder`, which refer to each other, and on which every op is built.

This module imports no op. Operators and methods such as `g.zeros` find their functions by name,
in tables that the op modules fill when the package is imported.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from graphc import trees
from graphc.errors import Error, unknown
from graphc.ir.dag import Dag
from graphc.ir.dims import Size
from graphc.ir.dtypes import DType
from graphc.ir.op import Op
from graphc.ir.site import Site, user_line
from graphc.ir.state import StateSpec
from graphc.ir.types import Shape, ShapeLike, TensorType, as_integer
from graphc.ops.cautions import Cautions
from graphc.ops.vocabulary import METHODS, VOCABULARY
from graphc.public import Public
from graphc.spellings import with_method_hints

_OPS: Mapping[str, Callable[..., Value]] = VOCABULARY
_METHODS: Mapping[str, Callable[..., Value]] = METHODS
_Binary: TypeAlias = Callable[["Value", Any], "Value"]


def _unary(name: str) -> Callable[[Value], Value]:
    return lambda x: _OPS[name](x)


def _binary(name: str) -> _Binary:
    return lambda x, other: _OPS[name](x, other)


def _both_ways(name: str) -> tuple[_Binary, _Binary]:
    """Return the operator that calls the op `name`, and its reflected form."""
    return _binary(name), lambda x, other: _OPS[name](other, x)


@with_method_hints
class Value(Public):
    """The output of one node of a graph. It holds no data: compile it and call the program.

    >>> x = graphc.Graph().input("x", (2,))
    >>> graphc.compile(2 * x + 1, on="cpu")(x=[1, 2]).numpy().tolist()
    [3.0, 5.0]
    """

    _public = """T astype at dtype eval graph mT max mean min named ndim reshape shape size sum
        transpose"""
    __slots__ = ("graph", "node", "type")
    __array_ufunc__ = None  # so that `array + value` is ours to compute

    def __init__(self, graph: Builder, node: int) -> None:
        self.graph = graph
        self.node = node
        self.type: TensorType = graph.dag[node].type

    @property
    def op(self) -> Op:
        return self.graph.dag[self.node].op

    @property
    def operands(self) -> list[Value]:
        return [self.graph.values[node] for node in self.graph.dag.operands(self.node)]

    @property
    def site(self) -> Site:
        return self.graph.dag[self.node].site

    @property
    def loops(self) -> frozenset[str]:
        return self.graph.dag[self.node].loops

    @property
    def shape(self) -> Shape:
        """The size of each axis: a number, or a named size."""
        return self.type.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements, as NumPy's dtype."""
        return self.type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return self.type.size

    @property
    def T(self) -> Value:
        """This value with its axes reversed."""
        return _OPS["transpose"](self)

    @property
    def mT(self) -> Value:
        """This value with its last two axes exchanged."""
        return _OPS["matrix_transpose"](self)

    @property
    def at(self) -> IndexUpdateHelper:
        """`x.at[key].set(v)` and `.add(v)` give a copy of x with that part changed.

        >>> x = graphc.Graph().zeros(3)
        >>> graphc.compile(x.at[1:].set(7), on="cpu")().numpy().tolist()
        [0.0, 7.0, 7.0]
        """
        return IndexUpdateHelper(self)

    def named(self, name: str) -> Value:
        """This value, now known to its graph, to errors and to kernels as `name`.

        >>> g = graphc.Graph()
        >>> hidden = graphc.tanh(g.input("x", (2,))).named("hidden")
        >>> g["hidden"] is hidden
        True
        """
        self.graph.name_value(self, name)
        return self

    def eval(self, /, **inputs: Any) -> Any:
        """Compute this value as an `Array`, for a look: with the present params, not in training.

        No state changes, not even a random stream. Each call compiles anew.

        >>> x = graphc.Graph().input("x", ("n",))
        >>> (2 * x).eval(x=[1, 2])  # doctest: +ELLIPSIS
        Array([2., 4.], float32[2] on ...)
        """
        return self.graph.evaluate(self, inputs)

    def astype(self, dtype: Any) -> Value:
        """This value, rounded to another type."""
        return _OPS["astype"](self, dtype)

    def reshape(self, *shape: Any) -> Value:
        """The same elements in another shape, given as a tuple or as sizes. One may be -1."""
        return _OPS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Value:
        """This value with its axes in the given order; by default, reversed."""
        return _OPS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def sum(self, axis: Any = None, **options: Any) -> Value:
        """The sum along `axis`, as `graphc.sum` computes it."""
        return _OPS["sum"](self, axis, **options)

    def mean(self, axis: Any = None, **options: Any) -> Value:
        """The mean along `axis`, as `graphc.mean` computes it."""
        return _OPS["mean"](self, axis, **options)

    def max(self, axis: Any = None, **options: Any) -> Value:
        """The largest element along `axis`, as `graphc.max` computes it."""
        return _OPS["max"](self, axis, **options)

    def min(self, axis: Any = None, **options: Any) -> Value:
        """The smallest element along `axis`, as `graphc.min` computes it."""
        return _OPS["min"](self, axis, **options)

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("pow")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("bitwise_left_shift")
    __rshift__, __rrshift__ = _both_ways("bitwise_right_shift")
    __lt__, __gt__ = _binary("less"), _binary("greater")
    __le__, __ge__ = _binary("less_equal"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")
    __hash__ = object.__hash__  # a node has one Value, so values serve as keys

    def __getitem__(self, key: Any) -> Value:
        return _METHODS["getitem"](self, key)

    def __setitem__(self, key: Any, new: Any) -> NoReturn:
        raise Error("values never change: write x = x.at[key].set(new)")

    def __iter__(self) -> Iterator[Value]:
        return iter(_OPS["unstack"](self))

    def __bool__(self) -> NoReturn:
        raise Error(f"{self!r} is neither true nor false until it is computed: use graphc.where")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(f"{self!r} holds no data: compile it and call the program, or use .eval(...)")

    __float__ = __int__ = __array__

    def __repr__(self) -> str:
        return f"Value({self.site.label}: {self.type})"


@dataclass(frozen=True, eq=False)
class IndexUpdateHelper:
    """`x.at`, and with a key, `x.at[key]`."""

    x: Value
    key: Any = ()

    def __getitem__(self, key: Any) -> IndexUpdateHelper:
        return IndexUpdateHelper(self.x, key)

    def set(self, new: Any) -> Value:
        """A copy of x with `new` in place of `x[key]`."""
        return _METHODS["at"](self.x, self.key, new, None)

    def add(self, addend: Any) -> Value:
        """A copy of x with `addend` added to `x[key]`, as often as an index occurs."""
        return _METHODS["at"](self.x, self.key, addend, "add")

    def multiply(self, factor: Any) -> Value:
        """A copy of x with `x[key]` multiplied by `factor`, as often as an index occurs."""
        return _METHODS["at"](self.x, self.key, factor, "multiply")

    def max(self, other: Any) -> Value:
        """A copy of x with `x[key]` raised to the greatest of `other` that meets it."""
        return _METHODS["at"](self.x, self.key, other, "maximum")

    def min(self, other: Any) -> Value:
        """A copy of x with `x[key]` lowered to the least of `other` that meets it."""
        return _METHODS["at"](self.x, self.key, other, "minimum")


class _AttributedError(Error):
    """An error whose message says already where it happened."""


class _Building:
    """The block of `Builder.building`. Passes enter one per node, and a generator is slow."""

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
        self.quantized: dict[str, Value] = {}  # what the params that were packed now stand for
        self.variables: dict[str, StateSpec] = {}
        self.context_names: list[str] = []
        self.stored_axes: dict[str, int | None] = {}  # what `shard` asked of inputs and params
        self.site: Site | None = None
        self.scans: list[tuple[Size, Value, bool]] = []  # those whose steps are being built
        self.maps: list[tuple[Size, Value]] = []  # the vmaps whose functions are being traced
        self.recomputed: list[range] = []  # of nodes
        self.twins: dict[Value, list[Value]] = {}  # that gradients have made of those
        self.divisors: dict[Value, Value] = {}  # of the mean losses that do not count every row
        self.cautions = Cautions()
        self.on_first_name: dict[int, Callable[[Value, str], None]] = {}  # callbacks, by node
        self._pin: str | int | None = None
        self._numbered: Counter[str] = Counter()

    def input(self, name: str, shape: ShapeLike, dtype: Any = "float32") -> Value:
        """An array that each call supplies. A string in `shape` names a size that may vary.

        >>> graphc.Graph().input("x", ("batch", 3)).shape
        (batch, 3)
        """
        return _OPS["input"](self, name, shape, dtype)

    def param(
        self,
        name: str,
        value: Any = None,
        *,
        shape: ShapeLike | None = None,
        init: Any = None,
        dtype: Any = None,
        trainable: bool = True,
        persistent: bool = True,
    ) -> Value:
        """An array that lives between calls, from a `value`, or from a `shape` and an `init`.

        >>> g = graphc.Graph()
        >>> w = g.param("w", shape=(2,), init="ones")
        >>> g.params["w"].numpy().tolist()
        [1.0, 1.0]
        """
        flags = {"trainable": trainable, "persistent": persistent}
        return _OPS["param"](self, name, value, shape=shape, init=init, dtype=dtype, **flags)

    def state(self, name: str, type_: TensorType, init: Any, trainable: bool = False) -> Value:
        """Return the state called `name`, declared now if it is new."""
        return _METHODS["state"](self, name, type_, init, trainable)

    def constant(graph, value: Any, dtype: Any = None) -> Value:
        """A fixed array, a number, or a named size as a number.

        >>> graphc.Graph().constant([0.5, 2]).dtype
        dtype('float32')
        """
        return _OPS["constant"](graph, value, dtype)

    def full(graph, shape: ShapeLike, fill_value: Any, dtype: Any = None) -> Value:
        """An array of one repeated number."""
        return _OPS["full"](graph, shape, fill_value, dtype)

    def zeros(graph, shape: ShapeLike, dtype: Any = "float32") -> Value:
        """An array of zeros."""
        return _OPS["zeros"](graph, shape, dtype)

    def ones(graph, shape: ShapeLike, dtype: Any = "float32") -> Value:
        """An array of ones."""
        return _OPS["ones"](graph, shape, dtype)

    def arange(graph, start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None) -> Value:
        """Evenly spaced numbers from `start` up to `stop`; with one argument, from 0."""
        return _OPS["arange"](graph, start, stop, step, dtype)

    def linspace(
        graph, start: Any, stop: Any, num: Any = 50, *, dtype: Any = None, endpoint: bool = True
    ) -> Value:
        """`num` evenly spaced numbers from `start` to `stop`. Those may be arrays, or values.

        >>> graphc.compile(graphc.Graph().linspace(0, 1, 3), on="cpu")().numpy().tolist()
        [0.0, 0.5, 1.0]
        """
        return _OPS["linspace"](graph, start, stop, num, dtype=dtype, endpoint=endpoint)

    def eye(graph, n_rows: Any, n_cols: Any = None, k: int = 0, dtype: Any = "float32") -> Value:
        """Ones on the k-th diagonal, zeros elsewhere."""
        return _OPS["eye"](graph, n_rows, n_cols, k, dtype)

    def apply(self, op: Op, *operands: Value) -> Value:
        """Add a node that applies `op` to `operands`, and return its value."""
        return self.apply_typed(op, operands, None)

    def apply_typed(self, op: Op, operands: Sequence[Value], type_: TensorType | None) -> Value:
        """Like `apply`, for a pass that may know the type, and so saves inferring it."""
        site = self.site or Site(op.name, user_line())
        site = site if self._pin is None else site.on(self._pin)
        node = self.dag.add(op, [operand.node for operand in operands], site, type_)
        while len(self.values) <= node:  # an interrupt may have left an earlier node without one
            self.values.append(Value(self, len(self.values)))
        return self.values[node]

    def evaluate(self, value: Value, inputs: Mapping[str, Any]) -> Any:
        """Compute `value`, which takes the other half of `graphc.Graph`."""
        raise Error(f"{value!r} belongs to a graph that has no params and no device")

    def building(self, site: Site, operands: Sequence[Value] = ()) -> _Building:
        """Attribute to `site` the nodes that a `with` block adds and the errors that it raises."""
        return _Building(self, site, operands)

    @contextmanager
    def unattributed(self) -> Iterator[None]:
        """Suspend `building`, for a block whose nodes and errors have sites of their own."""
        outer, self.site = self.site, None
        try:
            yield
        except Error as error:
            raise _AttributedError(*error.args) from None
        finally:
            self.site = outer

    def context(self, name: str) -> AbstractContextManager[None]:
        """Pin the nodes that a `with` block makes to a context, which `compile` binds by name."""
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
        """Mark a `with` block as the step of a scan, in which random nodes draw `length` times."""
        self.scans.append((length, step, reverse))
        try:
            yield
        finally:
            self.scans.pop()

    @contextmanager
    def mapping(self, count: Size, position: Value) -> Iterator[None]:
        """Mark a `with` block as a vmap's function, whose random nodes draw for each example."""
        self.maps.append((count, position))
        try:
            yield
        finally:
            self.maps.pop()

    def next_name(self, kind: str) -> str:
        """Return `dense_0`, `dense_1` and so on, for what the user left unnamed."""
        self._numbered[kind] += 1
        return f"{kind}_{self._numbered[kind] - 1}"

    def name_value(self, value: Value, name: str) -> None:
        """Give `value` a further name. Its first one also names its site and random streams."""
        if isinstance(name, str) and self.names.get(name) is value:
            return
        self.check_name(name)
        is_state = self.states.get(value.site.label) is value
        is_first_name = value.site.name not in self.names and not is_state
        self.names[name] = value
        if is_first_name:
            value.site.name = name
            earlier = (self.values[node] for node in range(value.node, -1, -1))
            for sibling in itertools.takewhile(lambda x: x.site is value.site, earlier):
                if callback := self.on_first_name.get(sibling.node):
                    callback(sibling, name)

    def note_layer(self, name: object, results: Any) -> None:
        """Let a layer's name find its first result, unless a value has that name."""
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

    def check_name(self, name: Any) -> None:
        if not isinstance(name, str) or not name:
            raise Error(f"a name must be a non-empty string, not {name!r}")
        if name in self.names:
            raise Error(f"the name {name!r} is taken, at {self.names[name].site.place}")
