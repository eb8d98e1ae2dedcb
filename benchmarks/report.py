"""python -m benchmarks.report FILE... [--chart docs/ratios.svg]

Prints the manual's table from what `python -m benchmarks --json FILE` wrote, and draws its chart.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

from benchmarks.measure import Comparison
from benchmarks.workloads import WORKLOADS

_AGAINST_OURSELVES = ("two_contexts", "data_parallel")


def duration(seconds: float) -> str:
    unit, scale = next(
        x for x in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 0)) if seconds >= x[1]
    )
    return f"{seconds / (scale or 1e-9):.3g} {unit}"


def table(rows: Mapping[str, list[Comparison]]) -> str:
    lines = ["| Name | Case | graphc | Fastest peer | Its time | Ratio |", "|---" * 6 + "|"]
    for name, cases in rows.items():
        for x in cases:
            theirs = f"{x.fastest_peer} | {duration(x.peers[x.fastest_peer])}"
            lines.append(
                f"| `{name}` | {x.case} | {duration(x.ours)} | {theirs} | {x.ratio:.2f}× |"
            )
    return "\n".join(lines)


def draw(rows: Mapping[str, list[Comparison]], device: str, path: Path) -> None:
    """A bar from 1× for each workload's worst case, so that a loss points left."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    worst = {name: min(x.ratio for x in cases) for name, cases in rows.items()}
    names = sorted(worst.keys() - _AGAINST_OURSELVES, key=worst.__getitem__)
    ratios = [worst[name] for name in names]
    axes = Figure((7, 0.8 + 0.19 * len(names)), layout="constrained").subplots()
    colours = ["#2a72c8" if ratio >= 1 else "#d1622b" for ratio in ratios]
    bars = axes.barh(names, [ratio - 1 for ratio in ratios], 0.7, left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios], padding=3, size=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(*ratios, 1) / 1.3, max(ratios) * 1.3))
    axes.set_title(f"Speed against the fastest PyTorch or JAX configuration ({device})", size=10)
    axes.xaxis.set_visible(False)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=9)
    axes.margins(y=0.01)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "graphc"}):
        axes.figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report")
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    reports = [json.loads(file.read_text()) for file in options.files]
    if len(devices := {report["device"] for report in reports}) > 1:
        parser.error(f"the files are from different cards: {', '.join(sorted(devices))}")
    found = {name: cases for report in reports for name, cases in report["cases"].items()}
    rows = {name: [Comparison(**x) for x in found[name]] for name in WORKLOADS if name in found}
    print(table(rows))
    if options.chart:
        draw(rows, *devices, options.chart)


if __name__ == "__main__":
    main()
