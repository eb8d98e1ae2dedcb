"""Optimizers, with PyTorch's formulas and defaults. They build updates for `graphc.compile`."""

from graphc.optim.clipping import clip_grad_norm, clip_grad_value
from graphc.optim.ema import ema_weights
from graphc.optim.rules import SGD, Adagrad, Adam, AdamW, Muon, RMSprop
from graphc.optim.schedules import (
    cosine_decay_schedule,
    exponential_decay,
    join_schedules,
    linear_schedule,
    piecewise_constant_schedule,
    warmup_cosine_decay_schedule,
)

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Muon",
    "RMSprop",
    "clip_grad_norm",
    "clip_grad_value",
    "cosine_decay_schedule",
    "ema_weights",
    "exponential_decay",
    "join_schedules",
    "linear_schedule",
    "piecewise_constant_schedule",
    "warmup_cosine_decay_schedule",
]
