"""The HTML of a view. It has no script, and still reads well where styles and SVG are stripped."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Text takes the page's colour and the greys are translucent, so every theme suits it. The weight
# of the selectors is to outdo what notebooks set for all tables.
_STYLE = (
    "<style>"
    ".zshard{--zs:var(--jp-brand-color1,var(--vscode-textLink-foreground,#3b8ad9));"
    "max-width:72em;font-size:13px;line-height:1.5;overflow-wrap:anywhere}"
    "div.zshard.zshard>p{margin:0 0 6px;padding:2px 0 4px;border-bottom:2px solid var(--zs);"
    "font-size:14px;overflow:hidden}"
    "div.zshard.zshard table{border:0;border-collapse:collapse;table-layout:auto;width:auto;"
    "margin:0;font:inherit;color:inherit}"
    "div.zshard.zshard :is(tr,thead,code){background:none;border:0;color:inherit}"
    "div.zshard.zshard :is(th,td){border:0;padding:2px 7px;max-width:none;box-sizing:border-box;"
    "text-align:left;vertical-align:baseline;white-space:normal;line-height:1.5;overflow:hidden;"
    "font-variant-numeric:tabular-nums}"
    "div.zshard.zshard :is(th,small,.top td:first-child){font:inherit;opacity:.7}"
    "div.zshard.zshard .top td{padding:1px 16px 1px 0;min-width:8em}"
    "div.zshard.zshard .rows table{width:100%}"
    "div.zshard.zshard .rows tbody tr:nth-child(odd){background:#88888818}"
    "div.zshard.zshard .rows tbody tr:hover{background:#8883}"
    "div.zshard.zshard .n{white-space:nowrap}"
    "div.zshard.zshard .r{text-align:right}"
    "div.zshard.zshard code{padding:0;font:12px/1.5 var(--jp-code-font-family,monospace);"
    "white-space:inherit}"
    ".zshard b{display:inline-block;font-weight:inherit;color:var(--zs)}"
    ".zshard .top{display:flex;align-items:center;gap:24px;margin-bottom:8px}"
    ".zshard .top>div{flex:none;text-align:center}"
    ".zshard .rows{overflow:auto;margin-bottom:8px;scrollbar-width:thin;"
    "scrollbar-color:#8888 #0000}"
    ".zshard .long{max-height:36em}"
    ".zshard details{border-top:1px solid #8884}"
    ".zshard summary{display:list-item;cursor:pointer;padding:4px 0;overflow:hidden}"
    ".zshard summary::marker{color:var(--zs)}"
    ".zshard svg{color:var(--zs);vertical-align:-3px}"
    "</style>"
)
# Widths are in characters. Short columns never wrap, and the others share the room that is left.
_UNWRAPPED, _PADDING, _THUMBNAIL = 24, 2, 4
_UNSCROLLED_ROWS = 40
_FIGURE = re.compile(r"[-+]?([\d,.]+(e[-+]?\d+)?%?( [a-zA-Z]{0,2}B)?|nan|inf)|tied|")
_FOLDED = re.compile(r"\{[0-9][0-9,… by]*\}")
_LONG_WORD = re.compile(r"([^ ./]{40})")
_NAMES = ("name", "path", "pattern", "rule")


class Pictured(NamedTuple):
    """Text with a picture beside it, where pictures can be shown."""

    text: str
    svg: str = ""  # made only of numbers, never of a user's text

    def __str__(self) -> str:
        return self.text


def escape(text: str) -> str:
    """Text as HTML, which stays text and can wrap even where the page has lost our styles."""
    wrapping = "<wbr>".join(map(html.escape, filter(None, _LONG_WORD.split(text))))
    # MathJax looks for its delimiters within one run of text, so each gets an element.
    return re.sub(r"[$\\]", r"<span>\g<0></span>", wrapping)


def page(title: str, facts: Iterable[tuple[str, str]], picture: Pictured | None, body: str) -> str:
    pairs = "".join(f"<tr><td>{escape(k)}</td><td>{escape(v)}</td></tr>" for k, v in facts)
    figure = f"<div>{picture.svg}<br>{note(picture.text)}</div>" if picture else ""
    return (
        f'<div class="zshard" dir="ltr">{_STYLE}<p><strong>{escape(title)}</strong></p>'
        f'<div class="top"><table>{pairs}</table>{figure}</div>{body}</div>'
    )


def details(title: str, remark: str, body: str, is_open: bool) -> str:
    heading = f"<strong><bdi>{escape(title)}</bdi></strong> &ensp;{note(remark)}"
    return f"<details{' open' * is_open}><summary>{heading}</summary>{body}</details>"


def note(text: str) -> str:
    return f"<small>{escape(text)}</small>" if text else ""


class Columns:
    """The alignment and widths that suit some rows. Tables that share them line up."""

    def __init__(self, header: Sequence[str], rows: Sequence[Sequence[Pictured]]) -> None:
        columns = list(zip(header, zip(*rows, strict=True), strict=False))
        self._header = header
        self._widths = [
            max(len(name), *(len(c.text) + _THUMBNAIL * bool(c.svg) for c in cells)) + _PADDING
            for name, cells in columns
        ]
        self._classes = [
            _class_of(name, cells, width)
            for (name, cells), width in zip(columns, self._widths, strict=True)
        ]

    def table(self, rows: Sequence[Sequence[Pictured]], footer: str) -> str:
        head = "".join(
            f'<th{kind} style="{_width_of(width)}">{escape(name)}</th>'
            for name, kind, width in zip(self._header, self._classes, self._widths, strict=True)
        )
        cells = (map(_cell, row, self._header, self._classes) for row in rows)
        body = "".join(f"<tr>{''.join(row)}</tr>" for row in cells)
        box = "rows long" if len(rows) > _UNSCROLLED_ROWS else "rows"
        return (
            f'<div class="{box}" style="max-width:{sum(self._widths) + 2 * _PADDING}ch"><table>'
            f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{note(footer)}</div>"
        )


def _class_of(heading: str, cells: Sequence[Pictured], width: int) -> str:
    if width > _UNWRAPPED:
        return ""
    is_figures = all(not cell.svg and _FIGURE.fullmatch(cell.text) for cell in cells)
    return ' class="n r"' if is_figures and heading not in _NAMES else ' class="n"'


def _width_of(width: int) -> str:
    """An average character is narrower than a digit, which is what `ch` measures."""
    return f"min-width:{_UNWRAPPED}ch" if width > _UNWRAPPED else f"width:{width * 0.85:.1f}ch"


def _cell(cell: Pictured, heading: str, kind: str) -> str:
    text = escape(cell.text)
    if heading in _NAMES:
        if len(cell.text) > _UNWRAPPED:
            text = text.replace(".", ".<wbr>")  # the best places to wrap
        text = "<code>" + _FOLDED.sub(r"<b>\g<0></b>", text) + "</code>"
    return f"<td{kind}>{cell.svg}{' ' * bool(cell.svg)}{text}</td>"
