"""Random numbers, made on the device and fresh on every call of a program."""

from graphc.ops.random import bernoulli, normal, uniform

__all__ = ["bernoulli", "normal", "uniform"]
