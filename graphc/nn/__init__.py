"""Layers, activations and losses. All are compositions of ops, which fusion makes fast."""

from typing import TYPE_CHECKING

from graphc.nn.activations import elu, leaky_relu, log_softmax, silu, softmax, softplus
from graphc.nn.attention import attention
from graphc.nn.convolutions import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    global_avg_pool,
    global_max_pool,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from graphc.nn.embeddings import embedding, embedding_bag
from graphc.nn.layers import dense, dropout
from graphc.nn.losses import (
    accuracy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    half_squared_distance,
    huber_loss,
    mse_loss,
    one_hot,
)
from graphc.nn.norms import batch_norm, group_norm, layer_norm, rms_norm
from graphc.nn.recurrent import gru, lstm, reservoir, rnn
from graphc.nn.resizing import interpolate
from graphc.nn.sampling import sample
from graphc.ops.elementwise import relu, sigmoid, tanh
from graphc.ops.gelu import gelu
from graphc.spellings import no_attribute

__all__ = [
    "accuracy",
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "dense",
    "dropout",
    "elu",
    "embedding",
    "embedding_bag",
    "gelu",
    "global_avg_pool",
    "global_max_pool",
    "group_norm",
    "gru",
    "half_squared_distance",
    "huber_loss",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "lstm",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mse_loss",
    "one_hot",
    "relu",
    "reservoir",
    "rms_norm",
    "rnn",
    "sample",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]

if not TYPE_CHECKING:  # which would take any attribute for granted

    def __getattr__(name: str) -> object:
        raise no_attribute("module 'graphc.nn'", name, __all__)
