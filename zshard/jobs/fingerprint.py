"""A digest of all that decides a job's output, by which a later attempt knows its own files."""

from __future__ import annotations

import hashlib
import os
import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from zshard.engine.array import Array, MemoryArray
from zshard.engine.buffers import as_bytes
from zshard.engine.cluster import own_version
from zshard.engine.dask_source import DaskSource
from zshard.engine.planner import read_into
from zshard.engine.views.base import View
from zshard.engine.views.resizing import Zeros
from zshard.errors import CorruptCheckpointError, UnsupportedValueError
from zshard.formats.native.array import StoredArray
from zshard.formats.npz.reader import DeflatedArray
from zshard.formats.sharded import ShardedArray
from zshard.formats.strided import StridedArray
from zshard.geometry.box import Box
from zshard.storage.store import FileStatus, Store, folders_of

# Reading one of these fails if its file has been replaced since it was opened. Zarr's does not.
_GUARDED = StridedArray | DeflatedArray | ShardedArray


class _Listing(NamedTuple):
    """The files in a source's folder."""

    store: Store
    target: Store
    files: list[FileStatus]

    @staticmethod
    def of(store: Store, target: Store) -> _Listing:
        # The output may lie inside its source's folder, and is at first in a hidden one.
        parent, name = target.split()
        output = (f"{target.url}/", f"{parent.url}/.{name}.zshard-")
        below = tuple(each for each in output if not f"{store.url}/".startswith(each))
        files = [f for f in store.statuses() if not f"{store.url}/{f.key}".startswith(below)]
        return _Listing(store, target, files)

    def of_arrays(self, names: set[str]) -> set[FileStatus]:
        """Those in the folders of these Zarr arrays. A lone array has the whole folder."""
        own = [file for file in self.files if not names.isdisjoint(folders_of(file.key))]
        if self.store.is_folder:  # some mounts give an unchanged file another inode
            return {file._replace(inode=None) for file in own or self.files}
        return set(own or self.files)


class Fingerprint(NamedTuple):
    digest: str  # 32 hex digits
    is_known: bool  # if not, the digest is random
    unguarded: list[tuple[_Listing, set[str]]]  # Zarr sources, and the names of their arrays

    @property
    def job(self) -> bytes | None:
        """As `resumable` takes it."""
        return self.digest.encode() if self.is_known else None

    def require_same_source(self) -> None:
        """Call it after the last read, or the output could mix a source's old and new values."""
        for before, names in self.unguarded:
            after = _Listing.of(before.store, before.target)
            if changed := before.of_arrays(names) ^ after.of_arrays(names):
                key = min(file.key for file in changed)
                raise CorruptCheckpointError(
                    f"{before.store.where(key)} changed while it was read; run the job again"
                )


def fingerprint(target: Store, arrays: Sequence[Array], settings: Iterable[bytes]) -> Fingerprint:
    """`settings` must cover all of the output but the elements that these arrays give."""
    states: list[str | None] = []  # they show changes that identities miss; None if nothing would
    by_store: dict[Store, list[Array]] = defaultdict(list)
    for leaf in _leaves(arrays):
        if isinstance(leaf, DaskSource):  # Dask may name it after a path, whatever that holds
            states.append(None)
        elif isinstance(leaf, MemoryArray):  # its file may have changed since it was read
            states.append(_contents(leaf))
        elif not isinstance(leaf, StoredArray | Zeros):
            by_store[leaf.store].append(leaf)
    unguarded = []
    for store, leaves in by_store.items():
        own_files = {_file_of(leaf) for leaf in leaves}
        if None not in own_files and store.is_writable:  # an object's ETag is in its identity
            states += [_state(store, key) for key in own_files if key and store.is_folder]
            continue
        try:
            listing = _Listing.of(store, target)
        except UnsupportedValueError:  # a web server lists only the files that were opened
            states += [None] if None in own_files else []
            continue
        states += [_state(store, f.key) if store.is_folder else ascii(f) for f in listing.files]
        if names := {leaf.name for leaf in leaves if not isinstance(leaf, _GUARDED)}:
            unguarded.append((listing, names))
    if None in states:
        return Fingerprint(secrets.token_hex(16), False, unguarded)
    digest = hashlib.blake2b(digest_size=16)
    identities = [array.identity for array in arrays]
    digest.update(ascii((own_version(), identities, sorted(map(str, states)))).encode())
    for each in settings:
        digest.update(hashlib.sha256(each).digest())
    return Fingerprint(digest.hexdigest(), True, unguarded)


def _leaves(arrays: Iterable[Array]) -> list[Array]:
    """The arrays that these are views of."""
    seen, pending = set(), list(arrays)
    while pending:
        if (array := pending.pop()) not in seen:
            seen.add(array)
            pending += array.inputs if isinstance(array, View) else ()
    return [array for array in seen if not isinstance(array, View)]


def _contents(array: Array) -> str:
    digest = hashlib.blake2b(array.identity.encode())
    for _, _, box in array.windows(Box.whole(array.shape)):
        read_into(data := np.empty(box.size, array.dtype.carrier), array, box, array.dtype)
        digest.update(as_bytes(data))
    return digest.hexdigest()


def _file_of(array: Array) -> str | None:
    """None if it is made of many files."""
    if isinstance(array, StridedArray):
        return array.chunk.key
    return array.key if isinstance(array, DeflatedArray) else None


def _state(folder: Store, key: str) -> str | None:
    """Identities trust a time that `tar` or `cp -p` can set. Nothing can set the change time."""
    if os.path.isdir(path := f"{folder.url}/{key}"):
        return None  # a link, whose files are not listed
    with suppress(OSError):  # a read will say what is wrong with it
        status = os.stat(path)
        return ascii((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return path
