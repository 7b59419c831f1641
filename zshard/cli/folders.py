"""What a folder holds: a run's steps, or other checkpoints, in whatever state they are."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from typing import Literal, NamedTuple

from zshard.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    ZshardError,
    warn,
)
from zshard.formats.contents import Contents
from zshard.formats.detect import open_contents
from zshard.formats.native.documents import manifest_in
from zshard.formats.native.reader import open_stored
from zshard.formats.parallel import on_threads
from zshard.runs.folder import RunFolder, is_step_name
from zshard.runs.soundness import has_lost_manifest
from zshard.spec import keys
from zshard.storage.commit.ownership import has_bookkeeping
from zshard.storage.commit.workspace import staging_folder
from zshard.storage.locate import StorageOptions, locate
from zshard.storage.store import Store

State = Literal["committed", "damaged", "unreadable", "unfinished", "run"]
UNFINISHED = "its save or deletion is under way, or has crashed"


class Found(NamedTuple):
    state: State
    contents: Contents | None = None  # if it is committed
    reason: str = ""  # if it is not


def threads_for(store: Store) -> int:
    """How many folders to look into at once. On an object store each look is a round trip."""
    return store.read_threads if store.is_folder else 64


def run_at(store: Store) -> RunFolder | None:
    """The run whose folder this is, if it has a step in zshard's format, even a damaged one."""
    if manifest_in(store) is not None:
        return None
    run = RunFolder(store)
    return run if run.latest() or steps_of(run, is_or_was_committed) else None


def checkpoint_or_run(path: str, storage_options: StorageOptions) -> Contents | RunFolder:
    store = locate(path, storage_options)
    if (run := run_at(store)) is None:
        return open_contents(store)
    with suppress(CheckpointNotFoundError, CorruptCheckpointError):
        if (contents := open_contents(store)).store.url == store.url:
            warn(
                f"{store.where()} is taken for a {contents.format} checkpoint, and the steps that "
                "it also holds are passed over; give a step's path for that step"
            )
            return contents
    return run


def steps_of(run: RunFolder, test: Callable[[RunFolder, int], object]) -> list[int]:
    """The steps that pass a test. Unlike `run.steps()`, it looks into many folders at once."""
    numbers = run.numbers()
    found = on_threads(lambda n: bool(test(run, n)), numbers, threads_for(run.store))
    return list(compress(numbers, found))


def is_or_was_committed(run: RunFolder, step: int) -> bool:
    return run.committed(step) is not None or has_lost_manifest(run.child(step))


def missing_manifest(store: Store) -> str:
    return f"its manifest, {store.where(keys.METADATA)}, is missing"


def step_of(name: str) -> int | None:
    return int(name) if is_step_name(name) else None


def in_order(names: set[str]) -> list[str]:
    """Steps first, and `epoch-9` before `epoch-10`."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split("([0-9]+)", name)
        return [int(part) if at % 2 else part for at, part in enumerate(parts)], name

    return sorted(names, key=lambda name: (step_of(name) is None, key(name)))


def staged_in(store: Store) -> set[str]:
    """The names that saves are being written for in hidden folders, or were until they crashed."""
    hidden = [name for name in store.entries()[0] if name[0] == "."] if store.is_folder else []
    parts = (name[1:].rpartition(".zshard-") for name in hidden)
    return {
        name
        for name, _, token in parts
        if name and os.path.isdir(staging_folder(f"{store.url}/{name}", token))
    }


def look_into(store: Store, *, is_step: bool = False) -> Found | None:
    """None if the folder holds no checkpoint of any format, and no part of one."""
    try:
        if root := manifest_in(store):  # the usual case, in the fewest requests
            return Found("committed", open_stored(store, root))
        return Found("committed", open_contents(store))
    except CheckpointNotFoundError:
        if has_bookkeeping(store):
            return Found("unfinished", reason=UNFINISHED)
        if run_at(store):
            return Found("run", reason="it holds steps of its own")
        if is_step and has_lost_manifest(store):
            return Found("damaged", reason=missing_manifest(store))
        return None
    except CorruptCheckpointError as error:
        return Found("damaged", reason=str(error))
    except ZshardError as error:
        if isinstance(error, StorageError) and not store.is_folder:
            raise  # an outage is not about this checkpoint
        return Found("unreadable", reason=str(error))
