"""An SGD step on bags of rows of a large table.

`python -m benchmarks.embedding` times it by the table's size and by how the ids are spread.
"""

from __future__ import annotations

import numpy as np

import graphc
from benchmarks import models
from benchmarks.measure import GPU, Comparison, check, our_seconds

STEPS = 32  # batches, whose rows outgrow L2
RATE = 100.0  # the loss is a mean of so many numbers that a usual rate moves only the last bits


def embedding(rows: int, width: int, bags: int, length: int) -> Comparison:
    import torch

    from benchmarks import peers

    table = torch.randn(rows, width, device="cuda")
    batches = torch.randint(rows, (STEPS, bags, length), device="cuda")
    first, ids = peers.to_numpy(table), graphc.array(peers.to_numpy(batches.int()), on=GPU)
    step = models.embedding_step(GPU, rows, width, bags, length, RATE)
    params, ends = step.graph.params, []
    for _ in range(2):
        params["table.weight"] = first
        step.loop(ids=ids)
        ends.append(params["table.weight"].numpy())
    if not np.array_equal(*ends):
        raise AssertionError("embedding: a second run gave other bits")

    def by_hand(ids: torch.Tensor) -> None:
        change = table[ids].sum(1) * (-RATE * 2 / bags / width)
        table.index_put_((ids,), change[:, None].expand(-1, length, -1), accumulate=True)

    for batch in batches:
        by_hand(batch)
    seen = peers.to_numpy(batches[-1]).ravel()
    check("embedding", ends[0][seen] - first[seen], peers.to_numpy(table[seen]) - first[seen], 1e-4)
    compiled = torch.compile(by_hand, dynamic=False)
    replay = peers.in_cuda_graph(lambda: [compiled(batch) for batch in batches])
    theirs = {"torch.compile in a CUDA graph, by hand": peers.torch_seconds(replay, steps=STEPS)}
    ours = our_seconds(lambda: step.loop(ids=ids), steps=STEPS)
    return Comparison(f"{rows:,} x {width}", ours, theirs, step.plan().peak_bytes)


def main() -> None:
    rng, shape = np.random.default_rng(0), (STEPS, 4096, 16)
    for rows in (1_000_000, 10_000_000):
        step = models.embedding_step(GPU, rows, 64, *shape[1:], rate=0.01)
        spreads = {
            "uniform": rng.integers(0, rows, shape),
            "Zipf 1.1": rng.zipf(1.1, shape) % rows,
            "Zipf 2": rng.zipf(2, shape) % rows,
            "one id": np.full(shape, 7),
        }
        print(f"{rows:,} rows, with {step.plan().scratch_bytes:,} bytes of scratch memory")
        for name, ids in spreads.items():
            batches = graphc.array(ids, on=GPU, dtype="int32")
            seconds = our_seconds(lambda s=step, ids=batches: s.loop(ids=ids), steps=STEPS)
            print(f"  {name:9} {seconds * 1e6:6.1f} us")


if __name__ == "__main__":
    main()
