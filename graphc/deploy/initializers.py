"""Python data as C initializers. No text can end the literal or the comment that it stands in."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

_PLAIN = frozenset(range(32, 127)) - frozenset(b'"\\?')  # a question mark could begin a trigraph


class Symbol(str):
    """A name in C, as opposed to a string."""


class Struct:
    """A value of one of the types in templates/deploy/tables.h."""

    def __init__(self, type_: str, /, **fields: Any) -> None:
        self.type, self.fields = type_, fields


class Address:
    """A pointer to an array, without the count that a list has."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = list(items)


def initializer(value: Any) -> str:
    """Spell a value. A list becomes a `LIST`, and a tuple an array of a fixed length."""
    match value:
        case Struct():
            fields = (f".{key} = {initializer(x)}" for key, x in value.fields.items())
            return f"{{{', '.join(fields)}}}"
        case Address():
            return _array(value.items)
        case list():
            return f"{{{len(value)}, {_array(value)}}}"
        case tuple():
            return f"{{{', '.join(map(initializer, value))}}}"
        case Symbol():
            return value
        case str():
            return string_literal(value)
    return str(int(value))


def string_literal(text: str) -> str:
    encoded = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(x) if x in _PLAIN else f"\\{x:03o}" for x in encoded) + '"'


def identifiers(names: Iterable[str]) -> list[str]:
    """Return distinct upper-case endings of identifiers, as like these names as C allows."""
    found: dict[str, None] = {}
    for number, name in enumerate(names):
        own = re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_")[:48] or str(number)
        while own in found:
            own += f"_{number}"
        found[own] = None
    return list(found)


def _array(items: Sequence[Any]) -> str:
    if not items:
        return "0"
    if not isinstance(items[0], Struct):
        return f"(const int64_t[]){initializer(tuple(items))}"
    rows = ",\n".join(map(initializer, items))
    return f"(const {items[0].type}[]){{\n{rows}}}"
