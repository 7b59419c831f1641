"""Reading a DCP folder: a pickled index, or one for each rank, and the items that it lists."""

from __future__ import annotations

import io
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from zshard.engine.array import Array
from zshard.engine.executor.chunks import blaming
from zshard.errors import (
    CorruptCheckpointError,
    ShardingError,
    UnsupportedValueError,
    listing,
    warn,
)
from zshard.formats.contents import Contents, LargeValue
from zshard.formats.dcp.items import Item, ItemReader
from zshard.formats.parallel import on_threads
from zshard.formats.pickled.pickles import (
    Allowed,
    a_class,
    a_function,
    state_of,
    unknown_in,
    unpickle,
)
from zshard.formats.pickled.torch_save import looks_like, read_saved
from zshard.formats.rank_copies import shared_or_per_rank
from zshard.formats.sharded import ShardedArray
from zshard.formats.strided import checked_key, checked_shape
from zshard.geometry.box import Box, Shape
from zshard.spec import dtypes, limits
from zshard.spec.dtypes import DType
from zshard.spec.limits import is_within
from zshard.spec.manifest import parsing
from zshard.spec.values import Unreadable
from zshard.storage.store import Store, read_bytes
from zshard.tree import editing, trees
from zshard.tree.trees import Path, Tree

INDEX = ".metadata"
_RANK_INDEX = re.compile(r"__(\d{1,7})\.metadata")  # from use_collectives=False
_RANK_DATA = re.compile(r"__(\d{1,7})_\d+\.distcp")
# Where Megatron and Lightning put the values that they do not give to DCP.
_COMMON_FILES = ("common.pt", "meta.pt")
_INDEX_BYTES = 4 << 30
_ZSTD = re.compile(r"stream\.zstd/1(\..*)?")
_CLASSES = (
    "metadata.Metadata",
    "metadata.TensorStorageMetadata",
    "metadata.BytesStorageMetadata",
    "metadata.ChunkStorageMetadata",
    "metadata.TensorProperties",
    "metadata.MetadataIndex",
    "metadata.StorageMeta",
    "metadata._MEM_FORMAT_ENCODING",
    "filesystem._StorageInfo",
)
_ALLOWED: Allowed = {
    **{f"torch.distributed.checkpoint.{name}": a_class() for name in _CLASSES},
    "torch.distributed._shard.sharded_tensor.metadata.TensorProperties": a_class(),
    "torch.distributed._shard.sharded_tensor.metadata.MEM_FORMAT_ENCODING": a_class(),
    "torch.serialization._get_layout": a_function(str),
}


class Tensor(NamedTuple):
    dtype: DType
    shape: Shape
    shards: dict[Box, Item]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Copies = dict[int, Tensor | Item]  # what each rank wrote under one name


class Index(NamedTuple):
    entries: dict[Path, Tensor | Item]  # an item alone is a value
    fields: dict[str, Any]  # of DCP's Metadata, to which other libraries add their own
    save_id: str | None


@dataclass(frozen=True)
class DcpContents(Contents):
    # Not a `save_id`, since DCP gives the same one to every save by one writer.
    dcp_save_id: str | None = None


def holds_rank_indexes(files: list[str]) -> bool:
    return any(map(_RANK_INDEX.fullmatch, files))


def read_folder(store: Store, files: list[str]) -> Contents:
    reader = ItemReader(store)
    if INDEX in files:
        indexes = [read_index(store)]
        found = [(path, leaf(reader, path, entry)) for path, entry in indexes[0].entries.items()]
    else:
        found = _of_all_ranks(reader, indexes := _rank_indexes(store, files))
    with parsing(store.where(INDEX)):
        tree = with_common_values(store, files, trees.nest(found))
    return DcpContents(
        store, "DCP", tree, world_size=len(indexes), text_keys=True, dcp_save_id=indexes[0].save_id
    )


