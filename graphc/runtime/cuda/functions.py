"""Loaded kernels, and their arguments that are more than pointers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.kernels.config import TensorMap
from graphc.kernels.source import KernelCode
from graphc.runtime.cuda import driver
from graphc.runtime.cuda.driver import checked

_BOX_LINES, _LINE_BYTES = 64, 128  # see templates/include/hopper.cuh
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_FIRST_ARGUMENT = 0x210  # in sm_90's constant bank, where a tensor map's alignment is counted
_DATA_TYPES = {"float16": "FLOAT16", "bfloat16": "BFLOAT16", "float32": "TFLOAT32"}


class Function:
    def __init__(self, code: KernelCode, module: Any) -> None:
        nbytes = argument_bytes(code)
        self._code, self._blank = code, bytes(nbytes)
        self._module = module  # PyCUDA's own hold on it does not survive the interpreter's exit
        self._function = module.get_function(code.name).prepare(f"{nbytes}s")
        attribute = driver.load().pycuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._function.set_attribute(attribute, code.shared_bytes)
        self._handle = self._find_handle() if code.is_grid_wide else None

    def launch_blank(self, stream: Any) -> None:
        """With zeros for arguments, on a stream that is being captured."""
        if self._handle is None:
            self._launch_with_pycuda(stream)
            return
        # Only a cooperative launch promises that all the blocks are resident, and PyCUDA has none.
        code, null = self._code, np.zeros(1, np.uint64)
        table = np.full(code.argument_count, null.ctypes.data, np.uint64)
        shape = code.blocks, 1, 1, code.threads, 1, 1, code.shared_bytes
        launch = driver.load().bindings.cuLaunchCooperativeKernel
        checked(launch(self._handle, *shape, stream.handle, table.ctypes.data))

    def _find_handle(self) -> Any:
        """PyCUDA does not tell, but the driver shows it in a captured launch."""
        bindings, stream = driver.load().bindings, driver.new_stream()
        with driver.capturing(stream) as captured:
            self._launch_with_pycuda(stream)
            node = driver.newest_node(stream)
        handle = bindings.CUfunction(int(checked(bindings.cuGraphKernelNodeGetParams(node)).func))
        checked(bindings.cuGraphDestroy(*captured))
        return handle

    def _launch_with_pycuda(self, stream: Any) -> None:
        code = self._code
        shape = (code.blocks, 1), (code.threads, 1, 1)
        self._function.prepared_async_call(
            *shape, stream, self._blank, shared_size=code.shared_bytes
        )


def load_functions(
    cubins: Sequence[tuple[Sequence[KernelCode], bytes]],
) -> dict[KernelCode, Function]:
    functions = {}
    for codes, cubin in cubins:
        module = driver.load().pycuda.module_from_buffer(cubin)
        for code in codes:
            functions[code] = Function(code, module)
    return functions


def argument_bytes(code: KernelCode) -> int:
    """PyCUDA must be told. Only drivers from CUDA 12.4 on could be asked."""
    pointers = 8 * code.argument_count
    if not code.tensor_maps:
        return pointers
    padding = -(_FIRST_ARGUMENT + pointers) % _MAP_ALIGNMENT
    return pointers + padding + _MAP_BYTES * len(code.tensor_maps)


class TensorMapArgument:
    def __init__(self, described: TensorMap) -> None:
        bindings = self._bindings = driver.load().bindings
        size, u32, u64 = described.dtype.itemsize, bindings.cuuint32_t, bindings.cuuint64_t
        name = f"CU_TENSOR_MAP_DATA_TYPE_{_DATA_TYPES[described.dtype.name]}"
        self.read, self._offset = described.read, described.offset * size
        self._type = getattr(bindings.CUtensorMapDataType, name)
        self._rank = len(described.extents)
        self._layout = (
            list(map(u64, described.extents)),
            [u64(stride * size) for stride in described.strides],
            [u32(_LINE_BYTES // size), u32(_BOX_LINES), *[u32(1)] * (self._rank - 2)],
            [u32(1)] * self._rank,
            bindings.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            bindings.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            bindings.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            bindings.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        self._address: int | None = None
        self._map: Any = None

    def encoded(self, address: int) -> int:
        """Where the host has the map of the buffer at `address`."""
        if address != self._address:
            encode = self._bindings.cuTensorMapEncodeTiled
            self._map = checked(
                encode(self._type, self._rank, address + self._offset, *self._layout)
            )
            self._address = address
        return int(self._map.getPtr())
