"""`Graph.quantize`: finding the dense layers' weights, and rounding them to packed integers."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.model.store import Store
from graphc.ops.core import Builder, Value
from graphc.ops.creation import State
from graphc.ops.linalg import MatMul
from graphc.ops.movement import Transpose
from graphc.ops.params import selected_params
from graphc.ops.passing import Cast
from graphc.ops.quantization import Dequantize, Quantized, checked_format

_BLOCK_ELEMENTS = 1 << 18  # which are rounded at a time, so that they stay in the cache
# Clipping a group's extreme gives the others finer steps. With 8 bits that gains nothing.
_STRETCHES = {4: (1.0, 0.94, 1.06, 1.12, 1.2), 8: (127 / 128,)}

_Packed = tuple[np.ndarray, np.ndarray]  # codes and scales


def quantize(graph: Builder, store: Store, bits: Any, group_size: Any, params: Any) -> list[str]:
    """Pack the chosen params, or with None all that gain by it. An error changes nothing."""
    format_, weights = checked_format(bits, group_size), _dense_weights(graph)
    if store.replicas:
        raise Error("the graph already runs on several ranks: quantize it before compiling")
    ops = {}
    for name in weights if params is None else selected_params(graph, params):
        if name not in weights:
            raise Error(
                f"{name!r} is not the weight of a dense layer: no matmul has it on the right"
            )
        type_ = graph.states[name].type
        shape = type_.shape[:: -1 if weights[name] else 1]
        op = Quantized(name, Dequantize(shape, *format_, type_.dtype), weights[name])
        if params is not None or sum(x.nbytes for x in op.parts.values()) < type_.nbytes:
            ops[name] = op
    for part in (part for op in ops.values() for part in op.parts):
        graph.check_name(part)
    packers = {name: _packer(op, store) for name, op in ops.items()}
    for name, op in ops.items():
        _replace_param(graph, store, op, packers.pop(name))
    return list(ops)


def _dense_weights(graph: Builder) -> dict[str, bool]:
    """Find the matrices that matmuls have on the right, and whether they are transposed there."""
    found: dict[str, bool] = {}
    params = set(selected_params(graph, None)).difference(graph.stored_axes)
    for product in (x for x in graph.values if isinstance(x.op, MatMul) and x.ndim == 2):
        weight, is_transposed = product.operands[1], False
        while isinstance(op := weight.op, Transpose | Cast):
            is_transposed ^= isinstance(op, Transpose) and op.axes == (1, 0)
            (weight,) = weight.operands
        if isinstance(op, State) and op.key in params and op.dtype in dtypes.FLOATS and weight.size:
            found.setdefault(op.key, is_transposed)  # the later uses are mostly gradients'
    return found


def _packer(op: Quantized, store: Store) -> Callable[[], _Packed]:
    """Return what gives the packed param. It is lazy if a checkpoint may yet replace it."""
    if store.has_value(op.key):
        packed = pack(op, store.read(op.key).numpy())
        return lambda: packed
    initial = store.variables[op.key].initial
    return functools.cache(lambda: pack(op, initial()))


def _replace_param(
    graph: Builder, store: Store, op: Quantized, packer: Callable[[], _Packed]
) -> None:
    old, parts = store.variables[op.key], list[Value]()
    for number, (name, type_) in enumerate(op.parts.items()):
        parts.append(graph.state(name, type_, "zeros").named(name))
        initial = functools.partial(lambda number: packer()[number], number)
        store.variables[name] = replace(old, type=type_, initial=initial, trainable=False)
    graph.quantized[op.key] = op.from_parts(*parts)
    graph.dag.replace_op(graph.states.pop(op.key).node, op)
    store.remove(op.key)


def pack(op: Quantized, weight: np.ndarray) -> _Packed:
    """Return the codes and the scales that come nearest to a param's values."""
    packing, matrix = op.packing, weight.T if op.is_transposed else weight
    codes, scales = (np.zeros(x.extents, x.dtype) for x in packing.packed_types)
    length = len(scales) * packing.group_size
    step = max(_BLOCK_ELEMENTS // length, 16)

    def pack_columns(first: int) -> None:
        columns = slice(first, min(first + step, matrix.shape[1]))
        block = np.zeros((length, columns.stop - first), np.float32)
        block[: len(matrix)] = matrix[:, columns]
        if not np.isfinite(block).all():
            raise Error(f"{op.key!r} has NaNs or infinities, so it cannot be quantized")
        groups = block.reshape(len(scales), packing.group_size, -1)
        scales[:, columns] = _best_scales(groups, packing.bits, scales.dtype)
        integers = _integers(groups, scales[:, None, columns].astype(np.float32), packing.bits)
        codes[:, columns] = packing.pack(integers.reshape(length, -1))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(pack_columns, range(0, matrix.shape[1], step)))
    return codes, scales


def _best_scales(groups: np.ndarray, bits: int, dtype: np.dtype[Any]) -> np.ndarray:
    """Choose each group's scale by squared error. Its sign gives the extreme the longer half."""
    least, greatest = groups.min(1, keepdims=True), groups.max(1, keepdims=True)
    step = np.where(greatest > -least, greatest, least) / -(1 << bits - 1)
    tried = np.stack([(step / x).astype(dtype).astype(np.float32) for x in _STRETCHES[bits]])
    if len(tried) == 1:
        return np.asarray(tried[0, :, 0])
    errors = [np.square(_integers(groups, x, bits) * x - groups).sum(1) for x in tried]
    return np.take_along_axis(tried[:, :, 0], np.argmin(errors, 0)[None], 0)[0]


def _integers(groups: np.ndarray, scales: np.ndarray, bits: int) -> np.ndarray:
    rounded = np.rint(groups / np.where(scales == 0, np.float32(1), scales))
    return np.asarray(np.clip(rounded, -(1 << bits - 1), (1 << bits - 1) - 1, out=rounded))
