"""Reading a Zarr group that zshard did not write, through zarr-python."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import zarr

from zshard.engine.array import Array
from zshard.engine.buffers import HostBuffer
from zshard.engine.records import Compute
from zshard.engine.scheduler import Advance, Work, run
from zshard.engine.scratch import NDArray
from zshard.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UnsupportedValueError,
)
from zshard.formats.contents import Contents
from zshard.formats.strided import token_of
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.spec import dtypes, zarr_dtypes
from zshard.spec.array_spec import MARK
from zshard.spec.values import Unreadable
from zshard.storage.objects import ObjectStore
from zshard.storage.store import Store
from zshard.tree import trees

_MOST_CHUNKS_TO_IDENTIFY = 256  # each takes a request


def _open(store: Store, key: str = "") -> Any:
    zarr_dtypes.register()
    if isinstance(store, ObjectStore):
        client, path = store.client_and_path(key)
        return zarr.open(zarr.storage.ObjectStore(client, read_only=True), mode="r", path=path)
    return zarr.open(zarr.storage.LocalStore(store.url, read_only=True), mode="r", path=key)


@contextmanager
def _blaming(store: Store, key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zarr and its codecs raise every kind
        reason = store.without_secrets(error)
        outage = isinstance(error, OSError) or type(error).__module__.startswith("obstore")
        kind = StorageError if outage else CorruptCheckpointError
        raise kind(f"zarr cannot read {store.where(key)}: {reason}") from None


class _ZarrArray(Array):
    def __init__(self, name: str, store: Store, key: str, array: Any) -> None:
        shape = tuple(array.shape)
        try:
            self._tile, steps = tuple(array.chunks), array.shards or array.chunks
        except NotImplementedError:  # a rectilinear grid
            self._tile = steps = tuple(max(length, 1) for length in shape)
        super().__init__(
            name, store, dtypes.of_numpy(array.dtype), Grid.regular(shape, steps), "numpy"
        )
        self._key, self._array = key, array

    @property
    def tile(self) -> Shape:
        return self._tile

    @property
    def identity(self) -> str:
        """Its token would have every rank open every chunk."""
        return token_of(self.store, self._key, self.grid, self.tile, self.dtype.name)

    @cached_property
    def token(self) -> str:
        """Zarr changes chunks in place, so an array's version is that of all its files."""
        if self.grid.size > _MOST_CHUNKS_TO_IDENTIFY:
            return super().token
        folder = self.store.child(self._key) if self._key else self.store

        def version(file: str, advance: Advance) -> tuple[str, str]:
            with _blaming(folder, file), closing(folder.open(file)) as blob:
                return file, blob.version()

        work = [Work(partial(version, file), 0) for file in sorted(folder.files())]
        return token_of(self.store, self._key, run("identify", work, threads=folder.read_threads))

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_array": None}

    def resolve(self, position: Shape, box: Box) -> Compute:
        return Compute(partial(self._read, position, box), (), box.size, self.dtype.itemsize)

    def _read(self, position: Shape, box: Box, out: NDArray) -> None:
        with _blaming(self.store, self._key):
            data = self.store.retrying(partial(self._fetch, position, box))
        out[...] = HostBuffer(data, self.dtype).fetch(Box.whole(box.size))

    def _fetch(self, position: Shape, box: Box) -> NDArray:
        if self._array is None:
            self._array = _open(self.store, self._key)
        return np.asarray(self._array[box.shift(self.grid.box(position).offset).slices])


def _root_and_members(store: Store) -> tuple[Any, list[tuple[str, Any]]]:
    root = _open(store)
    if isinstance(root, zarr.Array):
        return root, [("", root)]
    return root, list(root.members(max_depth=None))


def read_group(store: Store) -> Contents:
    with _blaming(store, ""), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Object at .* is not recognized")
        root, members = store.retrying(partial(_root_and_members, store))
    arrays = {
        key: node
        for key, node in sorted(members, key=lambda pair: pair[0])
        if isinstance(node, zarr.Array)
    }
    attrs = dict(root.attrs)
    if not arrays:
        raise CheckpointNotFoundError(f"{store.where()} is a Zarr group with no arrays in it")
    if attrs == MARK or (not attrs and all(dict(array.attrs) == MARK for array in arrays.values())):
        raise CheckpointNotFoundError(
            f"{store.where()} is part of a zshard checkpoint, or a copy of one that lacks its "
            "manifest. Give the checkpoint's own folder, and choose parts with select="
        )
    entries = []
    for key, array in arrays.items():
        name = key or "value"
        try:
            leaf: Array | Unreadable = _ZarrArray(name, store, key, array)
        except UnsupportedValueError as error:
            leaf = Unreadable(f"cannot read {name!r}: {error}")
        entries.append((tuple(name.split("/")), leaf))
    return Contents(store, "Zarr", trees.nest(entries), attrs)
