"""The base class of ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar

from graphc.errors import Error
from graphc.ir import dims
from graphc.ir.dims import Dim, Size
from graphc.ir.scalar import Element, Scalar
from graphc.ir.sharding import Partition
from graphc.ir.types import Shape, TensorType


class Kind(Enum):
    """How an op takes part in fusion."""

    STORED = auto()  # already in memory: an input, a param or an array constant
    VIEW = auto()  # an index map or a literal: free, and repeated wherever it is read
    MAP = auto()  # arithmetic on single elements
    REDUCTION = auto()
    ANCHOR = auto()  # has a template of its own


@dataclass(frozen=True)
class Op:
    """All that the compiler knows of one primitive. Its fields are its attributes.

    Ops with the same text give the same value on the same operands.
    """

    kind: ClassVar[Kind]
    is_composite: ClassVar[bool] = False  # a pass replaces it, so it has no reference of its own
    pads: ClassVar[bool] = False  # of a view: whether it shows zeros beyond its operand
    takes_epilogue: ClassVar[bool] = False  # of an anchor: whether maps on its result can join it

    @property
    def name(self) -> str:
        """The operation that makes this op again from its operands and `arguments`."""
        raise NotImplementedError

    @property
    def arguments(self) -> dict[str, Any]:
        return self.attributes

    @property
    def cost(self) -> int:
        """Roughly, the instructions that one element takes."""
        return 0

    @property
    def attributes(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def infer(self, *operands: Any, **_: Any) -> TensorType:
        """The result's type, given the operands' types. Raises `Error` if they do not fit."""
        raise NotImplementedError

    def reference(self, *operands: Any, **_: Any) -> Any:
        """The result, computed by NumPy. This is the op's meaning, and what `cpu` runs."""
        raise NotImplementedError

    def vjp(self, *slot_grad_out_operands: Any, **_: Any) -> Any:
        """The gradient for operand `slot`, given `grad` for the result `out`.

        None stands for zero, and NotImplemented for the gradient of the `expanded` form.
        """
        raise Error(f"{self.name} has no gradient")

    def expanded(self, *operands: Any, **_: Any) -> Any:
        """The result, built of simpler ops."""
        raise NotImplementedError

    def rereads(self, slot: int) -> bool:
        """Whether tile after tile reads this operand, which must therefore be in memory."""
        return False

    def lower(self, at: Element) -> Scalar:
        """One element of a view or a map."""
        raise NotImplementedError

    def shard(self, *slot_split_operands: Any, **_: Any) -> Partition | None:
        """How to work on pieces when operand `slot` is `split`. None if it must be gathered."""
        return None

    def shifted(self, *start_pieces: Any, **_: Any) -> Any:
        """For a `Partition` that `is_shifted`: the result, from a piece that begins at `start`."""
        raise NotImplementedError

    def batch(self, length: Size) -> Op | None:
        """This op, for operands and a result with a new first axis. None if there is no such op."""
        return None

    def loops(self, of_operands: frozenset[str]) -> frozenset[str]:
        """The scans with whose steps the result changes."""
        return of_operands

    def resized(self, shape: Shape) -> Op:
        """This op, for a piece of the result that has `shape`."""
        changes: dict[str, Any] = {"shape": shape} if "shape" in self.attributes else {}
        return dataclasses.replace(self, **changes) if changes else self

    def named_sizes(self) -> Iterator[str]:
        for attribute in self.attributes.values():
            for item in attribute if isinstance(attribute, tuple) else (attribute,):
                if isinstance(item, Dim):
                    yield from sorted(dims.names_in(item))

    def bound(self, sizes: Mapping[str, int]) -> Op:
        """This op, with numbers in place of named sizes."""
        if next(self.named_sizes(), None) is None:
            return self
        changes = _map_sizes(self.attributes, lambda size: dims.evaluate(size, sizes))
        return dataclasses.replace(self, **changes)

    @cached_property
    def text(self) -> str:
        return str(self)

    def __str__(self) -> str:
        attributes = ", ".join(f"{key}={value}" for key, value in self.attributes.items())
        return f"{self.name}[{attributes}]" if attributes else self.name


def _map_sizes(attributes: dict[str, Any], change: Callable[[Dim], int]) -> dict[str, Any]:
    def changed(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(changed, item))
        return change(item) if isinstance(item, Dim) else item

    return {key: changed(attribute) for key, attribute in attributes.items()}
