"""The log of a training run: a line of JSON for each epoch."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

from graphc.errors import Error
from graphc.files import check_replaceable, replacing

Record: TypeAlias = dict[str, Any]


class Log:
    """A run's metrics, written to a file if there is a path, and kept in memory for the plot."""

    def __init__(self, path: str | os.PathLike[str] | None, losses: Sequence[float]) -> None:
        """Begin after a checkpoint's epochs, whose `losses` are given. Later lines are dropped."""
        self._path = path
        kept = read_log(path) if losses and path is not None and os.path.isfile(path) else []
        by_epoch = {record["epoch"]: record for record in kept}
        self.records = [
            by_epoch.get(epoch, {"epoch": epoch, "loss": loss})
            for epoch, loss in enumerate(losses, 1)
        ]
        self._is_begun = False
        if path is not None:
            check_replaceable(path)

    def add(self, record: Record) -> None:
        self.records.append(record)
        if self._path is None:
            return
        if not self._is_begun:  # an earlier run's log stays until there is something to say
            with replacing(self._path) as scratch:
                scratch.write_text("".join(map(_line, self.records)))
            self._is_begun = True
            return
        try:
            with open(self._path, "a") as file:
                file.write(_line(record))
        except OSError as error:
            raise Error(f"cannot write {self._path}: {error.strerror}") from None


def read_log(path: str | os.PathLike[str]) -> list[Record]:
    try:
        with open(path, "rb") as file:
            lines = list(file)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    records = []
    for number, line in enumerate(lines, 1):
        try:
            records += [_checked(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            if line.endswith(b"\n") or not records:  # else a crash has cut the last one short
                raise Error(f"{path}:{number}: this is not a line of a training log") from None
    return records


def as_json(data: Any) -> str:
    """Serialise `data` as strict JSON: arrays become lists, and NaN and infinities null."""

    def plain(data: Any) -> Any:
        if isinstance(data, dict):
            return {key: plain(item) for key, item in data.items()}
        data = data.tolist() if hasattr(data, "tolist") else data
        if isinstance(data, list):
            return [plain(item) for item in data]
        return None if isinstance(data, float) and not math.isfinite(data) else data

    return json.dumps(plain(data))


def _line(record: Record) -> str:
    return f"{as_json(record)}\n"


def _checked(record: Any) -> Record:
    values = [record["loss"], *record.get("curve", []), *record.get("holdout", {}).values()]
    if not isinstance(record["epoch"], int) or not all(
        isinstance(value, int | float | None) for value in values
    ):
        raise TypeError
    return dict(record)
