"""A folder of images, perhaps with a subfolder for each class. Pillow decodes them."""

from __future__ import annotations

import math
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from graphc.errors import Error
from graphc.ops.core import Value
from graphc.training.data.loaded import declared
from graphc.training.data.names import listed

if TYPE_CHECKING:
    from PIL.Image import Image

_SUFFIXES = ".avif .bmp .gif .jfif .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp".split()
_HELD_OUT = ("test", "val", "valid", "validation")  # in order of preference
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
_IMAGES_AT_ONCE = 1024


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


@dataclass(frozen=True)
class Images:
    folder: Path
    paths: Sequence[Path]  # sorted, and relative to the folder
    passed_over: Sequence[Path]

    @staticmethod
    def in_folder(folder: Path, is_training: bool) -> Images:
        """List a folder's images; if it is split into `train` and `test` or `val`, one split's."""
        parts = {x.name.lower(): x for x in entries(folder) if x.is_dir()}
        if parts and parts.keys() <= {"train", *_HELD_OUT}:
            wanted = ("train",) if is_training else _HELD_OUT
            if not (found := [parts[name] for name in wanted if name in parts]):
                raise Error(f"{folder} has no folder called {' or '.join(map(repr, wanted))}")
            folder = found[0]
        paths = sorted(path.relative_to(folder) for path in _files_below(folder))
        others = [path for path in paths if not is_image(path)]
        return Images(folder, list(filter(is_image, paths)), others)

    def classes(self) -> list[str] | None:
        """Return each image's class, which is its subfolder, or None if there are no subfolders."""
        if len(loose := [x for x in self.paths if len(x.parts) == 1]) == len(self.paths):
            return None
        if loose:
            raise Error(f"{self.folder / loose[0]} has no class: move it into a class's folder")
        return [path.parts[0] for path in self.paths]

    def pixels(self, input_: Value) -> np.ndarray:
        """Decode the images to uint8 in the input's shape, memory-mapped so they may exceed RAM."""
        if self.passed_over:
            warnings.warn(
                f"{self.folder}: passed over {listed(list(map(str, self.passed_over)))}."
                " If they are images, save them as PNG or JPEG",
                stacklevel=1,
            )
        paths = [self.folder / path for path in self.paths]
        form = _ImageFormat.of(input_, paths[0])
        threads = len(os.sched_getaffinity(0))
        try:
            with tempfile.TemporaryFile() as file, ThreadPoolExecutor(threads) as pool:
                for start in range(0, len(paths), _IMAGES_AT_ONCE):
                    file.writelines(pool.map(form.row, paths[start : start + _IMAGES_AT_ONCE]))
                file.flush()
                return np.asarray(np.memmap(file, np.uint8, "r", 0, (len(paths), *form.shape)))
        except OSError as error:
            problem = f"{error.strerror}; TMPDIR names another place"
            raise Error(f"cannot keep the decoded images of {self.folder}: {problem}") from None


def entries(folder: Path) -> list[Path]:
    try:
        paths = list(folder.iterdir())
    except OSError as error:
        raise Error(f"cannot read {folder}: {error.strerror}") from None
    return [x for x in paths if not x.name.startswith(".") and x.name.lower() not in _CLUTTER]


def _files_below(root: Path) -> Iterator[Path]:
    """Yield all files under `root`. Links are followed, but not to a folder that they lie in."""
    pending = [(root, {root.resolve()})]
    while pending:
        folder, above = pending.pop()
        for path in entries(folder):
            if not path.is_dir():
                yield path
            elif (real := path.resolve()) not in above:
                pending.append((path, above | {real}))


class _ImageFormat(NamedTuple):
    """The size, channels and axis order in which an input takes an image."""

    height: int
    width: int
    channels: int
    has_channels_first: bool = False
    resizes: bool = True

    @staticmethod
    def of(input_: Value, first: Path) -> _ImageFormat:
        """Infer the format from an input's shape. Named sizes are those of the `first` image."""
        image = _decoded(first)
        own = _ImageFormat(image.height, image.width, 1 if image.mode in ("1", "L", "LA") else 3)
        match [size if isinstance(size, int) else None for size in input_.shape[1:]]:
            case [int(count)] if count == math.prod(own.shape):
                return own
            case [int(count)]:
                for channels in (1, 3):
                    if (side := math.isqrt(count // channels)) ** 2 * channels == count > 1:
                        return _ImageFormat(side, side, channels)
            case [height, width]:
                return own._sized(height, width, 1, False)
            case [before, middle, after]:
                for channels in (3, 1, 4):
                    if before == channels:
                        return own._sized(middle, after, channels, True)
                    if after == channels:
                        return own._sized(before, middle, channels, False)
        raise Error(
            f"{declared(input_)} cannot take images: a row must be (height, width), with 1, 3 or 4"
            " channels before or after them, or a flattened square"
        )

    def _sized(
        self, height: int | None, width: int | None, channels: int, first: bool
    ) -> _ImageFormat:
        is_fixed = height is not None and width is not None
        return _ImageFormat(height or self.height, width or self.width, channels, first, is_fixed)

    @property
    def shape(self) -> tuple[int, int, int]:
        plane = self.height, self.width
        return (self.channels, *plane) if self.has_channels_first else (*plane, self.channels)

    def row(self, path: Path) -> bytes:
        from PIL.Image import Resampling

        image = _decoded(path, _MODES[self.channels])
        if not self.resizes and image.size != (self.width, self.height):
            raise Error(
                f"{path} is {image.width} x {image.height}, and not {self.width} x {self.height}:"
                " to have images resized, give the input a fixed height and width"
            )
        resized = image.resize((self.width, self.height), Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(resized))
        return (np.moveaxis(pixels, 2, 0) if self.has_channels_first else pixels).tobytes()


def _decoded(path: Path, mode: str | None = None) -> Image:
    """Decode an image upright, with 8 bits to a channel."""
    from PIL import Image, ImageOps, UnidentifiedImageError  # slow to import

    known = Image.registered_extensions()
    formats = list({known[suffix] for suffix in _SUFFIXES if suffix in known})
    try:
        with Image.open(path, formats=formats) as file:
            image = ImageOps.exif_transpose(file)
            # Pillow's own conversion would clip these at 255.
            if image.mode.startswith("I;16") or (image.mode, file.format) == ("I", "PPM"):
                image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise ValueError("its pixels have 32 bits, and no known range: save it as .npy")
            elif "transparency" in image.info and mode is not None:
                image = image.convert("RGBA")
            return image.convert(mode) if mode else image
    except UnidentifiedImageError:
        raise Error(f"cannot read {path}: it is not an image, in spite of its name") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
