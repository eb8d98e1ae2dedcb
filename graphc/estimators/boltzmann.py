"""Restricted Boltzmann machines, and deep belief nets of them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.estimators.batches import checked_count, in_batches
from graphc.ir.arguments import typed
from graphc.ir.site import user_line
from graphc.model.compiling import compile
from graphc.model.graph import Graph
from graphc.ops.elementwise import sigmoid, square
from graphc.ops.random import bernoulli
from graphc.ops.slicing import concat
from graphc.optim import SGD
from graphc.training.data.dataset import Dataset
from graphc.training.data.reading import load_data
from graphc.training.epoch import run_epoch


class RBM:
    """A restricted Boltzmann machine of binary units, trained by CD-1 with momentum.

    `step(visible=batch)` trains on one batch, and returns its mean squared reconstruction error.
    """

    def __init__(
        self,
        visible: int,
        hidden: int,
        *,
        lr: float = 0.1,
        momentum: float = 0.9,
        init: Any = None,
        hidden_bias: Any = 0.0,
        visible_bias: Any = 0.0,
        seed: int = 0,
        on: Any = None,
    ) -> None:
        visible, hidden = checked_count(visible, "visible", 0), checked_count(hidden, "hidden", 0)
        g = self.graph = Graph(seed)
        init = {"op": "normal", "std": 0.1} if init is None else init
        w = g.param("weight", shape=(visible, hidden), init=init)
        a = g.param("visible_bias", shape=visible, init=visible_bias)
        c = g.param("hidden_bias", shape=hidden, init=hidden_bias)

        v0 = g.input("visible", ("batch", visible))
        p0 = sigmoid(v0 @ w + c).named("p0")
        v1 = sigmoid(bernoulli(p0, name="sample") @ w.T + a).named("v1")
        p1 = sigmoid(v1 @ w + c).named("p1")
        # v1ᵀp1 - v0ᵀp0 as one GEMM, whose epilogue is the update.
        share = 1 / g.constant(v0.shape[0], v0.dtype)  # which saves a division for each weight
        gradient = concat([v0, v1]).T @ concat([-p0, p1]) * share
        gradients = {w: gradient, a: (v1 - v0).mean(0), c: (p1 - p0).mean(0)}

        updates = SGD(lr, momentum=momentum).apply_gradients(gradients)
        self.step = compile(square(v1 - v0).mean(0).mean(), updates=updates, on=on)
        self._hidden, self._reconstruction = (compile(x, on=self.step.contexts) for x in (p0, v1))
        self._epochs = 0

    @property
    def weights(self) -> np.ndarray:
        """The weight matrix, (visible, hidden). The biases are in `graph.params`."""
        return self.graph.params["weight"].numpy()

    def fit(self, data: Any, *, epochs: int = 1, batch: int = 128) -> list[float]:
        """Train on rows in [0, 1]. Returns each epoch's mean squared reconstruction error."""
        batch, errors = checked_count(batch, "batch"), []
        arrays = load_data(self.graph, {"visible": data}, ["visible"])
        rows = Dataset.of(arrays, self.graph).kept_on(self.step.contexts[0])
        if rows.rows == 0:
            raise Error(f"{user_line()}: there are no rows to train on")
        for _ in range(checked_count(epochs, "epochs", 0)):
            order = rows.permutation(self.graph.seed, f"epoch {self._epochs}")
            errors.append(run_epoch(self.step, rows.part(order), batch))
            self._epochs += 1
        return errors

    def transform(self, data: Any, *, batch: int = 1024) -> np.ndarray:
        """Return the probabilities of the hidden units, for any number of rows."""
        return in_batches(self._hidden, {"visible": data}, batch)

    def reconstruct(self, data: Any, *, batch: int = 1024) -> np.ndarray:
        """Return the probabilities of the visible units, given a sample of the hidden ones."""
        return in_batches(self._reconstruction, {"visible": data}, batch)


class DeepBeliefNet:
    """A stack of RBMs, each trained on the hidden probabilities of the one below.

    A layer is an `RBM`, or the number of its hidden units. A number comes first if no RBM does:
    that of the visible units. `options` go to the RBMs that are made here.
    """

    @typed
    def __init__(self, layers: Sequence[int | RBM], *, seed: int = 0, **options: Any) -> None:
        def size(layer: int | RBM, axis: int) -> Any:
            return layer.graph["weight"].shape[axis] if isinstance(layer, RBM) else layer

        self.layers = [each for each in layers[:1] if isinstance(each, RBM)]
        for below, layer in itertools.pairwise(layers):
            if not isinstance(layer, RBM):
                layer = RBM(size(below, 1), layer, seed=seed + len(self.layers), **options)
            elif size(layer, 0) != size(below, 1):
                problem = f"{size(layer, 0)} visible units follows one of {size(below, 1)}"
                raise Error(f"{user_line()}: a layer of {problem}")
            self.layers.append(layer)
        if not self.layers:
            raise Error(f"{user_line()}: a deep belief net needs visible units and a layer")

    @property
    def weights(self) -> list[np.ndarray]:
        """The weight matrix of each layer, from the bottom up."""
        return [layer.weights for layer in self.layers]

    @typed
    def fit(
        self, data: Any, *, epochs: int = 1, batch: int = 128, first: int = 0
    ) -> list[list[float]]:
        """Train the layers from the `first` on, in turn. Returns the errors of each."""
        errors = []
        for number, layer in enumerate(self.layers):
            data = self.layers[number - 1].transform(data) if number else data
            errors += [layer.fit(data, epochs=epochs, batch=batch)] if number >= first else []
        return errors

    def transform(self, data: Any, *, batch: int = 1024) -> np.ndarray:
        """Return the probabilities of the top layer's hidden units, for any number of rows."""
        for layer in self.layers:
            data = layer.transform(data, batch=batch)
        return data
