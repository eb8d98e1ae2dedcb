"""The table of GPU architectures: the limits, features and rates of each.

The figures are NVIDIA's, from the CUDA programming guide and each card's data sheet or whitepaper,
except where a field says that it is an estimate. They are fixed, so no plan rests on a measurement.
"""

from __future__ import annotations

import re
from typing import NamedTuple

OLDEST_CAPABILITY = 75


class Architecture(NamedTuple):
    """One kind of multiprocessor, and a common card that is made of them.

    Rates are multiply-adds a cycle for each multiprocessor, summed in float32 or float64. A rate of
    zero means that there are no such tensor cores. In every field, less is safer.
    """

    capability: int
    card: str
    multiprocessors: int
    megahertz: int
    bandwidth: int  # of the card's memory, in GB/s
    shared_kib: int  # the most that one block may have
    fma: int
    fma64: int
    tensor16: int  # the peak for float16. From sm_80 on bfloat16 has the same, and TF32 half.
    mma_sync16: int  # as much of that as mma.sync reaches: an estimate where it is less
    tensor64: int
    largest_cluster: int = 1
    has_wgmma: bool = False
    l2_rate: int = 32  # bytes a cycle for each multiprocessor: an estimate


# fmt: off
ARCHITECTURES = {row.capability: row for row in [
    #             sm  card           SMs   MHz  GB/s  KiB  FMA  64  tensor  mma   64 cluster
    Architecture( 75, "T4",           40, 1590,  320,  64,  64,  2,   512,  512,   0),
    Architecture( 80, "A100",        108, 1410, 1555, 163,  64, 32,  1024, 1024,  64, l2_rate=47),
    Architecture( 86, "A10",          72, 1695,  600,  99, 128,  2,   512,  512,   0),
    Architecture( 87, "AGX Orin",     16, 1300,  205, 163, 128,  2,  1024, 1024,   0),
    Architecture( 89, "L40S",        142, 2520,  864,  99, 128,  2,   512,  512,   0),
    # It boosts to 1,980 MHz, but holds about 1,750 under load.
    Architecture( 90, "H100",        132, 1750, 3350, 227, 128, 64,  2048, 1100, 128, 8, True, 56),
    Architecture(100, "B200",        148, 1850, 7700, 227, 128, 64,  4096, 1024,  64, 8, False, 56),
    Architecture(103, "B300",        148, 1850, 7700, 227, 128,  2,  4096, 1024,   0, 8, False, 56),
    Architecture(120, "RTX PRO 6000", 188, 2617, 1792, 99, 128,  2,   512,  512,   0, 8),
]}
# Their tensor cores sum in float32 at half the rate, which leaves TF32 no faster than FMA.
GEFORCE = {row.capability: row for row in [
    Architecture( 75, "RTX 2080 Ti",  68, 1545,  616,  64,  64,  2,   256,  256,   0),
    Architecture( 86, "RTX 3090",     82, 1695,  936,  99, 128,  2,   256,  256,   0),
    Architecture( 89, "RTX 4090",    128, 2520, 1008,  99, 128,  2,   256,  256,   0),
    Architecture(120, "RTX 5090",    170, 2407, 1792,  99, 128,  2,   256,  256,   0, 8),
]}
WITHOUT_TENSOR_CORES = Architecture(75, "GTX 1660", 22, 1785, 192, 64, 64, 2, 0, 0, 0)
# It assumes nothing that any card since sm_80 has lacked.
_UNKNOWN = Architecture(0, "unknown card", 64, 1500, 500, 99, 128, 2, 256, 256, 0)
# fmt: on

_SMALL_TURING = re.compile(r"GTX|\bMX\d|\bT\d{3,4}\b")  # the TU116 and TU117 chips


def architecture_of(capability: int, model: str = "") -> Architecture:
    """The row for a compute capability, and for the name that the driver gives the card."""
    if capability == 75 and _SMALL_TURING.search(model):
        return WITHOUT_TENSOR_CORES
    if "GeForce" in model and capability in GEFORCE:
        return GEFORCE[capability]
    return ARCHITECTURES.get(capability) or _UNKNOWN._replace(capability=capability)
