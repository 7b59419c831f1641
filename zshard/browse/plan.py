"""What a load onto a sharding would read."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from zshard.browse.display import Display, Shown, count, fold, format_bytes, format_shape
from zshard.engine.planner import cost_of
from zshard.engine.views import ShardedTree, ShardView
from zshard.errors import UnknownNameError, nearest
from zshard.geometry.box import Box
from zshard.geometry.sharding import Sharding

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Reading(NamedTuple):
    bytes_needed: int
    bytes_read: int
    requests: int


def _total(readings: list[Reading]) -> Reading:
    return Reading(*map(sum, zip(Reading(0, 0, 0), *readings, strict=True)))


class Plan(Shown):
    """The reads of a load, summed over its ranks. Making one reads no tensor data.

    Attributes:
        bytes_needed: The size of the shards that the ranks end up with.
        bytes_read: What they read for that, checksums included. Compressed tiles count as whole.
        requests: The number of ranges that they read.
        rules: The pattern of the rule that each tensor got, or None where it is replicated.
    """

    def __init__(self, tree: Any, sharding: Sharding, rank: int | None) -> None:
        sharded = ShardedTree(tree, sharding)
        self._arrays, self._assignment = sharded.arrays, sharded.assignment
        ranks = range(sharding.world_size) if rank is None else [rank]
        self._coordinates = {each: self._assignment.coordinate(each) for each in ranks}
        self.rules = dict(self._assignment.rules)
        known: dict[Hashable, Reading] = {}
        distinct: dict[Hashable, Reading] = {}  # tied names are read once
        self._readings: dict[str, Reading] = {}
        for name, array in self._arrays.items():
            layout = self._assignment.layouts[name]
            if (key := (array.read_signature, layout)) not in known:
                known[key] = self._reading(name)
            self._readings[name] = distinct[array, layout] = known[key]
        self.bytes_needed, self.bytes_read, self.requests = _total(list(distinct.values()))

    def _reading(self, name: str) -> Reading:
        shards = [self._assignment.shard(name, at) for at in self._coordinates.values()]
        views = {shard: ShardView(self._arrays[name], shard) for shard in set(shards)}
        readings = {shard: Reading(view.nbytes, *cost_of(view)) for shard, view in views.items()}
        return _total([readings[shard] for shard in shards])

    def plot(self, name: str, *, ax: Axes | None = None) -> Axes:
        """Draw one tensor's target shards over its stored chunks, with matplotlib."""
        from zshard.browse.plots import draw

        if name not in self._arrays:
            raise UnknownNameError(f"this plan has no tensor {name!r}{nearest(name, self._arrays)}")
        targets: dict[Box, list[int]] = {}
        for rank, coordinate in self._coordinates.items():
            for piece in self._assignment.shard(name, coordinate).pieces:
                targets.setdefault(piece.box, []).append(rank)
        return draw(name, self._arrays[name].grid, targets, ax)

    def _display(self) -> Display:
        sharding = self._assignment.sharding
        rules, rows = sharding.rules, []
        first = next(iter(self._coordinates.values()))
        kinds = {name: (array.shape, self.rules[name]) for name, array in self._arrays.items()}
        for label, names in fold(kinds).items():
            pattern, reading = self.rules[names[0]], _total([self._readings[n] for n in names])
            rule = "replicated" if pattern is None else f"{pattern}: {rules[pattern]}"
            shapes = self._arrays[names[0]].shape, self._assignment.shard(names[0], first).shape
            sizes = format_bytes(reading.bytes_needed), format_bytes(reading.bytes_read)
            rows.append([label, len(names), rule, " → ".join(map(format_shape, shapes)), *sizes])
        read = f"{format_bytes(self.bytes_read)} in {count(self.requests, 'request')}"
        if self.bytes_needed:
            read += f" ({self.bytes_read / self.bytes_needed:.2f}× what is needed)"
        mesh = " × ".join(f"{axis} {size}" for axis, size in sharding.mesh.items())
        facts = [("mesh", mesh), ("needed", format_bytes(self.bytes_needed)), ("read", read)]
        ranks = count(sharding.world_size, "rank")
        if len(self._coordinates) < sharding.world_size:
            ranks = f"rank {next(iter(self._coordinates))}"
        header = ["name", "tensors", "rule", "shape → first shard", "needed", "read"]
        return Display(f"Plan for {ranks}", facts, header, rows)
