"""A model's names and lines, as the views show them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from graphc.fusion.fusion import Fusion
from graphc.ir.site import Site
from graphc.loops.op import Loop
from graphc.loops.persistent import PersistentConfig
from graphc.loops.row_loop import RowLoopConfig

_NUMBER = re.compile(r"([0-9]+)")


def printable(text: str) -> str:
    """Escape what in a name could break a line, command a terminal, or be illegal in XML."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def sites_of(fusion: Fusion) -> Iterator[Site]:
    """Yield the source sites of a fusion's nodes, and of a loop's body that it holds."""
    yield from (fusion.dag[node].site for node in fusion.group.members)
    if isinstance(fusion.anchor, Loop) and isinstance(fusion.anchor.strategy, PersistentConfig):
        for stage in fusion.anchor.strategy.fusions:
            yield from sites_of(stage.fusion)
    if isinstance(fusion.anchor, Loop) and isinstance(fusion.anchor.strategy, RowLoopConfig):
        yield from sites_of(fusion.anchor.strategy.fusion)


def short_places(places: Iterable[str]) -> str:
    """Abbreviate places, as in 'model.py:8,12'. The compiler's nodes and ONNX's have no line."""
    files: dict[str, dict[str, None]] = {}
    for file, _, line in (place.rpartition(":") for place in places):
        if line.isdecimal():
            files.setdefault(os.path.basename(file), {})[line] = None
    return " ".join(f"{file}:{','.join(lines)}" for file, lines in files.items())


def spanning(copies: Sequence[str]) -> str:
    """Summarise the names of copies: 'h.[0-11].mlp' if they differ in their numbers alone."""
    pieces = [_NUMBER.split(text) for text in copies]
    if any(each[::2] != pieces[0][::2] for each in pieces):
        return f"{copies[0]} … {copies[-1]}"
    columns = zip(*pieces, strict=True)
    return "".join(x[0] if len(set(x)) == 1 else f"[{x[0]}-{x[-1]}]" for x in columns)


def listed(items: Iterable[str], most: int) -> str:
    distinct = list(dict.fromkeys(items))
    rest = f" +{len(distinct) - most}" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + rest
