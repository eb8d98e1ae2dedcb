"""NumPy's indexing, `x[key]` and `x.at[key]`, in terms of slices, gathers and scatters."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dims, dtypes
from graphc.ir.dims import Dim, Size
from graphc.ir.host import as_numbers
from graphc.ir.types import Shape, product, with_axis
from graphc.ops import elementwise, promotion
from graphc.ops.core import Value
from graphc.ops.creation import State
from graphc.ops.indexing import Scatter, as_checked_index, flat_index, take_checked
from graphc.ops.movement import Reshape, broadcast_to, moveaxis, reshape
from graphc.ops.operation import located
from graphc.ops.scan import Carry
from graphc.ops.scatter_reduce import scattered
from graphc.ops.slicing import narrow, overlay, resolve_slice
from graphc.ops.vocabulary import method

_LEAST_BYTES = 1 << 20  # below which a copy takes less than a scatter's sort
_LEAST_RATIO = 8  # the array is at least so many times the part that changes


class _Selection:
    """The part of x that a key selects: first by slices and integers, then by index arrays."""

    def __init__(self, x: Value, key: Any) -> None:
        items = _expand(key if isinstance(key, tuple) else (key,), x)
        self.cuts: list[tuple[Value, int, Size, int]] = []  # the array before each cut, and where
        shape: list[Size] = []
        arrays: dict[int, Value] = {}
        axis = self.reach = 0  # the axes from `reach` on are selected whole
        for item in items:
            if item is None:
                shape.append(1)
            elif item is not Ellipsis:
                extent = x.shape[axis]
                if _is_array(item):
                    arrays[len(shape)] = as_checked_index(item, x, extent)
                    shape.append(extent)
                    self.reach = axis + 1
                else:
                    start, size, step = _resolve(item, extent, axis)
                    self.cuts.append((x, axis, start, step))
                    x = narrow(x, axis, start, size, step)
                    is_whole = isinstance(item, slice) and (start, size, step) == (0, extent, 1)
                    self.reach = self.reach if is_whole else axis + 1
                    shape += [size] if isinstance(item, slice) else []
                axis += 1
        self.cut_shape = x.shape
        self.part = reshape(x, shape)
        self.indices: Value | None = None
        if arrays:
            self._merge_indexed_axes(arrays, items)

    def _merge_indexed_axes(self, arrays: dict[int, Value], items: list[Any]) -> None:
        # As in NumPy: indices that stand together leave their result there, others in front.
        picks = [n for n, item in enumerate(items) if not _is_basic(item)]
        are_together = picks[-1] - picks[0] == len(picks) - 1
        self.sources = list(arrays)
        self.axis = self.sources[0] if are_together else 0
        self.targets = range(self.axis, self.axis + len(arrays))
        moved = moveaxis(self.part, self.sources, self.targets)
        self.moved_shape = shape = moved.shape
        sizes = shape[self.axis : self.targets.stop]
        self.part = reshape(
            moved, (*shape[: self.axis], product(sizes), *shape[self.targets.stop :])
        )
        self.indices = flat_index(list(arrays.values()), sizes)

    @property
    def shape(self) -> Shape:
        if self.indices is None:
            return self.part.shape
        return with_axis(self.part.shape, self.axis, *self.indices.shape)

    def is_scatter_into(self, x: Value) -> bool:
        """Whether `put` is one scatter into x itself, with no cut or transpose around it."""
        is_uncut = self.indices is not None and self.cut_shape == x.shape
        return is_uncut and self.sources == list(self.targets)

    def get(self) -> Value:
        if self.indices is None:
            return self.part
        return take_checked(self.part, self.indices, self.axis)

    def put(self, new: Any, reduction: str | None) -> Value:
        """Return all of x, with `new` joined to the selection by a `reduction`, or in its place."""
        if self.indices is None:
            part = broadcast_to(
                promotion.as_value(new, self.part, self.part.dtype), self.part.shape
            )
            part = getattr(elementwise, reduction)(self.part, part) if reduction else part
        else:
            part = scattered(self.part, self.indices, new, self.axis, reduction)
            part = moveaxis(reshape(part, self.moved_shape), self.targets, self.sources)
        part = reshape(part, self.cut_shape)
        for whole, axis, start, step in reversed(self.cuts):
            is_all = (start, step, part.shape) == (0, 1, whole.shape)
            part = part if is_all else overlay(whole, part, axis, start, step)
        return part


@method
@located
def getitem(x: Value, key: Any) -> Value:
    return _Selection(x, key).get()


@method
@located
def at(x: Value, key: Any, new: Any, reduction: str | None) -> Value:
    selection = _Selection(x, key)
    if _is_worth_scattering(x, selection):
        return _scattered_rows(x, key, selection, new, reduction)
    return selection.put(new, reduction)


def _is_worth_scattering(x: Value, selection: _Selection) -> bool:
    """Whether a small part of a large param or carry changes, and `put` would copy all of it."""
    source, count = x, product(selection.shape)
    while isinstance(source.op, Reshape | Scatter):  # earlier updates
        source = source.operands[0]
    if not (
        isinstance(source.op, State | Carry) and isinstance(x.size, int) and isinstance(count, int)
    ):
        return False
    is_small_part = 0 < count * _LEAST_RATIO <= x.size and x.type.nbytes >= _LEAST_BYTES
    # Merging its axes would undo a split among contexts.
    return is_small_part and not (selection.is_scatter_into(x) or x.graph.stored_axes)


def _scattered_rows(
    x: Value, key: Any, selection: _Selection, new: Any, reduction: str | None
) -> Value:
    """Update x as a matrix, by one scatter that can work in place. The key selects its rows."""
    outer, inner = x.shape[: selection.reach], x.shape[selection.reach :]
    numbers = reshape(x.graph.arange(product(outer)), (*outer, *[1] * len(inner)))
    rows = reshape(_Selection(numbers, key).get(), -1)
    updates = broadcast_to(promotion.as_value(new, x, x.dtype), selection.shape)
    matrix = reshape(x, (product(outer), product(inner)))
    return reshape(
        scattered(matrix, rows, reshape(updates, (rows.size, -1)), 0, reduction), x.shape
    )


def _is_basic(item: Any) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice)


def _is_array(item: Any) -> bool:
    return isinstance(item, Value | np.ndarray)


def _expand(key: tuple[Any, ...], x: Value) -> list[Any]:
    """Return the key with a slice for every axis that it leaves out, and masks as index arrays."""
    items = [_as_item(item) for item in key]
    if (ellipses := sum(item is Ellipsis for item in items)) > 1:
        raise Error("an index can hold only one '...'")
    used = sum(_axes_used(item) for item in items)
    if used > x.ndim:
        raise Error(f"{used} indices are too many for {x.ndim} dimensions")
    expanded: list[Any] = []
    for item in items if ellipses else [*items, Ellipsis]:
        if item is Ellipsis:
            expanded += [item, *[slice(None)] * (x.ndim - used)]
        elif _is_mask(item):
            axis = sum(map(_axes_used, expanded))
            if item.ndim == 0 or item.shape != x.shape[axis : axis + item.ndim]:
                raise Error(f"a mask of shape {item.shape} does not fit at axis {axis}")
            expanded += np.nonzero(item)
        else:
            expanded.append(item)
    return expanded


def _as_item(item: Any) -> Any:
    if isinstance(item, Value):
        if item.dtype == dtypes.BOOL:
            raise Error("a computed mask would give a shape that depends on data: use graphc.where")
        return item
    if _is_basic(item) or type(item) in (int, Dim):
        return item
    return int(item) if isinstance(item, np.integer) else as_numbers(item)


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == dtypes.BOOL


def _axes_used(item: Any) -> int:
    return 0 if item is None or item is Ellipsis else item.ndim if _is_mask(item) else 1


def _resolve(item: slice | Size, extent: Size, axis: int) -> tuple[Size, Size, int]:
    if isinstance(item, slice):
        return resolve_slice(item, extent)
    if isinstance(item, int) and isinstance(extent, int) and not -extent <= item < extent:
        raise Error(f"index {item} is outside axis {axis}, of size {extent}")
    return dims.from_front(item, extent), 1, 1
