"""save_sharded and save_sharded_async."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from zshard.browse.checkpoint import Source
from zshard.engine.progress import Progress
from zshard.formats.given_files import Files
from zshard.saving.report import SaveReport
from zshard.saving.request import Keywords, SaveRequest
from zshard.saving.saver import saver
from zshard.storage.locate import Location, StorageOptions
from zshard.tree.selection import Select

if TYPE_CHECKING:
    from distributed import Client

_TIMEOUT = 600.0


def save_sharded(
    path: Location,
    state: object,
    *,
    overwrite: bool = False,
    base: Source | None = None,
    attrs: Mapping[str, Any] | None = None,
    files: Files = (),
    select: Select = None,
    compression: str | None = None,
    layout: str = "plain",
    group: object = None,
    collective: bool = True,
    timeout: float | timedelta = _TIMEOUT,
    client: Client | None = None,
    storage_options: StorageOptions = None,
    progress: Progress = None,
) -> SaveReport:
    """Save a state. Every rank of the process group must call it, with the same path.

    When it returns, the path durably holds the whole checkpoint. If it raises, it raises on every
    rank, and the path holds the whole old checkpoint, the whole new one, or none.

    Args:
        path: A folder, or an `s3://`, `gs://` or `az://` URL.
        state: A module, or dicts, lists and tuples of tensors, arrays, modules, optimizers,
            generators, objects with `state_dict`, and plain values.
        overwrite: Atomically replace a checkpoint that is already there.
        base: An earlier checkpoint. A tensor that has not changed since then is not written, but
            linked to. The new checkpoint does not need the base afterwards.
        attrs: Plain values to keep with the checkpoint, shown by `open(path).attrs`.
        files: Files to commit with it, such as `config.json`: a dict from names to bytes, text or
            a `pathlib.Path`; or paths, folders and globs. Any rank may give some, and ranks that
            give the same name must give the same bytes.
        select: The names to save: one or more patterns, or a function of the name.
        compression: `"lz4"` or `"zstd"`.
        layout: `"plain"`, which Zarr readers open, or `"packed"`, a few files for each rank.
        group: The process group that saves, if not the default one.
        collective: False to save from this process alone, which must then hold every shard.
        timeout: How many seconds to wait while no rank makes progress.
        client: A `distributed.Client`, whose workers compute and write the state's Dask arrays.
        storage_options: Settings and credentials for an object store.
        progress: True for a bar, or a function of bytes done and bytes in all.
    """
    return saver.save(SaveRequest(path, state, Keywords.among(locals())))


def save_sharded_async(
    path: Location,
    state: object,
    *,
    overwrite: bool = False,
    base: Source | None = None,
    attrs: Mapping[str, Any] | None = None,
    files: Files = (),
    select: Select = None,
    compression: str | None = None,
    layout: str = "plain",
    group: object = None,
    collective: bool = True,
    timeout: float | timedelta = _TIMEOUT,
    client: Client | None = None,
    storage_options: StorageOptions = None,
    progress: Progress = False,
) -> Future[SaveReport]:
    """Like `save_sharded`, but return as soon as the state is copied to host memory.

    The state and the files may be changed at once. The future gives the report once the checkpoint
    has committed, and Python waits for it before exiting. A process runs one save at a time, so a
    second call first waits for this one, and raises its failure if nobody has taken that from the
    future. The ranks' first save, and their first after a failure, also waits until every rank
    has called.
    """
    return saver.save_async(SaveRequest(path, state, Keywords.among(locals())))
