"""Opening a zshard checkpoint, and telling its files from others."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

from zshard.engine.array import blaming
from zshard.engine.contents import Contents, LargeValue, RankValues
from zshard.engine.reader import Origin, StoredArray
from zshard.errors import CheckpointExistsError, CorruptCheckpointError, UnsupportedValueError
from zshard.format import keys, limits, values
from zshard.format.form import GROUP_METADATA
from zshard.format.limits import is_within
from zshard.format.manifest import Catalog, Manifest, RankDocument, is_bare_zarr, parsing
from zshard.format.values import Json
from zshard.storage.ownership import Kind, Owns
from zshard.storage.store import Store

GROUP = values.canonical(GROUP_METADATA).encode()


def open_stored(store: Store, root: bytes) -> Contents:
    where = store.where(keys.METADATA)
    manifest = Manifest.decode(root, where)
    save = Origin(store, manifest.save_id, manifest.packed)
    documents = _RankDocuments(save)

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
        tree = _decode(manifest.tree, save, manifest.catalog, large=large, per_rank=per_rank)
    layout = "packed" if manifest.packed else "plain"
    attrs = values.decode(manifest.attrs)
    metadata = dict if manifest.packed else partial(zarr_metadata, manifest.catalog)
    return Contents(
        store, f"zshard, {layout}", tree, attrs, manifest.world_size, manifest.text_keys, metadata
    )


def zarr_metadata(catalog: Catalog, chunkless_only: bool = False) -> dict[str, bytes]:
    """The zarr.json of each array, and of each group above them, by key."""
    groups = {group: GROUP for record in catalog.records for group in keys.ancestors(record.folder)}
    arrays = {
        record.folder: record.form.zarr_metadata
        for record in catalog.records
        if not (chunkless_only and record.form.grid.size)
    }
    nodes = arrays if catalog.scope else groups | arrays
    return {f"{folder}/{keys.METADATA}": data for folder, data in nodes.items()}


def _decode(document: Json, save: Origin, catalog: Catalog, **readers: Any) -> Any:
    arrays: dict[int, StoredArray] = {}

    def array(number: Json) -> StoredArray:
        if not is_within(number, 0, len(catalog.records) - 1):
            raise ValueError("it refers to an array that it does not list")
        if number not in arrays:
            record = catalog.records[number]
            arrays[number] = StoredArray(keys.display_name(record.folder), save, record)
        return arrays[number]

    return values.decode(document, {"array": array, **readers})


class _RankDocuments:
    def __init__(self, save: Origin) -> None:
        self._save = save
        self._read = lru_cache(maxsize=4)(self._fetch)

    def _key(self, rank: int) -> str:
        return f"{keys.rank_folder(self._save.save_id, rank)}/{keys.METADATA}"

    def _fetch(self, rank: int) -> RankDocument:
        store, key = self._save.store, self._key(rank)
        with blaming(f"the values of rank {rank}", store, key):
            if (data := store.get(key, limits.DOCUMENT_BYTES)) is None:
                raise FileNotFoundError
        return RankDocument.decode(data, self._save.save_id, rank, store.where(key))

    def value(self, number: int, rank: int) -> Any:
        catalog, stored, table = self._read(rank)
        with parsing(self._save.store.where(self._key(rank))):
            return _decode(stored[str(number)], self._save._replace(own_table=table), catalog)


def _owner(root: bytes, where: str) -> Owns | None:
    if is_bare_zarr(root):
        return None
    try:
        manifest = Manifest.decode(root, where)
    except (CorruptCheckpointError, UnsupportedValueError) as error:
        raise CheckpointExistsError(
            f"zshard cannot tell which files beside {where} are its own, so it will not replace "
            f"or delete them; remove the folder yourself, or choose another path. ({error})"
        ) from None
    private = keys.private_folder(manifest.save_id) + "/"
    described = {} if manifest.packed else zarr_metadata(manifest.catalog)
    grids = {} if manifest.packed else {r.folder: r.form.grid for r in manifest.catalog.records}

    def owns(key: str) -> bool:
        if key == keys.METADATA or key in described or key.startswith(private):
            return True
        folder, _, name = key.removesuffix(keys.FOOTER_SUFFIX).rpartition("/")
        return folder in grids and keys.chunk_position(name, grids[folder]) is not None

    return owns


CHECKPOINT = Kind(keys.METADATA, _owner)
