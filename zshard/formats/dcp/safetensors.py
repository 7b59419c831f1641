"""The safetensors files in which DCP's Hugging Face writer has put a rank's shards.

That writer stores a shard under the whole tensor's name, with its offset but not the whole shape.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from zshard.engine.array import Array
from zshard.errors import (
    CorruptCheckpointError,
    ShardingError,
    StorageError,
    UnsupportedValueError,
    listing,
    warn,
)
from zshard.formats import safetensors
from zshard.formats.parallel import on_threads
from zshard.formats.sharded import ShardedArray
from zshard.formats.strided import checked_key, checked_shape
from zshard.geometry.box import Box, Shape
from zshard.spec import limits
from zshard.spec.manifest import parsing
from zshard.spec.values import Unreadable
from zshard.storage.store import Store

MARK = "DCP_SHARDING_INFO"  # a key of the file's metadata
_RANK_FILE = re.compile(r"shard-(\d{1,7})-(model-\d+-of-\d+)\.safetensors")
_ADVICE = "Give the folder that holds every rank's files, under the names that the writer gave them"
_RESTORE = "restore the missing files, or use another checkpoint"


def offsets(store: Store, key: str, metadata: Mapping[str, object]) -> dict[str, Shape]:
    """Where each of a file's tensors starts in the whole, if the file says."""
    with parsing(store.where(key)):
        places = json.loads(str(metadata.get(MARK, "{}")))
        return {name: checked_shape(place["saved_offsets"]) for name, place in places.items()}


def rank_files(files: list[str]) -> list[str]:
    return sorted(filter(_RANK_FILE.fullmatch, files))


def read_shards(store: Store, files: list[str], index: str) -> dict[str, object]:
    """The whole tensors, from all the files of all the ranks. `index` is a model's index's name."""
    headers = on_threads(lambda key: safetensors.read_file(store, key), files, store.read_threads)
    found: dict[str, list[tuple[Shape, Array | Unreadable]]] = defaultdict(list)
    names: dict[int, dict[str, set[str]]] = defaultdict(dict)  # by rank, and then by numbered file
    for key, (tensors, metadata) in zip(files, headers, strict=True):
        starts = offsets(store, key, metadata)
        if starts.keys() != tensors.keys():
            raise CorruptCheckpointError(
                f"{store.where(key)} does not say where its shards belong, as the files of DCP's "
                "Hugging Face writer do; restore it, or use another checkpoint"
            )
        rank, numbered = _RANK_FILE.findall(key)[0]
        names[int(rank)][numbered] = set(tensors)
        for name, tensor in tensors.items():
            found[name].append((starts[name], tensor))
    _require_every_file(store, names)
    joined = {name: _joined(store, name, shards) for name, shards in found.items()}
    held = sum(each.nbytes for each in joined.values() if isinstance(each, Array))
    expected = _consolidated_size(store, index)
    if expected and held < expected and Unreadable not in map(type, joined.values()):
        raise CorruptCheckpointError(
            f"the tensors in {store.where()} have {held:,} bytes where the index in the folder "
            f"above counts {expected:,}, so the last ranks' files are lost; give that folder"
        )
    if held != expected:
        warn(
            f"{store.where()} holds the files of {len(names)} ranks, and DCP's Hugging Face writer "
            "does not record how many saved. If more did, the tensors here are cut short or "
            "missing; check that number, or load into a model, whose shapes would show it"
        )
    return {**joined}


def _consolidated_size(store: Store, index: str) -> int | None:
    """With `enable_consolidation=True`, the whole tensors and their index lie one folder up."""
    parent, name = store.split()
    if name != "sharded":
        return None
    with suppress(StorageError, ValueError, LookupError, TypeError):
        text = parent.get(index, limits.DOCUMENT_BYTES)
        return int(json.loads(text or b"")["metadata"]["total_size"])
    return None


