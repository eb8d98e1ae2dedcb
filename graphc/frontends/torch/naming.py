"""Names for an exported module's inputs, sizes and results."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree


class ForwardArgument(NamedTuple):
    """A leaf of `forward`'s arguments."""

    name: str
    size_names: Mapping[int, str]  # those of its dynamic axes that the user has named


def arguments_of(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> Iterator[ForwardArgument]:
    """Yield the leaves in the order in which export flattens them."""
    bound = inspect.signature(module.forward).bind(*args, **kwargs)
    roots: list[tuple[str, Any, Any]] = []  # each with its path in `dynamic_shapes`
    for name, given in bound.arguments.items():
        if bound.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            roots += [(f"{name}_{n}", x, (name, n)) for n, x in enumerate(given)]
        elif len(roots) < len(args):
            roots.append((name, given, (name,)))
    roots += [(name, given, (name,)) for name, given in kwargs.items()]
    if isinstance(dynamic_shapes, list | tuple):
        keywords = [name for name in bound.signature.parameters if name in kwargs]
        order = dict.fromkeys([*(path[0] for *_, path in roots[: len(args)]), *keywords, *kwargs])
        dynamic_shapes = dict(zip(order, dynamic_shapes, strict=False))
    for root, given, start in roots:
        for path, _ in pytree.tree_flatten_with_path(given)[0]:
            keys = list(map(_key, path))
            yield ForwardArgument(
                "_".join(map(str, [root, *keys])), _size_names(dynamic_shapes, [*start, *keys])
            )


def result_names(structure: pytree.TreeSpec) -> list[str]:
    """Name results by their keys, or else `output`, or `output_0` and so on."""
    results = pytree.tree_unflatten([torch.empty(0)] * structure.num_leaves, structure)
    paths = [list(map(_key, path)) for path, _ in pytree.tree_flatten_with_path(results)[0]]
    is_keyed = all(keys and isinstance(keys[0], str) for keys in paths)
    return ["_".join(map(str, keys if is_keyed else ["output", *keys])) for keys in paths]


def _key(entry: Any) -> Any:
    return getattr(entry, dataclasses.fields(entry)[0].name)  # an index, a key or an attribute


def _size_names(specification: Any, keys: Sequence[Any]) -> dict[int, str]:
    for key in keys:
        if isinstance(specification, Mapping):
            specification = specification.get(key)
        elif isinstance(specification, list | tuple) and isinstance(key, int):
            specification = specification[key]
    if isinstance(specification, list | tuple):
        specification = dict(enumerate(specification))
    axes = specification.items() if isinstance(specification, Mapping) else ()
    # A derived size, such as 2 * half, is named by its root.
    names = {axis: getattr(getattr(x, "root", x), "__name__", None) for axis, x in axes}
    return {axis: name for axis, name in names.items() if name}
