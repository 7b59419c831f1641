"""One rank's share of a planned save: its chunks and its document."""

from __future__ import annotations

import base64
import sys
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from zshard.engine.buffers import HostBuffer
from zshard.engine.encoder import ChunkWrite
from zshard.engine.graph import ITEM_BYTES, Advance, Job, run
from zshard.engine.held import Held, Mesh, Placed
from zshard.engine.output import Options, write_jobs, write_rank_documents
from zshard.engine.writer import Destination, Packed
from zshard.errors import MismatchError, UnsupportedValueError
from zshard.format import manifest, values
from zshard.format import tree as trees
from zshard.format.manifest import Catalog, Record
from zshard.format.tree import Path, name_of
from zshard.format.values import Json
from zshard.geometry.box import Box, Shape, flat_index, unflatten
from zshard.geometry.layout import Layout
from zshard.state.assign import SavePlan
from zshard.state.capture import Own
from zshard.state.outline import path_of

_PACKS_PER_RANK = 2
_LEAST_PACK_BYTES = 32 << 20


class Orders(NamedTuple):
    """The part of a plan that every rank is sent, as JSON."""

    save_id: str
    ticket: str
    url: str
    packed: bool
    compression: str | None
    catalog: Json
    arrays: list[tuple[str, Json]]
    asides: list[tuple[str, int | None]]
    disagreements: list[str]

    @staticmethod
    def of(plan: SavePlan, save_id: str, ticket: str, url: str, options: Options) -> Orders:
        header = save_id, ticket, url, options.packed, options.compression
        return Orders(*header, plan.catalog.to_json(), plan.arrays, plan.asides, plan.disagreements)


@lru_cache(maxsize=64)
def _replica_number(mesh: Mesh, layout: Layout, global_rank: int) -> int:
    coordinate, axes = unflatten(mesh.ranks.index(global_rank), layout.mesh), layout.replica_axes
    return flat_index(tuple(coordinate[a] for a in axes), tuple(layout.mesh[a] for a in axes))


class Share:
    def __init__(
        self, orders: Orders, find: Callable[[str], Any], rank: int, global_rank: int
    ) -> None:
        self._compression = orders.compression
        self.chunks: list[ChunkWrite] = []
        self._lazy: list[tuple[Record, Any]] = []
        self._own = Catalog(orders.save_id, rank + 1)
        self._own_numbers: dict[Hashable, int] = {}
        records = Catalog.from_json(orders.catalog, orders.save_id).records
        for record, (node_id, writers) in zip(records, orders.arrays, strict=True):
            if isinstance(held := find(node_id), Held):
                self._take(record, held, partial(_writes, held, writers, rank, global_rank))
        self._values = {
            number: self._own_value(path_of(node_id), node)
            for number, (node_id, writer) in enumerate(orders.asides)
            if writer in (None, rank) and (node := find(node_id)) is not None
        }

    @property
    def nbytes(self) -> int:
        return sum(c.nbytes for c in self.chunks) + sum(r.form.nbytes for r, _ in self._lazy)

    def _take(self, record: Record, held: Held, writes: Callable[[Box], bool]) -> None:
        if held.lazy is not None and record.form.grid.size and writes(Box.whole(held.shape)):
            grid = record.form.grid
            self._lazy.append(
                (record, held.lazy.rechunk(tuple(map(grid.edges, range(len(grid.shape))))))
            )
        for piece in held.pieces:
            if writes(piece.box):
                source, positions = piece.source, record.form.grid.touched(piece.box).points()
                self.chunks += [ChunkWrite(record, position, source) for position in positions]

    def _own_value(self, base: Path, node: Any) -> Json:
        def stored(path: Path, leaf: Any) -> Any:
            path = (*base, *path)
            if isinstance(leaf, Own):
                return values.Encoded(self._own_value(path, leaf.tree))
            if not isinstance(leaf, Held):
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
                self._take(self._own.records[number], leaf, lambda _: True)
            return manifest.array_node(self._own_numbers[leaf.memory])

        return values.encode(trees.map_leaves(stored, node))

    def write(self, destination: Destination, advance: Advance, client: Any = None) -> list[Packed]:
        store = destination.store
        task_bytes = store.task_bytes
        if destination.packed:
            weight = sum(chunk.nbytes + ITEM_BYTES for chunk in self.chunks)
            task_bytes = max(weight // _PACKS_PER_RANK + 1, _LEAST_PACK_BYTES)
        jobs = write_jobs(destination, self.chunks, task_bytes)
        packs = run("write", jobs, threads=store.write_threads, advance=advance)
        if self._lazy:
            packs += self._write_lazy(destination, advance, client)
        written = [pack for job in packs for pack in job]
        if self._values:
            write_rank_documents(destination, [(self._own, self._values)], written)
        return written

    def _write_lazy(
        self, destination: Destination, advance: Advance, client: Any
    ) -> list[list[Packed]]:
        from dask.base import optimize

        if client is None and "distributed" in sys.modules:
            from distributed import futures_of

            if futures_of([lazy for _, lazy in self._lazy]):
                raise UnsupportedValueError("a Dask array was persisted on a cluster; pass client=")
        destination = destination._replace(may_repeat=client is not None)
        # Optimised together, so that work which several arrays share is done once.
        arrays = optimize(*(lazy for _, lazy in self._lazy))
        graphs = {id(graph): graph for graph in (array.__dask_graph__() for array in arrays)}
        inputs = {key: task for graph in graphs.values() for key, task in graph.items()}
        jobs = [
            Job(
                partial(_write_block, destination, record, position),
                record.form.grid.box(position).volume * record.form.dtype.itemsize,
                ((array.name, *position),),
            )
            for (record, _), array in zip(self._lazy, arrays, strict=True)
            for position in record.form.grid.positions()
        ]
        threads = destination.store.write_threads
        return run("write", jobs, threads=threads, client=client, advance=advance, inputs=inputs)


def _writes(held: Held, writers: Json, rank: int, global_rank: int, box: Box) -> bool:
    if "replica" in writers:
        assert held.on_mesh is not None
        return bool(_replica_number(*held.on_mesh, global_rank) == writers["replica"])
    return all(
        writer == rank for offset, writer in writers["copies"] if tuple(offset) == box.offset
    )


def _write_block(
    destination: Destination, record: Record, position: Shape, advance: Advance, block: Any
) -> list[Packed]:
    box, dtype, data = record.form.grid.box(position), record.form.dtype, np.asarray(block)
    if data.shape != box.size or data.dtype.newbyteorder("=") != dtype.numpy.newbyteorder("="):
        raise MismatchError(
            f"a block of the Dask array {record.folder!r} is {data.dtype} {data.shape}, but the "
            f"array declares {dtype.name} {box.size}; correct its dtype= or chunks="
        )
    source = Placed(box, HostBuffer(data, dtype), (0,) * data.ndim).source
    return destination.write([ChunkWrite(record, position, source)], advance)


def packs_to_json(packs: list[Packed]) -> Json:
    return [[*pack[:3], base64.b64encode(pack.entries).decode()] for pack in packs]


def packs_from_json(replies: list[Json]) -> Iterator[Packed]:
    for pack, scope, numbers, entries in (pack for reply in replies for pack in reply):
        yield Packed(pack, scope, numbers, base64.b64decode(entries))
