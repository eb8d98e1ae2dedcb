"""The optimizers: SGD, Adagrad, RMSprop, Adam, AdamW and Muon."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from graphc.errors import Error, unknown
from graphc.ir.types import as_count
from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.elementwise import expm1, maximum, rsqrt, sqrt, square
from graphc.ops.passing import where
from graphc.optim.optimizer import Optimizer, Rate
from graphc.optim.settings import checked_number
from graphc.optim.slots import Slots


@dataclass(eq=False)
class SGD(Optimizer):
    """Stochastic gradient descent, with momentum if asked.

    >>> loss = graphc.Graph().param("w", np.float32(4)) ** 2
    >>> step = graphc.compile(loss, updates=graphc.optim.SGD(0.25).minimize(loss), on="cpu")
    >>> [float(step()) for _ in range(3)]  # each loss is from before its update
    [16.0, 4.0, 1.0]
    """

    momentum: float = 0
    dampening: float = 0
    weight_decay: float = 0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("momentum", "dampening", "weight_decay")
        if self.nesterov and (not self.momentum or self.dampening):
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


@dataclass(eq=False)
class Adagrad(Optimizer):
    """The Adagrad optimizer (Duchi, Hazan and Singer, 2011). It is used as `SGD` is."""

    lr: Rate = 1e-2
    lr_decay: float = 0
    weight_decay: float = 0
    initial_accumulator_value: float = 0
    eps: float = 1e-10

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("lr_decay", "weight_decay", "initial_accumulator_value", "eps")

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


@dataclass(eq=False)
class RMSprop(Optimizer):
    """The RMSprop optimizer (Tieleman and Hinton, 2012). It is used as `SGD` is."""

    lr: Rate = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0
    momentum: float = 0
    centered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("eps", "weight_decay", "momentum")
        self._check("alpha", below=1)

    def step(self, param: Value, gradient: Value, lr: Any, slots: Slots) -> Any:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * param
        kept, share = self.alpha, 1 - self.alpha
        power = slots.update("power", kept * slots["power"] + share * square(gradient))
        if self.centered:
            mean = slots.update("mean", kept * slots["mean"] + share * gradient)
            power = maximum(power - square(mean), 0)  # a steady gradient may round it below zero
        change = gradient / (sqrt(power) + self.eps)
        if self.momentum:
            change = slots.update("momentum", self.momentum * slots["momentum"] + change)
        return param - lr * change


@dataclass(eq=False)
class Adam(Optimizer):
    """The Adam optimizer (Kingma and Ba, 2015). Weight decay is added to the gradient.

    >>> loss = graphc.Graph().param("w", np.float32(4)) ** 2
    >>> step = graphc.compile(loss, updates=graphc.optim.Adam(lr=1).minimize(loss), on="cpu")
    >>> [round(float(step()), 2) for _ in range(2)]
    [16.0, 9.0]
    """

    betas: Sequence[float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    amsgrad: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, list | tuple) or len(self.betas) != 2:
            raise Error(f"betas must be two numbers, not {self.betas!r}")
        self.betas = tuple(checked_number("each of betas", beta, below=1) for beta in self.betas)
        self._check("eps", "weight_decay")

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


@dataclass(eq=False)
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019). It is used as `Adam` is."""

    weight_decay: float = 1e-2

    def step(self, param: Value, gradient: Value, lr: Any, slots: Slots) -> Any:
        return param * (1 - lr * self.weight_decay) - self._change(gradient, lr, slots)


# What Muon multiplies the rate by, for a matrix's rows and columns.
_LR_ADJUSTMENTS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / max(columns, 1))),
    "transposed": lambda rows, columns: math.sqrt(max(1, columns / max(rows, 1))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


@dataclass(eq=False)
class Muon(Optimizer):
    """The Muon optimizer (Jordan and others, 2024): orthogonalized momentum, for matrices alone.

    `adjust_lr_fn="original"` takes the rows for the outputs, as in PyTorch's layers.
    "transposed" takes the columns, as in `nn.dense`.
    """

    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("weight_decay", "momentum", "eps")
        given = self.ns_coefficients
        if (
            not isinstance(given, list | tuple)
            or [isinstance(x, Real) for x in given] != [True] * 3
        ):
            raise Error(f"ns_coefficients must be three numbers, not {given!r}")
        if as_count(self.ns_steps, "ns_steps", least=0) >= 100:
            raise Error(f"ns_steps must be below 100, not {self.ns_steps}")
        if self.adjust_lr_fn not in (None, *_LR_ADJUSTMENTS):
            raise unknown("adjust_lr_fn", self.adjust_lr_fn, _LR_ADJUSTMENTS)
        if self.lazy:
            raise Error("Muon mixes all the rows of a matrix, so it cannot be lazy")

    def step(self, param: Value, gradient: Value, lr: Any, slots: Slots) -> Any:
        if param.ndim != 2:
            raise Error("Muon takes only matrices: give the rest another optimizer in param_groups")
        fresh = (1 - self.momentum) * gradient
        mean = slots.update("mean", self.momentum * slots["mean"] + fresh)
        direction = self._orthogonalized(self.momentum * mean + fresh if self.nesterov else mean)
        scale = _LR_ADJUSTMENTS[self.adjust_lr_fn or "original"](*param.type.extents)
        return param * (1 - lr * self.weight_decay) - lr * scale * direction

    def _orthogonalized(self, x: Value) -> Value:
        """Bring the singular values near 1, by Newton-Schulz iteration on the shorter side."""
        rows, columns = x.type.extents
        if rows > columns:
            return self._orthogonalized(x.T).T
        a, b, c = self.ns_coefficients
        x = x / maximum(sqrt(reduce.sum(square(x))), self.eps)
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        return x


BY_NAME: dict[str, type[Optimizer]] = {
    rule.__name__.lower(): rule for rule in (SGD, Adagrad, RMSprop, Adam, AdamW, Muon)
}