def read_index(store: Store, key: str = INDEX) -> Index:
    where = store.where(key)
    with closing(store.open(key)) as blob:
        version = blob.version()
    with parsing(where):
        data = store.get(key, _INDEX_BYTES) or b""
        fields = state_of(unpickle(io.BytesIO(data), where, _ALLOWED))
        items = {}
        for index, info in fields["storage_data"].items():
            fqn, offset = state_of(index)["fqn"], state_of(index).get("offset")
            item = _item(store, key, version, fqn, state_of(info))
            items[fqn, getattr(offset, "value", None)] = item
        paths, described = fields.get("planner_data") or {}, fields["state_dict_metadata"]
        entries: dict[Path, Tensor | Item] = {}
        for fqn in dict.fromkeys([*(fqn for fqn in paths if fqn in described), *described]):
            path, stored = trees.with_indices(paths.get(fqn, (fqn,))), state_of(described[fqn])
            if path in entries or not all(isinstance(level, str | int) for level in path):
                raise ValueError(f"it gives {fqn!r} an invalid path")
            entries[path] = _tensor(stored, fqn, items) if stored else items[fqn, None]
        about = getattr(fields.get("storage_meta"), "state", None) or {}
        return Index(entries, fields, about.get("save_id"))


def _item(store: Store, index: str, version: str, fqn: str, info: dict[str, Any]) -> Item:
    extensions = info.get("transform_descriptors") or []
    if len(extensions) > 1 or not all(map(_ZSTD.fullmatch, extensions)):
        raise UnsupportedValueError(
            f"{store.where(index)} was saved with the extensions {extensions}, which zshard "
            "cannot read; load it with DCP, and save it with zshard.dcp.Writer"
        )
    key, offset, length = checked_key(info["relative_path"]), info["offset"], info["length"]
    if not (is_within(offset, 0, 2**62) and is_within(length, 0, 2**62)):
        raise ValueError("an item has an invalid place")
    return Item(index, version, fqn, key, offset, length, bool(extensions))


def _tensor(
    stored: dict[str, Any], fqn: str, items: dict[tuple[str, Shape | None], Item]
) -> Tensor:
    boxes = [
        Box(checked_shape(chunk["offsets"].value), checked_shape(chunk["sizes"].value))
        for chunk in map(state_of, stored["chunks"])
    ]
    if unknown := unknown_in(dtype := state_of(stored["properties"])[0]):
        raise UnsupportedValueError(unknown.reason)
    shards = {box: items[fqn, box.offset] for box in boxes if box.volume}
    return Tensor(dtypes.named(dtype.value), checked_shape(stored["size"].value), shards)


def leaf(reader: ItemReader, path: Path, entry: Tensor | Item) -> Tree:
    name = trees.name_of(path)
    if isinstance(entry, Tensor):
        return array(reader, name, entry)
    return _now_or_later(partial(reader.value, name, entry), path, entry)


def _now_or_later(read: Callable[[], Tree], path: Path, item: Item) -> Tree:
    at_once = len(path) <= 2 and item.length <= limits.INLINE_VALUE_BYTES
    return read() if at_once else LargeValue(read)


def array(reader: ItemReader, name: str, tensor: Tensor, within: Box | None = None) -> Array:
    """The tensor, or the box of it that its shards cover."""
    within = within or Box.whole(tensor.shape)
    with parsing(reader.store.where()):
        boxes = [box.relative_to(within.offset) for box in tensor.shards]
        open_shard = partial(_shard, reader, name, tensor, within.offset)
        try:
            return ShardedArray(
                name, reader.store, tensor.dtype, within.size, boxes, open_shard, tensor.shards
            )
        except ShardingError as error:
            raise ValueError(str(error)) from None


def _shard(reader: ItemReader, name: str, tensor: Tensor, origin: Shape, box: Box) -> Array:
    box = box.shift(origin)
    return reader.shard(name, tensor.dtype, box, tensor.shards[box])


def _rank_indexes(store: Store, files: list[str]) -> list[Index]:
    matches = (_RANK_INDEX.fullmatch(name) or _RANK_DATA.fullmatch(name) for name in files)
    size, present = 1 + max(int(match[1]) for match in matches if match), set(files)
    for rank in range(size):
        if (key := f"__{rank}{INDEX}") not in present:
            raise CorruptCheckpointError(
                f"{store.where(key)} is missing, so rank {rank} never finished its save or its "
                "files were not copied; restore them, or use another checkpoint"
            )
    keys = [f"__{rank}{INDEX}" for rank in range(size)]
    return on_threads(partial(read_index, store), keys, store.read_threads)


