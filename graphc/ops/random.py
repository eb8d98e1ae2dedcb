"""Random numbers, made on the device by a counter-based generator.

Every random node has a stream: a key, from the seed and the node's name, and a count of its
draws. An element is a pure function of those two and its offset, so no device, fusion or
launch shape can change it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import ml_dtypes
import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dims import Dim, Size
from graphc.ir.dtypes import DType
from graphc.ir.index import Index, flatten
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Call, Coordinate, Element, Literal, Scalar
from graphc.ir.state import Role, StateSpec, check_storable, stable_key
from graphc.ir.types import Shape, ShapeLike, TensorType, as_shape
from graphc.ops import elementwise, promotion
from graphc.ops.core import Builder, Value
from graphc.ops.movement import broadcast_to
from graphc.ops.operation import operation
from graphc.ops.passing import where
from graphc.ops.reduce import argmax, like_float, peak, wide_float
from graphc.ops.scan import ENDLESS, ScanSlice
from graphc.ops.slicing import unstack
from graphc.ops.sorting import argsort

STREAM = TensorType((2,), dtypes.INT64)  # the key, and the number of draws so far
_ENDLESS_STRIDE = 0x1E3779B97F4A7C15  # counts wrap around, and its multiples stay far apart
_DIGIT_BITS = 24  # the random bits in a float32 of `uniform`


@dataclass(frozen=True)
class Uniform(Op):
    """Uniform numbers in [0, 1). `passes.effects` gives it its first operand, the stream's state.

    In a scan it draws several times in a call, and its second operand says which draw this is.
    Any further ones are the true sizes of the axes from 1 on, if some of those are padded.
    With no `stream`, it has its first operand already.
    """

    name, kind, cost = "uniform", Kind.MAP, 30
    shape: Shape
    dtype: DType
    stream: str
    is_named: bool
    draws: Size = 1

    @property
    def arguments(self) -> dict[str, Any]:
        name = self.stream.removeprefix(Role.RANDOM.value)
        return {"shape": self.shape, "dtype": self.dtype, "name": name}

    @property
    def per_block(self) -> int:
        """How many elements one block of 128 random bits makes."""
        return 2 if self.dtype == dtypes.FLOAT64 else 4

    def infer(self, *stream: TensorType) -> TensorType:
        if self.dtype not in dtypes.FLOATS:
            raise Error(f"random numbers are floats, not {self.dtype}")
        return TensorType(as_shape(self.shape), self.dtype)

    def reference(self, stream: np.ndarray, turn: Any = 0, *sizes: np.ndarray) -> Any:
        if sizes:
            whole = np.zeros(self.infer().extents, self.dtype)
            shape = (len(whole), *map(int, sizes), *whole.shape[len(sizes) + 1 :])
            live = Uniform.reference(dataclasses.replace(self, shape=shape), stream, turn)
            whole[tuple(map(slice, shape))] = live
            return whole
        type_, (key, draws) = Uniform.infer(self), (stream + [0, turn]).astype(np.uint64)
        words = philox(key, np.arange(-(-type_.count // self.per_block), dtype=np.uint64), draws)
        bits = words << 32 if self.per_block == 4 else words[:, 0::2] << 32 | words[:, 1::2]
        # As many bits as the type holds exactly, so that nothing rounds up to 1.
        digits = ml_dtypes.finfo(self.dtype).nmant + 1
        numbers = (bits >> np.uint64(64 - digits)).astype(np.float64) * 2.0**-digits
        return numbers.reshape(-1)[: type_.count].reshape(type_.extents).astype(self.dtype)

    def lower(self, at: Element) -> Scalar:
        key, draws = (at.read(0, [Index(offset=field)]) for field in range(2))
        if len(at.operands) > 1:
            draws = _integers("add", draws, at.read(1, ()))
        return Call(at.type.dtype, "uniform", (key, draws, *self._place(at)), takes_type=True)

    def _place(self, at: Element) -> tuple[Scalar, Scalar]:
        """Return the block of random bits that an element comes from, and its word in that."""
        outer, per_block = max(len(at.operands) - 2, 0), self.per_block
        first = outer + bool(outer)  # of the axes from which on the offset is static
        offset, inner = (
            flatten(at.position[first:], at.type.extents[first:]),
            math.prod(at.type.extents[first:]),
        )
        block: Scalar = Coordinate(dtypes.INT64, offset // per_block)
        word = Coordinate(dtypes.INT32, offset % per_block)
        if not outer:
            return block, word
        row: Scalar = Coordinate(dtypes.INT64, at.position[0])
        for axis in range(1, first):
            row = _integers("multiply", row, at.read(axis + 1, ()))
            row = _integers("add", row, Coordinate(dtypes.INT64, at.position[axis]))
        if inner % per_block == 0:
            return _integers("add", _integers("multiply", row, inner // per_block), block), word
        place = _integers(
            "add", _integers("multiply", row, inner), Coordinate(dtypes.INT64, offset)
        )
        low = _integers("bitwise_and", place, per_block - 1)
        block = _integers("bitwise_right_shift", place, per_block.bit_length() - 1)
        return block, Call(dtypes.INT32, "cast", (low,), takes_type=True)


def _integers(function: str, a: Scalar, b: Scalar | int) -> Scalar:
    return Call(dtypes.INT64, function, (a, Literal(dtypes.INT64, b) if isinstance(b, int) else b))


class UniformDigits(Uniform):
    """The same float32 numbers times `scale`, as integers, which compare with no conversion."""

    name, scale = "uniform_digits", 2**_DIGIT_BITS

    def infer(self, *stream: TensorType) -> TensorType:
        return TensorType(super().infer().shape, dtypes.INT32)

    def reference(self, stream: np.ndarray, turn: Any = 0, *sizes: np.ndarray) -> Any:
        return (super().reference(stream, turn, *sizes) * self.scale).astype(dtypes.INT32)


def philox(key: Any, low: np.ndarray, high: Any) -> np.ndarray:
    """Philox4x32-10 (Salmon et al., SC 2011): four 32-bit words for each 128-bit counter."""
    mask = np.uint64(0xFFFFFFFF)
    a, b, c, d = low & mask, low >> 32, np.full_like(low, high & mask), high >> 32
    key_low, key_high = key & mask, key >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a = second >> 32 ^ b ^ key_low
        b = second & mask
        c = first >> 32 ^ d ^ key_high
        d = first & mask
        key_low, key_high = (key_low + 0x9E3779B9) & mask, (key_high + 0xBB67AE85) & mask
    return np.stack([a, b, c, d], axis=-1)


def _open_stream(graph: Builder, name: str) -> str:
    """Declare a stream, and return its name. Nodes that share a name still draw differently."""
    names = (f"{Role.RANDOM.value}{name}{f'#{n}' if n > 1 else ''}" for n in itertools.count(1))
    stream = next(each for each in names if each not in graph.variables)
    check_storable(stream)
    start = np.array([stable_key(graph.seed, stream), 0], np.uint64).astype(np.int64)
    graph.variables[stream] = StateSpec(STREAM, lambda: start)
    return stream


def _name_stream(value: Value, name: str) -> None:
    """Name the stream of a random node, if so far it has only a number."""
    if isinstance(op := value.op, Uniform) and not op.is_named:
        check_storable(name)
        del value.graph.variables[op.stream]
        renamed = dataclasses.replace(op, stream=_open_stream(value.graph, name), is_named=True)
        value.graph.dag.replace_op(value.node, renamed)


@operation
def uniform(
    graph: Builder,
    shape: ShapeLike,
    low: Value | float = 0.0,
    high: Value | float = 1.0,
    *,
    dtype: Any = "float32",
    name: str | None = None,
) -> Value:
    """Numbers spread evenly from `low` up to `high`, fresh on every call.

    >>> graphc.random.uniform(graphc.Graph(), (2, 3), -1, 1).shape
    (2, 3)
    """
    sizes, dtype = as_shape(shape), dtypes.as_dtype(dtype)
    stream = _open_stream(graph, name or graph.next_name("random"))
    draws, turn = 1, list[Any]()
    for length, step, reverse in graph.scans:
        own = (length - 1 - step if reverse else step).astype(dtypes.INT64)
        stride = _ENDLESS_STRIDE if length == ENDLESS else length
        draws, turn = draws * stride, [turn[0] * stride + own if turn else own]
        draws = (draws + 2**63) % 2**64 - 2**63 if isinstance(draws, int) else draws
    sizes = *(count for count, _ in graph.maps), *sizes
    unit = graph.apply(Uniform(sizes, dtype, stream, name is not None, draws), *turn)
    graph.on_first_name[unit.node] = _name_stream
    for count, position in graph.maps:  # each example takes its own part of one draw
        unit = graph.apply(ScanSlice(count), unit, position)
    is_unit = all(type(x) in (int, float) for x in (low, high)) and (low, high) == (0, 1)
    return unit if is_unit else unit * (high - low) + low


def keyed_uniform(key: Value, turn: int, shape: Shape, dtype: DType) -> Value:
    """Draw numbers in [0, 1) that depend only on `key`, of the type `STREAM`, and on `turn`."""
    return key.graph.apply(Uniform(shape, dtype, "", True), key, key.graph.constant(turn, "int64"))


@operation
def normal(
    graph: Builder,
    shape: ShapeLike,
    mean: Any = 0.0,
    std: Any = 1.0,
    *,
    dtype: Any = "float32",
    name: str | None = None,
) -> Value:
    """Normally distributed numbers, fresh on every call."""
    dtype = dtypes.as_dtype(dtype)
    pairs = uniform(graph, (*as_shape(shape), 2), dtype=dtypes.widened(dtype), name=name)
    scaled: Value = box_muller(pairs) * std + mean
    return scaled.astype(dtype)


def box_muller(pairs: Value) -> Value:
    """Turn the pairs of uniform numbers on the last axis into standard normal ones."""
    radius = elementwise.sqrt(-2 * elementwise.log(1 - pairs[..., 0]))  # 1 - u is never zero
    return radius * elementwise.cos(2 * np.pi * pairs[..., 1])


@operation
def bernoulli(p: Value, *, name: str | None = None) -> Value:
    """1 with probability p, else 0, in the shape and type of p, fresh on every call."""
    wide = wide_float(p)
    return like_float(uniform(p.graph, p.shape, dtype=wide.dtype, name=name) < wide, p)


@operation
def randint(
    graph: Builder,
    shape: ShapeLike,
    low: Any,
    high: Any,
    *,
    dtype: Any = "int64",
    name: str | None = None,
) -> Value:
    """Integers spread evenly from `low` up to `high`, which is excluded, fresh on every call.

    The bounds may be named sizes or values. Where those leave no choice, the result is `low`.

    >>> dice = graphc.random.randint(graphc.Graph(), 100, 1, 7)
    >>> np.unique(graphc.compile(dice, on="cpu")().numpy()).tolist()
    [1, 2, 3, 4, 5, 6]
    """
    sizes, dtype = as_shape(shape), dtypes.as_dtype(dtype)
    if dtype not in dtypes.INTEGERS:
        raise Error(f"the dtype must be an integer type, not {dtype}")
    if isinstance(low, Integral) and isinstance(high, Integral):
        least, most = dtypes.extremes(dtype)
        if int(low) >= int(high):
            raise Error(f"low must be less than high, which is excluded: {low} against {high}")
        if int(low) < least or int(high) > most + 1:
            raise Error(f"the numbers from {low} up to {high} do not fit {dtype}")
    units = uniform(graph, (*sizes, 4), name=name)
    # The last number is found first, since `high` itself may be beyond int64.
    first = _as_bound(low, units)
    last = (
        _as_bound(int(high) - 1, units)
        if isinstance(high, Integral)
        else _as_bound(high, units) - 1
    )
    digits = (units * 2**_DIGIT_BITS).astype(dtypes.INT64)
    offset = _scaled_fraction(digits, broadcast_to(where(last < first, 0, last - first), sizes))
    return (first + offset).astype(dtype)


def _as_bound(bound: Any, like: Value) -> Value:
    value = promotion.as_value(Dim.named(bound) if isinstance(bound, str) else bound, like)
    if value.dtype not in dtypes.INTEGERS:
        raise Error(f"low and high must be integers, not {value.dtype}")
    return value.astype(dtypes.INT64)


def _scaled_fraction(digits: Value, top: Value) -> Value:
    """Return floor(u * (top + 1)), where the fraction u has these `digits` on the last axis.

    It is long multiplication, in which int64 stands for an unsigned type. With 96 bits in u, no
    result's probability is off by more than one part in 2³².
    """

    def split(x: Value) -> tuple[Value, Value]:
        return (x >> _DIGIT_BITS) & (2 ** (64 - _DIGIT_BITS) - 1), x & (2**_DIGIT_BITS - 1)

    (upper, lower), carry = split(top), top.graph.zeros((), dtypes.INT64)
    for digit in unstack(digits, -1):
        carry_upper, carry_lower = split(carry)
        carry = digit * upper + carry_upper + ((digit * (lower + 1) + carry_lower) >> _DIGIT_BITS)
    return carry


@operation
def categorical(logits: Value, *, name: str | None = None) -> Value:
    """A class for each row, drawn from the softmax over the last axis, fresh on every call.

    >>> logits = graphc.Graph().constant([[0, -np.inf], [-np.inf, 0]])
    >>> graphc.compile(graphc.random.categorical(logits), on="cpu")().numpy().tolist()
    [0, 1]
    """
    if not logits.ndim or logits.shape[-1] == 0:
        raise Error("the logits need a last axis with at least one class")
    wide = wide_float(logits)
    unit = uniform(wide.graph, wide.shape, dtype=wide.dtype, name=name)
    # The Gumbel-max trick. The noise stays finite, so that a class at -inf is never drawn.
    unit = elementwise.maximum(unit, float(np.finfo(wide.dtype).epsneg) / 2)
    return argmax(wide - peak(wide, -1) - elementwise.log(-elementwise.log1p(-unit)), -1)


@operation
def permutation(graph: Builder, n: Any, *, name: str | None = None) -> Value:
    """The integers below n in a random order, fresh on every call.

    >>> order = graphc.random.permutation(graphc.Graph(), 4)
    >>> sorted(graphc.compile(order, on="cpu")().tolist())
    [0, 1, 2, 3]
    """
    # Equal numbers would keep their order, and among 53 bits there are hardly any.
    return argsort(uniform(graph, (n,), dtype=dtypes.FLOAT64, name=name))
