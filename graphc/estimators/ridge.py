"""Ridge regression, from sums that are kept on the device."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.arguments import typed
from graphc.ir.site import Site, user_line
from graphc.model.compiling import compile
from graphc.model.graph import Graph
from graphc.ops.core import Value
from graphc.ops.passing import where
from graphc.ops.slicing import pad
from graphc.optim.settings import checked_number


class Ridge:
    """Ridge regression of `targets` on `features`, with a bias, in float64.

    Both values have their numbers on the last axis, and an example at each position of the others.
    `mask` says which of those count. The penalty is on the weights, and not on the bias.
    """

    @typed
    def __init__(
        self,
        features: Value,
        targets: Value,
        *,
        ridge: float = 1e-6,
        mask: Value | None = None,
        on: Any = None,
        name: str = "ridge",
    ) -> None:
        self.ridge, self._name = checked_number("ridge", ridge), name
        site = Site("Ridge", user_line(), name)
        if not all(isinstance(x, Value) and x.ndim > 1 for x in (features, targets)):
            raise site.error("the features and the targets must be values with rows")
        graph = features.graph
        assert isinstance(graph, Graph)
        self.graph: Graph = graph

        def param(key: str, *shape: Any) -> Value:
            return graph.param(f"{name}.{key}", shape=shape, dtype=dtypes.FLOAT64, trainable=False)

        with graph.building(site, [features, targets]):
            wide = features.astype(dtypes.FLOAT64)
            count = features.shape[-1]
            outputs = targets.shape[-1]
            x = pad(wide, [(0, 0)] * (wide.ndim - 1) + [(0, 1)], constant_values=1)
            y = targets.astype(dtypes.FLOAT64)
            if mask is not None:
                x, y = where(mask[..., None], x, 0), where(mask[..., None], y, 0)
            x, y = x.reshape(-1, count + 1), y.reshape(-1, outputs)
            xtx, xty = param("xtx", count + 1, count + 1), param("xty", count + 1, outputs)
            sums = {xtx: xtx + x.T @ x, xty: xty + x.T @ y}
            self.prediction: Value = wide @ param("weight", count, outputs) + param("bias", outputs)
        self._add = compile(None, updates=sums, on=on, training=False)

    def accumulate(self, mapping: Mapping[str, Any] | None = None, /, **inputs: Any) -> None:
        """Add one batch to XᵀX and XᵀY. It returns at once."""
        self._add(mapping, **inputs)

    def solve(self) -> None:
        """Solve the normal equations of all batches so far, and set the params of `prediction`."""
        from scipy import linalg  # slow to import

        params, where_ = self.graph.params, f"{user_line()}: {self._name}"
        xtx, xty = (params[f"{self._name}.{key}"].numpy() for key in ("xtx", "xty"))
        if not (np.isfinite(xtx).all() and np.isfinite(xty).all()):
            raise Error(f"{where_}: the features or the targets were not finite")
        if xtx[-1, -1] == 0:
            raise Error(f"{where_}: there are no examples to fit")
        system = xtx + np.diag([self.ridge] * (len(xtx) - 1) + [0])
        # With a unit diagonal, features of different scales do not look like a singular system.
        scale = np.sqrt(system.diagonal()).clip(np.finfo(float).tiny)[:, None]
        try:
            with warnings.catch_warnings(action="error", category=linalg.LinAlgWarning):
                solution = (
                    linalg.solve(system / scale / scale.T, xty / scale, assume_a="pos") / scale
                )
        except (linalg.LinAlgError, linalg.LinAlgWarning):
            raise Error(
                f"{where_}: the system is singular: {xtx[-1, -1]:.0f} examples do not determine"
                f" {len(xtx) - 1} weights and a bias. Raise `ridge`, which is {self.ridge}"
            ) from None
        params[f"{self._name}.weight"], params[f"{self._name}.bias"] = solution[:-1], solution[-1]

    def reset(self) -> None:
        """Forget the batches so far. The weights stay."""
        for key in (f"{self._name}.xtx", f"{self._name}.xty"):
            self.graph.params[key] = np.zeros(self.graph[key].type.extents)
