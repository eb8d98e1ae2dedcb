"""An artifact as data that JSON can hold, with a format number and a checksum."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphc.artifact import (
    Artifact,
    Binding,
    Boundary,
    ContextSpec,
    Exchange,
    GlobalFunction,
    Im2colBox,
    Launch,
    LoopControl,
    OutputType,
    Queue,
    Region,
    Replay,
    SizeTable,
    Span,
    Step,
    StepCount,
    TensorMap,
    Transfer,
    Unrolled,
    Use,
)
from graphc.errors import Error
from graphc.routes import Route

FORMAT = 8  # raise it with any change to the artifact's classes, or to what they mean

_MEMORY = Region, Span, Binding, OutputType, SizeTable
_LOOPS = Unrolled, StepCount, LoopControl
_RECORDS = *_MEMORY, *_LOOPS, ContextSpec, Im2colBox, TensorMap, GlobalFunction, Queue, Route
_STEPS = Boundary, Transfer, Exchange, Launch, Replay
_CLASSES: dict[str, Any] = {each.__name__: each for each in (Use, *_RECORDS, *_STEPS)}
_TAG = "class"  # which no field can be named


def to_data(artifact: Artifact) -> tuple[dict[str, Any], bytes]:
    """Return the artifact in JSON's types, and the bytes of its constants."""
    body, constants = _packed(artifact)
    return {"format": FORMAT, "checksum": _checksum(body, constants), "body": body}, constants


def from_data(data: Any, constants: bytes) -> Artifact:
    """Return the artifact that `to_data` described. This builds none but its own classes."""
    if not isinstance(data, dict) or "format" not in data:
        raise Error("this is not an artifact of graphc's: it names no format")
    if (found := data["format"]) != FORMAT:
        raise Error(f"the artifact has format {found!r}, and this graphc reads format {FORMAT}")
    try:
        if data["checksum"] != _checksum(data["body"], constants):
            raise Error("the artifact is damaged: it does not match its checksum")
        return _unpacked(data["body"], np.frombuffer(constants, np.uint8))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Error(f"the artifact is damaged: {error!r}") from None


def _packed(artifact: Artifact) -> tuple[dict[str, Any], bytes]:
    fields = vars(artifact) | {"constants": None, "transform": None}
    body = {key: _encoded(value) for key, value in fields.items()}
    constants = b"".join(artifact.constants[n].data for n in sorted(artifact.constants))
    if isinstance(artifact.transform, Artifact):
        body["transform"], more = _packed(artifact.transform)
        constants += more
    return body, constants


def _unpacked(body: Any, constants: np.ndarray) -> Artifact:
    fields = {key: _decoded(value) for key, value in body.items() if key != "transform"}
    sizes = {n: x.nbytes for n, x in enumerate(fields["regions"]) if x.use is Use.CONSTANTS}
    *arrays, rest = np.split(constants, np.cumsum([*sizes.values()], dtype=int))
    fields["constants"] = dict(zip(sizes, arrays, strict=True))
    return Artifact(**fields, transform=body["transform"] and _unpacked(body["transform"], rest))


def _encoded(value: Any) -> Any:
    """Return `value` in JSON's types. A record becomes an object that names its class."""
    if isinstance(value, Use):
        return {_TAG: "Use", "value": value.value}
    if isinstance(value, Mapping):
        return {_TAG: "Mapping", "items": _encoded(tuple(value.items()))}
    if isinstance(value, _RECORDS + _STEPS):
        named = vars(value) if isinstance(value, Step) else value._asdict()
        return {_TAG: type(value).__name__} | {key: _encoded(x) for key, x in named.items()}
    if isinstance(value, tuple):
        return list(map(_encoded, value))
    return value.item() if isinstance(value, np.generic) else value


def _decoded(data: Any) -> Any:
    if isinstance(data, dict):
        named = {key: _decoded(value) for key, value in data.items() if key != _TAG}
        return dict(named["items"]) if data[_TAG] == "Mapping" else _CLASSES[data[_TAG]](**named)
    return tuple(map(_decoded, data)) if isinstance(data, list) else data


def _checksum(body: Any, constants: bytes) -> str:
    checksum = hashlib.sha256(json.dumps(body, sort_keys=True).encode())
    checksum.update(constants)
    return checksum.hexdigest()
