"""The optimizers: SGD, Adagrad, Adam and AdamW."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from graphc.errors import Error
from graphc.ops.core import Value
from graphc.ops.elementwise import expm1, maximum, rsqrt, sqrt, square
from graphc.ops.passing import where
from graphc.optim.optimizer import Optimizer, Slots, checked_number


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum if asked.

    >>> loss = graphc.Graph().param("w", np.float32(4)) ** 2
    >>> step = graphc.compile(loss, updates=graphc.optim.SGD(0.25).minimize(loss), on="cpu")
    >>> [float(step()) for _ in range(3)]  # each loss is from before its update
    [16.0, 4.0, 1.0]
    """

    def __init__(
        self,
        lr: float | Value = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        max_grad_norm: float | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(lr, max_grad_norm, lazy)
        self.momentum = checked_number("momentum", momentum)
        self.dampening = checked_number("dampening", dampening)
        self.weight_decay = checked_number("weight_decay", weight_decay)
        self.nesterov = nesterov
        if nesterov and (not momentum or dampening):
            raise Error("nesterov needs momentum, and no dampening")

    @property
    def rests_at_zero(self) -> bool:
        return not (self.momentum or self.weight_decay)

    def step(self, param: Value, gradient: Value, lr: Any, slots: Slots) -> Any:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * param
        if not self.momentum:
            return param - lr * gradient
        pushed = gradient
        if self.dampening:
            pushed = where(slots.step() == 1, gradient, (1 - self.dampening) * gradient)
        velocity = slots.update("momentum", self.momentum * slots["momentum"] + pushed)
        return param - lr * (gradient + self.momentum * velocity if self.nesterov else velocity)


class Adagrad(Optimizer):
    """The Adagrad optimizer (Duchi, Hazan and Singer, 2011). It is used as `SGD` is."""

    def __init__(
        self,
        lr: float | Value = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        max_grad_norm: float | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(lr, max_grad_norm, lazy)
        self.lr_decay = checked_number("lr_decay", lr_decay)
        self.weight_decay = checked_number("weight_decay", weight_decay)
        self.initial_accumulator_value = checked_number(
            "initial_accumulator_value", initial_accumulator_value
        )
        self.eps = checked_number("eps", eps)

    @property
    def rests_at_zero(self) -> bool:
        return not self.weight_decay and bool(self.eps or self.initial_accumulator_value)

    def step(self, param: Value, gradient: Value, lr: Any, slots: Slots) -> Any:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * param
        if self.lr_decay:
            lr = lr / (1 + (slots.step() - 1).astype(param.dtype) * self.lr_decay)
        squares = slots.update("squares", slots["squares"] + square(gradient))
        return param - lr * gradient / (sqrt(squares + self.initial_accumulator_value) + self.eps)


class Adam(Optimizer):
    """The Adam optimizer (Kingma and Ba, 2015). Weight decay is added to the gradient.

    >>> loss = graphc.Graph().param("w", np.float32(4)) ** 2
    >>> step = graphc.compile(loss, updates=graphc.optim.Adam(lr=1).minimize(loss), on="cpu")
    >>> [round(float(step()), 2) for _ in range(2)]
    [16.0, 9.0]
    """

    def __init__(
        self,
        lr: float | Value = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        max_grad_norm: float | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(lr, max_grad_norm, lazy)
        if not isinstance(betas, list | tuple) or len(betas) != 2:
            raise Error(f"betas must be two numbers, not {betas!r}")
        self.betas = tuple(checked_number("each of betas", beta, below=1) for beta in betas)
        self.eps = checked_number("eps", eps)
        self.weight_decay = checked_number("weight_decay", weight_decay)
        self.amsgrad = amsgrad

    def step(self, param: Value, gradient: Value, lr: Any, slots: Slots) -> Any:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * param
        return param - self._change(gradient, lr, slots)

    def _change(self, gradient: Value, lr: Any, slots: Slots) -> Any:
        first, second = self.betas
        mean = slots.update("mean", first * slots["mean"] + (1 - first) * gradient)
        power = slots.update("power", second * slots["power"] + (1 - second) * square(gradient))
        if self.amsgrad:
            power = slots.update("peak_power", maximum(slots["peak_power"], power))
        count = slots.step().astype(gradient.dtype)
        # 1 - beta ** count, without the cancellation.
        debias = [-expm1(count * (math.log(beta) if beta else -math.inf)) for beta in self.betas]
        return lr / debias[0] * mean / (sqrt(power) * rsqrt(debias[1]) + self.eps)


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019). It is used as `Adam` is."""

    def __init__(
        self,
        lr: float | Value = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        max_grad_norm: float | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(
            lr, betas, eps, weight_decay, amsgrad, max_grad_norm=max_grad_norm, lazy=lazy
        )

    def step(self, param: Value, gradient: Value, lr: Any, slots: Slots) -> Any:
        return param * (1 - lr * self.weight_decay) - self._change(gradient, lr, slots)


BY_NAME: dict[str, type[Optimizer]] = {"sgd": SGD, "adagrad": Adagrad, "adam": Adam, "adamw": AdamW}
