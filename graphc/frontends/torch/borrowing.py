"""Running a program on PyTorch's memory, in the order of PyTorch's current stream."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from graphc.frontends.torch.tensors import DTYPES
from graphc.model.call import CallMemory
from graphc.runtime.array import Array
from graphc.runtime.context import Buffer, Context
from graphc.runtime.cuda.context import CudaContext


class HostLender(CallMemory):
    """Lends CPU tensors to a context on the host, and copies its results into new ones."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self._start = context, context.record()

    def borrowed(self, tensor: torch.Tensor, shape: tuple[int, ...], count: int) -> Array:
        """Return the `count` elements from a tensor's first on, as an array of this shape."""
        dtype = DTYPES[tensor.dtype]
        return Array(self._buffer(tensor, count * dtype.itemsize), shape, dtype, self._start)

    def tensor(
        self, result: Array, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
    ) -> torch.Tensor:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        self._buffer(tensor, result.nbytes).host[:] = result.sync().buffer.host  # type: ignore[index]
        return tensor

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Order a block's work after PyTorch's earlier work, and before its later work."""
        try:
            yield
        finally:
            self.context.sync()

    def _buffer(self, tensor: torch.Tensor, nbytes: int) -> Buffer:
        address = tensor.data_ptr()
        host = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))
        return Buffer(self.context, address, nbytes, tensor, host)


class CudaLender(HostLender):
    """On a GPU, results and scratch come from PyTorch's allocator, and the host never waits."""

    def __init__(self, context: CudaContext, device: torch.device) -> None:
        super().__init__(context)
        self._cuda, self._device = context, device
        self._stream = torch.cuda.ExternalStream(context.main_stream, device)
        self._storages: dict[int, torch.UntypedStorage] = {}  # of the present call, by address

    def result(self, context: Context, nbytes: int) -> Buffer:
        storage = torch.UntypedStorage(nbytes, device=self._device)
        self._storages[address := storage.data_ptr()] = storage
        return Buffer(context, address, nbytes, storage)

    scratch = result

    def tensor(
        self, result: Array, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
    ) -> torch.Tensor:
        if (storage := self._storages.pop(result.buffer.address, None)) is None:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            if result.nbytes:  # two outputs with the same numbers may not alias
                self.context.copy(self._buffer(tensor, result.nbytes), result.buffer)
            return tensor
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, 0, shape, strides)

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        theirs = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(theirs)
        try:
            yield
        finally:
            self._cuda.flush()
            theirs.wait_stream(self._stream)
            self._storages.clear()  # only now may PyTorch use the scratch memory again

    def _buffer(self, tensor: torch.Tensor, nbytes: int) -> Buffer:
        return Buffer(self.context, tensor.data_ptr(), nbytes, tensor)
