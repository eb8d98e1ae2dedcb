"""The content of a plan's picture: a box for each fusion, and arrows for the data between them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import networkx as nx

from graphc.artifact import Launch, Replay, Span
from graphc.fusion.fusion import Fusion
from graphc.ir.dag import Dag
from graphc.ir.op import Kind, Op
from graphc.ir.state import Role
from graphc.kernels.gemm.ops import Gemm
from graphc.kernels.gemm.problem import GemmProblem
from graphc.loops.op import Loop, Strategy, operands_and_results
from graphc.loops.persistent import PersistentConfig
from graphc.loops.replay import Replayed
from graphc.loops.row_loop import RowLoopConfig
from graphc.ops.creation import Input, State, Transformed
from graphc.ops.passing import Copy
from graphc.ops.tuples import GetTupleElement
from graphc.schedule.plan import Plan
from graphc.views.wording import listed, short_places


@dataclass(eq=False)
class Box:
    """A box for a fusion; or, without a context, for an input or an output."""

    context: int | None
    names: list[str]
    details: list[str]
    params: list[str] = field(default_factory=list)
    distant: list[str] = field(default_factory=list)  # what it reads without an arrow
    footer: str = ""
    tooltip: str = ""
    likeness: Hashable = field(default_factory=object)  # equal for boxes that may fold into one


@dataclass(eq=False)
class Frame:
    """A frame around a loop's body, or around the first copy of a repeated block."""

    title: str
    items: list[Item]
    loop: str | None = None  # how it runs


Item: TypeAlias = Box | Frame


class Arrow(NamedTuple):
    source: Box
    target: Box
    is_carried: bool = False  # from one turn of a frame to the next


@dataclass
class Diagram:
    items: list[Item]
    arrows: list[Arrow]


def boxes_in(items: Sequence[Item]) -> Iterator[Box]:
    for item in items:
        yield from boxes_in(item.items) if isinstance(item, Frame) else [item]


def flow_of(diagram: Diagram) -> nx.DiGraph[Box]:
    flow: nx.DiGraph[Box] = nx.DiGraph()
    flow.add_nodes_from(boxes_in(diagram.items))
    flow.add_edges_from((a, b) for a, b, is_carried in diagram.arrows if not is_carried)
    return flow


def diagram_of(plan: Plan) -> Diagram:
    inputs: dict[str, Box] = {}
    arrows: list[Arrow] = []
    placed = {fusion: (number, context) for number, context, fusion, _ in _fusions_of(plan)}

    def leaf(dag: Dag, node: int) -> list[_Source]:
        if isinstance(op := dag[node].op, Input):
            box = Box(None, [dag[node].site.label], [f"input {dag[node].type}"])
            return [inputs.setdefault(op.key, box)]
        if isinstance(op, Transformed):
            return [*op.params]
        return [op.key] if isinstance(op, State) and Role.of(op.key) is Role.PARAM else []

    builder = _DiagramBuilder(placed, leaf, arrows)
    builder.connect()
    returned, outputs = {x for binding in plan.outputs for x in binding.regions}, []
    for _, _, fusion, spans in _fusions_of(plan):
        for node in (node for node in fusion.writes if spans[node].region in returned):
            made = fusion.dag[node]
            outputs.append(Box(None, [made.site.label], [f"output {made.type}"]))
            sources = builder.sources(fusion.dag, node)
            arrows += [Arrow(x, outputs[-1]) for x in sources if isinstance(x, Box)]
    return Diagram([*inputs.values(), *builder.items, *outputs], list(dict.fromkeys(arrows)))


def _fusions_of(plan: Plan) -> Iterator[tuple[int, int, Fusion, dict[int, Span]]]:
    """Yield each fusion with its step's number, its context, and the spans of its results."""
    for number, step in enumerate(plan.steps):
        if isinstance(step, Launch | Replay):
            spans = dict(plan.origins.spans_of(step))
            yield from (
                (number, step.queue.context, x, spans) for x in plan.origins.fusions_of(step)
            )


_Source: TypeAlias = Box | str  # a param is only named


