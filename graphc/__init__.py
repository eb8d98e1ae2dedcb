"""graphc: a graph compiler for neural nets. Every name here is public, and kept for good."""

import importlib as _importlib
from types import ModuleType as _ModuleType

# fmt: off
# isort: off
from graphc import collectives, custom, estimators, nn, optim, random
from graphc.errors import Error
from graphc.frontends.model_file import load
from graphc.frontends.networkx import from_networkx
from graphc.model.compiling import compile
from graphc.model.graph import Graph
from graphc.model.program import Program
from graphc.nn.activations import (
    elu, gelu, leaky_relu, log_softmax, logsumexp, silu, softmax, softplus,
)
from graphc.ops.collective import here, replicate, shard
from graphc.ops.creation import full_like, is_training, ones_like, zeros_like
from graphc.ops.elementwise import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert,
    bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor, ceil, clip, copysign, cos,
    cosh, divide, equal, erf, exp, expm1, floor, floor_divide, greater, greater_equal, hypot,
    isfinite, isinf, isnan, less, less_equal, log, log1p, log2, log10, logaddexp, logical_and,
    logical_not, logical_or, logical_xor, maximum, minimum, multiply, negative, nextafter,
    not_equal, positive, pow, reciprocal, relu, remainder, round, rsqrt, sigmoid, sign, signbit,
    sin, sinh, sqrt, square, subtract, tan, tanh, trunc,
)
from graphc.ops.passing import astype, identity, stop_gradient, where
from graphc.ops.indexing import scatter, scatter_add, take, take_along_axis
from graphc.ops.linalg import matmul
from graphc.ops.movement import (
    broadcast_to, expand_dims, flatten, matrix_transpose, moveaxis, permute_dims, repeat, reshape,
    squeeze, swapaxes, tile, transpose,
)
from graphc.ops.reduce import (
    all, any, argmax, argmin, cumulative_sum, max, mean, min, prod, std, sum, var,
)
from graphc.ops.scan import scan
from graphc.ops.slicing import concat, flip, pad, roll, split, stack, tril, triu, unstack
from graphc.ops.value import Value
from graphc.passes.gradient import grad
from graphc.processes.spawn import spawn
from graphc.runtime.array import Array, array
from graphc.runtime.context import Context
from graphc.runtime.ranks.group import rank, world_size
from graphc.runtime.registry import contexts
from graphc.schedule.plan import Plan
from graphc.training.data.reading import load_data
from graphc.training.train import train
from graphc.views.drawing import draw
from graphc.views.measuring import profile

__version__ = "0.1.0"

__all__ = [
    "Array", "Context", "Error", "Graph", "Plan", "Program", "Value", "abs", "acos", "acosh", "add",
    "all", "any", "argmax", "argmin", "array", "asin", "asinh", "astype", "atan", "atan2", "atanh",
    "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "broadcast_to", "ceil", "clip", "collectives", "compile", "concat", "contexts",
    "copysign", "cos", "cosh", "cumulative_sum", "custom", "divide", "draw", "elu", "equal", "erf",
    "estimators", "exp", "expand_dims", "expm1", "flatten", "flip", "floor", "floor_divide",
    "from_networkx", "full_like", "gelu", "grad", "greater", "greater_equal", "here", "hypot",
    "identity", "is_training", "isfinite", "isinf", "isnan", "leaky_relu", "less", "less_equal",
    "load", "load_data", "log", "log10", "log1p", "log2", "log_softmax", "logaddexp", "logical_and",
    "logical_not", "logical_or", "logical_xor", "logsumexp", "matmul", "matrix_transpose", "max",
    "maximum", "mean", "min", "minimum", "moveaxis", "multiply", "negative", "nextafter", "nn",
    "not_equal", "ones_like", "optim", "pad", "permute_dims", "positive", "pow", "prod", "profile",
    "random", "rank", "reciprocal", "relu", "remainder", "repeat", "replicate", "reshape", "roll",
    "round", "rsqrt", "scan", "scatter", "scatter_add", "shard", "sigmoid", "sign", "signbit",
    "silu", "sin", "sinh", "softmax", "softplus", "spawn", "split", "sqrt", "square", "squeeze",
    "stack", "std", "stop_gradient", "subtract", "sum", "swapaxes", "take", "take_along_axis",
    "tan", "tanh", "tile", "train", "transpose", "tril", "triu", "trunc", "unstack", "var", "where",
    "world_size", "zeros_like",
]


def __getattr__(name: str) -> _ModuleType:
    if name in ("onnx_backend", "testing"):  # loaded on first use, since few programs need them
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
