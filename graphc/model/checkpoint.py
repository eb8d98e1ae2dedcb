"""Saving and restoring a graph's state, one tensor at a time.

Params keep their names in the safetensors file, so other tools can read it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.files import as_path, replacing
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.sharding import Split
from graphc.ir.site import warn
from graphc.ir.state import EMA, EMA_STEPS, Role, owner_of, slot_name
from graphc.ir.types import TensorType
from graphc.model import sharded_checkpoint, tensor_file, weights
from graphc.model.replicas import Replicas
from graphc.model.store import Store
from graphc.model.tensor_file import StoredTensor
from graphc.model.weights import FORMAT, Weights
from graphc.runtime import registry
from graphc.runtime.array import Array
from graphc.runtime.context import Context, NoRoom
from graphc.runtime.host import bytes_of
from graphc.runtime.ranks import group

ENCODING = "encoding"  # the note that belongs to the weights, and so is restored with them

_PYTORCH_COUNTER = ".num_batches_tracked"  # beside each batch norm; no result depends on it
_PROBLEMS_SHOWN = 12
_Values = Iterable[Array | np.ndarray]


def save(
    store: Store,
    path: Any,
    notes: Mapping[str, str] | None = None,
    check: Callable[[str, np.ndarray], None] | None = None,
    names: Iterable[str] | None = None,
    sharded: bool | None = False,
) -> None:
    """Write a checkpoint, by default of all the `saved_types`.

    `check` sees every chunk, and may raise to leave the file as it is. With `sharded`, each rank
    writes its own shards. With None, that is so if the params are fully sharded.
    """

    def checked(name: str, value: Array | np.ndarray) -> Iterator[np.ndarray]:
        for chunk in weights.chunks_of(value):
            if check is not None:
                check(name, chunk)
            yield chunk

    def write(
        to: Path, own: Mapping[str, TensorType], notes: Mapping[str, str], values: _Values
    ) -> None:
        with replacing(to) as scratch, scratch.open("wb") as file:
            tensor_file.write(file, own, map(checked, own, values), notes)

    def write_whole(values: _Values) -> None:
        write(path, types, {"graphc": str(FORMAT), **store.notes, **(notes or {})}, values)
        sharded_checkpoint.remove_folders(path)

    path = as_path(path, "a checkpoint is saved to a path")
    chosen = (
        (x, store.variables[x].type) for x in (saved_types(store) if names is None else names)
    )
    types = dict(sorted(chosen, key=lambda item: _file_order(*item)))
    for name in types:
        if name == tensor_file.METADATA or name != name.encode(errors="replace").decode():
            raise Error(f"cannot write {path}: safetensors cannot have a param named {name!r}")
    replicas = store.replicas
    if replicas and (replicas.is_fully_sharded if sharded is None else sharded):
        with store.lock:
            replicas.save_shards(path, types, {**store.notes, **(notes or {})}, write)
    else:
        store.export(types, write_whole)


def restore(
    store: Store,
    source: Any,
    strict: bool,
    cast: bool,
    on: Context | None = None,
    params: Collection[str] | None = None,
    ema: bool = False,
) -> list[str]:
    """Load a checkpoint, and return the names that did not match. An error changes nothing.

    State that no program has used yet goes to `on`, if there is room for all of it.
    With `params`, other params are passed over, in the file and in the graph.
    A tied param may stand under any of its names.
    """
    with weights.opened(source) as found:
        found = _under_first_names(found, store.aliases)
        found, types = _with_ema(found) if ema else found, saved_types(store, params)
        ranks = group.joined() if weights.is_sharded(found) else None
        strays = found.tensors.keys() - store.variables.keys() if params is None else set()
        wanted = {name: x for name, x in found.tensors.items() if name in types or name in strays}
        found = found._replace(tensors=wanted)
        problems = dict(_mismatches(types, found, cast))
        if problems and strict:
            raise Error(_listing(f"{found.name} does not fit this graph:", problems))
        fitting = {x: found.tensors[x] for x in types if x in found.tensors and x not in problems}
        shards = _verified(found.name, fitting, types, ranks)
        _warn_of_what_is_left(found, problems, fitting)
        free = None if on is None else on.free_bytes()
        has_room = free is None or sum(types[name].nbytes for name in fitting) <= free
        notes = store.notes
        if found.notes is not None and not problems:
            own = {key: note for key, note in found.notes.items() if key == ENCODING}
            notes = own if params is None else notes | own
        # A strict restore resets the rest: momentum from before would not belong to these weights.
        new = {x: fitting.get(x) for x in (types if strict else fitting) if x not in shards}
        if ranks:
            with store.lock:
                store.replicas = store.replicas or Replicas(store, ranks)
                store.replicas.take_shards(shards)
        _replace_state(store, new, notes, on if has_room else None)
    return list(problems)


def is_sharded(path: Any) -> bool:
    with weights.opened(path) as found:
        return weights.is_sharded(found)


def read_notes(path: Any) -> dict[str, str]:
    with weights.opened(path) as found:
        return found.notes or {}


def saved_types(store: Store, params: Collection[str] | None = None) -> dict[str, TensorType]:
    """List a checkpoint's tensors: persistent params, their optimizer state, and random state."""
    owners = {
        x for x in (store.variables if params is None else params) if Role.of(x) is Role.PARAM
    }
    kept = {name for name in owners if store.variables[name].persistent}
    return {
        name: spec.type
        for name, spec in store.variables.items()
        if owner_of(name) in kept or Role.of(name) is Role.RANDOM
    }


