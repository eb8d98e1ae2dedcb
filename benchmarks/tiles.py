"""Each tile's predicted time beside its measured one:  python -m benchmarks.tiles"""

from __future__ import annotations

import graphc
from benchmarks import models
from benchmarks.measure import GPU
from graphc.kernels.registry import family_of
from graphc.runtime import autotune

PRODUCTS = [
    (4096, 4096, 4096, "bfloat16", None),
    (8192, 768, 3072, "bfloat16", None),
    (1024, 1024, 1024, "bfloat16", None),
    (64, 4096, 8192, "bfloat16", None),
    (8192, 8192, 8192, "float32", "tf32"),
    (4096, 4096, 4096, "float32", None),
    (1024, 1024, 1024, "float32", None),
    (128, 784, 4096, "float32", None),
    (128, 784, 1024, "float32", None),
    (4096, 4096, 4096, "float64", None),
]

if __name__ == "__main__":
    (context,) = graphc.contexts(GPU)
    for arguments in PRODUCTS:
        kernels = models.product(context, *arguments).plan().kernels
        (fusion,) = (body.fusion for each in kernels for body in each.bodies if body.fusion.anchor)
        configs = list(family_of(fusion.leader).configs(fusion, context.card))
        print(configs[0].problem, *filter(None, arguments[3:]))
        for config, seconds in autotune.measure(fusion, configs, context).items():
            predicted = config.tile.cycles(config.problem, context.card) / context.card.hertz
            times = f"predicted {predicted * 1e6:8.1f} us, measured {seconds * 1e6:8.1f} us"
            print(f"  {config.tile!s:52} {times}")
