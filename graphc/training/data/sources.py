"""Resolving the files, folders and mappings that a user gives as data to arrays and tables."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import Error
from graphc.files import as_path
from graphc.ir import dtypes
from graphc.ops.core import Value
from graphc.training.data import formats
from graphc.training.data.images import Images, entries, is_image
from graphc.training.data.loaded import declared, shape_for
from graphc.training.data.names import listed, namesakes

_WORDS = {True: "train", False: "test|t10k"}  # in the names of a folder's files
_IDX_IMAGES = re.compile(r"images(.)idx3")
_UNNAMED = re.compile(r"arr_\d+")  # as np.savez calls them


class Item(NamedTuple):
    source: str
    content: Any


@dataclass
class Sources:
    """The arrays, tables and folders for the `needed` inputs, which archives may hold by alias."""

    inputs: Mapping[str, Value]
    needed: Sequence[str]
    aliases: Mapping[str, Sequence[str]]
    is_training: bool
    arrays: dict[str, Item] = field(default_factory=dict)
    tables: list[tuple[str | None, Item]] = field(default_factory=list)  # perhaps for one input
    folders: list[tuple[str | None, Images]] = field(default_factory=list)  # likewise
    _unnamed: list[Item] = field(default_factory=list)
    _inventory: list[str] = field(default_factory=list)

    def gather(self, data: Any) -> None:
        """Collect `data`: a file or folder, a mapping from inputs to arrays or files, or a list."""
        self._add(data)
        is_one_file = isinstance(data, str | os.PathLike)
        if is_one_file and len(self.needed) > 1 and _IDX_IMAGES.search(name := Path(data).name):
            # MNIST and its kin keep the labels beside the images.
            labels = Path(data).with_name(_IDX_IMAGES.sub(r"labels\1idx1", name))
            self._add([labels] if labels.is_file() else [])
        self._deal_by_shape()

    def missing(self, name: str) -> Error:
        return Error("; ".join([f"{declared(self.inputs[name])} is missing", *self._inventory]))

    def inputs_for_images(
        self, only: str | None, given: Collection[str]
    ) -> tuple[str | None, str | None]:
        """Choose the input for a folder's pixels and that for its classes; None if not needed."""

        def row_size(name: str) -> float:
            sizes = self.inputs[name].shape[1:]
            return math.prod(size if isinstance(size, int) else math.inf for size in sizes)

        claimed = {name for name, _ in (*self.tables, *self.folders)} - {only}
        lacking = [name for name in self.needed if name not in given and name not in claimed]
        if only is not None and only not in self.needed:
            return None, None
        if only in given or not lacking:
            raise Error("the other data leaves no input for the images: put them all in one folder")
        if row_size(image := only or max(lacking, key=row_size)) == 1:
            return None, image
        labels = [name for name in lacking if name != image]
        if len(labels) > 1:
            labels = [name for name in labels if self.inputs[name].dtype in dtypes.INTEGERS]
        return image, labels[0] if len(labels) == 1 else None

    def _add(self, data: Any, name: str | None = None) -> None:
        if isinstance(data, str | os.PathLike):
            path = as_path(data, "data is read from a path")
            (self._add_folder if os.path.isdir(path) else self._add_file)(path, name)
        elif name is not None:
            self._give(name, Item(f"the data's {name!r}", data))
        elif isinstance(data, Mapping):
            for each in (each for each in self.needed if each in data):
                self._add(data[each], each)
        elif isinstance(data, list | tuple):
            for each in data:
                self._add(each)
        else:
            raise Error(f"data must be a file or a mapping of arrays, not {type(data).__name__}")

    def _add_folder(self, folder: Path, name: str | None) -> None:
        if paths := _data_files(folder, self.is_training):
            for path in paths:
                self._add_file(path, name)
        elif (images := Images.in_folder(folder, self.is_training)).paths:
            self.folders.append((name, images))
            self._inventory.append(f"{images.folder} gives images, and subfolders their classes")
        else:
            words = " or ".join(map(repr, _WORDS[self.is_training].split("|")))
            problem = f"no file in it has {words} in its name, or is an image"
            raise Error(f"{folder} is a folder, and {problem}")

    def _add_file(self, path: Path, name: str | None) -> None:
        if is_image(path) and os.path.isfile(path):
            self.folders.append((name, Images(path.parent, [Path(path.name)], ())))
            return
        with formats.opened(path) as content:
            if isinstance(content, formats.TableFile):
                self.tables.append((name, Item(str(path), content)))
            elif not isinstance(content, np.ndarray):
                self._add_archive(path, content, name)
            elif name or path.name.partition(".")[0] in self.inputs:
                self._give(name or path.name.partition(".")[0], Item(str(path), content))
            else:
                self._unnamed.append(Item(str(path), content))
                self._inventory.append(f"{path} holds one array, of shape {content.shape}")

    def _add_archive(self, path: Path, archive: Mapping[str, Any], only: str | None) -> None:
        def item(key: str) -> Item:
            return Item(f"{path}: array {key!r}", archive[key])

        self._inventory.append(f"{path} has {listed(list(archive))}")
        if only is None and all(map(_UNNAMED.fullmatch, archive)):
            self._unnamed += map(item, archive)
        for name in [only] if only else self.needed:
            alias = self.aliases.get(name, [])
            keys = namesakes(alias[0], archive) if len(alias) == 1 else []
            if len(keys := keys or namesakes(name, archive) or list(archive if only else [])) == 1:
                self._give(name, item(keys[0]))

    def _give(self, name: str, item: Item) -> None:
        if name in self.needed and self.arrays.setdefault(name, item) is not item:
            raise Error(f"both {self.arrays[name].source} and {item.source} give input {name!r}")

    def _deal_by_shape(self) -> None:
        lacking = [name for name in self.needed if name not in self.arrays]
        if len(lacking) == len(self._unnamed) == 1:
            self.arrays[lacking[0]] = self._unnamed[0]
            return
        for name in lacking:
            wanted = self.inputs[name].shape
            fitting = [x for x in self._unnamed if shape_for(x.content.shape, wanted)]
            is_taken = any(x is other for x in fitting for other in self.arrays.values())
            if len(fitting) > 1 or is_taken:
                raise Error(
                    f"shapes do not tell which input {fitting[0].source} is for: name each file's,"
                    f" as in --data {name}=FILE"
                )
            self.arrays |= {name: fitting[0]} if fitting else {}


def _data_files(folder: Path, is_training: bool) -> list[Path]:
    paths = sorted(entries(folder), reverse=True)
    # Of a file that is there both packed and unpacked, the second is kept.
    paths = [x for x in paths if not is_image(x) and x.is_file()]
    files = {formats.PACKED.sub("", x.name): x for x in paths}
    names = [name for name in files if re.search(_WORDS[is_training], name, re.IGNORECASE)]
    if not any(re.search("|".join(_WORDS.values()), name, re.IGNORECASE) for name in files):
        names = [name for name in files if name.endswith(".npy")]
    return [files[name] for name in sorted(names)]
