"""The groups and arrays that other Zarr readers see below the root."""

from __future__ import annotations

from zshard.format import keys, values
from zshard.format.form import GROUP_METADATA
from zshard.format.manifest import Catalog

GROUP = values.canonical(GROUP_METADATA).encode()


def zarr_metadata(catalog: Catalog, chunkless_only: bool = False) -> dict[str, bytes]:
    """The zarr.json of each array, and of each group above them, by key."""
    groups = {group: GROUP for record in catalog.records for group in keys.ancestors(record.folder)}
    arrays = {
        record.folder: record.form.zarr_metadata
        for record in catalog.records
        if not (chunkless_only and record.form.grid.size)
    }
    nodes = arrays if catalog.scope else groups | arrays
    return {f"{folder}/{keys.METADATA}": data for folder, data in nodes.items()}
