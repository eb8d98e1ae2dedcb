"""Names of columns, arrays and categories, matched as people mean them."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence

from graphc.errors import Error, unknown

_NAMES_LISTED = 8


@functools.lru_cache(4096)
def folded(name: str) -> str:
    """Normalise a name's case, Unicode form, spaces, underscores and hyphens, for matching."""
    return " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFKC", name).casefold())).strip()


def namesakes(name: str, names: Iterable[str]) -> list[str]:
    """Return the `names` that equal `name`, or else those that do once both are normalised."""
    names = list(names)
    return [x for x in names if x == name] or [x for x in names if folded(x) == folded(name)]


def the_namesake(what: str, name: str, names: Iterable[str]) -> str:
    if not (found := namesakes(name, names := list(names))):
        raise unknown(what, name, filter(None, names))
    if len(found) > 1:
        raise Error(f"more than one {what} is called {name!r}")
    return found[0]


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    return ", ".join(map(repr, names[:_NAMES_LISTED])) + more or "none"
