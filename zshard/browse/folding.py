"""Folding repeated layers into one label, such as `layers.{0…3,5…11}.weight`.

A label stands for exactly its names: every combination of the numbers in its braces.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

_NUMBER = re.compile(r"(?<![0-9])([0-9]{1,18})(?![0-9])")
_MOST_NUMBERS = 8  # in one name; any after those are taken as text
_MOST_RUNS = 10  # in one pair of braces; the rest go in another label

_Numbers = tuple[str, ...]


def fold(kinds: Mapping[str, Hashable]) -> dict[str, list[str]]:
    """Group names that differ only in their numbers and are of one kind, each under a label."""
    groups: dict[tuple[tuple[str, ...], Hashable], dict[_Numbers, str]] = defaultdict(dict)
    for name, kind in kinds.items():
        pieces = _NUMBER.split(name, _MOST_NUMBERS)
        groups[tuple(pieces[::2]), kind][tuple(pieces[1::2])] = name
    folded: dict[str, list[str]] = {}
    for (texts, _), names in groups.items():
        for columns in _products(list(names)):
            spans = [*map(_span, columns), ""]
            label = "".join(text + span for text, span in zip(texts, spans, strict=True))
            while label in folded:  # a name may itself look like a label
                label += " "
            folded[label] = [names[numbers] for numbers in itertools.product(*columns)]
    return folded


def _products(rows: Sequence[_Numbers]) -> Iterator[list[list[str]]]:
    """Divide rows of numbers into full products, each given by the numbers of its columns."""
    if len(rows) == 1:
        yield [[number] for number in rows[0]]
        return
    rests: dict[str, list[_Numbers]] = defaultdict(list)
    for row in rows:
        rests[row[0]].append(row[1:])
    alike: dict[frozenset[_Numbers], list[str]] = defaultdict(list)
    for first in sorted(rests, key=lambda digits: (int(digits), digits)):
        alike[frozenset(rests[first])].append(first)
    for firsts in alike.values():
        for columns in _products(rests[firsts[0]]):
            for column in _short_columns(firsts):
                yield [column, *columns]


def _short_columns(numbers: list[str]) -> list[list[str]]:
    if _stride(numbers):
        return [numbers]
    runs = _runs(numbers)
    starts = range(0, len(runs), _MOST_RUNS)
    return [list(itertools.chain(*runs[start : start + _MOST_RUNS])) for start in starts]


def _span(numbers: list[str]) -> str:
    if len(numbers) == 1:
        return numbers[0]
    if (stride := _stride(numbers)) > 1:
        return f"{{{numbers[0]}…{numbers[-1]} by {stride}}}"
    runs = (f"{run[0]}…{run[-1]}" if len(run) > 3 else ",".join(run) for run in _runs(numbers))
    return "{" + ",".join(runs) + "}"


def _stride(numbers: list[str]) -> int:
    """The distance between numbers that are evenly spaced and too many to list, or else 0."""
    if len(numbers) <= 4:
        return 0
    stride = int(numbers[1]) - int(numbers[0])
    return stride if all(_after(a, stride) == b for a, b in itertools.pairwise(numbers)) else 0


def _runs(numbers: Iterable[str]) -> list[list[str]]:
    runs: list[list[str]] = []
    for number in numbers:
        if not runs or _after(runs[-1][-1], 1) != number:
            runs.append([])
        runs[-1].append(number)
    return runs


def _after(digits: str, stride: int) -> str:
    """With the same leading zeros, since `01` and `1` are different names."""
    return str(int(digits) + stride).zfill(len(digits))
