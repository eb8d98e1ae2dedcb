"""The building blocks of the command line's subcommands.

A command is a function with `@command`, which takes its options as keywords and returns a
`CommandResult`. `main.COMMANDS` lists it.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Option = Callable[[argparse.ArgumentParser], object]


@dataclass(frozen=True)
class CommandResult:
    text: str
    data: dict[str, Any]  # for --json


@dataclass(frozen=True)
class Command:
    function: Callable[..., CommandResult | None]
    options: Sequence[Option]

    def add_to(self, subparsers: Any) -> None:
        job = self.function.__doc__
        parser = subparsers.add_parser(self.function.__name__, help=job, description=job)
        parser.set_defaults(function=self.function)
        for add in self.options:
            add(parser)
        parser.add_argument("--json", action="store_true", help="print the result as JSON")


def command(*options: Option) -> Callable[[Callable[..., CommandResult | None]], Command]:
    return lambda function: Command(function, options)


def option(name: str, metavar: str | None = None, help: str | None = None, **more: Any) -> Option:
    """Declare an argument of a command. Without a `metavar` or `choices` it is a switch."""
    is_switch = metavar is None and "choices" not in more
    more |= {"action": "store_true"} if is_switch else {"metavar": metavar}
    return lambda parser: parser.add_argument(name, help=help, **more)


def repeatable(name: str, metavar: str, help: str, **more: Any) -> Option:
    return option(name, metavar, help, action="append", default=[], **more)
