"""A thread's share of a depthwise convolution, and a model of the cycles that each choice takes."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from graphc.card import LOAD_CYCLES, Card
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.types import TensorType
from graphc.kernels.config import WARP, ceil_div, dividing
from graphc.kernels.layouts import VECTOR_BYTES
from graphc.ops.convolution import Convolution

THREADS = 128  # small blocks even out the work, of which each thread has much
_REGISTERS = 1 << 16  # of a multiprocessor
_SCHEDULERS = 4
_MOST_WORDS, _OTHER_WORDS = 200, 28  # of a thread's registers: its arrays, and the rest
_COLUMNS = 1, 2, 3, 4, 5, 6, 7, 8
_FEWEST_ROWS = 4


class Axis(NamedTuple):
    """Tap t of output o lies at o * stride + t * dilation - before, among `inputs` pixels."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int

    def tiles(self, size: int) -> int:
        """Count the tiles of so many outputs. Those of one tile lie `dilation` apart."""
        return self.dilation * ceil_div(ceil_div(self.outputs, self.dilation), size)

    def span(self, size: int) -> int:
        return (size - 1) * self.stride + self.taps


@dataclass(frozen=True)
class DepthwiseProblem:
    batch: int
    down: Axis
    across: Axis
    groups: int
    inputs: int  # channels of a group
    outputs: int
    dtype: DType
    gives_weight: bool

    @staticmethod
    def of(op: Convolution, x: TensorType, other: TensorType) -> DepthwiseProblem:
        gives_weight = op.gives == "weight"
        y = other if gives_weight else Convolution.infer(op, x, other)
        dilations = (d if taps > 1 else 1 for d, taps in zip(op.dilations, op.taps, strict=True))
        geometry = x.extents[1:], y.extents[1:], op.taps, op.strides, dilations, op.before
        down, across, *_ = *map(Axis, *geometry), Axis(1, 1, 1, 1, 1, 0)
        inputs, outputs = (each.extents[-1] // op.groups for each in (x, y))
        return DepthwiseProblem(
            x.extents[0], down, across, op.groups, inputs, outputs, x.dtype, gives_weight
        )

    @property
    def is_depthwise(self) -> bool:
        return self.inputs == self.outputs == 1

    @property
    def channels(self) -> int:
        """The channels of the output."""
        return self.groups * self.outputs

    @property
    def pixels(self) -> int:
        return self.batch * self.down.outputs * self.across.outputs

    @property
    def weights(self) -> int:
        """The weights of one channel of the output."""
        return self.down.taps * self.across.taps * self.inputs

    @property
    def open_rows(self) -> int:
        """The rows of outputs to which one row of inputs can contribute."""
        return ceil_div(self.down.taps, self.down.stride)

    def __str__(self) -> str:
        kind = "depthwise" if self.is_depthwise else f"{self.inputs} to {self.outputs} grouped"
        image = f"{self.batch} x {self.down.outputs} x {self.across.outputs} x {self.channels}"
        gradient = "the weight's gradient of a " * self.gives_weight
        return f"{gradient}{kind} convolution of {self.down.taps} x {self.across.taps} to {image}"


@dataclass(frozen=True)
class DepthwiseTile:
    """A thread has `width` neighbouring channels of `columns` outputs, and marches down `rows`."""

    width: int
    columns: int
    rows: int

    def loaded(self, problem: DepthwiseProblem) -> int:
        """Count the channels that it loads of each pixel."""
        return self.width if problem.is_depthwise else problem.inputs

    def load_width(self, problem: DepthwiseProblem) -> int:
        return dividing(VECTOR_BYTES // problem.dtype.itemsize, self.loaded(problem))

    def strips(self, problem: DepthwiseProblem) -> int:
        """Count the tiles of one vector of channels."""
        return problem.batch * problem.down.tiles(self.rows) * problem.across.tiles(self.columns)

    def lanes(self, problem: DepthwiseProblem) -> int:
        """For the weight's gradient: the vectors of channels in a block, which idle the fewest."""
        vectors = problem.channels // self.width
        return next(n for n in (32, 16, 8, 4, 2, 1) if -vectors % n * 8 <= vectors)

    def words(self, problem: DepthwiseProblem) -> int:
        """Count the registers of its weights, its open rows, and two steps' inputs."""
        wide = self.width * (problem.weights + problem.open_rows * self.columns)
        pixels = problem.down.stride * problem.across.span(self.columns)
        wide += pixels * self.loaded(problem)
        packed = pixels * ceil_div(self.loaded(problem) * problem.dtype.itemsize, 4)
        return wide * dtypes.widened(problem.dtype).itemsize // 4 + packed

    def resident_blocks(self, problem: DepthwiseProblem) -> int:
        return min(_REGISTERS // THREADS // (self.words(problem) + _OTHER_WORDS), 8)

    def cycles(self, problem: DepthwiseProblem, card: Card) -> float:
        """Predict the cycles from the instructions, the waits for loads, and L2's speed."""
        loaded, size = self.loaded(problem), problem.dtype.itemsize
        pixels = problem.down.stride * problem.across.span(self.columns)
        steps = self.rows + problem.open_rows - 1
        fma = self.columns * self.width * problem.weights * 128 / card.fma_rate(problem.dtype)
        loading = pixels * (2 * loaded / self.load_width(problem) + loaded * (size < 4))
        # Rows of padding cost the output little, and the weight's gradient skips rows of nothing.
        is_whole = (
            problem.down.tiles(self.rows) == problem.down.dilation and problem.down.stride == 1
        )
        multiplied = self.rows if is_whole or problem.gives_weight else steps
        finishing = self.columns * (
            4 + self.width * (problem.open_rows if problem.gives_weight else 4)
        )
        own = (
            multiplied * fma + steps * (loading + finishing + 15) + 3 * problem.weights * self.width
        )
        threads = self.strips(problem) * problem.channels // self.width
        blocks = ceil_div(ceil_div(threads, THREADS), card.multiprocessors)
        issuing = blocks * THREADS / WARP / _SCHEDULERS * own
        waiting = math.ceil(blocks / self.resident_blocks(problem)) * (own + steps * LOAD_CYCLES)
        moved = (
            threads * steps * size * (pixels * min(loaded, self.width) + self.columns * self.width)
        )
        fetching = moved / card.multiprocessors / card.architecture.l2_rate
        return math.hypot(issuing, waiting, fetching)


@functools.lru_cache(maxsize=1024)
def ranked_tiles(problem: DepthwiseProblem, card: Card) -> list[DepthwiseTile]:
    """List the tiles that fit the registers, the fastest first."""
    shared = problem.channels if problem.is_depthwise else problem.outputs
    widths = [n for n in (1, 2, 4, 8) if shared % n == 0 and n * problem.dtype.itemsize <= 16]
    height, length = (ceil_div(x.outputs, x.dilation) for x in (problem.down, problem.across))
    cuts = {ceil_div(height, 1 << n) for n in range(height.bit_length())}
    rows = [n for n in sorted(cuts) if n >= min(_FEWEST_ROWS, height)]
    shapes = itertools.product(widths, _COLUMNS[:length], rows)
    tiles = [x for x in itertools.starmap(DepthwiseTile, shapes) if x.words(problem) <= _MOST_WORDS]
    return sorted(tiles, key=lambda tile: tile.cycles(problem, card))
