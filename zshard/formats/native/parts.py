"""The files that make up a checkpoint, and how to check each of them in any store."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

from zshard.engine.executor.chunks import blaming
from zshard.engine.scheduler import Advance
from zshard.errors import CorruptCheckpointError
from zshard.formats.native.array import Origin, StoredArray
from zshard.formats.native.documents import read_required
from zshard.formats.parallel import on_threads
from zshard.geometry.box import Shape
from zshard.spec import keys, limits, values
from zshard.spec.chunk import Damage
from zshard.spec.files import FileEntry
from zshard.spec.hierarchy import GROUP, is_equivalent, zarr_metadata
from zshard.spec.manifest import ArrayEntry, Catalog, Manifest, RankDocument, parsing
from zshard.spec.table import ENTRY_BYTES, PackEntry
from zshard.storage.store import Store


class Part(NamedTuple):
    """One file, or a bare chunk with its footer. Its check needs no other part."""

    name: str  # of what it holds, for messages
    keys: tuple[str, ...]
    check: Callable[[Store, Advance], None]  # raises CorruptCheckpointError


class Chunk(NamedTuple):
    entry: ArrayEntry
    position: Shape
    place: PackEntry | None = None


def parts_of(store: Store, manifest: Manifest) -> list[Part]:
    """All of a checkpoint but its manifest. This reads its table and its rank documents."""
    save_id, ranks = manifest.save_id, _ranks_with_documents(store, manifest)
    parts = [_by_digest(file.name, file) for file in manifest.files]
    documents = on_threads(partial(_rank_document, store, save_id), ranks, store.read_threads)
    parts += [part for part, _ in documents]
    scopes = [(part.keys[0], document.catalog, document.table) for part, document in documents]
    if manifest.packed:
        key = keys.table_key(save_id)
        table = read_required(
            store, "the pack table", key, 2 * ENTRY_BYTES * manifest.catalog.chunks
        )
        parts.append(_by_digest("the pack table", FileEntry.of(key, table)))
        return parts + _packs(store, save_id, [(key, manifest.catalog, table), *scopes])
    if ranks:
        parts.append(_metadata(f"{keys.private_folder(save_id)}/{keys.METADATA}", GROUP))
    for catalog in (manifest.catalog, *(catalog for _, catalog, _ in scopes)):
        parts += [_metadata(*each) for each in zarr_metadata(catalog).items()]
        parts += [_own_file(save_id, chunk) for chunk in _chunks(catalog)]
    return parts


def pieces(store: Store, key: str, size: int) -> Iterator[memoryview]:
    """A file's first `size` bytes, a few at a time. A piece is valid until the next is made."""
    buffer = memoryview(bytearray(min(size, store.step_bytes)))
    with closing(store.open(key)) as blob:
        for start in range(0, size, store.step_bytes):
            blob.read([(start, piece := buffer[: size - start])])
            yield piece


def has_digest(store: Store, file: FileEntry) -> bool:
    digest = hashlib.sha256()
    try:
        with closing(store.open(file.name)) as blob:
            if blob.size() != file.size:
                return False
        for piece in pieces(store, file.name, file.size):
            digest.update(piece)
    except (FileNotFoundError, EOFError):
        return False
    return digest.hexdigest() == file.sha256


def _ranks_with_documents(store: Store, manifest: Manifest) -> list[int]:
    ranks: set[int] = set()
    readers = {
        "array": lambda _: None,
        "large": lambda body: ranks.add(body[1]),
        "per_rank": lambda body: ranks.update(*(range(*run) for run in body[1])),
    }
    with parsing(store.where(keys.METADATA)):
        values.decode(manifest.tree, readers)
    return sorted(ranks)


def _rank_document(store: Store, save_id: str, rank: int) -> tuple[Part, RankDocument]:
    name, key = f"the values of rank {rank}", f"{keys.rank_folder(save_id, rank)}/{keys.METADATA}"
    data = read_required(store, name, key)
    document = RankDocument.decode(data, save_id, rank, store.where(key))
    return _by_digest(name, FileEntry.of(key, data)), document


def _by_digest(name: str, file: FileEntry) -> Part:
    return Part(name, (file.name,), partial(_check_digest, file))


def _check_digest(file: FileEntry, store: Store, advance: Advance) -> None:
    if not has_digest(store, file):
        raise CorruptCheckpointError(f"{store.where(file.name)} is missing, damaged or was edited")


def _metadata(key: str, expected: bytes) -> Part:
    return Part(key, (key,), partial(_check_metadata, key, expected))


def _check_metadata(key: str, expected: bytes, store: Store, advance: Advance) -> None:
    if not is_equivalent(store.get(key, limits.DOCUMENT_BYTES), expected):
        raise CorruptCheckpointError(
            f"{store.where(key)} is missing or changed; reshard writes a sound copy without it"
        )


def _chunks(catalog: Catalog) -> Iterator[Chunk]:
    return (Chunk(entry, at) for entry in catalog.entries for at in entry.spec.grid.positions())


def _own_file(save_id: str, chunk: Chunk) -> Part:
    name = keys.display_name(chunk.entry.folder)
    return Part(name, chunk.entry.files(chunk.position), partial(check_chunks, save_id, [chunk]))


def _packs(store: Store, save_id: str, scopes: list[tuple[str, Catalog, bytes]]) -> list[Part]:
    held: dict[int, list[Chunk]] = defaultdict(list)
    for key, catalog, table in scopes:
        for number, chunk in enumerate(_chunks(catalog)):
            row = table[number * ENTRY_BYTES : (number + 1) * ENTRY_BYTES]
            with blaming(keys.display_name(chunk.entry.folder), store, key):
                if len(row) < ENTRY_BYTES:
                    raise Damage("it is cut short")
                place = PackEntry.decode(row)
            held[place.pack].append(chunk._replace(place=place))
    return [
        Part(
            keys.display_name(chunks[0].entry.folder),
            (keys.pack_key(save_id, pack),),
            partial(check_chunks, save_id, chunks),
        )
        for pack, chunks in held.items()
    ]


class _WithoutTable(StoredArray):
    """One chunk's array in a store that the table may not have reached yet."""

    def __init__(self, store: Store, save_id: str, chunk: Chunk) -> None:
        origin = Origin(store, save_id, packed=chunk.place is not None)
        super().__init__(keys.display_name(chunk.entry.folder), origin, chunk.entry)
        self._place = chunk.place

    def pack_entry(self, position: Shape) -> PackEntry:
        assert self._place is not None
        return self._place


def check_chunks(save_id: str, chunks: list[Chunk], store: Store, advance: Advance) -> None:
    for chunk in chunks:
        _WithoutTable(store, save_id, chunk).verify(chunk.position, advance)
