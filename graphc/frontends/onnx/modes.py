"""Warnings of layers that an exporter has fixed in training mode or in evaluation mode."""

from __future__ import annotations

import re

from onnx import NodeProto

from graphc.ops.cautions import Caution

_AS_TRAINING = "export the model in training mode, without constant folding"
FROZEN_NORM = Caution(
    True,
    "this batch norm is frozen: training normalizes by the stored statistics, and never updates"
    f" them. That suits fine-tuning at a low rate; to use each batch's statistics, {_AS_TRAINING}",
)
FOLDED_NORM = Caution(
    True,
    "the exporter has folded a batch norm into these weights, so training normalizes nothing and"
    f" may diverge. Use a low learning rate, or {_AS_TRAINING}",
)
BATCH_STATISTICS = Caution(
    False,
    "this batch norm is fixed in training mode, so each result depends on the rest of its batch."
    " To evaluate, export the model in evaluation mode",
)
FIXED_DROPOUT = Caution(
    False,
    "this dropout is fixed on, so the results are random. To evaluate, export the model in"
    " evaluation mode; if that is meant, compile with training=True",
)

# What PyTorch's older exporter, ONNX Runtime and tf2onnx call the bias that a folded norm leaves.
_FOLDED_BIAS = re.compile(r"^onnx::Conv_\d+$|^ConvBnFusion_|_fused_bn")


def has_folded_norm(node: NodeProto) -> bool:
    """Whether names, or the notes of PyTorch's newer exporter, show a batch norm folded in."""
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm"):
        return False
    is_noted = any("FuseBatchNorm" in str(note.value) for note in node.metadata_props)
    return is_noted or any(_FOLDED_BIAS.search(str(bias)) for bias in node.input[2:])
