"""A reservoir tells nine speakers apart, from utterances of different lengths."""

from pathlib import Path

import numpy as np

from graphc.estimators import EchoStateNetwork

data = np.load(Path(__file__).parent / "data" / "japanese_vowels.npz")
targets = np.where(data["train_speaker"][:, None] == np.arange(9), 1, -1)

network = EchoStateNetwork(12, 200, 9, spectral_radius=0.9, leak=0.3, input_scaling=0.5, ridge=0.01)
network.fit(data["train_frames"], targets, data["train_length"])
guesses = network.predict(data["test_frames"], data["test_length"], average=True).argmax(1)
print(f"speaker error rate: {np.mean(guesses != data['test_speaker']):.3f}")
