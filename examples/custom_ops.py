"""Three ops of one's own: an activation, a whole kernel, and a straight-through gradient."""

from pathlib import Path

import numpy as np

import graphc
from graphc import custom, nn, optim


@custom.elementwise(
    "x / (1 + gc::abs(x))", gradient=lambda grad, out, x: grad * (1 - abs(out)) ** 2
)
def softsign(x):
    return x / (1 + np.abs(x))


def median_gradient(grad, out, x):
    is_median = x == out[..., None]
    return graphc.where(is_median, (grad / is_median.sum(-1))[..., None], 0)


@custom.kernel(
    Path(__file__).with_name("row_median.cu.j2"),
    result=lambda x: (x.shape[:-1], x.dtype),
    blocks=lambda x: x.size // x.shape[-1],
    threads=64,
    shared_bytes=lambda x: 8 * x.shape[-1],
    gradient=median_gradient,
)
def row_median(x):
    """Of finite numbers. Of two in the middle, the greater."""
    return np.sort(x)[..., x.shape[-1] // 2]


@custom.gradient(lambda grad, out, x: grad)
def quantized(x):
    return graphc.round(16 * x) / 16


def training_step(on=None):
    g = graphc.Graph()
    x, target = g.input("x", (256, 2)), g.input("target", (256,))
    hidden = quantized(softsign(nn.dense(x, 32)))
    loss = nn.mse_loss(row_median(nn.dense(hidden, 5)), target)  # the median of five guesses
    return graphc.compile(loss, updates=optim.Adam(0.02).minimize(loss), on=on)


if __name__ == "__main__":
    points, step = np.random.default_rng(0).uniform(-1, 1, (256, 2)), training_step()
    losses = [step(x=points, target=points[:, 0] * points[:, 1]) for _ in range(300)]
    print(f"the loss falls from {losses[0]:.4f} to {losses[-1]:.4f}")
