"""Draws the README's chart from the table in docs/benchmarks.md, to standard output."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
WITHOUT_A_PEER = ("two_contexts", "data_parallel", "fully_sharded")
WIDTH, LINE, MARGIN, LETTER = 640, 18, 10, 8  # pixels; few letters are wider, in any usual font
WIN, LOSS = "#2a72c8", "#d1622b"


def worst_ratios() -> dict[str, float]:
    ratios = defaultdict(list)
    for name, ratio in re.findall(r"^\| `(\w+)` .* ([\d.]+)× \|$", PAGE.read_text(), re.MULTILINE):
        ratios[name].append(float(ratio))
    return {name: min(each) for name, each in ratios.items() if name not in WITHOUT_A_PEER}


def label(ratio: float) -> str:
    return f"{ratio:.2f}×"


def scale_for(ratios: dict[str, float]) -> Callable[[float], int]:
    """Map ratios to x logarithmically, so a loss points left, with room for labels at both ends."""
    low, high = min(1, *ratios.values()), max(2, *ratios.values())
    left = MARGIN + LETTER * (max(map(len, ratios)) + len(label(low)) + 1)
    right = WIDTH - MARGIN - LETTER * (len(label(high)) + 1)
    return lambda ratio: round(left + (right - left) * math.log(ratio / low, high / low))


def bar(name: str, ratio: float, y: int) -> str:
    end = position(ratio)
    colour, at, anchor = (WIN, end + 5, "start") if ratio >= 1 else (LOSS, end - 5, "end")
    box = f'x="{min(end, parity)}" y="{y - 11}" width="{abs(end - parity)}" height="13"'
    return (
        f'<text x="{MARGIN}" y="{y}">{name}</text><rect {box} fill="{colour}"/>'
        f'<text x="{at}" y="{y}" text-anchor="{anchor}">{label(ratio)}</text>'
    )


ranked = sorted(worst_ratios().items(), key=lambda pair: -pair[1])
position = scale_for(dict(ranked))
parity, height = position(1), LINE * (len(ranked) + 2)
title = (
    "The fastest PyTorch or JAX configuration's time over graphc's, in each workload's worst case"
)
print(
    f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
    ' font-family="sans-serif" font-size="12">',
    '<rect width="100%" height="100%" fill="white"/>',
    f'<text x="{MARGIN}" y="{LINE}">{title}</text>',
    *(bar(name, ratio, LINE * row + 6) for row, (name, ratio) in enumerate(ranked, 2)),
    f'<path d="M{parity} {LINE + 8}V{height - 6}" stroke="black"/>',
    "</svg>",
    sep="\n",
)
