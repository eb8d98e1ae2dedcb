"""`torch.compile(model, backend="graphc")`.

PyTorch traces the gradients and removes mutation. We are given the forward and the backward graph.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch.partitioners import min_cut_rematerialization_partition

from graphc.errors import Error, unknown
from graphc.frontends.torch import decompositions
from graphc.frontends.torch.layouts import save_channels_last
from graphc.frontends.torch.report import REPORT, Refusal, listing
from graphc.frontends.torch.segment import Options
from graphc.frontends.torch.stages import Stages
from graphc.frontends.torch.stitching import Stitched
from graphc.frontends.torch.table import name_of
from graphc.ir.site import warn
from graphc.runtime import registry
from graphc.runtime.host import HostContext

_OPTIONS = "fallback", "on"


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile a graph that Dynamo has captured. `mode` is Inductor's, and changes nothing here."""
    checked = _checked(options or {})
    compiler = functools.partial(_compiled, checked)
    trace = aot_autograd(
        fw_compiler=compiler,
        bw_compiler=functools.partial(compiler, starts_at_once=True),
        partition_fn=functools.partial(_forward_and_backward, checked),
        decompositions=decompositions.for_backend(),
        keep_inference_input_mutations=True,
    )
    # So that nvcc has the backward graph's kernels while it compiles the forward's.
    is_cuda = any(getattr(x, "is_cuda", False) for x in example_inputs) or checked.on != "cpu"
    backward_early = aot_config.patch(force_non_lazy_backward_lowering=is_cuda)
    with decompositions.with_our_composites(), decompositions.without_onednn(), backward_early:
        return trace(module, example_inputs)


def _checked(options: Mapping[str, Any]) -> Options:
    for name in options:
        if name not in _OPTIONS:
            raise unknown("option", name, _OPTIONS)
    on = options.get("on", "cpu")
    if "cuda" in str(on) or not isinstance(registry.one_context(on), HostContext):
        raise Error(f"`on` is for CPU tensors, and is 'cpu' or 'emulator', not {on!r}")
    cuda, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    precisions = ("tf32" if each.fp32_precision == "tf32" else "float32" for each in (cuda, cudnn))
    return Options(bool(options.get("fallback", True)), on, *precisions)


def _forward_and_backward(
    options: Options, joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **more: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Cut the joint graph. What we lack of the backward is told now, before it is compiled."""
    halves = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **more
    )
    refusals = [refusal for half in halves for refusal in Stages(half).refusals]
    _tell(refusals, options)
    if not refusals:
        save_channels_last(halves[0].graph, halves[1].graph, num_fwd_outputs)
    return halves


def _compiled(
    options: Options, module: fx.GraphModule, _: Any, starts_at_once: bool = False
) -> Callable[[list[Any]], Any]:
    stages = Stages(module)
    _tell(stages.refusals, options)
    stitched = Stitched(module, stages, options)
    ours = (node for node, place in stages.places.items() if place.device is not None)
    REPORT.graphs += 1
    REPORT.programs += len(stitched.segments)
    REPORT.in_graphc.update(
        name_of(node.target) for node in ours if hasattr(node.target, "_schema")
    )
    REPORT.in_pytorch += stages.refusals
    for segment in stitched.segments if starts_at_once else ():
        segment.prepare()
    forward = stitched.module.forward

    def run(inputs: list[Any]) -> Any:
        return forward(*inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _tell(refusals: Sequence[Refusal], options: Options) -> None:
    if refusals and not options.fallback:
        raise Error(f"graphc cannot run these ops, and the fallback is off:{listing(refusals)}")
    if new := [refusal for refusal in refusals if refusal.op not in REPORT.warned_of]:
        REPORT.warned_of.update(refusal.op for refusal in new)
        warn(f"these ops run in PyTorch; graphc.torch_report() has the counts:{listing(new)}")
