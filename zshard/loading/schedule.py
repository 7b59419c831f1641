"""One rank's part in a collective load: what it reads alone, and the batches that it shares.

All ranks of a cohort cut their common cells into the same batches, and choose the same reader for
each window, so none of this is sent.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from operator import add
from typing import NamedTuple

from zshard.engine.array import Array
from zshard.engine.planner import Request
from zshard.engine.scheduler import ITEM_BYTES
from zshard.engine.views import ShardView
from zshard.geometry.box import Box
from zshard.loading.sharing import Cohort, Kinds, Shares

BATCH_BYTES = 32 << 20
_ALIGNMENT = 64


class Parcel(NamedTuple):
    """A window of an array, as it is stored, which one rank reads for its cohort."""

    array: Array
    box: Box
    size: int  # in a buffer
    distance: int  # how many places before this rank its reader is, around the cohort
    requests: list[Request]  # this rank's requests, each of which covers the whole window


class Batch(NamedTuple):
    """Parcels that a cohort passes around together, in order of their distance."""

    number: int  # within the cohort
    cohort: int
    ranks: list[int]
    place: int  # this rank's index in `ranks`
    parcels: list[Parcel]

    def size_within(self, distance: int) -> int:
        return sum(parcel.size for parcel in self.parcels if parcel.distance < distance)


class Schedule:
    """Only `arrays` are shared. All ranks list them in one order, with None for any they lack."""

    def __init__(self, arrays: Sequence[Array | None], requests: Iterable[Request]) -> None:
        self.alone: list[Request] = []
        self.batches: list[Batch] = []
        self.wanted: dict[int, dict[Box, list[Request]]] = {}
        self._arrays = {number: array for number, array in enumerate(arrays) if array is not None}
        numbers = {array: number for number, array in self._arrays.items()}
        for request in _of_whole_arrays(requests):
            if request.array in numbers and request.box.volume:
                boxes = self.wanted.setdefault(numbers[request.array], {})
                boxes.setdefault(request.box, []).append(request)
            else:
                self.alone.append(request)

    def divide(self, kinds: Kinds, shares: Shares, rank: int) -> None:
        """Fill in `alone` and `batches`."""
        shared: dict[int, dict[tuple[int, Box], list[Request]]] = defaultdict(dict)
        for want, box, cohort in shares.cells:
            for array in kinds.arrays[want.kind]:
                requests = self.wanted[array][want.box]
                if cohort is None:
                    self.alone += (narrowed(request, box) for request in requests)
                else:
                    shared[cohort].setdefault((array, box), []).extend(requests)
        for kind, box in {cell.want for cell in shares.cells}:
            for array in kinds.arrays[kind]:
                del self.wanted[array][box]
        for boxes in self.wanted.values():
            self.alone += (request for requests in boxes.values() for request in requests)
        for each in shares.cohorts:
            self.batches += self._batches(each, shared[each.number], rank)
        # Every rank keeps to one order of all batches, so none can wait for another in a circle.
        self.batches.sort(key=lambda batch: (batch.number, batch.cohort))

    def _batches(
        self, cohort: Cohort, cells: dict[tuple[int, Box], list[Request]], rank: int
    ) -> Iterator[Batch]:
        ranks = cohort.ranks
        place, count = ranks.index(rank), len(ranks)
        readers = [(0, turn, reader) for turn, reader in enumerate(_far_apart(count))]
        batches: list[list[Parcel]] = []
        room = 0
        for number, cell in sorted(cells):
            array = self._arrays[number]
            for window in array.windows(cell):
                box = window.target.shift(cell.offset)
                size = -(-box.volume * array.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
                work, turn, reader = readers[0]  # the one with the least to read so far
                heapq.heapreplace(readers, (work + size + ITEM_BYTES, turn, reader))
                if size > room:
                    batches.append([])
                    room = BATCH_BYTES
                room -= size
                # Each cohort starts with a different reader, so that the small cohorts' reads do
                # not all fall on one rank.
                distance = (place - reader - cohort.number) % count
                batches[-1].append(Parcel(array, box, size, distance, cells[number, cell]))
        for number, parcels in enumerate(batches):
            parcels.sort(key=lambda parcel: parcel.distance)
            yield Batch(number, cohort.number, ranks, place, parcels)


@cache
def _far_apart(count: int) -> list[int]:
    """Places in bit-reversed order. Readers that are far apart share out the forwarding too."""
    return sorted(range(count), key=lambda place: f"{place:032b}"[::-1])


def narrowed(request: Request, box: Box) -> Request:
    """The same request, for a smaller box inside its own."""
    start = box.relative_to(request.box.offset).shift(request.start).offset
    return request._replace(box=box, start=start)


def _of_whole_arrays(requests: Iterable[Request]) -> Iterator[Request]:
    for request in requests:
        if isinstance(request.array, ShardView):
            for array, box, at in request.array.beneath(request.box):
                start = tuple(map(add, request.start, at))
                yield request._replace(array=array, box=box, start=start)
        else:
            yield request
