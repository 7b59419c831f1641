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
    "div.zshard.zshard .rows table{table-layout:fixed;width:100%}"
    "div.zshard.zshard .rows tbody tr:nth-child(odd){background:#88888818}"
    "div.zshard.zshard .rows tbody tr:hover{background:#8883}"
    "div.zshard.zshard .r{text-align:right;white-space:nowrap;overflow:visible}"
    "div.zshard.zshard code{padding:0;font:12px/1.5 var(--jp-code-font-family,monospace);"
    "white-space:normal}"
    ".zshard b{display:inline-block;font-weight:inherit;color:var(--zs)}"
    ".zshard .top{display:flex;align-items:center;gap:24px;margin-bottom:8px}"
    ".zshard .top>div{flex:none;text-align:center}"
    ".zshard .rows{max-height:36em;overflow:auto;margin-bottom:8px;"
    "scrollbar-width:thin;scrollbar-color:#8888 #0000}"
    ".zshard details{border-top:1px solid #8884}"
    ".zshard summary{display:list-item;cursor:pointer;padding:4px 0;overflow:hidden}"
    ".zshard summary::marker{color:var(--zs)}"
    ".zshard svg{color:var(--zs);vertical-align:-3px}"
    "</style>"
)
# Widths are in characters. A table fills about 900 pixels at most, and then its long cells wrap.
_TABLE, _UNWRAPPED, _PADDING, _THUMBNAIL = 124, 20, 2, 4
_FIGURE = re.compile(r"[-+]?([\d,.]+(e[-+]?\d+)?%?( [a-zA-Z]{0,2}B)?|nan|inf)|tied|")
_FOLDED = re.compile(r"\{[0-9][0-9,… by]*\}")
_LONG_WORD = re.compile(r"([^ ./]{40})")
_NAMES = ("name", "path", "rule")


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
        wanted = [
            max(len(name), *(len(c.text) + _THUMBNAIL * bool(c.svg) for c in cells)) + _PADDING
            for name, cells in columns
        ]
        self._header = header
        self._widths = [
            max(share, min(width, _UNWRAPPED))
            for share, width in zip(shares(wanted, _TABLE), wanted, strict=True)
        ]
        self._sides = [
            ' class="r"' * all(_is_figure(cell) and name not in _NAMES for cell in cells)
            for name, cells in columns
        ]

    def table(self, rows: Iterable[Sequence[Pictured]], footer: str) -> str:
        total = sum(self._widths)
        head = "".join(
            f'<th{side} style="width:{width / total:.1%}">{escape(name)}</th>'
            for name, side, width in zip(self._header, self._sides, self._widths, strict=True)
        )
        cells = (map(_cell, row, self._header, self._sides) for row in rows)
        body = "".join(f"<tr>{''.join(row)}</tr>" for row in cells)
        return (
            f'<div class="rows" style="max-width:{total + 2 * _PADDING}ch"><table>'
            f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{note(footer)}</div>"
        )


def shares(wanted: Sequence[int], total: int) -> list[int]:
    """What each gets of a total. Those that want much share what the others leave."""
    given = [0] * len(wanted)
    for done, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        given[index] = min(wanted[index], max((total - sum(given)) // (len(wanted) - done), 1))
    return given


def _is_figure(cell: Pictured) -> bool:
    return not cell.svg and len(cell.text) <= _UNWRAPPED and bool(_FIGURE.fullmatch(cell.text))


def _cell(cell: Pictured, heading: str, side: str) -> str:
    text = escape(cell.text)
    if heading in _NAMES:
        if len(cell.text) > _UNWRAPPED * 2:
            text = text.replace(".", ".<wbr>")  # the best places to wrap
        text = "<code>" + _FOLDED.sub(r"<b>\g<0></b>", text) + "</code>"
    return f"<td{side}>{cell.svg}{' ' * bool(cell.svg)}{text}</td>"
