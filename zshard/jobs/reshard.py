"""reshard: a new checkpoint from any source, with other chunks, names, dtypes or layout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from zshard.browse.checkpoint import Checkpoint, Source, contents_of
from zshard.engine.array import Array
from zshard.engine.planner import ArraySource
from zshard.engine.progress import Progress, reporting
from zshard.engine.scheduler import check_client, run
from zshard.engine.views import ShardedTree
from zshard.errors import listing, warn
from zshard.formats.casts import CastRules, Casts
from zshard.formats.contents import RankValues
from zshard.formats.detect import open_contents
from zshard.formats.hub.folder import other_tensor_files
from zshard.formats.native.output import (
    Options,
    Output,
    write_rank_documents,
    write_work,
)
from zshard.formats.native.writer import ChunkWrite
from zshard.formats.roles import Roles
from zshard.formats.side_files import carry, names_to_carry
from zshard.geometry.grid import Grid
from zshard.geometry.sharding import Sharding
from zshard.spec import values
from zshard.spec.builder import (
    ManifestBuilder,
    RankDocumentBuilder,
    SidecarNode,
    encode_attrs,
    encode_metrics,
    fits_inline,
)
from zshard.spec.dtypes import DType
from zshard.spec.files import FileEntry
from zshard.spec.values import Encoded
from zshard.storage.locate import Location, StorageOptions, locate, second_options
from zshard.tree import trees
from zshard.tree.selection import Rename, Select, Selection
from zshard.tree.trees import Path

if TYPE_CHECKING:
    from distributed import Client

_LEAST_PACK_BYTES = 64 << 20
_LEAST_PACKS = 8  # so that a checkpoint for few ranks is still written in parallel


def reshard(
    path: Source,
    dst: Location,
    sharding: Sharding | None = None,
    *,
    select: Select = None,
    rename: Rename = None,
    dtype: object = None,
    compression: str | None = None,
    layout: str = "plain",
    overwrite: bool = False,
    client: Client | None = None,
    storage_options: StorageOptions = None,
    dst_storage_options: StorageOptions = None,
    progress: Progress = None,
) -> Checkpoint:
    """Copy a checkpoint in any format to a new zshard checkpoint, and return it, opened.

    Data streams from storage to storage in bounded memory, and `dst` appears whole or not at all.
    The source's `files`, such as its config, come along.

    Args:
        path: The source, as for `load_sharded`.
        dst: Where to write.
        sharding: Its shards become the chunks. Without it, each tensor keeps its own.
        select: The stored names to copy: one or more patterns, or a function of the name.
        rename: A function from stored names to new ones, or a dict of prefixes.
        dtype: The type to cast floating-point weights to, or a dict from patterns to types.
            Step counts, settings, and quantized weights with their scales stay as they are.
        compression: `"lz4"` or `"zstd"`.
        layout: `"plain"` or `"packed"`.
        overwrite: Atomically replace a checkpoint at `dst`, which may be the source.
        client: A `distributed.Client` whose workers do the work, instead of this process's threads.
        storage_options: Settings and credentials for the source's object store.
        dst_storage_options: The same for `dst`. By default, `storage_options`.
        progress: True for a bar, or a function of bytes done and bytes in all.
    """
    check_client(client)
    options, rules = Options(overwrite, compression, layout), CastRules(dtype)
    target = locate(dst, second_options(dst_storage_options, storage_options))
    contents = contents_of(path, storage_options)
    stored = contents.view(Selection(select, rename))
    manifest = ManifestBuilder[_Rechunked](
        world_size=contents.world_size,
        packed=options.packed,
        compression=compression,
        attrs=encode_attrs(contents.attrs),
        text_keys=contents.text_keys,
    )
    manifest.metrics = encode_metrics(contents.metrics)
    copy = _Copy(manifest, stored, sharding, rules.apply(Roles(contents.tree, stored, None)))
    chunks = copy.chunks()
    total = sum(chunk.nbytes for chunk in chunks)
    task_bytes = min(target.task_bytes, contents.store.task_bytes)
    if options.packed:
        writers = max(
            contents.world_size if sharding is None else sharding.world_size, _LEAST_PACKS
        )
        task_bytes = max(total // writers, _LEAST_PACK_BYTES)
    files = names_to_carry(list(contents.files), manifest.catalog.folders)
    if left_out := other_tensor_files(contents):
        warn(f"the copy leaves out the source's {listing(left_out)}, which the model may need")
    manifest.files = [FileEntry.of(name, b"") for name in files]  # the draft needs only names

    output = Output(target, manifest, overwrite=overwrite, on_cluster=client is not None)
    try:
        manifest.files = []
        for name, data in carry(contents.files, files):
            output.destination.store.put(name, data)
            manifest.files.append(FileEntry.of(name, data))
        jobs = write_work(output.destination, chunks, task_bytes)
        with reporting(progress, "reshard", total) as advance:
            written = run(
                "reshard", jobs, threads=target.write_threads, client=client, advance=advance
            )
        packs = [pack for job in written for pack in job]
        write_rank_documents(output.destination, copy.documents.values(), packs)
        output.commit(packs)
    except BaseException:
        output.abort(writers_stopped=client is None)
        raise
    return Checkpoint(open_contents(target))


class _Rechunked(NamedTuple):
    """Tied names stay tied in the copy only if they get the same grid and dtype."""

    array: Array
    grid: Grid
    dtype: DType


_Builder = ManifestBuilder[_Rechunked] | RankDocumentBuilder[_Rechunked]


class _Copy:
    """Fills the new checkpoint's manifest and rank documents from the stored tree."""

    def __init__(
        self,
        manifest: ManifestBuilder[_Rechunked],
        stored: object,
        sharding: Sharding | None,
        casts: Casts,
    ) -> None:
        self.documents: dict[int, RankDocumentBuilder[_Rechunked]] = {}
        self._manifest, self._casts = manifest, casts
        self._sharded = None if sharding is None else ShardedTree(stored, sharding)
        manifest.tree = self._node(stored, ())

    def chunks(self) -> list[ChunkWrite]:
        builders: list[_Builder] = [self._manifest, *self.documents.values()]
        chunks = []
        for builder in builders:
            for (array, grid, dtype), entry in builder.arrays().items():
                source = ArraySource(array, dtype)
                chunks += [ChunkWrite(entry, position, source) for position in grid.positions()]
        return chunks

    def _node(self, node: object, path: Path) -> object:
        if isinstance(node, Array):
            return self._array(self._manifest, path, node, self._grid(path, node))
        if type(node) is RankValues:
            return self._sidecar(self._manifest.per_rank(node), path, node)
        members = trees.children(node)
        if members and (
            not path or trees.holds(node, lambda leaf: isinstance(leaf, Array | RankValues))
        ):
            return trees.rebuild(
                node, [(key, self._node(member, (*path, key))) for key, member in members]
            )
        encoded = values.encode(node, path)
        if fits_inline(values.canonical(encoded)):
            return Encoded(encoded)
        return self._sidecar(self._manifest.large_value(0), path, {0: Encoded(encoded)})

    def _grid(self, path: Path, array: Array) -> Grid:
        if self._sharded is None:
            return array.grid
        return self._sharded.assignment.layouts[self._sharded.names[path]].grid(array.shape)

    def _sidecar(self, node: SidecarNode, path: Path, by_rank: Mapping[int, object]) -> SidecarNode:
        save_id, compression = self._manifest.save_id, self._manifest.compression
        for rank, value in by_rank.items():
            if rank not in self.documents:
                self.documents[rank] = RankDocumentBuilder(save_id, rank, compression)
            document = self.documents[rank]
            document.add_value(node.number, self._for_document(document, path, value))
        return node

    def _for_document(self, document: _Builder, path: Path, value: object) -> object:
        def replaced(below: Path, leaf: object) -> object:
            if not isinstance(leaf, Array):
                return leaf
            return self._array(document, (*path, *below), leaf, leaf.grid)

        return trees.map_leaves(replaced, value)

    def _array(self, builder: _Builder, path: Path, array: Array, grid: Grid) -> Encoded:
        dtype = self._casts.dtype_of(path, array)
        return builder.array(_Rechunked(array, grid, dtype), path, dtype, grid, array.framework)
