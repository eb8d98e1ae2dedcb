"""`streamed`: handing a loop's values to the host while the loop goes on."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.ops.core import Value
from graphc.ops.operation import operation
from graphc.ops.printing import Reported


@dataclass(frozen=True)
class Streamed(Reported):
    """An identity, of which `passes.streaming` makes an output."""

    name = "streamed"


@operation
def streamed(x: Value) -> Value:
    """x. In a loop of a program that computes the result, `program.stream` yields each step's.

    >>> x = graphc.Graph().constant(1)
    >>> last = graphc.while_loop(lambda x: x < 9, lambda x: graphc.streamed(2 * x), x, max_steps=9)
    >>> [int(x) for x in graphc.compile(last, on="cpu").stream()]
    [2, 4, 8, 16]
    """
    return x.graph.apply(Streamed(), x)
