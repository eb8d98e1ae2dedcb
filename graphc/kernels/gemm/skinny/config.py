"""The code of a skinny GEMM: its operands, its prologue and its epilogue."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from graphc.card import Card
from graphc.codegen import spelling
from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import FusionTracer, VectorLoop, Writer, vector_index
from graphc.fusion.fusion import Fusion
from graphc.ir import dtypes
from graphc.ir.index import Index
from graphc.ir.op import Kind
from graphc.ir.scalar import Given
from graphc.kernels.config import THREADS, ceil_div, dividing
from graphc.kernels.gemm.config import GemmConfig, overlap_of, sums_name
from graphc.kernels.gemm.problem import GemmProblem
from graphc.kernels.gemm.skinny.ops import PackedWeights, RowStatistic, SkinnyGemm
from graphc.kernels.gemm.skinny.tiles import SkinnyTile
from graphc.kernels.layouts import VECTOR_BYTES, StridedLayout, operand_layout
from graphc.kernels.reduce.ordered import RUN, lanes_for

_LARGEST_PREFETCHED = THREADS * 128  # bytes, of a norm's weights


class StridedMatrix(NamedTuple):
    pointer: str
    pitch: int


class Statistic(NamedTuple):
    terms: VectorLoop
    combine: str
    identity: str


@dataclass(frozen=True)
class SkinnyConfig(GemmConfig[SkinnyTile]):
    template, header = "gemm/skinny.cu.j2", "gemm/skinny.cuh"
    stages: int
    nbytes: int
    loads_early: bool

    @staticmethod
    def of(fusion: Fusion, card: Card) -> SkinnyConfig:
        op, problem, dag = fusion.leader, GemmProblem.of(fusion), fusion.dag
        assert isinstance(op, SkinnyGemm)
        tile = replace(op.tile, products=len(fusion.anchors))
        sources = _sources(fusion, [dag.operands(node)[1] for node in fusion.anchors])
        # What a kernel has made may still be under way, as may a predicate or a loop's position.
        is_ready = op.has_fixed_b and all(dag[x].op.kind is Kind.STORED for x in sources)
        loads_early = is_ready and not (fusion.conditions or fusion.stepped)
        sizes = tile.stages(problem, card), tile.shared_bytes(problem, card)
        return SkinnyConfig(problem, tile, *sizes, loads_early and card.has_dependent_launch)

    @property
    def tuning_name(self) -> str | None:
        return None  # its tile decides its bits

    @property
    def k_unit(self) -> int:
        """The length of every split, or 1 if the last is shorter. All take as many steps."""
        return 1 if self.problem.k % self.problem.k_per_split else self.problem.k_per_split

    @property
    def prefetches(self) -> bool:
        return self.loads_early

    @property
    def shared_bytes(self) -> int:
        return self.nbytes

    @property
    def resident_blocks(self) -> int:
        return self.tile.resident_blocks(self.problem)

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        dag, problem, tile = fusion.dag, self.problem, self.tile
        a, elements = dag.operands(fusion.anchors[0])[0], tile.rows(problem) * tile.block_n
        width = dividing(4 if elements > 2 * THREADS else ceil_div(elements, THREADS), problem.n)
        is_once = elements <= THREADS * width
        code = {
            "weights": [_weights(fusion, buffers, dag.operands(x)[1]) for x in fusion.anchors],
            "sums": list(map(sums_name, range(tile.products))),
            "epilogue": self.epilogue(fusion, buffers, width, is_once),
            "rounds": ceil_div(elements, THREADS * width),
            "overlap": overlap_of(fusion, width, most=4),
        }
        if not tile.holds_a:
            return code | {"a": _strided(fusion, buffers, a, 0), "prefetched": {}}
        fixed = (x for x in _sources(fusion, [a]) if dag[x].op.kind is Kind.STORED)
        sizes = {buffers[x]: dag[x].type.nbytes for x in fixed if self.prefetches}
        small = {name: n for name, n in sizes.items() if n <= _LARGEST_PREFETCHED}
        return code | self._prologue(fusion, buffers, a) | {"prefetched": small}

    def _prologue(self, fusion: Fusion, buffers: Buffers, a: int) -> dict[str, Any]:
        dag, (m, k) = fusion.dag, fusion.dag[a].type.extents
        row, known = Index.variable("row", m), dict[int, Given]()

        def reader(node: int, width: int) -> VectorLoop:
            tracer = FusionTracer(fusion)
            tracer.known |= known
            value = tracer.read_at(node, row * k + vector_index("k", k, width))
            loop = Writer(fusion, tracer, buffers, [value]).vector_loop(width, "row", "k")
            loop.assign(loop.element_of("values"), loop.value(value))
            return loop

        statistics: list[Statistic] = []
        for node in fusion.nodes:
            if isinstance(op := dag[node].op, RowStatistic):
                identity = spelling.literal(op.reduction.identity(dtypes.FLOAT32), dtypes.FLOAT32)
                terms, name = reader(dag.operands(node)[0], RUN), f"statistic{len(statistics)}[row]"
                known[node] = Given(dtypes.FLOAT32, name, row, is_vector=False)
                statistics.append(Statistic(terms, op.reduction.combine, identity.code))
        width = dividing(VECTOR_BYTES // self.problem.dtype.itemsize, k)
        return {"a": reader(a, width), "statistics": statistics, "lanes": lanes_for(k)}

    def __str__(self) -> str:
        bits, is_paired = self.tile.weights.bits, self.tile.products > 1
        return super().__str__() + f", from int{bits}" * bool(bits) + ", twice" * is_paired


def _sources(fusion: Fusion, nodes: list[int]) -> list[int]:
    return [x for x in fusion.dag.back_to(fusion.reads, nodes) if x in fusion.reads]


def _weights(fusion: Fusion, buffers: Buffers, node: int) -> StridedMatrix | list[str]:
    if isinstance(fusion.dag[node].op, PackedWeights):
        return [buffers[x] for x in fusion.dag.operands(node)]
    return _strided(fusion, buffers, node, 1)


def _strided(fusion: Fusion, buffers: Buffers, node: int, slot: int) -> StridedMatrix:
    source, layout = operand_layout(fusion.dag, node, slot) or (0, None)
    assert isinstance(layout, StridedLayout), "lowering takes no other operand"
    return StridedMatrix(
        buffers[source] + f" + {layout.offset}" * bool(layout.offset), layout.pitch
    )
