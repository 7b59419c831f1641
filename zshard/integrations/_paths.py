"""What is at a path that a framework has named: a zshard checkpoint, or one of its own."""

from __future__ import annotations

import hashlib
import os
import shutil

from zshard.errors import CheckpointExistsError, UnsupportedValueError
from zshard.formats.native.deleting import delete_checkpoint
from zshard.formats.native.documents import read_manifest
from zshard.formats.native.ownership import CHECKPOINT
from zshard.spec import keys
from zshard.storage import posix
from zshard.storage.commit.ownership import cannot_overwrite
from zshard.storage.commit.workspace import workspace_beside
from zshard.storage.failures import failing_as
from zshard.storage.local import LocalStore
from zshard.storage.locate import locate


def is_committed(path: str) -> bool:
    """Whether the path holds a whole zshard checkpoint."""
    try:
        store = locate(path)
    except UnsupportedValueError:
        return False  # a URL that only the framework can read
    return any(read_manifest(place) is not None for place in store.commits.places_to_read())


def remove(path: str) -> None:
    """Remove all that is at the path, as the frameworks' retention does. A link is not followed."""
    with failing_as("delete", path):
        if os.path.islink(path) or os.path.isfile(path):
            os.remove(path)
            return
        store = locate(path)
        try:
            store.commits.recover(CHECKPOINT)
            # Deleting an uncommitted checkpoint would wait for a crashed save's lease.
            if is_committed(path):
                # This goes first, so that a crash leaves no partial checkpoint that opens.
                delete_checkpoint(store)
        except (CheckpointExistsError, UnsupportedValueError):
            store.delete([keys.METADATA])  # zshard cannot tell which files are its own
        if not isinstance(store, LocalStore):
            store.delete(list(store.files()))
            folder, name = store.split()
            if folder.has(name):
                folder.delete([name])
        elif os.path.isdir(store.url):
            shutil.rmtree(store.url)


def hidden_beside(path: str) -> str:
    """A name in the same folder, which no framework will mistake for a step."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(folder, f".zshard-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}")


def can_hide(path: str) -> bool:
    """Whether a hidden checkpoint can be renamed to this path. Not in a bucket, even mounted."""
    if "://" in path:
        return False
    hidden = hidden_beside(path)
    with failing_as("save to", path):
        posix.make_folders(os.path.dirname(hidden))
        with workspace_beside(hidden) as workspace:
            return workspace.can_rename


def move_into_place(hidden: str, path: str) -> str:
    """Rename a hidden checkpoint to `path`. Returns where anything that was there is now."""
    path, old = os.path.abspath(path), hidden
    with failing_as("commit", path):
        if not os.path.lexists(path):
            os.rename(hidden, path)
        elif not posix.exchange(hidden, path):
            if not can_hide(path):
                remove(hidden)
                raise cannot_overwrite(locate(path))
            remove(old := f"{hidden}-old")
            os.rename(path, old)
            try:
                os.rename(hidden, path)
            except OSError:
                os.rename(old, path)
                raise
        posix.sync_folder(os.path.dirname(path))
    return old
