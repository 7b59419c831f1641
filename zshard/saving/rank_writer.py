"""One rank's part of a planned save: its chunks and its document."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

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
from zshard.saving.descriptions import path_of
from zshard.saving.messages import ArrayWriters, GlobalPlan, Written
from zshard.spec.array_spec import ArraySpec
from zshard.spec.builder import RankDocumentBuilder
from zshard.spec.manifest import ArrayEntry, Catalog
from zshard.tree import trees
from zshard.tree.trees import Path, name_of

if TYPE_CHECKING:
    import dask.array
    from distributed import Client

_LEAST_PACK_BYTES = 32 << 20
_PACKS_ON_A_CLUSTER = 8
# A later save copies a pack in one request, which must end in time and which S3 limits to 5 GB.
_LARGEST_COPIED_PACK = 1 << 30


class TakenOver(NamedTuple):
    """What an incremental save takes from its base. Arrays are given by their numbers."""

    unchanged: tuple[int, ...]
    reused: tuple[int, ...]  # the unchanged arrays that were linked, and need no writing
    packs: list[Packed]  # where this rank's chunks of the reused arrays are
    is_described: bool = False  # as in `Destination`


@lru_cache(maxsize=64)
def _replica_number(mesh: Mesh, layout: Layout, global_rank: int) -> int:
    coordinate, axes = unflatten(mesh.ranks.index(global_rank), layout.mesh), layout.replica_axes
    return flat_index(tuple(coordinate[a] for a in axes), tuple(layout.mesh[a] for a in axes))


@lru_cache(maxsize=256)
def _positions(spec: ArraySpec, box: Box) -> list[Shape]:
    return list(spec.grid.touched(box).points())


class RankWriter:
    """Writes one rank's chunks. `find` gives this rank's node for an id in the plan, or None."""

    def __init__(
        self, plan: GlobalPlan, find: Callable[[str], object], rank: int, global_rank: int
    ) -> None:
        self._rank, self._global_rank = rank, global_rank
        self._in_memory: list[ChunkWrite] = []
        self._streamed: list[ChunkWrite] = []  # read from another checkpoint, a window at a time
        self._dask_arrays: list[tuple[ArrayEntry, dask.array.Array]] = []

        self._is_incremental = plan.base is not None
        self._unchanged: set[str] = set()  # by folder
        self._reused_packs: list[Packed] = []
        self._bytes_reused = 0

        self.catalog = Catalog.from_json(plan.catalog, plan.save_id)
        self._entries = self.catalog.entries
        for entry, writers in zip(self._entries, plan.assignments.arrays, strict=True):
            if isinstance(shards := find(writers.node_id), LocalShards):
                self._add(entry, shards, partial(self._is_writer, shards, writers))

        self._document = RankDocumentBuilder[Hashable](plan.save_id, rank, plan.compression)
        self._document_tensors: dict[Hashable, LocalShards] = {}
        for sidecar in plan.assignments.sidecars:
            if sidecar.rank in (None, rank) and (node := find(sidecar.node_id)) is not None:
                tree = self._for_document(path_of(sidecar.node_id), node)
                self._document.add_value(sidecar.number, tree)
        for memory, entry in self._document.arrays().items():
            self._add(entry, self._document_tensors[memory], lambda _: True)

    @property
    def nbytes(self) -> int:
        in_chunks = sum(chunk.nbytes for chunk in self._in_memory + self._streamed)
        return in_chunks + sum(entry.spec.nbytes for entry, _ in self._dask_arrays)

    def _is_writer(self, shards: LocalShards, writers: ArrayWriters, box: Box) -> bool:
        if writers.replica is not None:
            assert shards.on_mesh is not None
            return _replica_number(*shards.on_mesh, self._global_rank) == writers.replica
        return all(w.rank == self._rank for w in writers.shared_boxes if w.offset == box.offset)

    def _add(self, entry: ArrayEntry, shards: LocalShards, writes: Callable[[Box], bool]) -> None:
        for piece in shards.pieces:
            if writes(piece.box):
                source, positions = piece.source, _positions(entry.spec, piece.box)
                self._in_memory += [ChunkWrite(entry, at, source) for at in positions]
        grid = entry.spec.grid
        if shards.lazy is None or not grid.size or not writes(Box.whole(shards.shape)):
            return
        if isinstance(array := shards.lazy.source, Array):
            stored = ArraySource(array, array.dtype)
            self._streamed += [ChunkWrite(entry, at, stored) for at in grid.positions()]
        else:
            self._dask_arrays.append((entry, array))

    def _for_document(self, base: Path, node: object) -> object:
        """A subtree, with each of its tensors added to this rank's document."""

        def replaced(below: Path, leaf: object) -> object:
            path = (*base, *below)
            if isinstance(leaf, PerRankTree):
                return self._for_document(path, leaf.tree)
            if not isinstance(leaf, LocalShards):
                return leaf
            if not leaf.whole or leaf.dtype is None:
                raise MismatchError(
                    f"{name_of(path)!r} is sharded, but the ranks disagree about what "
                    f"{name_of(base)!r} is; give it the same type and length on every rank"
                )
            self._document_tensors.setdefault(leaf.memory, leaf)
            grid = leaf.whole_grid
            return self._document.array(leaf.memory, path, leaf.dtype, grid, leaf.framework)

        return trees.map_leaves(replaced, node)

    def comparable(self, *, on_cluster: bool) -> dict[int, list[ChunkWrite]]:
        """The chunks that this process itself can hash, by the numbers of their arrays."""
        numbers = {entry.folder: number for number, entry in enumerate(self._entries)}
        chunks: dict[int, list[ChunkWrite]] = {}
        for chunk in self._in_memory + ([] if on_cluster else self._streamed):
            if not chunk.entry.scope:
                chunks.setdefault(numbers[chunk.entry.folder], []).append(chunk)
        return chunks

    def take_over(self, taken: TakenOver) -> int:
        """Leave out the reused arrays. Returns how many bytes that spares this rank."""
        before, reused = self.nbytes, {self._entries[number].folder for number in taken.reused}
        for chunks in (self._in_memory, self._streamed):
            chunks[:] = [chunk for chunk in chunks if chunk.entry.folder not in reused]
        self._unchanged = {self._entries[number].folder for number in taken.unchanged}
        self._reused_packs, self._bytes_reused = taken.packs, before - self.nbytes
        return self._bytes_reused

    def write(
        self, destination: Destination, advance: Advance, client: Client | None = None
    ) -> Written:
        """With a client, its workers write the tensors that are not in this rank's memory."""
        if client is None:
            packs = self._write(destination, self._in_memory + self._streamed, advance, None)
        else:
            packs = self._write(destination, self._in_memory, advance, None)
            repeatable = destination._replace(may_repeat=True)
            packs += self._write(repeatable, self._streamed, advance, client)
        if self._dask_arrays:
            packs += write_dask_arrays(self._dask_arrays, destination, advance, client)
        written = [pack for job in packs for pack in job]
        if self._document.values:
            write_rank_documents(destination, [self._document], written)
        return Written(written + self._reused_packs, self.nbytes, self._bytes_reused)

    def _write(
        self,
        destination: Destination,
        chunks: list[ChunkWrite],
        advance: Advance,
        client: Client | None,
    ) -> list[list[Packed]]:
        store, groups = destination.store, [chunks]
        task_bytes = store.task_bytes
        weight = sum(chunk.nbytes + ITEM_BYTES for chunk in chunks)
        if destination.packed:
            packs = store.streams if client is None else _PACKS_ON_A_CLUSTER
            task_bytes = max(weight // packs + 1, _LEAST_PACK_BYTES)
            if self._is_incremental and not store.is_folder:
                task_bytes = min(task_bytes, _LARGEST_COPIED_PACK)
            if self._unchanged:  # unchanged arrays get their own packs, for the next save to link
                groups = [[], []]
                for chunk in chunks:
                    groups[chunk.entry.folder in self._unchanged].append(chunk)
        elif store.is_folder and client is None:
            # Each task needs the GIL at its start and end, so each thread gets just one.
            task_bytes = max(weight // store.write_threads + 1, task_bytes)
        jobs = [job for group in groups for job in write_work(destination, group, task_bytes)]
        return run("write", jobs, threads=store.write_threads, client=client, advance=advance)
