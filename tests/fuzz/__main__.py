"""A long run of the differential fuzzer. It prints a small reproduction of each failure."""

import argparse
import math
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed

from tests.fuzz.campaign import BATCH, run_before, start_worker
from tests.fuzz.checking import Findings


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="graphs in all")
    parser.add_argument("--seed", type=int, default=0, help="of the first batch; the rest count on")
    parser.add_argument("--on", default="emulator", help="cpu, emulator, or a GPU such as cuda:0")
    parser.add_argument("--workers", type=int, default=1, help="processes")
    parser.add_argument("--ranks", type=int, default=1, help="processes that share each program")
    parser.add_argument("--batch", type=int, default=BATCH, help="graphs to a seed")
    parser.add_argument("--shrink", type=int, default=40, help="attempts for each failure")
    parser.add_argument("--seconds", type=float, help="after which no further batch starts")
    parser.add_argument("--dynamic", action="store_true", help="sizes in every batch, not some")
    options = parser.parse_args()

    total, start = Findings(), time.time()
    deadline = start + (options.seconds or math.inf)
    spawning = multiprocessing.get_context("spawn")  # a GPU's context does not survive a fork
    with ProcessPoolExecutor(options.workers, spawning, start_worker) as pool:
        seeds = {}
        for seed, done in enumerate(range(0, options.count, options.batch), options.seed):
            count = min(options.batch, options.count - done)
            arguments = options.on, seed, count, options.shrink, options.dynamic
            seeds[pool.submit(run_before, deadline, options.ranks, *arguments)] = seed
        for batch in as_completed(seeds):
            total += (findings := batch.result())
            for failure in findings.failures:
                print(f"# seed {seeds[batch]}\n{failure}\n", flush=True)
            if findings.counts:
                print(f"seed {seeds[batch]}: {_summary(total, start)}", file=sys.stderr)
    print(_summary(total, start))
    return bool(total.failures)


def _summary(findings, start):
    counts, elements = findings.counts, max(findings.counts["elements"], 1)
    return (
        f"{counts['graphs']} graphs, {len(findings.failures)} failures,"
        f" {time.time() - start:.0f} s;"
        f" of {counts['elements']} elements {counts['exact'] / elements:.0%} had to be exact,"
        f" and {counts['open'] / elements:.0%} could be anything;"
        f" {counts['judged']} of {counts['gradients']} gradients had one right value"
    )


if __name__ == "__main__":
    sys.exit(main())
