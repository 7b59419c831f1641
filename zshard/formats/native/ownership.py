"""Telling a checkpoint's files from anyone else's."""

from __future__ import annotations

from zshard.errors import CheckpointExistsError, CorruptCheckpointError, UnsupportedValueError
from zshard.formats.native.recognising import enclosing, recognise
from zshard.spec import keys
from zshard.spec.hierarchy import zarr_metadata
from zshard.spec.manifest import Manifest, is_bare_zarr
from zshard.storage.commit.protocol import Kind, Owns


def _owner(root: bytes, where: str) -> Owns | None:
    if is_bare_zarr(root):
        return None
    try:
        manifest = Manifest.decode(root, where)
    except (CorruptCheckpointError, UnsupportedValueError) as error:
        raise CheckpointExistsError(
            f"zshard cannot tell which files beside {where} are its own, so it will not replace "
            f"or delete them; remove the folder yourself, or choose another path. ({error})"
        ) from None
    return files_of(manifest)


def files_of(manifest: Manifest) -> Owns:
    private = keys.private_folder(manifest.save_id) + "/"
    described = {} if manifest.packed else zarr_metadata(manifest.catalog)
    files = {file.name for file in manifest.files}
    grids = {} if manifest.packed else {e.folder: e.spec.grid for e in manifest.catalog.entries}

    def owns(key: str) -> bool:
        if key == keys.METADATA or key in described or key in files or key.startswith(private):
            return True
        folder, _, name = key.removesuffix(keys.FOOTER_SUFFIX).rpartition("/")
        return folder in grids and keys.chunk_position(name, grids[folder]) is not None

    return owns


CHECKPOINT = Kind(keys.METADATA, _owner, recognise=recognise, enclosing=enclosing)
