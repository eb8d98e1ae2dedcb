"""The ops that PyTorch is asked to write in terms of others, since the table lacks them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from graphc.frontends.torch import ops  # noqa: F401 (which fills the table)
from graphc.frontends.torch.attention_op import ATTENTION, COMPOSITE_KEY, traced_attention
from graphc.frontends.torch.composites import COMPOSITES
from graphc.frontends.torch.ops.losses import MEAN
from graphc.frontends.torch.table import translation_of

Decompositions = dict[Any, Callable[..., Any]]

_aten = torch.ops.aten
# Beyond the core set. PyTorch has more, but some mutate tensors, or end in ops that we lack too.
_FURTHER = """_batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    _euclidean_dist _native_batch_norm_legit _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d addr batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward
    dist elu grid_sampler_2d leaky_relu linalg_cross logaddexp2 native_batch_norm
    permute_copy round special_log_ndtr special_ndtr std std_mean
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d var var_mean alias_copy as_strided_copy
    diagonal_copy expand_copy narrow_copy split_with_sizes_copy squeeze_copy t_copy transpose_copy
    unbind_copy unfold_copy unsqueeze_copy view_copy col2im im2col""".split()

# PyTorch saves the results of these for the backward graph, but computes their pieces again.
_RECOMPUTED = "_log_softmax _log_softmax_backward_data detach silu t transpose".split()


@functools.cache
def _further() -> Decompositions:
    found = get_decompositions([getattr(_aten, name) for name in _FURTHER])
    return _lacking(found)


def _lacking(table: Decompositions) -> Decompositions:
    return {op: function for op, function in table.items() if translation_of(op) is None}


def _nll_loss_backward(
    grad: Any, log_p: Any, target: Any, weight: Any, reduction: int, ignored: int, total: Any
) -> Any:
    """A select that takes only its shape from `log_p`, which therefore need not be saved."""
    axis = min(1, log_p.ndim - 1)
    target = (target if axis else target.reshape(())).long()
    is_kept = target != ignored
    slope = -(grad / total if reduction == MEAN else grad)
    slope = slope if weight is None else slope * weight.take(torch.where(is_kept, target, 0))
    is_class = torch.arange(log_p.shape[axis], device=target.device) == target[..., None]
    selected = torch.where(is_class & is_kept[..., None], slope[..., None], 0)
    return selected.movedim(-1, axis).contiguous()


@functools.cache
def for_backend() -> Decompositions:
    in_pieces = get_decompositions([getattr(_aten, name) for name in _RECOMPUTED])
    for op in (_aten.nll_loss_backward, _aten.nll_loss2d_backward):
        in_pieces[op.default] = _nll_loss_backward
    return _lacking(dict(core_aten_decompositions())) | _further() | in_pieces


@functools.cache
def for_export() -> Decompositions:
    return _lacking(torch.export.default_decompositions().materialize()) | _further() | COMPOSITES


@contextmanager
def with_our_composites() -> Iterator[None]:
    """Replace some ops below autocast and above autograd, in PyTorch's Python dispatcher."""
    with ExitStack() as stack:
        for op, function in {ATTENTION: traced_attention, **COMPOSITES}.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, {COMPOSITE_KEY: function}))
            op._dispatch_cache.clear()
        yield


def without_onednn() -> AbstractContextManager[Any]:
    """Return a context in which PyTorch traces no op of oneDNN's, as it would for an LSTM."""
    return torch.backends.mkldnn.flags(False, None, None, None)
