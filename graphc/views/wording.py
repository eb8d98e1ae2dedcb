"""A model's names and lines, as the views show them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from graphc.ir.site import Site
from graphc.kernels.persistent import PersistentLayout
from graphc.ops.loop import Loop
from graphc.passes.part import Part

_NUMBER = re.compile(r"([0-9]+)")


def printable(text: str) -> str:
    """No name may break a line, command a terminal, or hold what XML cannot."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def sites_of(part: Part) -> Iterator[Site]:
    """Of a persistent loop, those of its body too."""
    yield from (part.dag[node].site for node in part.group.members)
    if isinstance(part.anchor, Loop) and isinstance(part.anchor.way, PersistentLayout):
        for stage in part.anchor.way.parts:
            yield from sites_of(stage.part)


def short_places(places: Iterable[str]) -> str:
    """Such as 'model.py:8,12'. Nodes of the compiler's, or of an ONNX file, have no line."""
    files: dict[str, dict[str, None]] = {}
    for file, _, line in (place.rpartition(":") for place in places):
        if line.isdecimal():
            files.setdefault(os.path.basename(file), {})[line] = None
    return " ".join(f"{file}:{','.join(lines)}" for file, lines in files.items())


def spanning(copies: Sequence[str]) -> str:
    """One text for several: 'h.[0-11].mlp' if they differ in their numbers alone."""
    pieces = [_NUMBER.split(text) for text in copies]
    if any(each[::2] != pieces[0][::2] for each in pieces):
        return f"{copies[0]} … {copies[-1]}"
    columns = zip(*pieces, strict=True)
    return "".join(x[0] if len(set(x)) == 1 else f"[{x[0]}-{x[-1]}]" for x in columns)


def listed(items: Iterable[str], most: int) -> str:
    distinct = list(dict.fromkeys(items))
    rest = f" +{len(distinct) - most}" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + rest
