"""`graphc train` and `graphc plot`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import graphc
from graphc.cli import models
from graphc.cli.command import CommandResult, command, option, repeatable
from graphc.runtime import registry
from graphc.training.data.names import listed
from graphc.training.metrics import read_log
from graphc.training.monitor import MODES
from graphc.training.plot import plot_logs
from graphc.training.train import ranks_for


@command(
    *models.MODEL,
    *models.PLACEMENT,
    *models.WEIGHTS,
    repeatable("--data", "F", f"in place of the model's: {models.DATA_HELP}"),
    repeatable("--holdout", "F", "a share of the rows, or more data"),
    option("--epochs", "N", type=int),
    option("--batch", "N", "rows in a step", type=int),
    option("--out", "W", "keep a checkpoint in this safetensors file"),
    option("--resume", help="carry on from --out, if it exists"),
    option("--best", "W", "keep the weights of the epoch that is best on the holdout in this file"),
    option("--patience", "N", "stop after so many epochs that are no better", type=int),
    option("--monitor", "NAME", "the value that epochs are judged by (default: the loss)"),
    option("--mode", help="whether its least or its greatest is best", choices=MODES),
    option("--log", "F", "write each epoch's metrics to this file, as a line of JSON"),
    option("--plot", "F", "draw the metrics in this .png, .svg or .pdf file"),
    models.DEBUG,
)
def train(
    model: str,
    arg: Sequence[str],
    size: Sequence[str],
    dynamic: Sequence[str],
    weights: Sequence[str],
    partial: bool,
    cast: bool,
    ema: bool,
    data: Sequence[str],
    holdout: Sequence[str],
    **options: Any,
) -> CommandResult | None:
    """Train a model."""
    graph = models.loaded(model, arg, size)
    held = models.files_named(holdout, graph)
    with suppress(TypeError, ValueError):
        held = float(held)
    files, defaults = models.files_named(data, graph), graph.train_options
    read = [model, files, held, defaults.get("data"), defaults.get("holdout")]
    models.check_apart([options[key] for key in ("out", "best", "log", "plot")], read)
    models.check_apart([options[key] for key in ("best", "log", "plot")], weights)
    if "save_params" in defaults:  # a subset must not replace the weights that it adds to
        models.check_apart(options["out"], weights)
    ranks = ranks_for(options["parallel"])
    if weights:
        on = None  # ranks take their weights from the first, through the host
        if ranks.size == 1:
            (on, *_), _ = registry.bind(options["on"], graph.context_names)
        models.restore(graph, weights, partial, cast, ema, on)
    result = graphc.train(graph, files, holdout=held, dynamic=models.dynamic_in(dynamic), **options)
    where = result["context"] if result["processes"] == 1 else f"{result['processes']} processes"
    lines = [f"trained {result['epochs']} epochs on {where} in {result['seconds']:.1f} s"]
    lines += [f"classes of {name}: {listed(each)}" for name, each in result["classes"].items()]
    lines += [f"training loss: {loss:.4f}" for loss in result["losses"][-1:]]
    lines += [f"holdout {name}: {value:.4f}" for name, value in result["holdout"].items()]
    if best := result["best"]:
        remark = ", so training stopped early" if result["stopped_early"] else ""
        lines += [f"best {best['monitor']}: {best['value']:.4f} in epoch {best['epoch']}{remark}"]
    return CommandResult("\n".join(lines), result) if ranks.rank == 0 else None


@command(
    option("logs", "LOG", "what `train --log` wrote, or is still writing", nargs="+"),
    option("--out", "F", "a .png, .svg or .pdf file", required=True),
)
def plot(logs: Sequence[str], out: str) -> CommandResult:
    """Draw the metrics of one training run, or compare several."""
    plot_logs({log: read_log(log) for log in logs}, out)
    return CommandResult(f"wrote {out}", {"out": out})
