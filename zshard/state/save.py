"""save_sharded and save_sharded_async."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

from zshard.browse.progress import Progress, check_progress
from zshard.engine.graph import check_client
from zshard.engine.output import Options, encode_attrs
from zshard.format.selection import Select, Selection
from zshard.state.background import background
from zshard.state.capture import capture
from zshard.state.protocol import Save
from zshard.state.team import DEFAULT_TIMEOUT, assemble
from zshard.storage.locate import Location, StorageOptions, locate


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
    timeout: float | timedelta = DEFAULT_TIMEOUT,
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
        layout: `"plain"`, which any Zarr reader opens, or `"packed"`, a few files for each rank.
        group: The process group that saves, if not the default one.
        collective: False to save from this process alone, which must then hold every shard.
        timeout: How many seconds to wait while no rank makes progress.
        client: A `distributed.Client`, whose workers compute and write the state's Dask arrays.
        storage_options: Settings and credentials for an object store.
        progress: True for a bar, or a function of bytes done and bytes in all.
    """
    with background.turn:
        prepare(path, state, snapshot=False, **_keywords(locals())).run()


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
    timeout: float | timedelta = DEFAULT_TIMEOUT,
    client: Any = None,
    storage_options: StorageOptions = None,
    progress: Progress = False,
) -> Future[None]:
    """Like `save_sharded`, but return as soon as the state is copied to host memory.

    The state may be changed at once. The future is done when the checkpoint has committed, and
    Python waits for it before exiting. A process runs one save at a time, so a second call first
    waits for this one, and raises its failure if nobody has taken that from the future.
    """
    with background.turn:
        return start(prepare(path, state, snapshot=True, **_keywords(locals())))


def _keywords(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in ("path", "state")}


def start(save: Save) -> Future[None]:
    return background.start(save.run, save.target.where())


def prepare(
    path: Location,
    state: Any,
    *,
    snapshot: bool,
    check: Callable[[], object] | None = None,
    overwrite: bool = False,
    attrs: Mapping[str, Any] | None = None,
    select: Select = None,
    compression: str | None = None,
    layout: str = "plain",
    group: Any = None,
    collective: bool = True,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
    client: Any = None,
    storage_options: StorageOptions = None,
    progress: Progress = False,
    after_commit: Callable[[], None] | None = None,
) -> Save:
    """Do the part of a save that needs the caller's thread, and tell every rank if it fails."""
    team = assemble(
        str(path) if isinstance(path, str | os.PathLike) else "", group, collective, timeout
    )
    try:
        background.wait()
        if check is not None:
            check()
        check_client(client)
        check_progress(progress)
        target, options = locate(path, storage_options), Options(overwrite, compression, layout)
        selection, encoded_attrs = Selection(select), encode_attrs(attrs)
        team.arrive()
        tree = capture(state, selection, team)
        if snapshot:
            background.snapshot(tree)
    except BaseException as error:
        team.fail(error)
        raise
    unmatched = selection.unmatched()
    return Save(
        team, target, tree, unmatched, options, encoded_attrs, client, progress, after_commit
    )
