"""PyTorch's types and tensors, as ours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dtypes import DType

DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.name): dtype for dtype in dtypes.ALL}
_DEVICES = "cpu", "cuda"


def as_dtype(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise Error(f"graphc does not have the type {dtype}")
    return DTYPES[dtype]


def check_plain(tensor: torch.Tensor) -> None:
    """Refuse a tensor that is more than numbers of one of our types, at some strides."""
    as_dtype(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Error("graphc has no sparse or nested tensors")
    if tensor.is_neg():
        raise Error("graphc has no lazily negated tensors")
    if tensor.device.type not in _DEVICES:
        raise Error(f"graphc does not run on the device {tensor.device}")


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor's numbers on the host. Those of a dense CPU tensor are not copied."""
    check_plain(tensor)
    data = tensor.detach().cpu().contiguous().view(-1)
    flat = data.as_strided([data.numel()], [1]).view(torch.uint8).numpy()
    return flat.view(DTYPES[tensor.dtype]).reshape(tensor.shape)


def from_numpy(array: np.ndarray) -> torch.Tensor:
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    to_numpy(tensor)[...] = array
    return tensor


def traced(node: fx.Node) -> Any:
    """Return what tracing saw a node give: tensors without data, or symbolic numbers."""
    return node.meta.get("val")


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    return order_of(*([_example(x) for x in each] for each in (tensor.shape, tensor.stride())))


def order_of(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """List the axes from the largest stride to the smallest. Those of size 1 keep their places."""
    moving = [axis for axis, size in enumerate(sizes) if size != 1]
    ordered = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(ordered) if axis in moving else axis for axis in range(len(sizes)))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _example(size: int | torch.SymInt) -> int:
    """Return the number that tracing saw. `int(size)` would also add a guard on it."""
    return size if isinstance(size, int) else size.node.hint or 0