def _require_every_file(store: Store, names: dict[int, dict[str, set[str]]]) -> None:
    """Without its last shards a tensor only looks smaller, so any sign of a lost file counts."""
    if len(names) == 1:
        raise UnsupportedValueError(
            f"{store.where()} holds only one rank's files from DCP's Hugging Face writer, which do "
            f"not say whether their tensors are whole or only shards. {_ADVICE}. If one rank did "
            "save it all, join them with torch's consolidate_safetensors_files"
        )
    lost = [f"shard-{rank:05}-*" for rank in range(1, len(names) + 1) if rank not in names]
    numbered = {file for files in names.values() for file in files}
    if len(counts := {file.rpartition("-")[2] for file in numbered}) > 1:
        raise CorruptCheckpointError(f"{store.where()} mixes files from different saves")
    count = counts.pop()
    # A gap shows by the number after those that are there, however many the names claim.
    for number in range(1, min(int(count), len(numbered) + 1) + 1):
        if (file := f"model-{number:05}-of-{count}") not in numbered:
            lost.append(f"shard-*-{file}.safetensors")
    # Ranks that share a tensor shard the same files. An earlier rank's loss would leave a hole.
    held = {rank: set().union(*files.values()) for rank, files in names.items()}
    for file in sorted(numbered):
        holder = max(rank for rank, files in names.items() if file in files)
        later = (rank for rank in names if rank > holder and held[rank] & held[holder])
        lost += [f"shard-{rank:05}-{file}.safetensors" for rank in later]
    if lost:
        raise CorruptCheckpointError(
            f"{store.where()} lacks {listing(lost, 3)}, so its tensors may not be whole; "
            f"{_RESTORE}. If those ranks had nothing to write, join the files with torch's "
            "consolidate_safetensors_files"
        )


def _joined(
    store: Store, name: str, found: list[tuple[Shape, Array | Unreadable]]
) -> Array | Unreadable:
    shards: dict[Box, Array] = {}
    for start, shard in found:
        if isinstance(shard, Unreadable):
            return shard
        shards.setdefault(Box(start, shard.shape), shard)
    (dtype, _), *others = {(each.dtype, len(each.shape)) for each in shards.values()}
    if others or any(len(box.offset) != len(box.size) for box in shards):
        raise CorruptCheckpointError(
            f"the shards of {name!r} in {store.where()} differ in their dtypes or dims; the folder "
            "mixes files from different saves"
        )
    # An empty shard lies at the end of the tensor, so it too shows how large that is.
    with parsing(store.where()):
        shape = checked_shape([max(stops) for stops in zip(*(b.stop for b in shards), strict=True)])
    identity = [(box, shard.token) for box, shard in shards.items()]
    try:
        return ShardedArray(name, store, dtype, shape, shards, shards.__getitem__, identity)
    except ShardingError:
        raise CorruptCheckpointError(
            f"the shards of {name!r} in {store.where()} leave a hole, or overlap; {_RESTORE}"
        ) from None


def require_whole(store: Store, key: str, metadata: Mapping[str, object]) -> None:
    """Raise if a file with this metadata holds shards, or may."""
    if shards := [name for name, start in offsets(store, key, metadata).items() if any(start)]:
        raise UnsupportedValueError(
            f"{store.where(key)} holds only one rank's shard of {listing(shards, 3)}, from DCP's "
            f"Hugging Face writer. {_ADVICE}"
        )
    # A first shard starts at zero, as a whole tensor does, and no file says how many ranks saved.
    if MARK in metadata and _RANK_FILE.fullmatch(key.rpartition("/")[2]):
        raise UnsupportedValueError(
            f"{store.where(key)} is one rank's file from DCP's Hugging Face writer, which does not "
            f"say whether its tensors are whole or only their first shards. {_ADVICE}"
        )


def require_all_whole(store: Store, keys: list[str]) -> None:
    """The same for several files, passing over those that are not sound safetensors."""
    for key in keys:
        try:
            _, metadata = safetensors.read_file(store, key)
        except (CorruptCheckpointError, UnsupportedValueError):
            continue
        require_whole(store, key, metadata)


def require_indexed_size(store: Store, index: str, key: str) -> None:
    """Raise if this writer's index, beside the file `key`, counts more bytes than its files hold.

    Without `save_distributed=True` all ranks write to the same files, and one rank's shards remain.
    """
    if (text := store.get(index, limits.DOCUMENT_BYTES)) is None:
        return
    with parsing(store.where(index)):
        document = json.loads(text)
        files = set(map(checked_key, document["weight_map"].values()))
        expected = int(document.get("metadata", {}).get("total_size", 0))
    if key not in files or not all(map(store.has, files)):
        return
    tensors = [each for file in files for each in safetensors.read_file(store, file)[0].values()]
    arrays = [each for each in tensors if isinstance(each, Array)]
    if len(arrays) == len(tensors) and (held := sum(a.nbytes for a in arrays)) < expected:
        raise UnsupportedValueError(
            f"the tensors in {store.where()} have {held:,} bytes where its index counts "
            f"{expected:,}, so they are only one rank's shards: the ranks of DCP's Hugging Face "
            "writer overwrote each other's files. Save again, with save_distributed=True and "
            "enable_consolidation=True"
        )
