"""Running a program on PyTorch's memory, in the order of PyTorch's current stream."""

from __future__ import annotations

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from graphc.ir.dtypes import DType
from graphc.model.call import CallMemory
from graphc.runtime.array import Array
from graphc.runtime.context import Buffer, Context
from graphc.runtime.cuda.context import CudaContext


class Allocation(NamedTuple):
    """The arguments of `torch.empty_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Lender(CallMemory, ABC):
    """Lends PyTorch's tensors to a context as inputs, and new ones for its results."""

    def __init__(self, context: Context, device: torch.device) -> None:
        super().__init__()
        self.context, self._device, self._start = context, device, context.record()
        self.expected: Sequence[Allocation] = ()  # the results, unless their sizes are dynamic
        # What the present call has taken: the expected results by number, and more by address.
        self._tensors: dict[int, torch.Tensor] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}

    def array(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return an input that has no memory until `lend` gives it some, anew for each call."""
        buffer = Buffer(self.context, 0, math.prod(shape) * dtype.itemsize, None)
        return Array(buffer, shape, dtype, self._start)

    def lend(self, buffer: Buffer, tensor: torch.Tensor | torch.UntypedStorage) -> Buffer:
        """Point a buffer at PyTorch's memory, which the caller keeps alive."""
        buffer.address = tensor.data_ptr()
        return buffer

    def result(self, context: Context, nbytes: int, output: int | None = None) -> Buffer:
        if output is not None and self.expected:
            memory = self._tensors[output] = self._empty(self.expected[output])
        else:
            memory = torch.UntypedStorage(nbytes, device=self._device)
            self._storages[memory.data_ptr()] = memory
        return self.lend(Buffer(context, 0, nbytes, memory), memory)

    def tensors(self, results: Sequence[Array], wanted: Sequence[Allocation]) -> list[torch.Tensor]:
        """Return a call's results as the tensors that own their memory."""
        made = self._tensors
        return [made[n] if n in made else self._other(x, wanted[n]) for n, x in enumerate(results)]

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Order a block's work after PyTorch's earlier work, and before its later work."""
        self._follow()
        try:
            yield
        finally:
            self._precede()
            self._tensors.clear()
            self._storages.clear()  # only now may PyTorch use the scratch memory again

    @abstractmethod
    def _follow(self) -> None: ...

    @abstractmethod
    def _precede(self) -> None: ...

    def _empty(self, wanted: Allocation) -> torch.Tensor:
        shape, strides, dtype = wanted
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def _other(self, result: Array, wanted: Allocation) -> torch.Tensor:
        if (storage := self._storages.pop(result.buffer.address, None)) is not None:
            empty = torch.empty(0, dtype=wanted.dtype, device=self._device)
            return empty.set_(storage, 0, wanted.shape, wanted.strides)
        tensor = self._empty(wanted)  # two outputs with the same numbers may not alias
        if result.nbytes:
            own = self.lend(Buffer(self.context, 0, result.nbytes, tensor), tensor)
            self.context.copy(own, result.buffer)
        return tensor


class HostLender(Lender):
    """PyTorch's work on the host is done when it returns, and ours must be too."""

    def lend(self, buffer: Buffer, tensor: torch.Tensor | torch.UntypedStorage) -> Buffer:
        memory = (ctypes.c_uint8 * buffer.nbytes).from_address(tensor.data_ptr())
        buffer.host = np.ctypeslib.as_array(memory)
        return super().lend(buffer, tensor)

    def tensors(self, results: Sequence[Array], wanted: Sequence[Allocation]) -> list[torch.Tensor]:
        return super().tensors([result.sync() for result in results], wanted)

    def _follow(self) -> None:
        pass

    def _precede(self) -> None:
        self.context.sync()


class CudaLender(Lender):
    """On a GPU, scratch comes from PyTorch's allocator too, and the host never waits."""

    def __init__(self, context: CudaContext, device: torch.device) -> None:
        super().__init__(context, device)
        self._cuda, self._stream = context, torch.cuda.ExternalStream(context.main_stream, device)

    def scratch(self, context: Context, nbytes: int, key: str) -> Buffer:
        return self.result(context, nbytes)

    def _follow(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def _precede(self) -> None:
        self._cuda.flush()
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
