"""What a command is made of, and the options that several share.

A command is a function with `@command`, which takes its options as keywords and returns a
`Result`. `main.COMMANDS` lists it.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import graphc
from graphc.errors import Error
from graphc.frontends.document import parse_document
from graphc.frontends.model_file import is_onnx
from graphc.ops.linalg import PRECISIONS
from graphc.training.data.headers import listed

Option = Callable[[argparse.ArgumentParser], object]


@dataclass(frozen=True)
class Result:
    text: str
    data: dict[str, Any]  # for --json


@dataclass(frozen=True)
class Command:
    function: Callable[..., Result | None]
    options: Sequence[Option]

    def add_to(self, subparsers: Any) -> None:
        job = self.function.__doc__
        parser = subparsers.add_parser(self.function.__name__, help=job, description=job)
        parser.set_defaults(function=self.function)
        for add in self.options:
            add(parser)
        parser.add_argument("--json", action="store_true", help="print the result as JSON")


def command(*options: Option) -> Callable[[Callable[..., Result | None]], Command]:
    return lambda function: Command(function, options)


def option(name: str, metavar: str | None = None, help: str | None = None, **more: Any) -> Option:
    """Without a `metavar` or `choices` it is a switch."""
    is_switch = metavar is None and "choices" not in more
    more |= {"action": "store_true"} if is_switch else {"metavar": metavar}
    return lambda parser: parser.add_argument(name, help=help, **more)


def repeatable(name: str, metavar: str, help: str, **more: Any) -> Option:
    return option(name, metavar, help, action="append", default=[], **more)


MODEL = (
    option("model", "MODEL", "a model file, in YAML or JSON, or an ONNX file"),
    repeatable("--arg", "NAME=VALUE", "replace one of the file's `args`, or fix an ONNX input"),
    repeatable("--size", "NAME=N", "a named size of a plan, or of an ONNX file"),
    option("--precision", help="of matrix products", choices=PRECISIONS),
)
PLACEMENT = (
    option("--on", "SPEC", "such as cpu, cuda:0, cuda:all or left=cuda:0,right=cpu"),
    option("--parallel", help="share each batch among contexts or processes", choices=["data"]),
)
WEIGHTS = (
    option("--weights", "W", "a safetensors file; by default, the initial ones"),
    option("--partial", help="take those of the weights that match, and list the rest"),
)
DATA_HELP = "CSV, TSV, .npz, .npy, IDX or safetensors, or a folder; may repeat, and be INPUT=F"


def loaded(
    model: str,
    arg: Sequence[str],
    size: Sequence[str],
    weights: str | None = None,
    partial: bool = False,
) -> graphc.Graph:
    """The graph that `MODEL` and `WEIGHTS` describe."""
    args, sizes = pairs_in(arg, "--arg"), pairs_in(size, "--size")
    graph = graphc.load(model, sizes=sizes, **{"constants" if is_onnx(model) else "args": args})
    if weights is not None and (unmatched := graph.restore(weights, strict=not partial)):
        warnings.warn(f"not loaded from {weights}: {listed(unmatched)}", stacklevel=1)
    return graph


def pairs_in(given: Sequence[str], flag: str) -> dict[str, Any]:
    """Each value is read as in a model file."""
    pairs = {}
    for pair in given:
        name, sign, value = pair.partition("=")
        if not sign or not value:
            raise Error(f"{flag} takes NAME=VALUE, and not {pair!r}")
        pairs[name] = parse_document(value, f"{flag} {name}")
    return pairs


def files_named(given: Sequence[str], graph: graphc.Graph) -> Any:
    """`--data` and its like, as `graphc.train` takes them."""
    pairs = ((each, *each.partition("=")) for each in given)
    files = [
        {name: path} if sign and name in graph.inputs else each for each, name, sign, path in pairs
    ]
    return files[0] if len(files) == 1 else files or None


def outputs_of(graph: graphc.Graph) -> dict[str, graphc.Value]:
    if not graph.outputs:
        raise Error("the model file lists no `outputs`")
    return graph.outputs
