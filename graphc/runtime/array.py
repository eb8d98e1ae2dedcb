"""`Array`: data on one context or several, perhaps still being computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import Error
from graphc.ir import dlpack, dtypes
from graphc.ir.dtypes import DType
from graphc.ir.host import as_host_array
from graphc.ir.sharding import Split
from graphc.ir.types import as_axis, with_axis
from graphc.public import Public
from graphc.runtime import foreign, registry
from graphc.runtime.context import Buffer, Context, Event
from graphc.runtime.cuda import interop
from graphc.runtime.foreign import NO_STREAM, ExportError
from graphc.runtime.interrupts import entry_point
from graphc.runtime.keys import contiguous_window, is_integer, wrapped
from graphc.runtime.numpy_like import NumpyLike
from graphc.runtime.printing import values_text


class Spread(NamedTuple):
    """An array's placement: in shards, or whole on each context."""

    contexts: tuple[Context, ...]
    split: Split | None = None

    def shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        split, numbers = self.split, range(len(self.contexts))
        return [shape if split is None else split.shape_of(shape, number) for number in numbers]


class Array(NumpyLike, Public):
    """Data on one context or several, as programs return it. Its content never changes.

    Reading it waits for the work that makes it, and no other. Operators, and methods such as
    `mean`, give NumPy's results, on the host.

    >>> a = graphc.array(np.float32([[1, 2], [3, 4]]), on="cpu")
    >>> a
    Array([[1., 2.],
           [3., 4.]], float32[2, 2] on cpu)
    >>> a[1].numpy()
    array([3., 4.], dtype=float32)
    """

    _public = """T all any argmax argmin argsort astype clip context copy cumsum dtype flatten
        from_shards item max mean min nbytes ndim nonzero numpy prod ravel ready reshape round shape
        shards size squeeze std sum sync to tolist transpose var"""
    __slots__ = ("__weakref__", "_loan", "buffer", "check", "dtype", "event", "shape")

    def __init__(
        self,
        buffer: Buffer,
        shape: tuple[int, ...],
        dtype: DType,
        event: Event,
        check: Callable[..., None] | None = None,
    ) -> None:
        self.buffer = buffer
        self.shape = shape
        self.dtype = dtype
        self.event = event
        self.check = check  # raises if a fault spoiled the content

    @staticmethod
    def from_shards(shards: Sequence[Array], axis: int | None = None) -> Array:
        """Return one array made of its shards along `axis`; or with no axis, of copies of it."""
        axis = check_shards(shards := list(shards) if isinstance(shards, Iterable) else [], axis)
        split = None if axis is None else Split(axis, tuple(each.shape[axis] for each in shards))
        return joined(shards, split)

    @property
    def shards(self) -> list[Array]:
        """The array that each of its contexts holds."""
        return [self]

    @property
    def spread(self) -> Spread:
        return Spread((self.buffer.context,))

    @property
    def context(self) -> Context:
        """The context that the array is on; or, of several, the first."""
        return self.buffer.context

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes that the elements take."""
        return self.size * self.dtype.itemsize

    @entry_point
    def ready(self) -> bool:
        """Return whether the array can be read without waiting."""
        return all(shard.event.is_done() for shard in self.shards)

    @entry_point
    def sync(self) -> Array:
        """Wait until the array is computed, and return it."""
        for shard in self.shards:
            shard.event.wait()
            if shard.check is not None and not shard.buffer.failures:
                shard.check()
            if shard.buffer.failures:
                raise Error(*shard.buffer.failures[0].args)
        return self

    @entry_point
    def numpy(self) -> np.ndarray:
        """Return a copy on the host, once the array is computed."""
        self.sync()
        return self.context.download(self.buffer).view(self.dtype).reshape(self.shape)

    def item(self) -> Any:
        """Return the array's one element as a Python number."""
        if self.size != 1:
            raise Error(f"an array of shape {self.shape} is not one number")
        return self.numpy().item()

    @entry_point
    def to(self, context: Any) -> Array:
        """Return the same data on another context, or a copy on each of several. Does not wait."""
        return arranged(self, Spread(tuple(registry.contexts(context))))

    def __getitem__(self, key: Any) -> Array:
        """Index as NumPy does. A contiguous part is a view; any other is gathered on the host."""
        if window := contiguous_window(self.shape, key if isinstance(key, tuple) else (key,)):
            start, shape = window
            itemsize = self.dtype.itemsize
            view = self.buffer.view(start * itemsize, math.prod(shape) * itemsize)
            return Array(view, shape, self.dtype, self.event, self.check)
        return self._gathered(key)

    def reshape(self, *shape: Any) -> Array:
        """Return the same elements in another shape, as NumPy does. On one context it is a view."""
        try:
            extents = np.broadcast_to(0, self.size).reshape(*shape).shape
        except (TypeError, ValueError) as error:
            raise Error(str(error)) from None
        whole = self if self.spread.split is None else self.to(self.context)
        shards = [Array(x.buffer, extents, x.dtype, x.event, x.check) for x in whole.shards]
        return joined(shards, None)

    def _gathered(self, key: Any) -> Array:
        try:
            return array(self.numpy()[key], on=self.context)
        except (IndexError, TypeError, ValueError) as error:
            raise Error(str(error)) from None

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __dlpack_device__(self) -> dlpack.Device:
        return foreign.device_of(self.context)

    @entry_point
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: dlpack.Device | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Return a DLPack capsule. The arguments are those of the array API standard."""
        own, lent = foreign.device_of(self.context), self
        device = own if dl_device is None else (int(dl_device[0]), dl_device[1])
        if device not in (own, dlpack.HOST):
            raise ExportError(
                f"{self.label} cannot go to the device {device}: move it with .to(...)"
            )
        if stream is not None and (not is_integer(stream) or stream < NO_STREAM):
            raise ExportError(
                f"a stream must be None, -1 or a CUDA stream's handle, not {stream!r}"
            )
        if is_copy := bool(copy) or device != own or self.spread.split is not None:
            if copy is False:
                raise ExportError(f"{self.label} cannot be handed over without a copy")
            if device == dlpack.HOST:
                host = self.numpy()
                tensor = dlpack.Tensor.of(host.__array_interface__, host, host.dtype)
                return dlpack.to_capsule(tensor, device, max_version, is_copy=True)
            whole = self.to(self.context)
            buffer = duplicate(whole.buffer)
            lent = Array(buffer, self.shape, self.dtype, self.context.record(), whole.check)
        if device == dlpack.HOST or lent.check is not None:
            lent.sync()  # a consumer has no way to hear of a fault later
        elif stream != NO_STREAM and not lent.event.is_done():
            interop.of(lent.context).hold_back(stream, until=lent.event)
        if lent.buffer.failures:
            lent.sync()
        tensor = foreign.lend(lent.buffer, lent.shape, lent.dtype)
        return dlpack.to_capsule(tensor, device, max_version, is_copy)

    @property
    @entry_point
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """The array's description. It waits, since some consumers ignore this protocol's stream."""
        # This protocol's consumers hold the array itself, so the loan ends with it.
        if not hasattr(self, "_loan"):
            if foreign.device_of(self.context) == dlpack.HOST or self.spread.split is not None:
                raise AttributeError(f"{self.label} is not whole on one GPU")
            if self.dtype == dtypes.BFLOAT16:
                raise AttributeError("the CUDA array interface has no bfloat16: use DLPack")
            tensor = foreign.lend(self.sync().buffer, self.shape, self.dtype)
            self._loan = tensor if self.size else replace(tensor, address=0)
        return {**self._loan.interface, "stream": None}

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype not in dtypes.INTEGERS:
            raise TypeError(f"only an integer scalar is an index, and this is {self.label}")
        return int(self)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.numpy(), self.spread)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __str__(self) -> str:
        return values_text(self) if self.shape else str(self.numpy())

    @entry_point
    def __repr__(self) -> str:
        try:
            if self.check is not None:
                self.check(clear=False)  # a debugger's look must not keep a fault from being raised
            values = values_text(self, separator=", ", prefix="Array(")
        except Exception as error:
            values = f"<unreadable: {error}>"
        return f"Array({values}, {self._description})"

    @property
    def label(self) -> str:
        """The array as errors name it: without its values, which would have to be waited for."""
        return f"Array({self._description})"

    @property
    def _description(self) -> str:
        contexts, split = self.spread
        how = "" if split is None else f", split along axis {split.axis}"
        return f"{self.dtype}{list(self.shape)} on {', '.join(map(str, contexts))}{how}"


class _Distributed(Array):
    """An array on several contexts. Its own buffer and event are those of the first shard."""

    __slots__ = ("_shards", "_spread")

    def __init__(self, shards: Sequence[Array], split: Split | None) -> None:
        first = shards[0]
        shape = first.shape if split is None else split.whole_shape(first.shape)
        super().__init__(first.buffer, shape, first.dtype, first.event, first.check)
        self._shards, self._spread = shards, Spread(tuple(x.context for x in shards), split)

    @property
    def shards(self) -> list[Array]:
        return list(self._shards)

    @property
    def spread(self) -> Spread:
        return self._spread

    def numpy(self) -> np.ndarray:
        if (split := self._spread.split) is None:
            return self._shards[0].numpy()
        return np.concatenate([shard.numpy() for shard in self._shards], split.axis)

    def __getitem__(self, key: Any) -> Array:
        if (split := self._spread.split) is None:
            return joined([shard[key] for shard in self._shards], None)
        items = key if isinstance(key, tuple) else (key,)
        if len(items) > split.axis and all(map(is_integer, items[: split.axis + 1])):
            index = wrapped(items[split.axis], split.axis, self.shape[split.axis])
            shard, own = next(
                x for x in zip(self._shards, split.ranges, strict=True) if index in x[1]
            )
            return shard[with_axis(items, split.axis, index - own.start)]
        if split.axis and len(items) == 1 and (is_integer(key) or isinstance(key, slice)):
            return joined([x[key] for x in self._shards], split.along(split.axis - is_integer(key)))
        return self._gathered(key)


@entry_point
def array(data: Any, *, on: Any = None, axis: int | None = None, dtype: Any = None) -> Array:
    """Copy `data` to a context. On several it is split along `axis`, or else replicated.

    >>> [shard.shape for shard in graphc.array(np.zeros((5, 3)), on="cpu/2", axis=0).shards]
    [(3, 3), (2, 3)]
    """
    contexts = tuple(registry.contexts(on))
    data = accepted(data, None if dtype is None else dtypes.as_dtype(dtype))
    axis = None if axis is None else as_axis(axis, data.ndim)
    if axis is None or len(contexts) == 1:
        return arranged(data, Spread(contexts))
    return arranged(data, Spread(contexts, Split.evenly(axis, data.shape[axis], len(contexts))))


@entry_point
def _unpickled(data: np.ndarray, spread: Spread) -> Array:
    return arranged(data, spread)


def accepted(data: Any, dtype: DType | None) -> Array | np.ndarray:
    """Return `data` in `dtype`. It stays on its device, unless it needs a cast or a new layout."""
    if not isinstance(data, (Array, np.ndarray)) and (copy := foreign.copy_from_gpu(data)):
        data = Array(copy.buffer, copy.shape, copy.dtype, copy.event) if copy.is_plain else copy
    if isinstance(data, Array) and (dtype is None or dtype == data.dtype):
        return data
    return as_host_array(data, dtype)


def joined(shards: Sequence[Array], split: Split | None) -> Array:
    return shards[0] if len(shards) == 1 else _Distributed(shards, split)


def check_shards(shards: Sequence[Array], axis: int | None) -> int | None:
    """Check that shards differ only in size along `axis`, and return it counted from the front."""
    if not shards or not all(type(shard) is Array for shard in shards):
        raise Error("expected a list of Arrays, each on one context; graphc.array makes them")
    first = shards[0]
    axis = None if axis is None else as_axis(axis, first.ndim)
    for shard in shards:
        a, b = (x.shape if axis is None else with_axis(x.shape, axis) for x in (first, shard))
        if (a, first.ndim, first.dtype) != (b, shard.ndim, shard.dtype):
            raise Error(f"the parts do not match: {first.label} and {shard.label}")
    return axis


def arranged(data: Array | np.ndarray, spread: Spread) -> Array:
    """Return `data`, placed as `spread` says."""
    if isinstance(data, Array) and data.spread == spread:
        return data
    check = data.check if isinstance(data, Array) else None
    pairs = zip(buffers_for(data, spread), spread.shapes(data.shape), strict=True)
    shards = [Array(x, shape, data.dtype, x.context.record(), check) for x, shape in pairs]
    return joined(shards, spread.split)


def buffers_for(data: Array | np.ndarray, spread: Spread, copy: bool = False) -> list[Buffer]:
    """Return aligned buffers that hold `data` as `spread` says. Unless `copy`, perhaps its own."""
    contexts, split = spread
    if isinstance(data, Array):
        if data.spread == spread:
            return [_usable(shard.buffer, copy) for shard in data.shards]
        if all(
            each is None or each.is_contiguous(data.shape) for each in (split, data.spread.split)
        ):
            wanted = zip(contexts, _byte_ranges(data, spread), strict=True)
            return [_fetch(data, context, bytes_, copy) for context, bytes_ in wanted]
        if split and data.spread.split is None and data.size:
            pairs = zip(contexts, split.ranges, strict=True)
            return [
                _fetch(x := _slab(data, split.axis, own), to, range(x.nbytes), False)
                for to, own in pairs
            ]
        data = data.numpy()
    if split is None:
        return [context.upload(data) for context in contexts]
    shards = np.split(data, [each.stop for each in split.ranges[:-1]], split.axis)
    return [context.upload(shard) for context, shard in zip(contexts, shards, strict=True)]


def _slab(data: Array, axis: int, own: range) -> Array:
    """Copy a range along an inner axis, on the array's own context."""
    context, shape = data.context, with_axis(data.shape, axis, len(own))
    stride, rows = math.prod(shape[axis + 1 :]) * data.dtype.itemsize, math.prod(shape[:axis])
    buffer = context.allocate(rows * len(own) * stride)
    if own:
        context.copy_rows(buffer, data.buffer.view(0, data.nbytes), rows, own.start * stride)
    return Array(buffer, shape, data.dtype, context.record(), data.check)


