"""Tell a handwritten 4 from a 9 with a 784-1024-1 network of sigmoids."""

from pathlib import Path

import numpy as np

import graphc
from graphc import nn, optim

mnist = np.load(Path(__file__).parent / "data" / "mnist_5k.npz")
chosen = np.isin(mnist["digit"], (4, 9))
images, is_nine = mnist["image"][chosen] / 255, mnist["digit"][chosen, None] == 9
split = len(images) * 4 // 5
images -= images[:split].mean(axis=0)

g = graphc.Graph(seed=0)
image, target = g.input("image", ("batch", 784)), g.input("is_nine", ("batch", 1))
hidden = nn.dense(image, 1024, activation="sigmoid", init="lecun_normal")
logit = nn.dense(hidden, 1, init="lecun_normal")

result = graphc.train(
    g,
    {"image": images[:split], "is_nine": is_nine[:split]},
    holdout={"image": images[split:], "is_nine": is_nine[split:]},
    minimize=nn.binary_cross_entropy_with_logits(logit, target),
    report={"error": 1 - nn.accuracy(logit, target)},
    optimizer=optim.SGD(0.01, momentum=0.9),
    batch=128,
    epochs=30,
)
print(f"misclassification rate: {result['holdout']['error']:.3f}")
