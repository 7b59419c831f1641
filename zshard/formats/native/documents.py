"""Fetching a checkpoint's manifest and its other metadata."""

from __future__ import annotations

from zshard.engine.executor.chunks import blaming
from zshard.errors import CorruptCheckpointError
from zshard.spec import keys, limits
from zshard.spec.manifest import is_bare_zarr
from zshard.storage.store import Store


def read_manifest(store: Store) -> bytes | None:
    """Its bytes, which may be damaged. None if there is no root, or it is someone else's."""
    root = store.get(keys.METADATA, limits.DOCUMENT_BYTES)
    return None if root is None or is_bare_zarr(root) else root


def manifest_in(store: Store) -> bytes | None:
    """Like `read_manifest`, but one that is too large is damaged like any other, and is empty."""
    try:
        return read_manifest(store)
    except CorruptCheckpointError:
        return b""


def read_required(store: Store, name: str, key: str, limit: int = limits.DOCUMENT_BYTES) -> bytes:
    """A file whose absence is damage to what `name` stands for."""
    with blaming(name, store, key):
        if (data := store.get(key, limit)) is None:
            raise FileNotFoundError
        return data
