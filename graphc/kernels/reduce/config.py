"""Chains of maps and reductions over the same lines: softmax, layer norm, a bias's gradient.

Several threads, the lanes, share a line. They sweep it once for each reduction that needs an
earlier one's result, and keep it in registers between sweeps if it fits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphc.card import Card
from graphc.codegen import spelling
from graphc.codegen.buffers import HELD_WORDS, Buffers
from graphc.codegen.writer import FusionTracer, VectorLoop, Writer, vector_index
from graphc.fusion.fusion import Fusion
from graphc.ir.index import Index
from graphc.ir.reduce_shape import ReduceShape
from graphc.ir.scalar import Given, Scalar, walk
from graphc.kernels.config import (
    THREADS,
    WARP,
    KernelConfig,
    ceil_div,
    dividing,
    power_of_two_above,
    widest_vector,
)
from graphc.ops.reduce import Reduce

_ELEMENTS_PER_LANE = 32  # what stays in registers
_MOST_THREADS = 1024
_THREADS_TO_FILL = 1024  # for each multiprocessor
_COLUMNS_ABREAST = 8  # vectors: one 128-byte cache line
_LEAST_ABREAST = 2  # one 32-byte sector of it
_FEW_STEPS = 4  # whose loads are all in flight at once
_WIDEST_ACCUMULATOR = 8  # bytes
# The registers that kept values may take, by the size of the block.
_KEPT_WORDS = {256: 128, 512: 64, 1024: 32}


@dataclass(frozen=True)
class Accumulator:
    name: str
    type: str
    combine: str
    identity: str


@dataclass(frozen=True)
class Pass:
    vector_loop: VectorLoop
    accumulators: list[Accumulator]


@dataclass(frozen=True)
class ReduceConfig(KernelConfig):
    """Rows have their vectors along the line. Columns have them across `width` lines."""

    template = "reduce/reduce.cu.j2"
    lines: ReduceShape
    width: int
    lanes: int  # threads that share a line
    abreast: int  # neighbouring threads that take neighbouring columns
    blocks: int = 1  # a cluster, whose registers hold a row that is too long for one block's

    @staticmethod
    def choose(fusion: Fusion, lines: ReduceShape, card: Card) -> ReduceConfig:
        is_rows, widest = lines.inner == 1, widest_vector(fusion)
        width = dividing(widest, lines.length if is_rows else lines.inner)
        teams = lines.count if is_rows else lines.count // width
        to_fill = power_of_two_above(ceil_div(_THREADS_TO_FILL * card.multiprocessors, teams))
        if is_rows:
            to_hold = power_of_two_above(ceil_div(lines.length, _ELEMENTS_PER_LANE))
            if _sweeps_again(fusion, lines):
                # A cluster's blocks wait for each other, so its lanes hold up to twice as much.
                lanes = max(to_hold // 2, _MOST_THREADS)
                blocks = min(lanes // THREADS, card.largest_cluster)
                if _MOST_THREADS <= to_hold <= blocks * _MOST_THREADS:
                    return ReduceConfig(lines, width, lanes, 1, blocks)
            elif to_hold == 2 * THREADS:
                to_hold = THREADS  # a block of the usual size can share a launch
            # A thread with only a few bytes in flight would leave the memory idle.
            to_coalesce = min(power_of_two_above(lines.length // widest), _COLUMNS_ABREAST)
            wanted = max(to_hold, min(to_fill, THREADS), to_coalesce)
            lanes = min(wanted, power_of_two_above(lines.length // width), _MOST_THREADS)
            return ReduceConfig(lines, width, lanes, 1)
        abreast = min(power_of_two_above(lines.inner // width), _COLUMNS_ABREAST)
        # A few long columns wait for memory at every step. Narrower strips make more blocks.
        while (
            abreast * width > _LEAST_ABREAST * widest
            and ceil_div(teams, abreast) < card.multiprocessors
            and lines.length > _FEW_STEPS * THREADS // abreast
        ):
            abreast //= 2
        lanes = min(to_fill, power_of_two_above(lines.length), THREADS // abreast)
        return ReduceConfig(
            lines, width, lanes, abreast if lanes * abreast < WARP else THREADS // lanes
        )

    @property
    def is_rows(self) -> bool:
        return self.lines.inner == 1

    @property
    def line_width(self) -> int:
        """The lines that one thread works on at once."""
        return 1 if self.is_rows else self.width

    @property
    def along_width(self) -> int:
        return self.width // self.line_width

    @property
    def threads(self) -> int:
        return max(THREADS, self.lanes // self.blocks)

    @property
    def cluster(self) -> int:
        return self.blocks

    @property
    def unrolling(self) -> int:
        """Of sweeps that keep nothing. Unrolled whole, they would be made to keep by nvcc."""
        in_flight = max(4, 16 // self.width)
        return in_flight if self.steps > in_flight else ceil_div(self.steps, 2)

    @property
    def lines_per_tile(self) -> int:
        return self.threads * self.blocks // self.lanes * self.line_width

    @property
    def tiles(self) -> int:
        return ceil_div(self.lines.count, self.lines_per_tile) * self.blocks

    @property
    def steps(self) -> int:
        return ceil_div(self.lines.length, self.lanes * self.along_width)

    @property
    def headers(self) -> list[str]:
        return ["reduce/cluster_group.cuh" if self.blocks > 1 else self.header]

    @property
    def shared_bytes(self) -> int:
        if self.blocks > 1:
            return 2 * (1 + self.lanes // WARP) * _WIDEST_ACCUMULATOR  # two inboxes
        if self.lanes == 1 or self.lanes * self.abreast <= WARP:
            return 0
        slots = self.threads // WARP * min(self.abreast, WARP)
        return slots * self.line_width * _WIDEST_ACCUMULATOR

    @property
    def _spare_words(self) -> int:
        """For kept values. A cluster's block leaves room for another, to work while it waits."""
        return _KEPT_WORDS[self.threads if self.blocks == 1 else max(self.threads, 2 * THREADS)]

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        registers = buffers.registers
        is_worth_holding = registers and any(node in registers.fixed for node in fusion.reads)
        most = HELD_WORDS if is_worth_holding else _ELEMENTS_PER_LANE * min(self.blocks, 2)
        if self.steps * self.width <= most:
            trial, code = self._write(fusion, Buffers(buffers), self.steps)
            if trial.peak_kept_words() <= self._spare_words:
                return self._write(fusion, buffers, self.steps)[1] if registers else code
        return self._write(fusion, buffers, None)[1]

    def _write(
        self, fusion: Fusion, buffers: Buffers, steps: int | None
    ) -> tuple[Writer, dict[str, Any]]:
        dag, lines = fusion.dag, self.lines
        line = vector_index("line", lines.count, self.line_width)
        element = lines.offset(line, vector_index("at", lines.length, self.along_width))
        tracer, terms = self._trace(fusion, line, element)
        stores = {node: tracer.to_store[node] for node in fusion.writes}
        full = [node for node in stores if dag[node].type.count == lines.elements]
        roots = [*(term for _, term in terms.values()), *stores.values()]
        writer = Writer(fusion, tracer, buffers, roots, steps)

        # A sweep can begin once the totals that it needs are known.
        depths: dict[Scalar, int] = {}

        def depth(*scalars: Scalar) -> int:
            return max((depths[each] + 1 for each in walk(scalars) if each in depths), default=0)

        for total, (_, term) in terms.items():
            depths[total] = depth(term)
        # Stores wait for the last sweep, since they may overwrite what the others read.
        last = max(*depths.values(), depth(*(stores[node] for node in full)))
        passes = [Pass(writer.vector_loop(self.width, "at"), []) for _ in range(last + 1)]
        for total in sorted(terms, key=depths.__getitem__):
            (op, term), current = terms[total], passes[depths[total]]
            so_far = current.vector_loop.value(total)
            combined = spelling.call(f"gc::{op.combine}", so_far, current.vector_loop.value(term))
            current.vector_loop.assign(so_far.code, combined)
            identity = spelling.literal(op.identity(total.dtype), total.dtype).code
            type_ = spelling.register_type(total.dtype)
            current.accumulators.append(Accumulator(total.name, type_, op.combine, identity))
        for node in full:
            passes[-1].vector_loop.store(node, element, stores.pop(node))
        per_line = writer.vector_loop(self.line_width, is_once=True) if stores else None
        if per_line and buffers.registers:
            per_line.load_early()
        for node, value in stores.items():
            assert per_line is not None
            per_line.store(node, line, value)
        return writer, {"passes": passes, "per_line": per_line, "is_unrolled": steps is not None}

    def _trace(
        self, fusion: Fusion, line: Index, element: Index
    ) -> tuple[FusionTracer, dict[Given, tuple[Reduce, Scalar]]]:
        """The members' expressions, and for each reduction's total the term that it takes in."""
        dag, tracer = fusion.dag, FusionTracer(fusion)
        terms: dict[Given, tuple[Reduce, Scalar]] = {}
        for member in fusion.group.members:
            op, type_ = dag[member].op, dag[member].type
            if isinstance(op, Reduce):
                total = Given(type_.dtype, f"{op.name}{len(terms)}", line, self.line_width > 1)
                terms[total] = op, tracer.read_at(dag.operands(member)[0], element)
                tracer.define(member, total)
            else:
                tracer.define_maps(
                    [member], element if type_.count == self.lines.elements else line
                )
        return tracer, terms

    def __str__(self) -> str:
        kind = "rows" if self.is_rows else "columns"
        return f"{self.lines.count} {kind} of {self.lines.length}, {self.lanes} threads to each"


def _sweeps_again(fusion: Fusion, lines: ReduceShape) -> bool:
    """Whether a line's elements are needed again once one of its totals is known."""
    group = fusion.group
    return any(
        x.source in group.members and x.is_of_own_line(fusion.dag, lines) for x in group.reads
    )
