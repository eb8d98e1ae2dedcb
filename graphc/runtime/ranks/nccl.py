"""NCCL, through nccl4py's low-level bindings, which take addresses and stream handles as they are.

It only moves bytes. The sums are our own kernels, so their order is the plan's.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from graphc.card import Card
from graphc.errors import Error
from graphc.runtime.context import Buffer
from graphc.runtime.cuda.machine import INSTALL
from graphc.runtime.ranks.job import distributed


def reserved_multiprocessors(card: Card) -> int:
    """Return the multiprocessors that plans leave to NCCL, which are all that it may take.

    A GEMM deals its tiles over one wave of blocks. If NCCL held the place of even one, that
    block would run after all the others, and the GEMM would take twice as long.
    """
    return 8 if card.multiprocessors >= 96 else 2


def allow_sharing(rank: int, is_one_machine: bool) -> None:
    """Let ranks share a card, which NCCL refuses unless each claims a machine of its own."""
    os.environ["NCCL_HOSTID"] = f"graphc-rank-{rank}"
    if is_one_machine:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def new_ticket() -> bytes:
    """Return NCCL's unique id, which one rank makes and all need to find each other."""
    bindings = _bindings()
    with _calling():
        return bytes(bindings.get_unique_id())


class Communicator:
    """An NCCL communicator. The caller makes the GPU's context current."""

    def __init__(self, ticket: bytes, rank: int, size: int, blocks: int) -> None:
        # A buffer that a CUDA graph has registered could be freed, and its address used again.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        self._bindings = bindings = _bindings()
        self._byte = int(bindings.DataType.Uint8)
        with _calling():
            tickets, config = (1, bytearray(ticket)), bindings.Config()
            config.max_ctas = blocks
            self._comm = bindings.comm_init_rank_scalable(size, rank, *tickets, config.ptr)

    def exchange(
        self,
        sends: Sequence[tuple[int, Buffer]],
        receives: Sequence[tuple[int, Buffer]],
        stream: int,
        gathers: Sequence[tuple[Buffer, Buffer]] = (),
    ) -> None:
        """Enqueue the messages as one group, in which none waits for another rank's."""
        bindings = self._bindings
        with _calling():
            bindings.group_start()
            for start, messages in ((bindings.send, sends), (bindings.recv, receives)):
                for rank, buffer in messages:
                    start(buffer.address, buffer.nbytes, self._byte, rank, self._comm, stream)
            for own, whole in gathers:
                bindings.all_gather(
                    own.address, whole.address, own.nbytes, self._byte, self._comm, stream
                )
            bindings.group_end()

    def close(self) -> None:
        with _calling():
            self._bindings.comm_destroy(self._comm)


def _bindings() -> Any:
    return distributed("nccl.bindings.nccl")


@contextmanager
def _calling() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NCCL's own, and those of finding its library
        raise Error(
            f"NCCL failed: {error}. NCCL_DEBUG=WARN shows more, and `{INSTALL} --nccl` installs it"
        ) from None
