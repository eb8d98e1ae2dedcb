"""Arrays to and from other libraries, by DLPack and by the CUDA array interface."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from graphc.errors import Error
from graphc.ir import dlpack, dtypes
from graphc.ir.dlpack import Device, Tensor
from graphc.ir.dtypes import DType
from graphc.runtime import registry
from graphc.runtime.context import Buffer, Context, Event
from graphc.runtime.cuda import interop as border
from graphc.runtime.cuda.context import CudaContext
from graphc.runtime.keys import is_integer

if TYPE_CHECKING:
    from graphc.runtime.array import Array

_NO_STREAM = -1


class _ExportError(Error, BufferError):
    """DLPack asks for a BufferError."""


class _Loan:
    """A consumer may let go while its kernels still read, so the memory waits for those."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._quiet = border.Quiet(buffer.context)

    def __del__(self) -> None:
        self._buffer.context.hold(self._buffer, until=self._quiet)


@dataclass(frozen=True)
class Copy:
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


def capsule_of(
    array: Array,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: Device | None = None,
    copy: bool | None = None,
) -> Any:
    """The arguments are those of `__dlpack__` in the array API standard."""
    own = device_of(array.context)
    device = own if dl_device is None else (int(dl_device[0]), dl_device[1])
    is_whole = array.spread.split is None
    if device not in (own, dlpack.HOST):
        raise _ExportError(f"{array!r} cannot go to the device {device}: move it with .to(...)")
    if stream is not None and (not is_integer(stream) or stream < _NO_STREAM):
        raise _ExportError(f"a stream must be None, -1 or a CUDA stream's handle, not {stream!r}")
    if is_copy := bool(copy) or device != own or not is_whole:
        if copy is False:
            raise _ExportError(f"{array!r} cannot be handed over without a copy")
        if device == dlpack.HOST:
            host = array.numpy()
            tensor = Tensor.of(host.__array_interface__, host, host.dtype)
            return dlpack.to_capsule(tensor, device, max_version, is_copy=True)
        array = _own_copy(array)
    if device == dlpack.HOST or array.check is not None:
        array.sync()  # a consumer has no way to hear of a fault later
    elif stream != _NO_STREAM and not array.event.is_done():
        border.of(array.context).hold_back(stream, until=array.event)
    if array.buffer.failures:
        array.sync()
    return dlpack.to_capsule(_lend(array), device, max_version, is_copy)


def lend_finished(array: Array) -> Tensor:
    """For the CUDA array interface. It waits, since some consumers ignore that one's stream."""
    if device_of(array.context) == dlpack.HOST or array.spread.split is not None:
        raise AttributeError(f"{array!r} does not lie whole on a GPU")
    if array.dtype == dtypes.BFLOAT16:
        raise AttributeError("the CUDA array interface has no bfloat16: use DLPack")
    tensor = _lend(array.sync())
    return tensor if array.size else replace(tensor, address=0)


def _own_copy(array: Array) -> Array:
    whole = array.to(array.context)
    context = whole.context
    context.copy(buffer := context.allocate(whole.buffer.nbytes), whole.buffer)
    return type(whole)(buffer, whole.shape, whole.dtype, context.record(), whole.check)


def _lend(array: Array) -> Tensor:
    buffer = array.buffer
    owner = buffer if device_of(array.context) == dlpack.HOST else _Loan(buffer)
    return Tensor(buffer.address, array.shape, None, array.dtype, owner)


def copy_from_gpu(data: Any) -> Copy | None:
    """A copy on the same GPU, or None if `data` is on none. Its owner may then change it."""
    try:
        if hasattr(data, "__dlpack__"):
            return _by_dlpack(data)
        interface = getattr(data, "__cuda_array_interface__", None)
        return None if interface is None else _by_interface(interface, data)
    except (BufferError, RuntimeError) as error:
        raise Error(f"cannot take this {type(data).__name__}: {error}") from None


def _by_dlpack(data: Any) -> Copy | None:
    try:
        kind, ordinal = data.__dlpack_device__()
    except BufferError:  # it lies on several devices, and may still be read through the host
        return None
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return None
    context = registry.one_context(f"cuda:{ordinal}")
    crossing = border.of(context)
    tensor = dlpack.take(data, stream=crossing.inbound_stream)
    context.wait_for(crossing.arrival())
    copy = _copy(tensor, context)
    crossing.hold_back_all(until=copy.event)
    return copy


def _by_interface(interface: dict[str, Any], owner: Any) -> Copy:
    """The memory may be of any CUDA context, where our events mean nothing. So the host waits."""
    if interface.get("mask") is not None:
        raise Error("a masked array cannot be taken: fill it first")
    tensor = Tensor.of(interface, owner)
    ordinal = 0 if 0 in tensor.shape else border.ordinal_of(tensor.address)
    context = registry.one_context(f"cuda:{ordinal}")
    border.of(context).finish(interface.get("stream"))
    copy = _copy(tensor, context)
    copy.event.wait()
    return copy


def _copy(tensor: Tensor, context: Context) -> Copy:
    if 0 in tensor.shape:
        return Copy(context.allocate(0), context.record(), tensor.shape, tensor.dtype, 0, None)
    low, high = byte_bounds(tensor.view())
    strides = None if tensor.view().flags.c_contiguous else tensor.strides
    source, buffer = Buffer(context, low, high - low, tensor), context.allocate(high - low)
    context.copy(buffer, source)
    context.hold(source, until=(event := context.record()))
    return Copy(buffer, event, tensor.shape, tensor.dtype, tensor.address - low, strides)
