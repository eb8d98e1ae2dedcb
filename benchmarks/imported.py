"""float16 inference of models that come through ONNX, against torch.compile with frozen weights."""

from __future__ import annotations

import torch

import graphc
from benchmarks import exported, peers
from benchmarks.measure import GPU, Comparison, check, our_seconds


def image_model(name: str, batch: int) -> Comparison:
    return _compared(f"{name}, batch {batch}", *exported.image_model(name, batch))


def text_model(name: str, batch: int, tokens: int) -> Comparison:
    return _compared(f"{name}, {batch} x {tokens}", *exported.text_model(name, batch, tokens))


@torch.no_grad()
def _compared(case: str, model: torch.nn.Module, inputs: list[torch.Tensor]) -> Comparison:
    """Our images have their channels first, as the file says. The peer's have them last."""
    torch.backends.cudnn.benchmark = True
    inputs = exported.in_float16(model, inputs, "cuda")
    program = graphc.compile(exported.through_onnx(model, inputs)["y"], on=GPU)
    ours = {f"x{n}": graphc.array(peers.to_numpy(x), on=GPU) for n, x in enumerate(inputs)}
    model.to(memory_format=torch.channels_last)
    theirs = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    check(case, program(ours), peers.to_numpy(model(*theirs)), 1e-2)
    replay = peers.frozen(model, *theirs)
    times = {peers.FROZEN: peers.torch_seconds(replay)}
    return Comparison(case, our_seconds(lambda: program(ours)), times, program.plan().peak_bytes)
