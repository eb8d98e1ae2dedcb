"""The commands that show or improve a model's plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import graphc
from graphc.card import Card
from graphc.cli import models
from graphc.cli.command import CommandResult, command, option
from graphc.codegen import templates
from graphc.errors import Error
from graphc.files import replacing
from graphc.frontends.model_file import is_onnx
from graphc.ir.types import as_count
from graphc.kernels.gemm.config import GemmConfig
from graphc.runtime.ranks import nccl
from graphc.schedule.spmd_plan import SpmdPlan
from graphc.training.job import DEFAULT_BATCH

_LISTED = 8  # contexts, beyond which the first stands for all
_STEPS_SHOWN = 100  # how a loop runs does not depend on its length
PROGRAM = (*models.MODEL, option("--inference", help="the outputs, not the training step"))


@command(
    *PROGRAM,
    *models.PLACEMENT,
    option("--gpus", "N", "plan for so many GPUs, which need not be here", type=int),
    option("--arch", "ARCH", "of those (default: sm_90a)"),
    option("--link", "GB/S", "that each can send to the others (default: 50)", type=float),
)
def explain(
    inference: bool, gpus: int | None, arch: str | None, link: float | None, **options: Any
) -> CommandResult:
    """Show each context's kernels, transfers and memory, and the predicted time."""
    if gpus is None:
        if arch is not None or link is not None:
            raise Error("--arch and --link describe the cards of --gpus, which is not given")
        program, sizes = main_program(inference=inference, **options)
        plan = program.plan(**sizes)
    else:
        if options.pop("on") is not None:
            raise Error("--gpus takes the place of --on; give only one of them")
        if link is not None and not link > 0:
            raise Error(f"--link must be positive, not {link:g}")
        card, on = Card.typical(arch or "sm_90a"), f"cpu/{as_count(gpus, '--gpus')}"
        program, sizes = main_program(inference=inference, on=on, **options)
        plan = program.plan_for(_as_a_rank(card, gpus), sizes, (link or 50) * 1e9)
    # Many contexts of one plan would repeat its kernels, and have the square in transfers.
    shown = plan.of_rank(0) if isinstance(plan, SpmdPlan) and len(plan.targets) > _LISTED else plan
    kernels = [
        {
            "name": kernel.name,
            "context": kernel.context,
            "nodes": [label for body in kernel.bodies for label in body.labels],
        }
        for kernel in shown.kernels
    ]
    transfers = [
        {
            "value": each.label,
            "from": plan.contexts[plan.source_of(each)].name,
            "to": plan.contexts[each.queue.context].name,
            "bytes": each.reads[0].nbytes,
        }
        for each in shown.transfers
    ]
    contexts = [
        {"name": target.name, "bytes": plan.nbytes(number), "limit": target.memory_limit}
        | dict(zip(("sent", "received"), plan.traffic(number), strict=True))
        for number, target in enumerate(plan.targets)
    ]
    totals = {"peak_bytes": plan.peak_bytes, "predicted_seconds": plan.predicted_seconds}
    text, loops = str(plan), plan.describe_loops()
    if (
        not (inference or gpus)
        and "minimize" in program.graph.train_options
        and len(plan.targets) == 1
    ):
        training = program.loop_plan(_STEPS_SHOWN, **sizes).describe_loops()
        text += "".join(f"\n\nTraining repeats this step in a {line}" for line in training)
        loops += training
    details = {"contexts": contexts, "kernels": kernels, "transfers": transfers, "loops": loops}
    return CommandResult(text, details | totals)


@command(*PROGRAM, *models.PLACEMENT)
def tune(**options: Any) -> CommandResult:
    """Autotune the tiles of a model's GEMMs, and remember the fastest."""
    program, sizes = main_program(**options)
    program.tune(**sizes)
    bodies = (body for x in program.plan(**sizes).kernels for body in x.bodies)
    gemms = [f"{x.labels[0]}: {x.config}" for x in bodies if isinstance(x.config, GemmConfig)]
    return CommandResult("\n".join(gemms), {"products": gemms})


@command(
    *PROGRAM,
    option("--out", "DIR", required=True),
    option("--arch", "ARCH", "the GPU to plan for (default: sm_90a)", default="sm_90a"),
)
def emit(out: str, arch: str, **options: Any) -> CommandResult:
    """Write a model's CUDA sources, with the headers that they include. Needs no GPU."""
    program, sizes = main_program(on="cpu", **options)
    plan = program.plan_for(Card.typical(arch), sizes)
    sources = {f"{code.name}.cu": code.source for code in plan.codes}
    headers = {name: path.read_text() for name, path in templates.headers().items()}
    for name, text in (sources | headers).items():
        to_root = "../" * name.count("/")  # so that nvcc needs no -I for a subfolder's includes
        with replacing(Path(out, name)) as scratch:
            scratch.write_text(text.replace('#include "', f'#include "{to_root}'))
    paths = [str(Path(out, name)) for name in sources]
    return CommandResult("\n".join(paths), {"arch": plan.targets[0].card.arch, "files": paths})


def _as_a_rank(card: Card, ranks: int) -> Card:
    reserved = nccl.reserved_multiprocessors(card) if ranks > 1 else 0
    return replace(card, multiprocessors=card.multiprocessors - reserved)


def main_program(
    model: str, arg: Sequence[str], size: Sequence[str], inference: bool, **options: Any
) -> tuple[graphc.Program, dict[str, int]]:
    """Compile a model's training step, or else its outputs. Return it and the sizes to plan.

    A size that is not given is taken to be its bound, or else the training batch.
    """
    graph = models.loaded(model, arg, size if is_onnx(model) else ())
    options["dynamic"] = models.dynamic_in(options["dynamic"])
    if inference or graph.train_options.get("minimize") is None:
        program = graphc.compile(models.outputs_of(graph), **options)
    else:
        program = models.training_step(graph, **options)
    sizes = dict.fromkeys(program.size_names, graph.train_options.get("batch", DEFAULT_BATCH))
    bounds = options["dynamic"] or {}
    sizes |= {name: bound for name in sizes if (bound := bounds.get(name))}
    return program, sizes | ({} if is_onnx(model) else models.pairs_in(size, "--size"))
