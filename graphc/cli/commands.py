"""The commands that take a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import graphc
from graphc.card import Card
from graphc.errors import Error
from graphc.files import replacing
from graphc.kernels import templates
from graphc.kernels.product import ProductLayout
from graphc.optim import Adam
from graphc.schedule.text import describe_loops
from graphc.training import files
from graphc.training.dataset import Dataset
from graphc.training.train import DEFAULT_BATCH

_STEPS_SHOWN = 100  # how a loop runs does not depend on its length


@dataclass(frozen=True)
class Result:
    text: str
    data: dict[str, Any]


def train(model: str, **options: Any) -> Result:
    """Train a model."""
    result = graphc.train(graphc.load(model), **options)
    lines = [
        f"trained {result['epochs']} epochs on {result['context']} in {result['seconds']:.1f} s"
    ]
    lines += [f"training loss: {loss:.4f}" for loss in result["losses"][-1:]]
    lines += [f"holdout {name}: {value:.4f}" for name, value in result["holdout"].items()]
    return Result("\n".join(lines), result)


def run(model: str, data: str, weights: str | None, out: str | None, **options: Any) -> Result:
    """Compute a model's outputs."""
    graph = graphc.load(model)
    program = graphc.compile(_outputs(graph), **options)
    if out is not None:
        files.check_writable(out, len(graph.outputs))
    if weights is not None:
        graph.restore(weights)
    # All the rows go in one call, since an output may depend on all of them.
    arrays = Dataset.of(data, graph, program.input_names)
    outputs = {name: x.numpy() for name, x in program({**arrays.columns, **arrays.fixed}).items()}
    titles = {name: f"{name}: {x.dtype}{list(x.shape)}" for name, x in outputs.items()}
    if out is None:
        return Result("\n".join(f"{titles[name]}\n{x}" for name, x in outputs.items()), outputs)
    files.write_arrays(out, outputs)
    shapes = {name: list(x.shape) for name, x in outputs.items()}
    return Result("\n".join([*titles.values(), f"wrote {out}"]), {"out": out, "shapes": shapes})


def explain(model: str, size: Sequence[str], inference: bool, **options: Any) -> Result:
    """Show each context's kernels, transfers and memory, and the predicted time."""
    program = _main_program(model, inference, **options)
    plan = program.plan(**_sizes(program, size))
    kernels = [
        {
            "name": kernel.name,
            "context": kernel.context,
            "nodes": [label for body in kernel.bodies for label in body.labels],
        }
        for kernel in plan.kernels
    ]
    transfers = [
        {
            "value": each.label,
            "from": each.source,
            "to": each.context,
            "bytes": each.reads[0].nbytes,
        }
        for each in plan.transfers
    ]
    contexts = [
        {"name": target.name, "bytes": plan.nbytes(number), "limit": target.memory_limit}
        for number, target in enumerate(plan.targets)
    ]
    totals = {"peak_bytes": plan.peak_bytes, "predicted_seconds": plan.predicted_seconds}
    text, loops = str(plan), describe_loops(plan)
    if not inference and "minimize" in program.graph.train_options and len(plan.targets) == 1:
        training = describe_loops(program.loop_plan(_STEPS_SHOWN, **_sizes(program, size)))
        text += "".join(f"\n\nTraining repeats this step in a {line}" for line in training)
        loops += training
    details = {"contexts": contexts, "kernels": kernels, "transfers": transfers, "loops": loops}
    return Result(text, details | totals)


def tune(model: str, size: Sequence[str], inference: bool, **options: Any) -> Result:
    """Time other tiles for a model's matrix products, and remember the fastest."""
    program = _main_program(model, inference, **options)
    program.tune(**_sizes(program, size))
    bodies = (body for x in program.plan(**_sizes(program, size)).kernels for body in x.bodies)
    products = [f"{x.labels[0]}: {x.layout}" for x in bodies if isinstance(x.layout, ProductLayout)]
    return Result("\n".join(products), {"products": products})


def emit(
    model: str, out: str, arch: str, size: Sequence[str], inference: bool, precision: str | None
) -> Result:
    """Write a model's CUDA sources, with the headers that they include. Needs no GPU."""
    program = _main_program(model, inference, on="cpu", precision=precision)
    plan = program.plan_for(Card.typical(arch), _sizes(program, size))
    sources = {f"{code.name}.cu": code.source for code in plan.codes}
    headers = {path.name: path.read_text() for path in sorted(templates.INCLUDE.glob("*.cuh"))}
    for name, text in (sources | headers).items():
        with replacing(Path(out, name)) as scratch:
            scratch.write_text(text)
    paths = [str(Path(out, name)) for name in sources]
    return Result("\n".join(paths), {"arch": plan.targets[0].card.arch, "files": paths})


def _outputs(graph: graphc.Graph) -> dict[str, graphc.Value]:
    if not graph.outputs:
        raise Error("the model file lists no `outputs`")
    return graph.outputs


def _main_program(model: str, inference: bool, **options: Any) -> graphc.Program:
    """The training step if the file describes one, else the outputs."""
    graph = graphc.load(model)
    loss = graph.train_options.get("minimize")
    if inference or loss is None:
        return graphc.compile(_outputs(graph), **options)
    optimizer = graph.train_options.get("optimizer") or Adam()
    return graphc.compile(loss, updates=optimizer.minimize(loss), **options)


def _sizes(program: graphc.Program, given: Sequence[str]) -> dict[str, int]:
    """A size that is not given is taken to be the training batch."""
    sizes = dict.fromkeys(
        program.size_names, program.graph.train_options.get("batch", DEFAULT_BATCH)
    )
    for pair in given:
        name, _, number = pair.partition("=")
        if not number.isdecimal():
            raise Error(f"--size takes NAME=N, such as batch=64, not {pair!r}")
        sizes[name] = int(number)
    return sizes
