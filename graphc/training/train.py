"""`graphc.train`."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from graphc import files
from graphc.errors import Error
from graphc.ir.arguments import typed
from graphc.ir.site import warn
from graphc.model.compiling import compile
from graphc.model.graph import Graph
from graphc.ops.core import Value
from graphc.optim.optimizer import Optimizer
from graphc.runtime.ranks import group
from graphc.training.checkpointer import Checkpointer, Ranks
from graphc.training.data.encoding import Encoding
from graphc.training.display import Display
from graphc.training.job import Job
from graphc.training.means import with_divisor
from graphc.training.metrics import Log, Record
from graphc.training.plot import check_plottable, plot_logs
from graphc.training.position import Position
from graphc.training.trainer import Trainer

_Path = str | os.PathLike[str]


@typed
def train(
    graph: Graph,
    data: Any = None,
    *,
    minimize: Value | str | None = None,
    optimizer: Optimizer | None = None,
    report: Mapping[str, Value] | Sequence[Value | str] | None = None,
    holdout: Any = None,
    layout: Mapping[str, Any] | None = None,
    batch: int | None = None,
    epochs: int | None = None,
    on: Any = None,
    parallel: str | None = None,
    precision: str | None = None,
    out: _Path | None = None,
    resume: bool = False,
    log: _Path | None = None,
    plot: _Path | None = None,
    progress: bool = True,
    debug: bool = False,
    monitor: Value | str | None = None,
    mode: str | None = None,
    patience: int | None = None,
    min_delta: float | None = None,
    best: _Path | None = None,
    save_params: Any = None,
    dynamic: Any = None,
) -> dict[str, Any]:
    """Train `graph` on `data`: a file, a list of them, or a mapping from inputs to arrays.

    `holdout` is a share of the rows, or more data. What is left out comes from the model file's
    `train` section. Returns each epoch's mean loss, and the reported values on the holdout.
    The weights of the epoch that is best by `monitor` go to the file `best`, and training stops
    after `patience` epochs that are no better. `save_params` limits the files to those params.
    Sequences of unequal length are padded to each batch's longest. Sizes that differ between
    batches share a plan, as with `compile`'s `dynamic`, unless that is False.

    >>> g, x = graphc.Graph(), np.linspace(-1, 1, 64)[:, None]
    >>> loss = nn.mse_loss(nn.dense(g.input("x", ("batch", 1)), 1), g.input("y", ("batch", 1)))
    >>> result = graphc.train(g, {"x": x, "y": 3 * x}, minimize=loss, epochs=2, on="cpu")
    >>> result["losses"][1] < result["losses"][0]
    True
    """
    given = {"data": data, "minimize": minimize, "optimizer": optimizer, "report": report}
    given |= {"holdout": holdout, "layout": layout, "batch": batch, "epochs": epochs}
    given |= {"monitor": monitor, "mode": mode, "patience": patience, "min_delta": min_delta}
    job = Job.of(graph, given | {"best": best, "save_params": save_params})
    if resume and out is None:
        raise Error("to resume, name the checkpoint with --out")
    started, ranks = time.perf_counter(), ranks_for(parallel)
    with ExitStack() as stack:
        paths = out, best, log, plot
        ranks.on_first("checks the files to write", lambda: _prepare_files(*paths, stack))
        options: dict[str, Any] = {"parallel": parallel, "precision": precision, "debug": debug}
        options["dynamic"] = dynamic
        updates = job.optimizer.minimize(job.loss)
        step = compile(with_divisor(job.loss), updates=updates, on=on, **options)
        outputs = {name: with_divisor(value) for name, value in job.report.items()}
        evaluate = compile(outputs, on=step.contexts if on is None else on, **options)
        display = stack.enter_context(Display(progress and ranks.rank == 0))
        checkpointer = Checkpointer(job, out, best, ranks)
        checkpointer.check_complete(job.loss, updates)
        notes = checkpointer.restore() if resume else None
        with display.busy_with("reading the data"):
            read = job.read(step.input_names, evaluate.input_names, step.contexts[0])
        position = Position(graph.seed, read.training.rows, job.batch)
        _check_agreement(position, job.epochs, ranks)
        if notes is not None:
            if (changes := position.resume(notes)) and ranks.rank == 0:
                warn(f"{out} is from another run: {', '.join(changes)}")
            if position.best and not (job.monitor and job.monitor.judges_like(position.best)):
                position.best = None
            if position.best and best is not None and ranks.rank == 0 and not os.path.exists(best):
                warn(
                    f"there is no {best} until an epoch is better than epoch {position.best.epoch}"
                )
            checkpointer.note_kept(position)
        history = Log(log if ranks.rank == 0 else None, position.losses)

        def record(entry: Record) -> None:
            ranks.on_first("writes the log", lambda: history.add(entry))

        trainer = Trainer(job, step, evaluate, read, position, ranks, display, checkpointer, debug)
        trainer.run(None if log is None and plot is None else record)
        reported = trainer.holdout()
    if plot is not None:
        ranks.on_first("draws the plot", lambda: plot_logs({"": history.records}, plot))
    encoding = Encoding.of(graph)
    return {
        "context": ",".join(context.name for context in step.contexts),
        "processes": ranks.size,
        "epochs": position.epoch,
        "losses": position.losses,
        "holdout": reported,
        "best": position.best and position.best._asdict(),
        "stopped_early": trainer.has_stopped_early,
        "classes": {name: x for name in graph.inputs if (x := encoding.classes_of(name))},
        "seconds": time.perf_counter() - started,
    }


def ranks_for(parallel: str | None) -> Ranks:
    """Return the ranks that train together. Without `parallel`, each is alone, and needs no MPI."""
    return group.current() if parallel else group.Alone()


def _prepare_files(
    out: _Path | None, best: _Path | None, log: _Path | None, plot: _Path | None, stack: ExitStack
) -> None:
    """Check the paths before any work is done, and claim the checkpoints until `stack` closes."""
    paths = [
        files.as_path(path, "`out`, `best`, `log` and `plot` are paths")
        for path in (out, best, log, plot)
        if path is not None
    ]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise Error("the checkpoints, the log and the plot each need a file of their own")
    if plot is not None:
        check_plottable(plot)
    for flag, path in (("--out", out), ("--best", best)):
        if path is not None:
            refusal = (
                f"another trainer is writing {path}: wait for it to end, or name another {flag}"
            )
            stack.enter_context(files.claiming(path, refusal))
    for path in paths:
        files.check_replaceable(path)
        files.remove_leftovers(path)


def _check_agreement(position: Position, epochs: int, ranks: Ranks) -> None:
    """Refuse ranks that would draw different batches, which would silently train wrongly."""
    own = f"{position.rows} rows, batch {position.batch}, {epochs} epochs and seed {position.seed}"
    if (first := ranks.on_first("compares its data", lambda: own)) != own:
        raise Error(f"rank {ranks.rank} has {own}, but rank 0 has {first}")
