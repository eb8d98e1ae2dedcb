"""Dynamic sizes: one padded plan against eager PyTorch, and against a plan for each size."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import graphc
from benchmarks import models
from benchmarks.first_call import in_fresh_process, wall_seconds
from benchmarks.layers import GraphcLayers
from benchmarks.measure import GPU, Comparison, check, on_gpu, our_seconds
from benchmarks.networks import LEARNING_RATE, Bert, Data, integers
from benchmarks.turns import take_turn
from graphc import optim

ENCODER = Bert(layers=4, width=256, heads=4, words=5000, dropout_p=0)
LENGTHS, BOUND = range(33, 117, 7), 128
BATCHES = [replace(ENCODER, time=time).data() for time in LENGTHS]


def encoder_step(on: Any, time: int | str, **options: Any) -> graphc.Program:
    g = graphc.Graph()
    tokens, labels = (
        g.input("tokens", ("batch", time), "int32"),
        g.input("labels", ("batch",), "int32"),
    )
    loss = ENCODER.loss(GraphcLayers(), tokens, labels)
    updates = optim.AdamW(LEARNING_RATE).minimize(loss)
    return graphc.compile(loss, updates=updates, on=on, precision="bfloat16", **options)


def our_epoch(programs: Sequence[graphc.Program]) -> graphc.Array:
    return [program(batch) for program, batch in zip(programs, BATCHES, strict=True)][-1]


def eager_epoch(graph: graphc.Graph) -> Callable[[], Any]:
    """Return the peer's epoch, from the params that `graph` has now."""
    import torch

    from benchmarks import peers
    from benchmarks.torch_layers import TorchLayers

    layers = TorchLayers(graph, "cuda")
    adamw = torch.optim.AdamW(layers.params.values(), LEARNING_RATE, fused=True)

    def step(batch: Data) -> torch.Tensor:
        adamw.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = ENCODER.loss(layers, **{x: peers.to_torch(batch[x], "cuda") for x in batch})
        loss.backward()
        adamw.step()
        return loss.detach()

    return lambda: list(map(step, BATCHES))[-1]


def _padded_steps() -> list[graphc.Program]:
    return [encoder_step(GPU, "time", dynamic={"time": BOUND})] * len(BATCHES)


def ragged_epoch(which: str) -> Comparison:
    """The first pass has empty caches. Both sides take their batches from the host."""
    if which == "first":
        take_turn()
        ours, theirs = (in_fresh_process(__name__, side) for side in ("graphc", "torch"))
        return Comparison("the first pass", ours, {"torch eager": theirs})
    from benchmarks import peers

    steps = _padded_steps()
    eager = eager_epoch(steps[0].graph)
    check("the last loss", float(our_epoch(steps)), float(eager()), 2e-2)
    times = {"torch eager": peers.torch_seconds(eager, 2)}
    return Comparison("a later pass", our_seconds(lambda: our_epoch(steps), 2), times)


def padded_encoder() -> Comparison:
    padded, exact = _padded_steps(), [encoder_step(GPU, time) for time in LENGTHS]
    check("the first loss", float(padded[0](BATCHES[0])), float(exact[0](BATCHES[0])), 2e-3)
    our_epoch(exact)
    ours, theirs = (our_seconds(functools.partial(our_epoch, x), 5) for x in (padded, exact))
    return Comparison(f"{len(LENGTHS)} lengths up to {BOUND}", ours, {"exact plans": theirs})


def padded_gpt2(time: int, bound: int) -> Comparison:
    model = models.GPT2_124M
    tokens, targets = integers(model.vocab_size, 2, 8, time)
    inputs = on_gpu({"tokens": tokens, "targets": targets})
    steps = (
        models.gpt2_step(GPU, model, 8, "time", dynamic={"time": bound}),
        models.gpt2_step(GPU, model, 8, time),
    )
    check("the losses", *([float(step(inputs)) for _ in range(4)] for step in steps), 2e-3)
    ours, exact = (our_seconds(functools.partial(step, inputs), 5) for step in steps)
    return Comparison(f"8 x {time}, up to {bound}", ours, {"an exact plan": exact})


def _first_pass(side: str) -> float:
    graphc.array(0, on=GPU).sync()
    steps = _padded_steps()
    epoch = eager_epoch(steps[0].graph) if side == "torch" else lambda: our_epoch(steps)
    return wall_seconds(lambda: float(epoch()))


if __name__ == "__main__":
    print(_first_pass(sys.argv[1]))
