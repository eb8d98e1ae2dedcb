"""Where the user wrote a node. Every pass hands this on, for errors and kernel names."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import FrameType

from graphc.errors import Error
from graphc.ir.types import TensorType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_COMMAND_LINE = os.path.join(_PACKAGE, "cli", "main.py")


@dataclass(eq=False)
class Site:
    """One call by the user. All the nodes that it makes share the site, and so its name."""

    operation: str
    place: str
    name: str | None = None
    context: str | int | None = None  # the pin: a name of the model's, and once bound, a number
    _moved: dict[str | int | None, Site] = field(default_factory=dict, init=False, repr=False)

    def on(self, context: str | int | None) -> Site:
        """Return this site, pinned elsewhere."""
        if context != self.context and context not in self._moved:
            self._moved[context] = replace(self, context=context)
        return self._moved.get(context, self)

    @property
    def label(self) -> str:
        return self.name or self.operation

    def error(self, problem: object, operands: Sequence[tuple[str, TensorType]] = ()) -> Error:
        """Return `problem`, as an error that says where it happened and on what."""
        width = max((len(label) for label, _ in operands), default=0)
        lines = [f"  {label:{width}}  {type_}" for label, type_ in operands]
        return Error("\n".join([f"{self}: {problem}", *lines]))

    def __str__(self) -> str:
        node = f"node {self.name!r} ({self.operation})" if self.name else self.operation
        return f"{self.place}: {node}"


def user_line() -> str:
    """Return the file and line of the nearest caller outside graphc."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        if frame.f_code.co_filename == _COMMAND_LINE:
            return "the command line"
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str) -> None:
    """Warn at the nearest caller outside graphc, for whose line Python shows a message once."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
