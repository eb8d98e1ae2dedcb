"""Initial values for params. They are drawn on the host, so every device starts alike."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from graphc.errors import Error, unknown

Initializer: TypeAlias = Callable[[np.random.Generator, tuple[int, ...]], Any]


def normal(mean: float = 0.0, std: float = 1.0) -> Initializer:
    return lambda rng, shape: rng.standard_normal(shape, np.float32) * std + mean


def uniform(low: float = 0.0, high: float = 1.0) -> Initializer:
    return lambda rng, shape: rng.random(shape, np.float32) * (high - low) + low


def spectral(radius: float = 1.0) -> Initializer:
    """Draw a normal matrix whose largest eigenvalue, real or not, has the magnitude `radius`."""

    def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
        if len(shape) != 2 or shape[0] != shape[1]:
            raise Error(f"only a square matrix has a spectral radius, and this is {shape}")
        matrix = rng.standard_normal(shape)
        return matrix * (radius / np.abs(np.linalg.eigvals(matrix)).max(initial=1e-300))

    return draw


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the fan-in and fan-out of (inputs, units), or of a filter (out, in, *window)."""
    if len(shape) > 2:
        window = math.prod(shape[2:])
        return shape[1] * window, shape[0] * window
    return (shape[0], shape[-1]) if shape else (1, 1)


def _scaled(
    gain: float, fan: Callable[[int, int], float], is_normal: bool
) -> Callable[[], Initializer]:
    """Return a maker of initializers with mean 0 and variance gain / fan."""

    def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
        std = math.sqrt(gain / max(fan(*_fans(shape)), 1))
        bound = math.sqrt(3) * std
        return (normal(0, std) if is_normal else uniform(-bound, bound))(rng, shape)

    return lambda: draw


_FAMILIES: dict[str, tuple[float, Callable[[int, int], float]]] = {
    "lecun": (1, lambda inputs, outputs: inputs),
    "he": (2, lambda inputs, outputs: inputs),
    "glorot": (2, lambda inputs, outputs: inputs + outputs),
}
_BY_NAME: dict[str, Callable[..., Initializer]] = {
    "zeros": lambda: lambda rng, shape: 0,
    "ones": lambda: lambda rng, shape: 1,
    "normal": normal,
    "uniform": uniform,
    "spectral": spectral,
    **{
        f"{family}_{law}": _scaled(gain, fan, law == "normal")
        for family, (gain, fan) in _FAMILIES.items()
        for law in ("normal", "uniform")
    },
}


def is_initializer(spec: Any) -> bool:
    return isinstance(spec, str | Mapping) or callable(spec)


def as_initializer(spec: Any) -> Initializer:
    """Make an initializer of a name, a function, or a mapping: {"op": "normal", "std": 0.02}."""
    if callable(spec):
        function: Initializer = spec
        return function
    options = {"op": spec} if isinstance(spec, str) else dict(spec)
    name = options.pop("op", None)
    if not isinstance(name, str) or name not in _BY_NAME:
        raise unknown("initializer", name, _BY_NAME)
    keys = inspect.signature(_BY_NAME[name]).parameters
    for key, number in options.items():
        if key not in keys:
            raise unknown(f"key of {name}", key, keys)
        if not isinstance(number, int | float | np.number):
            raise Error(f"{key} must be a number, not {number!r}")
    return _BY_NAME[name](**options)
