"""A mask stored as bits, which is cheaper than drawing it again in each of three kernels."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from graphc.ir.dtypes import BOOL, INT32
from graphc.ir.index import flatten
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Call, Coordinate, Element, Literal, Scalar
from graphc.ir.types import Shape, TensorType
from graphc.ops.core import Value
from graphc.ops.movement import reshape
from graphc.ops.slicing import pad

WORD = 32  # bits


@dataclass(frozen=True)
class PackBits(Op):
    """A word for each 32 elements of a flat mask, with the first in its lowest bit."""

    name, kind, cost, reads_once = "pack_bits", Kind.MAP, 2 * WORD, True

    def infer(self, mask: TensorType) -> TensorType:
        return TensorType((mask.count // WORD,), INT32)

    def reference(self, mask: np.ndarray) -> np.ndarray:
        return np.packbits(mask, bitorder="little").view("<i4")

    def lower(self, at: Element) -> Scalar:
        def bit(n: int) -> Scalar:
            is_set, value = at.read(0, [at.position[0] * WORD + n]), np.uint32(1 << n).view(INT32)
            return Call(INT32, "?", (is_set, Literal(INT32, int(value)), Literal(INT32, 0)))

        return functools.reduce(
            lambda a, b: Call(INT32, "bitwise_or", (a, b)), map(bit, range(WORD))
        )

    def expression_size(self, mask: TensorType) -> int:
        return 4 * WORD


@dataclass(frozen=True)
class UnpackBits(Op):
    """The mask that `PackBits` stored."""

    name, kind, cost = "unpack_bits", Kind.VIEW, 2
    shape: Shape

    def infer(self, *words: TensorType) -> TensorType:
        return TensorType(self.shape, BOOL)

    def reference(self, words: np.ndarray) -> np.ndarray:
        type_ = self.infer()
        bits = np.unpackbits(words.view(np.uint8), count=type_.count, bitorder="little")
        return bits.view(BOOL).reshape(type_.extents)

    def can_fold(self, words: np.ndarray) -> bool:
        return False  # equal words are no uniform mask

    def lower(self, at: Element) -> Scalar:
        offset = flatten(at.position, at.type.extents)
        place = at.read(0, [offset // WORD]), Coordinate(INT32, offset % WORD)
        bit = Call(
            INT32, "bitwise_and", (Call(INT32, "bitwise_right_shift", place), Literal(INT32, 1))
        )
        return Call(BOOL, "!=", (bit, Literal(INT32, 0)))


def through_bits(mask: Value) -> Value:
    flat = pad(reshape(mask, (-1,)), [(0, -mask.type.count % WORD)])
    return mask.graph.apply(UnpackBits(mask.shape), mask.graph.apply(PackBits(), flat))
