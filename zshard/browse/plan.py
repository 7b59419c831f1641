"""A load onto a sharding, as data: what it reads, and the Dask graph that does so."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import dask.threaded
from dask.base import DaskMethodsMixin, replace_name_in_key
from dask.typing import Key
from dask.utils import format_bytes

from zshard.browse.display import Display, Row, Section, Shown, count, format_shape
from zshard.browse.folding import fold
from zshard.browse.overview import section_of
from zshard.browse.parts import Part, parts_of
from zshard.browse.plan_graph import PlanGraph, graph_of
from zshard.browse.plots.grid import draw
from zshard.engine.graph import Graph, fuse
from zshard.engine.planner import cost_of
from zshard.engine.views import ShardedTree, ShardView
from zshard.errors import UnknownNameError, nearest
from zshard.geometry.box import Box, Shape
from zshard.geometry.sharding import Sharding
from zshard.tree.trees import Tree

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class _Totals(NamedTuple):
    bytes_needed: int = 0
    bytes_read: int = 0
    requests: int = 0


def _sum(totals: Iterable[_Totals]) -> _Totals:
    return _Totals(*map(sum, zip(*totals, strict=True)))


class OverlapRow(NamedTuple):
    rank: int
    chunk: Shape
    source: tuple[slice, ...]
    target: tuple[slice, ...]
    nbytes: int


class OverlapRows(Shown, list[OverlapRow]):
    def __init__(self, name: str, rows: Iterable[OverlapRow]) -> None:
        super().__init__(rows)
        self._name = name

    def _display(self) -> Display:
        def text(box: tuple[slice, ...]) -> str:
            return "[" + ", ".join(f"{part.start}:{part.stop}" for part in box) + "]"

        rows = [
            [row.rank, row.chunk, text(row.source), text(row.target), format_bytes(row.nbytes)]
            for row in self
        ]
        title = f"{self._name}: {count(len(self), 'overlap')}"
        return Display(title, (), ["rank", "chunk", "source", "target", "size"], rows)


class Plan(Shown, DaskMethodsMixin):
    """The reads of a load, for one rank or for all. Making one reads no tensor data.

    It is a Dask collection, with a task for each overlap of a stored chunk with a rank's shard.
    `compute()` gives a dict from each rank to what `load_sharded(path, sharding=sharding,
    rank=rank)` returns. `visualize()`, `persist()` and `client.compute(plan)` work too.

    Attributes:
        bytes_needed: The size of the shards that the ranks end up with.
        bytes_read: What they read for that, checksums included. Compressed tiles count as whole.
        requests: The number of ranges that they read.
        rules: The pattern of the rule that each tensor got, or None where it is replicated.
    """

    def __init__(self, tree: Tree, sharding: Sharding, rank: int | None, saved_by: int) -> None:
        self._sharded, self._saved_by = ShardedTree(tree, sharding), saved_by
        self._arrays, self._assignment = self._sharded.arrays, self._sharded.assignment
        ranks = range(sharding.world_size) if rank is None else [rank]
        self._coordinates = {each: self._assignment.coordinate(each) for each in ranks}
        self.rules = dict(self._assignment.rules)
        known: dict[Hashable, _Totals] = {}
        distinct: dict[Hashable, _Totals] = {}  # tied names are read once
        self._totals: dict[str, _Totals] = {}
        for name, array in self._arrays.items():
            layout = self._assignment.layouts[name]
            if (key := (array.read_signature, layout)) not in known:
                known[key] = self._count(name)
            self._totals[name] = distinct[array, layout] = known[key]
        self.bytes_needed, self.bytes_read, self.requests = _sum(distinct.values())

    def _count(self, name: str) -> _Totals:
        shards = [self._assignment.shard(name, at) for at in self._coordinates.values()]
        views = {shard: ShardView(self._arrays[name], shard) for shard in set(shards)}
        totals = {shard: _Totals(view.nbytes, *cost_of(view)) for shard, view in views.items()}
        return _sum(totals[shard] for shard in shards)

    def _require(self, name: str) -> None:
        if name not in self._arrays:
            hint = nearest(str(name), self._arrays)
            raise UnknownNameError(f"this plan has no tensor {name!r}{hint}")

    def overlaps(self, name: str) -> list[OverlapRow]:
        """A row for each overlap of a tensor's chunks with its shards, as a named tuple.

        It has the `rank`, the `chunk`'s position in the grid, the slices of the whole tensor
        (`source`) and of the rank's shard (`target`), and their size (`nbytes`).
        """
        self._require(name)
        array, rows = self._arrays[name], []
        for rank, coordinate in self._coordinates.items():
            view = ShardView(array, self._assignment.shard(name, coordinate))
            for position, within, target in view.overlaps(Box.whole(view.shape)):
                source = within.shift(array.grid.box(position).offset)
                boxes = (tuple(map(slice, box.offset, box.stop)) for box in (source, target))
                nbytes = source.volume * array.dtype.itemsize
                rows.append(OverlapRow(rank, position, next(boxes), next(boxes), nbytes))
        return OverlapRows(name, rows)

    def plot(self, name: str, *, ax: Axes | None = None) -> Axes:
        """Draw one tensor's target shards over its stored chunks, with matplotlib."""
        self._require(name)
        targets: dict[Box, list[int]] = {}
        for rank, coordinate in self._coordinates.items():
            for piece in self._assignment.shard(name, coordinate).pieces:
                targets.setdefault(piece.box, []).append(rank)
        return draw(name, self._arrays[name].grid, targets, ax)

    @cached_property
    def _graph(self) -> PlanGraph:
        """Built on first use, since a plan for many ranks is mostly made for its totals."""
        return graph_of(self._sharded, self._coordinates, self._saved_by)

    def __dask_graph__(self) -> Graph:
        return self._graph.tasks

    def __dask_keys__(self) -> list[Key]:
        return self._graph.keys

    def __dask_tokenize__(self) -> Hashable:
        return self._graph.token

    __dask_optimize__ = staticmethod(fuse)
    __dask_scheduler__ = staticmethod(dask.threaded.get)

    def __dask_postcompute__(self) -> tuple[Callable[..., object], tuple[()]]:
        return self._graph.finish, ()

    def __dask_postpersist__(self) -> tuple[Callable[..., Plan], tuple[()]]:
        return self._with_tasks, ()

    def _with_tasks(self, tasks: Graph, *, rename: Mapping[str, str] | None = None) -> Plan:
        plan, keys = copy.copy(self), self._graph.keys
        if rename:
            keys = [replace_name_in_key(key, rename) for key in keys]
        plan._graph = self._graph._replace(tasks=tasks, keys=keys)
        return plan

    def _section(self, part: Part, parts: list[Part]) -> Section:
        rules, first = self._assignment.sharding.rules, next(iter(self._coordinates.values()))
        kinds = {name: (array.shape, self.rules[name]) for name, array in part.arrays.items()}
        rows: list[Row] = []
        for label, names in fold(kinds).items():
            pattern, totals = self.rules[names[0]], _sum([self._totals[n] for n in names])
            rule = "replicated" if pattern is None else rules[pattern]
            shapes = self._arrays[names[0]].shape, self._assignment.shard(names[0], first).shape
            sizes = format_bytes(totals.bytes_needed), format_bytes(totals.bytes_read)
            rows.append([label, len(names), rule, *map(format_shape, shapes), *sizes])
        replicated = sum(self.rules[name] is None for name in kinds)
        remark = count(len(kinds), "tensor") + (f", {replicated:,} replicated" * bool(replicated))
        return section_of(part, parts, remark, rows)

    def _display(self) -> Display:
        sharding, parts = self._assignment.sharding, parts_of(self._arrays)
        sections = [self._section(part, parts) for part in parts]
        read = f"{format_bytes(self.bytes_read)} in {count(self.requests, 'request')}"
        if self.bytes_needed:
            read += f" ({self.bytes_read / self.bytes_needed:.2f}× what is needed)"
        mesh = " × ".join(f"{axis} {size}" for axis, size in sharding.mesh.items())
        facts = [("mesh", mesh), ("needed", format_bytes(self.bytes_needed)), ("read", read)]
        ranks = count(sharding.world_size, "rank")
        if len(self._coordinates) < sharding.world_size:
            ranks = f"rank {next(iter(self._coordinates))}"
        header = ["name", "tensors", "rule", "shape", "first shard", "needed", "read"]
        rows = [row for section in sections for row in section.rows]
        # Patterns are as long as names, and would crowd the table.
        uses = Counter(self.rules.values())
        rules = [(pattern, rule, uses[pattern]) for pattern, rule in sharding.rules.items()]
        sections.append(
            Section("rules", f"{len(rules):,}", rules, header=["pattern", "rule", "tensors"])
        )
        details = [(pattern, f"{rule} for {count(n, 'tensor')}") for pattern, rule, n in rules]
        return Display(f"Plan for {ranks}", facts, header, rows, sections, details)
