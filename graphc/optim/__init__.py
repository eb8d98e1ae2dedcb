"""Optimizers, with PyTorch's formulas and defaults. They build updates for `graphc.compile`."""

from graphc.optim.clipping import clip_grad_norm, clip_grad_value
from graphc.optim.rules import SGD, Adagrad, Adam, AdamW

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "clip_grad_norm", "clip_grad_value"]
