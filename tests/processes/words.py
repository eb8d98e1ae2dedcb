"""A small language model, trained by however many ranks run it. As a script it saves the run."""

import functools
import pickle
import sys
from pathlib import Path

import numpy as np

import graphc
from graphc import nn, optim

WORDS, WIDTH, TOKENS, BATCH = 1000, 10, 3, 4
DTYPES = ("float32", "float64")


def _uniform(*shape, dtype, seed):
    return np.random.default_rng([seed, *shape]).uniform(-0.1, 0.1, shape).astype(dtype)


def train(dtype, rate, batches, on):
    """The losses and the params. Each rank starts from weights of its own, and rank 0's count."""
    rank, g = graphc.rank(), graphc.Graph()
    tokens, targets = (g.input(name, ("batch", TOKENS), "int32") for name in ("tokens", "targets"))
    uniform = functools.partial(_uniform, dtype=dtype, seed=rank)
    rows = nn.embedding(tokens, WORDS, WIDTH, init=uniform(WORDS, WIDTH), dtype=dtype)
    logits = rows @ g.param("weight", uniform(WIDTH, WORDS)) + g.param("bias", uniform(WORDS))
    g.param("unused", uniform(3))
    loss = TOKENS * nn.cross_entropy(logits, targets)
    step = graphc.compile(loss, updates=optim.SGD(rate).minimize(loss), on=on, parallel="data")
    own = [np.array_split(batch, graphc.world_size(), axis=1)[rank] for batch in batches]
    losses = [step(tokens=tokens, targets=targets) for tokens, targets in own]
    return np.stack(losses), {name: param.numpy() for name, param in g.params.items()}


def runs(on):
    """A gentle run in which all samples are alike, and a long, brisk one in which all differ."""
    alike = np.broadcast_to(np.array([[[1, 2, 3]], [[4, 5, 6]]]), (5, 2, BATCH, TOKENS))
    differing = np.random.default_rng(0).integers(0, 40, (50, 2, BATCH, TOKENS))
    return {
        (dtype, name): train(dtype, rate, batches, on)
        for dtype in DTYPES
        for name, rate, batches in [("gentle", 0.001, alike), ("brisk", 0.5, differing)]
    }


if __name__ == "__main__":
    on, folder = sys.argv[1:]
    Path(folder, f"{graphc.rank()}.pickle").write_bytes(pickle.dumps(runs(on)))
