"""Replacing with words the arrows that would bury the others."""

from __future__ import annotations

from collections import Counter

import networkx as nx

from graphc.views.diagram import Box, Diagram, flow_of

_LONGEST_ARROW = 7  # in rows of boxes: enough for the shortcut around a residual block
_MOST_READERS = 8


def without_long_arrows(diagram: Diagram) -> Diagram:
    """Replace long arrows, such as saved activations', with notes. A box's shortest one stays."""
    flow = flow_of(diagram)
    rows = {box: n for n, boxes in enumerate(nx.topological_generations(flow)) for box in boxes}
    nearest: dict[Box, int] = {x: min(map(rows.__getitem__, flow[x]), default=0) for x in flow}
    arrows = []
    for arrow in diagram.arrows:
        source, target, is_carried = arrow
        if is_carried or rows[target] <= max(rows[source] + _LONGEST_ARROW, nearest[source]):
            arrows.append(arrow)
        else:
            target.distant.append(source.names[0])
    return Diagram(diagram.items, arrows)


def without_fans(diagram: Diagram) -> Diagram:
    """Replace the arrows of a box with many readers, such as a step size's, with a count."""
    readers = Counter(arrow.source for arrow in diagram.arrows)
    popular = {box for box, count in readers.items() if count > _MOST_READERS}
    for box in popular:
        box.details.append(f"read by {readers[box]} boxes")
    return Diagram(diagram.items, [x for x in diagram.arrows if x.source not in popular])
