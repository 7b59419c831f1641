"""What the planner reads from: an array, in any format, divided into chunks."""

from __future__ import annotations

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from zshard.engine.buffers import HostBuffer
from zshard.engine.executor.reads import check
from zshard.engine.records import Compute, ReadPattern, Record
from zshard.engine.scratch import WINDOW, NDArray
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.spec.dtypes import DType
from zshard.spec.manifest import Framework
from zshard.storage.store import Store
from zshard.tree import trees
from zshard.tree.trees import Path, Tree


class Cost(NamedTuple):
    nbytes: int
    requests: int

    @staticmethod
    def of(patterns: Iterable[ReadPattern]) -> Cost:
        lengths = [length for pattern in patterns for _, length in pattern.ranges]
        return Cost(sum(lengths), len(lengths))

    @staticmethod
    def total(costs: Iterable[Cost]) -> Cost:
        return Cost(*map(sum, zip((0, 0), *costs, strict=True)))


class Overlap(NamedTuple):
    """Elements that one chunk has in common with a box that is wanted."""

    position: Shape  # of the chunk, in the grid
    source: Box  # within the chunk
    target: Box  # within the box


class Array(ABC):
    """A stored array. It holds no open file, so it can be sent to a worker."""

    has_checksums = False

    def __init__(
        self, name: str, store: Store, dtype: DType, grid: Grid, framework: Framework
    ) -> None:
        self.name = name
        self.store = store
        self.dtype = dtype
        self.grid = grid
        self.framework = framework

    @cached_property
    def token(self) -> str:
        """Equal only for equal data. A path is not enough, since it may be overwritten."""
        return secrets.token_hex(16)

    @property
    def identity(self) -> str:
        """What ranks compare, to tell that they have the same array. It must be cheap to get."""
        return self.token

    @property
    def read_signature(self) -> Hashable:
        """Equal for arrays that divide into the same windows, at the same cost."""
        return self

    @property
    def shape(self) -> Shape:
        return self.grid.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def tile(self) -> Shape | None:
        """The unit that reads should not be cut inside, if there is one."""
        return None

    @abstractmethod
    def resolve(self, position: Shape, box: Box) -> Record:
        """The record for at most a window of one chunk. Finding it may read metadata."""

    def cost(self, position: Shape, boxes: list[Box]) -> Cost:
        """What reading these boxes of one chunk asks of the store."""
        return Cost(sum(box.volume for box in boxes) * self.dtype.itemsize, len(boxes))

    def verify(self, position: Shape) -> None:
        """Read one whole chunk, and check all that the format lets us check."""
        for window in self.windows(self.grid.box(position)):
            check(self.resolve(position, window.source))

    def overlaps(self, box: Box) -> Iterator[Overlap]:
        for position in self.grid.touched(box).points() if box.volume else ():
            chunk = self.grid.box(position)
            common = box.intersect(chunk)
            yield Overlap(
                position, common.relative_to(chunk.offset), common.relative_to(box.offset)
            )

    def windows(self, box: Box, itemsize: int | None = None) -> Iterator[Overlap]:
        """The overlaps, cut so that each fits a working buffer at `itemsize` bytes an element."""
        most, tile = WINDOW // (itemsize or self.dtype.itemsize), self.tile
        for position, source, target in self.overlaps(box):
            for part in source.split(most) if tile is None else source.split_on_tiles(tile, most):
                yield Overlap(position, part, part.relative_to(source.offset).shift(target.offset))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


class MemoryArray(Array):
    """An array that has already been read, such as one from inside a pickle."""

    def __init__(
        self, name: str, store: Store, data: NDArray, dtype: DType, framework: Framework
    ) -> None:
        super().__init__(name, store, dtype, Grid.regular(data.shape, data.shape), framework)
        self._data = HostBuffer(data, dtype)

    def resolve(self, position: Shape, box: Box) -> Compute:
        return Compute(partial(self._copy, box), (), box.size, self.dtype.itemsize)

    def _copy(self, box: Box, out: NDArray) -> None:
        np.copyto(out, self._data.fetch(box))


def arrays_in(tree: Tree) -> dict[str, Array]:
    """A tree's arrays by name. Tied names give the same object."""
    return {name: array for name, (_, array) in located_arrays(tree).items()}


def located_arrays(tree: Tree) -> dict[str, tuple[Path, Array]]:
    found = [(path, leaf) for path, leaf in trees.leaves(tree) if isinstance(leaf, Array)]
    return dict(zip(trees.unique_names(path for path, _ in found), found, strict=True))


class ArrayHandle:
    """An object that users hold in place of a stored array. A save streams from its `_array`."""

    _array: Array
