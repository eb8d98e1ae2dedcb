"""Nested tuples, lists and dicts. None is a tree without leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Mapping | list | tuple):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(branch)
    elif tree is not None:
        yield tree


def rebuilder(tree: Any) -> Callable[[Iterator[Any]], Any]:
    """Return a function that puts leaves back into the structure of `tree`."""
    if isinstance(tree, Mapping):
        named = {key: rebuilder(branch) for key, branch in tree.items()}
        return lambda items: {key: rebuild(items) for key, rebuild in named.items()}
    if isinstance(tree, list | tuple):
        branches, kind = list(map(rebuilder, tree)), getattr(tree, "_make", type(tree))
        return lambda items: kind([rebuild(items) for rebuild in branches])
    return (lambda items: None) if tree is None else next


def like(tree: Any, items: Iterable[Any]) -> Any:
    """Return `items` as the leaves of a tree with the structure of `tree`."""
    return rebuilder(tree)(iter(items))


def leaves_like(model: Any, tree: Any) -> list[Any] | None:
    """Return the leaves of `tree`, in the order of `model`'s. None if the structures differ."""
    if isinstance(model, Mapping):
        if not isinstance(tree, Mapping) or tree.keys() != model.keys():
            return None
        model, tree = list(model.values()), [tree[key] for key in model]
    if not isinstance(model, list | tuple):
        is_alike = (model is None) == (tree is None) and not isinstance(
            tree, Mapping | list | tuple
        )
        return list(leaves(tree)) if is_alike else None
    if not isinstance(tree, list | tuple) or len(tree) != len(model):
        return None
    branches = list(map(leaves_like, model, tree))
    return None if None in branches else [leaf for branch in branches for leaf in branch or ()]
