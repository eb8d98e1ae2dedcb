"""`graphc draw` and `graphc profile`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import graphc
from graphc.cli import models
from graphc.cli.command import CommandResult, command, option, repeatable
from graphc.cli.plans import PROGRAM, main_program
from graphc.errors import Error
from graphc.files import check_replaceable
from graphc.ir import dims, dtypes
from graphc.training.data.dataset import Dataset
from graphc.training.data.reading import DataReader
from graphc.views.drawing import check_name


@command(
    *PROGRAM,
    *models.PLACEMENT,
    option("--out", "F", "an .svg file; by default, the model's name in this folder"),
    option("--unfold", help="show every copy of a repeated block"),
)
def draw(out: str | None, unfold: bool, **options: Any) -> CommandResult:
    """Draw a model's kernels as boxes, in the colours of their contexts."""
    out = f"{Path(options['model']).stem}.svg" if out is None else out
    check_name(out)
    models.check_apart(out, options["model"])
    program, sizes = main_program(**options)
    graphc.draw(program.plan(**sizes), fold=not unfold).save(out)
    return CommandResult(f"wrote {out}", {"out": out})


@command(
    *PROGRAM,
    *models.PLACEMENT,
    repeatable("--data", "F", f"take its first batch, not random inputs: {models.DATA_HELP}"),
    option("--trace", "F", "write all contexts' streams to this JSON file, for ui.perfetto.dev"),
)
def profile(data: Sequence[str], trace: str | None, **options: Any) -> CommandResult:
    """Measure each of a model's kernels, against what the card can do."""
    program, sizes = main_program(**options)
    files = models.files_named(data, program.graph)
    if trace is not None:
        models.check_apart(trace, [options["model"], files])
        check_replaceable(trace)
    inputs = _made_up(program, sizes) if files is None else _first_batch(program, files, sizes)
    measured = graphc.profile(program, inputs)
    rows = list(map(dataclasses.asdict, measured.kernels))
    if trace is not None:
        measured.save_trace(trace)
    text = str(measured) + f"\nwrote {trace}" * (trace is not None)
    return CommandResult(text, {"seconds": measured.seconds, "kernels": rows, "trace": trace})


def _made_up(program: graphc.Program, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Make up inputs: random floats, since zeros run faster, and 0, the one safe index."""
    program.plan(**sizes)  # checks the sizes
    rng, inputs = np.random.default_rng(0), {}
    for name, value in program.graph.inputs.items():
        if {x for size in value.shape for x in dims.names_in(size)} <= sizes.keys():
            shape = [dims.evaluate(size, sizes) for size in value.shape]
            is_float = value.dtype in dtypes.FLOATS
            inputs[name] = np.array(rng.random(shape) if is_float else np.zeros(shape), value.dtype)
    return inputs


def _first_batch(program: graphc.Program, files: Any, sizes: Mapping[str, int]) -> Any:
    graph = program.graph
    reader = DataReader(graph, graph.train_options.get("layout"), learns=True)
    data = Dataset.of(reader.arrays(reader.read(files, program.input_names)), graph)
    counter = next((str(graph.inputs[name].shape[0]) for name in data.columns), "")
    if (first := next(iter(data.feeds(sizes.get(counter) or max(data.rows, 1))), None)) is None:
        raise Error("the data has no rows")
    return first.inputs
