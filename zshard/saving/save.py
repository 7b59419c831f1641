"""save_sharded and save_sharded_async."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple

from zshard.engine.progress import Progress, check_progress
from zshard.engine.scheduler import check_client
from zshard.formats.native.output import Options, encode_attrs
from zshard.saving.background import background
from zshard.saving.capture import capture
from zshard.saving.protocol import Save
from zshard.saving.ranks import assemble
from zshard.storage.locate import Location, StorageOptions, locate
from zshard.tree.selection import Select, Selection

_TIMEOUT = 600.0


class Keywords(NamedTuple):
    """The keyword arguments of a save, which the manager takes too."""

    overwrite: bool
    attrs: Mapping[str, Any] | None
    select: Select
    compression: str | None
    layout: str
    group: Any
    collective: bool
    timeout: float | timedelta
    client: Any
    storage_options: StorageOptions
    progress: Progress

    @staticmethod
    def among(arguments: Mapping[str, Any]) -> Keywords:
        return Keywords(*(arguments[name] for name in Keywords._fields))


def save_sharded(
    path: Location,
    state: Any,
    *,
    overwrite: bool = False,
    attrs: Mapping[str, Any] | None = None,
    select: Select = None,
    compression: str | None = None,
    layout: str = "plain",
    group: Any = None,
    collective: bool = True,
    timeout: float | timedelta = _TIMEOUT,
    client: Any = None,
    storage_options: StorageOptions = None,
    progress: Progress = None,
) -> None:
    """Save a state. Every rank of the process group must call it, with the same path.

    When it returns, the path durably holds the whole checkpoint. If it raises, it raises on every
    rank, and the path holds the whole old checkpoint, the whole new one, or none.

    Args:
        path: A folder, or an `s3://`, `gs://` or `az://` URL.
        state: A module, or dicts, lists and tuples of tensors, arrays, modules, optimizers,
            generators, objects with `state_dict`, and plain values.
        overwrite: Atomically replace a checkpoint that is already there.
        attrs: Plain values to keep with the checkpoint, shown by `open(path).attrs`.
        select: One or more patterns. Only the names that match, and all below them, are saved.
        compression: `"lz4"` or `"zstd"`.
        layout: `"plain"`, which Zarr readers open, or `"packed"`, a few files for each rank.
        group: The process group that saves, if not the default one.
        collective: False to save from this process alone, which must then hold every shard.
        timeout: How many seconds to wait while no rank makes progress.
        client: A `distributed.Client`, whose workers compute and write the state's Dask arrays.
        storage_options: Settings and credentials for an object store.
        progress: True for a bar, or a function of bytes done and bytes in all.
    """
    with background.turn():
        prepare(path, state, Keywords.among(locals()), snapshot=False).run()


def save_sharded_async(
    path: Location,
    state: Any,
    *,
    overwrite: bool = False,
    attrs: Mapping[str, Any] | None = None,
    select: Select = None,
    compression: str | None = None,
    layout: str = "plain",
    group: Any = None,
    collective: bool = True,
    timeout: float | timedelta = _TIMEOUT,
    client: Any = None,
    storage_options: StorageOptions = None,
    progress: Progress = False,
) -> Future[None]:
    """Like `save_sharded`, but return as soon as the state is copied to host memory.

    The state may be changed at once. The future is done when the checkpoint has committed, and
    Python waits for it before exiting. A process runs one save at a time, so a second call first
    waits for this one, and raises its failure if nobody has taken that from the future.
    """
    with background.turn():
        return start(prepare(path, state, Keywords.among(locals()), snapshot=True))


def start(save: Save) -> Future[None]:
    return background.start(save.run, save.target.where())


def prepare(
    path: Location,
    state: Any,
    given: Keywords,
    *,
    snapshot: bool,
    check: Callable[[], object] = lambda: None,
    after_commit: Callable[[], None] = lambda: None,
) -> Save:
    """Do the part of a save that needs the caller's thread, and tell every rank if it fails."""
    label = str(path) if isinstance(path, str | os.PathLike) else ""
    team = assemble(label, given.group, given.collective, given.timeout)
    try:
        background.wait()
        check()
        check_client(given.client)
        check_progress(given.progress)
        target = locate(path, given.storage_options)
        options = Options(given.overwrite, given.compression, given.layout)
        selection, attrs = Selection(given.select), encode_attrs(given.attrs)
        team.arrive()
        tree = capture(state, selection, team)
        if snapshot:
            background.snapshots.take(tree)
    except BaseException as error:
        team.fail(error)
        raise
    unmatched = selection.unmatched()
    return Save(
        team, target, tree, unmatched, options, attrs, given.client, given.progress, after_commit
    )