def _of_all_ranks(reader: ItemReader, indexes: list[Index]) -> list[tuple[Path, Tree]]:
    """Each rank wrote its own shards, and a copy of everything that is not sharded."""
    copies: dict[Path, Copies] = defaultdict(dict)
    threads = reader.store.read_threads
    for rank, index in enumerate(indexes):
        for path, entry in index.entries.items():
            copies[path][rank] = entry
    marks = _marks(reader, [each for each in copies.values() if len(each) > 1 and _are_whole(each)])

    def joined(path: Path) -> Tree:
        if _are_whole(copies[path]):
            return _compared(reader, path, copies[path], marks)
        return _from_shards(reader, trees.name_of(path), copies[path])

    return list(zip(copies, on_threads(joined, list(copies), threads), strict=True))


def _are_whole(copies: Copies) -> bool:
    tensors = (entry for entry in copies.values() if isinstance(entry, Tensor))
    return all(list(each.shards) == [Box.whole(each.shape)] or 0 in each.shape for each in tensors)


def _only_item(entry: Tensor | Item) -> Item | None:
    return entry if isinstance(entry, Item) else next(iter(entry.shards.values()), None)


def _marks(reader: ItemReader, wholes: list[Copies]) -> dict[Item, bytes]:
    by_file: dict[str, dict[Item, int | None]] = defaultdict(dict)
    for entry in (entry for copies in wholes for entry in copies.values()):
        if item := _only_item(entry):
            by_file[item.key][item] = entry.nbytes if isinstance(entry, Tensor) else None
    found = on_threads(reader.marks, list(by_file.values()), reader.store.read_threads)
    return {item: mark for marks in found for item, mark in marks.items()}


def _compared(reader: ItemReader, path: Path, copies: Copies, marks: dict[Item, bytes]) -> Tree:
    def mark(rank: int) -> Hashable:
        entry = copies[rank]
        if (item := _only_item(entry)) is None or item not in marks:
            return rank
        return marks[item], isinstance(entry, Tensor) and (entry.dtype.name, entry.shape)

    read = partial(_copy, reader, trees.name_of(path), copies)
    choose = partial(shared_or_per_rank, {rank: mark(rank) for rank in copies}, read)
    if isinstance(first := next(iter(copies.values())), Item):
        return _now_or_later(choose, path, first)
    try:
        return choose()
    except UnsupportedValueError as error:
        return Unreadable(str(error))


def _from_shards(reader: ItemReader, name: str, copies: Copies) -> Array:
    parts = [entry for entry in copies.values() if isinstance(entry, Tensor)]
    if len(parts) < len(copies) or len({(part.dtype, part.shape) for part in parts}) > 1:
        raise CorruptCheckpointError(
            f"the ranks' indexes in {reader.store.where()} disagree about {name!r}; the folder "
            "mixes files from different saves"
        )
    shards = {box: item for part in reversed(parts) for box, item in part.shards.items()}
    return array(reader, name, parts[0]._replace(shards=shards))


def _copy(reader: ItemReader, name: str, copies: Copies, rank: int) -> Tree:
    entry = copies[rank]
    return array(reader, name, entry) if isinstance(entry, Tensor) else reader.value(name, entry)


def with_common_values(store: Store, files: list[str], tree: Tree) -> Tree:
    """Those whose names are taken go under their file's name."""
    for file in _COMMON_FILES:
        if file in files and _is_from_torch(store, file):
            saved = read_saved("", store, file)
            if type(saved) not in trees.DICTS:
                saved = {file: saved}
            saved = _readable(saved, store.where(file))
            taken = {key: value for key, value in saved.items() if key in tree}
            tree = {**tree, **{key: value for key, value in saved.items() if key not in taken}}
            if taken:
                tree[file] = taken
    return tree


def _readable(saved: Tree, where: str) -> Tree:
    """The folder is a whole checkpoint without this file, so nothing in it may stop a load."""
    paths = [path for path, leaf in trees.leaves(saved) if type(leaf) is Unreadable]
    if not paths:
        return saved
    warn(
        f"left out of {where}, since zshard cannot read them: {listing(map(trees.name_of, paths))}"
    )
    return editing.edited(saved, dict.fromkeys(paths, editing.DROPPED))


def _is_from_torch(store: Store, key: str) -> bool:
    with blaming(key, store, key), closing(store.open(key)) as blob:
        if looks_like(read_bytes(blob, 0, min(blob.size(), 64))):
            return True
    warn(f"{store.where(key)} is not from torch.save, or is damaged, so its values are left out")
    return False
