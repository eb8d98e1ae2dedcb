"""Reading YAML or JSON as plain data that remembers its lines.

The values are built here from the parser's events. So no tag can run code, and scalars follow
YAML 1.2: `1e-3` is a number, and `on` and `no` are words.
"""

from __future__ import annotations

import codecs
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from graphc.errors import Error

MOST_BYTES = 64 << 20
MOST_VALUES = 5_000_000  # with aliases expanded
MOST_DEPTH = 64

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None, ".nan": math.nan}
_WORDS |= {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf}
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


class Section(dict[str, Any]):
    """A mapping, with the place of each key."""

    def __init__(self, place: str) -> None:
        super().__init__()
        self.place = place
        self.places: dict[str, str] = {}


def read_document(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise Error(f"{path} is larger than the {MOST_BYTES >> 20} MiB that a model file may be")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Error(f"{path}:{line}: this is not UTF-8 text") from None
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    try:
        return _Reader(
            path, yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        ).document()
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}:{mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        # As a literal, so that a tab or an unusual space shows.
        lines = text.split("\n")[mark.line :][:1] if mark else []
        shown = "".join(f"\n  {each[:100]!r}" for each in lines)
        raise Error(f"{place}: this is not valid YAML or JSON: {problem}{shown}") from None


class _Reader:
    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self._path, self._events = path, events
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0

    def document(self) -> Any:
        documents: list[Any] = []
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                if (value := self._value(event, 0)) is not None and documents:
                    raise Error(f"{self._place(event)}: a model file holds one document")
                documents += [] if value is None else [value]
        return documents[0] if documents else None

    def _place(self, event: Any) -> str:
        return f"{self._path}:{event.start_mark.line + 1}"

    def _value(self, event: Any, depth: int) -> Any:
        before, value = self._values, None
        if depth > MOST_DEPTH:
            raise Error(f"{self._place(event)}: nested more than {MOST_DEPTH} deep")
        if getattr(event, "tag", None):
            raise Error(f"{self._place(event)}: tags such as {event.tag} are not allowed")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Error(f"{self._place(event)}: no anchor &{event.anchor} comes before this")
            value, size = self._anchors[event.anchor]
            self._values += size
        elif isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style else _scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._children()]
        else:
            value = self._section(event, depth)
        self._values += 1
        if self._values > MOST_VALUES:
            raise Error(f"{self._place(event)}: more than {MOST_VALUES:,} values, aliases included")
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _section(self, start: Any, depth: int) -> Section:
        section = Section(self._place(start))
        for key in self._children():
            place = self._place(key)
            if not isinstance(key, yaml.ScalarEvent):
                raise Error(f"{place}: a key must be a name")
            if key.value in section:
                raise Error(
                    f"{place}: {key.value!r} is already given at {section.places[key.value]}"
                )
            section.places[key.value] = place
            section[key.value] = self._value(next(self._events), depth + 1)
        return section


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text) and len(text) < 100:
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