def duplicate(buffer: Buffer) -> Buffer:
    copy = buffer.context.allocate(buffer.nbytes)
    buffer.context.copy(copy, buffer)
    return copy


def _usable(buffer: Buffer, copy: bool) -> Buffer:
    return duplicate(buffer) if copy or not buffer.is_aligned else buffer


def _byte_ranges(data: Array, spread: Spread) -> list[range]:
    """Return the range of the whole array's bytes that each context has."""
    if spread.split is None:
        return [range(data.nbytes)] * len(spread.contexts)
    stride = math.prod(data.shape[spread.split.axis + 1 :]) * data.dtype.itemsize
    return [range(each.start * stride, each.stop * stride) for each in spread.split.ranges]


def _fetch(data: Array, context: Context, wanted: range, copy: bool) -> Buffer:
    """Return a range of an array's bytes on a context, from whichever shards have them."""
    held = list(zip(data.shards, _byte_ranges(data, data.spread), strict=True))
    for shard, own in held:
        if shard.context is context and own.start <= wanted.start and wanted.stop <= own.stop:
            return _usable(shard.buffer.view(wanted.start - own.start, len(wanted)), copy)
    buffer = context.allocate(len(wanted))
    for shard, own in held if data.spread.split else held[:1]:
        if common := range(max(own.start, wanted.start), min(own.stop, wanted.stop)):
            source = shard.buffer.view(common.start - own.start, len(common))
            context.wait_for(shard.event)
            context.copy(buffer.view(common.start - wanted.start, len(common)), source)
            shard.context.hold(source, until=context.record())
    return buffer
