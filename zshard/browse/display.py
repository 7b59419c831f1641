"""One way to show things: a title, facts and a table, as HTML or as text.

Every string passes through `printable`, so a name is only ever text.
"""

from __future__ import annotations

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zshard.browse import markup
from zshard.browse.markup import Columns, Pictured
from zshard.geometry.box import Shape

_CELL = 120
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = _CELL
_ROWS_AT_A_PROMPT = 20

Row = Sequence[object]


def printable(text: object, most: int | None = None) -> str:
    """Text with control characters spelled out, so that it cannot steer a terminal."""
    shown = str(text)
    if most is not None and len(shown) > most:
        shown = f"{shown[: most // 2]}…{shown[-most // 2 :]}"
    if shown.isprintable():
        return shown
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


class Section(NamedTuple):
    """Rows that a notebook can collapse, under a title and a remark."""

    title: str
    remark: str
    rows: Sequence[Row]
    is_open: bool = False
    header: Sequence[str] = ()  # if it is not the view's


@dataclass
class Display:
    """HTML shows `sections`, if there are any, in place of `rows`. Only text shows `details`."""

    title: str
    facts: Sequence[tuple[str, object]] = ()
    header: Sequence[str] = ()
    rows: Sequence[Row] = field(default_factory=list)
    sections: Sequence[Section] = ()
    details: Sequence[tuple[str, object]] = ()
    picture: Pictured | None = None

    def html(self, most: int = 300) -> str:
        sections = self.sections or [Section("", "", self.rows)]
        sections = [section for section in sections if section.rows]
        shares = _shares([len(section.rows) for section in sections], most)
        shown = [_cells(s.rows[:share]) for s, share in zip(sections, shares, strict=True)]
        main = [
            row for s, rows in zip(sections, shown, strict=True) for row in rows if not s.header
        ]
        common, body = Columns([*map(printable, self.header)], main), ""
        for section, rows in zip(sections, shown, strict=True):
            columns = Columns([*map(printable, section.header)], rows) if section.header else common
            table = columns.table(rows, _rest(len(section.rows) - len(rows)))
            title, remark = printable(section.title, _CELL), printable(section.remark)
            body += markup.details(title, remark, table, section.is_open) if title else table
        title = printable(self.title, 4 * _CELL)
        return markup.page(title, _pairs(self.facts), self.picture, body)

    def text(self, most: int | None = None) -> str:
        longest = None if most is None else 4 * _CELL
        cells = [[printable(cell, longest) for cell in row] for row in self.rows[:most]]
        facts = _aligned(_pairs([*self.facts, *self.details]))
        lines = [printable(self.title), *(f"  {line}" for line in facts)]
        if cells:
            lines += ["", *_aligned([[*map(printable, self.header)], *cells])]
        if rest := _rest(len(self.rows) - len(cells)):
            lines.append(rest)
        return "\n".join(lines)


def _cells(rows: Sequence[Row]) -> list[list[Pictured]]:
    return [
        [Pictured(printable(c, 4 * _CELL), c.svg if type(c) is Pictured else "") for c in row]
        for row in rows
    ]


def _shares(wanted: Sequence[int], total: int) -> list[int]:
    """What each gets of a total. Those that want much share what the others leave."""
    given = [0] * len(wanted)
    for done, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        given[index] = min(wanted[index], max((total - sum(given)) // (len(wanted) - done), 1))
    return given


def _pairs(facts: Iterable[tuple[str, object]]) -> list[tuple[str, str]]:
    return [(printable(key, _CELL), printable(value, 2 * _CELL)) for key, value in facts]


def _rest(rows: int) -> str:
    return f"… and {count(rows, 'more row')}" if rows else ""


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [min(max(map(len, column)), _CELL) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


class Shown(ABC):
    """Something with a view, in a notebook and at a prompt."""

    @abstractmethod
    def _display(self) -> Display: ...

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """A notebook wants both forms, and would otherwise make the view twice."""
        view = self._display()
        return {"text/html": view.html(), "text/plain": view.text(_ROWS_AT_A_PROMPT)}

    def _repr_html_(self) -> str:
        return self._display().html()

    def __repr__(self) -> str:
        return self._display().text(_ROWS_AT_A_PROMPT)
