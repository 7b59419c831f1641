"""Chunk grids, and the check that a set of shards tiles a tensor."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zshard.errors import ShardingError
from zshard.geometry.box import Box, Shape

# Shards whose edges do not line up need many chunks. A grid over both bounds is refused.
_FEW_CHUNKS = 65_536
_CHUNKS_PER_SHARD = 16


@dataclass(frozen=True)
class Grid:
    """Where the chunks start along each dim. An evenly cut dim is a `range`."""

    shape: Shape
    starts: tuple[Sequence[int], ...]

    @staticmethod
    def regular(shape: Shape, steps: Sequence[int]) -> Grid:
        pairs = zip(shape, steps, strict=True)
        return Grid(shape, tuple(range(0, length, max(step, 1)) for length, step in pairs))

    @staticmethod
    def from_cuts(shape: Shape, cuts: Iterable[Iterable[int]]) -> Grid:
        """The coarsest grid that has a chunk boundary at every cut."""
        if 0 in shape:
            return Grid.regular(shape, shape)
        dims: list[Sequence[int]] = []
        for length, dim_cuts in zip(shape, cuts, strict=True):
            starts = sorted({0, *dim_cuts} - {length})
            even = range(0, length, starts[1] if len(starts) > 1 else length)
            dims.append(
                even if len(even) == len(starts) and list(even) == starts else tuple(starts)
            )
        return Grid(shape, tuple(dims))

    @cached_property
    def counts(self) -> Shape:
        return tuple(map(len, self.starts))

    @cached_property
    def size(self) -> int:
        return math.prod(self.counts)

    @cached_property
    def steps(self) -> Shape | None:
        """The chunk shape if the grid is regular, where only the last chunk may be short."""
        steps = tuple(starts.step for starts in self.starts if isinstance(starts, range))
        return steps if len(steps) == len(self.shape) else None

    def edges(self, dim: int) -> Shape:
        bounds = [*self.starts[dim], self.shape[dim]]
        return tuple(stop - start for start, stop in itertools.pairwise(bounds))

    @property
    def chunks(self) -> tuple[Shape, ...]:
        """The edges along every dim, in the form that Dask arrays have."""
        return tuple(self.edges(dim) or (0,) for dim in range(len(self.shape)))

    def positions(self) -> Iterator[Shape]:
        return Box.whole(self.counts).points()

    def box(self, position: Shape) -> Box:
        offset, size = [], []
        for index, starts, length in zip(position, self.starts, self.shape, strict=True):
            offset.append(starts[index])
            size.append((starts[index + 1] if index + 1 < len(starts) else length) - starts[index])
        return Box(tuple(offset), tuple(size))

    def touched(self, box: Box) -> Box:
        """The positions of the chunks that a non-empty box overlaps."""
        first = [
            bisect_right(starts, at) - 1 for starts, at in zip(self.starts, box.offset, strict=True)
        ]
        last = map(bisect_left, self.starts, box.stop)
        return Box(tuple(first), tuple(b - a for a, b in zip(first, last, strict=True)))


def grid_of_shards(name: str, shape: Shape, boxes: Collection[Box]) -> Grid:
    """The coarsest grid that follows distinct shards, which must cover the tensor exactly."""
    shards = [box for box in boxes if box.volume]
    for box in shards:
        check_bounds(name, shape, box)
    cuts = [
        [at for box in shards for at in (box.offset[d], box.stop[d])] for d in range(len(shape))
    ]
    grid = Grid.from_cuts(shape, cuts)
    if grid.size > max(_FEW_CHUNKS, _CHUNKS_PER_SHARD * len(shards)):
        raise ShardingError(
            f"the {len(shards):,} shards of {name!r} would need {grid.size:,} chunks, because "
            "their edges do not line up; cut the tensor along fewer lines"
        )
    owners = np.full(grid.counts, -1, np.int32)
    for number, box in enumerate(shards):
        cells = owners[grid.touched(box).slices]
        if (other := int(cells.max())) >= 0:
            raise ShardingError(
                f"shards {shards[other]} and {box} of {name!r} overlap in "
                f"{box.intersect(shards[other])}; shards must be disjoint or exact copies"
            )
        cells[...] = number
    if (owners < 0).any():
        hole = grid.box(tuple(int(index) for index in np.argwhere(owners < 0)[0]))
        raise ShardingError(
            f"the shards of {name!r}, of shape {shape}, leave a hole at {hole}; "
            "every element must be held by a rank that takes part in the save"
        )
    return grid


def check_bounds(name: str, shape: Shape, box: Box) -> None:
    if not len(box.offset) == len(box.size) == len(shape):
        raise ShardingError(
            f"a shard of {name!r} has offset {box.offset} and shape {box.size}, "
            f"but the tensor, of shape {shape}, has {len(shape)} dims"
        )
    if box.volume and box.intersect(Box.whole(shape)) != box:
        raise ShardingError(f"shard {box} of {name!r} leaves the bounds of its shape {shape}")
