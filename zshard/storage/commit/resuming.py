"""Attempts that outlive a kill, an interrupt or a failure, so that the next can go on from them.

An attempt is known by a fingerprint of its job, which must cover all that decides the bytes of its
files. The protocols hand over only that job's files, but any of them may be cut short or damaged.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from dask.utils import format_bytes

from zshard.errors import CheckpointExistsError, CorruptCheckpointError, MismatchError, StorageError
from zshard.storage import posix
from zshard.storage.commit.ownership import is_bookkeeping
from zshard.storage.commit.protocol import Kind
from zshard.storage.failures import failing_as
from zshard.storage.store import TEMPORARY, Store, folders_of

_log = logging.getLogger("zshard")
# Another attempt would meet these too.
_LASTING = (CorruptCheckpointError, CheckpointExistsError, MismatchError)


class Attempt(NamedTuple):
    store: Store  # where the files go
    leftovers: dict[str, int]  # the size of each file that is there already, durable but unchecked
    temporary: dict[str, int]  # the same for temporary files, which may not be durable


@contextmanager
def resumable(
    target: Store,
    kind: Kind,
    root: bytes,
    job: bytes | None,
    *,
    overwrite: bool,
    on_cluster: bool,
    draft: bytes | None = None,
) -> Iterator[Attempt]:
    """Write an output's files in the block. `root` commits them when it ends.

    If it raises, they stay for the next attempt, unless the error is one that would come again,
    or `job` is None since no attempt could be known for the same. `draft` is as for `begin`.
    """
    draft, name = draft or root, hashlib.sha256(job).hexdigest()[:16] if job else ""
    commit = target.commits.begin(kind, overwrite, draft, name)
    try:
        attempt = _found_in(commit.store) if job else Attempt(commit.store, {}, {})
        if found := sum(attempt.leftovers.values()) + sum(attempt.temporary.values()):
            _log.info(
                "resuming %s from the %s of an earlier attempt", target.where(), format_bytes(found)
            )
        with _saying_what_stays(commit.store) if job else nullcontext():
            yield attempt
        _delete_temporary_files(commit.store, kind, draft)
        commit.commit(root)
    except BaseException as error:
        end = commit.suspend if job and not isinstance(error, _LASTING) else commit.abort
        end(writers_stopped=not on_cluster)
        raise


@contextmanager
def _saying_what_stays(store: Store) -> Iterator[None]:
    """The files may be hidden, and be what has filled the disk."""
    try:
        yield
    except StorageError as error:
        error.add_note(f"What has arrived stays in {store.where()}, to resume from.")
        raise


def _delete_temporary_files(store: Store, kind: Kind, draft: bytes) -> None:
    """Those of a killed attempt, and of tasks that a cluster ran twice."""
    temporary = list(filter(TEMPORARY.search, store.files()))
    if temporary and (owns := kind.owner(draft, store.where(kind.root))):
        store.delete([key for key in temporary if owns(TEMPORARY.sub("", key))])


def _found_in(store: Store) -> Attempt:
    listed = {file.key: file.size for file in store.statuses() if not is_bookkeeping(file.key)}
    temporary = {key: size for key, size in listed.items() if TEMPORARY.search(key)}
    sizes = {key: size for key, size in listed.items() if key not in temporary}
    if sizes and store.is_folder:  # a killed writer may not have synced them
        folders = {folder for key in sizes for folder in folders_of(key)}
        for key in (*sizes, *folders, ""):
            with failing_as("sync", path := f"{store.url}/{key}"):
                posix.sync_folder(path)  # which serves a file as well
    return Attempt(store, sizes, temporary)
