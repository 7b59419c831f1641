"""A checkpoint being written: each writer's share of it, and the coordinator's commit."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from zshard.engine.scheduler import Advance, Work, batched, run
from zshard.errors import UnsupportedValueError, listing, warn
from zshard.formats.native.ownership import CHECKPOINT
from zshard.formats.native.writer import ChunkWrite, Destination, Packed
from zshard.spec import keys, values
from zshard.spec.array_spec import COMPRESSIONS
from zshard.spec.hierarchy import GROUP, zarr_metadata
from zshard.spec.manifest import Catalog, Manifest, RankDocument
from zshard.spec.table import ENTRY_BYTES
from zshard.spec.values import Json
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


def encode_attrs(attrs: Mapping[Any, Any] | None) -> Json:
    if attrs is not None and not isinstance(attrs, Mapping):
        raise UnsupportedValueError(f"attrs= takes a dict, not a {type(attrs).__name__}")
    return values.encode(dict(attrs or {}), ("attrs",))


def new_save_id() -> str:
    return secrets.token_hex(16)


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


def _put_all(store: Store, objects: dict[str, bytes]) -> None:
    batches = batched(objects.items(), lambda pair: len(pair[1]), store.task_bytes // 4)
    jobs = [Work(partial(_write_all, store, batch), 0) for batch in batches]
    run("metadata", jobs, threads=store.write_threads)


def _table(catalog: Catalog, packs: Sequence[Packed]) -> bytes:
    table = np.zeros(catalog.chunks, f"V{ENTRY_BYTES}")
    for pack in packs:
        if pack.scope == catalog.scope:
            table[pack.numbers] = np.frombuffer(pack.entries, table.dtype)
    return table.tobytes()


def write_rank_documents(
    destination: Destination,
    documents: Iterable[tuple[Catalog, dict[int, Json]]],
    packs: Sequence[Packed],
) -> None:
    objects = {}
    for catalog, stored in documents:
        folder = keys.rank_folder(destination.save_id, catalog.scope - 1)
        table = _table(catalog, packs) if destination.packed else b""
        document = RankDocument(catalog, {str(n): value for n, value in stored.items()}, table)
        objects[f"{folder}/{keys.METADATA}"] = document.encode(destination.save_id)
        if not destination.packed:
            objects |= zarr_metadata(catalog, chunkless_only=True)
    _put_all(destination.store, objects)


class Output:
    """The coordinator's hold on a path, from before the first byte until the commit."""

    def __init__(
        self, target: Store, save_id: str, catalog: Catalog, options: Options, *, on_cluster: bool
    ) -> None:
        if not options.packed and catalog.chunks > _MANY_OBJECTS:
            warn(
                f"this checkpoint takes {catalog.chunks:,} files, one for each shard of each "
                "tensor; layout='packed' takes a few for each writer"
            )
        self._catalog = catalog
        draft = Manifest(save_id, 1, options.packed, encode_attrs(None), catalog, None, False)
        self._draft = draft.encode()
        self._commit = target.commits.begin(CHECKPOINT, options.overwrite, self._draft)
        self.ticket = self._commit.ticket
        self.destination = Destination(self._commit.store, save_id, options.packed, on_cluster)
        self.abort = self._commit.abort

    def commit(
        self,
        tree: Json,
        attrs: Json,
        world_size: int,
        packs: Sequence[Packed],
        has_rank_documents: bool,
        text_keys: bool = False,
    ) -> None:
        store, save_id, packed, may_repeat = self.destination
        if packed:
            store.put(keys.table_key(save_id), _table(self._catalog, packs))
        else:
            # An array with chunks was described by one of their writers.
            objects = zarr_metadata(self._catalog, chunkless_only=True)
            if has_rank_documents:
                objects[f"{keys.private_folder(save_id)}/{keys.METADATA}"] = GROUP
            _put_all(store, objects)
        if may_repeat:
            self._delete_abandoned_attempts(packs)
        self._commit.commit(
            Manifest(save_id, world_size, packed, attrs, self._catalog, tree, text_keys).encode()
        )

    def _delete_abandoned_attempts(self, packs: Sequence[Packed]) -> None:
        store, save_id = self.destination[:2]
        used = {keys.pack_key(save_id, pack.pack) for pack in packs}
        prefix = keys.pack_key(save_id, 0).rstrip("0")
        ours = CHECKPOINT.owner(self._draft, store.where())
        assert ours is not None
        spare = (k for k in store.files() if TEMPORARY.search(k) or k.startswith(prefix))
        store.delete([key for key in spare if key not in used and ours(TEMPORARY.sub("", key))])
