"""A small diffusion model of MNIST's digits, which saves a picture of its samples.

python examples/diffusion.py [STEPS] [PICTURE]
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import graphc
from graphc import nn, optim, random

STEPS = int(sys.argv[1]) if sys.argv[1:] else 20_000
PICTURE = sys.argv[2] if sys.argv[2:] else "digits.png"
BATCH, WIDTH, SAMPLING_STEPS = 128, 512, 50


def denoised(x, angle, digit):
    """Guess the image in x, which is cos(angle) times that plus sin(angle) times noise."""
    waves = graphc.sin(angle * np.geomspace(1, 100, 32))
    cue = nn.dense(waves, WIDTH, name="time") + nn.embedding(digit, 10, WIDTH, name="class")
    h = nn.dense(x, WIDTH, name="enter")
    for n in range(3):
        inner = graphc.silu(nn.layer_norm(h, name=f"norm{n}") + cue)
        h = h + nn.dense(inner, WIDTH, name=f"block{n}")
    return graphc.tanh(nn.dense(h, 784, name="leave"))


g, data = graphc.Graph(), np.load(Path(__file__).parent / "data" / "mnist_5k.npz")
images, digits = g.input("image", ("all", 784)), g.input("digit", ("all",), "int32")
rows, angle = random.randint(g, BATCH, 0, "all"), random.uniform(g, (BATCH, 1), 0, np.pi / 2)
clean = images[rows] / 127.5 - 1
noisy = graphc.cos(angle) * clean + graphc.sin(angle) * random.normal(g, clean.shape)
loss = nn.mse_loss(denoised(noisy, angle, digits[rows]), clean)
step = graphc.compile(loss, updates=optim.Adam(1e-3, ema_decay=0.99).minimize(loss))
losses = step.loop(STEPS, image=data["image"], digit=data["digit"]).numpy()
print(f"loss: {losses[:10].mean():.3f} at first, and at last {losses[-10:].mean():.3f}")


def less_noisy(x, angles):
    """A step of DDIM, from one angle to the next."""
    guess = denoised(x, angles[:1, None], g.arange(100) // 10)
    noise = (x - graphc.cos(angles[0]) * guess) / graphc.sin(angles[0])
    return graphc.cos(angles[1]) * guess + graphc.sin(angles[1]) * noise, None


angles = g.linspace(np.pi / 2, 0, SAMPLING_STEPS + 1)
pairs = graphc.stack([angles[:-1], angles[1:]], 1)
samples, _ = graphc.scan(less_noisy, random.normal(g, (100, 784)), pairs)
with optim.ema_weights(g):
    pixels = ((samples + 1) * 127.5).eval().astype(np.uint8)
Image.fromarray(pixels.reshape(10, 10, 28, 28).swapaxes(1, 2).reshape(280, 280)).save(PICTURE)
print(f"wrote {PICTURE}")
