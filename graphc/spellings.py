"""Suggestions for users who write a name as NumPy or PyTorch spells it."""

from __future__ import annotations

import difflib
import functools
import sys
from collections.abc import Collection, Iterable
from typing import NoReturn, TypeVar

_Class = TypeVar("_Class", bound=type)


def _by_spelling(table: dict[str, str]) -> dict[str, str]:
    return {theirs: ours for ours, spellings in table.items() for theirs in spellings.split()}


def _folded(name: str) -> str:
    """Return a name without case or underscores, so that `LayerNorm` finds `layer_norm`."""
    return name.replace("_", "").lower()


# Our names, and theirs in folded form.
_NAMES = _by_spelling(
    {
        **{f"a{name}": f"arc{name}" for name in "sin cos tan tan2 sinh cosh tanh".split()},
        "abs": "absolute fabs",
        "astype": "to type cast float double half long",
        "attention": "scaleddotproductattention multiheadattention",
        "batch_norm": "batchnorm1d batchnorm2d batchnorm3d",
        "binary_cross_entropy_with_logits": "bcewithlogitsloss",
        "bitwise_invert": "invert bitwisenot",
        "bitwise_left_shift": "leftshift",
        "bitwise_right_shift": "rightshift",
        "broadcast_to": "expand expandas",
        "clip": "clamp",
        "concat": "concatenate cat hstack vstack",
        "cross_entropy": "crossentropyloss",
        "cumulative_prod": "cumprod",
        "cumulative_sum": "cumsum",
        "dense": "linear",
        "divide": "div truedivide",
        "equal": "eq",
        "expand_dims": "unsqueeze",
        "flatten": "ravel",
        "global_avg_pool": "adaptiveavgpool1d adaptiveavgpool2d",
        "global_max_pool": "adaptivemaxpool1d adaptivemaxpool2d",
        "greater": "gt",
        "greater_equal": "ge",
        "interpolate": "upsample",
        "less": "lt",
        "less_equal": "le",
        "matmul": "dot mm bmm",
        "max": "amax",
        "min": "amin",
        "moveaxis": "movedim",
        "multiply": "mul",
        "ndim": "dim",
        "negative": "neg",
        "not_equal": "ne",
        "permute_dims": "permute",
        "pow": "power",
        "remainder": "mod",
        "repeat": "repeatinterleave",
        "reshape": "view viewas",
        "round": "rint around",
        "sigmoid": "expit",
        "silu": "swish",
        "size": "numel",
        "split": "chunk arraysplit",
        "stop_gradient": "detach nograd",
        "subtract": "sub",
        "take": "indexselect",
        "take_along_axis": "gather takealongdim",
        "unstack": "unbind",
        "vector_norm": "norm",
        "where": "maskedfill",
    }
)
_ELSEWHERE = _by_spelling(
    {
        **{f"g.{name}": name for name in "arange eye full linspace ones zeros".split()},
        "g.constant": "asarray tensor astensor fromnumpy",
        "g.param": "parameter",
        "graphc.grad": "backward",
        "graphc.random.normal": "randn",
        "graphc.random.uniform": "rand",
        "value.eval(...)": "item numpy tolist",
    }
)
_METHODS = """abs all any argmax argmin backward chunk clamp clip cumprod cumsum detach dim dot
    double exp expand expand_as flatten flip float gather half item log long masked_fill matmul
    norm numel numpy permute pow prod ravel repeat round sigmoid softmax split sqrt squeeze std
    swapaxes tanh to tolist unbind unsqueeze var view view_as""".split()
_KEYWORDS = {
    "a": "x",
    "a_max": "max",
    "a_min": "min",
    "axes": "axis",
    "axis": "axes",
    "ddof": "correction",
    "dim": "axis",
    "dims": "axes axis",
    "input": "x logits prediction",
    "keepdim": "keepdims",
    "newshape": "shape",
    "out_features": "units",
    "size": "shape",
    "unbiased": "correction",
}


def no_attribute(owner: str, name: str, known: Collection[str]) -> AttributeError:
    """Return the error for a name that `owner` lacks, with ours for the same thing if any."""
    meant = None if name.startswith("_") else _meant(name, known)
    hint = f"; did you mean {meant}?" if meant else ""
    # Given `name` alone, Python adds no guess of its own.
    return AttributeError(f"{owner} has no attribute {name!r}{hint}", name=name)


def with_method_hints(kind: _Class) -> _Class:
    """Give a class errors for arrays' usual methods. `__getattr__` would slow every attribute."""

    def refuse(name: str, instance: object) -> NoReturn:
        raise no_attribute(f"a {kind.__name__}", name, dir(instance))

    for name in _METHODS:
        setattr(kind, name, vars(kind).get(name) or property(functools.partial(refuse, name)))
    return kind


def _meant(name: str, known: Collection[str]) -> str | None:
    folded = _folded(name)
    if folded in _ELSEWHERE:
        return _ELSEWHERE[folded]
    ours = {_folded(each): f"graphc.{each}" for each in sys.modules["graphc"].__all__}
    ours |= {_folded(each): each for each in known}
    found = ours.get(folded) or ours.get(_folded(_NAMES.get(folded, "")))
    return found or next(iter(difflib.get_close_matches(name, known, n=1, cutoff=0.8)), None)


def keyword_hint(given: Iterable[str], parameters: Collection[str]) -> str | None:
    """Return what to write for each of the `given` keywords that is another library's."""
    hints = [
        f"{ours}= for {theirs}="
        for theirs in given
        for ours in _KEYWORDS.get(theirs, "").split()
        if theirs not in parameters and ours in parameters
    ]
    return f"write {' and '.join(hints)}" if hints else None
