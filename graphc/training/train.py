"""The training loop."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphc.errors import Error
from graphc.ir.types import as_count
from graphc.model import checkpoint
from graphc.model.graph import Graph
from graphc.model.program import Program, compile
from graphc.ops.value import Value
from graphc.optim import Adam, Optimizer
from graphc.training.dataset import Batch, Dataset
from graphc.training.epoch import run_epoch

DEFAULT_BATCH = 128
_SECONDS_BETWEEN_SAVES = 1.0


def train(
    graph: Graph,
    data: Any = None,
    *,
    minimize: Value | str | None = None,
    optimizer: Optimizer | None = None,
    report: Mapping[str, Value] | Sequence[Value | str] | None = None,
    holdout: Any = None,
    batch: int | None = None,
    epochs: int | None = None,
    on: Any = None,
    parallel: str | None = None,
    precision: str | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Train `graph` on `data`, a file or a mapping of arrays named after the inputs.

    `holdout` is a share of the rows, or more data. What is left out comes from the model file's
    `train` section. Returns each epoch's mean loss, and the reported values on the holdout.
    """
    given = {"data": data, "minimize": minimize, "optimizer": optimizer, "report": report}
    given |= {"holdout": holdout, "batch": batch, "epochs": epochs}
    job = _Job.of(graph, graph.train_options | {k: v for k, v in given.items() if v is not None})
    started = time.perf_counter()
    step = compile(
        job.loss,
        updates=job.optimizer.minimize(job.loss),
        on=on,
        parallel=parallel,
        precision=precision,
    )
    evaluate = compile(
        job.report, on=step.contexts if on is None else on, parallel=parallel, precision=precision
    )
    training, held = _datasets(graph, job, step, evaluate)
    if resume and out is None:
        raise Error("to resume, name the checkpoint with --out")
    losses = _resume(graph, out) if out is not None and resume and os.path.exists(out) else []
    _run_epochs(graph, job, step, training.kept_on(step.contexts[0]), losses, out, progress)
    return {
        "context": ",".join(context.name for context in step.contexts),
        "epochs": len(losses),
        "losses": losses,
        "holdout": _means(evaluate, held.batches(job.batch)) if held else {},
        "seconds": time.perf_counter() - started,
    }


@dataclass(frozen=True)
class _Job:
    data: Any
    holdout: Any
    loss: Value
    optimizer: Optimizer
    report: dict[str, Value]
    batch: int
    epochs: int

    @staticmethod
    def of(graph: Graph, options: Mapping[str, Any]) -> _Job:
        def value(named: Any) -> Value:
            return named if isinstance(named, Value) else graph[named]

        for key in ("data", "minimize"):
            if key not in options:
                raise Error(
                    f"training needs `{key}`, as an argument or in the file's `train` section"
                )
        loss = value(options["minimize"])
        report = options.get("report") or {loss.site.name or "loss": loss}
        if not isinstance(report, Mapping):
            report = {each if isinstance(each, str) else each.site.label: each for each in report}
        reported = {name: value(each) for name, each in report.items()}
        for name, each in reported.items():
            if each.size != 1:
                raise each.site.error(
                    f"{name!r} is {each.type}, and only one number can be reported"
                )
        return _Job(
            options["data"],
            options.get("holdout", 0),
            loss,
            options.get("optimizer") or Adam(),
            reported,
            as_count(options.get("batch", DEFAULT_BATCH), "batch"),
            as_count(options.get("epochs", 1), "epochs", least=0),
        )


def _datasets(
    graph: Graph, job: _Job, step: Program, evaluate: Program
) -> tuple[Dataset, Dataset | None]:
    share = job.holdout if isinstance(job.holdout, int | float) else None
    names = dict.fromkeys(step.input_names + (evaluate.input_names if share else []))
    everything = Dataset.of(job.data, graph, list(names))
    training, held = everything, None
    if share is None:
        held = Dataset.of(job.holdout, graph, evaluate.input_names)
    elif not 0 <= share < 1:
        raise Error(f"holdout must be a share from 0 up to 1, or a file, not {share}")
    elif share:
        order = everything.permutation(graph.seed, "holdout")
        count = round(share * everything.rows)
        training, held = everything.select(order[count:]), everything.select(order[:count])
    if training.rows == 0 or (held and held.rows == 0):
        empty = "train on" if training.rows == 0 else "hold out"
        raise Error(f"of {everything.rows} rows, there are none to {empty}")
    return training, held


def _resume(graph: Graph, path: str | os.PathLike[str]) -> list[float]:
    """Restore the graph. Returns the losses of the epochs that are done."""
    graph.restore(path)
    return [float(loss) for loss in checkpoint.read(path)[1].get("losses", "").split()]


def _run_epochs(
    graph: Graph,
    job: _Job,
    step: Program,
    data: Dataset,
    losses: list[float],
    out: str | os.PathLike[str] | None,
    progress: bool,
) -> None:
    from tqdm import tqdm  # slow to import

    def save() -> float:
        if out is not None:
            checkpoint.save(graph.store, out, {"losses": " ".join(map(repr, losses))})
        return time.monotonic()

    steps = math.ceil(data.rows / job.batch)
    saved_at = -math.inf  # the first epoch is always saved, so that a bad path shows early
    total, done = steps * job.epochs, steps * min(len(losses), job.epochs)
    with tqdm(total=total, initial=done, unit="step", file=sys.stderr, disable=not progress) as bar:
        for epoch in range(len(losses), job.epochs):
            bar.set_description(f"epoch {epoch + 1}/{job.epochs}", refresh=False)
            order = data.permutation(graph.seed, f"epoch {epoch}")
            losses.append(run_epoch(step, data, job.batch, order, bar.update))
            bar.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
            if epoch + 1 < job.epochs and time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                saved_at = save()
    save()


def _means(program: Program, batches: Iterable[tuple[int, Batch]]) -> dict[str, float]:
    """Each output, averaged over the batches by their rows."""
    results = [(rows, program(batch)) for rows, batch in batches]
    total = sum(rows for rows, _ in results)
    return {
        name: sum(rows * float(values[name]) for rows, values in results) / total
        for name in results[0][1]
    }
