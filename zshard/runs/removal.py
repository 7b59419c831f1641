"""Deleting one step: at the user's request, or because it is damaged and is being saved again."""

from __future__ import annotations

import errno
import logging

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
from zshard.runs.damage import Damage
from zshard.runs.folder import RunFolder
from zshard.runs.soundness import Finding, find_damage, has_lost_manifest
from zshard.storage import waiting
from zshard.storage.commit.ownership import inventory_for, read_inventory, refuse_foreign_files

_log = logging.getLogger("zshard")

# A rank that loses the race to delete a step waits this long for the winner to take its manifest.
_LOOKS, _SECONDS_BETWEEN_LOOKS = 50, 0.1
_TAKEN_MEANWHILE = (errno.ENOENT, errno.ESTALE)


def delete_step(run: RunFolder, step: int) -> None:
    """Any number of ranks may call this at once. They do not agree first, as one may call alone."""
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
    """Delete a damaged step before it is saved again. The save handles anything else there."""
    store = run.child(step)
    if not any(store.entries()) or run.is_link(step):
        return
    if (found := run.committed(step)) is None:
        if not has_lost_manifest(store):
            return
        reason = "it has lost its manifest"
    elif overwrite and store.is_folder and not damage.is_known(step):
        return  # it is replaced atomically, sound or not
    elif not (reason := _damage_in(run, damage, step)) or run.committed(step) != found:
        return
    if (inventory := inventory_for(store, CHECKPOINT)) is not None:
        # Foreign files would stop the save anyway, so they are refused before anything is deleted.
        owns = read_inventory(CHECKPOINT, inventory, store.where())
        refuse_foreign_files(store, CHECKPOINT, owns)
        _log.warning("deleting step %d to save it again, since it is damaged: %s", step, reason)
        delete_checkpoint(store)


def _damage_in(run: RunFolder, damage: Damage, step: int) -> str:
    try:
        contents = open_contents(run.child(step))
    except CorruptCheckpointError as error:
        return str(error)
    except UnsupportedValueError:  # a later release wrote it, and it may well be sound
        return ""
    finding = find_damage(contents, among=damage.suspects) if damage.suspects else Finding()
    if not finding.reason:
        finding = find_damage(contents)
    # I/O errors may come from a failing mount, so they alone are no reason to delete a step.
    if finding.is_io_error and not damage.is_known(step):
        raise StorageError(
            f"step {step} exists, and zshard cannot tell whether it is damaged; if the storage is "
            f"working, delete the step first. ({finding.reason})"
        )
    return finding.reason
