"""ResNet-50 inference in bfloat16, with random weights."""

from __future__ import annotations

import torch
from torchvision.models import resnet50

import graphc
from benchmarks import models, peers
from benchmarks.measure import GPU, Comparison, check, our_seconds


@torch.no_grad()
def resnet(batch: int, size: int) -> Comparison:
    torch.backends.cudnn.benchmark = True
    model = resnet50().eval().to("cuda", torch.bfloat16, memory_format=torch.channels_last)
    pixels = torch.randn(batch, size, size, 3, dtype=torch.bfloat16, device="cuda")
    images, ours = pixels.permute(0, 3, 1, 2), graphc.array(peers.to_numpy(pixels), on=GPU)
    weights = {name: peers.to_numpy(x) for name, x in model.state_dict().items()}
    program = models.resnet(GPU, weights, batch, size)
    expected = peers.to_numpy(model.double()(images[-1:].double()))
    check("resnet50", program(images=ours)[-1:], expected, 2e-2)
    model.to(torch.bfloat16)
    replay = peers.frozen(model, images)
    theirs = peers.timed(peers.torch_modes(lambda: model(images))) | {
        peers.FROZEN: peers.torch_seconds(replay)
    }
    our_time = our_seconds(lambda: program(images=ours))
    return Comparison(
        f"batch {batch}, {size} x {size}", our_time, theirs, program.plan().peak_bytes
    )
