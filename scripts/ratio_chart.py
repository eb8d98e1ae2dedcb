"""Draws the README's chart from the table in docs/benchmarks.md, to standard output."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
WITHOUT_A_PEER = ("two_contexts", "data_parallel")
WIDTH, LINE, PARITY, DOUBLING = 640, 18, 270, 110  # pixels
WIN, LOSS = "#2a72c8", "#d1622b"


def worst_ratios() -> dict[str, float]:
    ratios = defaultdict(list)
    for name, ratio in re.findall(r"^\| `(\w+)` .* ([\d.]+)× \|$", PAGE.read_text(), re.MULTILINE):
        ratios[name].append(float(ratio))
    return {name: min(each) for name, each in ratios.items() if name not in WITHOUT_A_PEER}


def bar(name: str, ratio: float, y: int) -> str:
    """From 1× on a logarithmic scale, so that a loss points left."""
    end = round(PARITY + DOUBLING * math.log2(ratio))
    colour, at, anchor = (WIN, end + 5, "start") if ratio >= 1 else (LOSS, end - 5, "end")
    box = f'x="{min(end, PARITY)}" y="{y - 11}" width="{abs(end - PARITY)}" height="13"'
    return (
        f'<text x="10" y="{y}">{name}</text><rect {box} fill="{colour}"/>'
        f'<text x="{at}" y="{y}" text-anchor="{anchor}">{ratio:.2f}×</text>'
    )


ranked = sorted(worst_ratios().items(), key=lambda pair: -pair[1])
height = LINE * (len(ranked) + 2)
title = (
    "The fastest PyTorch or JAX configuration's time over graphc's, in each workload's worst case"
)
print(
    f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
    ' font-family="sans-serif" font-size="12">',
    '<rect width="100%" height="100%" fill="white"/>',
    f'<text x="10" y="{LINE}">{title}</text>',
    *(bar(name, ratio, LINE * row + 6) for row, (name, ratio) in enumerate(ranked, 2)),
    f'<path d="M{PARITY} {LINE + 8}V{height - 6}" stroke="black"/>',
    "</svg>",
    sep="\n",
)
