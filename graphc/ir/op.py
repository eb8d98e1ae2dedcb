"""The base class of ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from graphc.errors import Error
from graphc.ir import dims
from graphc.ir.dims import Dim, Size
from graphc.ir.reduce_shape import ReduceShape
from graphc.ir.scalar import Element, Scalar
from graphc.ir.sharding import Partition
from graphc.ir.types import Shape, TensorType


class Kind(Enum):
    """How an op takes part in fusion."""

    STORED = auto()  # already in memory: an input, a param or an array constant
    VIEW = auto()  # an index map or a literal: free, and repeated wherever it is read
    MAP = auto()  # arithmetic on single elements
    REDUCTION = auto()
    ANCHOR = auto()  # has a template of its own, which other nodes can at most join


@dataclass(frozen=True)
class Op:
    """All that the compiler knows of one primitive. Its fields are its attributes.

    Ops with the same text give the same value on the same operands.
    """

    kind: ClassVar[Kind]

    # Traits, which passes and the fuser ask about in place of the op's class.
    is_composite: ClassVar[bool] = False  # a pass replaces it, so it has no reference of its own
    is_macro: ClassVar[bool] = False  # it is `expanded` as soon as its sizes are bound
    is_elementwise: ClassVar[bool] = False  # each element comes from its operands' same elements
    is_contraction: ClassVar[bool] = False  # it sums products, as mixed precision may narrow
    is_linear: ClassVar[bool] = False  # in its floats together, as views are without saying so
    is_broadcast: ClassVar[bool] = False  # it repeats one number, or a smaller operand
    is_permutation: ClassVar[bool] = False  # it moves each element of one operand exactly once
    is_slice: ClassVar[bool] = False  # it is a view of a part of one operand
    is_hint: ClassVar[bool] = False  # it guides sharding, and is dropped afterwards
    is_barrier: ClassVar[bool] = False  # its readers are not fused with what makes its operand
    is_stored: ClassVar[bool] = False  # a map that is computed once, and left in memory
    is_recomputed: ClassVar[bool] = False  # it is never kept from one step or call to the next
    is_inlined: ClassVar[bool] = False  # an anchor computes it, and the maps that lead there
    has_effect: ClassVar[bool] = False  # it passes its first operand on, and does more beside
    is_step_slice: ClassVar[bool] = False  # its buffer is a slice, at the step in its last operand
    keeps_bytes: ClassVar[bool] = False  # its result has the bytes of its one operand
    pads: ClassVar[bool] = False  # a view that shows zeros beyond its operand
    reads_once: ClassVar[bool] = False  # a view that reads no element of an operand twice
    takes_buffers: ClassVar[bool] = False  # its kernel needs every operand whole in memory
    writes_in_place: ClassVar[bool] = False  # it writes its last operand's rows over its first
    combine: ClassVar[str] = "add"  # the elementwise function that joins its partial results

    @property
    def name(self) -> str:
        """The operation that makes this op again from its operands and `arguments`."""
        raise NotImplementedError

    @property
    def arguments(self) -> dict[str, Any]:
        return self.attributes

    @property
    def attributes(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def cost(self) -> int:
        """Roughly, the instructions that one element takes."""
        return 0

    @property
    def is_addition(self) -> bool:
        return False

    @property
    def uniform_value(self) -> Any:
        """The number in every element, if the op is a literal of one number. Otherwise None."""
        return None

    def infer(self, *operands: Any, **_: Any) -> TensorType:
        """Return the result's type, given the operands'. Raise `Error` if they do not fit."""
        raise NotImplementedError

    def reference(self, *operands: Any, **_: Any) -> Any:
        """Compute the result, or a tuple of them, with NumPy. This is what the op means."""
        raise NotImplementedError

    def evaluate(self, *operands: Any) -> Any:
        """Return the `reference` as an array, where NumPy would give a scalar, or as a tuple."""
        result = self.reference(*operands)
        return result if isinstance(result, tuple) else np.asarray(result)

    def expanded(self, *operands: Any, **_: Any) -> Any:
        """Build the result, or a tuple of them, from simpler ops."""
        raise NotImplementedError

    def simplified(self, *type_operands: Any, **_: Any) -> Any:
        """Return a simpler value that has the same bits as the result, or None."""
        return None

    def on_empty(self, *type_operands: Any, **_: Any) -> Any:
        """Return the result if an operand has no elements, or None if a kernel must make it."""
        return None

    def can_fold(self, *constants: Any, **_: Any) -> bool:
        """Whether it may be replaced by its `reference` on these constant operands."""
        return not self.is_composite and not self.is_hint

    def vjp(self, *slot_grad_out_operands: Any, **_: Any) -> Any:
        """Return the gradient for operand `slot`, given `grad` for the result `out`.

        None stands for zero, and NotImplemented for the VJP of the `expanded` form. Of several
        results, `out` is one: the VJP is linear, so they can be pulled back one at a time.
        """
        raise Error(f"{self.name} has no gradient")

    def leaves_out(self, slot: int) -> bool:
        """Whether some elements of this operand may reach no result, and so get zero gradients."""
        return False

    def gated(self, *is_taken_operands: Any, **_: Any) -> Any:
        """Build the result in a branch, so that it has no effect and no fault unless `is_taken`.

        None stands for the op as it is.
        """
        return None

    def batch(self, length: Size) -> Op | None:
        """Return this op for operands and a result with a new first axis, or None."""
        return None

    def vmap(self, *operands: Any, **_: Any) -> Any:
        """Build the batched result, or a list of them, from `Examples` of which some may be shared.

        NotImplemented stands for `batch` on stacked operands, or for the `expanded` form.
        """
        return NotImplemented

    def shard(self, *slot_split_operands: Any, **_: Any) -> Partition | None:
        """Say how to work on shards when operand `slot` is `split`. None if it must be gathered."""
        return None

    def shifted(self, *start_shards: Any, **_: Any) -> Any:
        """Build the result from a shard that begins at `start`, if the partition `is_shifted`."""
        raise NotImplementedError

    def lower(self, at: Element) -> Scalar:
        """Return the expression for one element of a view or a map."""
        raise NotImplementedError

    def reduce_shape(self, x: TensorType) -> ReduceShape:
        """Return the operand's shape as a reduction or a cumulative sum sees it."""
        raise NotImplementedError

    def rereads(self, slot: int) -> bool:
        """Whether tile after tile reads this operand, which must therefore be in memory."""
        return False

    def regenerated(self, operands: Sequence[int]) -> Sequence[int]:
        """Return the operands that are too large to store, and so are computed by each reader."""
        return ()

    def is_free(self, *operands: Any, **_: Any) -> bool:
        """Whether, on these types, it is always better repeated in its readers than stored."""
        return self.kind is Kind.VIEW

    def expression_size(self, *operands: Any, **_: Any) -> int:
        """Estimate how many nodes one element adds to an expression, given the operands' types."""
        return 1

    def loops(self, of_operands: frozenset[str]) -> frozenset[str]:
        """Return the scans with whose steps the result changes."""
        return of_operands

    def resized(self, shape: Shape) -> Op:
        """Return this op for a shard of the result that has `shape`."""
        changes: dict[str, Any] = {"shape": shape} if "shape" in self.attributes else {}
        return dataclasses.replace(self, **changes) if changes else self

    def named_sizes(self) -> Iterator[str]:
        for attribute in self.attributes.values():
            for item in attribute if isinstance(attribute, tuple) else (attribute,):
                if isinstance(item, Dim):
                    yield from sorted(dims.names_in(item))

    def bound(self, sizes: Mapping[str, Size]) -> Op:
        """Return this op with numbers, or bounded sizes, in place of named sizes."""
        if next(self.named_sizes(), None) is None:
            return self
        changes = _map_sizes(self.attributes, lambda size: dims.substitute(size, sizes))
        return dataclasses.replace(self, **changes)

    def fingerprint(self, sizes: Mapping[str, int], *operands: TensorType) -> str | None:
        """Return all that a plan takes from the op, alike in every process. None if not known."""
        return f"{type(self).__name__} {self.text}"

    @cached_property
    def text(self) -> str:
        return str(self)

    def __str__(self) -> str:
        attributes = ", ".join(f"{key}={value}" for key, value in self.attributes.items())
        return f"{self.name}[{attributes}]" if attributes else self.name


def _map_sizes(attributes: dict[str, Any], change: Callable[[Dim], Size]) -> dict[str, Any]:
    def changed(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(changed, item))
        return change(item) if isinstance(item, Dim) else item

    return {key: changed(attribute) for key, attribute in attributes.items()}
