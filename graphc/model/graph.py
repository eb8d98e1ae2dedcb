"""`Graph`: a model's nodes, together with the values of its params."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from typing import Any, Protocol

import networkx as nx

from graphc.model import checkpoint, export, pickling  # noqa: F401 (which enters itself in copyreg)
from graphc.model.store import Params, Store
from graphc.ops.core import Builder, Value
from graphc.public import Public
from graphc.runtime.context import Closing, Context


class _Compiled(Protocol):
    """What a graph needs of its programs."""

    @property
    def contexts(self) -> list[Context]: ...

    def close(self) -> None: ...


class Graph(Builder, Closing, Public):
    """A model: its inputs, params and ops. `seed` decides its initial weights and random numbers.

    >>> g = graphc.Graph(seed=1)
    >>> y = g.input("x", ("batch", 3)) @ g.param("w", np.ones((3, 2), "float32"))
    >>> list(g.inputs), list(g.params)
    (['x'], ['w'])
    """

    _public = """arange close constant context eye full input inputs linspace ones outputs param
        params recompute restore save seed to_networkx zeros"""

    def __init__(self, seed: int = 0) -> None:
        super().__init__(seed)
        self.store = Store(self.variables)
        self.params = Params(self.store)
        self.outputs: dict[str, Value] = {}  # those that a model file declares
        self.train_options: dict[str, Any] = {}  # a model file's defaults for `graphc.train`
        self.programs: weakref.WeakSet[_Compiled] = weakref.WeakSet()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the params, the optimizer state and the random state, as safetensors.

        `restore` reads the file back. An earlier file is replaced only once the new one is whole.
        """
        checkpoint.save(self.store, path)

    def restore(
        self,
        path: str | os.PathLike[str] | Mapping[str, Any],
        *,
        strict: bool = True,
        cast: bool = False,
    ) -> list[str]:
        """Load state from a safetensors file, a sharded checkpoint's index or folder, or a dict.

        With `strict=False`, load what matches and return the rest. `cast` allows narrowing.

        >>> g = graphc.Graph()
        >>> w = g.param("w", shape=(2,))
        >>> g.restore({"w": np.float32([1, 2]), "other": np.float32(0)}, strict=False)
        ['other']
        >>> print(g.params["w"])
        [1. 2.]
        """
        firsts = {program.contexts[0] for program in list(self.programs)}
        on = firsts.pop() if len(firsts) == 1 else None
        return checkpoint.restore(self.store, path, strict, cast, on)

    def to_networkx(self) -> nx.MultiDiGraph[str]:
        """Return the primitive ops and the params' present values, for `from_networkx`."""
        return export.to_networkx(self, self.params)

    def close(self) -> None:
        """Free the params and the programs. Arrays that are still held stay valid."""
        for program in list(self.programs):
            program.close()
        self.store.close()

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key not in ("programs", "variables")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, programs=weakref.WeakSet(), variables=state["store"].variables)

    def __repr__(self) -> str:
        return (
            f"Graph({len(self.dag)} nodes, inputs {list(self.inputs)}, params {list(self.params)})"
        )
