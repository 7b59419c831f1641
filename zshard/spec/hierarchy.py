"""The groups and arrays that other Zarr readers see below the root."""

from __future__ import annotations

from zshard.spec import keys, values
from zshard.spec.array_spec import GROUP_METADATA
from zshard.spec.manifest import Catalog

GROUP = values.canonical(GROUP_METADATA).encode()


def zarr_metadata(catalog: Catalog, chunkless_only: bool = False) -> dict[str, bytes]:
    """The zarr.json of each array, and of each group above them, by key."""
    groups = {group: GROUP for entry in catalog.entries for group in keys.ancestors(entry.folder)}
    arrays = {
        entry.folder: entry.spec.zarr_metadata
        for entry in catalog.entries
        if not (chunkless_only and entry.spec.grid.size)
    }
    nodes = arrays if catalog.scope else groups | arrays
    return {f"{folder}/{keys.METADATA}": data for folder, data in nodes.items()}
