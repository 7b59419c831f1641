"""Which bytes of a chunk hold a box, and where they go. Arithmetic on shapes, with no I/O."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import mul
from typing import NamedTuple

from zshard.engine.records import Fetch, ReadPattern, Segment, Step
from zshard.engine.scratch import WINDOW
from zshard.geometry.box import Box, Shape, flat_index, row_major_strides
from zshard.spec.chunk import CHECKSUM, Tiling

# Reading over a smaller gap is cheaper than another request.
GAP_BYTES = 32 << 10
# A thin column has a segment for each row. Patterns as large as that are not cached.
_SEGMENTS_CACHED, _TILES_CACHED = 80, 512


class _Span(NamedTuple):
    """A box, and the run of bytes from its first element to its last."""

    box: Box
    start: int
    length: int


class _Run(NamedTuple):
    """Along one dim: `length` indices from `low`, in each of `tiles` tiles from `first`."""

    first: int
    tiles: int
    low: int
    length: int
    target: int  # where they start in the box that is read


def span_length(shape: Shape, strides: Shape, itemsize: int) -> int:
    """The bytes from a strided array's first element to the end of its last."""
    return itemsize + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def strided_pattern(strides: Shape, itemsize: int, box: Box, step_bytes: int) -> ReadPattern:
    """For a chunk of bare elements, as in safetensors."""
    cached = _cached_strided(strides, itemsize, box, step_bytes)
    segments = _strided_segments(strides, itemsize, box, step_bytes)
    return cached or _strided(itemsize, box, step_bytes, segments)


def tiled_pattern(tiling: Tiling, box: Box, step_bytes: int) -> ReadPattern:
    """For a chunk of checksummed tiles."""
    cached = _cached_tiled(tiling, box, step_bytes)
    return cached or _tiled(tiling, box, step_bytes, _tiled_segments(tiling, box))


def _if_few(segments: Iterator[Segment]) -> list[Segment] | None:
    first = list(itertools.islice(segments, _SEGMENTS_CACHED + 1))
    return first if len(first) <= _SEGMENTS_CACHED else None


@lru_cache(maxsize=512)
def _cached_strided(strides: Shape, itemsize: int, box: Box, step_bytes: int) -> ReadPattern | None:
    segments = _if_few(_strided_segments(strides, itemsize, box, step_bytes))
    return None if segments is None else _strided(itemsize, box, step_bytes, segments)


@lru_cache(maxsize=512)
def _cached_tiled(tiling: Tiling, box: Box, step_bytes: int) -> ReadPattern | None:
    if box.tiles(tiling.tile).volume > _TILES_CACHED:
        return None
    segments = _if_few(_tiled_segments(tiling, box))
    return None if segments is None else _tiled(tiling, box, step_bytes, segments)


def _strided(itemsize: int, box: Box, step_bytes: int, segments: Iterable[Segment]) -> ReadPattern:
    steps = [
        Step(group, size, merged((s.start, s.at, s.spacing) for s in group), [], [])
        for group, size in _fill_buffers(segments, step_bytes)
    ]
    ranges = [(fetch.offset, fetch.length) for step in steps for fetch in step.fetches]
    return ReadPattern(box.size, itemsize, steps, ranges)


