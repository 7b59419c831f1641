"""Deleting a checkpoint, and saying why a path holds none to delete."""

from __future__ import annotations

from zshard.errors import (
    CheckpointExistsError,
    CheckpointNotFoundError,
    UnsupportedValueError,
    ZshardError,
    listing,
)
from zshard.formats.native.ownership import CHECKPOINT
from zshard.formats.native.recognising import enclosing, newer_version
from zshard.spec import keys, limits
from zshard.storage.store import Store


def delete_checkpoint(store: Store, *, missing_ok: bool = True) -> list[str]:
    """Delete the checkpoint here, sound or not, and what crashed writers left of one.

    Returns the files that stay, since zshard did not write them or cannot tell that it did.
    """
    try:
        left = store.commits.delete(CHECKPOINT)
    except CheckpointExistsError:
        root = store.get(keys.METADATA, limits.DOCUMENT_BYTES)
        if root is not None and (refusal := newer_version(store, root) or _inside(store)):
            raise refusal from None
        raise
    if left is None and not missing_ok:
        raise _nothing_to_delete(store)
    return sorted(left or [])


def _inside(store: Store) -> UnsupportedValueError | None:
    if (outer := enclosing(store)) is None:
        return None
    return UnsupportedValueError(
        f"{store.where()} lies inside the checkpoint {outer.where()}, which can only be deleted "
        "whole; to write one without some of its tensors, use reshard with select="
    )


def _nothing_to_delete(store: Store) -> ZshardError:
    folders, files = store.entries()
    parent, name = store.split()
    if not folders and not files and not (name and parent.has(name)):
        return CheckpointNotFoundError(f"there is no checkpoint at {store.where()}")
    if refusal := _inside(store):
        return refusal
    if steps := sorted((name for name in folders if name.isdecimal()), key=int):
        return UnsupportedValueError(
            f"{store.where()} is not a checkpoint, but holds steps such as {listing(steps[-3:])}; "
            "give one step's path"
        )
    return UnsupportedValueError(
        f"{store.where()} is not a zshard checkpoint, and zshard deletes nothing else"
    )
