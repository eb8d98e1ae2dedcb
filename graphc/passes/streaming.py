"""Making two further outputs of what a loop streams: a log of the values, and their count.

The log is in the host's memory. It starts full of `UNWRITTEN` bytes, so the host can tell which
rows have come, whatever the order in which their elements do.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.dtypes import DType
from graphc.ops.core import Builder, Value
from graphc.ops.passing import where
from graphc.ops.scan import ENDLESS, Scan, ScanParts
from graphc.ops.scatter_rows import ScatterRows
from graphc.ops.streaming import Streamed
from graphc.passes.rewrite import Replacement, rewrite_nodes

UNWRITTEN = 0xA5


def with_stream_log(computation: Computation) -> tuple[Computation, DType | None]:
    """Return the computation with those outputs, and the values' type, if it streams any."""
    dag, found, outputs = computation.dag, list[Value](), list[Value]()
    streams = [node for node in computation.live_nodes() if isinstance(dag[node].op, Streamed)]
    if not streams:
        return computation, None
    _, type_, site, loops = dag[streams[-1]]
    if len(streams) > 1:
        raise site.error("a program can stream only one value: stack or concatenate them")
    if len(loops) != 1:
        raise site.error("it must change with the steps of one loop, which is in no other")
    if not all(isinstance(size, int) for size in type_.shape):
        raise site.error(f"its sizes must be numbers, and it is {type_}")

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Replacement:
        if isinstance(op := dag[node].op, Streamed):
            found.extend([*operands, graph.ones((), dtypes.BOOL)][:2])
            return operands[0]
        if not (isinstance(op, Scan) and op.loop in loops):
            return None
        if not isinstance(op.length, int) or op.length == ENDLESS or dag[node].loops:
            raise site.error(
                "its loop must be in no other, and have a number as length or max_steps"
            )
        results, added = _logged(ScanParts.of(graph, op, operands), *found)
        outputs.extend(added)
        return results

    draft = rewrite_nodes(computation, rule)
    draft.outputs += outputs
    return draft.finish(), type_.dtype


def _logged(loop: ScanParts, *value_and_gate: Value) -> tuple[list[Value], list[Value]]:
    """Return a loop's own results, and its log and count."""
    (x, is_taken), graph = value_and_gate, loop.graph
    # A narrower value would too often look unwritten.
    narrow = dtypes.FLOAT32 if x.dtype in dtypes.FLOATS else dtypes.INT32
    dtype = x.dtype if x.dtype.itemsize >= 4 else narrow
    unwritten = np.full(dtype.itemsize, UNWRITTEN, np.uint8).view(dtype)[0]
    log = loop.carry(graph.full((loop.length, *x.shape), unwritten, dtype))
    count = loop.carry(graph.zeros((), dtypes.INT32))
    written = graph.apply(ScatterRows(0), log, count[None], is_taken[None], x.astype(dtype)[None])
    loop.nexts += [written, where(is_taken, count + 1, count)]
    return loop.finish_with(2)
