"""A reservoir reads each digit a column at a time, and its readout is averaged over the columns."""

from pathlib import Path

import numpy as np

from graphc.estimators import EchoStateNetwork

data = np.load(Path(__file__).parent / "data" / "mnist_5k.npz")
columns, digits = data["image"].reshape(-1, 28, 28).mT / 255, data["digit"]
targets = np.where(digits[:, None] == np.arange(10), 1, -1)

network = EchoStateNetwork(28, 500, 10, spectral_radius=0.9, leak=0.2, input_scaling=1, ridge=0.01)
network.fit(columns[:4000], targets[:4000], batch=500)
guesses = network.predict(columns[4000:], average=True, batch=500).argmax(1)
print(f"digit error rate on the last 1,000 images: {np.mean(guesses != digits[4000:]):.3f}")
