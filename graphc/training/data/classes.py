"""Giving a model's results the class names that it was trained with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from graphc.ir import dtypes
from graphc.model.graph import Graph
from graphc.ops.core import Value
from graphc.training.data.encoding import Encoding


def classes_of_outputs(graph: Graph) -> dict[str, list[str]]:
    """Return the class names of each output that scores a label's classes, or is their argmax."""
    encoding, found = Encoding.of(graph), {}
    for label, value in graph.inputs.items():
        classes = encoding.classes_of(label)
        for scores in _compared_with(value) if classes else ():
            derived = graph.dag.affected_by([scores.node])
            for name, output in graph.outputs.items():
                is_scores = output.dtype in dtypes.FLOATS and output.shape == scores.shape
                is_choice = output.site.operation == "argmax" and output.shape == scores.shape[:-1]
                if output.node in derived and (is_scores or is_choice):
                    found[name] = classes
    return found


def named(numbers: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Replace class numbers with names. Those beyond the data's classes keep their numbers."""
    spare = map(str, range(len(classes), numbers.max(initial=0) + 1))
    return np.array([*classes, *spare])[numbers]


def _compared_with(label: Value) -> Iterator[Value]:
    """Yield the logits that `cross_entropy` or `accuracy` compares with the label."""
    graph = label.graph
    sites = {graph.values[node].site for node in graph.dag.users(label.node)}
    for value in graph.values:
        if value.site in sites and value.site.operation in ("cross_entropy", "accuracy"):
            yield from (x for x in value.operands if x.site not in sites and x is not label)
