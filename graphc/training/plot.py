"""A picture of training logs: the loss, and beside it each value that was reported."""

from __future__ import annotations

import importlib.util
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.files import check_replaceable, replacing
from graphc.training.metrics import Record

_FORMATS = (".png", ".svg", ".pdf")
_PANELS_ABREAST = 3
_MOST_MARKERS = 30
_LINEAR_RANGE = 30  # a loss that falls by more than this factor gets a logarithmic axis
_STYLE: Any = {
    "text.parse_math": False,  # a name is never markup
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "lines.markersize": 4,
}


def check_plottable(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in _FORMATS:
        raise Error(f"cannot write {path}: its name must end in {', '.join(_FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise Error("plots need matplotlib: run `pip install matplotlib`")
    check_replaceable(path)


def plot_logs(logs: Mapping[str, Sequence[Record]], path: str | os.PathLike[str]) -> None:
    """Plot training logs to an image file. Each log has one colour in all the panels."""
    check_plottable(path)
    import matplotlib  # slow to import, and optional
    from matplotlib.figure import Figure

    records = [record for log in logs.values() for record in log]
    names = list(dict.fromkeys(name for record in records for name in record.get("holdout", {})))
    columns, rows = min(len(names) + 1, _PANELS_ABREAST), len(names) // _PANELS_ABREAST + 1
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((5 * columns, 3.6 * rows), layout="constrained")
        loss, *others = (figure.add_subplot(rows, columns, n + 1) for n in range(len(names) + 1))
        lines = [_draw_loss(loss, log, f"C{n}") for n, log in enumerate(logs.values())]
        _finish(loss, "training loss", records, may_be_logarithmic=True)
        for name, panel in zip(names, others, strict=True):
            for number, log in enumerate(logs.values()):
                values = {
                    x["epoch"]: x["holdout"][name] for x in log if name in x.get("holdout", {})
                }
                _draw(panel, values, f"C{number}")
            _finish(panel, f"holdout {name}", records)
        if len(logs) > 1:
            loss.legend(lines, list(logs))
        with replacing(path) as scratch:
            figure.savefig(scratch, format=Path(path).suffix[1:].lower(), dpi=150)


def _draw_loss(panel: Any, log: Sequence[Record], colour: str) -> Any:
    """Draw each epoch's mean loss at its middle, over the faint curve of its steps."""
    curve = {
        record["epoch"] - 1 + (number + 0.5) / len(record["curve"]): loss
        for record in log
        for number, loss in enumerate(record.get("curve", []))
    }
    panel.plot(list(curve), np.array(list(curve.values()), float), color=colour, alpha=0.3, lw=1)
    return _draw(panel, {record["epoch"] - 0.5: record["loss"] for record in log}, colour)


def _draw(panel: Any, points: Mapping[float, Any], colour: str) -> Any:
    marker = "o" if len(points) <= _MOST_MARKERS else None
    values = np.array(list(points.values()), float)
    return panel.plot(list(points), values, color=colour, marker=marker)[0]


def _finish(
    panel: Any, title: str, records: Sequence[Record], may_be_logarithmic: bool = False
) -> None:
    from matplotlib.ticker import FormatStrFormatter, NullFormatter

    low, high = panel.dataLim.intervaly
    if may_be_logarithmic and 0 < low * _LINEAR_RANGE < high:
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        panel.yaxis.set_minor_formatter(NullFormatter())
    epochs = max((record["epoch"] for record in records), default=1)
    panel.set(xlabel="epoch", xlim=(0, epochs * 1.03))
    panel.set_title("".join(x if x.isprintable() else "?" for x in title), loc="left")
    panel.locator_params(axis="x", integer=True)
