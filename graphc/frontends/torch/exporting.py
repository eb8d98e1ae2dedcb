"""Exporting a module in one mode, as a functional graph of ops that the table has."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from graphc.frontends.torch import decompositions
from graphc.frontends.torch.tensors import traced

_LESS = torch.Tensor.__lt__, torch.Tensor.lt, torch.lt


class _ImpossibleDraws(TorchFunctionMode):  # type: ignore[misc]
    """Decides `torch.rand([]) < 0`, which is LayerDrop when off. Export cannot branch on data."""

    def __init__(self) -> None:
        super().__init__()
        self._draw: Any = None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func in _LESS
            and args[0] is self._draw
            and type(args[1]) in (int, float)
            and args[1] <= 0
        ):
            return False
        result = func(*args, **kwargs or {})
        if func is torch.rand and result.ndim == 0:
            self._draw = result
        return result


class _CustomFunctions(TorchFunctionMode):  # type: ignore[misc]
    """Notices an op inside a `torch.autograd.Function`, which alone turns off forward-mode AD."""

    are_used = False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.are_used |= not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())
        return func(*args, **kwargs or {})


class Export(NamedTuple):
    program: ExportedProgram
    lacks_gradients: bool  # of `torch.autograd.Function`s, of which only the forward is exported


@contextmanager
def _in_mode(module: torch.nn.Module, is_training: bool) -> Iterator[None]:
    """A module that is in that mode already stays as it is, with any layers that it has frozen."""
    before = {each: each.training for each in module.modules()}
    try:
        if module.training != is_training:
            module.train(is_training)
        yield
    finally:
        for each, was_training in before.items():
            each.training = was_training


def _with_true_lstm_states() -> AbstractContextManager[Any]:
    """PyTorch 2.11 traces an LSTM's last states with an axis too many."""
    layer = torch._decomp.decompositions.one_layer_lstm

    def mended(x: torch.Tensor, first: Sequence[torch.Tensor], *rest: Any, **options: Any) -> Any:
        output, last = layer(x, first, *rest, **options)
        return output, tuple(new.view(old.shape) for new, old in zip(last, first, strict=True))

    return mock.patch.object(torch._decomp.decompositions, "one_layer_lstm", mended)


def exported(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    is_training: bool,
) -> Export:
    # With gradients on, since the trace is to show where the module itself turns them off.
    with (
        warnings.catch_warnings(),
        torch.inference_mode(False),
        torch.enable_grad(),
        decompositions.without_onednn(),
        _with_true_lstm_states(),
    ):
        warnings.filterwarnings("ignore", "The tensor attributes .*_flat_weights")
        warnings.filterwarnings("ignore", category=FutureWarning, module="copyreg")
        with _in_mode(module, is_training), _ImpossibleDraws(), _CustomFunctions() as functions:
            program = torch.export.export(
                module, tuple(args), dict(kwargs), dynamic_shapes=dynamic_shapes, strict=False
            )
        _detach_no_grad_blocks(program.graph_module)
        return Export(program.run_decompositions(decompositions.for_export()), functions.are_used)


def _detach_no_grad_blocks(root: fx.GraphModule) -> None:
    """Detach the results of each `torch.no_grad()` block, since decomposing drops the blocks."""
    wrapper = torch.ops.higher_order.wrap_with_set_grad_enabled
    for module in root.modules():
        for node in module.graph.find_nodes(op="call_function", target=wrapper):
            if not node.args[0]:
                _detach_results(operator.attrgetter(node.args[1].target)(module))


def _detach_results(block: fx.GraphModule) -> None:
    output = block.graph.output_node()
    for result in output.all_input_nodes:
        if isinstance(traced(result), torch.Tensor):
            with block.graph.inserting_before(output):
                detached = block.graph.call_function(torch.ops.aten.detach.default, (result,))
            detached.meta = dict(result.meta)
            output.replace_input_with(result, detached)
    block.recompile()
