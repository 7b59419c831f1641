"""Opening whatever checkpoint a path holds, judged by its content."""

from __future__ import annotations

from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from zshard.engine.executor.chunks import blaming
from zshard.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    MismatchError,
    StorageError,
    UnsupportedValueError,
    listing,
    nearest,
)
from zshard.formats import run_folder, safetensors, zip_file
from zshard.formats.contents import Contents
from zshard.formats.dcp import folder as dcp_folder
from zshard.formats.dcp import megatron
from zshard.formats.dcp import safetensors as dcp_safetensors
from zshard.formats.deepspeed import files as deepspeed_files
from zshard.formats.deepspeed import reader as deepspeed
from zshard.formats.hub import folder as hub_folder
from zshard.formats.native.parts import parts_of
from zshard.formats.native.reader import open_stored
from zshard.formats.npz import reader as npz
from zshard.formats.pickled import torch_save
from zshard.spec import keys, limits
from zshard.spec.manifest import Manifest, is_bare_zarr
from zshard.spec.values import Unreadable
from zshard.storage.commit.ownership import is_bookkeeping
from zshard.storage.store import Store, read_bytes
from zshard.tree import trees
from zshard.tree.trees import Tree

_ZARR_ROOTS = {keys.METADATA, ".zgroup", ".zarray"}
_FORMATS = (
    "a zshard checkpoint, safetensors, a DCP, Megatron or DeepSpeed folder, a torch.save or NumPy "
    "file, or a Zarr group"
)
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".npz", ".npy")
_WRITERS = "safetensors, torch.save or NumPy"


class _File(NamedTuple):
    format: str
    tree: Tree
    attrs: dict[str, object]


def open_contents(target: Store) -> Contents:
    for store in target.commits.places_to_read():
        root = store.get(keys.METADATA, limits.DOCUMENT_BYTES)
        if root is not None and not is_bare_zarr(root):
            store.name_files(partial(_stored_files, store, root))
            return open_stored(store, root)
    for store in target.commits.places_to_read():
        if contents := _open_foreign(store):
            return contents
    if (newest := run_folder.newest_in(target)) is None:
        raise _not_found(target)
    if (contents := _open_foreign(newest)) is None:
        raise _not_found(newest)
    return contents


def _stored_files(store: Store, root: bytes) -> list[str]:
    manifest = Manifest.decode(root, store.where(keys.METADATA))
    return [key for part in parts_of(store, manifest) for key in part.keys]


def _dcp_files(store: Store) -> set[str]:
    entries = dcp_folder.read_index(store).entries.values()
    shards = (e.shards.values() if isinstance(e, dcp_folder.Tensor) else [e] for e in entries)
    return {item.key for items in shards for item in items}


def _open_foreign(store: Store) -> Contents | None:
    folders, files = store.entries()
    if not folders and not files:
        parent, name = store.split()
        if not name or not parent.has(name):
            return None
        if name.endswith(".json") and ".index." in name:
            return _open_model(parent, hub_folder.indexed(parent, name), parent.entries()[1])
        kind, tree, attrs = _read_file(parent, name, alone=True)
        if dcp_safetensors.MARK in attrs:
            dcp_safetensors.require_indexed_size(parent, hub_folder.INDEX, name)
        return Contents(store, kind, tree if kind == "torch.save" else _nested(tree), attrs)
    if any(map(is_bookkeeping, files)) and not hub_folder.is_committed_export(files):
        raise CheckpointNotFoundError(
            f"{store.where()} holds only a save that is under way, crashed, or half deleted"
        )
    if dcp_folder.INDEX in files:
        store.name_files(partial(_dcp_files, store))
    if megatron.is_folder(store, files):
        return megatron.read_folder(store, files)
    if dcp_folder.INDEX in files:
        return dcp_folder.read_folder(store, files)
    return _open_weights(store, files) or _open_rank_files(store, folders, files)


def _open_rank_files(store: Store, folders: list[str], files: list[str]) -> Contents | None:
    if dcp_folder.holds_rank_indexes(files):
        return dcp_folder.read_folder(store, files)
    if deepspeed_files.is_folder(files):
        return deepspeed.read_folder(store, folders, files)
    megatron.refuse_other_formats(store, folders, files)
    return None


def _open_weights(store: Store, files: list[str]) -> Contents | None:
    weights = hub_folder.main_files(store, files)
    if not weights and (shards := dcp_safetensors.rank_files(files)):
        tree = _nested(dcp_safetensors.read_shards(store, shards, hub_folder.INDEX))
        return Contents(store, "safetensors", tree, files=hub_folder.side_files(store, files))
    if not weights and _ZARR_ROOTS.intersection(files):
        if not store.is_writable:
            raise UnsupportedValueError(
                f"{store.where()} is Zarr that zshard did not write, which it reads only from a "
                "folder or an object store; download it first"
            )
        from zshard.formats.zarr_group import read_group

        return read_group(store)
    if weights := weights or hub_folder.other_files(store, files):
        return _open_model(store, weights, files)
    return None


def _open_model(store: Store, weights: dict[str, list[str] | None], files: list[str]) -> Contents:
    if not weights:
        raise CorruptCheckpointError(f"the index in {store.where()} names no tensors")
    read = hub_folder.read_files(store, list(weights), partial(_read_file, store, alone=False))
    tree = _nested(hub_folder.joined(store, weights, [file.tree for file in read]))
    for name, file in zip(weights, read, strict=True):
        if dcp_safetensors.MARK in file.attrs:
            dcp_safetensors.require_indexed_size(store, hub_folder.INDEX, name)
            break
    store.name_files(weights.keys)
    return Contents(store, read[0].format, tree, files=hub_folder.side_files(store, files))


def _read_file(store: Store, key: str, *, alone: bool) -> _File:
    with blaming("the model", store, key), closing(store.open(key)) as blob:
        start = read_bytes(blob, 0, min(blob.size(), 64))
        is_numpy = npz.looks_like(start, zip_file.as_file(blob))
    if is_numpy:
        return _File("NumPy", npz.read_file(store, key), {})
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
    if alone and not key.endswith(_SUFFIXES):
        raise CheckpointNotFoundError(
            f"{store.where(key)} is a file, but not from {_WRITERS}; "
            "if it is part of a checkpoint, give the checkpoint's folder"
        )
    raise CorruptCheckpointError(
        f"{store.where(key)} is {f'not from {_WRITERS}' if start else 'empty'}; "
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
    hint, beside = "", []
    with suppress(StorageError):
        parent, name = store.split()
        beside = sorted(n for names in parent.entries() for n in names if n[:1] != ".")
        hint = nearest(name, [other for other in beside if other != name])
    if store.hub_id and not beside:
        hint = f"; for a model on the Hugging Face Hub, give {'hf://' + store.hub_id!r}"
    return CheckpointNotFoundError(f"there is no checkpoint at {store.where()}{hint}")
