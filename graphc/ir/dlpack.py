"""DLPack capsules, for memory on any device.

NumPy makes and consumes them, so their deleters are C functions, safe on any thread and at exit.
It knows neither GPUs nor bfloat16, so those fields and the flags are rewritten behind its back.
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
_READ_ONLY, _IS_COPIED = 1, 2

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


class _Versioned(ctypes.Structure):
    """How a DLManagedTensorVersioned begins."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("header", _Header),
    )


def _opened(capsule: Any) -> tuple[_Header, _Versioned | None]:
    """Return a capsule's tensor, and its version and flags, which it lacks before DLPack 1.0."""
    address = _pointer_of(capsule, name := _name_of(capsule))
    if name == b"dltensor":
        return _Header.from_address(address), None
    if name != b"dltensor_versioned":
        raise BufferError("its DLPack capsule has been consumed already")
    versioned = _Versioned.from_address(address)
    if (major := versioned.version[0]) != _VERSION[0]:  # the struct's layout may differ
        raise BufferError(f"it speaks DLPack {major}, and graphc speaks DLPack {_VERSION[0]}")
    return versioned.header, versioned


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
        """Return the tensor that NumPy's array interface, or CUDA's, describes."""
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
        """Return an array over this memory. A GPU's may be measured and reshaped, never read."""
        described = SimpleNamespace(__array_interface__=self.interface, owner=self.owner)
        return np.asarray(described).view(self.dtype)


def to_capsule(
    tensor: Tensor, device: Device, max_version: tuple[int, int] | None, is_copy: bool
) -> Any:
    is_bfloat = tensor.dtype == dtypes.BFLOAT16
    view = tensor.view().view(np.uint16 if is_bfloat else tensor.dtype)
    header, versioned = _opened(capsule := view.__dlpack__(max_version=max_version))
    if versioned is not None:
        # Only on the host does a consumer heed "read-only".
        versioned.flags = _IS_COPIED if is_copy else _READ_ONLY * (device == HOST)
    if not view.size:
        header.data = None
    header.device[:] = device
    header.type_code = _BFLOAT if is_bfloat else header.type_code
    return capsule


def take(producer: Any, **request: Any) -> Tensor:
    """Return the tensor that `producer.__dlpack__` gives. Letting go of it calls its deleter."""
    try:
        capsule = producer.__dlpack__(max_version=_VERSION, **request)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = producer.__dlpack__(**request)
    header, _ = _opened(capsule)
    device, type_code = header.device[:], header.type_code
    header.device[:] = HOST
    header.type_code = _UNSIGNED if type_code == _BFLOAT else type_code
    try:
        view = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    finally:
        header.device[:], header.type_code = device, type_code
    dtype = dtypes.BFLOAT16 if type_code == _BFLOAT else view.dtype
    return Tensor.of(view.__array_interface__, view.base, dtype)
