"""`Value`: a node's output, with NumPy's operators."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from graphc import ops
from graphc.errors import Error
from graphc.ir.dims import Size
from graphc.ir.dtypes import DType
from graphc.ir.op import Op
from graphc.ir.site import Site
from graphc.ir.types import Shape, TensorType
from graphc.public import Public

if TYPE_CHECKING:
    from graphc.ops.builder import Builder


class _Operator:
    """A Python operator that calls an elementwise function, which is looked up at the call."""

    def __init__(self, function: str, reflected: bool = False) -> None:
        self._function = function
        self._order = -1 if reflected else 1

    def __get__(self, value: Value | None, owner: type) -> Any:
        def apply(*others: Any) -> Any:
            return getattr(ops.elementwise, self._function)(*(value, *others)[:: self._order])

        return apply


def _both_ways(function: str) -> tuple[Any, Any]:
    return _Operator(function), _Operator(function, reflected=True)


class Value(Public):
    """The output of one node of a graph. It holds no data: compile it and call the program."""

    _public = "T astype at dtype graph mT max mean min named ndim reshape shape size sum transpose"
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
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return self.type.size

    @property
    def T(self) -> Value:
        return ops.movement.transpose(self)

    @property
    def mT(self) -> Value:
        return ops.movement.matrix_transpose(self)

    @property
    def at(self) -> ops.subscript.At:
        """`x.at[key].set(v)` and `.add(v)` give a copy of x with that part changed."""
        return ops.subscript.At(self)

    def named(self, name: str) -> Value:
        """This value, now known to its graph, to errors and to kernels as `name`."""
        self.graph.name_value(self, name)
        return self

    def astype(self, dtype: Any) -> Value:
        return ops.passing.astype(self, dtype)

    def reshape(self, *shape: Any) -> Value:
        return ops.movement.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Value:
        return ops.movement.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def sum(self, axis: Any = None, **options: Any) -> Value:
        return ops.reduce.sum(self, axis, **options)

    def mean(self, axis: Any = None, **options: Any) -> Value:
        return ops.reduce.mean(self, axis, **options)

    def max(self, axis: Any = None, **options: Any) -> Value:
        return ops.reduce.max(self, axis, **options)

    def min(self, axis: Any = None, **options: Any) -> Value:
        return ops.reduce.min(self, axis, **options)

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("pow")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("bitwise_left_shift")
    __rshift__, __rrshift__ = _both_ways("bitwise_right_shift")
    __lt__, __gt__ = _Operator("less"), _Operator("greater")
    __le__, __ge__ = _Operator("less_equal"), _Operator("greater_equal")
    __eq__, __ne__ = _Operator("equal"), _Operator("not_equal")
    __neg__, __pos__ = _Operator("negative"), _Operator("positive")
    __abs__, __invert__ = _Operator("abs"), _Operator("bitwise_invert")
    __hash__ = object.__hash__  # a node has one Value, so values serve as keys

    def __matmul__(self, other: Any) -> Value:
        return ops.linalg.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Value:
        return ops.linalg.matmul(other, self)

    def __getitem__(self, key: Any) -> Value:
        return ops.subscript.getitem(self, key)

    def __setitem__(self, key: Any, new: Any) -> NoReturn:
        raise Error("values never change: write x = x.at[key].set(new)")

    def __iter__(self) -> Iterator[Value]:
        return iter(ops.slicing.unstack(self))

    def __bool__(self) -> NoReturn:
        raise Error(f"{self!r} is neither true nor false until it is computed: use graphc.where")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(f"{self!r} holds no data: compile it and call the program")

    __float__ = __int__ = __array__

    def __repr__(self) -> str:
        return f"Value({self.site.label}: {self.type})"
