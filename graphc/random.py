"""Random numbers, made on the device and fresh on every call of a program."""

from graphc.ops.random import bernoulli, categorical, normal, permutation, randint, uniform

__all__ = ["bernoulli", "categorical", "normal", "permutation", "randint", "uniform"]
