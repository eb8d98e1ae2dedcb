"""Random numbers, made on the device and fresh on every call of a program."""

from graphc.ops.random import bernoulli, categorical, normal, randint, uniform

__all__ = ["bernoulli", "categorical", "normal", "randint", "uniform"]
