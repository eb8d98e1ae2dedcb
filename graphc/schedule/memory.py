"""A place in memory for every value that a task reads or writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphc.artifact import RANK, SIZE_PITCH, Region, SizeTable, Span, Use
from graphc.ir import dims
from graphc.ir.dag import Computation
from graphc.ops.creation import Constant, Input, State, Transformed
from graphc.ops.dynamic import RunTimeSize
from graphc.ops.spmd import RankNumber
from graphc.schedule.arena import Arena
from graphc.schedule.place import pinned_input
from graphc.schedule.scratch import Lifetime, pack
from graphc.schedule.streams import Timeline
from graphc.schedule.tasks import PlacedNode


class MemoryMap:
    """The regions, and each value's span in them.

    Inputs, state and outputs are regions of their own. An update takes its state's region.
    """

    def __init__(
        self,
        computation: Computation,
        timeline: Timeline,
        state_contexts: Mapping[str, int],
        output_contexts: Sequence[int],
    ) -> None:
        dag = self._dag = computation.dag
        self.regions: list[Region] = []
        self.spans: dict[PlacedNode, Span] = {}
        self.constants: dict[int, np.ndarray] = {}  # the bytes of those regions
        self._users: dict[PlacedNode, list[int]] = defaultdict(list)
        for number, slot in enumerate(timeline.slots):
            for copy in slot.task.reads + slot.task.writes if slot.task else ():
                self._users[copy].append(number)
        states: dict[str, list[PlacedNode]] = defaultdict(list)
        for copy in sorted(self._users):
            op = dag[copy.node].op
            if isinstance(op, Input) and pinned_input(dag[copy.node]) in (None, copy.context):
                self._add_region(Use.INPUT, op.key, [copy])
            elif isinstance(op, RankNumber):
                self.constants[len(self.regions)] = np.zeros(self._nbytes(copy), np.uint8)
                self._add_region(Use.CONSTANTS, RANK, [copy])
            elif isinstance(op, Transformed):
                self._add_region(Use.TRANSFORMED, op.key, [copy])
            elif isinstance(op, State) and state_contexts[op.key] == copy.context:
                states[op.key].append(copy)
        for key, node in computation.updates.items():
            states[key].append(PlacedNode(node, state_contexts[key]))
        for key, copies in states.items():
            self._add_region(Use.STATE, key, copies)
        for number, output in enumerate(zip(computation.outputs, output_contexts, strict=False)):
            self._add_region(Use.OUTPUT, str(number), [PlacedNode(*output)])
        self._pack_constants()
        self.sizes = self._place_sizes()
        self._share_scratch(timeline)

    def _nbytes(self, copy: PlacedNode) -> int:
        return self._dag[copy.node].type.nbytes

    def _add_region(self, use: Use, key: str, copies: Sequence[PlacedNode]) -> None:
        nbytes = self._nbytes(copies[0])
        self.spans |= dict.fromkeys(copies, Span(len(self.regions), 0, nbytes))
        self.regions.append(Region(use, key, copies[0].context, nbytes))

    def _pack_constants(self) -> None:
        arrays: dict[int, dict[PlacedNode, np.ndarray]] = defaultdict(dict)
        for copy in self._users:
            if isinstance(op := self._dag[copy.node].op, Constant):
                arrays[copy.context][copy] = op.value.reshape(-1).view(np.uint8)
        for context, own in arrays.items():
            arena, region = Arena(), len(self.regions)
            self.spans |= {
                copy: Span(region, arena.allocate(x.size), x.size) for copy, x in own.items()
            }
            packed = self.constants[region] = np.zeros(arena.size, np.uint8)
            for copy, data in own.items():
                packed[self.spans[copy].offset :][: data.size] = data
            self.regions.append(Region(Use.CONSTANTS, "constants", context, arena.size))

    def _place_sizes(self) -> SizeTable:
        """Give each context that reads a dynamic size a region with all of them."""
        ops = ((copy, self._dag[copy.node].op) for copy in self._users)
        sizes = {copy: op.size for copy, op in ops if isinstance(op, RunTimeSize)}
        slots = {size: slot for slot, size in enumerate(dict.fromkeys(sizes.values()))}
        for context in sorted({copy.context for copy in sizes}):
            for copy in (copy for copy in sizes if copy.context == context):
                offset = SIZE_PITCH * slots[sizes[copy]]
                self.spans[copy] = Span(len(self.regions), offset, self._nbytes(copy))
            self.regions.append(Region(Use.SIZES, "sizes", context, SIZE_PITCH * len(slots)))
        rows: dict[tuple[Any, ...], int] = {}
        results = [dims.fold(size, lambda *row: rows.setdefault(row, len(rows))) for size in slots]
        return SizeTable(tuple(rows), tuple(results))

    def _share_scratch(self, timeline: Timeline) -> None:
        buffers: dict[int, list[Lifetime]] = defaultdict(list)
        numbers: dict[PlacedNode, int] = {}
        for slot in timeline.slots:
            bodies = slot.task.bodies if slot.task else ()
            overwrites = {
                x: source for each in bodies for x, source in each.fusion.overwrites.items()
            }
            for copy in slot.task.writes if slot.task else ():
                if copy in self.spans:
                    continue
                own = buffers[copy.context]
                if copy.node in overwrites:
                    numbers[copy] = numbers[PlacedNode(overwrites[copy.node], copy.context)]
                    own[numbers[copy]].users.extend(self._users[copy])
                else:
                    numbers[copy] = len(own)
                    own.append(Lifetime(self._nbytes(copy), list(self._users[copy])))
        for context in sorted({copy.context for copy in numbers}):
            region, (offsets, size) = len(self.regions), pack(buffers[context], timeline.clocks)
            self.regions.append(Region(Use.SCRATCH, "scratch", context, size))
            for copy in (copy for copy in numbers if copy.context == context):
                self.spans[copy] = Span(region, offsets[numbers[copy]], self._nbytes(copy))
