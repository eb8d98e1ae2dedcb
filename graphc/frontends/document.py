"""Reading YAML or JSON as plain data that remembers its lines.

The values are built here from the parser's events. So no tag can run code, and scalars follow
YAML 1.2: `1e-3` is a number, and `on` and `no` are words.
"""

from __future__ import annotations

import codecs
import json
import math
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from graphc.errors import Error, unknown

MOST_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 20
MOST_VALUES = 1_000_000  # with aliases expanded
MOST_DEPTH = 64
MOST_LETTERS = 4096  # of a name, or any other string

_MERGE = "<<"
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None, ".nan": math.nan}
_WORDS |= {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf}
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_ESCAPES = re.compile(r"\\\\|(\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})")


class Section(dict[str, Any]):
    """A mapping from a document, which knows the file and line of each key."""

    __slots__ = ("place", "places")

    def __init__(self, place: str) -> None:
        super().__init__()
        self.place = place
        self.places: dict[str, str] = {}

    @contextmanager
    def at(self, key: str, default: Any = None) -> Iterator[Any]:
        """Yield a key's value, and put its line in front of any error."""
        try:
            yield default if self.get(key) is None else self[key]
        except Error as error:
            raise Error(f"{self.places.get(key, self.place)}: {key}: {error}") from None

    def section(self, key: str) -> Section:
        """Return the mapping under a key, or an empty one if the key is absent."""
        with self.at(key, Section(self.places.get(key, self.place))) as section:
            if not isinstance(section, Section):
                raise Error(f"expected keys and values, not {shown(section)}")
            return section

    def check_known(self, keys: Iterable[str]) -> None:
        for key in self:
            if key not in keys:
                raise Error(f"{self.places.get(key, self.place)}: {unknown('key', key, keys)}")

    def holding(self, items: Mapping[str, Any]) -> Section:
        """Return a section with these items, and this one's files and lines."""
        section = Section(self.place)
        section.places = self.places
        section.update(items)
        return section


def shown(value: Any) -> str:
    """Return a value's repr for an error message, shortened if the value is large."""
    return reprlib.repr(dict(value) if isinstance(value, Section) else value)


def _content_of(path: Path) -> bytearray:
    """Read a file in chunks: one read up to the limit would reserve that much for any file."""
    content = bytearray()
    try:
        with path.open("rb") as file:
            size = path.stat().st_size  # a pipe has none
            while size <= MOST_BYTES and (chunk := file.read(_CHUNK_BYTES)):
                content += chunk
                size = len(content)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if size > MOST_BYTES:
        raise Error(f"{path} is larger than the {MOST_BYTES >> 20} MiB that a model file may be")
    return content


def read_document(path: Path) -> Any:
    content = _content_of(path)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Error(f"{path}:{line}: this is not UTF-8 text") from None
    return parse_document(text, path)


def parse_document(text: str, path: object) -> Any:
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
        # JSON spells a letter beyond U+FFFF as two escapes, which YAML's parser refuses.
        text = _ESCAPES.sub(lambda x: json.loads(f'"{x[0]}"') if x[1] else x[0], text)
    try:
        return _DocumentParser(
            path, yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        ).document()
    except yaml.YAMLError as error:
        if "\u00a0" in text:  # text that was copied from a web page has such spaces
            return parse_document(text.replace("\u00a0", " "), path)
        mark = getattr(error, "problem_mark", None)
        place = f"{path}:{mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        # As a literal, so that a tab or an unusual space shows.
        lines = text.split("\n")[mark.line :][:1] if mark else []
        line = "".join(f"\n  {each[:100]!r}" for each in lines)
        raise Error(f"{place}: this is not valid YAML or JSON: {problem}{line}") from None


class _Anchored(NamedTuple):
    value: Any
    size: int
    height: int


class _DocumentParser:
    def __init__(self, path: object, events: Iterator[Any]) -> None:
        self._path, self._events = path, events
        self._anchors: dict[str, _Anchored] = {}
        self._values = 0
        self._deepest = 0  # within the value that is being read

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
        before, deepest_before, self._deepest = self._values, self._deepest, 0
        self._reach(event, depth)
        if getattr(event, "tag", None):
            raise Error(f"{self._place(event)}: tags such as {event.tag} are not allowed")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Error(f"{self._place(event)}: no anchor &{event.anchor} comes before this")
            value, size, height = self._anchors[event.anchor]
            self._values += size
            self._reach(event, depth + height)
        elif isinstance(event, yaml.ScalarEvent):
            value = self._text(event) if event.style else _scalar(self._text(event))
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._children()]
        else:
            value = self._section(event, depth)
        self._values += 1
        if self._values > MOST_VALUES:
            raise Error(f"{self._place(event)}: more than {MOST_VALUES:,} values, aliases included")
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = _Anchored(
                value, self._values - before, self._deepest - depth
            )
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _reach(self, event: Any, depth: int) -> None:
        if depth > MOST_DEPTH:
            raise Error(f"{self._place(event)}: nested more than {MOST_DEPTH} deep")
        self._deepest = depth

    def _text(self, scalar: Any) -> str:
        if len(scalar.value) > MOST_LETTERS:
            raise Error(f"{self._place(scalar)}: a string of more than {MOST_LETTERS:,} letters")
        return scalar.value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _section(self, start: Any, depth: int) -> Section:
        section = Section(self._place(start))
        for key in self._children():
            place = self._place(key)
            if not isinstance(key, yaml.ScalarEvent):
                raise Error(f"{place}: a key must be a name")
            if (name := self._text(key)) in section:
                raise Error(f"{place}: {name!r} is already given at {section.places[name]}")
            section.places[name] = place
            section[name] = self._value(next(self._events), depth + 1)
        return _merged(section) if _MERGE in section else section


def _merged(section: Section) -> Section:
    """Apply YAML's merge key: `<<: *other` adds the keys of other mappings that this one lacks."""
    others, place = section.pop(_MERGE), section.places.pop(_MERGE)
    for other in others if isinstance(others, list) else [others]:
        if not isinstance(other, Section):
            raise Error(f"{place}: only keys and values can be merged, not {shown(other)}")
        for key in (key for key in other if key not in section):
            section[key], section.places[key] = other[key], other.places[key]
    return section


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text) and len(text) < 100:
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
