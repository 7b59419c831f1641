"""A box: an offset and a size in a tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from operator import add, sub
from types import EllipsisType
from typing import NamedTuple

Shape = tuple[int, ...]
Slices = tuple[slice | EllipsisType, ...]


class Box(NamedTuple):
    offset: Shape
    size: Shape

    @staticmethod
    def whole(shape: Sequence[int]) -> Box:
        return Box((0,) * len(shape), tuple(shape))

    @property
    def stop(self) -> Shape:
        return tuple(map(add, self.offset, self.size))

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    @property
    def slices(self) -> Slices:
        """An index that gives a view of this box. The ellipsis keeps a 0-d view an array."""
        return (*map(slice, self.offset, self.stop), ...)

    def intersect(self, other: Box) -> Box:
        start = tuple(map(max, self.offset, other.offset))
        stop = map(min, self.stop, other.stop)
        return Box(start, tuple(max(0, length) for length in map(sub, stop, start)))

    def shift(self, by: Shape) -> Box:
        return Box(tuple(map(add, self.offset, by)), self.size)

    def relative_to(self, origin: Shape) -> Box:
        return Box(tuple(map(sub, self.offset, origin)), self.size)

    def along(self, dim: int, start: int, length: int) -> Box:
        """This box with one dim replaced."""
        return Box(
            (*self.offset[:dim], start, *self.offset[dim + 1 :]),
            (*self.size[:dim], length, *self.size[dim + 1 :]),
        )

    def points(self) -> Iterator[Shape]:
        return itertools.product(*map(range, self.offset, self.stop))

    def split(self, most: int) -> Iterator[Box]:
        """Cut into consecutive row-major runs of at most `most` elements (and at least one)."""
        volume = self.volume
        if volume <= max(most, 1):
            if volume:
                yield self
            return
        dim = next(d for d, length in enumerate(self.size) if length > 1)
        step = max(1, most // (volume // self.size[dim]))
        stop = self.stop[dim]
        for start in range(self.offset[dim], stop, step):
            yield from self.along(dim, start, min(step, stop - start)).split(most)

    def tiles(self, tile: Shape) -> Box:
        """The positions of the tiles that this box touches."""
        first = tuple(start // edge for start, edge in zip(self.offset, tile, strict=True))
        last = (-(-stop // edge) for stop, edge in zip(self.stop, tile, strict=True))
        return Box(first, tuple(map(sub, last, first)))

    def scale(self, tile: Shape) -> Box:
        """The elements that this box of tile positions covers."""
        return Box(
            tuple(start * edge for start, edge in zip(self.offset, tile, strict=True)),
            tuple(count * edge for count, edge in zip(self.size, tile, strict=True)),
        )

    def split_on_tiles(self, tile: Shape, most: int) -> Iterator[Box]:
        """Like `split`, but cut inside a tile only where one tile is itself too large."""
        if self.volume <= most:
            yield self
            return
        for group in self.tiles(tile).split(most // math.prod(tile)):
            yield from group.scale(tile).intersect(self).split(most)

    def __str__(self) -> str:
        return "[" + ", ".join(map("{}:{}".format, self.offset, self.stop)) + "]"


def row_major_strides(shape: Sequence[int], itemsize: int = 1) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(reversed(strides))


def flat_index(position: Shape, counts: Shape) -> int:
    index = 0
    for coordinate, count in zip(position, counts, strict=True):
        index = index * count + coordinate
    return index


def unflatten(index: int, counts: Sequence[int]) -> Shape:
    position = []
    for count in reversed(counts):
        index, coordinate = divmod(index, count)
        position.append(coordinate)
    return tuple(reversed(position))


def boxes_of_flat_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The boxes, in order, that make up elements `start` to `stop` of a flattened tensor."""
    strides = row_major_strides(shape)
    if not shape and start < stop:
        yield Box((), ())
        return
    while start < stop:
        position = unflatten(start, shape)
        dim = next(
            d for d, step in enumerate(strides) if start % step == 0 and step <= stop - start
        )
        length = min(shape[dim] - position[dim], (stop - start) // strides[dim])
        yield Box(position, (1,) * dim + (length, *shape[dim + 1 :]))
        start += length * strides[dim]
