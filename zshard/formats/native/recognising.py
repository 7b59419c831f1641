"""Telling a checkpoint's files by their own marks, when its manifest is damaged or missing."""

from __future__ import annotations

import json
import re
from contextlib import suppress

from zshard.errors import CorruptCheckpointError, StorageError, UnsupportedValueError
from zshard.formats.native.documents import read_manifest
from zshard.formats.native.parts import has_digest
from zshard.formats.parallel import on_threads
from zshard.geometry.grid import Grid
from zshard.spec import keys, limits
from zshard.spec.array_spec import MARK
from zshard.spec.files import FileEntry
from zshard.spec.manifest import Manifest, parsing
from zshard.spec.values import Json, canonical
from zshard.storage.store import TEMPORARY, Store

_PRIVATE = re.compile(keys.private_folder("[0-9a-f]{32}/"))
# A manifest's start, and its middle. Someone else's attributes may well use one of these names.
_MANIFEST = re.compile(rb'"zshard":\s*\{\s*"arrays":|"save_id":\s*"[0-9a-f]{32}",\s*"text_keys":')
_FILE_ENTRY = re.compile(rb'("(?:[^"\\]|\\.){1,4200}"):\[(\d{1,10}),"([0-9a-f]{64})"\]')


def recognise(store: Store, root: bytes | None) -> list[str]:
    """The keys that zshard wrote for certain, if this can be a checkpoint that it reads."""
    if root is not None and newer_version(store, root):
        return []
    present = {TEMPORARY.sub("", key) for key in store.files()}
    found = [key for key in present if _PRIVATE.match(key)] + _arrays(store, present)
    if root is not None:
        found += _side_files(store, root, present)
        is_blank = present == {keys.METADATA} and not root.strip(b"\0")
        if found or is_blank or _MANIFEST.search(root):
            found.append(keys.METADATA)
    return [] if not found or enclosing(store) else sorted(found)


def newer_version(store: Store, root: bytes) -> UnsupportedValueError | None:
    """The refusal of a manifest from a later release, whose files may be marked in other ways."""
    try:
        with suppress(CorruptCheckpointError):
            Manifest.decode(root, store.where(keys.METADATA))
    except UnsupportedValueError as error:
        return error
    return None


def enclosing(store: Store) -> Store | None:
    """The nearest checkpoint whose folder this path lies in."""
    above: list[Store] = []
    while True:
        store, name = store.split()
        if not name:
            return next(filter(_has_manifest, above), None)
        if _PRIVATE.match(f"{name}/"):  # first, since a rank's document looks like a manifest
            return store
        above.append(store)


def _has_manifest(store: Store) -> bool:
    with suppress(StorageError, CorruptCheckpointError):  # it need not be ours to read
        return read_manifest(store) is not None
    return False


def _arrays(store: Store, present: set[str]) -> list[str]:
    """Marked nodes and their chunks. Only below marked groups, so none of a nested checkpoint."""
    suffix = f"/{keys.METADATA}"
    level = [key.removesuffix(suffix) for key in present if key.endswith(suffix)]
    described = [folder for folder in level if keys.is_safe(folder) and not _PRIVATE.match(folder)]
    groups, found, grids = {""}, [], {}
    while level := [folder for folder in described if folder.rpartition("/")[0] in groups]:
        groups = set()
        nodes = on_threads(lambda each: _marked(store, each + suffix), level, store.read_threads)
        for folder, node in zip(level, nodes, strict=True):
            if node is None:
                continue
            found.append(folder + suffix)
            if (grid := _grid(node)) is None:
                groups.add(folder)
            else:
                grids[folder] = grid
    for key in present:
        folder, _, name = key.removesuffix(keys.FOOTER_SUFFIX).rpartition("/")
        if folder in grids and keys.chunk_position(name, grids[folder]) is not None:
            found.append(key)
    return found


def _marked(store: Store, key: str) -> Json:
    with suppress(CorruptCheckpointError), parsing(key):
        node = json.loads(data := store.get(key, limits.DOCUMENT_BYTES) or b"")
        # An array that someone derived from ours may have the mark too, but not our spacing.
        if node["attributes"] == MARK and data == canonical(node).encode():
            return node
    return None


def _grid(node: Json) -> Grid | None:
    """One with as many chunks along each dim as this array. None for a group."""
    with suppress(CorruptCheckpointError), parsing(keys.METADATA):
        chunks = node["chunk_grid"]["configuration"]
        if "chunk_shape" in chunks:
            return Grid.regular(tuple(node["shape"]), chunks["chunk_shape"])
        counts = tuple(sum(count for _, count in runs) for runs in chunks["chunk_shapes"])
        return Grid.regular(counts, [1] * len(counts))
    return None


def _side_files(store: Store, root: bytes, present: set[str]) -> list[str]:
    """Those whose name and digest can still be read in the damaged manifest."""
    listed = {name: (int(size), sha.decode()) for name, size, sha in _FILE_ENTRY.findall(root)}
    return [
        key
        for key in present
        if (facts := listed.get(canonical(key).encode()))
        and has_digest(store, FileEntry(key, *facts))
    ]
