"""The tables in which ops are found by name. They import no op: each op enters itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])

VOCABULARY: dict[str, Callable[..., Any]] = {}  # by the name that a model file uses
METHODS: dict[str, Callable[..., Any]] = {}  # behind `x[key]` and the like, which no file can name

# Ops that are newer than the first release. Programs may already have custom ops of these names.
UNRESERVED = frozenset(
    """argsort avg_pool3d broadcast_arrays categorical conv3d conv_transpose3d count_nonzero
    cumulative_prod dequantize diff einsum huber_loss interpolate lgamma linspace loop_condition
    max_pool3d meshgrid outer permutation printed randint sample scatter_reduce searchsorted sort
    streamed tensordot top_k top_k_indices top_k_values vecdot vector_norm""".split()
)


def method(function: _F) -> _F:
    """Enter `function` in `METHODS`, for a method of `Value` or `Builder` to call."""
    METHODS[function.__name__] = function
    return function
