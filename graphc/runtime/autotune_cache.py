"""The fastest tiles that autotuning has found, kept beside the compiled kernels."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from graphc.card import Card
from graphc.files import replacing
from graphc.runtime import cache


@dataclass(frozen=True)
class AutotuneCache:
    """Each GEMM's fastest tile, in a file. One that is damaged names no tile, and is ignored."""

    card: Card

    @property
    def _directory(self) -> Path:
        return cache.directory() / f"tuned-{self.card.arch}-{self.card.multiprocessors}"

    def snapshot(self) -> dict[str, str]:
        """Return the tile for each fingerprint, as of now. Other processes may be tuning."""
        tiles = {}
        for path in sorted(self._directory.glob("[!.]*")):
            with suppress(OSError):
                tiles[path.name] = path.read_text(errors="replace")
        return tiles

    def remember(self, fingerprint: str, tile: str) -> None:
        with replacing(self._directory / fingerprint) as scratch:
            scratch.write_text(tile)
