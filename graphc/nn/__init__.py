"""Layers, activations and losses. All are compositions of ops, which fusion makes fast."""

from graphc.nn.activations import elu, gelu, leaky_relu, log_softmax, silu, softmax, softplus
from graphc.nn.embeddings import embedding, embedding_bag
from graphc.nn.layers import dense, dropout, layer_norm
from graphc.nn.losses import (
    accuracy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    half_squared_distance,
    mse_loss,
    one_hot,
)
from graphc.nn.recurrent import gru, lstm, reservoir, rnn
from graphc.ops.elementwise import relu, sigmoid, tanh

__all__ = [
    "accuracy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "dense",
    "dropout",
    "elu",
    "embedding",
    "embedding_bag",
    "gelu",
    "gru",
    "half_squared_distance",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "lstm",
    "mse_loss",
    "one_hot",
    "relu",
    "reservoir",
    "rnn",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