class _DiagramBuilder:
    """Builds the boxes, frames and arrows for the fusions of a plan, or of a loop's body."""

    def __init__(
        self,
        placed: dict[Fusion, tuple[int, int]],
        leaf: Callable[[Dag, int], list[_Source]],
        arrows: list[Arrow],
    ) -> None:
        self._leaf, self._arrows = leaf, arrows
        self._boxes: dict[Fusion, Box] = {}
        self._loops: dict[Fusion, _DiagramBuilder] = {}
        self._makers = {node: fusion for fusion in placed for node in fusion.writes}
        self.items: list[Item] = []
        for fusion in _in_order(list(placed)):
            if isinstance(fusion.anchor, Loop):
                strategy = fusion.anchor.strategy
                inner = self._loops[fusion] = self._open(fusion, strategy, placed[fusion])
                title = f"{fusion.dag[fusion.group.members[0]].site.label}: {strategy}"
                self.items.append(Frame(title, inner.items, str(strategy)))
            else:
                self._boxes[fusion] = _box(fusion, *placed[fusion])
                self.items.append(self._boxes[fusion])

    def connect(self) -> None:
        for fusion, box in self._boxes.items():
            for source in (x for node in fusion.reads for x in self.sources(fusion.dag, node)):
                if isinstance(source, Box):
                    self._arrows.append(Arrow(source, box))
                elif source not in box.params:
                    box.params.append(source)
        for fusion, inner in self._loops.items():
            inner.connect()
            assert isinstance(fusion.anchor, Loop)
            body = fusion.anchor.strategy.body
            for key, node in body.computation.updates.items():
                carry = body.leaves.get(key)
                readers = [box for each, box in inner._boxes.items() if carry in each.reads]
                sources = inner.sources(body.computation.dag, node)
                makers = [x for x in sources if isinstance(x, Box)]
                self._arrows += [Arrow(a, b, is_carried=True) for a in makers for b in readers]

    def sources(self, dag: Dag, node: int) -> list[_Source]:
        if (fusion := self._makers.get(node)) is None:
            return self._leaf(dag, node)
        if not isinstance(fusion.anchor, Loop):
            return [self._boxes[fusion]]
        _, results = operands_and_results(dag, fusion.group.members)
        body = fusion.anchor.strategy.body
        step = body.computation
        inside = [*map(step.updates.get, body.returned), *step.outputs]
        made = dict(zip(results, inside, strict=True)).get(node)
        return [] if made is None else self._loops[fusion].sources(step.dag, made)

    def _open(self, loop: Fusion, strategy: Strategy, place: tuple[int, int]) -> _DiagramBuilder:
        operands, _ = operands_and_results(loop.dag, loop.group.members)

        def leaf(dag: Dag, node: int) -> list[_Source]:
            key = dag[node].op.attributes.get("key")
            return self.sources(loop.dag, operands[key]) if key in operands else []

        return _DiagramBuilder(dict.fromkeys(_body_fusions(strategy), place), leaf, self._arrows)


def _in_order(fusions: Sequence[Fusion]) -> list[Fusion]:
    """Sort fusions in model order. One that reads only params or inputs goes before its user."""
    ordered = sorted(fusions, key=lambda fusion: min(fusion.group.members))
    made = {node for fusion in fusions for node in fusion.writes}
    first_reads = {
        node: n for n, fusion in reversed([*enumerate(ordered)]) for node in fusion.reads
    }

    def place(number: int, fusion: Fusion) -> float:
        readers = [first_reads[node] for node in fusion.writes if node in first_reads]
        return min(readers) - 0.5 if readers and made.isdisjoint(fusion.reads) else number

    return [fusion for _, fusion in sorted(enumerate(ordered), key=lambda pair: place(*pair))]


def _body_fusions(strategy: Strategy) -> list[Fusion]:
    if isinstance(strategy, PersistentConfig):
        return [each.fusion for each in strategy.fusions]
    if isinstance(strategy, RowLoopConfig):
        return [strategy.fusion]
    assert isinstance(strategy, Replayed)
    own = (
        [task.replays] if task.replays else [x.fusion for x in task.bodies]
        for task in strategy.tasks
    )
    return [fusion for fusions in own for fusion in fusions]


def _is_work(op: Op) -> bool:
    return op.kind is not Kind.VIEW and not isinstance(op, Copy | GetTupleElement)


def _box(fusion: Fusion, step: int, context: int) -> Box:
    dag = fusion.dag
    working = [x for x in fusion.nodes if _is_work(dag[x].op)]
    own = {dag[node].site.label for node in fusion.group.members}
    sites = [dag[node].site for node in working or fusion.group.members]
    sites = [x for x in sites if x.label in own or x.name] or [dag[fusion.writes[0]].site]
    ops = [
        f"matmul {GemmProblem.of(fusion, x)}" if isinstance(dag[x].op, Gemm) else dag[x].op.name
        for x in sorted(working, key=lambda node: dag[node].op.kind is Kind.MAP)
    ]
    results = listed((str(dag[node].type) for node in fusion.writes), 2)
    places = [site.place for site in sites]
    return Box(
        context,
        names=list(dict.fromkeys(site.label for site in sites)),
        details=[listed(ops, 4) or "copy", f"→ {results}"],
        footer=f"#{step}  {short_places(places)}",
        tooltip="\n".join(dict.fromkeys(map(str, sites))),
        likeness=(context, fusion.fingerprint),
    )
