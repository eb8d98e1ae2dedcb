"""A training job's settings, from `train`'s arguments and the model file, and its data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir.types import as_count
from graphc.model.graph import Graph
from graphc.ops.core import Value
from graphc.ops.params import selected_params
from graphc.optim import Adam
from graphc.optim.optimizer import Optimizer
from graphc.runtime.context import Context
from graphc.training.data.dataset import Dataset
from graphc.training.data.loaded import LoadedArray
from graphc.training.data.reading import DataReader
from graphc.training.monitor import Monitor

DEFAULT_BATCH = 128


@dataclass(frozen=True)
class Data:
    training: Dataset
    held: Dataset | None
    loaded: Mapping[str, LoadedArray]  # the training data as it was read, for messages


@dataclass(frozen=True)
class Job:
    graph: Graph
    data: Any
    layout: Any
    holdout: Any
    loss: Value
    optimizer: Optimizer
    report: dict[str, Value]
    batch: int
    epochs: int
    monitor: Monitor | None
    save_params: list[str] | None

    @staticmethod
    def of(graph: Graph, given: Mapping[str, Any]) -> Job:
        def value(named: Any) -> Value:
            return named if isinstance(named, Value) else graph[named]

        given, options = {key: x for key, x in given.items() if x is not None}, graph.train_options
        if "monitor" in given and str(given["monitor"]) != options.get("monitor"):
            options = {key: x for key, x in options.items() if key != "mode"}  # of another value
        options = options | given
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
        monitor = None
        if options.keys() & {"monitor", "patience", "best"}:
            name = _reported_as(options.get("monitor", loss), reported, graph)
            monitor = Monitor.of(name, reported[name] is loss, options)
        for name, each in reported.items():
            if each.size != 1:
                raise each.site.error(
                    f"{name!r} is {each.type}, and only one number can be reported"
                )
        holdout = options.get("holdout", 0)
        if isinstance(holdout, int | float) and not 0 <= holdout < 1:
            raise Error(f"holdout must be a share from 0 up to 1, or a file, not {holdout}")
        if monitor and isinstance(holdout, int | float) and not holdout:
            raise Error(
                "`patience`, `best` and `monitor` judge the epochs on a `holdout`: give one"
            )
        return Job(
            graph,
            options["data"],
            options.get("layout"),
            holdout,
            loss,
            options.get("optimizer") or Adam(),
            reported,
            as_count(options.get("batch", DEFAULT_BATCH), "batch"),
            as_count(options.get("epochs", 1), "epochs", least=0),
            monitor,
            selected_params(graph, options["save_params"]) if "save_params" in options else None,
        )

    def read(self, trained: Sequence[str], evaluated: Sequence[str], context: Context) -> Data:
        """Read the `trained` and `evaluated` inputs' data, and split off or read the holdout."""
        graph, share = self.graph, self.holdout if isinstance(self.holdout, int | float) else None
        reader = DataReader(graph, self.layout, learns=True)
        names = list(dict.fromkeys([*trained, *(evaluated if share else ())]))
        loaded = reader.read(self.data, names, is_training=True)
        raw = Dataset.of({name: each.data for name, each in loaded.items()}, graph)
        order = raw.permutation(graph.seed, "holdout") if share else np.arange(raw.rows)
        held_rows, rows = np.split(order, [round((share or 0) * raw.rows)])
        if len(rows) == 0 or (share and len(held_rows) == 0):
            empty = "hold out" if len(rows) else "train on"
            raise Error(f"of {raw.rows} rows, there are none to {empty}")
        # The holdout has no say in how the data is standardized.
        everything = Dataset.of(reader.columns(loaded, rows), graph).kept_on(context)
        held = everything.part(held_rows) if share else None
        if share is None:
            held = Dataset.of(reader.columns(reader.read(self.holdout, evaluated)), graph)
            if held.rows == 0:
                raise Error("the holdout has no rows")
        reader.encoding.keep_with(graph)
        return Data(everything.part(rows), held, loaded)


def _reported_as(named: Any, reported: dict[str, Value], graph: Graph) -> str:
    """Return the name under which a value is reported, and add it to the report if it is not."""
    if isinstance(named, str) and named in reported:
        return named
    value = named if isinstance(named, Value) else graph[named]
    own = named if isinstance(named, str) else value.site.name or value.site.label
    name = next((name for name, each in reported.items() if each is value), own)
    if reported.setdefault(name, value) is not value:
        raise Error(f"the value to monitor is called {name!r}, as is another in `report`")
    return name
