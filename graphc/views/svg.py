"""A diagram as SVG. A model's names reach it only as the text of elements."""

from __future__ import annotations

import colorsys
import math
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from graphc.views.diagram import Arrow, Box, Diagram, Frame, Item
from graphc.views.layout import Point, Rectangle, lay_out
from graphc.views.wording import listed, printable

_FONT = "DejaVu Sans Mono, Menlo, Consolas, monospace"
_FONT_SIZE, _PITCH, _LINE = 11, 6.62, 14  # a fixed pitch gives a text's width without its font
_COLUMN = math.ceil(_PITCH)  # a renderer that hints its glyphs rounds the pitch to whole pixels
_COLUMNS = 46
_PADDING, _MARGIN = 7, 16
_INK, _MUTED, _FAINT, _TRANSFER = "#1b1f24", "#59636e", "#b6bec8", "#9c36b5"


class _Line(NamedTuple):
    text: str
    colour: str = _INK
    weight: str = "normal"


def render(diagram: Diagram, caption: str, contexts: Sequence[str]) -> str:
    texts = {item: list(_lines(item)) for item in _all(diagram.items)}
    layout = lay_out(diagram, {item: _size(lines) for item, lines in texts.items()})
    heading, top = Element("g"), _MARGIN + 2 * _LINE + 2 * _PADDING + _MARGIN
    width = max(_heading(heading, caption, contexts, diagram), layout.size.x) + 2 * _MARGIN
    size = {"width": width, "height": top + layout.size.y + _MARGIN}
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg")
    _set(svg, **size, viewBox="0 0 {width:.0f} {height:.0f}".format(**size))
    _set(svg, font_family=_FONT, font_size=_FONT_SIZE)
    _add(svg, "rect", **size, fill="white")
    svg.append(heading)
    body = _add(svg, "g", transform=f"translate({_MARGIN} {top})")
    for item, place in layout.places.items():
        if isinstance(item, Frame):
            _sheets(body, item, place)
    for arrow, points in layout.curves.items():
        _arrow(body, arrow, points)
    for item, place in layout.places.items():
        if isinstance(item, Box):
            _box(body, item, place, texts[item])
        else:
            _frame(body, item, place, texts[item])
    return tostring(svg, encoding="unicode")


def _all(items: Sequence[Item]) -> Iterator[Item]:
    for item in items:
        yield item
        yield from _all(item.items) if isinstance(item, Frame) else ()


def _lines(item: Item) -> Iterator[_Line]:
    if isinstance(item, Frame):
        paragraphs = [_Line(item.title, weight="bold")]
    else:
        paragraphs = [_Line(listed(item.names, 3), weight="bold"), *map(_Line, item.details)]
        distant = f"also reads {listed(item.distant, 2)}" if item.distant else ""
        paragraphs += [_Line(x, _MUTED) for x in (listed(item.params, 2), distant, item.footer)]
    for each in paragraphs:
        lines = textwrap.wrap(printable(each.text), _COLUMNS, max_lines=3, break_on_hyphens=False)
        yield from (each._replace(text=line) for line in lines)


def _columns(text: str) -> int:
    spacing = (x for x in text if not unicodedata.combining(x))
    return sum(1 + (unicodedata.east_asian_width(x) in "WF") for x in spacing)


def _width(text: str) -> float:
    return float(_COLUMN * _columns(text))


def _size(lines: Sequence[_Line]) -> Point:
    widest = max((_width(line.text) for line in lines), default=0)
    return Point(widest + 2 * _PADDING, len(lines) * _LINE + _PADDING)


def _colours(context: int | None) -> dict[str, str]:
    """Return a context's colours: blue and orange first, which the colour-blind tell apart."""
    if context is None:
        return {"fill": "white", "stroke": _INK}
    hue = (0.59 + 0.45 * context) % 1
    shades = (colorsys.hls_to_rgb(hue, lightness, 0.7) for lightness in (0.92, 0.42))
    fill, stroke = ("#" + bytes(round(255 * x) for x in shade).hex() for shade in shades)
    return {"fill": fill, "stroke": stroke}


