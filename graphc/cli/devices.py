"""`graphc devices`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graphc.cli.command import Result, command
from graphc.errors import Error, byte_count
from graphc.runtime import toolchain
from graphc.runtime.cuda import driver, gpu


@command()
def devices() -> Result:
    """List what this machine offers, and what is missing to use its GPU."""
    rows = [_row("cpu", True, f"NumPy {np.__version__}"), _emulator(), *_gpus()]
    lines = [
        f"{row['name']:9} {'ready' if row['usable'] else 'unusable':9} {row['detail']}"
        for row in rows
    ]
    return Result("\n".join(lines), {"devices": rows})


def _row(name: str, usable: bool, detail: object) -> dict[str, Any]:
    return {"name": name, "usable": usable, "detail": str(detail)}


def _emulator() -> dict[str, Any]:
    try:
        return _row("emulator", True, toolchain.version(toolchain.host_compiler()).splitlines()[0])
    except Error as error:
        return _row("emulator", False, error)


def _gpus() -> Iterator[dict[str, Any]]:
    if missing := driver.missing_requirements():
        yield _row("cuda", False, "; ".join(missing))
        return
    for each in map(gpu.numbered, range(gpu.count())):
        name, card = f"cuda:{each.ordinal}", each.card
        try:
            holder = each.lock.holder()
            each.check_supported()
        except Error as error:
            yield _row(name, False, error)
            continue
        size = f"{card.multiprocessors} multiprocessors, {byte_count(each.total_bytes)}"
        lock = f"locked by {holder}" if holder else "not locked"
        detail = f"{each.model}, {card.arch}, {size}, {lock}"
        yield _row(name, True, detail) | {"uuid": each.uuid, "locked_by": holder}
