"""Loaded kernels, and their arguments that are more than pointers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.artifact import GlobalFunction, TensorMap
from graphc.ir.dtypes import as_dtype
from graphc.runtime.cuda import driver
from graphc.runtime.cuda.compiler import Module
from graphc.runtime.cuda.driver import checked

BOX_ROWS, ROW_BYTES = 64, 128  # see templates/include/hopper.cuh
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_FIRST_ARGUMENT = 0x210  # in sm_90's constant bank, where a tensor map's alignment is counted
DATA_TYPES = {
    "float16": "CU_TENSOR_MAP_DATA_TYPE_FLOAT16",
    "bfloat16": "CU_TENSOR_MAP_DATA_TYPE_BFLOAT16",
    "float32": "CU_TENSOR_MAP_DATA_TYPE_TFLOAT32",
}


class LoadedFunction:
    def __init__(self, spec: GlobalFunction, module: Any, symbol: str) -> None:
        nbytes = argument_bytes(spec)
        self.spec, self._blank = spec, bytes(nbytes)
        self._module = module  # PyCUDA's own hold on it does not survive the interpreter's exit
        self._function = module.get_function(symbol).prepare(f"{nbytes}s")
        attributes = driver.load().pycuda.function_attribute
        self._function.set_attribute(attributes.MAX_DYNAMIC_SHARED_SIZE_BYTES, spec.shared_bytes)
        if spec.is_co_resident:  # a multiprocessor changes its carveout only when it is idle
            self._function.set_attribute(attributes.PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
        self._handle = self._find_handle() if spec.is_cooperative else None

    def launch_blank(self, stream: Any) -> None:
        """Launch with zeros for arguments, on a stream that is being captured."""
        if self._handle is None:
            self._launch_with_pycuda(stream)
            return
        # Only a cooperative launch promises that all the blocks are resident, and PyCUDA has none.
        spec, null = self.spec, np.zeros(1, np.uint64)
        table = np.full(spec.argument_count, null.ctypes.data, np.uint64)
        shape = spec.blocks, 1, 1, spec.threads, 1, 1, spec.shared_bytes
        launch = driver.load().bindings.cuLaunchCooperativeKernel
        checked(launch(self._handle, *shape, stream.handle, table.ctypes.data))

    def _find_handle(self) -> Any:
        """Return the driver's handle, which PyCUDA hides but a captured launch shows."""
        bindings, stream = driver.load().bindings, driver.new_stream()
        with driver.capturing(stream) as captured:
            self._launch_with_pycuda(stream)
            node = driver.newest_node(stream)
        handle = bindings.CUfunction(int(checked(bindings.cuGraphKernelNodeGetParams(node)).func))
        checked(bindings.cuGraphDestroy(*captured))
        return handle

    def _launch_with_pycuda(self, stream: Any) -> None:
        spec = self.spec
        shape = (spec.blocks, 1), (spec.threads, 1, 1)
        self._function.prepared_async_call(
            *shape, stream, self._blank, shared_size=spec.shared_bytes
        )


def load_functions(modules: Sequence[Module]) -> dict[str, LoadedFunction]:
    functions = {}
    for cubin, wanted in modules:
        module = driver.load().pycuda.module_from_buffer(cubin)
        for spec, symbol in wanted:
            functions[spec.name] = LoadedFunction(spec, module, symbol)
    return functions


def argument_bytes(spec: GlobalFunction) -> int:
    """Return the size of a function's arguments. Only drivers from CUDA 12.4 on could be asked."""
    pointers = 8 * spec.argument_count
    if not spec.tensor_maps:
        return pointers
    padding = -(_FIRST_ARGUMENT + pointers) % _MAP_ALIGNMENT
    return pointers + padding + _MAP_BYTES * len(spec.tensor_maps)


class TensorMapArgument:
    def __init__(self, described: TensorMap) -> None:
        bindings = driver.load().bindings
        size = as_dtype(described.dtype).itemsize
        u32, u64 = bindings.cuuint32_t, bindings.cuuint64_t
        self.read, self._offset = described.read, described.offset * size
        self._type = getattr(bindings.CUtensorMapDataType, DATA_TYPES[described.dtype])
        self._rank = len(described.extents)
        if box := described.im2col:
            self._encode, steps = bindings.cuTensorMapEncodeIm2col, (1, *box.strides, 1)
            shape = [list(box.lower), list(box.upper), ROW_BYTES // size, BOX_ROWS]
        else:
            self._encode, steps = bindings.cuTensorMapEncodeTiled, (1,) * self._rank
            shape = [[u32(ROW_BYTES // size), u32(BOX_ROWS), *[u32(1)] * (self._rank - 2)]]
        self._layout = (
            list(map(u64, described.extents)),
            [u64(stride * size) for stride in described.strides],
            *shape,
            list(map(u32, steps)),
            bindings.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            bindings.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            bindings.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            bindings.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        self._address: int | None = None
        self._map: Any = None

    def encoded(self, address: int) -> int:
        """Return where the host has the encoded map of the buffer at `address`."""
        if address != self._address:
            self._map = checked(
                self._encode(self._type, self._rank, address + self._offset, *self._layout)
            )
            self._address = address
        return int(self._map.getPtr())
