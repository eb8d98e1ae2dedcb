"""`graphc run`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import graphc
from graphc.cli import models
from graphc.cli.command import CommandResult, command, option, repeatable
from graphc.errors import Error
from graphc.ir import dims
from graphc.ir.types import as_count
from graphc.training.data import writing
from graphc.training.data.classes import classes_of_outputs, named
from graphc.training.data.dataset import Dataset
from graphc.training.data.loaded import LoadedArray
from graphc.training.data.names import listed
from graphc.training.data.ragged import Rows
from graphc.training.data.reading import DataReader
from graphc.training.epoch import single_feeds
from graphc.training.train import ranks_for


@command(
    *models.MODEL,
    *models.PLACEMENT,
    *models.WEIGHTS,
    repeatable("--data", "F", models.DATA_HELP, required=True),
    option("--batch", "N", "rows in a call; by default, all", type=int),
    option("--out", "F", "write the outputs to this .npz, .npy, .csv or .tsv file"),
    models.DEBUG,
)
def run(
    model: str,
    arg: Sequence[str],
    size: Sequence[str],
    dynamic: Sequence[str],
    weights: Sequence[str],
    partial: bool,
    cast: bool,
    ema: bool,
    data: Sequence[str],
    batch: int | None,
    out: str | None,
    **options: Any,
) -> CommandResult:
    """Compute a model's outputs."""
    if ranks_for(options["parallel"]).size > 1:
        raise Error("`run` is one process: give it several contexts with --on, and no launcher")
    graph = models.loaded(model, arg, size)
    program = graphc.compile(
        models.outputs_of(graph), dynamic=models.dynamic_in(dynamic), **options
    )
    files = models.files_named(data, graph)
    if out is not None:
        models.check_apart(out, [model, files, weights])
        writing.check_writable(out, len(graph.outputs))
    if weights:
        models.restore(graph, weights, partial, cast, ema, program.contexts[0])
    else:
        models.warn_if_untrained(model, graph)
    reader = DataReader(graph, learns=not weights)
    loaded = reader.read(files, program.input_names)
    if batch is None:  # all the rows go in one call, since an output may depend on all of them
        outputs = _read(program(reader.arrays(loaded)))
    else:
        outputs = _in_batches(program, reader.columns(loaded), batch)
    classes = classes_of_outputs(graph)
    titles = {name: f"{name}: {x.dtype}{list(x.shape)}" for name, x in outputs.items()}
    for name, names in classes.items():
        titles[name] += f", of the classes {listed(names)}"
        if outputs[name].dtype.kind == "i":
            outputs[name] = named(outputs[name], names)
    if (sources := _files_of_rows(loaded, outputs)) and not str(out).lower().endswith(".npy"):
        outputs = {"file": np.array(sources), **outputs}
        titles = {"file": f"file: the {len(sources)} images", **titles}
    if out is None:
        text = "\n".join(f"{titles[name]}\n{x}" for name, x in outputs.items())
        return CommandResult(text, outputs)
    writing.write_arrays(out, outputs, classes)
    shapes = {name: list(x.shape) for name, x in outputs.items()}
    text = "\n".join([*titles.values(), f"wrote {out}"])
    return CommandResult(text, {"out": out, "shapes": shapes})


def _files_of_rows(
    loaded: Mapping[str, LoadedArray], outputs: Mapping[str, np.ndarray]
) -> list[str]:
    """Return the image file behind each row of the outputs, or [] if they do not correspond."""
    paths = next((each.files for each in loaded.values() if each.files), ())
    if "file" in outputs or any(x.shape[:1] not in ((), (len(paths),)) for x in outputs.values()):
        return []
    return [os.fsencode(path).decode(errors="replace") for path in paths]


def _in_batches(
    program: graphc.Program, arrays: Mapping[str, Rows], batch: int
) -> dict[str, np.ndarray]:
    """Run `program` batch by batch, copying each result back while the next is computed."""
    graph = program.graph
    data = Dataset.of(arrays, graph)
    counter = {graph.inputs[name].shape[0] for name in data.columns}
    inner = {}
    for name, value in graph.outputs.items():
        inner[name] = {size for each in value.shape[1:] for size in dims.names_in(each)}
        if {*value.shape[:1]} != counter or not counter or inner[name] & counter:
            raise Error(f"--batch joins outputs by their rows, and {name!r} is {value.type}")
    if data.is_ragged and any(inner.values()):
        # Outputs that may have a sequence's length can be joined only at one length.
        data = Dataset.of({name: np.asarray(each) for name, each in arrays.items()}, graph)
    results: list[Any] = []
    for feed in single_feeds(program, data, as_count(batch, "batch")):
        results.append(program(feed.inputs))
        results[-2:-1] = map(_read, results[-2:-1])
    results = results or [program(arrays)]
    return {name: np.concatenate([each[name] for each in results]) for name in graph.outputs}


def _read(outputs: Mapping[str, graphc.Array]) -> dict[str, np.ndarray]:
    return {name: array.numpy() for name, array in outputs.items()}
