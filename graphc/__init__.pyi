# Every name here is public, and kept for good.

# fmt: off
# isort: off
from . import collectives, custom, estimators, nn, optim, random
from . import onnx_backend as onnx_backend, testing as testing
from .errors import Error
from .frontends.model_file import load
from .frontends.networkx import from_networkx
from .frontends.saving import save_model
from .frontends.torch.api import from_torch, to_torch, torch_report
from .model.compiling import compile
from .model.graph import Graph
from .model.program import Program
from .nn.activations import elu, leaky_relu, log_softmax, logsumexp, silu, softmax, softplus
from .ops.collective import here, replicate, shard
from .ops.creation import full_like, is_training, ones_like, zeros_like
from .ops.einsum import einsum, outer, tensordot, vecdot
from .ops.elementwise import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert,
    bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor, ceil, clip, copysign, cos,
    cosh, divide, equal, erf, exp, expm1, floor, floor_divide, greater, greater_equal, hypot,
    isfinite, isinf, isnan, less, less_equal, log, log1p, log2, log10, logaddexp, logical_and,
    logical_not, logical_or, logical_xor, maximum, minimum, multiply, negative, nextafter,
    not_equal, positive, pow, reciprocal, relu, remainder, round, rsqrt, sigmoid, sign, signbit,
    sin, sinh, sqrt, square, subtract, tan, tanh, trunc,
)
from .ops.passing import astype, identity, stop_gradient, where
from .ops.gamma import lgamma
from .ops.gelu import gelu
from .ops.grids import broadcast_arrays, meshgrid
from .ops.indexing import scatter, scatter_add, take, take_along_axis
from .ops.linalg import matmul
from .ops.movement import (
    broadcast_to, expand_dims, flatten, matrix_transpose, moveaxis, permute_dims, repeat, reshape,
    squeeze, swapaxes, tile, transpose,
)
from .ops.reduce import (
    all, any, argmax, argmin, count_nonzero, cumulative_sum, max, mean, min, prod, std, sum, var,
    vector_norm,
)
from .ops.running import cumulative_prod, diff
from .ops.scan import scan
from .ops.searching import searchsorted
from .ops.slicing import concat, flip, pad, roll, split, stack, tril, triu, unstack
from .ops.printing import printed
from .ops.sorting import argsort, sort, top_k
from .ops.streaming import streamed
from .ops.core import Value
from .autodiff.forward import jvp
from .autodiff.reverse import grad
from .autodiff.vmap import vmap
from .control.branches import cond
from .control.while_loop import while_loop
from .processes.spawn import spawn
from .runtime.array import Array, array
from .runtime.context import Context
from .runtime.ranks.group import rank, world_size
from .runtime.registry import contexts
from .schedule.plan import Plan
from .training.data.reading import load_data
from .training.train import train
from .views.drawing import draw
from .views.measuring import profile

__version__: str

__all__ = [
    "Array", "Context", "Error", "Graph", "Plan", "Program", "Value", "abs", "acos", "acosh", "add",
    "all", "any", "argmax", "argmin", "argsort", "array", "asin", "asinh", "astype", "atan",
    "atan2", "atanh", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "broadcast_arrays", "broadcast_to", "ceil", "clip",
    "collectives", "compile", "concat", "cond", "contexts", "copysign", "cos", "cosh",
    "count_nonzero", "cumulative_prod", "cumulative_sum", "custom", "diff", "divide", "draw",
    "einsum", "elu", "equal", "erf", "estimators", "exp", "expand_dims", "expm1", "flatten", "flip",
    "floor", "floor_divide", "from_networkx", "from_torch", "full_like", "gelu", "grad", "greater",
    "greater_equal", "here", "hypot", "identity", "is_training", "isfinite", "isinf", "isnan",
    "jvp", "leaky_relu", "less", "less_equal", "lgamma", "load", "load_data", "log", "log10",
    "log1p", "log2", "log_softmax", "logaddexp", "logical_and", "logical_not", "logical_or",
    "logical_xor", "logsumexp", "matmul", "matrix_transpose", "max", "maximum", "mean", "meshgrid",
    "min", "minimum", "moveaxis", "multiply", "negative", "nextafter", "nn", "not_equal",
    "ones_like", "optim", "outer", "pad", "permute_dims", "positive", "pow", "printed", "prod",
    "profile", "random", "rank", "reciprocal", "relu", "remainder", "repeat", "replicate",
    "reshape", "roll", "round", "rsqrt", "save_model", "scan", "scatter", "scatter_add",
    "searchsorted", "shard", "sigmoid", "sign", "signbit", "silu", "sin", "sinh", "softmax",
    "softplus", "sort", "spawn", "split", "sqrt", "square", "squeeze", "stack", "std",
    "stop_gradient", "streamed", "subtract", "sum", "swapaxes", "take", "take_along_axis", "tan",
    "tanh", "tensordot", "tile", "to_torch", "top_k", "torch_report", "train", "transpose", "tril",
    "triu", "trunc", "unstack", "var", "vecdot", "vector_norm", "vmap", "where", "while_loop",
    "world_size", "zeros_like",
]
