"""A digest of all that decides a job's output, by which a later attempt knows its own files."""

from __future__ import annotations

import hashlib
import os
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from zshard.engine.array import Array, MemoryArray
from zshard.engine.cluster import own_version
from zshard.engine.dask_source import DaskSource
from zshard.engine.views.base import View
from zshard.engine.views.resizing import Zeros
from zshard.errors import UnsupportedValueError
from zshard.formats.native.array import StoredArray
from zshard.formats.npz.reader import DeflatedArray
from zshard.formats.strided import StridedArray
from zshard.storage.store import Store


class Fingerprint(NamedTuple):
    digest: str  # 32 hex digits
    is_known: bool  # if not, the digest is random

    @property
    def job(self) -> bytes | None:
        """As `resumable` takes it."""
        return self.digest.encode() if self.is_known else None


def fingerprint(
    source: Store, target: Store, arrays: Sequence[Array], settings: Iterable[bytes]
) -> Fingerprint:
    """`settings` must cover all of the output but the elements that these arrays give."""
    if (states := _file_states(_leaves(arrays), source, target)) is None:
        return Fingerprint(secrets.token_hex(16), is_known=False)
    digest = hashlib.blake2b(digest_size=16)
    digest.update(ascii((own_version(), [array.identity for array in arrays], states)).encode())
    for each in settings:
        digest.update(hashlib.sha256(each).digest())
    return Fingerprint(digest.hexdigest(), is_known=True)


def _leaves(arrays: Iterable[Array]) -> list[Array]:
    """The arrays that these are views of."""
    seen, pending = set(), list(arrays)
    while pending:
        if (array := pending.pop()) not in seen:
            seen.add(array)
            pending += array.inputs if isinstance(array, View) else ()
    return [array for array in seen if not isinstance(array, View)]


def _file_states(leaves: list[Array], source: Store, target: Store) -> list[str] | None:
    """What shows a change that the arrays' identities can miss. None if nothing would.

    Zarr's identity ignores its chunks. Others trust a time, which `tar` or `cp -p` can set and a
    web server may not give.
    """
    paths = {source.url} if source.is_folder and os.path.isfile(source.url) else set()
    needs_all: dict[Store, bool] = {}  # the stores to list, and whether that must be complete
    for leaf in leaves:
        if isinstance(leaf, DaskSource):  # Dask may name it after a path, whatever that holds
            return None
        if isinstance(leaf, StoredArray | Zeros):
            continue
        if not isinstance(leaf, StridedArray | MemoryArray | DeflatedArray):
            needs_all[leaf.store] = True  # it is made of many files
        elif not leaf.store.is_writable:
            needs_all.setdefault(leaf.store, False)
        elif isinstance(leaf, StridedArray) and leaf.store.is_folder:
            paths.add(f"{leaf.store.url}/{leaf.chunk.key}")
    # The output may lie inside its source's folder, and is at first in a hidden one.
    parent, name = target.split()
    states, output = [], (f"{target.url}/", f"{parent.url}/.{name}.zshard-")
    for store in needs_all:
        try:
            for file in store.statuses():
                if (url := f"{store.url}/{file.key}").startswith(output):
                    continue
                if store.is_folder:
                    paths.add(url)
                else:
                    states.append(ascii(file))
        except UnsupportedValueError:  # a web server lists only the files that were opened
            if needs_all[store]:
                return None
    for path in paths:
        with suppress(OSError):  # a read will say what is wrong with it
            status = os.stat(path)
            states.append(ascii((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)))
    return sorted(states)
