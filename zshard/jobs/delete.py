"""delete: removing a checkpoint, and nothing else."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import unquote, urlsplit

from zshard.errors import UnsupportedValueError, listing, warn
from zshard.formats.native.deleting import delete_checkpoint
from zshard.jobs.export_index import delete_unfinished_export
from zshard.storage.locate import Location, StorageOptions, locate_output


def delete(path: Location, *, storage_options: StorageOptions = None) -> None:
    """Delete a zshard checkpoint, even a damaged one, and what crashed jobs left at its path.

    At every moment the path holds the whole checkpoint, or none. Files that zshard did not write
    stay, with a warning that names them. Other formats, a run's folder and links are refused.

    Args:
        path: A local folder, or an `s3://`, `gs://` or `az://` URL.
        storage_options: Settings and credentials for an object store.
    """
    store = locate_output(path, storage_options)
    if store.is_folder and _is_link(os.fsdecode(path)):
        raise UnsupportedValueError(
            f"{os.fsdecode(path)!r} is a link to {store.where()}; give that path to delete the "
            "checkpoint, or remove just the link yourself"
        )
    if (left := delete_unfinished_export(store)) is None:
        left = delete_checkpoint(store, missing_ok=False)
    if left:
        warn(
            f"deleted the checkpoint {store.where()}, but left files that zshard did not write, "
            f"or cannot tell that it did: {listing(left)}"
        )


def _is_link(path: str) -> bool:
    local = unquote(urlsplit(path).path) if path.lower().startswith("file://") else path
    return os.path.islink(Path(os.path.expanduser(local)))  # a Path drops a final slash
