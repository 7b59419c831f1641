"""An array that another library stored as shards, each a tensor of its own."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property

from zshard.engine.array import Array, Cost
from zshard.engine.records import Record
from zshard.errors import UnsupportedValueError
from zshard.formats.strided import token_of
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import grid_of_shards
from zshard.spec.dtypes import DType
from zshard.storage.store import Store


class ShardedArray(Array):
    def __init__(
        self,
        name: str,
        store: Store,
        dtype: DType,
        shape: Shape,
        boxes: Collection[Box],
        open_shard: Callable[[Box], Array],
        identity: object,
    ) -> None:
        """Raises ShardingError unless the boxes cover the shape exactly.

        `open_shard` gives an array of one chunk, and is called only for the shards that are read.
        `identity` is plain data that gives the shards' places and versions.
        """
        grid = grid_of_shards(name, shape, boxes)
        super().__init__(name, store, dtype, grid, "torch")
        self._boxes = {at: box for box in boxes if box.volume for at in grid.touched(box).points()}
        self._open_shard, self._identity = open_shard, identity
        self._opened: dict[Box, Array] = {}

    @cached_property
    def token(self) -> str:
        return token_of(self.store, "", self.name, self.dtype.name, self.shape, self._identity)

    def _shard(self, position: Shape) -> tuple[Array, Shape, Shape]:
        """The shard that holds a chunk, its own chunk's position, and where this one starts."""
        box = self._boxes[position]
        if box not in self._opened:
            self._opened[box] = self._open_shard(box)
        start = self.grid.box(position).relative_to(box.offset).offset
        return self._opened[box], (0,) * len(position), start

    def resolve(self, position: Shape, box: Box) -> Record:
        shard, only, start = self._shard(position)
        return shard.resolve(only, box.shift(start))

    def verify(self, position: Shape) -> None:
        with suppress(UnsupportedValueError):  # a shard that zshard cannot read is not damaged
            super().verify(position)

    def cost(self, position: Shape, boxes: list[Box]) -> Cost:
        shard, only, start = self._shard(position)
        return shard.cost(only, [box.shift(start) for box in boxes])
