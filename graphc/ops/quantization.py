"""Weight-only quantization: the packed form of a matrix, and the op that expands it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Call, Coordinate, Element, Scalar
from graphc.ir.types import Shape, ShapeLike, TensorType, as_shape
from graphc.ops.core import Value
from graphc.ops.movement import repeat, reshape
from graphc.ops.operation import operation

BITS, GROUP_SIZES = (4, 8), (32, 64, 128)
_WORDS = 4  # of a unit, which is 16 bytes of one column
_ALIGNMENT = 8  # columns, whose scales are 16 bytes


@dataclass(frozen=True)
class Dequantize(Op):
    """A (k, n) matrix of small signed integers, each times the scale of its group along k.

    The codes are (units, n, 4) words, laid out as tensor cores want them. Element 8j + 2t + h of a
    unit is in its word t, at bit 16h + j * bits. Both k and n are padded.
    """

    name, kind, cost, is_recomputed = "dequantize", Kind.MAP, 6, True

    shape: Shape
    bits: int
    group_size: int
    dtype: DType

    @property
    def unit(self) -> int:
        """The codes in 16 bytes."""
        return 32 * _WORDS // self.bits

    @property
    def packed_types(self) -> tuple[TensorType, TensorType]:
        """The types of the codes and of the scales."""
        k, n = map(int, self.shape)
        groups, columns = -(-k // self.group_size), n + -n % _ALIGNMENT
        codes = groups * self.group_size // self.unit, columns, _WORDS
        scale = dtypes.FLOAT16 if self.dtype == dtypes.FLOAT16 else dtypes.BFLOAT16
        return TensorType(codes, dtypes.INT32), TensorType((groups, columns), scale)

    def infer(self, codes: TensorType, scales: TensorType) -> TensorType:
        if (codes, scales) != self.packed_types:
            raise Error("the codes must be {}, and the scales {}".format(*self.packed_types))
        return TensorType(self.shape, self.dtype)

    def reference(self, codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
        (k, n), left = self.shape, 32 - self.bits - self._shifts()
        fields = codes.transpose(0, 2, 1)[:, None, :, None] << left >> 32 - self.bits
        groups = fields.reshape(len(scales), self.group_size, -1).astype(np.float32)
        groups *= scales[:, None].astype(np.float32)
        return np.asarray(groups.reshape(-1, codes.shape[1])[: int(k), : int(n)], self.dtype)

    def pack(self, integers: np.ndarray) -> np.ndarray:
        """Return the codes for a padded matrix of integers, or for some of its columns."""
        fields = integers.reshape(len(integers) // self.unit, -1, _WORDS, 2, integers.shape[1])
        shifted = (fields.astype(np.int32) & (1 << self.bits) - 1) << self._shifts()
        return np.asarray(np.bitwise_or.reduce(shifted, (1, 3))).transpose(0, 2, 1)

    def expanded(self, codes: Value, scales: Value) -> Value:
        (k, n), left = self.shape, 32 - self.bits - self._shifts()
        fields = codes.transpose(0, 2, 1)[:, None, :, None] << left >> 32 - self.bits
        wide = repeat(scales, self.group_size, 0).astype(dtypes.FLOAT32)
        return (reshape(fields, wide.shape) * wide)[:k, :n].astype(self.dtype)

    def vjp(self, *_: Any) -> Any:
        return NotImplemented

    def lower(self, at: Element) -> Scalar:
        k, column = at.position
        word = at.read(0, (k // self.unit, column, k // 2 % _WORDS))
        shift = Coordinate(dtypes.INT32, k % 2 * 16 + k % self.unit // 8 * self.bits)
        code = Call(dtypes.FLOAT32, f"signed_field{self.bits}", (word, shift))
        product = Call(dtypes.FLOAT32, "*", (code, at.read(1, (k // self.group_size, column))))
        return Call(self.dtype, "cast", (product,), takes_type=True)

    def _shifts(self) -> np.ndarray:
        """Return each field's lowest bit, along the axes j, t, h and the columns."""
        return np.add.outer(np.arange(0, 16, self.bits), [0, 16]).astype(np.int32)[:, None, :, None]


@dataclass(frozen=True)
class Quantized(Op):
    """What takes a param's place once it is packed, until `specialize` writes it out."""

    name, kind, is_composite = "identity", Kind.STORED, True

    key: str
    packing: Dequantize
    is_transposed: bool  # the param is (n, k)

    @property
    def parts(self) -> dict[str, TensorType]:
        """The params that hold it."""
        names = f"{self.key}.codes", f"{self.key}.scales"
        return dict(zip(names, self.packing.packed_types, strict=True))

    @property
    def arguments(self) -> dict[str, Any]:
        return {}

    def infer(self) -> TensorType:
        return TensorType(
            self.packing.shape[:: -1 if self.is_transposed else 1], self.packing.dtype
        )

    def from_parts(self, codes: Value, scales: Value) -> Value:
        matrix = codes.graph.apply(self.packing, codes, scales)
        return matrix.mT if self.is_transposed else matrix


def checked_format(bits: Any, group_size: Any) -> tuple[int, int]:
    if bits not in BITS:
        raise Error(f"bits must be 4 or 8, not {bits!r}")
    if group_size not in GROUP_SIZES:
        raise Error(f"group_size must be 32, 64 or 128, not {group_size!r}")
    return int(bits), int(group_size)


@operation
def dequantize(
    codes: Value, scales: Value, shape: ShapeLike, bits: int, group_size: int, dtype: Any
) -> Value:
    """The matrix of this `shape` that `Graph.quantize` has packed into codes and scales."""
    shape, dtype = as_shape(shape), dtypes.as_dtype(dtype)
    if len(shape) != 2 or not all(isinstance(size, int) and size for size in shape):
        raise Error(f"the shape must be two positive numbers, not {shape}")
    if dtype not in dtypes.FLOATS:
        raise Error(f"the weights must be floats, not {dtype}")
    op = Dequantize(shape, *checked_format(bits, group_size), dtype)
    return codes.graph.apply(op, codes, scales)
