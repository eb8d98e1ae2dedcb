"""Running a trial among ranks, so that the rest of the fuzzer sees whole arrays."""

import numpy as np

import graphc
from graphc.ir.sharding import Split
from graphc.model.rows import input_sharding, output_sharding


def among(ranks, function):
    """What `function` returns on the first of so many ranks, which are started if need be."""
    return function() if ranks == graphc.world_size() else graphc.spawn(function, ranks)[0]


def own_rows(feed, graph, trial):
    def shard(name, whole):
        split = input_sharding(graph.inputs[name], trial.sizes, trial.rows)
        if not isinstance(split, Split):
            return whole
        return np.split(whole, np.cumsum(split.sizes), split.axis)[graphc.rank()]

    return {name: shard(name, whole) for name, whole in feed.items()}


def gathered(stacks, outputs, trial):
    """Each output of every call, whole."""

    def whole(stack, output):
        split = output_sharding(output, trial.sizes, trial.rows)
        if isinstance(split, Split):
            return np.concatenate(_of_all_ranks(stack), split.axis + 1)
        assert_alike([stack])
        return stack

    return list(map(whole, stacks, outputs))


def assert_alike(arrays):
    assert len(set(_of_all_ranks(tuple(x.tobytes() for x in arrays)))) == 1, "the ranks differ"


def _of_all_ranks(own):
    from mpi4py import MPI  # which starts MPI

    return MPI.COMM_WORLD.allgather(own)
