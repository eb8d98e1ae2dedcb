"""The operators and methods of an `Array` that NumPy computes, from a copy on the host.

Ufuncs need only `__array__`. The operators are the copy's own, since NumPy's mixin would make
`a += 1` write in place and `[0] * count` an array, and would fail on a sparse matrix.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes

_Method: TypeAlias = Callable[..., Any]


def _unary(function: _Method) -> _Method:
    return lambda self: function(self.numpy())


def _binary(function: _Method, verb: str) -> _Method:
    def method(self: NumpyLike, other: Any) -> Any:
        try:
            return function(self.numpy(), other)
        except ValueError as error:
            raise Error(f"cannot {verb} {self.label}: {error}") from None

    return method


def _comparison(function: _Method) -> Any:
    return _binary(function, "compare")


def _both_ways(function: _Method) -> tuple[_Method, _Method]:
    """Return an arithmetic operator and its reflected form. `[()]` unwraps a scalar."""
    forward = _binary(lambda host, other: function(host[()], other), "compute with")

    def method(self: NumpyLike, other: Any) -> Any:
        defers = getattr(other, "__array_priority__", 0) > 0  # as CuPy's and SciPy's arrays ask
        return NotImplemented if defers else forward(self, other)

    return method, _binary(lambda host, other: function(other, host[()]), "compute with")


def _method(name: str, accumulates: bool = False) -> _Method:
    def method(self: NumpyLike, *args: Any, **kwargs: Any) -> Any:
        host = self.numpy()
        if accumulates and host.dtype == dtypes.BFLOAT16:  # in which a sum of ones stops at 256
            host = host.astype(dtypes.FLOAT32)
        return getattr(host, name)(*args, **kwargs)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"Return `numpy.ndarray.{name}` of a copy on the host."
    return method


class NumpyLike:
    """The half of `Array` whose results are NumPy's arrays and scalars.

    >>> a = graphc.array(np.float32([[1, 2], [3, 4]]), on="cpu")
    >>> (2 * a).tolist(), f"{a.mean():.2f}"
    ([[2.0, 4.0], [6.0, 8.0]], '2.50')
    """

    __slots__ = ()

    def numpy(self) -> np.ndarray:
        raise NotImplementedError

    @property
    def label(self) -> str:
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("reading an Array always copies it")
        return np.asarray(self.numpy(), dtype)

    @property
    def T(self) -> np.ndarray:
        """A copy on the host, with its axes reversed."""
        return self.numpy().T

    sum, prod = _method("sum", accumulates=True), _method("prod", accumulates=True)
    mean, cumsum = _method("mean", accumulates=True), _method("cumsum", accumulates=True)
    std, var = _method("std", accumulates=True), _method("var", accumulates=True)
    all, any, max, min = map(_method, ("all", "any", "max", "min"))
    argmax, argmin, argsort, nonzero = map(_method, ("argmax", "argmin", "argsort", "nonzero"))
    astype, clip, copy, round, tolist = map(_method, ("astype", "clip", "copy", "round", "tolist"))
    flatten, ravel, squeeze, transpose = map(_method, ("flatten", "ravel", "squeeze", "transpose"))

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __divmod__, __rdivmod__ = _both_ways(divmod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __contains__ = _comparison(operator.contains)
    __hash__ = object.__hash__  # so a key is found without waiting for its content
