"""Finding the boxes that several ranks want, without telling any rank what all the others want.

It takes two rounds. The first sorts the arrays into kinds: each rank wants the same boxes of all
the arrays of one kind. A model has few kinds, so in the second round a rank sends few boxes. It is
then told only about its own boxes, and about the cohorts that want them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from zshard.coordination.coordinator import with_senders
from zshard.geometry.box import Box
from zshard.geometry.grid import Grid

# Boxes that cross, as rows and columns do, make many cells. Over both bounds, the cells would be
# too small to be worth a message, so only equal boxes are shared.
_FEW_CELLS = 1024
_CELLS_PER_BOX = 16


class Kinds(NamedTuple):
    """For each kind, the numbers that its arrays have in the checkpoint."""

    arrays: list[list[int]]


class Want(NamedTuple):
    kind: int
    box: Box


class Wants(NamedTuple):
    boxes: list[Want]


class Cohort(NamedTuple):
    """Ranks that want the same cells. Each rank takes its cohorts in the order of their numbers."""

    number: int
    runs: list[list[int]]  # the start, stop and step of each

    @property
    def ranks(self) -> list[int]:
        return [rank for run in self.runs for rank in range(*run)]


class Cell(NamedTuple):
    """A part of a wanted box. Each rank wants either all of it or none of it."""

    want: Want
    box: Box
    cohort: int | None  # None if no other rank wants it


class Shares(NamedTuple):
    """One rank's answer. Its `cells` cover those of its boxes that overlap another rank's."""

    cells: list[Cell]
    cohorts: list[Cohort]
    any_shared: bool  # whether any two ranks share a cell


def own_kinds(wanted: Mapping[int, Collection[Box]]) -> Kinds:
    kinds: dict[frozenset[Box], list[int]] = defaultdict(list)
    for array in sorted(wanted):
        kinds[frozenset(wanted[array])].append(array)
    return Kinds(list(kinds.values()))


def common_kinds(of_ranks: Sequence[Kinds]) -> Kinds:
    """Two arrays are of one kind only if they are of one kind on every rank."""
    places: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for own, ranks in with_senders(of_ranks):
        for kind, arrays in enumerate(own.arrays):
            for array in arrays:
                places[array].append((ranks[0], kind))
    kinds: dict[tuple[tuple[int, int], ...], list[int]] = defaultdict(list)
    for array, found in places.items():
        kinds[tuple(found)].append(array)
    return Kinds(list(kinds.values()))


def own_wants(wanted: Mapping[int, Collection[Box]], kinds: Kinds) -> Wants:
    boxes = (sorted(wanted.get(arrays[0], ())) for arrays in kinds.arrays)
    return Wants([Want(kind, box) for kind, own in enumerate(boxes) for box in own])


def shares_of(of_ranks: Sequence[Wants]) -> list[Shares]:
    """Each rank's answer."""
    distinct = with_senders(of_ranks)
    wanted: dict[int, dict[Box, list[int]]] = defaultdict(lambda: defaultdict(list))
    for wants, ranks in distinct:
        for kind, box in wants.boxes:
            wanted[kind][box] += ranks
    cohorts: dict[frozenset[int], int] = {}
    cells: dict[Want, list[Cell]] = defaultdict(list)
    for kind, ranks_of in wanted.items():
        for cell, boxes in _cells(ranks_of).items():
            holders = frozenset(chain.from_iterable(ranks_of[box] for box in boxes))
            cohort = cohorts.setdefault(holders, len(cohorts)) if len(holders) > 1 else None
            for want in (Want(kind, box) for box in boxes):
                cells[want].append(Cell(want, cell, cohort))
    described = [Cohort(number, _runs(sorted(ranks))) for ranks, number in cohorts.items()]
    answers: dict[int, Shares] = {}
    for wants, _ in distinct:
        own = list(_shared(cells[want] for want in wants.boxes))
        numbers = sorted({cell.cohort for cell in own if cell.cohort is not None})
        answers[id(wants)] = Shares(own, [described[n] for n in numbers], bool(cohorts))
    return [answers[id(wants)] for wants in of_ranks]


def _shared(of_boxes: Iterable[list[Cell]]) -> Iterator[Cell]:
    for cells in of_boxes:
        if any(cell.cohort is not None for cell in cells):
            yield from cells


def _cells(boxes: Collection[Box]) -> dict[Box, list[Box]]:
    """Cut overlapping boxes along each other's edges. Gives each cell with the boxes it is in."""
    uncut = {box: [box] for box in boxes}
    if len(boxes) == 1:
        return uncut
    corners = [corner for box in boxes for corner in (box.offset, box.stop)]
    cuts = list(zip(*corners, strict=True))
    grid = Grid.from_cuts(tuple(map(max, cuts)), cuts)
    spans = [grid.touched(box) for box in boxes]
    if sum(span.volume for span in spans) > max(_FEW_CELLS, _CELLS_PER_BOX * len(boxes)):
        return uncut
    inside = defaultdict(list)
    for box, span in zip(boxes, spans, strict=True):
        for position in span.points():
            inside[position].append(box)
    if all(len(each) == 1 for each in inside.values()):
        return uncut
    return {grid.box(position): each for position, each in inside.items()}


def _runs(ranks: list[int]) -> list[list[int]]:
    """Evenly spaced runs, so that a cohort on a mesh takes a few numbers whatever its size."""
    runs: list[range] = []
    for rank in ranks:
        if runs and (len(last := runs[-1]) == 1 or rank - last[-1] == last.step):
            runs[-1] = range(last.start, rank + 1, rank - last[-1])
        else:
            runs.append(range(rank, rank + 1))
    return [[run.start, run.stop, run.step] for run in runs]
