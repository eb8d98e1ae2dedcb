"""`Array`: data on a context, perhaps still being computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.host import as_host_array
from graphc.runtime.context import Buffer, Context, Event
from graphc.runtime.registry import one_context


class Array:
    """Its content never changes. Reading it waits for the work that makes it, and no other."""

    __slots__ = ("__weakref__", "_check", "_event", "buffer", "dtype", "shape")

    def __init__(
        self,
        buffer: Buffer,
        shape: tuple[int, ...],
        dtype: DType,
        event: Event,
        check: Callable[[], None] | None = None,
    ) -> None:
        self.buffer = buffer
        self.shape = shape
        self.dtype = dtype
        self._event = event
        self._check = check  # raises if a fault spoiled the content

    @property
    def context(self) -> Context:
        return self.buffer.context

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def ready(self) -> bool:
        """Whether it can be read without waiting."""
        return self._event.is_done()

    def sync(self) -> Array:
        """Wait until it is computed."""
        self._event.wait()
        if self._check is not None:
            self._check()
        return self

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        self.sync()
        return self.context.download(self.buffer, self._event).view(self.dtype).reshape(self.shape)

    def item(self) -> Any:
        if self.size != 1:
            raise Error(f"an array of shape {self.shape} is not one number")
        return self.numpy().item()

    def to(self, context: Any) -> Array:
        """The same data on another context."""
        target = one_context(context)
        return self if target is self.context else array(self.numpy(), on=target)

    def __getitem__(self, key: Any) -> Array:
        """As in NumPy. A contiguous part is a view; any other is gathered on the host."""
        if window := _contiguous_window(self.shape, key if isinstance(key, tuple) else (key,)):
            start, shape = window
            itemsize = self.dtype.itemsize
            view = self.buffer.view(start * itemsize, math.prod(shape) * itemsize)
            return Array(view, shape, self.dtype, self._event, self._check)
        try:
            return array(self.numpy()[key], on=self.context)
        except IndexError as error:
            raise Error(str(error)) from None

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("reading an Array always copies it")
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __str__(self) -> str:
        return str(self.numpy())

    def __repr__(self) -> str:
        return f"Array({self.dtype}{list(self.shape)} on {self.context})"


def array(data: Any, *, on: Any = None, dtype: Any = None) -> Array:
    """A copy of `data` on a context."""
    context = one_context(on)
    host = as_host_array(data, None if dtype is None else dtypes.as_dtype(dtype))
    return Array(context.upload(host), host.shape, host.dtype, context.record())


def _contiguous_window(
    shape: tuple[int, ...], key: tuple[Any, ...]
) -> tuple[int, tuple[int, ...]] | None:
    """The first element and the shape that integers, and then perhaps one slice, select."""
    if len(key) > len(shape):
        return None
    start = 0
    for axis, (item, extent) in enumerate(zip(key, shape, strict=False)):
        stride = math.prod(shape[axis + 1 :])
        if isinstance(item, int | np.integer) and not isinstance(item, bool):
            if not -extent <= item < extent:
                raise Error(f"index {item} is outside axis {axis}, of size {extent}")
            start += int(item) % extent * stride
        elif isinstance(item, slice) and axis == len(key) - 1 and item.step in (None, 1):
            rows = range(extent)[item]
            return start + rows.start * stride, (len(rows), *shape[axis + 1 :])
        else:
            return None
    return start, shape[len(key) :]
