"""Copying the next call's data to a device while the last call computes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from graphc.artifact import TRANSFER_STREAM
from graphc.runtime import registry
from graphc.runtime.array import Array
from graphc.runtime.context import Buffer, Context
from graphc.training.data.dataset import Feed


def streamed(feeds: Iterable[Feed], context: Context) -> Iterator[Feed]:
    """Prefetch each feed to `context`. The caller launches one before it asks for the next.

    A program would upload on its own stream, behind the call before. These copies go through the
    pinned buffers of the transfer stream.
    """
    previous = None
    for feed in feeds:
        on_host = {name: x for name, x in feed.inputs.items() if isinstance(x, np.ndarray)}
        buffers = {name: context.allocate(data.nbytes) for name, data in on_host.items()}
        # The calls so far may still be using that memory. The one that is launched now cannot be.
        is_free = context.record()
        if previous is not None:
            yield previous
        context.wait_for(is_free, TRANSFER_STREAM)
        for name, data in on_host.items():
            context.copy(buffers[name], _as_buffer(data), TRANSFER_STREAM)
        arrived = context.record(TRANSFER_STREAM)
        context.wait_for(arrived)
        arrays = {
            name: Array(buffers[name], x.shape, x.dtype, arrived) for name, x in on_host.items()
        }
        previous = feed._replace(inputs=feed.inputs | arrays)
    if previous is not None:
        yield previous


def _as_buffer(data: np.ndarray) -> Buffer:
    host = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return Buffer(registry.one_context("cpu"), host.ctypes.data, host.nbytes, host, host)
