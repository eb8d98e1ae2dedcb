"""Prints docs/ops.md, from the vocabulary."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import graphc
from graphc.ops.vocabulary import VOCABULARY

TITLES = {
    "params": "Inputs and params",
    "creation": "Constants",
    "elementwise": "Elementwise",
    "passing": "Choices and casts",
    "movement": "Shapes",
    "grids": "Grids",
    "slicing": "Cutting and joining",
    "indexing": "Gather and scatter",
    "sorting": "Sorting",
    "reduce": "Reductions",
    "linalg": "Matrix multiplication",
    "random": "Random numbers",
    "collective": "Several contexts",
    "activations": "Activations",
    "layers": "Layers",
    "embeddings": "Embeddings",
    "convolutions": "Convolutions and pools",
    "norms": "Normalisation",
    "attention": "Attention",
    "recurrent": "Recurrent layers",
    "losses": "Losses and metrics",
}
SHARED_SECTIONS = {
    "branching": "passing",
    "convolution": "convolutions",
    "einsum": "linalg",
    "gelu": "activations",
    "printing": "passing",
    "quantization": "linalg",
    "sampling": "random",
    "streaming": "passing",
    "resizing": "convolutions",
    "running": "reduce",
    "scatter_reduce": "indexing",
    "searching": "indexing",
    "tracking": "norms",
    "windows": "convolutions",
}
INTRODUCTION = """\
# Ops

Each name is an `op` of the [model file](model-file.md), with its operands under `in` and its other
arguments as keys. The prefix says where Python finds it; a name without one exists only in model
files. An op means what it means in NumPy 2, with the exceptions in [numerics](numerics.md).
`make docs` generates this page."""


def call_text(name: str, function: Callable[..., Any]) -> str:
    homes = {"graphc.": graphc, "nn.": graphc.nn, "random.": graphc.random}
    other = "g." if name in dir(graphc.Graph()) else ""
    prefix = next((p for p, home in homes.items() if getattr(home, name, None) is function), other)
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    shown = inspect.Signature(parameters[1:] if prefix == "g." else parameters)
    return f"`{prefix}{name}{shown}`"


def meaning(function: Callable[..., Any]) -> str:
    """Return a docstring on one line, without its paragraphs of examples."""
    paragraphs = str(inspect.getdoc(function)).split("\n\n")
    return " ".join(word for each in paragraphs for word in each.partition(">>> ")[0].split())


def section_of(function: Callable[..., Any]) -> str:
    module = function.__module__.rpartition(".")[2]
    return SHARED_SECTIONS.get(module, module)


def main() -> None:
    if strays := set(map(section_of, VOCABULARY.values())) - {*TITLES, "formula"}:
        raise SystemExit(f"these modules need a title: {', '.join(strays)}")
    print(INTRODUCTION)
    for module, title in TITLES.items():
        print(f"\n## {title}\n")
        ours = {name: f for name, f in VOCABULARY.items() if section_of(f) == module}
        if module == "elementwise":
            formulas = sorted(n for n, f in VOCABULARY.items() if f.__module__.endswith(".formula"))
            print(f"In `graphc`: {', '.join(f'`{name}`' for name in formulas)}.\n")
            ours |= {n: VOCABULARY[n] for n in formulas if f"`{n}`" not in VOCABULARY[n].__doc__}
        print("| Op | Meaning |\n|---|---|")
        for name, function in ours.items():
            print(f"| {call_text(name, function)} | {meaning(function)} |")


main()
