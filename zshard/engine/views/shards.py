"""One rank's shard of an array, as an array of its own."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from zshard.engine.array import Array, Cost, Overlap, located_arrays
from zshard.engine.records import Record
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.geometry.layout import Shard
from zshard.geometry.sharding import Assignment, Sharding
from zshard.tree import trees
from zshard.tree.trees import Tree


class ShardView(Array):
    """Its overlaps name the chunks of the array beneath it."""

    def __init__(self, array: Array, shard: Shard) -> None:
        grid = Grid.regular(shard.shape, shard.shape)
        super().__init__(array.name, array.store, array.dtype, grid, array.framework)
        self._array, self._shard = array, shard

    @property
    def read_signature(self) -> Hashable:
        return self._array.read_signature, self._shard

    def beneath(self, box: Box) -> Iterator[tuple[Array, Box, Shape]]:
        """The boxes of the whole array that make up a box, and where each starts in it."""
        for piece in self._shard.pieces:
            local = Box(piece.local, piece.box.size).intersect(box)
            wanted = local.relative_to(piece.local).shift(piece.box.offset)
            yield self._array, wanted, local.relative_to(box.offset).offset

    def overlaps(self, box: Box) -> Iterator[Overlap]:
        for array, wanted, start in self.beneath(box):
            for position, source, target in array.overlaps(wanted):
                yield Overlap(position, source, target.shift(start))

    def windows(self, box: Box, itemsize: int | None = None) -> Iterator[Overlap]:
        for array, wanted, start in self.beneath(box):
            for position, source, target in array.windows(wanted, itemsize):
                yield Overlap(position, source, target.shift(start))

    def resolve(self, position: Shape, box: Box) -> Record:
        return self._array.resolve(position, box)

    def cost(self, position: Shape, boxes: list[Box]) -> Cost:
        return self._array.cost(position, boxes)


class ShardedTree:
    """A stored tree with a sharding's rules applied to its names."""

    def __init__(self, tree: Tree, sharding: Sharding) -> None:
        self._tree = tree
        located = located_arrays(tree)
        self.arrays = {name: array for name, (_, array) in located.items()}
        self.names = {path: name for name, (path, _) in located.items()}
        self.assignment = Assignment(sharding, {n: array.shape for n, array in self.arrays.items()})

    def views(self, rank: int) -> dict[str, ShardView]:
        """Each array as one rank holds it. Tied names with the same shard stay one object."""
        coordinate = self.assignment.coordinate(rank)
        made: dict[tuple[Array, Shard], ShardView] = {}
        views = {}
        for name, array in self.arrays.items():
            key = array, self.assignment.shard(name, coordinate)
            views[name] = made.get(key) or made.setdefault(key, ShardView(*key))
        return views

    def tree_of(self, rank: int) -> Tree:
        views = self.views(rank)

        def local(path: trees.Path, leaf: object) -> object:
            return views[self.names[path]] if isinstance(leaf, Array) else leaf

        return trees.map_leaves(local, self._tree, keep_groups=True)
