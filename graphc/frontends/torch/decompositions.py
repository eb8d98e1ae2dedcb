"""The ops that PyTorch is asked to write in terms of others, since the table lacks them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from graphc.frontends.torch import ops  # noqa: F401 (which fills the table)
from graphc.frontends.torch.table import translation_of

Decompositions = dict[Any, Callable[..., Any]]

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


@functools.cache
def _further() -> Decompositions:
    found = get_decompositions([getattr(torch.ops.aten, name) for name in _FURTHER])
    return _lacking(found)


def _lacking(table: Decompositions) -> Decompositions:
    return {op: function for op, function in table.items() if translation_of(op) is None}


@functools.cache
def for_backend() -> Decompositions:
    # In pieces, a log-softmax is computed again for its gradient, and its result is never stored.
    in_pieces = get_decompositions([torch.ops.aten._log_softmax])
    return _lacking(dict(core_aten_decompositions())) | _further() | in_pieces


@functools.cache
def for_export() -> Decompositions:
    return _lacking(torch.export.default_decompositions().materialize()) | _further()
