"""An export's index, which also commits the folder and says which of its files zshard wrote."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial

from zshard.errors import CorruptCheckpointError
from zshard.formats.hub.model_config import STEMS
from zshard.formats.hub.weight_files import Model
from zshard.formats.native.ownership import CHECKPOINT
from zshard.formats.native.recognising import enclosing
from zshard.formats.safetensors_writer import Tensors, nbytes_of
from zshard.formats.side_files import read_file
from zshard.spec import files
from zshard.spec.files import FileEntry
from zshard.storage.commit.in_place import delete_in_place
from zshard.storage.commit.ownership import foreign_files, holds_unfinished, owner_of
from zshard.storage.commit.protocol import Kind, Owns
from zshard.storage.store import Store

MODELS = {stem: Model(stem, "", "safetensors") for stem in STEMS}
_INDEXES = tuple(model.index_file for model in MODELS.values())


def encode_index(
    model: Model,
    shards: Mapping[str, Tensors],
    job: str,
    others: list[FileEntry],
    *,
    draft: bool = False,
) -> bytes:
    """`others` are the files beside the weights. In a draft, one that differs is not an edit."""
    ours = {
        "id": job,
        "files": [model.index_file, *shards, *(file.name for file in others)],
        "as_written": files.to_json([] if draft else others),
    }
    index = {
        "metadata": {"total_size": sum(map(nbytes_of, shards.values())), "zshard": ours},
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }
    return json.dumps(index, indent=2).encode()


def export_kind(target: Store, replaced: Collection[str], root: str = _INDEXES[0]) -> Kind:
    """A file that someone has edited is theirs, unless it is one of those to be `replaced`."""
    others = tuple(index for index in _INDEXES if index != root)
    owner = partial(_owner, target, replaced)
    return Kind(root, owner, others, keeps_foreign_files=True, enclosing=enclosing)


def delete_unfinished_export(store: Store) -> list[str] | None:
    """Delete what a stopped export left in place, and return the other files. None if none did."""
    kind = export_kind(store, ())
    if not holds_unfinished(store, kind) or holds_unfinished(store, CHECKPOINT):
        return None
    if owner_of(store, kind) is not None:
        return None
    delete_in_place(store, kind, committed=False)
    store.commits.remove_if_empty()
    return sorted(foreign_files(store, kind, None))


def _owner(target: Store, replaced: Collection[str], index: bytes, where: str) -> Owns | None:
    try:
        ours = json.loads(index)["metadata"]["zshard"]
        names = set(ours["files"])
        if "as_written" not in ours:  # release 1 did not list its index
            return {_INDEXES[0], *names}.__contains__
        written = files.from_json(ours["as_written"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    edited = {e.name for e in written if e.name not in replaced and not _is_intact(target, e)}
    return (names - edited).__contains__


def _is_intact(store: Store, entry: FileEntry) -> bool:
    with suppress(CorruptCheckpointError):
        read_file(store, entry.name, entry)
        return True
    return False
