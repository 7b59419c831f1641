"""Attempts that outlive a kill, an interrupt or a failure, so that the next can go on from them.

An attempt is known by a fingerprint of its job, which must cover all that decides the bytes of its
files. The protocols hand over only that job's files, but any of them may be cut short or damaged.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from zshard.errors import CheckpointExistsError, CorruptCheckpointError
from zshard.storage import posix
from zshard.storage.commit.ownership import is_bookkeeping
from zshard.storage.commit.protocol import Kind
from zshard.storage.failures import failing_as
from zshard.storage.store import TEMPORARY, Store, folders_of


class Attempt(NamedTuple):
    store: Store  # where the files go
    leftovers: dict[str, int]  # the size of each file that is there already, durable but unchecked


@contextmanager
def resumable(
    target: Store, kind: Kind, root: bytes, job: bytes, *, overwrite: bool, on_cluster: bool
) -> Iterator[Attempt]:
    """Write an output's files in the block. `root` commits them when it ends.

    If it raises, they stay for the next attempt, unless the error is one that would come again.
    """
    commit = target.commits.begin(kind, overwrite, root, hashlib.sha256(job).hexdigest()[:16])
    try:
        yield Attempt(commit.store, _leftovers(commit.store))
        _delete_temporary_files(commit.store, kind, root)
        commit.commit(root)
    except (CorruptCheckpointError, CheckpointExistsError):
        commit.abort(writers_stopped=not on_cluster)
        raise
    except BaseException:
        commit.suspend(writers_stopped=not on_cluster)
        raise


def _delete_temporary_files(store: Store, kind: Kind, root: bytes) -> None:
    """Those of a killed attempt, and of tasks that a cluster ran twice."""
    temporary = list(filter(TEMPORARY.search, store.files()))
    if temporary and (owns := kind.owner(root, store.where(kind.root))):
        store.delete([key for key in temporary if owns(TEMPORARY.sub("", key))])


def _leftovers(store: Store) -> dict[str, int]:
    sizes = {
        status.key: status.size
        for status in store.statuses()
        if not is_bookkeeping(status.key) and not TEMPORARY.search(status.key)
    }
    if sizes and store.is_folder:  # a killed writer may not have synced them
        folders = {folder for key in sizes for folder in folders_of(key)}
        for key in (*sizes, *folders, ""):
            with failing_as("sync", path := f"{store.url}/{key}"):
                posix.sync_folder(path)  # which serves a file as well
    return sizes
