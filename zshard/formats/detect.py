"""Opening whatever checkpoint a path holds, judged by its content."""

from __future__ import annotations

from contextlib import closing, suppress
from typing import NamedTuple

from zshard.engine.executor.chunks import blaming
from zshard.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    MismatchError,
    StorageError,
    listing,
    nearest,
)
from zshard.formats import dcp_folder, dcp_safetensors, hub_folder, safetensors, torch_save
from zshard.formats.contents import Contents
from zshard.formats.native.reader import open_stored
from zshard.spec import keys, limits
from zshard.spec.manifest import is_bare_zarr
from zshard.spec.values import Unreadable
from zshard.storage.commit.ownership import is_bookkeeping
from zshard.storage.store import Store, read_bytes
from zshard.tree import trees
from zshard.tree.trees import Tree

_ZARR_ROOTS = {keys.METADATA, ".zgroup", ".zarray"}
_FORMATS = "a zshard checkpoint, safetensors, a DCP folder, a torch.save file or a Zarr group"


class _File(NamedTuple):
    format: str
    tree: Tree
    attrs: dict[str, object]


def open_contents(target: Store) -> Contents:
    for store in target.commits.places_to_read():
        root = store.get(keys.METADATA, limits.DOCUMENT_BYTES)
        if root is not None and not is_bare_zarr(root):
            return open_stored(store, root)
    for store in target.commits.places_to_read():
        if contents := _open_foreign(store):
            return contents
    raise _not_found(target)


def _open_foreign(store: Store) -> Contents | None:
    folders, files = store.entries()
    if not folders and not files:
        parent, name = store.split()
        if not name or not parent.has(name):
            return None
        kind, tree, attrs = _read_file(parent, name, alone=True)
        if dcp_safetensors.MARK in attrs:
            dcp_safetensors.require_indexed_size(parent, hub_folder.INDEX, name)
        return Contents(store, kind, _nested(tree) if kind == "safetensors" else tree, attrs)
    if any(map(is_bookkeeping, files)) and hub_folder.INDEX not in files:
        raise CheckpointNotFoundError(
            f"{store.where()} holds only a save that is under way, crashed, or half deleted"
        )
    if dcp_folder.INDEX in files:
        return Contents(store, "DCP", dcp_folder.read_folder(store), text_keys=True)
    weights = hub_folder.main_files(store, files)
    if not weights and _ZARR_ROOTS.intersection(files):
        from zshard.formats.zarr_group import read_group

        return read_group(store)
    if weights := weights or hub_folder.other_files(store, files):
        kinds: list[str] = []
        from_dcp: list[str] = []

        def read(file: str) -> object:
            kind, tree, attrs = _read_file(store, file, alone=False)
            kinds.append(kind)
            if dcp_safetensors.MARK in attrs:
                from_dcp.append(file)
            return tree

        tree = _nested(hub_folder.read_folder(store, weights, read))
        if from_dcp:
            dcp_safetensors.require_indexed_size(store, hub_folder.INDEX, from_dcp[0])
        return Contents(store, kinds[0], tree)
    return None


def _read_file(store: Store, key: str, *, alone: bool) -> _File:
    with blaming("the model", store, key), closing(store.open(key)) as blob:
        start = read_bytes(blob, 0, min(blob.size(), 64))
    if safetensors.looks_like(start):
        arrays, metadata = safetensors.read_file(store, key)
        dcp_safetensors.require_whole(store, key, metadata)
        return _File("safetensors", arrays, metadata)
    if torch_save.looks_like(start):
        saved = torch_save.read_saved("", store, key)
        if type(saved) is Unreadable:
            raise saved.error()
        return _File("torch.save", {"value": saved} if trees.children(saved) is None else saved, {})
    if start.startswith(b"version https://git-lfs"):
        raise CorruptCheckpointError(f"{store.where(key)} is a Git LFS pointer; run 'git lfs pull'")
    if alone and not key.endswith((".safetensors", ".pt", ".pth", ".bin")):
        raise CheckpointNotFoundError(
            f"{store.where(key)} is a file, but not from safetensors or torch.save; "
            "if it is part of a checkpoint, give the checkpoint's folder"
        )
    raise CorruptCheckpointError(
        f"{store.where(key)} is {'not from safetensors or torch.save' if start else 'empty'}; "
        "copy or download it again"
    )


def _nested(flat: dict[str, object]) -> Tree:
    """Names with `/`, as `export` writes them, become levels again where they can."""
    try:
        return trees.nest((tuple(str(name).split("/")), leaf) for name, leaf in flat.items())
    except MismatchError:
        return flat


def _not_found(store: Store) -> CheckpointNotFoundError:
    folders, files = store.entries()
    if steps := sorted((name for name in folders if name.isdecimal()), key=int):
        return CheckpointNotFoundError(
            f"{store.where()} is not a checkpoint, but holds steps such as {listing(steps[-3:])}; "
            "give one step's path, or use zshard.CheckpointManager"
        )
    if folders or files:
        return CheckpointNotFoundError(
            f"{store.where()} is not {_FORMATS}, or its save never finished. "
            f"It holds {listing(sorted(folders + files), 5)}"
        )
    hint = ""
    with suppress(StorageError):
        parent, name = store.split()
        hint = nearest(
            name,
            sorted(n for names in parent.entries() for n in names if n[:1] != "." and n != name),
        )
    return CheckpointNotFoundError(f"there is no checkpoint at {store.where()}{hint}")
