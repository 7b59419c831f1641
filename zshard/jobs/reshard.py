"""reshard: a new checkpoint from any source, with other chunks, names, dtypes or layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from zshard.browse.checkpoint import Checkpoint, Source, contents_of
from zshard.engine.array import Array
from zshard.engine.planner import ArraySource
from zshard.engine.progress import Progress, check_progress, reporting
from zshard.engine.scheduler import ITEM_BYTES, check_client, run
from zshard.engine.views import ShardedTree
from zshard.errors import listing, warn
from zshard.formats.casts import CastRules, Casts
from zshard.formats.contents import RankValues
from zshard.formats.detect import open_contents
from zshard.formats.hub.folder import other_tensor_files
from zshard.formats.native.leftovers import remaining_work
from zshard.formats.native.output import (
    Options,
    prepare_commit,
    warn_of_many_files,
    write_rank_documents,
)
from zshard.formats.native.ownership import CHECKPOINT
from zshard.formats.native.writer import ChunkWrite, Destination
from zshard.formats.roles import Roles
from zshard.formats.side_files import carry, names_to_carry
from zshard.geometry.grid import Grid
from zshard.geometry.sharding import Sharding
from zshard.jobs.carried_files import CarriedFiles
from zshard.jobs.fingerprint import Fingerprint, fingerprint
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
from zshard.spec.values import Encoded
from zshard.storage.commit.resuming import resumable
from zshard.storage.locate import Location, StorageOptions, locate_output, second_options
from zshard.storage.store import Store
from zshard.tree import trees
from zshard.tree.selection import Rename, Select, Selection
from zshard.tree.trees import Path

if TYPE_CHECKING:
    from distributed import Client

# Packs are many, so that a cluster can share them, and a kill loses little with those under way.
_PACKS = 256
_LEAST_PACK_BYTES = 8 << 20
_NO_ID = "0" * 32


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
    The source's `files`, such as its config, come along. After a kill or a failure, the same call
    goes on where it stopped, unless the source has changed.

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
        storage_options: Settings and credentials for the source's URL.
        dst_storage_options: The same for `dst`. By default, `storage_options`.
        progress: True for a bar, or a function of bytes done and bytes in all.
    """
    check_client(client)
    check_progress(progress)
    options, rules = Options(overwrite, compression, layout), CastRules(dtype)
    target = locate_output(dst, second_options(dst_storage_options, storage_options))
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
    names = names_to_carry(list(contents.files), manifest.catalog.folders)
    if left_out := other_tensor_files(contents):
        warn(f"the copy leaves out the source's {listing(left_out)}, which the model may need")
    warn_of_many_files(manifest)
    carried = CarriedFiles(partial(carry, contents.files), names)
    manifest.files = carried.entries
    ranks = contents.world_size if sharding is None else sharding.world_size
    packs = max(ranks, _PACKS) if options.packed else 0
    known = copy.identify(target, packs)

    chunks = copy.chunks()
    total = sum(chunk.nbytes for chunk in chunks)
    task_bytes = min(target.task_bytes, contents.store.task_bytes)
    if packs:
        task_bytes = max((total + ITEM_BYTES * len(chunks)) // packs + 1, _LEAST_PACK_BYTES)
    on_cluster = client is not None
    with resumable(
        target,
        CHECKPOINT,
        manifest.build().encode(),
        known.job,
        overwrite=overwrite,
        on_cluster=on_cluster,
        draft=manifest.draft().encode(),
    ) as attempt:
        destination = Destination(attempt.store, manifest.save_id, options.packed, on_cluster)
        carried.write_to(attempt.store)
        work = remaining_work(destination, chunks, task_bytes, attempt.leftovers)
        with reporting(progress, "reshard", total) as advance:
            done = run(
                "reshard", work, threads=target.write_threads, client=client, advance=advance
            )
        known.require_same_source()
        written = [pack for task in done for pack in task]
        write_rank_documents(destination, copy.documents, written)
        prepare_commit(destination, manifest, written)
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
        self.documents: list[RankDocumentBuilder[_Rechunked]] = []
        self._manifest, self._casts = manifest, casts
        self._sidecars: dict[int, list[tuple[int, Path, object]]] = defaultdict(list)
        self._sharded = None if sharding is None else ShardedTree(stored, sharding)
        manifest.tree = self._node(stored, ())

    def identify(self, target: Store, packs: int) -> Fingerprint:
        """Make the job's fingerprint the save id, so that each attempt writes the same files."""
        self._set_save_id(_NO_ID)
        arrays = [key.array for builder in self._builders() for key in builder.arrays()]
        settings = [str(packs).encode(), self._manifest.build().encode()]
        settings += [document.build(b"").encode(_NO_ID) for document in self.documents]
        known = fingerprint(target, arrays, settings)
        self._set_save_id(known.digest)
        return known

    def _set_save_id(self, save_id: str) -> None:
        """The rank documents are made anew, since it is in the names of their folders."""
        self._manifest.save_id, self.documents = save_id, []
        for rank, sidecars in self._sidecars.items():
            document = RankDocumentBuilder[_Rechunked](save_id, rank, self._manifest.compression)
            for number, path, value in sidecars:
                document.add_value(number, self._for_document(document, path, value))
            self.documents.append(document)

    def _builders(self) -> list[_Builder]:
        return [self._manifest, *self.documents]

    def chunks(self) -> list[ChunkWrite]:
        chunks = []
        for builder in self._builders():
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
        for rank, value in by_rank.items():
            self._sidecars[rank].append((node.number, path, value))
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
