"""Arrays to and from other libraries, by DLPack and by the CUDA array interface."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from graphc.errors import Error
from graphc.ir import dlpack, dtypes
from graphc.ir.dlpack import Device, Tensor
from graphc.ir.dtypes import DType
from graphc.runtime import registry
from graphc.runtime.context import Buffer, Context, Event
from graphc.runtime.cuda import interop
from graphc.runtime.cuda.context import CudaContext

NO_STREAM = -1


class ExportError(Error, BufferError):
    """An array cannot be handed over. DLPack asks for a BufferError."""


class _Loan:
    """Memory that is lent. It outlives the consumer's hold, until that one's kernels have read."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._quiet = interop.Quiet(buffer.context)

    def __del__(self) -> None:
        self._buffer.context.hold(self._buffer, until=self._quiet)


@dataclass(frozen=True)
class ForeignCopy:
    """The bytes that a foreign array spans, in our own memory."""

    buffer: Buffer
    event: Event
    shape: tuple[int, ...]
    dtype: DType
    offset: int
    strides: tuple[int, ...] | None

    @property
    def is_plain(self) -> bool:
        return self.strides is None and self.dtype in dtypes.ALL

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        self.event.wait()
        span = self.buffer.context.download(self.buffer)
        return np.ndarray(self.shape, self.dtype, span, self.offset, self.strides)


def device_of(context: Context) -> Device:
    return (dlpack.CUDA, context.gpu.ordinal) if isinstance(context, CudaContext) else dlpack.HOST


def lend(buffer: Buffer, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """Return a description of a buffer for another library, which keeps the memory alive."""
    owner = buffer if device_of(buffer.context) == dlpack.HOST else _Loan(buffer)
    return Tensor(buffer.address, shape, None, dtype, owner)


def copy_from_gpu(data: Any) -> ForeignCopy | None:
    """Return a copy on the same GPU, or None if `data` is on none. Its owner may then change it."""
    try:
        if hasattr(data, "__dlpack__"):
            return _by_dlpack(data)
        interface = getattr(data, "__cuda_array_interface__", None)
        return None if interface is None else _by_interface(interface, data)
    except (BufferError, RuntimeError) as error:
        raise Error(f"cannot take this {type(data).__name__}: {error}") from None


def _by_dlpack(data: Any) -> ForeignCopy | None:
    try:
        kind, ordinal = data.__dlpack_device__()
    except BufferError:  # it is on several devices, and may still be read through the host
        return None
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return None
    context = registry.one_context(f"cuda:{ordinal}")
    streams = interop.of(context)
    tensor = dlpack.take(data, stream=streams.inbound_stream)
    context.wait_for(streams.arrival())
    copy = _copy(tensor, context)
    streams.hold_back_all(until=copy.event)
    return copy


def _by_interface(interface: dict[str, Any], owner: Any) -> ForeignCopy:
    """Copy by the CUDA array interface. The host waits: our events mean nothing to its context."""
    if interface.get("mask") is not None:
        raise Error("a masked array cannot be taken: fill it first")
    tensor = Tensor.of(interface, owner)
    ordinal = 0 if 0 in tensor.shape else interop.ordinal_of(tensor.address)
    context = registry.one_context(f"cuda:{ordinal}")
    interop.of(context).finish(interface.get("stream"))
    copy = _copy(tensor, context)
    copy.event.wait()
    return copy


def _copy(tensor: Tensor, context: Context) -> ForeignCopy:
    if 0 in tensor.shape:
        return ForeignCopy(
            context.allocate(0), context.record(), tensor.shape, tensor.dtype, 0, None
        )
    low, high = byte_bounds(tensor.view())
    strides = None if tensor.view().flags.c_contiguous else tensor.strides
    source, buffer = Buffer(context, low, high - low, tensor), context.allocate(high - low)
    context.copy(buffer, source)
    context.hold(source, until=(event := context.record()))
    return ForeignCopy(buffer, event, tensor.shape, tensor.dtype, tensor.address - low, strides)
