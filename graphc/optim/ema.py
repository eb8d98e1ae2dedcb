"""An exponential moving average (EMA) of the weights, and evaluating with it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from graphc.errors import Error
from graphc.ir.site import user_line
from graphc.ir.state import EMA, EMA_STEPS, slot_name
from graphc.model.graph import Graph
from graphc.ops.core import Value
from graphc.ops.passing import where
from graphc.optim.slots import Slots


def update_ema(slots: Slots, weights: Value, decay: float) -> None:
    """Move a param's average toward its new `weights`. The first step copies them."""
    average, count = slots.array(EMA), slots.scalar(EMA_STEPS)
    slots.updates[average] = where(count == 0, weights, average + (1 - decay) * (weights - average))
    slots.updates[count] = count + 1


@contextmanager
def ema_weights(graph: Graph) -> Iterator[None]:
    """Within a `with` block, give the params the averages that an optimizer's `ema_decay` keeps.

    All the graph's programs see them, and so does `save`. Afterwards the params are as before.

    >>> w = (g := graphc.Graph()).param("w", np.float32(0))
    >>> step = graphc.compile(w, updates=graphc.optim.SGD(1, ema_decay=0.5).minimize(-w), on="cpu")
    >>> _ = step(), step()
    >>> with graphc.optim.ema_weights(g):
    ...     float(g.params["w"])
    1.5
    >>> float(g.params["w"])
    2.0
    """
    if not isinstance(graph, Graph):
        raise Error(f"{user_line()}: ema_weights takes a graph, not {type(graph).__name__}")
    store = graph.store
    if not (names := [name for name in graph.params if slot_name(name, EMA) in store.variables]):
        raise Error(
            f"{user_line()}: the graph has no averages: give the optimizer an `ema_decay`, or load"
            " those of a checkpoint with g.restore(path, ema=True)"
        )
    with ExitStack() as stack:
        for name in names:
            if int(store.read(slot_name(name, EMA_STEPS))):
                stack.callback(store.write, name, store.read(name))
                store.write(name, store.read(slot_name(name, EMA)))
        yield
