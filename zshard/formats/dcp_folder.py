"""Reading a DCP folder: a pickled index, and a torch.save for each shard."""

from __future__ import annotations

import io
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from typing import Any, NamedTuple

from zshard.engine.executor.chunks import blaming, require_version
from zshard.errors import CorruptCheckpointError, ShardingError, UnsupportedValueError
from zshard.formats.contents import LargeValue
from zshard.formats.pickles import Allowed, a_class, a_function, unpickle
from zshard.formats.strided import (
    FileArray,
    StridedArray,
    StridedChunk,
    checked_key,
    checked_shape,
    token_of,
)
from zshard.formats.torch_save import read_saved
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import grid_of_shards
from zshard.spec import dtypes, limits
from zshard.spec.dtypes import DType
from zshard.spec.limits import is_within
from zshard.spec.manifest import parsing
from zshard.storage.store import Store
from zshard.tree import trees
from zshard.tree.trees import Tree

INDEX = ".metadata"
_INDEX_BYTES = 4 << 30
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


class _Item(NamedTuple):
    index_version: str
    key: str
    offset: int
    length: int


def _read_item(name: str, store: Store, item: _Item) -> object:
    saved = read_saved(name, store, item.key, (item.offset, item.length))
    with blaming(name, store, INDEX), closing(store.open(INDEX)) as index:
        require_version(index, item.index_version)
    return saved


class _DcpArray(StridedArray):
    def __init__(
        self, name: str, store: Store, dtype: DType, shape: Shape, shards: dict[Box, _Item]
    ) -> None:
        grid = grid_of_shards(name, shape, shards)
        super().__init__(name, store, dtype, grid, "torch")
        self._shards = {
            position: (box, item)
            for box, item in shards.items()
            for position in grid.touched(box).points()
        }
        self._chunks: dict[Box, StridedChunk] = {}

    @cached_property
    def token(self) -> str:
        return token_of(self.store, INDEX, self.name, self.dtype.name, self.shape, self._shards)

    def chunk(self, position: Shape) -> StridedChunk:
        box, item = self._shards[position]
        if box not in self._chunks:
            saved = _read_item(self.name, self.store, item)
            if not isinstance(saved, FileArray) or (saved.shape, saved.dtype) != (
                box.size,
                self.dtype,
            ):
                raise CorruptCheckpointError(
                    f"shard {box} of {self.name!r} in {self.store.where(item.key)} is not what "
                    f"{INDEX} describes; the folder mixes files from different saves"
                )
            self._chunks[box] = saved.chunk(())
        key, version, offset, strides = self._chunks[box]
        inside = self.grid.box(position).relative_to(box.offset).offset
        return StridedChunk(
            key,
            version,
            offset + sum(at * step for at, step in zip(inside, strides, strict=True)),
            strides,
        )


def read_folder(store: Store) -> Tree:
    where = store.where(INDEX)
    with closing(store.open(INDEX)) as blob:
        version = blob.version()
    with parsing(where):
        index = unpickle(io.BytesIO(store.get(INDEX, _INDEX_BYTES) or b""), where, _ALLOWED).state
        items = {
            (key.state["fqn"], getattr(key.state.get("offset"), "value", None)): _item(
                info.state, version, where
            )
            for key, info in index["storage_data"].items()
        }
        paths = index.get("planner_data") or {}
        described, entries = index["state_dict_metadata"], list[tuple[trees.Path, object]]()
        for fqn in dict.fromkeys([*(fqn for fqn in paths if fqn in described), *described]):
            stored = described[fqn]
            path = trees.with_indices(paths.get(fqn, (fqn,)))
            name = trees.name_of(path)
            if stored.state:
                entries.append(
                    (path, _array(store, name, stored.state, partial(_lookup, items, fqn)))
                )
            else:
                value = LargeValue(partial(_read_item, name, store, item := items[fqn, None]))
                at_once = len(path) <= 2 and item.length <= limits.INLINE_VALUE_BYTES
                entries.append((path, value.read() if at_once else value))
        return trees.nest(entries)


def _lookup(items: dict[tuple[str, Shape | None], _Item], fqn: str, offset: Shape) -> _Item:
    return items[fqn, offset]


def _item(info: dict[str, Any], version: str, where: str) -> _Item:
    if info.get("transform_descriptors"):
        raise UnsupportedValueError(
            f"{where} was saved with the extensions {info['transform_descriptors']}, which zshard "
            "cannot read; load it with DCP, and save it with zshard.dcp.Writer"
        )
    if not (is_within(info["offset"], 0, 2**62) and is_within(info["length"], 0, 2**62)):
        raise ValueError("an item has an invalid place")
    return _Item(version, checked_key(info["relative_path"]), info["offset"], info["length"])


def _array(
    store: Store, name: str, stored: dict[str, Any], item_at: Callable[[Shape], _Item]
) -> _DcpArray:
    boxes = [
        Box(checked_shape(chunk.state["offsets"].value), checked_shape(chunk.state["sizes"].value))
        for chunk in stored["chunks"]
    ]
    dtype = dtypes.named(stored["properties"].state[0].value)
    shards = {box: item_at(box.offset) for box in boxes if box.volume}
    try:
        return _DcpArray(name, store, dtype, checked_shape(stored["size"].value), shards)
    except ShardingError as error:
        raise ValueError(str(error)) from None
