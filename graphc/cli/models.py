"""The options that the commands with a model share, and the functions that interpret them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import Any

import graphc
from graphc.cli.command import option, repeatable
from graphc.errors import Error
from graphc.frontends.document import parse_document
from graphc.frontends.model_file import is_onnx
from graphc.model import checkpoint
from graphc.model.compiling import PARALLELISMS
from graphc.ops.linalg import PRECISIONS
from graphc.optim import Adam
from graphc.runtime.context import Context
from graphc.training.data.names import listed
from graphc.trees import leaves

MODEL = (
    option("model", "MODEL", "a model file, in YAML or JSON, or an ONNX file"),
    repeatable("--arg", "NAME=VALUE", "replace one of the file's `args`, or fix an ONNX input"),
    repeatable("--size", "NAME=N", "a named size of a plan, or of an ONNX file"),
    option("--precision", help="of matmuls", choices=PRECISIONS),
    repeatable("--dynamic", "NAME[=N]", "one plan for this size up to N, or for each doubling"),
)
PLACEMENT = (
    option("--on", "SPEC", "such as cpu, cuda:0, cuda:all or left=cuda:0,right=cpu"),
    option("--parallel", help="share each batch among contexts or processes", choices=PARALLELISMS),
)
WEIGHTS = (
    repeatable("--weights", "W", "a safetensors file, or its shards' index or folder; may repeat"),
    option("--partial", help="take those of the weights that match, and list the rest"),
    option("--cast", help="round weights to the params' types, where those are narrower"),
    option("--ema", help="take the averages that the weights' optimizer has kept"),
)
DEBUG = option("--debug", help="stop at a NaN, and name the node that made it")
DATA_HELP = (
    "CSV, TSV, Parquet, JSON Lines, .npz, .npy, IDX or safetensors, or a folder of those or of"
    " images; may repeat, and be INPUT=F"
)


def loaded(model: str, arg: Sequence[str], size: Sequence[str]) -> graphc.Graph:
    """Load the graph that the `MODEL` options describe."""
    args, sizes = pairs_in(arg, "--arg"), pairs_in(size, "--size")
    return graphc.load(model, sizes=sizes, **{"constants" if is_onnx(model) else "args": args})


def restore(
    graph: graphc.Graph,
    weights: Sequence[str],
    partial: bool,
    cast: bool,
    ema: bool,
    on: Context | None,
) -> None:
    """Load `--weights` straight onto the context `on`, so the host need not hold them all."""
    unmatched = checkpoint.restore(graph.store, weights, not partial, cast, on, ema=ema)
    if unmatched and graph.params.keys() - unmatched:  # that nothing matched has been said
        warnings.warn(
            f"not loaded from {' with '.join(weights)}: {listed(unmatched)}", stacklevel=1
        )


def pairs_in(given: Sequence[str], flag: str) -> dict[str, Any]:
    """Parse NAME=VALUE arguments, reading each value as a model file would."""
    pairs = {}
    for pair in given:
        name, sign, value = pair.partition("=")
        if not sign or not value:
            raise Error(f"{flag} takes NAME=VALUE, and not {pair!r}")
        pairs[name] = parse_document(value, f"{flag} {name}")
    return pairs


def dynamic_in(given: Sequence[str]) -> dict[str, Any] | None:
    """Convert `--dynamic` arguments to the form that `graphc.compile` takes."""
    names = dict.fromkeys(each for each in given if "=" not in each)
    return names | pairs_in([each for each in given if "=" in each], "--dynamic") or None


def files_named(given: Sequence[str], graph: graphc.Graph) -> Any:
    """Convert `--data` or `--holdout` arguments to the form that `graphc.train` takes."""
    pairs = ((each, *each.partition("=")) for each in given)
    files = [
        {name: path} if sign and name in graph.inputs else each for each, name, sign, path in pairs
    ]
    return files[0] if len(files) == 1 else files or None


def check_apart(written: Any, read: Any) -> None:
    """Refuse to overwrite an input. Each argument is a path, or lists and mappings of paths."""
    outputs, inputs = (
        {os.path.realpath(x): x for x in leaves(each) if isinstance(x, str | os.PathLike)}
        for each in (written, read)
    )
    for path in outputs.keys() & inputs.keys():
        raise Error(f"cannot write {outputs[path]}: this command reads it")


def outputs_of(graph: graphc.Graph) -> dict[str, graphc.Value]:
    if not graph.outputs:
        raise Error("the model file lists no `outputs`")
    return graph.outputs


def training_step(graph: graphc.Graph, **options: Any) -> graphc.Program:
    loss, optimizer = graph.train_options["minimize"], graph.train_options.get("optimizer")
    return graphc.compile(loss, updates=(optimizer or Adam()).minimize(loss), **options)


def warn_if_untrained(model: str, graph: graphc.Graph) -> None:
    if not is_onnx(model) and any(each.trainable for each in graph.variables.values()):
        warnings.warn(
            f"{model} runs with its initial, untrained weights: pass those that"
            " `graphc train --out W` saves as --weights W",
            stacklevel=1,
        )
