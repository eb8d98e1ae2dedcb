"""Help for testing models and ops of your own."""

from __future__ import annotations

import difflib
import os
from pathlib import Path

from graphc.card import Card
from graphc.files import replacing
from graphc.ir.arguments import typed
from graphc.model.program import Program

__all__ = ["assert_snapshot"]


@typed
def assert_snapshot(
    program: Program,
    path: str | os.PathLike[str],
    /,
    *,
    update: bool = False,
    arch: str = "sm_90a",
    **sizes: int,
) -> None:
    """Assert that a program's plan equals PATH.txt and its CUDA PATH.cu. It needs no GPU.

    With `update`, write those files instead.
    """
    plan = program.plan_for(Card.typical(arch), sizes)
    texts = {".txt": f"{plan}\n", ".cu": "\n".join(code.source for code in plan.codes)}
    for suffix, text in texts.items():
        file = Path(f"{os.fspath(path)}{suffix}")
        if update:
            with replacing(file) as scratch:
                scratch.write_text(text, "utf-8")
        elif not file.exists():
            raise AssertionError(f"there is no {file}: write it with update=True, and review it")
        elif (reviewed := file.read_text("utf-8")) != text:
            lines = (each.splitlines(keepends=True) for each in (reviewed, text))
            changes = "".join(difflib.unified_diff(next(lines), next(lines), str(file), "now"))
            raise AssertionError(f"{changes}\nIf the change is meant, update the snapshot.")
