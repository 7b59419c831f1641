"""Which runs of bytes hold a box, and where in a buffer they go. Pure arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from operator import itemgetter, mul
from typing import Any, NamedTuple

from zshard.engine.scratch import WINDOW
from zshard.geometry.box import Box, Shape, flat_index, row_major_strides
from zshard.spec.chunk import CHECKSUM, Tiling
from zshard.storage.store import Range

# Reading over a smaller gap is cheaper than another request.
_GAP_BYTES = 32 << 10
_SEGMENTS_KEPT, _TILES_KEPT = 80, 512

Offsets = Sequence[int] | dict[int, int]  # in a chunk, by tile


class Span(NamedTuple):
    box: Box
    start: int
    length: int


def _length(shape: Shape, strides: Shape, itemsize: int) -> int:
    return itemsize + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def spans(box: Box, strides: Shape, itemsize: int, most: int) -> Iterator[Span]:
    """Cut a box of strided bytes into dense runs of at most `most` bytes."""
    start = sum(map(mul, box.offset, strides))
    length = _length(box.size, strides, itemsize)
    dims = [dim for dim, size in enumerate(box.size) if size > 1]
    if dims:
        dim = max(dims, key=strides.__getitem__)
        inner = length - (box.size[dim] - 1) * strides[dim]
        sparse = strides[dim] - inner > _GAP_BYTES
        if sparse or length > most:
            step = 1 if sparse or inner >= most else (most - inner) // strides[dim] + 1
            for at in range(box.offset[dim], box.stop[dim], step):
                slab = box.along(dim, at, min(step, box.stop[dim] - at))
                yield from spans(slab, strides, itemsize, most)
            return
    yield Span(box, start, length)


class Segment(NamedTuple):
    """The same whole blocks from each of some tiles that lie side by side.

    They are read to evenly spaced places in a buffer, so that one strided copy moves them all and
    writes the destination in order. That is 1.6 times as fast as a copy for each tile.
    """

    tiles: range
    start: int
    stop: int
    at: int  # in the buffer
    spacing: int
    skip: int  # from `at` to the first element wanted
    shape: Shape
    strides: Shape
    destination: tuple[Any, ...]


class _Run(NamedTuple):
    """Along one dim: `tiles` tiles from `first`, the same slice of each, going to `out`."""

    first: int
    tiles: int
    low: int
    length: int
    out: int


def _runs(offset: int, size: int, edge: int, most: int) -> Iterator[_Run]:
    at, stop = offset, offset + size
    while at < stop:
        first, low = divmod(at, edge)
        length = min(edge - low, stop - at)
        count = min((stop - at) // edge, most) if length == edge else 1
        yield _Run(first, count, low, length, at - offset)
        at += count * length


class Step(NamedTuple):
    """What is fetched, checked and copied at one time."""

    segments: list[Segment]
    size: int  # in the buffer
    offsets_in: Callable[[Offsets], Any]  # picks out those of its tiles
    usual_offsets: Any
    usual_reads: list[list[int]]

    def reads(self, tiling: Tiling, offsets: Offsets) -> list[list[int]]:
        """Where its uncompressed tiles are read from and to, given a chunk's index."""
        usual = self.offsets_in(offsets) == self.usual_offsets
        return self.usual_reads if usual else _reads(tiling, offsets, self.segments)


class Steps(NamedTuple):
    """How to read a box of a chunk, and where zshard's writer puts it when uncompressed."""

    tiling: Tiling
    steps: list[Step]
    ranges: list[Range]
    tail_at: int  # the offset of the footer and index
    with_tail: list[Range]  # the ranges, and those


def steps(tiling: Tiling, box: Box, step_bytes: int) -> Steps:
    known = _remembered(tiling, box, step_bytes)
    return known or _steps(tiling, box, step_bytes, _segments(tiling, box))


@lru_cache(maxsize=512)
def _remembered(tiling: Tiling, box: Box, step_bytes: int) -> Steps | None:
    """A model repeats its shapes. A thin column's segments, one a row, are too many to keep."""
    if box.tiles(tiling.tile).volume > _TILES_KEPT:
        return None
    first = list(itertools.islice(_segments(tiling, box), _SEGMENTS_KEPT + 1))
    return _steps(tiling, box, step_bytes, first) if len(first) <= _SEGMENTS_KEPT else None


