"""Loop rotation: a step that ends in a product hands that product on to the next step.

A cell's backward step is maps and then a product, which needs a barrier between them. Rotated, it
is a product whose epilogue is the maps, like the forward step.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from graphc.ir.op import Kind
from graphc.ir.types import product
from graphc.ops.core import Value
from graphc.ops.dynamic import last_step, run_time_size
from graphc.ops.linalg import MatMul
from graphc.ops.movement import Reshape, reshape
from graphc.ops.passing import where
from graphc.ops.scan import ScanParts
from graphc.ops.slicing import Concat, Overlay, concat


@dataclass(frozen=True)
class Rotated:
    """A scan with the carries of the `original`, less those in `late`, and then the `handed` on."""

    loop: ScanParts
    original: ScanParts
    late: list[int]  # the carries whose last ops wait for the next step
    handed: list[Value]
    parts: Mapping[Value, list[Value]]  # of the matrices that are concatenations
    emitted: list[Value]

    def needed(self, used: Collection[int]) -> list[int]:
        """List the carries that the `used` ones of the original are computed from."""
        early = [n for n in range(len(self.original.inits)) if n not in self.late]
        handed = range(len(early), len(self.loop.inits)) if set(used) & set(self.late) else ()
        return [*(number for number, n in enumerate(early) if n in used), *handed]

    def results(self, used: Collection[int], results: list[Value]) -> list[Value]:
        """Return the `used` carries and the ys of the original, given the rotated loop's."""
        loop, count = self.original, len(self.needed(used))
        returned = [n for n in range(len(loop.inits)) if n in used]
        lasts = dict(zip((n for n in returned if n not in self.late), results, strict=False))
        if late := [n for n in returned if n in self.late]:
            handed = dict(zip(self.handed, results[len(lasts) : count], strict=True))
            lasts |= zip(late, _finish(loop, late, handed, self.parts), strict=True)
            if loop.count is not None:
                has_run = run_time_size(loop.graph, loop.count) > 0
                lasts |= {n: where(has_run, lasts[n], loop.inits[n]) for n in late}
        stacks = dict(zip(self.emitted, results[count:], strict=True))
        ys = (
            reshape(concat([stacks[x] for x in self.parts[y]], -1), (loop.length, *y.shape))
            if y in self.parts
            else stacks[y]
            for y in loop.ys
        )
        return [*map(lasts.__getitem__, returned), *ys]


def rotate(loop: ScanParts) -> Rotated | None:
    """Rotate a scan whose products come after maps and feed only carries. None if there is none."""
    body = [x for x in loop.body() if loop.loop in x.loops]
    tail = _tail(loop, body)
    late = [n for n, new in enumerate(loop.nexts) if new in tail]
    if not late or not loop.length or any(y in tail for y in loop.ys):
        return None
    products = [x for x in tail if isinstance(x.op, MatMul)]
    rows = products[0].type.extents[0]
    wholes = (*(x.operands[0] for x in products), *loop.ys)
    cut = functools.cache(lambda x: _parts(x, rows))  # so that views of one array share its parts
    parts = {x: found for x in wholes if (found := cut(_behind_reshapes(x)))}

    def pieces(values: Collection[Value]) -> list[Value]:
        return list(dict.fromkeys(piece for x in values for piece in parts.get(x, [x])))

    handed = pieces([x for y in tail for x in y.operands if x not in tail and loop.loop in x.loops])
    rotated = loop.emptied()
    early = [n for n in range(len(loop.inits)) if n not in late]
    carries = {n: rotated.carry(loop.inits[n]) for n in early}
    earlier = {x: rotated.carry(loop.graph.zeros(x.shape, x.dtype)) for x in handed}
    is_first = loop.step() == (last_step(loop) if loop.reverse else 0)
    for n, value in zip(late, _finish(loop, late, earlier, parts), strict=True):
        carries[n] = where(is_first, loop.inits[n], value)
    nexts, emitted = [*(loop.nexts[n] for n in early), *handed], pieces(loop.ys)
    copies = loop.copy(
        nexts + emitted, lambda x: None if (n := loop.number_of(x)) is None else carries[n]
    )
    rotated.nexts, rotated.ys = ([copies[x] for x in each] for each in (nexts, emitted))
    return Rotated(rotated, loop, late, handed, parts, emitted)


def _tail(loop: ScanParts, body: list[Value]) -> dict[Value, None]:
    """List the last products by fixed matrices and the maps behind them. Empty if more follows."""
    before_products = set(loop.body([y for x in body if x.op.is_contraction for y in x.operands]))
    tail: dict[Value, None] = {}
    for value in body:
        if any(x in tail for x in value.operands):
            if value.op.kind not in (Kind.MAP, Kind.VIEW):
                return {}
            tail[value] = None
        elif isinstance(value.op, MatMul) and value.ndim == 2 and value not in before_products:
            a, b = value.operands
            needs_maps = any(x.op.kind is Kind.MAP for x in loop.body([a]))
            tail |= {value: None} if needs_maps and loop.loop not in b.loops else {}
    return tail


def _finish(
    loop: ScanParts,
    carries: list[int],
    handed: Mapping[Value, Value],
    parts: Mapping[Value, list[Value]],
) -> list[Value]:
    """Compute next `carries` from the values that a step has handed on."""
    built = dict(handed)

    def build(value: Value) -> Value:
        if value not in built and loop.loop in value.loops:
            with loop.graph.building(value.site):
                if value in parts:
                    whole = concat([handed[x] for x in parts[value]], -1)
                    built[value] = reshape(whole, value.shape)
                else:
                    built[value] = loop.graph.apply(value.op, *map(build, value.operands))
        return built.get(value, value)

    return [build(loop.nexts[n]) for n in carries]


def _behind_reshapes(x: Value) -> Value:
    return _behind_reshapes(x.operands[0]) if isinstance(x.op, Reshape) else x


def _parts(x: Value, rows: int) -> list[Value]:
    """Return the matrices of so many `rows` that lie side by side in `x`, or none."""
    axis, parts = (x.op.axis, x.operands) if isinstance(x.op, Concat) else _overlaid(x)
    with x.graph.building(x.site):
        is_by_columns = rows == product(x.shape[:axis])
        return [reshape(part, (rows, -1)) for part in parts] if is_by_columns else []


def _overlaid(x: Value) -> tuple[int, list[Value]]:
    """Read the gradient of a split, a sum of parts on zeros, as an axis and the parts along it."""
    pending, found = [x], []
    while pending:
        if (term := pending.pop()).op.is_addition:
            pending += term.operands
        elif isinstance(op := term.op, Overlay) and term.operands[0].op.uniform_value == 0:
            found.append((op, term.operands[1]))
        else:
            return 0, []
    axis, end = found[0][0].axis, 0
    for op, part in (found := sorted(found, key=lambda pair: int(pair[0].start))):
        if (op.axis, op.start, op.step) != (axis, end, 1):
            return 0, []
        end += part.type.extents[axis]
    with x.graph.building(x.site):  # adding zero changes -0, as the sum did
        return axis, [part + 0 for _, part in found] if end == x.shape[axis] else []
