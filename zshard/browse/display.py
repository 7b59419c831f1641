"""One way to show things: a title, facts and a table, as HTML or as text.

Every string passes through `printable`, so a name is only ever text.
"""

from __future__ import annotations

import html
import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from zshard.geometry.box import Shape

_CELL = 120
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = _CELL
_STYLE = (
    "<style>.zshard{font-size:13px;line-height:1.45}"
    ".zshard table{border-collapse:collapse;margin:6px 0 0;width:auto;font:inherit}"
    ".zshard th,.zshard td{padding:2px 14px 2px 0!important;text-align:left!important}"
    ".zshard tr{background:none!important}"
    ".zshard thead th{border-bottom:1px solid #8888}"
    ".zshard .facts td:first-child{opacity:.7}"
    ".zshard .rows{max-height:26em;overflow:auto}"
    ".zshard .rows td{white-space:nowrap;font-variant-numeric:tabular-nums}"
    ".zshard .rows td:first-child{font-family:monospace}</style>"
)


def printable(text: object, most: int | None = None) -> str:
    """Text with control characters spelled out, so that it cannot steer a terminal."""
    shown = str(text)
    if most is not None and len(shown) > most:
        shown = f"{shown[: most // 2]}…{shown[-most // 2 :]}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in shown)


def format_shape(shape: Shape) -> str:
    return " × ".join(map(str, shape)) or "scalar"


def summary(value: object) -> str:
    """A plain value in a few words."""
    try:
        return _SHORT.repr(value)
    except ValueError:  # an integer of thousands of digits
        return f"a very large {type(value).__name__}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def fold(kinds: Mapping[str, Hashable]) -> dict[str, list[str]]:
    """Group names that differ only in their numbers and are of one kind, each under a label."""
    groups: dict[Hashable, list[str]] = {}
    for name, kind in kinds.items():
        groups.setdefault((re.sub(r"\d+", "0", name), kind), []).append(name)
    folded: dict[str, list[str]] = {}
    for names in groups.values():
        columns = zip(*(re.split(r"(\d+)", name) for name in names), strict=True)
        label = "".join(parts[0] if len(set(parts)) == 1 else _span(parts) for parts in columns)
        folded[label + " " * (label in folded) * len(folded)] = names
    return folded


def _span(numbers: Sequence[str]) -> str:
    ordered = sorted(set(numbers), key=lambda digits: (len(digits), digits))
    return "{" + (",".join(ordered) if len(ordered) <= 3 else f"{ordered[0]}…{ordered[-1]}") + "}"


@dataclass
class Display:
    title: str
    facts: Sequence[tuple[str, object]] = ()
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = field(default_factory=list)

    def _cells(self, most: int | None) -> tuple[list[list[str]], str]:
        rows = self.rows[:most]
        rest = len(self.rows) - len(rows)
        cells = [
            [printable(cell, None if most is None else 4 * _CELL) for cell in row] for row in rows
        ]
        return cells, f"… and {count(rest, 'more row')}" if rest else ""

    def html(self, most: int = 300) -> str:
        def tag(name: str, texts: Iterable[str]) -> str:
            return f"<tr>{''.join(f'<{name}>{html.escape(t)}</{name}>' for t in texts)}</tr>"

        cells, rest = self._cells(most)
        facts = "".join(
            tag("td", (printable(key, _CELL), printable(value, _CELL))) for key, value in self.facts
        )
        rows = "".join(tag("td", row) for row in cells)
        table = f"<thead>{tag('th', self.header)}</thead><tbody>{rows}</tbody>"
        return (
            # The classes after the first keep Jupyter from reading $...$ in a name as mathematics.
            f'<div class="zshard tex2jax_ignore mathjax_ignore">{_STYLE}'
            f"<strong>{html.escape(printable(self.title))}</strong>"
            f'<table class="facts">{facts}</table>'
            + (f'<div class="rows"><table>{table}</table>{rest}</div>' if cells else "")
            + "</div>"
        )

    def text(self, most: int | None = None) -> str:
        cells, rest = self._cells(most)
        facts = [[printable(key, _CELL), printable(value, _CELL)] for key, value in self.facts]
        lines = [printable(self.title), *(f"  {line}" for line in _aligned(facts))]
        if cells:
            lines += ["", *_aligned([list(self.header), *cells])]
        return "\n".join([*lines, rest] if rest else lines)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [min(max(map(len, column)), _CELL) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


class Shown(ABC):
    """Something with a view, in a notebook and at a prompt."""

    @abstractmethod
    def _display(self) -> Display: ...

    def _repr_html_(self) -> str:
        return self._display().html()

    def __repr__(self) -> str:
        return self._display().text(most=20)
