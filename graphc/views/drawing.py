"""`graphc.draw`."""

from __future__ import annotations

import os
from pathlib import Path

from graphc.errors import Error, byte_count
from graphc.files import replacing
from graphc.ir.arguments import typed
from graphc.ir.site import user_line
from graphc.model.program import Program
from graphc.schedule.plan import Plan
from graphc.views import svg
from graphc.views.diagram import boxes_in, diagram_of
from graphc.views.folding import folded
from graphc.views.thinning import without_fans, without_long_arrows

MOST_BOXES = 1500  # more would take minutes to lay out


class Drawing:
    """A picture of a plan, which a notebook shows and `save` writes. `svg` is its text."""

    def __init__(self, svg: str) -> None:
        self.svg = svg

    @typed
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to an .svg file."""
        check_name(path)
        with replacing(path) as scratch:
            scratch.write_text(self.svg, "utf-8")

    def _repr_svg_(self) -> str:
        return self.svg


@typed
def draw(program: Program | Plan, /, *, fold: bool = True, **sizes: int) -> Drawing:
    """Draw a program's kernels at these named sizes, or a plan's. It needs pygraphviz.

    With `fold`, a block that repeats is shown once.

    >>> program = graphc.compile(nn.dense(graphc.Graph().input("x", ("batch", 4)), 2), on="cpu")
    >>> graphc.draw(program, batch=8).save("dense.svg")
    """
    if not isinstance(program, Program | Plan):
        raise Error(f"{user_line()}: draw takes a program, which graphc.compile makes, or a plan")
    if isinstance(program, Plan) and sizes:
        raise Error(f"{user_line()}: a plan has its sizes already")
    plan = program if isinstance(program, Plan) else program.plan(**sizes)
    diagram = without_long_arrows(diagram_of(plan))
    diagram = without_fans(folded(diagram) if fold else diagram)
    if (count := len(list(boxes_in(diagram.items)))) > MOST_BOXES:
        raise Error(f"the picture would have {count} boxes, and can have {MOST_BOXES}")
    kernels = f"{len(plan.kernels)} kernel{'s' * (len(plan.kernels) != 1)}"
    caption = f"{kernels} in {byte_count(plan.peak_bytes)}"
    return Drawing(svg.render(diagram, caption, [x.name for x in plan.targets]))


def check_name(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() != ".svg":
        raise Error(f"cannot write {path}: its name must end in .svg")
