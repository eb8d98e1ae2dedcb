"""Classes that users and the compiler both work with, and of which users need a few members."""

from __future__ import annotations

from typing import ClassVar


class Public:
    """A class whose `dir` and completion offer only `_public`: the members kept for good."""

    __slots__ = ()
    _public: ClassVar[str]  # separated by spaces

    def __dir__(self) -> list[str]:
        return self._public.split()
