"""One PyTorch model, trained on MNIST's digits with the backend, and then with `from_torch`."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

import graphc
from graphc import optim

DEVICE, BATCH = "cuda" if torch.cuda.is_available() else "cpu", 100

data = np.load(Path(__file__).parent / "data" / "mnist_5k.npz")
order = np.random.default_rng(0).permutation(len(data["digit"]))
images = torch.tensor(data["image"][order] / 255, dtype=torch.float32).view(-1, BATCH, 1, 28, 28)
digits = torch.tensor(data["digit"][order], dtype=torch.int64).view(-1, BATCH)
images, digits = images.to(DEVICE), digits.to(DEVICE)

torch.manual_seed(0)
features = nn.Conv2d(1, 16, 5, stride=2), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
model = nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.1), nn.Linear(576, 10)).to(DEVICE)


@torch.no_grad()
def accuracy():
    guesses = model.eval()(images[40:].flatten(0, 1)).argmax(1)
    return float((guesses == digits[40:].flatten()).float().mean())


# PyTorch keeps the loop and the optimizer.
compiled, adam = torch.compile(model, backend="graphc"), torch.optim.Adam(model.parameters(), 3e-3)
for image, digit in zip(images[:40], digits[:40], strict=True):
    adam.zero_grad()
    nn.functional.cross_entropy(compiled(image), digit).backward()
    adam.step()
print(f"after an epoch with the backend: {accuracy():.3f}")

# A second epoch, as one call of one program.
g = graphc.from_torch(model, (images[0],))
loss = graphc.nn.cross_entropy(g.outputs["output"], g.input("digit", (BATCH,), "int64"))
step = graphc.compile(loss, updates=optim.Adam(3e-3).minimize(loss))
step.loop(input=images[:40], digit=digits[:40])
graphc.to_torch(g, model)
print(f"after another with from_torch: {accuracy():.3f}")