def _tiled(tiling: Tiling, box: Box, step_bytes: int, segments: Iterable[Segment]) -> ReadPattern:
    sealed = tiling.tile_bytes + CHECKSUM.size
    offsets = {
        flat_index(tile, tiling.counts): flat_index(tile, tiling.stored) * sealed
        for tile in box.tiles(tiling.tile).points()
    }
    steps = []
    # The extra eighth leaves room for the tiles' own checksums.
    for group, size in _fill_buffers(segments, step_bytes + step_bytes // 8):
        tiles = list({tile for segment in group for tile in segment.tiles})
        fetches = tile_fetches(tiling, offsets, group)
        steps.append(Step(group, size, fetches, tiles, [offsets[tile] for tile in tiles]))
    ranges = [(fetch.offset, fetch.length) for step in steps for fetch in step.fetches]
    footer, (last, length) = math.prod(tiling.stored) * sealed, ranges[-1]
    if last + length == footer:
        with_footer = [*ranges[:-1], (last, length + tiling.tail_bytes)]
    else:
        with_footer = [(footer, tiling.tail_bytes), *ranges]
    return ReadPattern(box.size, tiling.itemsize, steps, ranges, footer, with_footer)


def _fill_buffers(segments: Iterable[Segment], most: int) -> Iterator[tuple[list[Segment], int]]:
    """Place segments end to end. Yields each buffer's worth of them, and the bytes they take."""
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


def tile_fetches(
    tiling: Tiling, offsets: Sequence[int] | Mapping[int, int], segments: list[Segment]
) -> list[Fetch]:
    """What to fetch for some segments, given where each uncompressed tile starts."""
    fetches = []
    for segment in segments:
        start, at, spacing = segment.start, segment.at, segment.spacing
        # A tile's own checksum follows it. Fetching that too makes whole tiles adjacent.
        length = spacing - (0 if segment.stop == tiling.tile_bytes else CHECKSUM.size)
        fetches += [
            (offsets[tile] + start, at + number * spacing, length)
            for number, tile in enumerate(segment.tiles)
        ]
    return merged(fetches)


def merged(fetches: Iterable[tuple[int, int, int]]) -> list[Fetch]:
    """Join the fetches that follow each other both in the chunk and in the buffer."""
    joined: list[Fetch] = []
    for offset, at, length in fetches:
        last = joined[-1] if joined else None
        if last and offset - last.offset == at - last.at == last.length:
            joined[-1] = Fetch(last.offset, last.at, last.length + length)
        else:
            joined.append(Fetch(offset, at, length))
    return joined


def _spans(box: Box, strides: Shape, itemsize: int, most: int) -> Iterator[_Span]:
    """Cut a box into spans of at most `most` bytes, and with no long gap inside."""
    length = span_length(box.size, strides, itemsize)
    if dims := [dim for dim, size in enumerate(box.size) if size > 1]:
        dim = max(dims, key=strides.__getitem__)
        inner = length - (box.size[dim] - 1) * strides[dim]
        sparse = strides[dim] - inner > GAP_BYTES
        if sparse or length > most:
            step = 1 if sparse or inner >= most else (most - inner) // strides[dim] + 1
            stop = box.stop[dim]
            for at in range(box.offset[dim], stop, step):
                yield from _spans(box.along(dim, at, min(step, stop - at)), strides, itemsize, most)
            return
    yield _Span(box, sum(map(mul, box.offset, strides)), length)


def _strided_segments(strides: Shape, itemsize: int, box: Box, most: int) -> Iterator[Segment]:
    for part, start, length in _spans(box, strides, itemsize, most):
        target = part.relative_to(box.offset)
        yield Segment(range(1), start, start + length, 0, length, 0, part.size, strides, target)


def _runs(offset: int, size: int, edge: int, most: int) -> Iterator[_Run]:
    at, stop = offset, offset + size
    while at < stop:
        first, low = divmod(at, edge)
        length = min(edge - low, stop - at)
        count = min((stop - at) // edge, most) if length == edge else 1
        yield _Run(first, count, low, length, at - offset)
        at += count * length


def _tiled_segments(tiling: Tiling, box: Box) -> Iterator[Segment]:
    strides = row_major_strides(tiling.tile, tiling.itemsize)
    last = len(strides) - 1
    in_one = span_length(tuple(map(min, box.size, tiling.tile)), strides, tiling.itemsize)
    abreast = max(WINDOW // (in_one if tiling.blocks > 1 else tiling.tile_bytes), 1)
    dims = zip(box.offset, box.size, tiling.tile, strict=True)
    runs = [list(_runs(*along, abreast if dim == last else 1)) for dim, along in enumerate(dims)]
    for corner in itertools.product(*runs):
        first = flat_index(tuple(run.first for run in corner), tiling.counts)
        tiles = range(first, first + (corner[-1].tiles if corner else 1))
        inside = Box(tuple(run.low for run in corner), tuple(run.length for run in corner))
        origin = tuple(run.target - run.low for run in corner)
        for span in _spans_in_tile(tiling, inside, strides):
            yield _segment(tiling, tiles, span, strides, span.box.shift(origin))


def _spans_in_tile(tiling: Tiling, box: Box, strides: Shape) -> Iterable[_Span]:
    if tiling.blocks > 1:
        return _spans(box, strides, tiling.itemsize, WINDOW)
    # A tile with one checksum is read whole, so cutting the box would only repeat that read.
    start = sum(map(mul, box.offset, strides))
    return [_Span(box, start, tiling.tile_bytes - start)]


def _segment(tiling: Tiling, tiles: range, span: _Span, strides: Shape, target: Box) -> Segment:
    """The same span of each tile, widened to whole blocks so that it can be checked."""
    start, stop = span.start - span.start % tiling.block, span.start + span.length
    stop = min(stop + -stop % tiling.block, tiling.tile_bytes)
    spacing, shape = stop - start + CHECKSUM.size, target.size
    if len(tiles) > 1:
        target = target.along(len(shape) - 1, target.offset[-1], len(tiles) * shape[-1])
        shape = (*shape[:-1], len(tiles), shape[-1])
        strides = (*strides[:-1], spacing, strides[-1])
    return Segment(tiles, start, stop, 0, spacing, span.start - start, shape, strides, target)
