"""python -m benchmarks.table FILE: the manual's table, from what `--json FILE` wrote."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from benchmarks.measure import Comparison


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def row(name: str, x: Comparison) -> str:
    peer = x.fastest_peer
    cells = f"`{name}`", x.case, duration(x.ours), peer, duration(x.peers[peer]), f"{x.ratio:.2f}×"
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    for name, cases in json.loads(Path(sys.argv[1]).read_text())["cases"].items():
        print(*(row(name, Comparison(**case)) for case in cases), sep="\n")
