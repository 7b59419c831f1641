"""A checkpoint being written: its chunks, its rank documents, and its commit."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from zshard.engine.scheduler import Advance, Work, batched, run
from zshard.errors import StorageError, UnsupportedValueError, listing, warn
from zshard.formats.native.ownership import CHECKPOINT, files_of
from zshard.formats.native.writer import ChunkWrite, Destination, Packed
from zshard.spec import keys
from zshard.spec.array_spec import COMPRESSIONS
from zshard.spec.builder import K, ManifestBuilder, RankDocumentBuilder
from zshard.spec.hierarchy import GROUP, zarr_metadata
from zshard.spec.manifest import Catalog
from zshard.spec.table import ENTRY_BYTES
from zshard.storage.store import TEMPORARY, Store

_MANY_OBJECTS = 20_000


@dataclass(frozen=True)
class Options:
    """The options that everything which writes a checkpoint takes."""

    overwrite: bool = False
    compression: str | None = None
    layout: str = "plain"

    def __post_init__(self) -> None:
        if self.overwrite not in (True, False):
            raise UnsupportedValueError(f"overwrite= takes True or False, not {self.overwrite!r}")
        if self.compression not in (None, *COMPRESSIONS):
            raise UnsupportedValueError(
                f"compression= takes None, {listing(COMPRESSIONS)}, not {self.compression!r}"
            )
        if self.layout not in ("plain", "packed"):
            raise UnsupportedValueError(f"layout= takes 'plain' or 'packed', not {self.layout!r}")

    @property
    def packed(self) -> bool:
        return self.layout == "packed"


def write_work(
    destination: Destination, chunks: Iterable[ChunkWrite], task_bytes: int
) -> list[Work[list[Packed]]]:
    return [
        Work(partial(destination.write, batch), sum(item.nbytes for item in batch))
        for batch in batched(chunks, lambda item: item.nbytes, task_bytes)
    ]


def _write_all(store: Store, objects: list[tuple[str, bytes]], advance: Advance) -> None:
    with store.batch() as write:
        for key, data in objects:
            write(key, partial(list, [data]), len(data))


def put_all(store: Store, objects: Mapping[str, bytes]) -> None:
    batches = batched(objects.items(), lambda pair: len(pair[1]), store.task_bytes // 4)
    jobs = [Work(partial(_write_all, store, batch), 0) for batch in batches]
    run("metadata", jobs, threads=store.write_threads)


def require_shared_storage(store: Store, missing: Collection[str]) -> None:
    """Workers with disks of their own would write without error, and leave only a manifest here."""
    if missing:
        raise StorageError(
            f"{store.where(min(missing))} was written, but is not there for this process; "
            "a cluster's workers and its client need the same storage"
        )


def _table(catalog: Catalog, packs: Sequence[Packed]) -> bytes:
    table = np.zeros(catalog.chunks, f"V{ENTRY_BYTES}")
    for pack in packs:
        if pack.scope == catalog.scope:
            table[pack.numbers] = np.frombuffer(pack.entries, table.dtype)
    return table.tobytes()


def write_rank_documents(
    destination: Destination,
    documents: Iterable[RankDocumentBuilder[K]],
    packs: Sequence[Packed],
) -> None:
    objects = {}
    for document in documents:
        catalog, folder = document.catalog, keys.rank_folder(destination.save_id, document.rank)
        table = _table(catalog, packs) if destination.packed else b""
        objects[f"{folder}/{keys.METADATA}"] = document.build(table).encode(destination.save_id)
        if not destination.packed:
            objects |= zarr_metadata(catalog, chunkless_only=True)
    put_all(destination.store, objects)


def warn_of_many_files(manifest: ManifestBuilder[Any]) -> None:
    if not manifest.packed and manifest.catalog.chunks > _MANY_OBJECTS:
        warn(
            f"this checkpoint takes {manifest.catalog.chunks:,} files, one for each shard of "
            "each tensor; layout='packed' takes a few for each writer"
        )


def prepare_commit(
    destination: Destination, manifest: ManifestBuilder[Any], packs: Sequence[Packed]
) -> None:
    """Write all that comes between the last chunk and the manifest."""
    store = destination.store
    if manifest.packed:
        store.put(keys.table_key(manifest.save_id), _table(manifest.catalog, packs))
    else:
        # The writers of an array's chunks have already written its zarr.json. If they reused
        # any array, they have seen to every other zarr.json too.
        is_described = any(entry.reused for entry in manifest.catalog.entries)
        objects = {} if is_described else zarr_metadata(manifest.catalog, chunkless_only=True)
        if manifest.has_rank_documents:
            objects[f"{keys.private_folder(manifest.save_id)}/{keys.METADATA}"] = GROUP
        put_all(store, objects)
    if destination.may_repeat:
        found, used = set(store.files()), _chunk_files(manifest, packs)
        require_shared_storage(store, used - found)
        _delete_abandoned_attempts(store, manifest, found - used)


def _chunk_files(manifest: ManifestBuilder[Any], packs: Sequence[Packed]) -> set[str]:
    if manifest.packed:
        return {keys.pack_key(manifest.save_id, pack.pack) for pack in packs}
    entries = manifest.catalog.entries
    return {keys.chunk_key(e.folder, at) for e in entries for at in e.spec.grid.positions()}


def _delete_abandoned_attempts(
    store: Store, manifest: ManifestBuilder[Any], others: set[str]
) -> None:
    """Delete the temporary files and spare packs of tasks that a cluster ran twice."""
    prefix, ours = keys.pack_key(manifest.save_id, 0).rstrip("0"), files_of(manifest.draft())
    spare = (key for key in others if TEMPORARY.search(key) or key.startswith(prefix))
    store.delete([key for key in spare if ours(TEMPORARY.sub("", key))])


class Output:
    """A save's hold on a path, from before the first byte until the commit. Rank 0 has it."""

    def __init__(
        self, target: Store, manifest: ManifestBuilder[Any], *, overwrite: bool, on_cluster: bool
    ) -> None:
        """`manifest` must already have all its arrays, and the names of its files."""
        warn_of_many_files(manifest)
        self.manifest, self.url = manifest, target.url
        self._commit = target.commits.begin(CHECKPOINT, overwrite, manifest.draft().encode())
        self.ticket, self.abort = self._commit.ticket, self._commit.abort
        self.destination = Destination(
            self._commit.store, manifest.save_id, manifest.packed, may_repeat=on_cluster
        )

    def commit(self, packs: Sequence[Packed]) -> None:
        prepare_commit(self.destination, self.manifest, packs)
        self._commit.commit(self.manifest.build().encode())