def _heading(parent: Element, caption: str, contexts: Sequence[str], diagram: Diagram) -> float:
    """Draw the caption and the legend, and return their width."""
    _write(parent, Point(_MARGIN - _PADDING, _MARGIN), [_Line(caption, weight="bold")])
    x, y = float(_MARGIN), _MARGIN + _LINE + _PADDING
    for number, name in enumerate(contexts):
        size = _size(lines := [_Line(name)])
        _add(parent, "rect", **Rectangle(x, y, *size)._asdict(), rx=4, **_colours(number))
        _write(parent, Point(x, y), lines)
        x += size.x + _PADDING
    keys = [_Line("→ transfer", _TRANSFER)] * any(map(_is_transfer, diagram.arrows))
    keys += [_Line("- - to the next turn", _MUTED)] * any(x.is_carried for x in diagram.arrows)
    for line in keys:
        _write(parent, Point(x, y), [line])
        x += _size([line]).x
    return max(x - _MARGIN, _width(caption))


def _paper(frame: Frame) -> str:
    return "#fffbea" if frame.loop else "#f6f8fa"


def _sheets(parent: Element, frame: Frame, place: Rectangle) -> None:
    """Draw a frame's background. A repeated block looks like a stack of sheets."""
    for depth in (0,) if frame.loop else (6, 3, 0):
        sheet = place._replace(x=place.x + depth, y=place.y + depth)
        _add(parent, "rect", **sheet._asdict(), rx=8, stroke=_FAINT, fill=_paper(frame))


def _frame(parent: Element, frame: Frame, place: Rectangle, title: Sequence[_Line]) -> None:
    """Draw a frame's outline and its title, behind which the arrows pass."""
    group, corner = _add(parent, "g", class_="frame"), Point(place.x + 3, place.y + 3)
    behind = Rectangle(*corner, *_size(title))
    _add(group, "rect", **behind._asdict(), fill=_paper(frame), opacity=0.8)
    _add(group, "rect", **place._asdict(), rx=8, stroke=_FAINT, fill="none")
    _write(group, corner, title)


def _box(parent: Element, box: Box, place: Rectangle, lines: Sequence[_Line]) -> None:
    group = _add(parent, "g", class_="end" if box.context is None else "kernel")
    if box.tooltip:
        _add(group, "title").text = "\n".join(map(printable, box.tooltip.split("\n")))
    radius = 14 if box.context is None else 4
    _add(group, "rect", **place._asdict(), rx=radius, **_colours(box.context))
    _write(group, Point(place.x, place.y), lines)


def _is_transfer(arrow: Arrow) -> bool:
    return len({arrow.source.context, arrow.target.context} - {None}) > 1


def _arrow(parent: Element, arrow: Arrow, points: Sequence[Point]) -> None:
    first, *curve, tip = points
    colour = _TRANSFER if _is_transfer(arrow) else _MUTED
    dashes = {"stroke_dasharray": "5 3"} if arrow.is_carried else {}
    path = f"M{_listed([first])} C{_listed(curve)}"
    _add(parent, "path", d=path, fill="none", stroke=colour, **dashes)
    base = curve[-1]
    dx, dy = 0.45 * (tip.y - base.y), 0.45 * (base.x - tip.x)
    corners = tip, Point(base.x + dx, base.y + dy), Point(base.x - dx, base.y - dy)
    _add(parent, "polygon", points=_listed(corners), fill=colour)


def _listed(points: Sequence[Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _write(parent: Element, corner: Point, lines: Sequence[_Line]) -> None:
    for number, (text, colour, weight) in enumerate(lines, 1):
        x, y = corner.x + _PADDING, corner.y + number * _LINE
        # Another font may stand in, for all the letters or for those that ours lacks.
        fitted = {"textLength": _PITCH * _columns(text), "lengthAdjust": "spacingAndGlyphs"}
        _add(parent, "text", x=x, y=y, fill=colour, font_weight=weight, **fitted).text = text


def _add(parent: Element, tag: str, **attributes: Any) -> Element:
    _set(element := SubElement(parent, tag), **attributes)
    return element


def _set(element: Element, **attributes: Any) -> None:
    for name, value in attributes.items():
        text = f"{value:.1f}" if isinstance(value, float) else str(value)
        element.set(name.strip("_").replace("_", "-"), text)
