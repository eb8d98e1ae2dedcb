"""`Graph`: a model's nodes, together with the values of its params."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import networkx as nx

from graphc.errors import byte_count
from graphc.ir.site import Site, user_line
from graphc.model import checkpoint, export, pickling  # noqa: F401 (which enters itself in copyreg)
from graphc.model.evaluation import evaluate
from graphc.model.quantizing import quantize
from graphc.model.store import Params, Store
from graphc.model.summary import summary
from graphc.ops.core import Builder, Value
from graphc.ops.params import selected_params
from graphc.public import Public
from graphc.runtime.array import Array
from graphc.runtime.context import Closing, Context
from graphc.runtime.progress import shown_as

_Weights = str | os.PathLike[str] | Mapping[str, Any]


class _Compiled(Protocol):
    """What a graph needs of its programs."""

    @property
    def contexts(self) -> list[Context]: ...

    def close(self) -> None: ...

    def retire(self, reason: str) -> None: ...


class Graph(Builder, Closing, Public):
    """A model: its inputs, params and ops. `seed` decides its initial weights and random numbers.

    >>> g = graphc.Graph(seed=1)
    >>> y = g.input("x", ("batch", 3)) @ g.param("w", np.ones((3, 2), "float32"))
    >>> list(g.inputs), list(g.params)
    (['x'], ['w'])
    """

    _public = """arange close constant context eye full input inputs linspace ones outputs param
        params quantize recompute restore save seed to_networkx zeros"""

    def __init__(self, seed: int = 0) -> None:
        super().__init__(seed)
        self.store = Store(self.variables)
        self.params = Params(self.store)
        self.outputs: dict[str, Value] = {}  # those that a model file declares
        self.train_options: dict[str, Any] = {}  # a model file's defaults for `graphc.train`
        self.programs: weakref.WeakSet[_Compiled] = weakref.WeakSet()

    @shown_as("saving")
    def save(
        self, path: str | os.PathLike[str], *, params: Any = None, sharded: bool | None = None
    ) -> None:
        """Write the params, the optimizer state and the random state, as safetensors.

        `restore` reads the file back. An earlier file is replaced only once the new one is whole.
        `params` chooses some params, with their optimizer state: by name, or as in "*.lora_*".
        Among ranks, with `sharded` each writes its own shards to a folder beside the file. That is
        the default if the params are fully sharded.
        """
        names = checkpoint.saved_types(self.store, selected_params(self, params))
        checkpoint.save(self.store, path, names=names, sharded=sharded)

    @shown_as("restoring")
    def restore(
        self,
        path: _Weights | Sequence[_Weights],
        *,
        strict: bool = True,
        cast: bool = False,
        params: Any = None,
        ema: bool = False,
    ) -> list[str]:
        """Load state from a safetensors file, a sharded checkpoint's index or folder, or a dict.

        With `strict=False`, load what matches and return the rest. `cast` allows narrowing.
        Of several sources, the last that has a tensor gives it. `params` chooses some params, as
        for `save`. With `ema`, the params take their saved averages.

        >>> g = graphc.Graph()
        >>> w = g.param("w", shape=(2,))
        >>> g.restore({"w": np.float32([1, 2]), "other": np.float32(0)}, strict=False)
        ['other']
        >>> print(g.params["w"])
        [1. 2.]
        """
        firsts = {program.contexts[0] for program in list(self.programs)}
        on = firsts.pop() if len(firsts) == 1 else None
        chosen = None if params is None else selected_params(self, params)
        return checkpoint.restore(self.store, path, strict, cast, on, chosen, ema)

    @shown_as("quantizing")
    def quantize(self, bits: int = 8, *, group_size: int = 64, params: Any = None) -> list[str]:
        """Pack the dense layers' weights as int8 or int4, with a scale for each group of inputs.

        Each gives way to the params NAME.codes and NAME.scales, and the names are returned.
        `params` chooses some, as for `save`. The graph's programs must be compiled again.

        >>> g = graphc.Graph()
        >>> y = nn.dense(g.input("x", ("batch", 256)), 64, name="layer")
        >>> g.quantize(4), list(g.params)
        (['layer.weight'], ['layer.bias', 'layer.weight.codes', 'layer.weight.scales'])
        """
        with self.building(Site("quantize", user_line())), self.store.lock:
            names = quantize(self, self.store, bits, group_size, params)
        for program in list(self.programs) if names else ():
            program.retire("the graph has been quantized since this program was compiled")
        return names

    def to_networkx(self) -> nx.MultiDiGraph[str]:
        """Return the primitive ops and the params' present values, for `from_networkx`."""
        return export.to_networkx(self, self.params)

    def evaluate(self, value: Value, inputs: Mapping[str, Any]) -> Array:
        return evaluate(value, inputs, self.store)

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
        params = {name: self.states[name] for name in self.store.param_names}
        count = sum(x.type.count for x in params.values())
        size = byte_count(sum(x.type.nbytes for x in params.values()))
        return summary(
            f"Graph({len(self.dag):,} nodes, {count:,} parameters in {size})",
            inputs=self.inputs.items(),
            params=params.items(),
            outputs=self.outputs.items(),
        )