def _under_first_names(found: Weights, aliases: Mapping[str, str]) -> Weights:
    renamed = {aliases[name]: x for name, x in found.tensors.items() if name in aliases}
    others = {name: x for name, x in found.tensors.items() if name not in aliases}
    return found._replace(tensors=renamed | others)


def _with_ema(found: Weights) -> Weights:
    """Put the averages in the params' places. One that has had no step yet is left out."""
    tensors = found.tensors
    names = [x for x in tensors if {slot_name(x, EMA), slot_name(x, EMA_STEPS)} <= tensors.keys()]
    if not names:
        raise Error(f"{found.name} has no averages: an optimizer with `ema_decay` keeps them")
    begun = (x for x in names if any(map(np.any, tensors[slot_name(x, EMA_STEPS)].chunks())))
    return found._replace(tensors={**tensors, **{x: tensors[slot_name(x, EMA)] for x in begun}})


def _file_order(name: str, type_: TensorType) -> tuple[int, bool, str]:
    """Return a sort key that puts the widest types first, so that every tensor is aligned."""
    return -type_.dtype.itemsize, Role.of(name) is not Role.PARAM, name


def _mismatches(
    types: Mapping[str, TensorType], found: Weights, cast: bool
) -> Iterator[tuple[str, str]]:
    place = "the mapping" if found.notes is None else "the file"
    for name, tensor in found.tensors.items():
        is_param = Role.of(name) is Role.PARAM and not name.endswith(_PYTORCH_COUNTER)
        if (name in types or is_param) and _is_foreign(tensor):
            yield name, f"is {tensor.dtype} in {place}, a type that graphc does not have"
        elif name in types:
            has, wanted = TensorType(tensor.shape, np.dtype(tensor.dtype)), types[name]
            problem = f"is {has} in {place}, but {wanted} in the graph"
            if has.shape != wanted.shape or _kind(has.dtype) != _kind(wanted.dtype):
                yield name, problem
            elif not (cast or _widens(has.dtype, wanted.dtype)):
                yield name, f"{problem}; `cast=True` or --cast narrows it"
        elif is_param:
            yield name, f"is in {place}, but not in the graph"
    for name in types:
        if name not in found.tensors and Role.of(name) is Role.PARAM:
            yield name, f"is not in {place}"


def _is_foreign(tensor: StoredTensor) -> bool:
    return isinstance(tensor.dtype, str) or tensor.dtype not in dtypes.ALL


def _kind(dtype: DType) -> tuple[DType, ...]:
    """Return the dtypes that one may become. Integers as floats would lack their scales."""
    return next((each for each in (dtypes.FLOATS, dtypes.INTEGERS) if dtype in each), (dtype,))


def _widens(source: DType, target: DType) -> bool:
    return source == target or (source.itemsize < target.itemsize and np.can_cast(source, target))


