"""The fastest tiles that autotuning has found, kept beside the compiled kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from graphc.card import Card
from graphc.files import replacing
from graphc.runtime import cache


@dataclass(frozen=True)
class AutotuneCache(Mapping[str, str]):
    """Each GEMM's fastest tile, in a file. One that is damaged names no tile, and is ignored."""

    card: Card

    @property
    def _directory(self) -> Path:
        return cache.directory() / f"tuned-{self.card.arch}-{self.card.multiprocessors}"

    def __getitem__(self, fingerprint: str) -> str:
        try:
            return (self._directory / fingerprint).read_text(errors="replace")
        except OSError:
            raise KeyError(fingerprint) from None

    def __iter__(self) -> Iterator[str]:
        return (path.name for path in self._directory.glob("*"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def remember(self, fingerprint: str, tile: str) -> None:
        with replacing(self._directory / fingerprint) as scratch:
            scratch.write_text(tile)
