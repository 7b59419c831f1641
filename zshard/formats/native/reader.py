"""Opening a zshard checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial

from zshard.formats.contents import Contents, LargeValue, RankValues
from zshard.formats.native.array import Origin, StoredArray, forget_tables
from zshard.formats.native.documents import read_required
from zshard.formats.native.ownership import files_of
from zshard.formats.side_files import SideFiles
from zshard.spec import keys, limits, values
from zshard.spec.chunk import crc32c
from zshard.spec.hierarchy import zarr_metadata
from zshard.spec.limits import is_within
from zshard.spec.manifest import Catalog, Manifest, RankDocument, parsing
from zshard.spec.values import Json
from zshard.storage.store import Store
from zshard.tree.trees import Tree


def open_stored(store: Store, root: bytes) -> Contents:
    where = store.where(keys.METADATA)
    manifest = Manifest.decode(root, where)
    origin = Origin(store, manifest.save_id, manifest.packed)
    documents = _RankDocuments(origin)

    def large(body: Json) -> LargeValue:
        number, rank = body
        if not (is_within(rank, 0, manifest.world_size - 1) and type(number) is int):
            raise ValueError("it refers to a rank that did not save")
        return LargeValue(partial(documents.value, number, rank))

    def per_rank(body: Json) -> RankValues:
        number, runs = body[0], [range(start, stop) for start, stop in body[1]]
        if not runs or not all(0 <= run.start < run.stop <= manifest.world_size for run in runs):
            raise ValueError("it refers to a rank that did not save")
        return RankValues(runs, partial(documents.value, int(number)))

    with parsing(where):
        tree = _decode(manifest.tree, origin, manifest.catalog, large=large, per_rank=per_rank)
    layout = "packed" if manifest.packed else "plain"
    compressions = (entry.spec.compression for entry in manifest.catalog.entries)
    return Contents(
        store,
        f"zshard, {layout}",
        tree,
        values.decode(manifest.attrs),
        manifest.world_size,
        manifest.text_keys,
        metadata=dict if manifest.packed else partial(zarr_metadata, manifest.catalog),
        refresh=partial(_refresh, store, documents, crc32c(root)),
        save_id=manifest.save_id,
        files=SideFiles(store, manifest.files),
        metrics=values.decode(manifest.metrics) or {},
        layout=layout,
        compression=next(filter(None, compressions), None),
        own_files=partial(files_of, manifest),
    )


def _refresh(store: Store, documents: _RankDocuments, checksum: int) -> bool:
    forget_tables()
    documents.forget()
    return crc32c(store.get(keys.METADATA, limits.DOCUMENT_BYTES) or b"") == checksum


def _decode(
    document: Json, origin: Origin, catalog: Catalog, **readers: Callable[[Json], object]
) -> Tree:
    arrays: dict[int, StoredArray] = {}

    def array(number: Json) -> StoredArray:
        if not is_within(number, 0, len(catalog.entries) - 1):
            raise ValueError("it refers to an array that it does not list")
        if number not in arrays:
            entry = catalog.entries[number]
            arrays[number] = StoredArray(keys.display_name(entry.folder), origin, entry)
        return arrays[number]

    return values.decode(document, {"array": array, **readers})


class _RankDocuments:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._read = lru_cache(maxsize=4)(self._fetch)
        self.forget = self._read.cache_clear

    def __reduce__(self) -> tuple[object, ...]:
        return _RankDocuments, (self._origin,)  # a cache does not pickle

    def _key(self, rank: int) -> str:
        return f"{keys.rank_folder(self._origin.save_id, rank)}/{keys.METADATA}"

    def _fetch(self, rank: int) -> RankDocument:
        store, key = self._origin.store, self._key(rank)
        data = read_required(store, f"the values of rank {rank}", key)
        return RankDocument.decode(data, self._origin.save_id, rank, store.where(key))

    def value(self, number: int, rank: int) -> Tree:
        catalog, stored, table = self._read(rank)
        with parsing(self._origin.store.where(self._key(rank))):
            return _decode(stored[str(number)], self._origin._replace(own_table=table), catalog)
