"""Reading a loop's streamed values while it runs."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphc.ir.dtypes import DType
from graphc.model.call import CallMemory
from graphc.passes.streaming import UNWRITTEN
from graphc.runtime.array import Array
from graphc.runtime.context import Buffer, Context

_NAP_SECONDS = 1e-4


class StreamMemory(CallMemory):
    """Memory for calls whose output number `log` is one that the host can watch."""

    def __init__(self, log: int) -> None:
        super().__init__()
        self._log = log

    def result(self, context: Context, nbytes: int, output: int | None = None) -> Buffer:
        if output == self._log:
            return context.allocate_visible(nbytes, UNWRITTEN)
        return super().result(context, nbytes)


class StreamedCall:
    """A call that is under way. Iterate over it for its streamed values, as NumPy arrays.

    `results` are what calling the program would have returned.
    """

    def __init__(self, results: Any, log: Array, count: Array, dtype: DType) -> None:
        self.results, self._log, self._count, self._dtype = results, log, count, dtype

    def __iter__(self) -> Iterator[np.ndarray]:
        seen, host = 0, self._log.buffer.host if self._log.size else None
        if host is not None:
            words = host.view(f"u{self._log.dtype.itemsize}").reshape(self._log.shape)
            unwritten = int.from_bytes(bytes([UNWRITTEN]) * words.itemsize)
            while seen < len(words) and not self._count.ready():
                if (words[seen] == unwritten).any():
                    time.sleep(_NAP_SECONDS)
                else:
                    yield words[seen, ...].view(self._log.dtype).astype(self._dtype)
                    seen += 1
        rest = self._log.numpy()[seen : int(self._count)].astype(self._dtype)
        yield from (rest[row, ...] for row in range(len(rest)))
