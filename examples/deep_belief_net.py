"""An RBM of digits, and a deep belief net on top:  deep_belief_net.py [HIDDEN [PICTURE]]

It needs Pillow, for the picture of the RBM's filters.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from graphc.estimators import RBM, DeepBeliefNet

hidden = int(sys.argv[1]) if len(sys.argv) > 1 else 4096
picture = sys.argv[2] if len(sys.argv) > 2 else "filters.png"
images = np.load(Path(__file__).parent / "data" / "mnist_5k.npz")["image"] / np.float32(255)

rbm = RBM(784, hidden, lr=0.1, momentum=0.9, hidden_bias=-4)
print("RBM, reconstruction errors:", *(f"{x:.4f}" for x in rbm.fit(images, epochs=5, batch=128)))

# The hundred filters that have grown most, each scaled to black and white.
weights = rbm.weights.T
filters = weights[np.argsort(-np.linalg.norm(weights, axis=1))[:100]]
grey = 127.5 + 127.5 * filters / np.abs(filters).max(1, keepdims=True)
tiles = grey.reshape(10, 10, 28, 28).swapaxes(1, 2).reshape(280, 280)
Image.fromarray(tiles.astype(np.uint8)).save(picture)

net = DeepBeliefNet([rbm, hidden // 4, hidden // 8], lr=0.05)
for errors in net.fit(images, epochs=5, first=1):
    print("next layer, reconstruction errors:", *(f"{x:.4f}" for x in errors))
print("features:", net.transform(images).shape)
