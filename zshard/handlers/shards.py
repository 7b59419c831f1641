"""The part of a global tensor that this process holds, whatever library it comes from."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from operator import sub
from typing import TYPE_CHECKING, NamedTuple

from zshard.engine.array import Array
from zshard.engine.buffers import Buffer, Shifted, Source
from zshard.errors import MismatchError, ShardingError, listing
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.geometry.layout import Layout, Shard
from zshard.spec.dtypes import DType
from zshard.spec.manifest import Framework

if TYPE_CHECKING:
    import dask.array


class BufferPiece(NamedTuple):
    """A box of the global tensor, and where it starts in a buffer."""

    box: Box
    buffer: Buffer
    start: Shape

    @property
    def source(self) -> Source:
        """The buffer, addressed in the global tensor's coordinates."""
        return Shifted(self.buffer, tuple(map(sub, self.start, self.box.offset)))


def place(shard: Shard, buffer: Buffer) -> list[BufferPiece]:
    return [BufferPiece(box, buffer, local) for box, local in shard.pieces]


@dataclass(frozen=True, eq=False)
class Mesh:
    """The global ranks of a mesh, row-major. Instances are cached, and compare by identity."""

    ranks: Shape


class Lazy(NamedTuple):
    """A tensor that is not in memory. A save reads or computes it a chunk at a time."""

    source: Array | dask.array.Array
    grid: Grid
    token: str  # equal only for equal data


@dataclass(slots=True)
class LocalShards:
    """A tensor as a save or a load sees it: its global shape, and this rank's boxes in memory."""

    shape: Shape
    dtype: DType | None  # None if this rank holds no shard, and so cannot know
    framework: Framework
    pieces: list[BufferPiece]
    memory: Hashable  # equal for tied tensors: the same view of the same memory
    whole: bool = False  # an ordinary tensor, as opposed to shards that happen to cover one
    on_mesh: tuple[Mesh, Layout] | None = None
    trusted: bool = False  # its copies on other ranks are declared to be equal
    meta: bool = False  # it has a shape, but no memory yet
    lazy: Lazy | None = None  # takes the place of pieces

    @staticmethod
    def of_shards(
        name: str, shape: Shape, shards: list[tuple[Shape, LocalShards]], identity: int
    ) -> LocalShards:
        """Join whole tensors, each at its offset."""
        if not all(shard.whole and shard.lazy is None and not shard.meta for _, shard in shards):
            raise ShardingError(
                f"the shards of {name!r} must be ordinary tensors or arrays in memory"
            )
        found = {shard.dtype for _, shard in shards if shard.dtype is not None}
        if len(found) > 1:
            raise MismatchError(
                f"the shards of {name!r} differ in dtype: {listing(d.name for d in found)}"
            )
        pieces = [p._replace(box=p.box.shift(at)) for at, shard in shards for p in shard.pieces]
        memory = (shape, *((at, shard.memory) for at, shard in shards)) if pieces else identity
        framework = shards[0][1].framework if shards else "torch"
        return LocalShards(shape, next(iter(found), None), framework, pieces, memory)

    @staticmethod
    def of_lazy(lazy: Lazy, dtype: DType, framework: Framework) -> LocalShards:
        return LocalShards(lazy.grid.shape, dtype, framework, [], lazy.token, whole=True, lazy=lazy)

    @property
    def whole_grid(self) -> Grid:
        return Grid.regular(self.shape, self.shape) if self.lazy is None else self.lazy.grid
