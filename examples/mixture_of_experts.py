"""A top-2 mixture of experts on MNIST. Each expert computes only the rows that are sent to it."""

from pathlib import Path

import graphc
from graphc import nn, optim

EXPERTS, CHOSEN, WIDTH = 8, 2, 64


def mixture(x):
    """Return the experts' weighted results, and a loss that keeps their loads even."""
    g, rows = x.graph, x.shape[0]
    room = 2 * CHOSEN * rows // EXPERTS + 1  # twice an even share. Any further rows are dropped.
    shares = graphc.softmax(nn.dense(x, EXPERTS, name="router"))
    gates, experts = graphc.top_k(shares, CHOSEN)
    is_sent = experts.reshape(-1, 1) == g.arange(EXPERTS)
    turns = (graphc.cumulative_sum(is_sent, 0) * is_sent).sum(1).reshape(rows, CHOSEN) - 1
    slots = graphc.minimum(turns, room - 1)
    gates = graphc.where(turns < room, gates, 0)

    sent = graphc.where(turns[..., None] < room, x[:, None], 0)
    queues = g.zeros((EXPERTS, room, WIDTH)).at[experts, slots].add(sent)
    init = {"op": "normal", "std": WIDTH**-0.5}
    up, down = (g.param(name, shape=(EXPERTS, WIDTH, WIDTH), init=init) for name in ("up", "down"))
    results = (graphc.gelu(queues @ up) @ down)[experts, slots]
    imbalance = EXPERTS * graphc.sum(is_sent.mean(0) * shares.mean(0))
    return (gates[..., None] * results).sum(1), imbalance


g = graphc.Graph()
image, digit = g.input("image", ("batch", 784)), g.input("digit", ("batch",), "int32")
mixed, imbalance = mixture(nn.dense(image / 255, WIDTH, activation="relu"))
logits = nn.dense(mixed, 10)
result = graphc.train(
    g,
    Path(__file__).parent / "data" / "mnist_5k.npz",
    minimize=nn.cross_entropy(logits, digit) + 0.05 * imbalance,
    optimizer=optim.Adam(0.005),
    report={"imbalance": imbalance, "accuracy": nn.accuracy(logits, digit)},
    holdout=0.2,
    epochs=6,
)
print(*(f"{name}: {value:.3f}" for name, value in result["holdout"].items()), sep="\n")