def _steps(tiling: Tiling, box: Box, step_bytes: int, segments: Iterable[Segment]) -> Steps:
    sealed = tiling.tile_bytes + CHECKSUM.size
    offsets = {
        flat_index(tile, tiling.counts): flat_index(tile, tiling.stored) * sealed
        for tile in box.tiles(tiling.tile).points()
    }
    steps = []
    for group, size in _groups(segments, step_bytes + (step_bytes >> 3)):
        pick = itemgetter(*{tile for segment in group for tile in segment.tiles})
        steps.append(Step(group, size, pick, pick(offsets), _reads(tiling, offsets, group)))
    ranges = [(start, length) for step in steps for start, _, length in step.usual_reads]
    if sum(ranges[-1]) == (end := math.prod(tiling.stored) * sealed):
        with_tail = [*ranges[:-1], (ranges[-1][0], ranges[-1][1] + tiling.tail_bytes)]
    else:
        with_tail = [(end, tiling.tail_bytes), *ranges]
    return Steps(tiling, steps, ranges, end, with_tail)


def _groups(segments: Iterable[Segment], most: int) -> Iterator[tuple[list[Segment], int]]:
    """Segments placed end to end in a buffer until it is full, and the bytes that they take."""
    group: list[Segment] = []
    used = 0
    for segment in segments:
        size = segment.spacing * len(segment.tiles)
        if group and used + size > most:
            yield group, used
            group, used = [], 0
        group.append(segment._replace(at=used))
        used += size
    yield group, used


def _reads(tiling: Tiling, offsets: Offsets, segments: list[Segment]) -> list[list[int]]:
    reads = []
    for tiles, skipped, stop, at, spacing, *_ in segments:
        # A tile's own checksum follows it. Reading that too makes whole tiles adjacent.
        length = spacing - (0 if stop == tiling.tile_bytes else CHECKSUM.size)
        reads += [(offsets[t] + skipped, at + i * spacing, length) for i, t in enumerate(tiles)]
    return merged(reads)


def merged(reads: Iterable[tuple[int, int, int]]) -> list[list[int]]:
    """Join neighbours among reads: an offset in the chunk, one in the buffer, and a length."""
    ranges: list[list[int]] = []
    end = at_end = -1
    for start, at, length in reads:
        if start == end and at == at_end:
            ranges[-1][2] += length
        else:
            ranges.append([start, at, length])
        end, at_end = start + length, at + length
    return ranges


def _segments(tiling: Tiling, box: Box) -> Iterator[Segment]:
    strides = row_major_strides(tiling.tile, tiling.itemsize)
    last = len(strides) - 1
    dims = zip(box.offset, box.size, tiling.tile, strict=True)
    in_one = _length(tuple(map(min, box.size, tiling.tile)), strides, tiling.itemsize)
    abreast = max(WINDOW // (in_one if tiling.blocks > 1 else tiling.tile_bytes), 1)
    runs = [list(_runs(*along, abreast if dim == last else 1)) for dim, along in enumerate(dims)]
    for corner in itertools.product(*runs):
        first = flat_index(tuple(run.first for run in corner), tiling.counts)
        count = corner[-1].tiles if corner else 1
        inside = Box(tuple(run.low for run in corner), tuple(run.length for run in corner))
        # A block that is a whole tile is read whole, so cutting it up would only repeat the read.
        pieces = spans(inside, strides, tiling.itemsize, WINDOW)
        for span in pieces if tiling.blocks > 1 else [_whole(inside, strides, tiling)]:
            start = span.start - span.start % tiling.block
            stop = span.start + span.length
            stop = min(stop + -stop % tiling.block, tiling.tile_bytes)
            spacing = stop - start + CHECKSUM.size
            out = span.box.relative_to(inside.offset).shift(tuple(run.out for run in corner))
            shape, steps = out.size, strides
            if count > 1:
                shape = (*shape[:-1], count, shape[-1])
                steps = (*strides[:-1], spacing, strides[-1])
                out = out.along(last, out.offset[-1], count * out.size[-1])
            tiles = range(first, first + count)
            yield Segment(
                tiles, start, stop, 0, spacing, span.start - start, shape, steps, out.slices
            )


def _whole(box: Box, strides: Shape, tiling: Tiling) -> Span:
    start = sum(map(mul, box.offset, strides))
    return Span(box, start, tiling.tile_bytes - start)
