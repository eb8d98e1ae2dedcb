"""A loop whose rows are independent, as a kernel without barriers, with its state in registers."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from graphc.card import LOAD_CYCLES, Speed
from graphc.codegen import spelling
from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import VectorLoop, Writer
from graphc.fusion.fusion import Fusion
from graphc.fusion.group import FusionGroup, Read
from graphc.ir import dtypes
from graphc.ir.index import Index
from graphc.ir.op import Kind
from graphc.ir.scalar import Scalar
from graphc.kernels.config import WARP, KernelConfig, ceil_div, power_of_two_above
from graphc.loops.op import COUNT, FIRST, LoopBody, operands_and_results
from graphc.loops.row_layout import RowLayout
from graphc.loops.row_step import POSITION, HeldArray, RowStep, trace_step
from graphc.ops.custom import CustomOp

_SCHEDULERS = 4  # of a multiprocessor
_LONE_WARP_CYCLES = 2.5  # for an instruction, with no other warp to fill its stalls
_MOST_STEPS_AHEAD = 8
_MOST_UNROLLED = 1500  # instructions
_MOST_LOADING_WORDS = 64


@dataclass(frozen=True, eq=False)
class RowLoopConfig(KernelConfig):
    """A scan in which each thread takes its own rows through all the steps.

    If the body has a `forward` loop, the kernel first runs that for a checkpoint at each segment of
    steps. It then recomputes a segment's states just before it visits them.
    """

    template, header = "loops/rows.cu.j2", "loops/rows.cuh"
    expansion = 8
    body: LoopBody
    layout: RowLayout
    speed: Speed
    reason: str = ""

    @cached_property
    def steps(self) -> list[RowStep] | None:
        """The traced steps of any forward loop and of this one. None if they do not split."""
        body, steps, earlier = self.body, [], {}
        if body.forward:
            if (forward := trace_step(body.forward, self.layout)) is None:
                return None
            steps, earlier = [forward], {a: forward.carries[b] for a, b in body.recomputed.items()}
        step = trace_step(body, self.layout, earlier)
        return None if step is None else [*steps, step]

    @property
    def step_seconds(self) -> float:
        card, steps = self.speed.card, self._traced
        assert card is not None
        crowding = ceil_div(self.layout.warps, _SCHEDULERS * card.multiprocessors)
        issuing = sum(step.instructions for step in steps) * max(crowding, _LONE_WARP_CYCLES)
        waiting = LOAD_CYCLES / _steps_ahead(steps[-1]) if steps[-1].slices else 0
        return max(max(issuing, waiting) / card.hertz, steps[-1].bytes_moved / self.speed.bandwidth)

    @property
    def segment(self) -> int:
        """The steps between checkpoints, which makes them as many as one segment's states."""
        return power_of_two_above(math.isqrt(self.body.steps))

    @property
    def saved_states(self) -> int:
        return self.segment + ceil_div(self.body.steps, self.segment)

    @property
    def state_bytes(self) -> int:
        """The size of one thread's state of the forward loop, which is aligned for vector loads."""
        held = self._traced[0].carries.values()
        nbytes = sum(len(each.offsets) * dtypes.widened(each.dtype).itemsize for each in held)
        return min(power_of_two_above(nbytes), -(-nbytes // 16) * 16)

    @property
    def workspace(self) -> int:
        states = self.saved_states * self.layout.warps * WARP
        return states * self.state_bytes if self.body.forward else 0

    @property
    def threads(self) -> int:
        assert self.speed.card is not None
        return WARP * min(ceil_div(self.layout.warps, self.speed.card.multiprocessors), _SCHEDULERS)

    @property
    def tiles(self) -> int:
        return ceil_div(self.layout.warps * WARP, self.threads)

    @property
    def resident_blocks(self) -> int:
        return 1

    @property
    def shares_launches(self) -> bool:
        return False

    @cached_property
    def fusion(self) -> Fusion:
        """The whole step, for views of the plan."""
        return _as_fusion(self.body)

    @property
    def _traced(self) -> list[RowStep]:
        assert self.steps is not None
        return self.steps

    def is_shared(self, key: str) -> bool:
        """Whether threads of several warps each hold all of a carry."""
        replicas = self._traced[-1].carries[key].replicas
        return any(index.variables & {"outer", "row"} for index in replicas)

    def has_user_code(self, fusion: Fusion) -> bool:
        fusions = (_as_fusion(step.body) for step in self._traced)
        return any(isinstance(each.dag[x].op, CustomOp) for each in fusions for x in each.nodes)

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        assert fusion.group.anchor is not None
        operands, results = operands_and_results(fusion.dag, fusion.group.members)
        pointers = {key: buffers[node] for key, node in operands.items()}
        is_wide = max(fusion.dag[x].type.count for x in fusion.reads + fusion.nodes) >= 2**30
        writer = functools.partial(_StepWriter, index_type="int64_t" if is_wide else "int")
        *forward, own = self._traced
        return {
            "workspace": buffers[fusion.group.anchor],
            "first_step": pointers.get(FIRST),
            "count": pointers.get(COUNT),
            "own": writer(own, pointers).code([buffers[node] for node in results]),
            "forward": forward and writer(forward[0], self.body.forward_part(pointers)).code([]),
        }

    def details(self) -> list[str]:
        recomputing = f"recomputes the forward states, {self.segment} steps at a time"
        return [f"because {self.reason}", *[recomputing] * bool(self.body.forward)]

    def __str__(self) -> str:
        return f"loop of {self.body.steps_text} in registers, with {self.layout}"


class _StepWriter:
    def __init__(self, step: RowStep, pointers: Mapping[str, str], index_type: str) -> None:
        self.step, self.pointers, self.index_type = step, pointers, index_type
        leaves = step.body.leaves.items()
        self.buffers = Buffers({node: pointers[key] for key, node in leaves if key in pointers})

    def code(self, results: list[str]) -> dict[str, Any]:
        step, body = self.step, self.step.body
        writer = self._writer([*step.roots, *step.slices.values()])
        loading, stepping = (writer.vector_loop(1, POSITION) for _ in range(2))
        for name, load in step.slices.items():
            loading.assign(f"slices.{name}", loading.value(load))
        for key, values in step.nexts.items():
            for n, value in enumerate(values):
                stepping.assign(f"next.{step.carries[key].name}[{n}]", stepping.value(value))
        stores, position = [], Index.variable(POSITION, max(body.steps, 2))
        for pointer, store in zip(results[len(body.returned) :], step.stores, strict=True):
            pairs = [
                (
                    f"{pointer}[{stepping.offset(position * store.count + at)}]",
                    stepping.value(x).code,
                )
                for at, x in store.values.items()
            ]
            stores.append((_is_writer(stepping, store.replicas), pairs))
        # The widest first, so that the struct has no holes.
        held = sorted(step.carries.values(), key=lambda x: -dtypes.widened(x.dtype).itemsize)
        return {
            "members": [(spelling.register_type(x.dtype), x.name, len(x.offsets)) for x in held],
            "slices": [(spelling.register_type(x.dtype), name) for name, x in step.slices.items()],
            "entering": [
                (register, self._first_value(stepping, key, offset))
                for key, each in step.carries.items()
                for register, offset in _registers(each)
            ],
            "leaving": [
                (
                    _is_writer(stepping, step.carries[key].replicas),
                    [
                        (f"{to}[{stepping.offset(at)}]", x)
                        for x, at in _registers(step.carries[key])
                    ],
                )
                for key, to in zip(body.returned, results, strict=False)
            ],
            "loading": loading,
            "stepping": stepping,
            "stores": stores,
            "ahead": _steps_ahead(step),
        }

    def _writer(self, roots: Iterable[Scalar]) -> Writer:
        writer = Writer(_as_fusion(self.step.body), self.step.tracer, self.buffers, roots)
        writer.index_type = self.index_type
        return writer

    def _first_value(self, loop: VectorLoop, key: str, offset: Index) -> str:
        text = f"{self.pointers[key]}[{loop.offset(offset)}]"
        return f"float({text})" if self.step.carries[key].dtype in dtypes.HALVES else text


def _registers(held: HeldArray) -> list[tuple[str, Index]]:
    return [(f"state.{held.name}[{n}]", offset) for n, offset in enumerate(held.offsets)]


def _is_writer(loop: VectorLoop, replicas: Iterable[Index]) -> str:
    return " && ".join(["is_live", *(f"{loop.offset(x)} == 0" for x in replicas if x.terms)])


def _steps_ahead(step: RowStep) -> int:
    """Return how many steps early a thread loads its slices, which is also how far it unrolls."""
    wished = ceil_div(2 * LOAD_CYCLES, step.instructions)
    room = _MOST_LOADING_WORDS // max(step.slice_words, 1), _MOST_UNROLLED // step.instructions
    return 1 << max(min(wished, *room, _MOST_STEPS_AHEAD), 1).bit_length() - 1


def _as_fusion(body: LoopBody) -> Fusion:
    computation, leaves = body.computation, set(body.leaves.values())
    dag, results = computation.dag, set(computation.results)
    nodes = [node for node in computation.live_nodes() if node not in leaves]
    members = tuple(node for node in nodes if node in results or dag[node].op.kind is not Kind.VIEW)
    reads = tuple(Read(node, 0, None) for node in sorted(leaves))
    group = FusionGroup(members or tuple(leaves), max(results), reads, 1)
    return Fusion(dag, group, tuple(node for node in group.members if node in results), {})
