"""Reading a sharding as people type one: TOML or JSON, in a file or on the command line."""

from __future__ import annotations

import codecs
import json
import os
import re
import tomllib
import unicodedata
from pathlib import Path

from zshard.errors import ShardingError, listing
from zshard.geometry.sharding import Fused, Sharding
from zshard.spec.values import Json

_EXAMPLE = '[mesh] with lines like dp = 4, then [rules] with lines like "*.weight" = ["dp", "none"]'
_INLINE = """--sharding '{"mesh": {"tp": 4}, "rules": {"*": ["tp"]}}'"""
_WHOLE = ("", "none", "null", "-")  # TOML has no null
# What word processors and chat programs put in place of what was typed.
_RETYPED = str.maketrans("\u201c\u201d\u2018\u2019\u00a0\u202f", "\"\"''  ", "\u200b\ufeff\x1a")
_JSON_NOISE = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|#[^\n]*|/\*.*?\*/', re.DOTALL)
_TRAILING_COMMA = re.compile(r'("(?:\\.|[^"\\])*")|,(?=\s*[\]}])')


def read_sharding(given: str) -> Sharding:
    """From the file of this name, or else from the text itself if it looks like a sharding."""
    path = os.path.expanduser(given)
    exists = os.path.lexists(path)
    is_inline = not exists and re.search(r"[{\n]", given)
    try:
        data = os.fsencode(given) if is_inline else Path(path).read_bytes()
        return _sharding(_parse(_text(data)))
    except OSError as error:
        refusal = ShardingError(f"cannot read the sharding file {given!r}: {error.strerror}")
    except (ValueError, RecursionError) as error:
        where = "--sharding, which names no file" if is_inline else f"the sharding file {given!r}"
        refusal = ShardingError(f"in {where}: {error}")
    if not exists:
        refusal.add_note(f"give a file, or JSON in single quotes, as in {_INLINE}")
    raise refusal


def _text(data: bytes) -> str:
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, with or without a mark
    try:
        text = codecs.decode(data, encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    text = re.sub(r"\r+\n?", "\n", unicodedata.normalize("NFC", text))
    return re.sub(r"(?m)^```\w*$", "", text)  # the fences of a block pasted from a page


def _parse(text: str) -> Json:
    try:
        return _parse_exactly(text)
    except ValueError:
        return _parse_exactly(text.translate(_RETYPED))


def _parse_exactly(text: str) -> Json:
    def keep_strings(match: re.Match[str]) -> str:
        return match[1] or re.sub(r"[^\n]", " ", match[0])  # which keeps line numbers true

    bare = _JSON_NOISE.sub(keep_strings, text)
    is_json = bare.lstrip().startswith("{")
    try:
        if is_json:
            return json.loads(_TRAILING_COMMA.sub(keep_strings, bare), object_pairs_hook=_distinct)
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"invalid TOML: {error}. Patterns and axes need quotes: {_EXAMPLE}"
        ) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid JSON: {error}") from None


def _distinct(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    keys = [key for key, _ in pairs]
    if twice := [key for key in dict(pairs) if keys.count(key) > 1]:
        raise ValueError(f"{listing(twice)} is given twice")
    return dict(pairs)


def _fields(table: dict[str, Json], expected: tuple[str, str], example: str) -> tuple[Json, Json]:
    found = _distinct([(key.strip().lower(), value) for key, value in table.items()])
    if set(found) != set(expected):
        has = listing(table) or "nothing"
        raise ValueError(
            f"expected {' and '.join(map(repr, expected))}, found {has}. Write {example}"
        )
    return found[expected[0]], found[expected[1]]


def _sharding(document: dict[str, Json]) -> Sharding:
    mesh, rules = _fields(document, ("mesh", "rules"), _EXAMPLE)
    if not isinstance(mesh, dict) or not isinstance(rules, dict):
        raise ValueError(f"mesh and rules must be tables. Write {_EXAMPLE}")
    sizes = _distinct([(axis.strip(), _number(size)) for axis, size in mesh.items()])
    return Sharding(
        sizes, _distinct([(p.strip(), _rule(p, rule, sizes)) for p, rule in rules.items()])
    )


def _number(value: Json) -> Json:
    """A whole number, even if it was typed as 4.0 or "4". Sharding refuses anything else."""
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _rule(pattern: str, rule: Json, mesh: dict[str, Json]) -> list[Json]:
    if isinstance(rule, dict) and "fused" not in map(str.lower, rule):
        key = next(iter(rule), "")
        raise ValueError(
            f'rule {pattern!r} is a table; put a pattern with dots in quotes: "{pattern}.{key}"'
        )
    return [_split(split, mesh) for split in (rule if isinstance(rule, list) else [rule])]


def _split(split: Json, mesh: dict[str, Json]) -> Json:
    if isinstance(split, list):
        return [_split(step, mesh) for step in split]
    if isinstance(split, dict):
        axes, sizes = _fields(split, ("fused", "sizes"), '{fused = "tp", sizes = [4096, 4096]}')
        return Fused(
            _split(axes, mesh), list(map(_number, sizes)) if isinstance(sizes, list) else sizes
        )
    if isinstance(split, str):
        axis = split.strip()
        return None if axis not in mesh and axis.lower() in _WHOLE else axis
    return split
