"""`graphc export`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import graphc
from graphc.cli import models
from graphc.cli.command import CommandResult, command, option, repeatable
from graphc.errors import Error
from graphc.frontends.model_file import is_onnx
from graphc.model.checkpoint import ENCODING
from graphc.training.data.encoding import Encoding


@command(
    *models.MODEL,
    *models.WEIGHTS,
    option("--out", "DIR", required=True),
    option("--name", "NAME", "of the files and the C functions (default: model)", default="model"),
    repeatable("--arch", "ARCH", "such as sm_80; may repeat (default: this GPU, or sm_90a)"),
    option("--training", help="the training step, not the outputs"),
    option("--batch-invariant", help="give a row the same bits whatever the other rows are"),
)
def export(
    model: str,
    arg: Sequence[str],
    size: Sequence[str],
    dynamic: Sequence[str],
    weights: Sequence[str],
    partial: bool,
    cast: bool,
    ema: bool,
    out: str,
    name: str,
    arch: Sequence[str],
    training: bool,
    **options: Any,
) -> CommandResult:
    """Write a model as a C library with its header, weights and an example. Needs no GPU."""
    graph = models.loaded(model, arg, size if is_onnx(model) else ())
    options |= {"dynamic": models.dynamic_in(dynamic), "on": "cpu" if arch else None}
    if not training:
        program = graphc.compile(models.outputs_of(graph), **options)
    elif "minimize" in graph.train_options:
        program = models.training_step(graph, **options)
    else:
        raise Error(f"{model} has no training step: it names nothing to `minimize`")
    models.check_apart(Path(out, f"{name}.safetensors"), [model, weights])
    if weights:
        models.restore(graph, weights, partial, cast, ema, None)
    elif not training:
        models.warn_if_untrained(model, graph)
    if (encoding := Encoding.of(graph)).means or encoding.categories:
        warnings.warn(
            "these weights were trained on data that was standardized or had categories. The export"
            f" takes numbers that are encoded likewise: see {ENCODING!r} in the weights' metadata",
            stacklevel=1,
        )
    sizes = {} if is_onnx(model) else models.pairs_in(size, "--size")
    bounded = {key for key, bound in (options["dynamic"] or {}).items() if bound is not None}
    for key in sorted({*program.size_names} - sizes.keys() - bounded):
        raise Error(f"give the size {key!r}: --size {key}=N fixes it, --dynamic {key}=N bounds it")
    for key in sorted(sizes.keys() & {"folder", "name", "arch"}):
        raise Error(f"a size cannot be called {key!r} in an export")
    paths = list(map(str, program.export(out, name=name, arch=arch or None, **sizes)))
    return CommandResult("\n".join(paths), {"files": paths})
