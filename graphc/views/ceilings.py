"""The most that a card can do, by its maker's figures."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.kernels.family import Unit
from graphc.runtime.context import Context
from graphc.runtime.cuda import driver
from graphc.runtime.cuda.context import CudaContext


@dataclass(frozen=True)
class Ceilings:
    bytes_a_second: float
    flops_a_second: dict[Unit, float]

    @staticmethod
    def of(context: Context) -> Ceilings | None:
        """Return a GPU's ceilings. A share has its own multiprocessors, and all the bandwidth."""
        if not isinstance(context, CudaContext):
            return None
        pycuda = driver.load().pycuda
        device, names = pycuda.Device(context.gpu.ordinal), pycuda.device_attribute
        wanted = names.CLOCK_RATE, names.MEMORY_CLOCK_RATE, names.GLOBAL_MEMORY_BUS_WIDTH
        kilohertz, memory_kilohertz, bus_bits = map(device.get_attribute, wanted)
        cycles = 1e3 * kilohertz * context.card.multiprocessors
        row = context.card.architecture
        half = row.tensor16 or row.fma  # attention counts on tensor cores even where there are none
        rates = row.fma, row.fma64, half, half / 2, half / 6, half / 3, row.tensor64
        peaks = zip(Unit, rates, strict=True)
        bandwidth = 2e3 * memory_kilohertz * bus_bits / 8  # two transfers a cycle
        return Ceilings(bandwidth, {unit: 2 * cycles * peak for unit, peak in peaks})
