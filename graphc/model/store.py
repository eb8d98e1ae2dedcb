"""Where a graph's state lives, and `g.params`, the user's view of it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

import numpy as np

from graphc.errors import Error, unknown
from graphc.ir import dtypes
from graphc.ir.host import as_host_array
from graphc.ir.state import FAULT_FLAG, Role, Variable
from graphc.ir.types import TensorType
from graphc.model.faults import FaultWatch
from graphc.runtime.array import Array
from graphc.runtime.context import Buffer, Context
from graphc.runtime.registry import one_context


class Store:
    """One buffer for each piece of state, made on first use and moved to where it is needed."""

    def __init__(self, variables: dict[str, Variable]) -> None:
        variables[FAULT_FLAG] = Variable(
            TensorType((), dtypes.INT32), lambda: np.zeros((), np.int32)
        )
        self.variables = variables
        self.lock = threading.RLock()
        self.home: Context | None = None  # where a program last used the state
        self.is_closed = False
        self._buffers: dict[str, Buffer] = {}
        self._lent: dict[str, weakref.ref[Buffer]] = {}
        self.faults = FaultWatch(self.lock, self._buffers)

    def bind(
        self, names: Iterable[str], updated: Collection[str], context: Context
    ) -> list[Buffer]:
        """The buffers for a call that will overwrite those in `updated`."""
        if self._lent:
            self._copy_lent(updated)
        bound = []
        for name in names:
            buffer = self._buffers.get(name)
            if buffer is None or buffer.context is not context:
                buffer = self._move(name, context)
            bound.append(buffer)
        if bound:
            self.home = context
        return bound

    def read(self, name: str) -> Array:
        with self.lock:
            self.faults.check(wait=True)
            buffer = self._buffers.get(name) or self._move(name, self.home or one_context("cpu"))
            view = self._lent[name]() if name in self._lent else None
            if view is None:
                view = buffer.view(0, buffer.nbytes)
                self._lent[name] = weakref.ref(view)
            type_ = self.variables[name].type
            return Array(view, type_.extents, type_.dtype, buffer.context.record())

    def write(self, name: str, value: Any) -> None:
        type_ = self.variables[name].type
        is_ours = isinstance(value, Array) and value.dtype == type_.dtype
        try:
            data = value.sync() if is_ours else as_host_array(value, type_.dtype)
            if data.shape != type_.shape:
                raise Error(f"the new value has shape {data.shape}")
        except Error as error:
            raise Error(f"cannot set {name!r}, which is {type_}: {error}") from None
        with self.lock:
            self._check_open()
            if isinstance(data, Array):
                self._replace(name, data.context.duplicate(data.buffer))
                self.home = self.home or data.context
            else:
                self._replace(name, (self.home or one_context("cpu")).upload(data))

    def reset(self, name: str) -> None:
        """Go back to the initial value."""
        self._buffers.pop(name, None)
        self._lent.pop(name, None)

    def close(self) -> None:
        with self.lock:
            contexts = {buffer.context for buffer in self._buffers.values()}
            self.is_closed = True
            self._buffers.clear()
            for context in contexts:
                context.close()

    def _check_open(self) -> None:
        if self.is_closed:
            raise Error("the graph is closed")

    def _replace(self, name: str, buffer: Buffer) -> None:
        self.reset(name)
        self._buffers[name] = buffer

    def _move(self, name: str, context: Context) -> Buffer:
        self._check_open()
        if (old := self._buffers.get(name)) is None:
            data = self.variables[name].initial()
        else:
            data = old.context.download(old, old.context.record())
        self._replace(name, context.upload(data))
        return self._buffers[name]

    def _copy_lent(self, updated: Collection[str]) -> None:
        """An `Array` never changes, so one that is still held keeps the old buffer."""
        for name in [name for name in self._lent if name in updated]:
            if self._lent[name]() is not None:
                old = self._buffers[name]
                self._buffers[name] = old.context.duplicate(old)
            del self._lent[name]


class Params(MutableMapping[str, Array]):
    """A graph's params by name. Assigning to one sets it for all the graph's programs."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __getitem__(self, name: str) -> Array:
        return self._store.read(self._known(name))

    def __setitem__(self, name: str, value: Any) -> None:
        self._store.write(self._known(name), value)

    def __delitem__(self, name: str) -> NoReturn:
        raise Error("a param cannot be removed from its graph")

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in self._store.variables if Role.of(name) is Role.PARAM])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return name in self._store.variables and Role.of(str(name)) is Role.PARAM

    def get(self, name: str, default: Any = None) -> Any:
        return self._store.read(name) if name in self else default

    def __repr__(self) -> str:
        types: Mapping[str, Variable] = self._store.variables
        return f"Params({', '.join(f'{name}: {types[name].type}' for name in self)})"

    def _known(self, name: str) -> str:
        if name not in self:
            raise unknown("param", name, self)
        return name
