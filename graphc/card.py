"""What the compiler knows of a GPU."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.target import OLDEST_CAPABILITY, Architecture, architecture_of

LOAD_CYCLES = 500  # until a load from L2 has arrived: an estimate, for any card
_COPY_EFFICIENCY = 0.9  # the part of the memory's rated speed that a copy reaches


@dataclass(frozen=True)
class Card:
    """A GPU, or a share of one. Plans depend on these fields alone."""

    architecture: Architecture
    multiprocessors: int
    has_watchdog: bool = False  # it drives a display, and so kills a kernel that runs for seconds

    @staticmethod
    def typical(arch: str, model: str = "") -> Card:
        """A common card of the architecture that nvcc calls `arch`, and of the kind of `model`."""
        match = re.fullmatch(r"sm_(\d{2,3})[af]?", arch)
        if not match or int(match[1]) < OLDEST_CAPABILITY:
            raise Error(f"unknown architecture {arch!r}; give sm_75 or later, such as sm_90a")
        architecture = architecture_of(int(match[1]), model)
        return Card(architecture, architecture.multiprocessors)

    @staticmethod
    def common(cards: Sequence[Card]) -> Card:
        """Return the least of each limit and feature, so that one plan runs on all the cards."""
        fields = zip(*(card.architecture for card in cards), strict=True)
        return Card(
            Architecture._make(map(min, fields)),
            min(card.multiprocessors for card in cards),
            any(card.has_watchdog for card in cards),
        )

    @property
    def capability(self) -> int:
        return self.architecture.capability

    @property
    def arch(self) -> str:
        """nvcc's name for it."""
        return f"sm_{self.capability}{'a' * self.has_wgmma}"

    @property
    def has_wgmma(self) -> bool:
        return self.architecture.has_wgmma

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can start before the one before it has ended."""
        return self.capability >= 90

    @property
    def largest_cluster(self) -> int:
        """The most blocks that can run together and reach each other's shared memory."""
        return self.architecture.largest_cluster

    @property
    def shared_bytes(self) -> int:
        return self.architecture.shared_kib << 10

    @property
    def hertz(self) -> float:
        return 1e6 * self.architecture.megahertz

    @property
    def memory_rate(self) -> float:
        """Bytes a cycle for each multiprocessor, when all of them use the card's memory."""
        row = self.architecture
        return _COPY_EFFICIENCY * 1e9 * row.bandwidth / (row.multiprocessors * self.hertz)

    def fma_rate(self, dtype: DType) -> int:
        """Multiply-adds a cycle for each multiprocessor, without tensor cores."""
        return self.architecture.fma64 if dtype.itemsize == 8 else self.architecture.fma

    def mma_rate(self, dtype: DType) -> float:
        """Multiply-adds a cycle by mma.sync, as TF32 for float32. Zero without tensor cores."""
        row = self.architecture
        if dtype == dtypes.FLOAT64:
            return row.tensor64
        if dtype == dtypes.FLOAT16 or (dtype in dtypes.FLOATS and self.capability >= 80):
            return row.mma_sync16 * 2 / dtype.itemsize
        return 0

    @property
    def splits_float32(self) -> bool:
        """Whether three TF32 products are faster than one by FMA."""
        return self.mma_rate(dtypes.FLOAT32) > 3 * self.fma_rate(dtypes.FLOAT32)


@dataclass(frozen=True)
class Speed:
    """The rates from which the cost model predicts a context's times."""

    multiply_adds: float  # a second, in a float32 product by FMA
    instructions: float  # a second, in the units of `Op.cost`
    bandwidth: float  # bytes a second
    launch: float  # seconds for a kernel that does nothing
    handoff: float  # seconds that the host takes to enqueue an event or a transfer
    card: Card | None = None  # if kernels run as their families model them

    @staticmethod
    def of_gpu(card: Card) -> Speed:
        row, cycles = card.architecture, card.multiprocessors * card.hertz
        # A share of a card can draw more than its share of the bandwidth.
        drawing = min(1.75 * card.multiprocessors, row.multiprocessors)
        bandwidth = drawing * card.memory_rate * card.hertz
        return Speed(
            0.72 * row.fma * cycles, 1.8 * row.fma * cycles, bandwidth, 1.5e-6, 25e-6, card
        )


HOST_SPEED = Speed(
    multiply_adds=70e9, instructions=12e9, bandwidth=2.5e9, launch=2e-4, handoff=1e-4
)
H100 = Card.typical("sm_90a")