def _verified(
    source: str,
    tensors: Mapping[str, StoredTensor],
    types: Mapping[str, TensorType],
    ranks: group.ProcessGroup | None,
) -> dict[str, tuple[np.ndarray, Split]]:
    """Read the tensors through, since the old state leaves no room to keep them.

    Of one that is sharded a rank reads its own shard, and those are returned.
    """
    shards = {}

    def verify() -> None:
        for name, tensor in tensors.items():
            label, dtype = f"{source}: {name!r}", types[name].dtype
            if ranks is None or not isinstance(tensor, sharded_checkpoint.SplitTensor):
                _verify(label, tensor.chunks(), dtype)
                continue
            split = Split.evenly(tensor.split.axis, sum(tensor.split.sizes), ranks.size)
            own = tensor.part(split.ranges[ranks.rank])
            _verify(label, weights.chunks_of(own), dtype)
            shards[name] = own.astype(dtype, copy=False), split

    ranks.on_each("restores a sharded checkpoint", verify) if ranks else verify()
    return shards


def _verify(label: str, chunks: Iterable[np.ndarray], dtype: DType) -> None:
    """Test a tensor's checksum by reading it. Narrowing it may round, but not overflow."""
    overflow = None
    for chunk in chunks:
        if overflow is None and not _widens(chunk.dtype, dtype):
            with np.errstate(all="ignore"):
                narrowed = chunk.astype(dtype)
            is_float = dtype in dtypes.FLOATS
            is_lost = np.isinf(narrowed) & np.isfinite(chunk) if is_float else narrowed != chunk
            overflow = chunk[is_lost][0] if is_lost.any() else None
    if overflow is not None:
        raise Error(f"{label} has the value {overflow}, which cannot be held in {dtype}")


def _warn_of_what_is_left(
    found: Weights, problems: Mapping[str, str], fitting: Mapping[str, StoredTensor]
) -> None:
    """Warn that nothing matched, or that a type is at fault: the returned names do not tell."""
    foreign = {
        x: problems[x] for x in found.tensors if x in problems and _is_foreign(found.tensors[x])
    }
    if problems and not any(Role.of(name) is Role.PARAM for name in fitting):
        title = (
            f"nothing in {found.name} matches the graph, so its params are as they were."
            " Give the tensors the params' names, shapes and types:"
        )
        warn(_listing(title, problems))
    elif foreign:
        title = f"not loaded from {found.name}; convert these to a type that graphc has:"
        warn(_listing(title, foreign))


def _listing(title: str, problems: Mapping[str, str]) -> str:
    lines = [f"{name!r} {problem}" for name, problem in problems.items()]
    if len(lines) > _PROBLEMS_SHOWN + 1:
        # Both ends, since the file's names come first and the graph's last.
        half = _PROBLEMS_SHOWN // 2
        lines[half:-half] = [f"and {len(lines) - _PROBLEMS_SHOWN} more"]
    return "\n  ".join([title, *lines])


def _replace_state(
    store: Store, new: Mapping[str, StoredTensor | None], notes: dict[str, str], on: Context | None
) -> None:
    """Set state to tensors, or for None to its initial value. An interrupt waits for the end."""
    pending, interrupt = deque(new.items()), None
    with store.lock:
        store.faults.check(wait=True)
        store.notes = notes
        while pending:
            try:
                while pending:
                    _replace(store, *pending[0], on)
                    pending.popleft()
            except (KeyboardInterrupt, SystemExit) as error:
                interrupt = error
            except Error as error:
                if done := len(new) - len(pending):
                    raise Error(f"{error}. {done} tensors had been restored by then") from None
                raise
    if interrupt is not None:
        raise interrupt


def _replace(store: Store, name: str, tensor: StoredTensor | None, on: Context | None) -> None:
    if tensor is None:
        store.reset(name)
        return
    type_, host = store.variables[name].type, registry.one_context("cpu")
    buffer = host.allocate(type_.nbytes)
    tensor.read_into(flat := bytes_of(buffer).view(type_.dtype))
    try:
        store.take(name, Array(buffer, type_.extents, type_.dtype, host.record()), on)
    except NoRoom:
        store.put(name, flat.reshape(type_.extents), None)
