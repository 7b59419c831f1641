"""The base of an incremental save, and which of its arrays the new checkpoint could link to."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property, lru_cache

import numpy as np

from zshard.errors import CorruptCheckpointError
from zshard.formats.native.documents import read_manifest
from zshard.spec import keys, limits
from zshard.spec.array_spec import ArraySpec
from zshard.spec.manifest import ArrayEntry, Catalog, Manifest
from zshard.spec.table import ENTRY_BYTES, ROW
from zshard.storage.store import FileStatus, Store

# A linked pack brings its changed chunks along, which nothing reads. So that they cannot pile up,
# a pack is linked only if this share of it is still in use.
_LEAST_IN_USE = 0.5


@lru_cache(maxsize=1024)  # specs compare by identity, and many arrays share one
def _alike(first: ArraySpec, second: ArraySpec) -> bool:
    return bool(first.to_json() == second.to_json())


class Base:
    """Arrays go by their numbers in the new catalog. Reading may raise any error of zshard's."""

    def __init__(self, store: Store, root: bytes, catalog: Catalog) -> None:
        self.store, self._root = store, root
        self.manifest = old = Manifest.decode(root, store.where(keys.METADATA))
        numbers = {entry.folder: number for number, entry in enumerate(catalog.entries)}
        self.entries: dict[int, ArrayEntry] = {}  # of those that are stored in the same way
        self.hashes: dict[int, str] = {}
        for at, entry in enumerate(old.catalog.entries):
            number = numbers.get(entry.folder)
            if number is None or not _alike(catalog.entries[number].spec, entry.spec):
                continue
            if entry.spec.grid.size:
                self.entries[number] = entry
                if known := old.hashes and old.hashes[at]:
                    self.hashes[number] = known

    @staticmethod
    def open(store: Store, catalog: Catalog) -> Base | None:
        root = read_manifest(store)
        return None if root is None else Base(store, root, catalog)

    def is_still_there(self) -> bool:
        """If not, a link may have been made to a file of whatever took its place."""
        return self.store.get(keys.METADATA, limits.DOCUMENT_BYTES) == self._root

    @cached_property
    def _files(self) -> dict[str, FileStatus]:
        return {status.key: status for status in self.store.statuses()}

    @cached_property
    def _table(self) -> np.typing.NDArray[np.void]:
        """Its seals are not checked here. Each chunk's writer checks the entry that it uses."""
        key, size = (
            keys.table_key(self.manifest.save_id),
            self.manifest.catalog.chunks * ENTRY_BYTES,
        )
        if len(data := self.store.get(key, size) or b"") != size:
            raise CorruptCheckpointError(f"{self.store.where(key)} is missing or cut short")
        return np.frombuffer(data, ROW)

    def _rows(self, number: int) -> np.typing.NDArray[np.void]:
        entry = self.entries[number]
        return self._table[entry.first : entry.first + entry.spec.grid.size]

    def packs_of(self, numbers: Iterable[int]) -> list[int]:
        packs = [self._rows(number)["pack"] for number in numbers if self.manifest.packed]
        return np.unique(np.concatenate(packs)).tolist() if packs else []

    def outside(self, numbers: Iterable[int], packs: Iterable[int]) -> list[int]:
        """Those of these arrays that have no chunk in any of these packs."""
        if not len(avoided := np.fromiter(packs, np.uint64)):
            return list(numbers)
        return [n for n in numbers if not np.isin(self._rows(n)["pack"], avoided).any()]

    def worth_linking(self, numbers: list[int]) -> list[int]:
        # Leaving out an array can make another pack sparse.
        while self.manifest.packed and numbers and (sparse := self._sparse_packs(numbers)):
            numbers = self.outside(numbers, sparse)
        return numbers

    def _sparse_packs(self, numbers: list[int]) -> list[int]:
        rows = np.concatenate([self._rows(number) for number in numbers])
        packs, where = np.unique(rows["pack"], return_inverse=True)
        sparse = []
        for pack, used in zip(packs.tolist(), np.bincount(where, rows["size"]), strict=True):
            # One that is missing stays, so that its checks fail and say so.
            status = self._files.get(keys.pack_key(self.manifest.save_id, pack))
            if status is not None and used < _LEAST_IN_USE * status.size:
                sparse.append(pack)
        return sparse

    def modified(self, numbers: list[int]) -> set[int]:
        """Those of these arrays with a file that may have been written to after the commit."""
        if (root := self._files.get(keys.METADATA)) is None:
            return set(numbers)
        # A file system's clock ticks every few milliseconds. A bucket's may tick once a second,
        # which would put many new objects under suspicion.
        later = {
            key
            for key, _, modified, _ in self._files.values()
            if modified > root.modified or (modified == root.modified and self.store.is_folder)
        }
        if self.manifest.packed:
            save_id = self.manifest.save_id
            packs = (p for p in self.packs_of(numbers) if keys.pack_key(save_id, p) in later)
            return set(numbers).difference(self.outside(numbers, packs))
        split = (key.rpartition("/") for key in later)
        folders = {folder for folder, _, name in split if name != keys.METADATA}
        return {number for number in numbers if self.entries[number].folder in folders}
