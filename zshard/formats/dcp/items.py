"""Reading the items that a DCP index points to: a value, or one shard of a tensor."""

from __future__ import annotations

import hashlib
import re
import threading
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import NamedTuple

from zshard.engine.array import Array, Cost
from zshard.engine.executor.chunks import blaming, require_version
from zshard.engine.planner import read_into
from zshard.engine.records import Compute
from zshard.engine.scratch import NDArray
from zshard.errors import CorruptCheckpointError
from zshard.formats import safetensors
from zshard.formats.dcp import safetensors as dcp_safetensors
from zshard.formats.dcp import zstd
from zshard.formats.pickled.torch_save import read_saved
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.spec import limits
from zshard.spec.dtypes import DType
from zshard.spec.values import Unreadable
from zshard.storage.store import Store
from zshard.tree.trees import Tree

# zstd's headers give only an upper bound, which is this many times too large for its least blocks.
_OVERESTIMATE = 32
# A torch.save ends with a zip directory, in which this is the CRC of a lone tensor's data.
_DATA_CRC = re.compile(rb"PK\x01\x02.{12}(....).{26}[^/]{1,64}/data/0", re.DOTALL)
_TAIL_BYTES = 4096


class Item(NamedTuple):
    index_key: str  # the file that lists it
    index_version: str
    fqn: str
    key: str
    offset: int
    length: int
    is_compressed: bool


def _is_safetensors(item: Item, nbytes: int | None) -> bool:
    """A torch.save is longer than its data. For safetensors, the index counts only the data."""
    return item.length == nbytes


class ItemReader:
    """Reads one folder's items, and keeps what several of them need."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._headers: dict[tuple[str, int], tuple[safetensors.Tensors, dict[str, Shape]]] = {}
        self._last = threading.local()  # the shard that each thread decompressed last

    def __reduce__(self) -> tuple[object, ...]:
        return ItemReader, (self.store,)

    def value(self, name: str, item: Item, nbytes: int = 0) -> Tree:
        limit = limits.DOCUMENT_BYTES + _OVERESTIMATE * max(nbytes, item.length)
        decode = partial(zstd.decompress, limit=limit) if item.is_compressed else None
        saved = read_saved(name, self.store, item.key, (item.offset, item.length), decode)
        self._require_same_index(name, item)
        return saved

    def shard(self, name: str, dtype: DType, box: Box, item: Item) -> Array:
        if item.is_compressed:
            return _CompressedShard(self, name, dtype, box, item)
        if not _is_safetensors(item, box.volume * dtype.itemsize):
            return self._checked(name, dtype, box, item, self.value(name, item))
        if (place := (item.key, item.offset)) not in self._headers:
            tensors, metadata = safetensors.read_file(self.store, *place)
            self._require_same_index(name, item)
            self._headers[place] = tensors, dcp_safetensors.offsets(self.store, item.key, metadata)
        tensors, offsets = self._headers[place]
        # Of several shards of one tensor in a file, DCP keeps only the last.
        is_there = offsets.get(item.fqn, box.offset) == box.offset
        return self._checked(name, dtype, box, item, tensors.get(item.fqn) if is_there else None)

    def decompressed(self, name: str, dtype: DType, box: Box, item: Item) -> Array:
        if getattr(self._last, "item", None) != item:
            self._last.item = self._last.array = None  # never two in memory
            saved = self.value(name, item, box.volume * dtype.itemsize)
            self._last.item, self._last.array = item, self._checked(name, dtype, box, item, saved)
        array: Array = self._last.array
        return array

    def marks(self, sizes: Mapping[Item, int | None]) -> dict[Item, bytes]:
        """Digests of those items of one file whose last bytes vouch for all of them.

        `sizes` gives a tensor's bytes, and None for a value.
        """
        items = [item for item in sizes if item.length and not _is_safetensors(item, sizes[item])]
        tails = self._tails(sorted(items, key=lambda item: item.offset)) if items else {}

        def has_crc(item: Item) -> bool:
            is_bare_tensor = sizes[item] is not None and not item.is_compressed
            crcs = _DATA_CRC.findall(tails[item]) if is_bare_tensor else []
            return bool(crcs) and any(crcs[-1])  # torch can be told to write zeros

        return {
            item: hashlib.blake2b(b"%d:" % item.length + tail, digest_size=16).digest()
            for item, tail in tails.items()
            if len(tail) == item.length or has_crc(item)
        }

    def _tails(self, items: list[Item]) -> dict[Item, memoryview]:
        """Small items lie side by side, so that a run of them takes one request."""
        buffer = memoryview(bytearray(sum(min(item.length, _TAIL_BYTES) for item in items)))
        runs: list[tuple[int, memoryview]] = []
        tails, at, first = {}, 0, items[0]
        for item in items:
            length = min(item.length, _TAIL_BYTES)
            start, at = item.offset + item.length - length, at + length
            tails[item] = buffer[at - length : at]
            if runs and runs[-1][0] + len(runs[-1][1]) == start:
                start, run = runs.pop()
                length += len(run)
            runs.append((start, buffer[at - length : at]))
        with blaming(first.fqn, self.store, first.key), closing(self.store.open(first.key)) as blob:
            blob.read(runs)
        self._require_same_index(first.fqn, first)
        return tails

    def _require_same_index(self, name: str, item: Item) -> None:
        with (
            blaming(name, self.store, item.index_key),
            closing(self.store.open(item.index_key)) as index,
        ):
            require_version(index, item.index_version)

    def _checked(self, name: str, dtype: DType, box: Box, item: Item, saved: object) -> Array:
        if type(saved) is Unreadable:
            raise saved.error()
        if not isinstance(saved, Array) or (saved.shape, saved.dtype) != (box.size, dtype):
            raise CorruptCheckpointError(
                f"shard {box} of {name!r} in {self.store.where(item.key)} is not what "
                f"{item.index_key} describes; the folder mixes files from different saves"
            )
        return saved


class _CompressedShard(Array):
    """It is decompressed only as it is read, so that a batch of records holds no data."""

    def __init__(self, reader: ItemReader, name: str, dtype: DType, box: Box, item: Item) -> None:
        super().__init__(name, reader.store, dtype, Grid.regular(box.size, box.size), "torch")
        self._open, self._length = partial(reader.decompressed, name, dtype, box, item), item.length

    def resolve(self, position: Shape, box: Box) -> Compute:
        return Compute(partial(self._read, box), (), box.size, self.dtype.itemsize)

    def _read(self, box: Box, out: NDArray) -> None:
        read_into(out, self._open(), box, self.dtype)

    def cost(self, position: Shape, boxes: list[Box]) -> Cost:
        return Cost(self._length, 1)
