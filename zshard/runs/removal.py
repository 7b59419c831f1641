"""Deleting one step: at the user's request, or because it is damaged and is being saved again."""

from __future__ import annotations

import errno

from zshard.errors import (
    CheckpointExistsError,
    CorruptCheckpointError,
    StorageError,
    UnsupportedValueError,
    listing,
    warn,
)
from zshard.formats.detect import open_contents
from zshard.formats.native.deleting import delete_checkpoint
from zshard.formats.native.ownership import CHECKPOINT
from zshard.runs.damage import Damage, has_lost_manifest, require_sound
from zshard.runs.folder import RunFolder
from zshard.storage import waiting
from zshard.storage.commit.ownership import inventory_for, read_inventory, refuse_foreign_files

# A rank that loses the race to delete a step waits this long for the winner to take its manifest.
_LOOKS, _SECONDS_BETWEEN_LOOKS = 50, 0.1
_TAKEN_MEANWHILE = (errno.ENOENT, errno.ESTALE)


def delete_step(run: RunFolder, step: int) -> None:
    """Any number of ranks may do this at once. They cannot agree first, since one may be alone."""
    if run.is_link(step):
        raise CheckpointExistsError(
            f"{run.store.where(str(step))} is a link, which zshard did not make and never "
            "deletes; remove the link yourself"
        )
    if links := [n for n in run.numbers() if n != step and step in run.linked_from(n)]:
        raise CheckpointExistsError(
            f"step {step} of {run.store.where()} holds the data of step {listing(links)}, which "
            "links to it; remove the link first, or put a copy in its place"
        )
    try:
        left = delete_checkpoint(run.child(step))
    except (CheckpointExistsError, StorageError) as error:
        may_be_a_race = isinstance(error, CheckpointExistsError) or error.errno in _TAKEN_MEANWHILE
        if not (may_be_a_race and _goes_soon(run, step)):
            raise
    else:
        if left:
            warn(left_behind(step, left))


def left_behind(step: int, files: list[str]) -> str:
    return f"deleted step {step}, but left files that zshard did not write: {listing(files)}"


def _goes_soon(run: RunFolder, step: int) -> bool:
    for _ in range(_LOOKS):
        if run.committed(step) is None:
            return True
        waiting.wait(_SECONDS_BETWEEN_LOOKS)
    return False


def clear_if_damaged(run: RunFolder, damage: Damage, step: int, *, overwrite: bool) -> None:
    """Make way for a save. All but damage is left for the save itself to replace or refuse."""
    store = run.child(step)
    if not any(store.entries()) or run.is_link(step):
        return
    if (found := run.committed(step)) is None:
        if not has_lost_manifest(store):
            return
    elif overwrite and store.is_folder and not damage.is_known(step):
        return  # it is replaced atomically, sound or not
    elif not _is_damaged(run, step) or run.committed(step) != found:
        return
    if (inventory := inventory_for(store, CHECKPOINT)) is not None:
        # These would stop the save anyway, and then nothing should have been deleted.
        owns = read_inventory(CHECKPOINT, inventory, store.where())
        refuse_foreign_files(store, CHECKPOINT, owns)
        delete_checkpoint(store)


def _is_damaged(run: RunFolder, step: int) -> bool:
    try:
        require_sound(open_contents(run.child(step)))
    except CorruptCheckpointError:
        return True
    except UnsupportedValueError:  # a later release's, which may well be sound
        return False
    return False
