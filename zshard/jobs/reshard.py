"""reshard: a new checkpoint from any source, with other chunks, names, dtypes or layout."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from zshard.browse.checkpoint import Checkpoint
from zshard.engine.array import Array
from zshard.engine.planner import ArraySource
from zshard.engine.progress import Progress, reporting
from zshard.engine.scheduler import check_client, run
from zshard.engine.views import ShardedTree
from zshard.formats.contents import RankValues
from zshard.formats.detect import open_contents
from zshard.formats.native.output import (
    Options,
    Output,
    encode_attrs,
    new_save_id,
    write_rank_documents,
    write_work,
)
from zshard.formats.native.writer import ChunkWrite
from zshard.geometry.grid import Grid
from zshard.geometry.sharding import Sharding
from zshard.spec import dtypes, limits, manifest, values
from zshard.spec.dtypes import DType
from zshard.spec.manifest import Catalog
from zshard.spec.values import Encoded, Json
from zshard.storage.locate import Location, StorageOptions, locate, locate_second
from zshard.tree import trees
from zshard.tree.selection import Rename, Select, Selection
from zshard.tree.trees import Path

_LEAST_PACK_BYTES = 64 << 20
_LEAST_PACKS = 8  # so that a checkpoint for few ranks is still written in parallel


def reshard(
    path: Location,
    dst: Location,
    sharding: Sharding | None = None,
    *,
    select: Select = None,
    rename: Rename = None,
    dtype: Any = None,
    compression: str | None = None,
    layout: str = "plain",
    overwrite: bool = False,
    client: Any = None,
    storage_options: StorageOptions = None,
    dst_storage_options: StorageOptions = None,
    progress: Progress = None,
) -> Checkpoint:
    """Copy a checkpoint in any format to a new zshard checkpoint, and return it, opened.

    Data streams from storage to storage in bounded memory, and `dst` appears whole or not at all.

    Args:
        path: The source, as for `load_sharded`.
        dst: Where to write.
        sharding: Its shards become the chunks. Without it, each tensor keeps its own.
        select: One or more patterns for the stored names to copy.
        rename: A function from stored names to new ones, or a dict of prefixes.
        dtype: The type to cast floating-point tensors to.
        compression: `"lz4"` or `"zstd"`.
        layout: `"plain"` or `"packed"`.
        overwrite: Atomically replace a checkpoint at `dst`, which may be the source.
        client: A `distributed.Client` whose workers do the work, instead of this process's threads.
        storage_options: Settings and credentials for the source's object store.
        dst_storage_options: The same for `dst`. By default, `storage_options`.
        progress: True for a bar, or a function of bytes done and bytes in all.
    """
    check_client(client)
    options, cast_to = Options(overwrite, compression, layout), dtypes.float_option(dtype)
    target = locate_second(dst, dst_storage_options, storage_options)
    contents = open_contents(locate(path, storage_options))
    stored = contents.view(Selection(select, rename))
    copy = _Copy(stored, sharding, cast_to, compression)
    attrs, total = encode_attrs(contents.attrs), sum(chunk.nbytes for chunk in copy.chunks)
    task_bytes = min(target.task_bytes, contents.store.task_bytes)
    if options.packed:
        writers = max(
            contents.world_size if sharding is None else sharding.world_size, _LEAST_PACKS
        )
        task_bytes = max(total // writers, _LEAST_PACK_BYTES)

    output = Output(target, copy.save_id, copy.catalog, options, on_cluster=client is not None)
    try:
        jobs = write_work(output.destination, copy.chunks, task_bytes)
        with reporting(progress, "reshard", total) as advance:
            written = run(
                "reshard", jobs, threads=target.write_threads, client=client, advance=advance
            )
        packs = [pack for job in written for pack in job]
        documents = [(copy.own[rank], stored) for rank, stored in copy.aside.items()]
        write_rank_documents(output.destination, documents, packs)
        output.commit(
            copy.tree, attrs, contents.world_size, packs, bool(documents), contents.text_keys
        )
    except BaseException:
        output.abort(writers_stopped=client is None)
        raise
    return Checkpoint(open_contents(target))


class _Copy:
    """The new checkpoint's tree and records, and the chunk writes that fill it."""

    def __init__(
        self, stored: Any, sharding: Sharding | None, dtype: DType | None, compression: str | None
    ) -> None:
        self.save_id = new_save_id()
        self.catalog = Catalog(self.save_id)
        self.own: dict[int, Catalog] = {}
        self.aside: dict[int, dict[int, Json]] = defaultdict(dict)
        self.chunks: list[ChunkWrite] = []
        self._sharded = None if sharding is None else ShardedTree(stored, sharding)
        self._dtype, self._compression = dtype, compression
        self._numbers: dict[tuple[int, Array, Grid], int] = {}
        self._values = 0
        self.tree = values.encode(self._node(stored, ()))

    def _node(self, node: Any, path: Path) -> Any:
        if isinstance(node, Array):
            return self._array(self.catalog, path, node, self._grid(path, node))
        if type(node) is RankValues:
            return manifest.per_rank_node(self._put_aside(path, node), node)
        members = trees.children(node)
        if members and (
            not path or trees.holds(node, lambda leaf: isinstance(leaf, Array | RankValues))
        ):
            return trees.rebuild(
                node, [(key, self._node(member, (*path, key))) for key, member in members]
            )
        encoded = values.encode(node, path)
        if len(values.canonical(encoded)) <= limits.INLINE_VALUE_BYTES:
            return Encoded(encoded)
        return manifest.large_value_node(self._put_aside(path, {0: node}), 0)

    def _grid(self, path: Path, array: Array) -> Grid:
        if self._sharded is None:
            return array.grid
        return self._sharded.assignment.layouts[self._sharded.names[path]].grid(array.shape)

    def _put_aside(self, path: Path, by_rank: Any) -> int:
        for rank, value in by_rank.items():
            catalog = self.own.setdefault(rank, Catalog(self.save_id, rank + 1))

            def own(below: Path, leaf: Any, catalog: Catalog = catalog) -> Any:
                if not isinstance(leaf, Array):
                    return leaf
                return self._array(catalog, (*path, *below), leaf, leaf.grid)

            self.aside[rank][self._values] = values.encode(trees.map_leaves(own, value))
        self._values += 1
        return self._values - 1

    def _array(self, catalog: Catalog, path: Path, array: Array, grid: Grid) -> Encoded:
        if (key := (catalog.scope, array, grid)) not in self._numbers:
            dtype = dtypes.after_option(array.dtype, self._dtype)
            number = self._numbers[key] = catalog.add(
                path, dtype, grid, array.framework, self._compression
            )
            entry, source = catalog.entries[number], ArraySource(array, dtype)
            self.chunks += [ChunkWrite(entry, position, source) for position in grid.positions()]
        return manifest.array_node(self._numbers[key])
