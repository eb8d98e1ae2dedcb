"""One PyTorch script, with `backend="graphc"` and with Inductor. Caches start empty.

Training is a step of fused AdamW under autocast to bfloat16. Inference is in float16.
"""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.first_call import CACHES, wall_seconds
from benchmarks.measure import Comparison, check
from benchmarks.networks import LEARNING_RATE

_OURS = {"backend": "graphc", "options": {"fallback": False}}
_INDUCTOR = {"Inductor": {}, "Inductor, reduce-overhead": {"mode": "reduce-overhead"}}
_Step = Callable[[], Tensor]


class _Loss(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.loss(self.model, *inputs)


def _of_transformers(
    model: nn.Module, ids: Tensor, labels: Tensor, mask: Tensor | None = None
) -> Tensor:
    return model(ids, attention_mask=mask, labels=labels).loss


def _of_logits(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(images), labels)


def bert(batch: int, time: int) -> tuple[nn.Module, list[Tensor]]:
    import transformers

    model = transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=6))
    mask = torch.arange(time) < torch.randint(time // 2, time, (batch, 1))  # up to half is padding
    inputs = [torch.randint(30522, (batch, time)), torch.randint(2, (batch,)), mask.long()]
    return _Loss(model, _of_transformers), inputs


def llama(batch: int, time: int) -> tuple[nn.Module, list[Tensor]]:
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, **heads, use_cache=False)
    )
    return _Loss(model, _of_transformers), list(torch.randint(32000, (2, batch, time)))


def resnet50(batch: int, size: int) -> tuple[nn.Module, list[Tensor]]:
    import torchvision

    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    images = torch.randn(batch, size, size, 3).permute(0, 3, 1, 2)
    return _Loss(model, _of_logits), [images, torch.randint(1000, (batch,))]


def vit(batch: int, size: int) -> tuple[nn.Module, list[Tensor]]:
    import timm

    model = timm.create_model("vit_base_patch16_224", img_size=size)
    return model.half().eval(), [torch.randn(batch, 3, size, size).half()]


def _step(model: nn.Module, run: Callable[..., Tensor], inputs: list[Tensor]) -> _Step:
    if not model.training:
        return torch.no_grad()(lambda: run(*inputs))
    adamw = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def step() -> Tensor:
        adamw.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = run(*inputs)
        loss.backward()
        adamw.step()
        return loss.detach()

    return step


def _started(
    original: nn.Module, inputs: list[Tensor], options: Any
) -> tuple[_Step, float, list[Tensor]]:
    """Return the step of a copy, its first call's seconds, and the results of its first calls."""
    model, results = copy.deepcopy(original), list[Tensor]()
    step = _step(model, model if options is None else torch.compile(model, **options), inputs)
    torch.manual_seed(0)
    first = wall_seconds(lambda: results.append(step().float().cpu()))
    results += [step().float().cpu() for _ in range(2)]
    return step, first, [torch.stack(results), *(x.detach().clone() for x in model.parameters())]


def compared(name: str, *sizes: int) -> Comparison:
    torch.backends.cudnn.benchmark = True
    model, inputs = globals()[name](*sizes)
    model, inputs = model.cuda(), [x.cuda() for x in inputs]
    with tempfile.TemporaryDirectory() as empty:
        os.environ |= {cache: os.path.join(empty, cache) for cache in CACHES}
        expected = _started(model, inputs, None)[2][0]
        # Dynamo and AOTAutograd keep what they import and learn, which would favour the later side.
        _started(model, inputs, {"backend": "aot_eager"})
        torch.compiler.reset()
        ours, first, results = _started(model, inputs, _OURS)
        check(
            name, results[0], expected, 0.2 if name == "bert" else 2e-2
        )  # dropouts draw differently
        if not all(map(torch.equal, results, _started(model, inputs, _OURS)[2])):
            raise AssertionError(f"{name}: two runs differ")
        theirs = {mode: _started(model, inputs, options)[:2] for mode, options in _INDUCTOR.items()}
        times = {mode: peers.torch_seconds(step, 5) for mode, (step, _) in theirs.items()}
        starts = first, theirs["Inductor"][1]
        case = f"{name}, {' x '.join(map(str, sizes))}"
        return Comparison(case, peers.torch_seconds(ours, 5), times, first_calls=starts)
