"""DLPack capsules, for memory on any device.

NumPy makes and consumes them, so their deleters are C functions, safe on any thread and at exit.
It knows neither GPUs nor bfloat16, so those two fields are rewritten behind its back.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dtypes import DType

Device: TypeAlias = tuple[int, int]  # a kind, and an ordinal

HOST: Device = (1, 0)
CUDA, CUDA_MANAGED = 2, 13
_UNSIGNED, _BFLOAT = 1, 4
_VERSION = (1, 0)
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """How a DLTensor begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )

    @classmethod
    def of(cls, capsule: Any) -> _Header:
        name = _name_of(capsule)
        return cls.from_address(_pointer_of(capsule, name) + _TENSOR_OFFSETS[name])


@dataclass(frozen=True, repr=False)
class Tensor:
    """Elements at an address, which stay there for as long as `owner` lives."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None if it is dense and row-major
    dtype: DType
    owner: Any

    @staticmethod
    def of(interface: dict[str, Any], owner: Any, dtype: DType | None = None) -> Tensor:
        """From NumPy's array interface, or CUDA's."""
        dtype = np.dtype(interface["typestr"]) if dtype is None else dtype
        shape, strides = tuple(interface["shape"]), interface.get("strides")
        return Tensor(interface["data"][0], shape, strides, dtype, owner)

    @property
    def interface(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
        }

    def view(self) -> np.ndarray:
        """If the address is a GPU's, this array may be measured and reshaped, but never read."""
        described = SimpleNamespace(__array_interface__=self.interface, owner=self.owner)
        return np.asarray(described).view(self.dtype)


def to_capsule(
    tensor: Tensor, device: Device, max_version: tuple[int, int] | None, is_copy: bool
) -> Any:
    is_bfloat = tensor.dtype == dtypes.BFLOAT16
    view = tensor.view().view(np.uint16 if is_bfloat else tensor.dtype)
    # Only newer capsules can say "read-only", and only on the host does a consumer heed it.
    view.flags.writeable = is_copy or device != HOST or (max_version or (0, 0)) < _VERSION
    capsule = view.__dlpack__(max_version=max_version)
    header = _Header.of(capsule)
    header.device[:] = device
    header.type_code = _BFLOAT if is_bfloat else header.type_code
    return capsule


def take(producer: Any, **request: Any) -> Tensor:
    """What `producer.__dlpack__` gives. Letting go of the tensor calls its deleter."""
    try:
        capsule = producer.__dlpack__(max_version=_VERSION, **request)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = producer.__dlpack__(**request)
    header = _Header.of(capsule)
    device, type_code = header.device[:], header.type_code
    header.device[:] = HOST
    header.type_code = _UNSIGNED if type_code == _BFLOAT else type_code
    try:
        view = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    finally:
        header.device[:], header.type_code = device, type_code
    dtype = dtypes.BFLOAT16 if type_code == _BFLOAT else view.dtype
    return Tensor.of(view.__array_interface__, view.base, dtype)
