"""One rank's share of a planned save: its chunks and its document."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

from zshard.engine.array import Array
from zshard.engine.planner import ArraySource
from zshard.engine.scheduler import ITEM_BYTES, Advance, run
from zshard.errors import MismatchError
from zshard.formats.native.output import write_rank_documents, write_work
from zshard.formats.native.writer import ChunkWrite, Destination, Packed
from zshard.geometry.box import Box, Shape, flat_index, unflatten
from zshard.geometry.layout import Layout
from zshard.handlers.markers import PerRankTree
from zshard.handlers.shards import LocalShards, Mesh
from zshard.saving.dask_arrays import write_dask_arrays
from zshard.saving.global_plan import GlobalPlan
from zshard.saving.local_plan import path_of
from zshard.spec import manifest, values
from zshard.spec.array_spec import ArraySpec
from zshard.spec.manifest import ArrayEntry, Catalog
from zshard.spec.values import Json
from zshard.tree import trees
from zshard.tree.trees import Path, name_of

_LEAST_PACK_BYTES = 32 << 20


@lru_cache(maxsize=64)
def _replica_number(mesh: Mesh, layout: Layout, global_rank: int) -> int:
    coordinate, axes = unflatten(mesh.ranks.index(global_rank), layout.mesh), layout.replica_axes
    return flat_index(tuple(coordinate[a] for a in axes), tuple(layout.mesh[a] for a in axes))


@lru_cache(maxsize=256)
def _positions(spec: ArraySpec, box: Box) -> list[Shape]:
    return list(spec.grid.touched(box).points())


class RankWriter:
    def __init__(
        self, orders: GlobalPlan, find: Callable[[str], Any], rank: int, global_rank: int
    ) -> None:
        self._compression = orders.compression
        self.chunks: list[ChunkWrite] = []
        self._stored: list[ChunkWrite] = []
        self._lazy: list[tuple[ArrayEntry, Any]] = []
        self._own = Catalog(orders.save_id, rank + 1)
        self._own_numbers: dict[Hashable, int] = {}
        records = Catalog.from_json(orders.catalog, orders.save_id).entries
        for entry, (node_id, writers) in zip(records, orders.arrays, strict=True):
            if isinstance(held := find(node_id), LocalShards):
                self._take(entry, held, partial(_writes, held, writers, rank, global_rank))
        self._values = {
            number: self._own_value(path_of(node_id), node)
            for number, (node_id, writer) in enumerate(orders.asides)
            if writer in (None, rank) and (node := find(node_id)) is not None
        }

    @property
    def nbytes(self) -> int:
        chunks = self.chunks + self._stored
        return sum(c.nbytes for c in chunks) + sum(r.spec.nbytes for r, _ in self._lazy)

    def _take(self, entry: ArrayEntry, held: LocalShards, writes: Callable[[Box], bool]) -> None:
        if held.lazy is not None and entry.spec.grid.size and writes(Box.whole(held.shape)):
            if isinstance(array := held.lazy.source, Array):
                stored, grid = ArraySource(array, array.dtype), entry.spec.grid
                self._stored += [ChunkWrite(entry, at, stored) for at in grid.positions()]
            else:
                self._lazy.append((entry, array))
        for piece in held.pieces:
            if writes(piece.box):
                source, positions = piece.source, _positions(entry.spec, piece.box)
                self.chunks += [ChunkWrite(entry, position, source) for position in positions]

    def _own_value(self, base: Path, node: Any) -> Json:
        def stored(path: Path, leaf: Any) -> Any:
            path = (*base, *path)
            if isinstance(leaf, PerRankTree):
                return values.Encoded(self._own_value(path, leaf.tree))
            if not isinstance(leaf, LocalShards):
                return leaf
            if not leaf.whole or leaf.dtype is None:
                raise MismatchError(
                    f"{name_of(path)!r} is sharded, but the ranks disagree about what "
                    f"{name_of(base)!r} is; give it the same type and length on every rank"
                )
            if leaf.memory not in self._own_numbers:
                number = self._own.add(
                    path, leaf.dtype, leaf.whole_grid, leaf.framework, self._compression
                )
                self._own_numbers[leaf.memory] = number
                self._take(self._own.entries[number], leaf, lambda _: True)
            return manifest.array_node(self._own_numbers[leaf.memory])

        return values.encode(trees.map_leaves(stored, node))

    def write(self, destination: Destination, advance: Advance, client: Any = None) -> list[Packed]:
        store = destination.store
        task_bytes = store.task_bytes
        if destination.packed:
            weight = sum(chunk.nbytes + ITEM_BYTES for chunk in self.chunks)
            task_bytes = max(weight // store.streams + 1, _LEAST_PACK_BYTES)
        jobs = write_work(destination, self.chunks, task_bytes)
        packs = run("write", jobs, threads=store.write_threads, advance=advance)
        if self._stored:
            remote = destination._replace(may_repeat=client is not None)
            jobs = write_work(remote, self._stored, max(task_bytes, store.task_bytes))
            packs += run("write", jobs, threads=store.write_threads, client=client, advance=advance)
        if self._lazy:
            packs += write_dask_arrays(self._lazy, destination, advance, client)
        written = [pack for job in packs for pack in job]
        if self._values:
            write_rank_documents(destination, [(self._own, self._values)], written)
        return written


def _writes(held: LocalShards, writers: Json, rank: int, global_rank: int, box: Box) -> bool:
    if "replica" in writers:
        assert held.on_mesh is not None
        return bool(_replica_number(*held.on_mesh, global_rank) == writers["replica"])
    return all(
        writer == rank for offset, writer in writers["copies"] if tuple(offset) == box.offset
    )
