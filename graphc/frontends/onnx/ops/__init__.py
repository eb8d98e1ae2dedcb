"""The translations, one family a module. Importing them fills the table."""

from graphc.frontends.onnx.ops import (  # noqa: F401
    arithmetic,
    attention,
    control,
    creation,
    indexing,
    linalg,
    normalization,
    quantization,
    recurrent,
    reductions,
    resampling,
    sequences,
    shapes,
    signals,
    sliding,
)
from graphc.frontends.onnx.table import TRANSLATIONS

__all__ = ["TRANSLATIONS"]
