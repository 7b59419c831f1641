"""The groups and arrays that other Zarr readers see below the root."""

from __future__ import annotations

import json

from zshard.spec import keys, values
from zshard.spec.array_spec import GROUP_METADATA
from zshard.spec.manifest import Catalog

GROUP = values.canonical(GROUP_METADATA).encode()


def zarr_metadata(catalog: Catalog, chunkless_only: bool = False) -> dict[str, bytes]:
    """The zarr.json of each array, and of each group above them, by key."""
    groups = dict.fromkeys(keys.ancestors(entry.folder for entry in catalog.entries), GROUP)
    arrays = {
        entry.folder: entry.spec.zarr_metadata
        for entry in catalog.entries
        if not (chunkless_only and entry.spec.grid.size)
    }
    nodes = arrays if catalog.scope else groups | arrays
    return {f"{folder}/{keys.METADATA}": data for folder, data in nodes.items()}


def is_equivalent(found: bytes | None, expected: bytes) -> bool:
    """Whether a stored zarr.json describes the same node as the one that zshard would write."""
    free = {"attributes": None, "storage_transformers": None}
    accepted = [{**json.loads(expected), **free}]
    if isinstance(kind := accepted[0].get("data_type"), dict):  # release 1 wrote raw bits
        size = kind["configuration"]["length_bytes"]
        accepted.append({**accepted[0], "data_type": f"r{8 * size}", "fill_value": [0] * size})
    try:
        return {**json.loads(found or b""), **free} in accepted
    except (ValueError, TypeError, RecursionError):
        return False
